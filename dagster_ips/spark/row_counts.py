"""Count the rows that a batch adds, changes and removes, in all and by partition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, Row, functions as F

from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT
from dagster_ips.spark.local_rows import in_one_task_if_small
from dagster_ips.spark.types import iceberg_type, type_of

_MICROS_PER_MINUTE = 60_000_000


@dataclass(frozen=True)
class RowCounts:
    """Numbers of rows. A removed row and an added row with the same key count as one changed row."""

    added: int = 0
    changed: int = 0
    removed: int = 0

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(self.added + other.added, self.changed + other.changed, self.removed + other.removed)


@dataclass(frozen=True)
class PartitionValues:
    """Row counts for each value of `partition_expr`. A value is a string, or a time in Iceberg's units."""

    type_name: str
    counts: Mapping[int | str | None, RowCounts]
    is_complete: bool = True
    """False if there were more values than the limit, and some are missing."""
    are_counts_exact: bool = True
    """False if old and new rows were not compared, so that an unchanged row may be counted."""


def count_rows(changed: DataFrame, keys: Sequence[str]) -> RowCounts:
    """Count the rows of `changed`, which has a `WEIGHT` column. `keys` are SQL expressions."""
    return sum(map(_counts, _count_by(changed, "0", keys).collect()), RowCounts())


def count_by_partition(
    changed: DataFrame, keys: Sequence[str], expression: str, *, minutes: int | None, limit: int
) -> PartitionValues:
    """Count the rows for each value of the expression, for up to `limit` values.

    For time partitions, times are rounded down to a multiple of `minutes`, which must divide the start of
    every partition.
    """
    type_name = iceberg_type(type_of(changed, expression))
    if minutes is None or type_name not in TEMPORAL:
        type_name, value = "string", f"CAST({expression} AS STRING)"
    elif type_name == "date":
        value = sql.stored_value(expression, type_name)
    else:
        step = minutes * _MICROS_PER_MINUTE
        steps = sql.floor_divide(sql.stored_value(expression, type_name), step)
        value = f"IF({expression} IS NULL, NULL, greatest({steps}, {-(2**63 // step)}) * {step}L)"
    found = _count_by(changed, value, keys).orderBy(F.desc("value")).limit(limit + 1).collect()
    return PartitionValues(type_name, {row.value: _counts(row) for row in found[:limit]}, len(found) <= limit)


def _count_by(changed: DataFrame, value: str, keys: Sequence[str]) -> DataFrame:
    named = {f"key_{i}": key for i, key in enumerate(keys)}
    signs = f"greatest({WEIGHT}, 0) AS gained", f"greatest(-{WEIGHT}, 0) AS lost"
    rows = in_one_task_if_small(changed).selectExpr(
        f"{value} AS value", *(f"{key} AS {name}" for name, key in named.items()), *signs
    )
    sums = F.sum("gained").alias("gained"), F.sum("lost").alias("lost")
    by_key = rows.groupBy("value", *named).agg(*sums) if keys else rows
    return by_key.groupBy("value").agg(*sums, F.expr("sum(least(gained, lost))").alias("paired"))


def _counts(row: Row) -> RowCounts:
    return RowCounts(row.gained - row.paired, row.paired, row.lost - row.paired)
