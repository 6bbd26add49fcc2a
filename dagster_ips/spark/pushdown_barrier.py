"""Keep Spark from pushing a filter of ours into the user's query, where that would change its result.

Spark pushes a filter on a grouping column below the aggregate. That is wrong for `session_window`, whose
groups merge, and for a collated column, whose groups hold values that a plain string filter tells apart.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pyspark.sql import DataFrame, functions as F


def without_pushdown(rows: DataFrame) -> DataFrame:
    """The same rows. The optimizer moves no predicate past one that is non-deterministic."""
    return rows.where("spark_partition_id() >= 0")


def computed_here(rows: DataFrame, columns: Sequence[str]) -> DataFrame:
    """The same rows. No filter moves below a projection in which a column is non-deterministic."""
    return rows.withColumns(
        {name: F.expr(f"IF(spark_partition_id() >= 0, {name}, NULL)") for name in columns}
    )


def safe_to_filter(rows: DataFrame) -> DataFrame:
    """The same rows, with pushdown left on unless the plan has an operator that it would harm."""
    (plan,) = rows.sparkSession.sql("EXPLAIN EXTENDED SELECT * FROM {rows}", rows=rows).collect()[0]
    return without_pushdown(rows) if re.search(r"session_window|collate", plan) else rows
