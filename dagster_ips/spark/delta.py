"""The one type for a change to a bag of rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.spark import sql
from dagster_ips.spark.packing import Packing
from dagster_ips.spark.rows import MAX_NARROW_COLUMNS, materialize, union
from dagster_ips.spark.session import core_count
from dagster_ips.spark.types import can_be_key, comparable, is_float, is_negative_zero, is_nested

WEIGHT = "_ips_weight"
"""The one encoding of a row's sign: copies added less copies removed. A stored row has the weight 0."""
ADDED_COPIES = "_ips_added"
_SIGNS = "_ips_signs"
_TASKS_PER_CORE = 3


def with_weight(rows: DataFrame, weight: int) -> DataFrame:
    return rows.selectExpr("*", f"{weight:d} AS {WEIGHT}")


@dataclass(frozen=True)
class Delta:
    """Rows added and rows removed. `removed` is `None` where it is known without a job that none were."""

    added: DataFrame
    removed: DataFrame | None = None

    @classmethod
    def from_consolidated(cls, rows: DataFrame) -> Delta:
        """The net change, from the result of `consolidated`."""
        return cls(added=repeat(rows, WEIGHT), removed=repeat(rows, f"-{WEIGHT}"))

    @property
    def sides(self) -> list[DataFrame]:
        return [self.added] if self.removed is None else [self.added, self.removed]

    def map(self, function: Callable[[DataFrame], DataFrame]) -> Delta:
        """Apply the function to each side."""
        return Delta(*map(function, self.sides))

    def weighted(self) -> DataFrame:
        """Both sides as one DataFrame, with a `WEIGHT` of 1 or -1."""
        return union(map(with_weight, self.sides, (1, -1)))

    def consolidated(
        self,
        *,
        where: str = "true",
        is_materialized: bool = False,
        stored: DataFrame | None = None,
        sorts_maps: bool = False,
    ) -> DataFrame:
        """Each distinct row once, with its total `WEIGHT` and its number of `ADDED_COPIES`.

        Given `stored` rows, the latter is how often the row is there once the change is applied to them.
        `where` is a condition on those two. Wide rows are materialized while packed, so that a job which
        reads few of their columns compiles no code for the others. A query can see the order of a map's
        entries, so that order tells rows apart, unless `sorts_maps` is set.
        """
        rows, copies = self.weighted(), f"count_if({WEIGHT} > 0)"
        if stored is not None:
            rows, copies = rows.unionByName(with_weight(stored, 0)), f"sum(IF({WEIGHT} < 0, -1, 1))"
        labels = {field.name: field.dataType.json() for field in rows.schema.fields if field.name != WEIGHT}
        packing = Packing.by_label(labels) if len(labels) > MAX_NARROW_COLUMNS else None
        rows = _consolidate(packing.pack(rows, WEIGHT) if packing else rows, copies, sorts_maps).where(where)
        if is_materialized:
            rows = materialize(rows, is_packed=packing is not None)
        return packing.unpack(rows, [*labels, WEIGHT, ADDED_COPIES]) if packing else rows

    def net(self) -> Delta:
        """The same change, without the rows that are both added and removed."""
        return Delta.from_consolidated(self.consolidated(where=f"{WEIGHT} != 0", is_materialized=True))

    def net_or_none(self) -> tuple[Delta | None, int, int]:
        """The net change, or `None` if there is none, and its numbers of added and removed rows."""
        rows = self.consolidated(where=f"{WEIGHT} != 0", is_materialized=True)
        sums = (f"coalesce(sum(greatest({sign}{WEIGHT}, 0)), 0)" for sign in "+-")
        added, removed = rows.selectExpr(*sums).collect()[0]
        net = Delta.from_consolidated(rows)
        return (net if removed else Delta(net.added) if added else None), added, removed

    def materialized(self) -> Delta:
        """The same change, with both sides computed once and together.

        Each side then has the partitions of both, so they are capped: they would double with each join.
        """
        if self.removed is None:
            return self.map(materialize)
        rows = materialize(self.weighted().coalesce(_TASKS_PER_CORE * core_count(self.added.sparkSession)))
        return Delta(*(rows.where(f"{WEIGHT} {sign} 0").drop(WEIGHT) for sign in "><"))

    def checksums(self, group: str) -> DataFrame:
        """For each value `g` of an expression, its `n` added rows and whether it `differs` for certain."""
        content = (
            sql.quote(f.name) if can_be_key(f.dataType) else comparable(sql.quote(f.name), f.dataType)
            for f in self.added.schema.fields
        )
        hashed = f"{group} AS g", f"xxhash64({', '.join(content)}) AS h"
        measures = f"bit_xor(h) != 0 OR sum({WEIGHT}) != 0 AS differs", f"count_if({WEIGHT} > 0) AS n"
        return (
            self.map(lambda rows: rows.selectExpr(*hashed))
            .weighted()
            .groupBy("g")
            .agg(*map(F.expr, measures))
        )


def _consolidate(weighted: DataFrame, copies: str, sorts_maps: bool) -> DataFrame:
    groups, firsts, restored = [], [], []
    signs: list[str] = []
    for i, field in enumerate(field for field in weighted.schema.fields if field.name != WEIGHT):
        name, kind = sql.quote(field.name), field.dataType
        if is_nested(kind):
            groups.append(f"{_group_key(name, kind, sorts_maps)} AS _ips_{i}")
            firsts.append(f"first({name}) AS {name}")
        else:
            groups.append(name)
        if is_float(kind):  # Grouping turns -0.0 into 0.0, so the sign is grouped beside it.
            zero = f"CAST('-0.0' AS {kind.typeName()})"
            restored.append(f"IF({_SIGNS}[{len(signs)}], {zero}, {name}) AS {name}")
            signs.append(is_negative_zero(name))
        else:
            restored.append(name)
    if signs:
        groups.append(f"array({', '.join(signs)}) AS {_SIGNS}")
    measures = [f"sum({WEIGHT}) AS {WEIGHT}", f"{copies} AS {ADDED_COPIES}", *firsts]
    grouped = weighted.groupBy(*map(F.expr, groups)).agg(*map(F.expr, measures))
    return grouped.selectExpr(*restored, WEIGHT, ADDED_COPIES)


def _group_key(value: str, kind: T.DataType, sorts_maps: bool) -> str:
    """Like `comparable`, but cheaper for a long array, as it need not sort in any particular order."""
    if not isinstance(kind, T.ArrayType) or is_nested(kind.elementType):
        return comparable(value, kind, sorts_maps=sorts_maps)
    if is_float(kind.elementType):
        return sql.struct([value, f"transform({value}, _ips_item -> {is_negative_zero('_ips_item')})"])
    return value


def differing(consolidated: DataFrame) -> DataFrame:
    """Each row that the change adds or removes, once, with its `WEIGHT`."""
    return consolidated.where(f"{WEIGHT} != 0").drop(ADDED_COPIES)


def repeat(consolidated: DataFrame, times: str) -> DataFrame:
    """Each row as often as the expression says, and not at all where that is under 1."""
    copies = F.expr(f"explode(sequence(1L, {times}))").alias("_ips_copy")
    return consolidated.where(f"{times} > 0").select("*", copies).drop(WEIGHT, ADDED_COPIES, "_ips_copy")
