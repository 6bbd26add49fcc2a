"""Keep a few rows in the driver's JVM, as a local relation, and somewhat more in a single partition.

Spark projects, filters, collects and broadcasts a local relation with no job. It also knows the relation's
size, and so joins it to a large table without shuffling that table.

Spark evaluates a projection of a local relation in the driver too, where nothing spills to disk. So rows are
only kept there for a query whose expressions have been read, which rules out Spark Connect.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pyspark.sql import DataFrame

from dagster_ips.spark.java import as_frame, compiled
from dagster_ips.spark.session import is_connect

_max_rows = ContextVar("max_local_rows", default=0)
_MAX_BYTES = 4 << 20
_MAX_BYTES_IN_ONE_TASK = 10 << 20
_MAX_BLOCKS = 256
_UNKNOWN_BYTES = 2**63 - 1
"""The default of `spark.sql.defaultSizeInBytes`."""


@contextmanager
def keeping(max_rows: int) -> Iterator[None]:
    """Within this block, `materialize` keeps results of up to this many rows in the driver."""
    token = _max_rows.set(max_rows)
    try:
        yield
    finally:
        _max_rows.reset(token)


def are_kept() -> bool:
    return _max_rows.get() > 0


def fetched(checkpoint: DataFrame) -> DataFrame:
    """The rows of an eager local checkpoint, as a local relation if they are few.

    A somewhat larger checkpoint becomes one partition of a known size, which Spark can group with no shuffle,
    and broadcast.
    """
    spark, query, java = checkpoint.sparkSession, checkpoint._jdf.queryExecution(), compiled("LocalRows")
    size = java.size(query, _MAX_BLOCKS)
    if not 0 <= size <= _MAX_BYTES_IN_ONE_TASK:
        return checkpoint
    if size <= _MAX_BYTES and (plan := java.fetch(query, _max_rows.get())) is not None:
        return as_frame(spark, plan)
    return as_frame(spark, java.withSize(query, spark._jsparkSession, size)).coalesce(1)


def of_unknown_size(rows: DataFrame) -> DataFrame:
    """The same rows, in a checkpoint that Spark takes to be too large to broadcast."""
    spark, query = rows.sparkSession, rows.localCheckpoint()._jdf.queryExecution()
    return as_frame(spark, compiled("LocalRows").withSize(query, spark._jsparkSession, _UNKNOWN_BYTES))


def evaluated(rows: DataFrame, max_rows: int | None = None) -> DataFrame | None:
    """The rows as a local relation, if they can be computed with no job and there are at most `max_rows`."""
    plan = _evaluate(rows, max_rows)
    return None if plan is None else as_frame(rows.sparkSession, plan)


def _evaluate(rows: DataFrame, max_rows: int | None = None) -> Any:
    if not are_kept():
        return None
    return compiled("LocalRows").evaluate(
        rows._jdf.queryExecution(), _max_rows.get() if max_rows is None else max_rows
    )


def is_local(rows: DataFrame) -> bool:
    """Whether the rows are computed from local relations alone."""
    return not is_connect(rows.sparkSession) and compiled("LocalRows").readsNoTable(
        rows._jdf.queryExecution()
    )


def is_small(rows: DataFrame) -> bool:
    """Whether the rows are computed from local relations, and from checkpoints that are in one partition."""
    return not is_connect(rows.sparkSession) and compiled("LocalRows").isSmall(rows._jdf.queryExecution())


def in_one_task_if_small(rows: DataFrame) -> DataFrame:
    """Spark needs no shuffle to group a single partition."""
    return rows.coalesce(1) if is_small(rows) else rows


def sums(rows: DataFrame, *terms: str) -> list[int]:
    """The sum of each SQL term over the rows, which is 0 for none. A condition counts as 0 or 1."""
    numbers = [f"CAST({term} AS BIGINT)" for term in terms]
    if is_local(rows) and (plan := _evaluate(rows.selectExpr(*numbers))) is not None:
        return [int(total) for total in compiled("LocalRows").sums(plan).split()]
    totals = in_one_task_if_small(rows).selectExpr(*(f"coalesce(sum({each}), 0)" for each in numbers))
    return list(totals.collect()[0])
