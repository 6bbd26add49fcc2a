"""What a batch did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.decide.decision import Plan
from dagster_ips.batch.verdict import Verdict, verdict_for
from dagster_ips.iceberg.costs import Cost, Costs
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.extent import Volume
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase
from dagster_ips.spark.audits import AuditResult
from dagster_ips.spark.row_counts import PartitionValues, RowCounts


@dataclass(frozen=True)
class Reading:
    """What a batch read of one source."""

    icdc_table: str | None = None
    ranges: Mapping[str, ChangeRange] = field(default_factory=dict)
    read: Volume = field(default_factory=Volume)
    whole: Volume = field(default_factory=Volume)
    changed: Volume = field(default_factory=Volume)
    """The volume of the changed files."""

    @classmethod
    def of(cls, source: SourceInput) -> Reading:
        volumes = source.with_retries(source.volumes)
        return cls(source.icdc_name, source.reported_ranges(), *volumes, source.changed_volume)


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    target: TableState | None
    snapshot: int | None
    """The target's snapshot that holds the cursor."""
    cursor: Cursor | None
    readings: Mapping[str, Reading]
    rows_written: int = 0
    rows: RowCounts = field(default_factory=RowCounts)
    changed_values: PartitionValues | None = None
    audits: tuple[AuditResult, ...] = ()
    explanation: str | None = None
    """How the target is maintained, in words."""
    remark: str | None = None
    """Why the batch did more than apply a change, if it did."""
    cost: Cost | None = None
    """What computing and staging the batch took. `None` if it needed no Spark."""
    advice: Sequence[str] = ()
    """What would have made the batch cheaper, with the largest saving first."""
    warnings: Sequence[str] = ()
    """Warnings about the batch's rows, such as tied events in a change feed."""
    late_rows: int = 0
    """Rows that were not written, as they fall among the frozen rows."""
    upkeep: Sequence[str] = ()
    """What upkeep did before the batch."""
    seconds: Mapping[Phase, float] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict | None:
        return verdict_for(self.plan.definition.strategy, self.cursor.query if self.cursor else None)

    @property
    def last_refresh(self) -> Cost | None:
        """The cost of the last full refresh before this batch."""
        return next(reversed(Costs.of(self.plan.target).refreshes), None)

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.plan.reason.text, self.remark)))

    @classmethod
    def of_nothing(cls, plan: Plan) -> Outcome:
        def whole(table: TableState, snapshot: int | None) -> Volume:
            return Volume(table.total(snapshot, "total-data-files"), table.total(snapshot, "total-records"))

        readings = {s.name: Reading(whole=whole(s.table, s.to_snapshot)) for s in plan.sources}
        return cls(plan, plan.target, plan.stored.snapshot, plan.cursor, readings)
