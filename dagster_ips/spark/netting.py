"""Compare two bags of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import sql
from dagster_ips.spark.types import comparable, is_plain

OLD, NEW = "_ips_old", "_ips_new"


def union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(DataFrame.unionByName, frames)


def tally(old: Sequence[DataFrame], new: Sequence[DataFrame]) -> DataFrame:
    """Each distinct row once, with how often it occurs on each side."""
    marked = [
        frame.select("*", F.lit(int(not is_new)).alias(OLD), F.lit(int(is_new)).alias(NEW))
        for is_new, frames in ((True, new), (False, old))
        for frame in frames
    ]
    rows = union(marked)
    fields = rows.schema.fields[:-2]
    groups = [
        sql.column(f.name)
        if is_plain(f.dataType)
        else comparable(sql.column(f.name), f.dataType).alias(f"_ips_{i}")
        for i, f in enumerate(fields)
    ]
    kept = [F.first(sql.column(f.name)).alias(f.name) for f in fields if not is_plain(f.dataType)]
    counted = rows.groupBy(*groups).agg(F.sum(OLD).alias(OLD), F.sum(NEW).alias(NEW), *kept)
    return counted.select(*(sql.column(f.name) for f in fields), OLD, NEW)


def repeated(tallied: DataFrame, times: str) -> DataFrame:
    """Each tallied row as often as the expression says, and not at all where that is under 1."""
    copies = F.expr(f"explode(sequence(1L, {times}))").alias("_ips_copy")
    return tallied.where(f"{times} > 0").select("*", copies).drop(OLD, NEW, "_ips_copy")


def surplus(tallied: DataFrame) -> DataFrame:
    return repeated(tallied, f"{NEW} - {OLD}")


def shortfall(tallied: DataFrame) -> DataFrame:
    return repeated(tallied, f"{OLD} - {NEW}")


def materialize(rows: DataFrame) -> DataFrame:
    """Compute once. Unlike a cached plan, it can never be recomputed to other values, only lost."""
    return rows.localCheckpoint(eager=False)
