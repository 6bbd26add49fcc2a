"""Compare two bags of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import sql
from dagster_ips.spark.types import comparable, is_plain

OLD, NEW = "_ips_old", "_ips_new"
_MOST_GATHERED_ROWS = 1_500_000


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


def differing(old: DataFrame, new: DataFrame) -> DataFrame:
    """Each row that occurs more often on one side, once."""
    return tally([old], [new]).where(f"{OLD} != {NEW}").drop(OLD, NEW)


def checksums(old: DataFrame, new: DataFrame, group: str) -> DataFrame:
    """For each value `g` of an expression, its `n` new rows and whether it `differs` for certain."""
    content = [comparable(sql.column(field.name), field.dataType) for field in new.schema.fields]
    marks = F.expr(f"{group} AS g"), F.xxhash64(*content).alias("h")
    rows = new.select(*marks, F.expr("1 AS n")).union(old.select(*marks, F.expr("0 AS n")))
    differs = F.expr("bit_xor(h) != 0 OR sum(n) * 2 != count(1) AS differs")
    return rows.groupBy("g").agg(differs, F.expr("sum(n) AS n"))


def repeated(tallied: DataFrame, times: str) -> DataFrame:
    """Each tallied row as often as the expression says, and not at all where that is under 1."""
    copies = F.expr(f"explode(sequence(1L, {times}))").alias("_ips_copy")
    return tallied.where(f"{times} > 0").select("*", copies).drop(OLD, NEW, "_ips_copy")


def surplus(tallied: DataFrame) -> DataFrame:
    return repeated(tallied, f"{NEW} - {OLD}")


def shortfall(tallied: DataFrame) -> DataFrame:
    return repeated(tallied, f"{OLD} - {NEW}")


def materialize(rows: DataFrame, *, now: bool = False) -> DataFrame:
    """Compute once. Unlike a cached plan, it can never be recomputed to other values, only lost."""
    return rows.localCheckpoint(eager=now)


def gathered(rows: DataFrame, count: int) -> DataFrame:
    """Rows that are computed already, in one task if they are few: grouping them then needs no shuffle."""
    return rows.coalesce(1) if count <= _MOST_GATHERED_ROWS else rows
