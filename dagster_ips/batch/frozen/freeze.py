"""Cut the frozen rows out of a batch's edit, and report what that leaves out.

A batch is computed as if no row were frozen, and its edit is then compared with the frozen rows. What it
would add there is *late*. Where it would remove rows because a source has fewer, the period is *lost*, and
nothing may compute that period again unless the user says that its history may go.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG, Mode, Plan
from dagster_ips.batch.frozen import retention
from dagster_ips.batch.frozen.losses import gains_and_losses
from dagster_ips.batch.frozen.periods import PeriodChange, by_period, periods_of
from dagster_ips.batch.frozen.region import Region, at_instant, columns_in, describe
from dagster_ips.batch.frozen.retention import Reach
from dagster_ips.engine.strategies.merge_aggregates import MergeAggregates
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.iceberg.cursor import Frozen
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, Interval
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta, differing, with_weight
from dagster_ips.spark.edit import EVERY_ROW, Edit, Removal, without_location
from dagster_ips.spark.rows import conform, materialize
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.types import spark_schema

_MAX_STORED_INTERVALS = 50


@dataclass(frozen=True)
class Protected:
    """An edit that leaves the frozen rows alone."""

    edit: Edit
    record: Frozen | None
    """For the next cursor."""
    late_rows: int = 0
    warning: str | None = None


@dataclass
class Freeze:
    """The frozen rows of one batch: those of today's condition, and those of the cursor's."""

    inputs: Inputs
    queries: QueryReader
    _skipped: ChangeRange = field(default_factory=ChangeRange)
    _volatile: Collection[str] = ()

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
        """Today's region, if the target has rows. Their own columns must decide which of them are frozen."""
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
        """Raise `NeedsFallback` if an incremental batch would build on rows that earlier ones left stale."""
        plan, recorded = self._plan, self._plan.frozen
        if plan.mode is Mode.FULL or recorded is None:
            return
        if self._thawed or (plan.has_new_frozen and (recorded.late or recorded.lost)):
            raise NeedsFallback(Cause.DEFINITION_CHANGED, "rows that were frozen may no longer be")

    def protect(self, edit: Edit, columns: T.StructType | None, query: QueryFingerprint) -> Protected:
        """`columns` are the output's, or `None` if the edit is empty.

        Raises:
            FallbackError: If a backfill, or a boundary that moved back, would erase history.
        """
        plan, region, condition = self._plan, self._region, self._plan.definition.frozen
        self._volatile = query.volatile_columns
        if condition and columns and (plan.has_new_frozen or plan.has_new_code or plan.mode is Mode.FULL):
            self._require_fit(condition, columns, query)
        if edit.remove is EVERY_ROW:
            edit = replace(edit, remove=None, replaces_all=True)
        if edit.add is not None and not edit.is_materialized and plan.has_stored_rows:
            edit = replace(edit, add=materialize(edit.add), is_materialized=True)
        if plan.mode is Mode.FULL and self._thawed and columns:
            self._require_safe_thaw(edit, columns, self._thawed)
        if condition is None or region is None:
            return Protected(edit, Frozen(condition=condition) if condition else None)
        if columns is None or edit.is_empty:
            return Protected(edit, self._record(region, self._lost_so_far(region), self._late_so_far(region)))
        if plan.mode is Mode.FULL and plan.stored.cursor is None:
            self._require_sources_reach_boundary(edit, columns, region)
        if plan.backfill:
            return self._backfilled(edit, columns, region)
        return self._without_frozen_rows(edit, columns, region)

    def _require_fit(self, condition: str, columns: T.StructType, query: QueryFingerprint) -> None:
        self._region_over(condition, columns)
        definition, used = self._plan.definition, columns_in(condition, self._no_rows(columns))
        problem, strategy = None, definition.strategy
        if volatile := [name for name in used if name in query.volatile_columns]:
            problem = f"{volatile[0]} has another value each time that a row is computed"
        elif query.by_declaration and isinstance(strategy, MergeAggregates):
            others = [name for name in used if name.lower() not in map(str.lower, strategy.keys)]
            problem = f"{others[0]} is not a key of {strategy.describe()}" if others else None
        if problem:
            raise StrategyError(
                f"{definition.table}: frozen={condition!r} cannot work, as {problem}. Nothing was changed. "
                "Freeze rows by a column that stays the same, such as the day of the event."
            )

    def _require_sources_reach_boundary(self, edit: Edit, columns: T.StructType, region: Region) -> None:
        """An adopted table must not lose the rows between its boundary and the sources' oldest."""
        definition = self._plan.definition
        if definition.may_discard_history or (
            definition.output and definition.output.existing_rows != "refuse"
        ):
            return
        ((first,),) = self._added(edit, columns).selectExpr(f"min({region.period()})").collect()
        older = "true" if first is None else f"NOT {region.from_period(first)}"
        erased = by_period(with_weight(self._stored.where(region.live).where(older), -1), region.period())
        if erased:
            periods = describe(periods_of(erased), region.column, region.type_name)
            raise FallbackError(
                f"{definition.table}: its rows for {periods} are not frozen, and are older than all that "
                "the sources give, so the first run would erase them. "
                "Nothing was changed. Make frozen cover those rows. With the run tag "
                f"{DISCARD_HISTORY_TAG}={definition.table}, they are removed."
            )

    def _backfilled(self, edit: Edit, columns: T.StructType, region: Region) -> Protected:
        partitions, output = self._plan.backfill, self._plan.definition.output
        assert partitions and output
        chosen = partitions.condition(self._no_rows(columns), f"({output.partition_expr})")
        # The edit also reaches other partitions if a key has moved, or if the state tables were rebuilt.
        others = sql.all_of([region.frozen, f"NOT coalesce({chosen}, false)"])
        changes = self._changes(edit, columns, region, sql.all_of([region.frozen, chosen]))
        kept, lost = replace(region, frozen=f"({others})", is_prefix=False), self._lost_so_far(region)
        self._require_history(
            changes, lost, region, "the backfill", "Backfill only partitions that they hold in full"
        )
        applied = periods_of(changes)
        late = [span for span in self._late_so_far(region) if not applied.overlaps(ChangeRange((span,)))]
        edit = self._live_part(edit, columns, kept, may_be_empty=True)
        return Protected(edit, self._record(region, lost, late))

    def _require_safe_thaw(self, edit: Edit, columns: T.StructType, thawed: str) -> None:
        assert self._plan.frozen
        if self._plan.definition.may_discard_history:
            return
        # The output may have lost the column of the earlier condition. Its rows then all count as removed.
        dropped = [
            each
            for each in self._stored.schema.fields
            if each.name.lower() not in map(str.lower, columns.names)
        ]
        used = columns_in(self._plan.frozen.condition, self._stored)
        columns = stored_schema(T.StructType([*columns.fields, *(f for f in dropped if f.name in used)]), {})
        region = self._region_over(self._plan.frozen.condition, columns)
        changes = self._changes(edit, columns, region, thawed)
        lost = self._gains_and_losses(region)[1] | self._lost_so_far(region)
        remedy = f"Restore frozen={self._plan.frozen.condition!r}, or move the boundary back less far"
        self._require_history(changes, lost, region, "unfreezing them", remedy)

    def _require_history(
        self, changes: Sequence[PeriodChange], lost: ChangeRange, region: Region, action: str, remedy: str
    ) -> None:
        definition = self._plan.definition
        erased = periods_of(
            each for each in changes if each.shrinks or (each.removed and each.overlaps(lost))
        )
        if not (erased.is_empty or definition.may_discard_history):
            raise FallbackError(
                f"{definition.table}: its sources have lost rows that the frozen rows of "
                f"{describe(erased, region.column, region.type_name)} reflect, so {action} would erase "
                f"history. Nothing was changed. {remedy}. With the run tag {DISCARD_HISTORY_TAG}="
                f"{definition.table}, those rows are replaced by what the sources now give."
            )

    def _without_frozen_rows(self, edit: Edit, columns: T.StructType, region: Region) -> Protected:
        where, older = region.frozen, ChangeRange()
        if edit.replaces_all:
            where, older = self._comparable_part(edit, columns, region)
        changes = self._changes(edit, columns, region, where)
        gains, losses = UNBOUNDED, ChangeRange()
        if any(each.removed for each in changes):
            gains, losses = self._gains_and_losses(region)
        gone = (each for each in changes if each.shrinks or (each.removed and each.overlaps(losses)))
        lost, earlier = self._lost_so_far(region) | older | periods_of(gone), self._late_so_far(region)
        # A total that only lost some of its source rows differs too, but nothing in it is late.
        arrived = gains | ChangeRange(tuple(earlier))
        late = [
            c for c in changes if c.added and (c.overlaps(arrived) or not (c.removed and c.overlaps(lost)))
        ]
        count, warning = sum(each.added for each in late), None
        if late:
            warning = late_warning(
                self._plan, describe(periods_of(late), region.column, region.type_name), count
            )
        spans = [*(() if edit.replaces_all else earlier), *(each.span for each in late)]
        live = self._live_part(edit, columns, region, may_be_empty=bool(changes))
        return Protected(live, self._record(region, lost, spans), count, warning)

    def _comparable_part(self, edit: Edit, columns: T.StructType, region: Region) -> tuple[str, ChangeRange]:
        """SQL for the frozen periods that the sources still reach, and the stored periods before those."""

        def end(rows: DataFrame, how: str, where: str) -> object:
            return (
                rows.where(region.frozen).where(where).selectExpr(f"{how}({region.period()})").collect()[0][0]
            )

        first = end(self._added(edit, columns), "min", "true")
        reached = "false" if first is None else region.from_period(first)
        last = end(self._stored, "max", f"NOT coalesce({reached}, false)")
        older = ChangeRange() if last is None else ChangeRange(((None, last),))
        if self._plan.stored.cursor is None and None not in (first, last):
            # No batch saw where the retention of an adopted table's sources cut, which may be in that period.
            reaches = (Reach.of(self.queries.now, name, region) for name in self._plan.definition.sources)
            older = ChangeRange(((None, first),))
            for reach in filter(None, reaches):
                older |= reach.affected(ChangeRange(((first, first),)))
        return sql.all_of([region.frozen, reached]), older

    def _no_rows(self, columns: T.StructType) -> DataFrame:
        return conform(self.inputs.reader.spark.range(0).drop("id"), columns)

    def _added(self, edit: Edit, columns: T.StructType) -> DataFrame:
        return self._no_rows(columns) if edit.add is None else conform(edit.add, columns)

    def _removed(self, edit: Edit, columns: T.StructType, where: str) -> DataFrame | None:
        """The stored rows that the edit removes, of those that meet `where`."""
        rows, remove = conform(self._stored, columns).where(where), edit.remove
        if edit.replaces_all or remove is None:
            return rows if edit.replaces_all else None
        if (located := _whole_rows(remove, columns)) is not None:
            return conform(without_location(located), columns).where(where)
        rows = rows.where(remove.where)
        return remove.keys.semi_join(rows, remove.columns) if remove.keys else rows

    def _changes(self, edit: Edit, columns: T.StructType, region: Region, where: str) -> list[PeriodChange]:
        """How the edit would change the rows that meet `where`. A new column or a load time is no change."""
        stored = {name.lower() for name in self._stored.columns}
        compared = [
            # The last digits of a sum depend on the order of its rows.
            f"CAST({name} AS FLOAT) AS {name}" if each.dataType == T.DoubleType() else name
            for each in columns.fields
            if each.name.lower() in stored and each.name not in self._volatile
            for name in [sql.quote(each.name)]
        ]
        change = Delta(self._added(edit, columns).where(where), self._removed(edit, columns, where))
        change = change.map(lambda rows: rows.selectExpr(*compared))
        rows = (
            change.weighted() if change.removed is None else differing(change.consolidated(sorts_maps=True))
        )
        return by_period(rows, region.period())

    def _live_part(self, edit: Edit, columns: T.StructType, region: Region, *, may_be_empty: bool) -> Edit:
        live, remove = region.live, edit.remove
        add, changed = (None if rows is None else rows.where(live) for rows in (edit.add, edit.changed))
        removed = self._removed(edit, columns, live)
        if edit.replaces_all:
            remove, changed = Removal(live), Delta(self._added(edit, columns).where(live), removed).weighted()
        elif remove:
            if (located := _whole_rows(remove, columns)) is not None:
                located = located.where(live)
            remove = replace(remove, where=sql.all_of([remove.where, live]), located=located)
        if may_be_empty and not edit.replaces_all:
            add = None if add is None or add.isEmpty() else add
            remove = None if removed is None or removed.isEmpty() else remove
        return Edit(add=add, add_count=edit.add_count, remove=remove, changed=changed)

    def _gains_and_losses(self, region: Region) -> tuple[ChangeRange, ChangeRange]:
        """The periods that may have gained source rows since the cursor, and those that have fewer."""
        gains = losses = ChangeRange()
        if self._plan.stored.cursor is None and not self._plan.stored.lost:
            return UNBOUNDED, losses  # An adopted table has no history here.
        for source in self.inputs.sources:
            span = source.span
            if span.position is None or span.lost_position:
                return UNBOUNDED, UNBOUNDED
            if source.is_full:
                source = SourceInput(source.reader, replace(span, from_snapshot=span.position.snapshot))
                source = self._without_frozen_files(source)
            gained, lost = gains_and_losses(source, Reach.of(self.queries.now, span.name, region), region)
            gains, losses = gains | gained, losses | lost
        return gains, losses

    def _lost_so_far(self, region: Region) -> ChangeRange:
        recorded = self._plan.frozen
        is_todays = self._region is not None and self._region.column == region.column
        lost = self._skipped if is_todays or self._skipped.is_empty else UNBOUNDED
        if recorded and recorded.lost:
            lost |= ChangeRange(recorded.lost) if _has_same_periods(recorded, region) else UNBOUNDED
        return lost

    def _late_so_far(self, region: Region) -> Sequence[Interval]:
        recorded = self._plan.frozen
        return recorded.late if recorded and _has_same_periods(recorded, region) else ()

    def _record(self, region: Region, lost: ChangeRange, late: Sequence[Interval]) -> Frozen:
        spans = tuple(dict.fromkeys(late))  # Neighbours are not merged, as a backfill may apply only one.
        if len(spans) > _MAX_STORED_INTERVALS:
            spans = ChangeRange(spans).at_most(_MAX_STORED_INTERVALS).intervals
        return Frozen(
            condition=self._plan.definition.frozen or "",
            column=region.column,
            column_type=region.type_name,
            lost=lost.at_most(_MAX_STORED_INTERVALS).intervals,
            late=spans,
        )


def late_warning(plan: Plan, periods: str, count: int | None = None) -> str:
    output = plan.definition.output
    rows = "Late rows" if count is None else f"{count:,} late row{'s' * (count != 1)}"
    remedy = "backfill their partitions" if output and output.partition_expr else "move the boundary back"
    return (
        f"{rows} for {periods} fell among the frozen rows, and changed nothing. To apply late rows, {remedy}."
    )


def _has_same_periods(recorded: Frozen, region: Region) -> bool:
    is_same_type = recorded.column_type == region.type_name or {recorded.column_type, region.type_name} == {
        "int",
        "long",
    }
    return is_same_type and recorded.column == region.column


def _whole_rows(remove: Removal, columns: T.StructType) -> DataFrame | None:
    """The located rows, unless the writer has read only their keys or positions."""
    return (
        remove.located
        if remove.located is not None and {*columns.names} <= {*remove.located.columns}
        else None
    )
