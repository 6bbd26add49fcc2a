"""The steps of a batch, as places where a test can make something happen."""

from contextlib import contextmanager
from unittest import mock

from dagster_ips.batch import pins
from dagster_ips.batch.reading import Reader
from dagster_ips.iceberg import icdc, pointers
from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.spark.committer import SparkCommitter
from dagster_ips.spark.staging import Stage

# Each step is named for what is already done when these functions are entered.
STEPS = {
    "captured": [(icdc, "_register")],
    "computed": [(Stage, "write")],
    "half written": [(Stage, "_add")],
    "staged": [(pins, "pin")],
    "pinned": [(CatalogCommitter, "publish"), (SparkCommitter, "publish")],
    "published": [(Reader, "__exit__")],
}


class Crash(BaseException):
    """Like an interrupt, it is nothing that the library would retry."""


def crash():
    raise Crash


@contextmanager
def at(step, action):
    """Call `action` the first time that a batch reaches the step. Yields a list that says if it did."""
    reached = []

    def hooked(original):
        def hook(*args, **kwargs):
            if not reached:
                reached.append(step)
                action()
            return original(*args, **kwargs)

        return hook

    patches = [mock.patch.object(owner, name, hooked(getattr(owner, name))) for owner, name in STEPS[step]]
    for patch in patches:
        patch.start()
    try:
        yield reached
    finally:
        for patch in patches:
            patch.stop()


@contextmanager
def unconfirmed_commits(lake, *, lands):
    """Every other commit ends in a timeout, after or before the catalog applied it."""
    original, calls = pointers._swap_sql, []

    def swap(*args):
        calls.append(args)
        if len(calls) % 2 == 0:
            return original(*args)
        if lands:
            original(*args)
        raise TimeoutError("no answer")

    with mock.patch.object(pointers, "_swap_sql", swap):
        yield calls
