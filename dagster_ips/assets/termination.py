"""End a step as soon as its run is terminated, and publish nothing after that."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dagster as dg

from dagster_ips.assets.dagster_internals import RunEnded, can_share_with_a_thread
from dagster_ips.spark import interrupts

POLL_SECONDS = 5
_ENDED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED, dg.DagsterRunStatus.FAILURE)


def _final_status(context: dg.AssetExecutionContext) -> dg.DagsterRunStatus | None:
    run = context.instance.get_run_by_id(context.run.run_id)
    return run.status if run and run.status in _ENDED else None


def raise_if_ended(context: dg.AssetExecutionContext) -> None:
    """Raise Dagster's interrupt if the run was terminated or marked as failed, even if no signal arrived."""
    if status := _final_status(context):
        raise RunEnded(f"The run's status is {status.value}, so it publishes nothing more.") from None


def until_ended(context: dg.AssetExecutionContext, events: Iterator[Any]) -> Iterator[Any]:
    """Yield a step's events. Once the run is terminated, any failure of the step ends the whole run."""
    raise_if_ended(context)
    interrupts.install()
    try:
        for event in events:
            yield event
            interrupts.install()
    except GeneratorExit:
        raise
    except BaseException:
        raise_if_ended(context)
        raise


@contextmanager
def interrupting_once_ended(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Within the block, interrupt this process if its run has ended and no signal has arrived.

    A Pipes client cancels its job only when it is interrupted, and a driver cannot read the run's status.
    """
    if threading.current_thread() is not threading.main_thread() or not can_share_with_a_thread(
        context.instance
    ):
        yield
        return
    left = threading.Event()

    def watch() -> None:
        while not left.wait(POLL_SECONDS):
            with suppress(Exception):  # The next round is the retry.
                if _final_status(context):
                    break
        # The launcher's own signal gets time to arrive first. A second one would interrupt the cancelling.
        if not left.wait(POLL_SECONDS):
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, name="dagster-ips-termination", daemon=True).start()
    try:
        yield
    finally:
        left.set()
