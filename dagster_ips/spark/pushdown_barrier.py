"""Keep Spark from pushing the library's filters into the user's query, where that changes the result.

Spark pushes a filter on a grouping column below the aggregate. That is wrong for `session_window`, whose
groups merge, and for a collated column, whose groups hold values that a plain string filter tells apart.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark.rows import plan_text


def without_pushdown(rows: DataFrame) -> DataFrame:
    """The same rows, behind a non-deterministic filter, below which the optimizer pushes no predicate."""
    return rows.where("spark_partition_id() >= 0")


def computed_here(rows: DataFrame, columns: Sequence[str]) -> DataFrame:
    """The same rows, with these columns made non-deterministic, so that no filter is pushed below them."""
    return rows.withColumns(
        {name: F.expr(f"IF(spark_partition_id() >= 0, {name}, NULL)") for name in columns}
    )


def safe_to_filter(rows: DataFrame) -> DataFrame:
    """The same rows, with pushdown blocked only if the plan has a session window or a collation."""
    return without_pushdown(rows) if re.search(r"session_window|collate", plan_text(rows)) else rows
