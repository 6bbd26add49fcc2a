"""Inject faults at the library's named points."""

from contextlib import contextmanager

from dagster_ips.fault_points import FaultPoint, inject

# The points that a batch passes, in order.
STEPS = ["captured", "computed", "rows removed", "staged", "pinned", "published"]


class Crash(BaseException):
    """Like an interrupt, it is nothing that the library would retry."""


def crash():
    raise Crash


@contextmanager
def at(step, action):
    """Call `action` the first time that the step is reached. Yields a list that says if it was."""
    reached = []

    def once():
        if not reached:
            reached.append(step)
            action()

    with inject(FaultPoint[step.upper().replace(" ", "_")], once):
        yield reached


@contextmanager
def killed_at(step):
    """A crash after which nothing is cleaned up, as when the process is killed."""
    with at(step, crash), inject(FaultPoint.FAILED, crash):
        yield


@contextmanager
def unconfirmed_commits(*, lands):
    """Every other commit ends in a timeout, after or before the catalog applied it."""
    calls = []

    def time_out():
        calls.append(lands)
        if len(calls) % 2:
            raise TimeoutError("no answer")

    with inject(FaultPoint.COMMIT_APPLIED if lands else FaultPoint.COMMIT_PREPARED, time_out):
        yield calls
