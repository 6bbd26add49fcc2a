"""Cut the frozen rows out of a batch's edit, and report what that leaves out.

A batch is computed as if no row were frozen, and its edit is then compared with the frozen rows. Rows that
the edit would add among them are *late*. A period is *lost* if a source has had rows of it deleted, as by
retention. A lost period is never computed again, unless the run allows history to be discarded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.frozen import record, refusals, retention
from dagster_ips.batch.frozen.edit_rows import EditRows
from dagster_ips.batch.frozen.losses import gains_and_losses, may_have_retention, oldest_replaced
from dagster_ips.batch.frozen.periods import PeriodChange, erased_periods, periods_of
from dagster_ips.batch.frozen.region import Region, at_instant, columns_in
from dagster_ips.batch.frozen.retention import Reach
from dagster_ips.iceberg.cursor import Frozen
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, Interval
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.edit import EVERY_ROW, Edit
from dagster_ips.spark.rows import materialize, no_rows
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.types import spark_schema


@dataclass(frozen=True)
class Protected:
    """An edit that leaves the frozen rows alone."""

    edit: Edit
    record: Frozen | None
    """The record of the frozen periods, to store in the next cursor."""
    late_rows: int = 0
    warning: str | None = None


@dataclass
class Freeze:
    """Protects the frozen rows in one batch, given the asset's condition and the one in its cursor."""

    inputs: Inputs
    queries: QueryReader
    _skipped: ChangeRange = field(default_factory=ChangeRange)

    @classmethod
    def of(cls, inputs: Inputs, queries: QueryReader) -> Freeze | None:
        plan = inputs.plan
        return cls(inputs, queries) if plan.definition.frozen or plan.frozen else None

    @property
    def _plan(self) -> Plan:
        return self.inputs.plan

    def _region_over(self, condition: str, columns: T.StructType) -> Region:
        plan = self._plan
        return Region.of(self.inputs.reader.spark, plan.definition.table, condition, plan.clock, columns)

    @cached_property
    def _stored(self) -> DataFrame:
        assert self._plan.target
        return self.inputs.reader.at(self._plan.target, self._plan.target.head)

    @cached_property
    def _region(self) -> Region | None:
        """The asset's condition over the target's stored columns. `None` if the target has no rows."""
        plan, condition = self._plan, self._plan.definition.frozen
        if not (condition and plan.target and plan.has_stored_rows):
            return None
        return self._region_over(condition, spark_schema(plan.target.schema))

    def skip_frozen_files(self) -> None:
        """Take out of each source's change the deletes that reach only frozen rows."""
        if self._plan.mode is not Mode.FULL:
            self.inputs.sources[:] = map(self._without_frozen_files, self.inputs.sources)

    def _without_frozen_files(self, source: SourceInput) -> SourceInput:
        if source.files.is_append_only or source.span.definition.ignores_deletes or not self._region:
            return source
        if reach := Reach.of(self.queries.now, source.name, self._region):
            source, lost = retention.without_frozen_files(source, reach, self._region)
            self._skipped |= lost
        return source

    @cached_property
    def _thawed(self) -> str | None:
        """SQL for the stored rows that were frozen and no longer are, if there are any."""
        plan, recorded = self._plan, self._plan.frozen
        if not (recorded and plan.recorded_clock and plan.has_stored_rows):
            return None
        was = {at_instant(recorded.condition, at) for at in (plan.recorded_clock.instant, plan.clock)}
        if self._region and plan.target and not plan.has_new_frozen:
            spark, columns = self.inputs.reader.spark, spark_schema(plan.target.schema)
            then = Region.of(
                spark, plan.definition.table, recorded.condition, plan.recorded_clock.instant, columns
            )
            if then.digest == self._region.digest:
                return None
        where = sql.all_of([sql.any_of(sorted(was)), self._region.live if self._region else "true"])
        return None if self._stored.where(where).isEmpty() else where

    def require_nothing_thawed(self) -> None:
        """Raise `NeedsFallback` if rows are no longer frozen, as earlier batches did not update them."""
        plan, recorded = self._plan, self._plan.frozen
        if plan.mode is Mode.FULL or recorded is None:
            return
        if self._thawed or (plan.has_new_frozen and (recorded.late or recorded.lost)):
            raise NeedsFallback(Cause.DEFINITION_CHANGED, "some rows may no longer be frozen")

    def protect(self, edit: Edit, columns: T.StructType | None, query: QueryFingerprint) -> Protected:
        """`columns` are the output's, or `None` if the edit is empty.

        Raises:
            FallbackError: If a backfill, or a boundary that moved back, would erase history.
        """
        plan, region, condition = self._plan, self._region, self._plan.definition.frozen
        if condition and columns and (plan.has_new_frozen or plan.has_new_code or plan.mode is Mode.FULL):
            self._region_over(condition, columns)  # Raises if the condition does not fit the output.
            used = columns_in(condition, no_rows(self.inputs.reader.spark, columns))
            refusals.require_stable_columns(plan.definition, used, query)
        if edit.remove is EVERY_ROW:
            edit = replace(edit, remove=None, replaces_all=True)
        if edit.add is not None and not edit.is_materialized and plan.has_stored_rows:
            edit = replace(edit, add=materialize(edit.add), is_materialized=True)
        if plan.mode is Mode.FULL and self._thawed and columns:
            self._require_safe_thaw(
                EditRows(edit, columns, self._stored, query.volatile_columns), self._thawed
            )
        if condition is None or region is None:
            return Protected(edit, Frozen(condition=condition) if condition else None)
        if columns is None or edit.is_empty:
            late = self._late_so_far(region)
            return Protected(edit, record.next_record(condition, region, self._lost_so_far(region), late))
        rows = EditRows(edit, columns, self._stored, query.volatile_columns)
        if plan.mode is Mode.FULL and plan.stored.cursor is None:
            refusals.require_sources_reach_boundary(plan.definition, rows, region)
        if plan.backfill:
            return self._backfilled(rows, condition, region)
        return self._without_frozen_rows(rows, condition, region)

    def _backfilled(self, rows: EditRows, condition: str, region: Region) -> Protected:
        """A backfill replaces the frozen rows of its own partitions, and no others."""
        plan, partitions, output = self._plan, self._plan.backfill, self._plan.definition.output
        assert partitions and output
        like = no_rows(self.inputs.reader.spark, rows.columns)
        chosen = partitions.condition(like, f"({output.partition_expr})")
        # The edit also reaches other partitions if a key has moved, or if the state tables were rebuilt.
        others = sql.all_of([region.frozen, f"NOT coalesce({chosen}, false)"])
        changes = rows.changes(region, sql.all_of([region.frozen, chosen]))
        kept, lost = replace(region, frozen=f"({others})", is_prefix=False), self._lost_so_far(region)
        remedy = "Backfill only partitions that the sources hold in full"
        erased = erased_periods(changes, lost)
        refusals.require_history_kept(plan.definition, erased, region, "the backfill", remedy)
        applied, earlier = periods_of(changes), self._late_so_far(region)
        late = [span for span in earlier if not applied.overlaps(ChangeRange((span,)))]
        edit = rows.live_part(kept, may_be_empty=True)
        return Protected(edit, record.next_record(condition, region, lost, late))

    def _require_safe_thaw(self, rows: EditRows, thawed: str) -> None:
        definition, recorded = self._plan.definition, self._plan.frozen
        assert recorded
        if definition.may_discard_history:
            return
        # The output may have lost the column of the earlier condition. Its rows then all count as removed.
        kept, used = (
            {name.lower() for name in rows.columns.names},
            columns_in(recorded.condition, rows.stored),
        )
        dropped = [f for f in rows.stored.schema.fields if f.name in used and f.name.lower() not in kept]
        columns = stored_schema(T.StructType([*rows.columns.fields, *dropped]), {})
        region = self._region_over(recorded.condition, columns)
        changes = replace(rows, columns=columns).changes(region, thawed)
        erased = erased_periods(
            changes, self._gains_and_losses(region, changes)[1] | self._lost_so_far(region)
        )
        remedy = f"Restore frozen={recorded.condition!r}, or move the boundary back less far"
        refusals.require_history_kept(definition, erased, region, "unfreezing them", remedy)

    def _without_frozen_rows(self, rows: EditRows, condition: str, region: Region) -> Protected:
        where, older = region.frozen, ChangeRange()
        if rows.edit.replaces_all:
            where, older = self._comparable_part(rows, region)
        changes = rows.changes(region, where)
        gains, losses = UNBOUNDED, ChangeRange()
        if any(each.removed for each in changes):
            gains, losses = self._gains_and_losses(region, changes)
        lost = self._lost_so_far(region) | older | erased_periods(changes, losses)
        earlier = self._late_so_far(region, periods_of(c for c in changes if c.shrinks and not c.added))
        # A total that only lost some of its source rows differs too, but nothing in it is late.
        arrived = gains | ChangeRange(tuple(earlier))
        late = [
            c for c in changes if c.added and (c.overlaps(arrived) or not (c.removed and c.overlaps(lost)))
        ]
        count, warning = sum(each.added for each in late), None
        if late:
            found = record.next_record(condition, region, lost, [each.span for each in late])
            warning = record.late_warning(self._plan, found, count)
        spans = [*(() if rows.edit.replaces_all else earlier), *(each.span for each in late)]
        live = rows.live_part(region, may_be_empty=bool(changes))
        return Protected(live, record.next_record(condition, region, lost, spans), count, warning)

    def _comparable_part(self, rows: EditRows, region: Region) -> tuple[str, ChangeRange]:
        """Split the frozen rows at the first frozen period for which the new result has a row.

        Returns SQL for the frozen rows from that period on, which can be compared with the result, and the
        range of the stored periods before it.
        """

        def end(table: DataFrame, how: str, where: str) -> object:
            return (
                table.where(region.frozen)
                .where(where)
                .selectExpr(f"{how}({region.period()})")
                .collect()[0][0]
            )

        first = end(rows.added, "min", "true")
        reached = "false" if first is None else region.from_period(first)
        last = end(self._stored, "max", f"NOT coalesce({reached}, false)")
        older = ChangeRange() if last is None else ChangeRange(((None, last),))
        if self._plan.stored.cursor is None and None not in (first, last):
            # The table is being adopted, so its sources may already have lost part of their first period.
            reaches = (Reach.of(self.queries.now, name, region) for name in self._plan.definition.sources)
            older = ChangeRange(((None, first),))
            for reach in filter(None, reaches):
                older |= reach.affected(ChangeRange(((first, first),)))
        return sql.all_of([region.frozen, reached]), older

    def _gains_and_losses(
        self, region: Region, changes: Sequence[PeriodChange]
    ) -> tuple[ChangeRange, ChangeRange]:
        """The periods that may have gained source rows since the cursor, and those that have fewer."""
        gains = losses = ChangeRange()
        if self._plan.stored.cursor is None and not self._plan.stored.lost:
            return UNBOUNDED, losses  # An adopted table has no history here.
        reaches = {s.name: Reach.of(self.queries.now, s.name, region) for s in self.inputs.sources}
        for source in self.inputs.sources:
            span = source.span
            if span.position is None or span.lost_position:
                return UNBOUNDED, UNBOUNDED
            if source.is_full:
                source = SourceInput(source.reader, replace(span, from_snapshot=span.position.snapshot))
                source = self._without_frozen_files(source)
            gained, lost = gains_and_losses(source, reaches[span.name], region)
            gains, losses = gains | gained, losses | lost
            if not any(reaches.values()) and may_have_retention(source):
                # Only the target shows which period is the sources' oldest.
                gone = self._lost_so_far(region) | periods_of(c for c in changes if c.shrinks and not c.added)
                replaced = [c for c in changes if c.removed and not c.overlaps(gone)]
                losses |= oldest_replaced(replaced, self._stored, gone, region)
        return gains, losses

    def _late_so_far(self, region: Region, emptied: ChangeRange | None = None) -> list[Interval]:
        """The late periods that the cursor records, except those that retention has now reached."""
        gone = self._skipped | (emptied or ChangeRange())
        late = record.late_periods(self._plan.frozen, region)
        return [span for span in late if span[0] != span[1] or not gone.overlaps(ChangeRange((span,)))]

    def _lost_so_far(self, region: Region) -> ChangeRange:
        """The lost periods that the cursor records, and those of the deletes that this batch has skipped."""
        is_todays = self._region is not None and self._region.column == region.column
        skipped = self._skipped if is_todays or self._skipped.is_empty else UNBOUNDED
        return skipped | record.lost_periods(self._plan.frozen, region)
