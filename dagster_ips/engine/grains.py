"""Divide a column of times or integers into grains, such as days, and number them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame, functions as F

from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.ranges import (
    MICROS_PER_DAY,
    MICROS_PER_HOUR,
    ChangeRange,
    grain_of,
    grain_start,
    map_bounds,
    union,
)
from dagster_ips.spark import sql
from dagster_ips.spark.types import iceberg_type, type_of


@dataclass(frozen=True)
class Grains:
    """A range column and its grain. A `ChangeRange` of grains holds their numbers, and not their values."""

    column: str
    size: str | int
    """`hour`, `day`, `month` or `year`, or a width for an integer column."""
    preceding: int | None = 0
    """How many earlier grains a function that cannot be read is declared to need. `None` means all."""
    following: int = 0

    def type_in(self, rows: DataFrame) -> str:
        return iceberg_type(type_of(rows, sql.quote(self.column)))

    def require_type(self, table: str, type_name: str) -> None:
        """Raise `StrategyError` unless a column of this Iceberg type can be divided into these grains."""
        fitting = {"int", "long"} if isinstance(self.size, int) else TEMPORAL
        if type_name not in fitting or (type_name, self.size) == ("date", "hour"):
            raise StrategyError(
                f"{table}: the range column {self.column!r} is a {type_name}, which has no grain "
                f"{self.size!r}. Use a timestamp, a date with a grain of a day or more, or an integer with "
                "an integer grain."
            )

    def index(self, expression: str, type_name: str) -> str:
        """SQL for the number of a value's grain."""
        value = sql.stored_value(expression, type_name)
        if isinstance(self.size, int) or self.size == "hour":
            return sql.floor_divide(value, self.size if isinstance(self.size, int) else MICROS_PER_HOUR)
        day = value if type_name == "date" else sql.floor_divide(value, MICROS_PER_DAY)
        date = f"date_from_unix_date(CAST({day} AS INT))"
        year = f"(year({date}) - 1970)"
        index = {"day": day, "month": f"{year} * 12 + month({date}) - 1", "year": year}[self.size]
        return f"CAST({index} AS BIGINT)"

    def index_of(self, value: int, type_name: str) -> int:
        """Like `index`, for a value as Iceberg stores it."""
        if isinstance(self.size, int):
            return value // self.size
        return grain_of(value * MICROS_PER_DAY if type_name == "date" else value, self.size)

    def covering(self, type_name: str, values: ChangeRange) -> ChangeRange:
        """The grains that hold these values."""
        index = partial(self.index_of, type_name=type_name)
        return map_bounds(values, index, index)

    def values(self, type_name: str, grains: ChangeRange) -> ChangeRange:
        """All the values in these grains."""

        def start(index: int) -> int:
            if isinstance(self.size, int):
                return index * self.size
            return grain_start(index, self.size) // (MICROS_PER_DAY if type_name == "date" else 1)

        return map_bounds(grains, start, lambda last: start(last + 1) - 1)

    def condition(self, expression: str, type_name: str, grains: ChangeRange) -> str:
        """SQL that holds for exactly the values in these grains."""
        values = self.values(type_name, grains)
        ends = [end for span in values.intervals for end in span if end is not None]
        if all(sql.literal(end, type_name) for end in ends):
            return sql.exactly_within(expression, type_name, values)
        return sql.exactly_within(self.index(expression, type_name), "long", grains)

    def condition_on(self, rows: DataFrame, grains: ChangeRange) -> str:
        """Like `condition`, for rows that have the range column."""
        return self.condition(sql.quote(self.column), self.type_in(rows), grains)


def collect_grains(indexes: DataFrame, max_grains: int) -> ChangeRange:
    """The grain numbers in the column `g`."""
    return collect_by_difference(indexes.selectExpr("g", "true AS differs", "0 AS n"), max_grains)[0][True]


def collect_by_difference(rows: DataFrame, max_grains: int) -> tuple[dict[bool, ChangeRange], int]:
    """The grain numbers in `g` for each value of `differs`, and the sum of `n`.

    Where there are more than `max_grains`, neighbours are merged, so the ranges cover some further grains.
    """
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


def widened(intervals: ChangeRange, back: int | None, ahead: int | None) -> ChangeRange:
    """Each interval with this much more on either side. `None` leaves that side unbounded."""
    return map_bounds(
        intervals,
        lambda first: None if back is None else first - back,
        lambda last: None if ahead is None else last + ahead,
    )
