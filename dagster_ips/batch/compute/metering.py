"""Measure what a batch costs, and add that to the costs that its target records."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute.cost_choice import source_rows
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.engine.cost import CheaperRefresh, Estimate
from dagster_ips.iceberg.costs import Cost, Costs
from dagster_ips.jvm.jobs import job_count
from dagster_ips.spark.session import is_connect

_JOBS_TO_WARM_UP = 20
_FADING = 0.98
"""Each refresh moves the corrections towards 1, so that the incremental plan is tried again in the end."""


class Meter:
    """Starts measuring when it is created."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._spark = inputs, inputs.reader.spark
        self._first_job, self._start = job_count(self._spark), time.monotonic()
        self.estimate: Estimate | None = None
        """Set if the batch applies a change by the derived plan."""
        self.advice: Sequence[str] = ()
        self._state_seconds = 0.0

    @contextmanager
    def writing_state(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._state_seconds += time.monotonic() - start

    def stop(self) -> tuple[Cost, Costs]:
        """The batch's cost, and the target's costs with it."""
        plan, costs = self._inputs.plan, Costs.of(self._inputs.plan.target)
        is_new_jvm = self._first_job < _JOBS_TO_WARM_UP and not is_connect(self._spark)
        cost = Cost(
            seconds=round(time.monotonic() - self._start, 3),
            jobs=job_count(self._spark) - self._first_job,
            source_rows=source_rows(self._inputs),
            state_seconds=round(self._state_seconds, 3),
            is_cold=is_new_jvm or not costs.refreshes,
        )
        if plan.mode is Mode.FULL:
            return cost, self._after_refresh(costs, cost)
        if self.estimate is None:
            return cost, costs
        seconds = self.estimate.warm_seconds(cost, is_new_jvm=is_new_jvm)
        was_slower = self.estimate.may_choose_full and seconds > self.estimate.refresh_seconds
        update = {
            "corrections": (*costs.corrections[-1:], self.estimate.correction(seconds)),
            "refreshes_in_a_row": costs.refreshes_in_a_row + 1 if was_slower else 0,
            "advice": tuple(self.advice),
        }
        return cost, costs.model_copy(update=update)

    def _after_refresh(self, costs: Costs, cost: Cost) -> Costs:
        reason, corrections, in_a_row = self._inputs.plan.reason, costs.corrections, costs.refreshes_in_a_row
        earlier = [each for each in costs.refreshes[-1:] if not each.is_cold]
        if isinstance(reason, CheaperRefresh):
            in_a_row = reason.refreshes_in_a_row(in_a_row)
            corrections = tuple(round(each**_FADING, 3) for each in corrections)
            if reason.correction:
                corrections = (*corrections[-1:], reason.correction)
        elif costs.refreshes:
            earlier = []  # The query may have been edited.
        return Costs(refreshes=(*earlier, cost), corrections=corrections, refreshes_in_a_row=in_a_row)
