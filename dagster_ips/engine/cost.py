"""Estimate the seconds that a batch takes, incrementally and in full.

A full refresh is estimated from the asset's last ones. An incremental batch is estimated from its Spark jobs
and its rows, and that estimate is corrected by how far off it was for the asset's last batches.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from dagster_ips.iceberg.costs import Cost, Costs
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method
from dagster_ips.query.read.operators import Grouped, Join
from dagster_ips.reasons import Cause, NeedsFallback, Reason

_JOB_SECONDS = 0.12
"""Planning and scheduling one Spark job, however few its rows are."""
# Seconds of one core, for one row.
_SCAN_SECONDS, _REFRESH_SECONDS, _NET_SECONDS = 0.15e-6, 0.6e-6, 2e-6
_MAX_WARM_UP_SECONDS = 15
_MIN_ROWS_FOR_RATE = 1_000_000
"""The time of a smaller refresh says little about the cost of a row."""
_UNKNOWN_SECONDS = 3600
_REPLACEMENT_FACTOR = 6
"""Replacing a stored row costs this many times as much as a full refresh spends on it."""
_JOBS_BY_METHOD = {
    Method.APPLY: 6,
    Method.MERGE: 6,
    Method.LATEST: 6,
    Method.RECOMPUTE: 8,
    Method.FINISH: 6,
    Method.DECLARED: 6,
}
_JOBS_FOR_JOIN, _JOBS_FOR_GROUPS = 2, 5
_COLUMNS_THAT_DOUBLE_A_JOB = 1000
"""Summed over a stage's operators. Spark plans and compiles each column of each operator for each job."""


def refresh_seconds(costs: Costs, plan: DerivedPlan, rows: int, cores: int, *, has_udf: bool) -> float:
    """A full refresh over this many source rows. Only a measurement can tell what a UDF costs.

    Writing state tables is left out, since an asset that is always rebuilt stops keeping them.
    """

    def from_rows(jobs: int, source_rows: int) -> float:
        return jobs * _JOB_SECONDS + source_rows * _REFRESH_SECONDS / cores

    def at_todays_size(cost: Cost) -> float:
        seconds = cost.seconds - cost.state_seconds
        if cost.is_cold and not has_udf:
            seconds = _without_warm_up(seconds, from_rows(cost.jobs, cost.source_rows))
        per_row = (seconds - cost.jobs * _JOB_SECONDS) / max(cost.source_rows, _MIN_ROWS_FOR_RATE)
        growth = (rows - cost.source_rows) * max(per_row, _SCAN_SECONDS / cores)
        return max(seconds + growth, _JOB_SECONDS)

    if costs.refreshes:
        return min(map(at_todays_size, costs.refreshes))  # A busy machine only ever makes a batch slower.
    jobs = 1 + sum(isinstance(node, Join | Grouped) for node in plan.root.walk())
    return _UNKNOWN_SECONDS if has_udf else from_rows(jobs, rows)


def incremental_jobs(plan: DerivedPlan, changed: Collection[str]) -> float:
    """About how many Spark jobs the stages run when these sources change. A large plan's count as more."""
    jobs, tables = float(len(changed)), set(changed)
    for stage in plan.stages:
        if stage.root.tables.isdisjoint(tables):
            continue
        tables.add(stage.name)
        reached = [node for node in stage.input.walk() if not node.tables.isdisjoint(tables)]
        own = _JOBS_BY_METHOD[stage.method]
        own += _JOBS_FOR_JOIN * sum(isinstance(node, Join) for node in reached)
        own += _JOBS_FOR_GROUPS * sum(isinstance(node, Grouped) for node in reached)
        jobs += own * (1 + sum(len(node.output) for node in stage.root.walk()) / _COLUMNS_THAT_DOUBLE_A_JOB)
    return jobs


@dataclass(frozen=True)
class CheaperRefresh(Reason):
    """A full refresh that was chosen for its cost, and what the asset's costs should record of that."""

    correction: float | None = None
    """If the rows proved an estimate too low, the factor by which they did."""
    builds_state: bool = False
    """The refresh is only needed for the state tables, with which later batches are incremental."""

    def refreshes_in_a_row(self, before: int) -> int:
        """The count of refreshes chosen for their cost, with this one. Building state restarts it."""
        return 0 if self.builds_state else before + 1


class RefreshIsCheaper(NeedsFallback):
    def __init__(self, text: str, correction: float | None = None, *, builds_state: bool = False) -> None:
        super().__init__(Cause.FULL_IS_CHEAPER, text)
        self.reason = CheaperRefresh(Cause.FULL_IS_CHEAPER, text, correction, builds_state)


@dataclass
class Estimate:
    """An incremental batch's seconds: first from metadata, and then as its first jobs count changed rows."""

    refresh_seconds: float
    source_rows: int
    cores: int
    may_choose_full: bool
    from_metadata: float = 0
    _from_rows: float = 0

    def expect_jobs(self, jobs: float) -> None:
        self.from_metadata += jobs * _JOB_SECONDS

    def expect_appends(self, rows: int) -> None:
        self.from_metadata += self.refresh_seconds * rows / max(self.source_rows, 1)

    def expect_netting(self, rows: int, *, by_checksum: bool) -> None:
        """Add the comparison of the old and new rows of rewritten files."""
        self.from_metadata += rows * (2 * _SCAN_SECONDS if by_checksum else _NET_SECONDS) / self.cores

    def replace(self, share: float) -> None:
        """Count this share of the result as replaced. Raises if the work left exceeds a full refresh."""
        self._from_rows += _REPLACEMENT_FACTOR * share * self.refresh_seconds
        if self.may_choose_full and self._from_rows > self.refresh_seconds:
            changed = min(self._from_rows / self.refresh_seconds / _REPLACEMENT_FACTOR, 1)
            raise RefreshIsCheaper(
                f"the change reaches {changed:.0%} of the rows, so a full refresh is cheaper",
                round(1 + self.refresh_seconds / self._seconds, 3),
            )

    def warm_seconds(self, cost: Cost, *, is_new_jvm: bool) -> float:
        """What the batch took, without the JVM's warm-up."""
        return _without_warm_up(cost.seconds, self._seconds) if is_new_jvm else cost.seconds

    def correction(self, measured_seconds: float) -> float:
        """The factor by which the estimate from metadata was too low."""
        return round(measured_seconds / self._seconds, 3)

    @property
    def _seconds(self) -> float:
        return max(self.from_metadata, _JOB_SECONDS)


def _without_warm_up(measured: float, estimated: float) -> float:
    """Put the seconds above an estimate down to the JVM's warm-up, as far as that can explain them."""
    return min(measured, max(measured - _MAX_WARM_UP_SECONDS, estimated))
