"""Recompute the ranges of time, or of numbers, that a change can affect."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.key_fit import KeyFit, Margins
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.columns import (
    require_columns,
    require_same_type,
    required_expression,
)
from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.ranges import (
    MICROS_PER_DAY,
    MICROS_PER_HOUR,
    UNBOUNDED,
    ChangeRange,
    grain_of,
    grain_start,
    union,
)
from dagster_ips.query.findings import Findings
from dagster_ips.query.periods import Period
from dagster_ips.query.query import Scope
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.spark import sql
from dagster_ips.spark.delta import ADDED_COPIES, WEIGHT, Delta, differing
from dagster_ips.spark.edit import Edit, Removal
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name, base_column, filter_for
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import materialize, union as union_rows
from dagster_ips.spark.time_zone import is_utc
from dagster_ips.spark.types import iceberg_type, type_of


@dataclass(frozen=True)
class RecomputeRange(Strategy):
    """For a function whose output at t comes from input in [t - preceding, t + following].

    Args:
        column: A date, timestamp or integer column of the target.
        grain: `"hour"`, `"day"`, `"month"` or `"year"` in UTC, or a width for an integer column.
        preceding: How many grains back the function looks. `None` is a running total.
        following: How many grains ahead it looks.
        complete_only: Hold a grain back until the watermark has passed its end.

    Raises:
        DefinitionError: If `grain` is unknown, `preceding` or `following` is negative, or `complete_only`
            is given with a width.
        StrategyError: In a run, if the output or a source lacks `column`, or its type has no such grain.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.rolling_week",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.RecomputeRange("day", grain="day", preceding=6),
        )
        def rolling_week(plays: DataFrame) -> DataFrame:
            week = "PARTITION BY account ORDER BY day RANGE BETWEEN 6 PRECEDING AND CURRENT ROW"
            return plays.selectExpr("account", "day", f"sum(seconds) OVER ({week}) AS seconds").distinct()
        ```
    """

    column: str
    _: KW_ONLY
    grain: str | int = "day"
    preceding: int | None = 0
    following: int = 0
    complete_only: bool = False

    recomputes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        is_width = type(self.grain) is int and self.grain > 0
        margins = (self.following, 0 if self.preceding is None else self.preceding)
        problem = None
        if not isinstance(self.column, str) or not self.column.strip():
            problem = f"column is {self.column!r}. Give one column's name."
        elif not is_width and self.grain not in ("hour", "day", "month", "year"):
            problem = f"grain is {self.grain!r}. Use 'hour', 'day', 'month', 'year' or a positive integer."
        elif not all(type(margin) is int and margin >= 0 for margin in margins):
            problem = "preceding and following count grains. Give integers from 0 up."
        elif self.complete_only and is_width:
            problem = "complete_only waits for event time. Use a grain of time, not a width."
        if problem:
            raise DefinitionError(f"RecomputeRange: {problem}")

    @property
    def range_column(self) -> str:
        return self.column

    @property
    def needs_watermark(self) -> bool:
        return self.complete_only

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        require_columns(table, output, [self.column], "range column")
        self._require_fit(table, iceberg_type(type_of(output, sql.quote(self.column))))
        require_same_type(table, sources, output, self.column)

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        kind = iceberg_type(query.columns[self.column.lower()].type)
        margins = Margins(
            preceding=math.inf if self.preceding is None else self.preceding,
            following=self.following,
            grain=self.grain if isinstance(self.grain, int) else Period(self.grain),
            index=lambda expression: self._index(expression, kind),
        )
        return KeyFit(query, sources, self.column, margins).for_recomputing()

    def _require_fit(self, table: str, kind: str) -> None:
        fits = {"int", "long"} if isinstance(self.grain, int) else TEMPORAL
        if kind not in fits or (kind, self.grain) == ("date", "hour"):
            raise StrategyError(
                f"{table}: the range column {self.column!r} is a {kind}, which has no grain {self.grain!r}. "
                "Use a timestamp, a date with a grain of a day or more, or an integer with an integer "
                "grain."
            )

    def increment(self, batch: Batch) -> Edit:
        changed = union(self._changed_grains(batch, each) for each in batch.sources if each.changed_size)
        preceding, following = self._margins(batch)
        due = _widened(changed, following, preceding)
        if preceding is None and not changed.is_empty:
            # A running total may sort NULL first or last, so NULL can come before and after any grain.
            due = UNBOUNDED if changed.has_nulls else due | ChangeRange(has_nulls=True)
        if self.complete_only:
            before, now = map(self._last_complete, batch.watermarks)
            if now is not None and (before is None or before < now):
                due |= ChangeRange(((None if before is None else before + 1, now),))
            due = _until(due, now)
        if due.is_empty:
            return Edit()
        due = due.at_most(batch.tuning.max_range_intervals)
        return self.replace(batch, materialize(self._compute(batch, due)), due)

    def _changed_grains(self, batch: Batch, source: Input) -> ChangeRange:
        """From metadata, if each changed partition lies in one grain. Otherwise from the changed rows."""
        expression, kind = self._in_source(source)
        path = base_column(source.table.fields, expression[1:-1]) if bare_name(expression) else None
        if path and (partitions := source.changed_partitions(source.table.fields[path])) is not None:
            spans = [span for values in partitions for span in values.intervals]
            if all(a is not None and self._index_of(a, kind) == self._index_of(b, kind) for a, b in spans):
                return self.covering(kind, union(partitions))[0]
        index = f"{self._index(expression, kind)} AS g"
        indexes = union_rows(rows.selectExpr(index) for rows in source.unnetted_change.sides)
        return _all_grains(indexes, batch.tuning.max_grains)

    def covering(self, kind: str, values: ChangeRange) -> tuple[ChangeRange, ChangeRange]:
        """The grains that hold these values, and all the values in those grains."""
        spans = (
            (None if a is None else self._index_of(a, kind), None if b is None else self._index_of(b, kind))
            for a, b in values.intervals
        )
        grains = ChangeRange(tuple(spans), values.has_nulls)
        return grains, self._values(kind, grains)

    def replace(self, batch: Batch, new: DataFrame, due: ChangeRange) -> Edit:
        """`new` has the materialized output of the due grains. Only grains that differ are written."""
        name, kind = self._in_output(new)
        change = Delta(added=new, removed=batch.target.rows(like=new).where(self._where(name, kind, due)))
        changed = None
        if self._has_few_rows(batch, new, due):  # One comparison then finds the grains and counts the rows.
            rows = change.consolidated(is_materialized=True)
            measures = f"bool_or({WEIGHT} != 0) AS differs", f"sum({ADDED_COPIES}) AS n"
            by_grain = rows.groupBy(F.expr(f"{self._index(name, kind)} AS g")).agg(*map(F.expr, measures))
            grains, size = _grains(by_grain, batch.tuning.max_grains)
            stale, changed = grains[True], differing(rows)
        else:
            stale, size = self._stale_by_checksum(batch, change)
        if stale.is_empty:
            return Edit()
        stale = stale.at_most(batch.tuning.max_range_intervals)
        where = sql.all_of(self._where(name, kind, each) for each in (stale, due))
        if changed is None:
            changed = differing(change.map(lambda rows: rows.where(where)).consolidated())
        return Edit(
            add=new.where(where), add_count=size, remove=Removal(where, columns=[name]), changed=changed
        )

    def _has_few_rows(self, batch: Batch, new: DataFrame, due: ChangeRange) -> bool:
        """As far as metadata tells, which knows the size of the change and not that of the output."""
        target, room = batch.target, batch.tuning.max_compared_rows - batch.changed_size
        if room <= 0 or target.state is None or target.row_count < room:
            return room > 0
        name, kind = self._in_output(new)
        scan = filter_for(new.sparkSession, target.state, name, kind, self._values(kind, due))
        return target.rows_within(scan.bounds) < room

    def _stale_by_checksum(self, batch: Batch, change: Delta) -> tuple[ChangeRange, int]:
        """The grains that differ, and the number of new rows.

        A checksum that differs proves a change. Only the other grains are compared row by row.
        """
        (name, kind), max_grains = self._in_output(change.added), batch.tuning.max_grains
        index = self._index(name, kind)
        sums = change.checksums(index)
        by_sum, size = _grains(sums if isinstance(self.grain, int) else sums.coalesce(1), max_grains)
        if by_sum[False].is_empty:
            return by_sum[True], size
        alike = self._where(name, kind, by_sum[False].at_most(batch.tuning.max_range_intervals))
        rows = differing(change.map(lambda rows: rows.where(alike)).consolidated())
        return by_sum[True] | _all_grains(rows.selectExpr(f"{index} AS g"), max_grains), size

    def finish(self, batch: Batch, output: DataFrame) -> DataFrame:
        if not self.complete_only:
            return output
        complete = _until(UNBOUNDED, self._last_complete(batch.watermarks[1]))
        return without_pushdown(output).where(self._where(*self._in_output(output), complete))

    def within(self, batch: Batch, expression: str, partitions: Partitions) -> DataFrame:
        """A window function hides the condition from Spark's scans, so the input is cut here."""
        kind = self._in_source(batch.sources[0])[1]
        values = partitions.values(kind)
        if values is None or (bare_name(expression) or "").lower() != self.column.lower():
            return super().within(batch, expression, partitions)
        grains, _ = self.covering(kind, ChangeRange(values.intervals))
        result = self.finish(batch, self._compute(batch, grains, Scope.WHOLE))
        return result.where(partitions.condition(result, expression))

    def _margins(self, batch: Batch) -> tuple[int | None, int]:
        """(preceding, following) in grains of UTC. The next local day or month may be two of those away."""
        source = batch.sources[0]
        extra = self._in_source(source)[1] == "timestamptz" and not is_utc(source.new.sparkSession)
        return self.preceding and self.preceding + extra, self.following and self.following + extra

    def _compute(self, batch: Batch, grains: ChangeRange, scope: Scope = Scope.CHANGE) -> DataFrame:
        needed, slices = _widened(grains, *self._margins(batch)), {}
        if self.preceding is None:
            needed = UNBOUNDED if grains.has_nulls else needed | ChangeRange(has_nulls=True)
        for source in batch.sources:
            expression, kind = self._in_source(source)
            spark = source.new.sparkSession
            scan = filter_for(spark, source.table, expression[1:-1], kind, self._values(kind, needed))
            source.note_scan(scan.bounds)
            slices[source.name] = source.new.where(scan.where).where(self._where(expression, kind, needed))
        output = without_pushdown(batch.query(slices, scope))
        return output.where(self._where(*self._in_output(output), grains))

    def _in_source(self, source: Input) -> tuple[str, str]:
        expression = f"({required_expression(source, self.column)})"
        kind = iceberg_type(type_of(source.new, expression))
        self._require_fit(source.table.name, kind)
        return expression, kind

    def _in_output(self, output: DataFrame) -> tuple[str, str]:
        return sql.quote(self.column), iceberg_type(type_of(output, sql.quote(self.column)))

    def _last_complete(self, watermark: int | None) -> int | None:
        return None if watermark is None else grain_of(watermark, str(self.grain)) - 1

    def _index(self, expression: str, kind: str) -> str:
        """The number of a value's grain."""
        value = sql.stored_value(expression, kind)
        if isinstance(self.grain, int) or self.grain == "hour":
            return sql.floor_divide(value, self.grain if isinstance(self.grain, int) else MICROS_PER_HOUR)
        day = value if kind == "date" else sql.floor_divide(value, MICROS_PER_DAY)
        date = f"date_from_unix_date(CAST({day} AS INT))"
        year = f"(year({date}) - 1970)"
        index = {"day": day, "month": f"{year} * 12 + month({date}) - 1", "year": year}[self.grain]
        return f"CAST({index} AS BIGINT)"

    def _index_of(self, value: int, kind: str) -> int:
        if isinstance(self.grain, int):
            return value // self.grain
        return grain_of(value * MICROS_PER_DAY if kind == "date" else value, self.grain)

    def _values(self, kind: str, grains: ChangeRange) -> ChangeRange:
        def start(index: int) -> int:
            if isinstance(self.grain, int):
                return index * self.grain
            return grain_start(index, self.grain) // (MICROS_PER_DAY if kind == "date" else 1)

        spans = (
            (None if a is None else start(a), None if b is None else start(b + 1) - 1)
            for a, b in grains.intervals
        )
        return ChangeRange(tuple(spans), grains.has_nulls)

    def _where(self, expression: str, kind: str, grains: ChangeRange) -> str:
        values = self._values(kind, grains)
        ends = [end for span in values.intervals for end in span if end is not None]
        if all(sql.literal(end, kind) for end in ends):
            return sql.exactly_within(expression, kind, values)
        return sql.exactly_within(self._index(expression, kind), "long", grains)


def _all_grains(indexes: DataFrame, max_grains: int) -> ChangeRange:
    return _grains(indexes.selectExpr("g", "true AS differs", "0 AS n"), max_grains)[0][True]


def _grains(rows: DataFrame, max_grains: int) -> tuple[dict[bool, ChangeRange], int]:
    """The values of `g` by `differs`, in coarser groups where there are too many, and the sum of `n`."""
    width = 1
    while True:
        groups = rows.groupBy(F.expr(sql.floor_divide("g", width)), "differs")
        found = groups.agg(F.min("g"), F.max("g"), F.sum("n")).coalesce(1).limit(max_grains + 1).collect()
        if len(found) <= max_grains:
            break
        width *= 1000
    spans = [
        (differs, ChangeRange(has_nulls=True) if a is None else ChangeRange(((a, b),)))
        for _, differs, a, b, _ in found
    ]
    grains = {wanted: union(span for differs, span in spans if differs == wanted) for wanted in (True, False)}
    return grains, sum(row[-1] for row in found)


def _widened(grains: ChangeRange, back: int | None, ahead: int | None) -> ChangeRange:
    spans = (
        (None if a is None or back is None else a - back, None if b is None or ahead is None else b + ahead)
        for a, b in grains.intervals
    )
    return ChangeRange(tuple(spans), grains.has_nulls)


def _until(grains: ChangeRange, last: int | None) -> ChangeRange:
    spans = [] if last is None else [(a, last if b is None else min(b, last)) for a, b in grains.intervals]
    return ChangeRange(tuple((a, b) for a, b in spans if a is None or a <= b), grains.has_nulls)
