"""Small operations on DataFrames: union, checkpoint, conform to a schema, explain and sample."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession, functions as F, types as T

from dagster_ips.spark import local_rows, sql
from dagster_ips.spark.overrides import NO_CONSTRAINTS, WHOLE_PLAN_TEXT, overriding_briefly
from dagster_ips.spark.session import is_connect
from dagster_ips.spark.tuning import Tuning

Sample = tuple[dict[str, str | None], ...]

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
    # A checkpoint keeps its plan's constraints. Deriving them takes time quadratic in the computed columns,
    # and when Spark renumbers the columns for a union it leaves the constraints stale, and then fails.
    with overriding_briefly(rows.sparkSession, NO_CONSTRAINTS):
        checkpoint = rows.localCheckpoint(eager=eager or local_rows.are_kept())
    return local_rows.fetched(checkpoint) if local_rows.are_kept() else checkpoint


def coalesce_if_small(rows: DataFrame, count: int, tuning: Tuning) -> DataFrame:
    """Put materialized rows in one task if they are few, so that grouping them needs no shuffle."""
    return rows.coalesce(1) if count <= tuning.single_task_rows else rows


def conform(rows: DataFrame, schema: T.StructType) -> DataFrame:
    """The rows with the schema's columns and types, matched by name. A missing column is NULL."""
    have, want = ({f.name: f.dataType.simpleString() for f in each.fields} for each in (rows.schema, schema))
    if not want.items() <= have.items():
        return rows.to(schema)
    return select(rows, list(want))


def select(rows: DataFrame, names: Sequence[str]) -> DataFrame:
    """These columns. Spark analyzes and optimizes even a projection that changes nothing, so none is made."""
    return rows if rows.columns == list(names) else rows.selectExpr(*sql.quoted(names))


def no_rows(spark: SparkSession, schema: T.StructType) -> DataFrame:
    """An empty DataFrame with this schema. Unlike `createDataFrame`, it needs no Python worker."""
    return conform(spark.range(0).drop("id"), schema)


def has_rows(rows: DataFrame | None) -> bool:
    return rows is not None and not rows.isEmpty()


def plan_text(rows: DataFrame) -> str:
    """The logical and physical plans as text, which is all that Spark Connect shows of a query."""
    with overriding_briefly(rows.sparkSession, WHOLE_PLAN_TEXT):
        return str(rows.sparkSession.sql("EXPLAIN EXTENDED SELECT * FROM {rows}", rows=rows).collect()[0][0])


def sample(rows: DataFrame, size: int = 10) -> Sample:
    """A few rows as text, for a message."""
    shown = (F.substring(sql.column(name).cast("string"), 1, 200).alias(name) for name in rows.columns)
    return tuple(row.asDict() for row in rows.select(*shown).limit(size).collect())
