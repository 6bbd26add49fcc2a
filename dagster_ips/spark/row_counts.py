"""Count the rows that a batch adds, changes and removes, in all and by partition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, Row, functions as F

from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT
from dagster_ips.spark.types import iceberg_type, type_of

_MICROS_PER_MINUTE = 60_000_000


@dataclass(frozen=True)
class RowCounts:
    """A removed and an added row with the same key are one changed row."""

    added: int = 0
    changed: int = 0
    removed: int = 0

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(self.added + other.added, self.changed + other.changed, self.removed + other.removed)


@dataclass(frozen=True)
class PartitionValues:
    """The changed rows by their value of the partition expression: text, or a time in Iceberg's units."""

    type_name: str
    counts: Mapping[int | str | None, RowCounts]
    is_complete: bool = True
    """Whether no value was left out for the limit."""
    are_counts_exact: bool = True
    """False where the rows were not compared, so that a row which stays may be counted."""


def count_rows(changed: DataFrame, keys: Sequence[str]) -> RowCounts:
    """`changed` has a `WEIGHT`. `keys` are SQL expressions."""
    return sum(map(_counts, _count_by(changed, "0", keys).collect()), RowCounts())


def count_by_partition(
    changed: DataFrame, keys: Sequence[str], expression: str, *, minutes: int | None, limit: int
) -> PartitionValues:
    """For time partitions, `minutes` divides every window's start, and times are rounded down to that."""
    kind = iceberg_type(type_of(changed, expression))
    if minutes is None or kind not in TEMPORAL:
        kind, value = "string", f"CAST({expression} AS STRING)"
    elif kind == "date":
        value = sql.stored_value(expression, kind)
    else:
        step = minutes * _MICROS_PER_MINUTE
        steps = sql.floor_divide(sql.stored_value(expression, kind), step)
        value = f"IF({expression} IS NULL, NULL, greatest({steps}, {-(2**63 // step)}) * {step}L)"
    found = _count_by(changed, value, keys).orderBy(F.desc("value")).limit(limit + 1).collect()
    return PartitionValues(kind, {row.value: _counts(row) for row in found[:limit]}, len(found) <= limit)


def _count_by(changed: DataFrame, value: str, keys: Sequence[str]) -> DataFrame:
    named = {f"key_{i}": key for i, key in enumerate(keys)}
    signs = f"greatest({WEIGHT}, 0) AS gained", f"greatest(-{WEIGHT}, 0) AS lost"
    rows = changed.selectExpr(
        f"{value} AS value", *(f"{key} AS {name}" for name, key in named.items()), *signs
    )
    sums = F.sum("gained").alias("gained"), F.sum("lost").alias("lost")
    by_key = rows.groupBy("value", *named).agg(*sums) if keys else rows
    return by_key.groupBy("value").agg(*sums, F.expr("sum(least(gained, lost))").alias("paired"))


def _counts(row: Row) -> RowCounts:
    return RowCounts(row.gained - row.paired, row.paired, row.lost - row.paired)
