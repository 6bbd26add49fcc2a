"""Compare two bags of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import sql
from dagster_ips.spark.types import can_be_key, comparable, is_float, is_negative_zero, is_nested

OLD, NEW = "_ips_old", "_ips_new"
_SIGNS = "_ips_signs"
_CONSTRAINTS = "spark.sql.constraintPropagation.enabled"
_MAX_COLUMNS_WITH_CONSTRAINTS = 50
_MAX_GATHERED_ROWS = 1_500_000


def union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(DataFrame.unionByName, frames)


def tally(old: Sequence[DataFrame], new: Sequence[DataFrame]) -> DataFrame:
    """Each distinct row once, with how often it occurs on each side."""
    rows = union(
        [
            frame.selectExpr("*", f"{int(not is_new)} AS {OLD}", f"{int(is_new)} AS {NEW}")
            for is_new, frames in ((True, new), (False, old))
            for frame in frames
        ]
    )
    groups, firsts, restored = [], [], []
    signs: list[str] = []
    for i, field in enumerate(rows.schema.fields[:-2]):
        name, kind = sql.quote(field.name), field.dataType
        if is_nested(kind):
            groups.append(f"{comparable(name, kind)} AS _ips_{i}")
            firsts.append(f"first({name}) AS {name}")
        else:
            groups.append(name)
        if is_float(kind):  # Grouping turns -0.0 into 0.0, so the sign goes beside it.
            restored.append(
                f"IF({_SIGNS}[{len(signs)}], CAST('-0.0' AS {kind.typeName()}), {name}) AS {name}"
            )
            signs.append(is_negative_zero(name))
        else:
            restored.append(name)
    groups += [f"array({', '.join(signs)}) AS {_SIGNS}"] if signs else []
    measures = [f"sum({OLD}) AS {OLD}", f"sum({NEW}) AS {NEW}", *firsts]
    return rows.groupBy(*map(F.expr, groups)).agg(*map(F.expr, measures)).selectExpr(*restored, OLD, NEW)


def differing(old: DataFrame, new: DataFrame) -> DataFrame:
    """Each row that occurs more often on one side, once."""
    return tally([old], [new]).where(f"{OLD} != {NEW}").drop(OLD, NEW)


def checksums(old: DataFrame, new: DataFrame, group: str) -> DataFrame:
    """For each value `g` of an expression, its `n` new rows and whether it `differs` for certain."""
    content = (
        sql.quote(f.name) if can_be_key(f.dataType) else comparable(sql.quote(f.name), f.dataType)
        for f in new.schema.fields
    )
    marks = f"{group} AS g", f"xxhash64({', '.join(content)}) AS h"
    rows = new.selectExpr(*marks, "1 AS n").union(old.selectExpr(*marks, "0 AS n"))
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
    settings = rows.sparkSession.conf
    if len(rows.columns) <= _MAX_COLUMNS_WITH_CONSTRAINTS or settings.get(_CONSTRAINTS) != "true":
        return rows.localCheckpoint(eager=now)
    # A checkpoint derives the plan's constraints, which takes time quadratic in its computed columns.
    settings.set(_CONSTRAINTS, "false")
    try:
        return rows.localCheckpoint(eager=now)
    finally:
        settings.set(_CONSTRAINTS, "true")


def gathered(rows: DataFrame, count: int) -> DataFrame:
    """Rows that are computed already, in one task if they are few: grouping them then needs no shuffle."""
    return rows.coalesce(1) if count <= _MAX_GATHERED_ROWS else rows
