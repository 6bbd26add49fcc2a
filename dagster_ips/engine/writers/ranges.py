"""Replace the stored rows of the grains that changed, such as days."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.grains import Grains, collect_by_difference, collect_grains
from dagster_ips.engine.writers.base import Writer
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, grain_of
from dagster_ips.spark import sql
from dagster_ips.spark.delta import ADDED_COPIES, WEIGHT, Delta, differing
from dagster_ips.spark.edit import Edit, Removal
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name, filter_for
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import materialize


@dataclass(frozen=True)
class RangeWriter(Writer):
    grains: Grains
    complete_only: bool = False
    """Whether a grain is held back until the watermark has passed its end."""

    def finish(self, output: DataFrame) -> DataFrame:
        if not self.complete_only:
            return output
        complete = _until(UNBOUNDED, self._last_complete(self.batch.watermarks[1]))
        return without_pushdown(output).where(self.grains.condition_on(output, complete))

    def rows_of_partitions(self, expression: str, partitions: Partitions) -> DataFrame:
        """A window function hides a condition from Spark's scans, so the query is asked for the grains."""
        type_name = self.query.range_type(self.grains)
        values = partitions.values(type_name)
        if values is None or (bare_name(expression) or "").lower() != self.grains.column.lower():
            return super().rows_of_partitions(expression, partitions)
        wanted = self.grains.covering(type_name, ChangeRange(values.intervals))
        result = self.finish(self.query.rows_of_grains(self.grains, wanted, is_backfill=True))
        return result.where(partitions.condition(result, expression))

    def increment(self) -> Edit:
        due = self.query.changed_grains(self.grains)
        if self.complete_only:
            before, now = map(self._last_complete, self.batch.watermarks)
            if now is not None and (before is None or before < now):
                due |= ChangeRange(((None if before is None else before + 1, now),))
            due = _until(due, now)
        if due.is_empty:
            return Edit()
        due = due.at_most(self.batch.tuning.max_range_intervals)
        return self.replace(materialize(self.query.rows_of_grains(self.grains, due)), due)

    def replace(self, new: DataFrame, due: ChangeRange) -> Edit:
        """`new` has the materialized rows of the due grains. Only the grains that differ are written."""
        tuning, grains = self.batch.tuning, self.grains
        change = Delta(
            added=new, removed=self.batch.target.rows(like=new).where(grains.condition_on(new, due))
        )
        changed = None
        if self._has_few_rows(new, due):  # One comparison then finds the grains and counts the rows.
            rows = change.consolidated(is_materialized=True)
            measures = f"bool_or({WEIGHT} != 0) AS differs", f"sum({ADDED_COPIES}) AS n"
            by_grain = rows.groupBy(F.expr(f"{self._index(new)} AS g")).agg(*map(F.expr, measures))
            by_difference, size = collect_by_difference(by_grain, tuning.max_grains)
            stale, changed = by_difference[True], differing(rows)
        else:
            stale, size = self._stale_by_checksum(change)
        if stale.is_empty:
            return Edit()
        stale = stale.at_most(tuning.max_range_intervals)
        where = sql.all_of(grains.condition_on(new, each) for each in (stale, due))
        if changed is None:
            changed = differing(change.map(lambda rows: rows.where(where)).consolidated())
        remove = Removal(where, columns=[sql.quote(grains.column)])
        return Edit(add=new.where(where), add_count=size, remove=remove, changed=changed)

    def _index(self, rows: DataFrame) -> str:
        return self.grains.index(sql.quote(self.grains.column), self.grains.type_in(rows))

    def _has_few_rows(self, new: DataFrame, due: ChangeRange) -> bool:
        """An estimate from metadata, which has the size of the change but not that of the query's result."""
        target, room = self.batch.target, self.batch.tuning.max_compared_rows - self.batch.changed_size
        if room <= 0 or target.table is None or target.row_count < room:
            return room > 0
        name, type_name = sql.quote(self.grains.column), self.grains.type_in(new)
        scan = filter_for(new.sparkSession, target.table, name, type_name, self.grains.values(type_name, due))
        return target.rows_within(scan.bounds) < room

    def _stale_by_checksum(self, change: Delta) -> tuple[ChangeRange, int]:
        """The grains that differ, and the number of new rows.

        A checksum that differs proves a change. Only the other grains are compared row by row.
        """
        tuning, index = self.batch.tuning, self._index(change.added)
        sums = change.checksums(index)
        if not isinstance(self.grains.size, int):  # There are few grains of time.
            sums = sums.coalesce(1)
        by_difference, size = collect_by_difference(sums, tuning.max_grains)
        if by_difference[False].is_empty:
            return by_difference[True], size
        alike = self.grains.condition_on(
            change.added, by_difference[False].at_most(tuning.max_range_intervals)
        )
        rows = differing(change.map(lambda rows: rows.where(alike)).consolidated())
        return by_difference[True] | collect_grains(rows.selectExpr(f"{index} AS g"), tuning.max_grains), size

    def _last_complete(self, watermark: int | None) -> int | None:
        return None if watermark is None else grain_of(watermark, str(self.grains.size)) - 1


def _until(grains: ChangeRange, last: int | None) -> ChangeRange:
    spans = [] if last is None else [(a, last if b is None else min(b, last)) for a, b in grains.intervals]
    return ChangeRange(tuple((a, b) for a, b in spans if a is None or a <= b), grains.has_nulls)
