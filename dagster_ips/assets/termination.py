"""End a step as soon as its run is terminated, and publish nothing after that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dagster as dg

from dagster_ips.assets.dagster_internals import RunEnded
from dagster_ips.spark import interrupts

_ENDED = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED, dg.DagsterRunStatus.FAILURE)


def raise_if_ended(context: dg.AssetExecutionContext) -> None:
    """Raise Dagster's interrupt if the run was terminated or marked as failed, even if no signal arrived."""
    run = context.instance.get_run_by_id(context.run.run_id)
    if run and run.status in _ENDED:
        raise RunEnded(f"The run's status is {run.status.value}, so it publishes nothing more.") from None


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
