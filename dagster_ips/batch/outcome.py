"""What a batch did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dagster_ips.batch.decision import Plan
from dagster_ips.batch.edits import warnings_for
from dagster_ips.batch.reading import SourceInput
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.extent import Volume
from dagster_ips.iceberg.fingerprint import Verdict
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.audits import AuditResult
from dagster_ips.spark.partitions import PartitionValues


@dataclass(frozen=True)
class Reading:
    """What a batch read of one source."""

    icdc_table: str | None = None
    ranges: Mapping[str, ChangeRange] = field(default_factory=dict)
    read: Volume = field(default_factory=Volume)
    whole: Volume = field(default_factory=Volume)

    @classmethod
    def of(cls, source: SourceInput) -> Reading:
        volumes = source.reader.env.lake.with_retries(source.table.name, source.volumes)
        return cls(source.icdc_name, source.ranges, *volumes)


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    target: TableState | None
    snapshot: int | None
    """The target's snapshot that holds the cursor."""
    cursor: Cursor | None
    readings: Mapping[str, Reading]
    rows_written: int = 0
    changed_values: PartitionValues | None = None
    """The values of `partition_expr` in the rows that were added or removed."""
    audits: tuple[AuditResult, ...] = ()
    explanation: str | None = None
    """Under `Auto`, the derived plan in words."""
    estimate: str | None = None
    """Under `Auto`, how the cost of an incremental batch compared with that of a full refresh."""
    judged: Verdict | None = None
    """Under a declared strategy, the verdict of this batch, if the function was called."""

    @property
    def verdict(self) -> Verdict | None:
        return self.judged or (self.cursor.verdict if self.cursor else None)

    @property
    def warnings(self) -> list[str]:
        return warnings_for(self.plan, self.judged)

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.plan.reason.text, self.estimate)))

    @classmethod
    def of_nothing(cls, plan: Plan) -> Outcome:
        def whole(table: TableState, snapshot: int | None) -> Volume:
            return Volume(table.total(snapshot, "total-data-files"), table.total(snapshot, "total-records"))

        readings = {s.name: Reading(whole=whole(s.table, s.to_snapshot)) for s in plan.sources}
        return cls(plan, plan.target, plan.stored.snapshot, plan.cursor, readings)
