"""Keep a few rows in the driver's JVM, as a local relation. Over Spark Connect no rows are kept that way.

Spark projects, filters, collects and broadcasts a local relation with no job. It also knows the relation's
size, and so joins it to a large table without shuffling that table.
"""

from __future__ import annotations

from typing import Any

from pyspark.sql import DataFrame

from dagster_ips.spark.java import as_frame, compiled
from dagster_ips.spark.session import is_connect

MAX_ROWS = 10_000
_MAX_BYTES = 4 << 20
_MAX_BLOCKS = 256


def fetched(checkpoint: DataFrame) -> DataFrame:
    """The rows of an eager local checkpoint: as a local relation if they are few, or else as they are."""
    plan = compiled("LocalRows").fetch(checkpoint._jdf.queryExecution(), _MAX_BLOCKS, _MAX_BYTES, MAX_ROWS)
    return checkpoint if plan is None else as_frame(checkpoint.sparkSession, plan)


def evaluated(rows: DataFrame, max_rows: int | None = None) -> DataFrame | None:
    """The rows as a local relation, if they can be computed with no job and there are at most `max_rows`."""
    plan = _evaluate(rows, max_rows)
    return None if plan is None else as_frame(rows.sparkSession, plan)


def _evaluate(rows: DataFrame, max_rows: int | None = None) -> Any:
    if is_connect(rows.sparkSession):
        return None
    return compiled("LocalRows").evaluate(
        rows._jdf.queryExecution(), MAX_ROWS if max_rows is None else max_rows
    )


def is_local(rows: DataFrame) -> bool:
    """Whether the rows are computed from local relations alone."""
    return not is_connect(rows.sparkSession) and compiled("LocalRows").readsNoTable(
        rows._jdf.queryExecution()
    )


def in_one_task_if_local(rows: DataFrame) -> DataFrame:
    """Spark needs no shuffle to group a single partition."""
    return rows.coalesce(1) if is_local(rows) else rows


def sums(rows: DataFrame, *terms: str) -> list[int]:
    """The sum of each SQL term over the rows, which is 0 for none. A condition counts as 0 or 1."""
    numbers = [f"CAST({term} AS BIGINT)" for term in terms]
    if is_local(rows) and (plan := _evaluate(rows.selectExpr(*numbers))) is not None:
        return [int(total) for total in compiled("LocalRows").sums(plan).split()]
    totals = in_one_task_if_local(rows).selectExpr(*(f"coalesce(sum({each}), 0)" for each in numbers))
    return list(totals.collect()[0])
