"""Small operations on DataFrames: union, checkpoint, conform to a schema, and sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

from pyspark.sql import DataFrame, SparkSession, functions as F, types as T

from dagster_ips.spark import local_rows, sql
from dagster_ips.spark.session import is_connect
from dagster_ips.spark.tuning import Tuning

Sample = tuple[dict[str, str | None], ...]

_CONSTRAINTS = "spark.sql.constraintPropagation.enabled"
MAX_NARROW_COLUMNS = 50
"""With more columns than this, planning can take longer than running."""


def union(frames: Iterable[DataFrame]) -> DataFrame:
    return reduce(DataFrame.unionByName, frames)


def materialize(rows: DataFrame, *, eager: bool = False, is_packed: bool = False) -> DataFrame:
    """Compute the rows once: as a local checkpoint or, where `local_rows` allows, in the driver.

    Unlike `cache()`, this never recomputes them, which could give other values.

    Pass `is_packed` for rows that have few columns, but are computed from many.
    """
    is_wide = is_packed or len(rows.columns) > MAX_NARROW_COLUMNS
    if (local := local_rows.evaluated(rows)) is not None:
        return local
    if not is_wide and is_connect(rows.sparkSession):
        return rows.localCheckpoint(eager=eager)
    if not is_wide:
        rows.inputFiles()  # Optimizes the plan now, while filters can still be inferred from constraints.
    with _without_constraints(rows):
        checkpoint = rows.localCheckpoint(eager=eager or local_rows.are_kept())
    return local_rows.fetched(checkpoint) if local_rows.are_kept() else checkpoint


@contextmanager
def _without_constraints(rows: DataFrame) -> Iterator[None]:
    """A checkpoint keeps its plan's constraints. Deriving them takes time quadratic in the computed columns,
    and when Spark renumbers the columns for a union it leaves the constraints stale, and then fails.
    """
    settings = rows.sparkSession.conf
    if settings.get(_CONSTRAINTS) != "true":
        yield
        return
    settings.set(_CONSTRAINTS, "false")
    try:
        yield
    finally:
        settings.set(_CONSTRAINTS, "true")


def coalesce_if_small(rows: DataFrame, count: int, tuning: Tuning) -> DataFrame:
    """Put materialized rows in one task if they are few, so that grouping them needs no shuffle."""
    return rows.coalesce(1) if count <= tuning.single_task_rows else rows


def conform(rows: DataFrame, schema: T.StructType) -> DataFrame:
    """The rows with the schema's columns and types, matched by name. A missing column is NULL."""
    have, want = ({f.name: f.dataType.simpleString() for f in each.fields} for each in (rows.schema, schema))
    if not want.items() <= have.items():
        return rows.to(schema)
    return rows if rows.columns == list(want) else rows.selectExpr(*map(sql.quote, want))


def no_rows(spark: SparkSession, schema: T.StructType) -> DataFrame:
    """An empty DataFrame with this schema. Unlike `createDataFrame`, it needs no Python worker."""
    return conform(spark.range(0).drop("id"), schema)


def sample(rows: DataFrame, size: int = 10) -> Sample:
    """A few rows as text, for a message."""
    shown = (F.substring(sql.column(name).cast("string"), 1, 200).alias(name) for name in rows.columns)
    return tuple(row.asDict() for row in rows.select(*shown).limit(size).collect())
