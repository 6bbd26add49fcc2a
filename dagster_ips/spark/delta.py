"""A delta: the rows added to and removed from a multiset of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.spark import sql
from dagster_ips.spark.local_rows import in_one_task_if_small, is_local, is_small, of_unknown_size, sums
from dagster_ips.spark.packing import Packing
from dagster_ips.spark.rows import MAX_NARROW_COLUMNS, materialize, union
from dagster_ips.spark.session import core_count
from dagster_ips.spark.types import can_be_key, comparable, is_float, is_negative_zero, is_nested

WEIGHT = "_ips_weight"
"""The column that holds a row's multiplicity: copies added minus copies removed. A stored row has 0."""
ADDED_COPIES = "_ips_added"
_SIGNS = "_ips_signs"
_TASKS_PER_CORE = 3
_MAX_UNCOUNTED_COPIES = 1000
"""Spark's estimate of a size does not grow with an explode, so it would broadcast any number of copies."""


def with_weight(rows: DataFrame, weight: int) -> DataFrame:
    return rows.selectExpr("*", f"{weight:d} AS {WEIGHT}")


@dataclass(frozen=True)
class Delta:
    """Rows added and rows removed. `removed` is `None` if it is known to be empty without running a job."""

    added: DataFrame
    removed: DataFrame | None = None

    @property
    def only_adds(self) -> bool:
        return self.removed is None

    @property
    def sides(self) -> list[DataFrame]:
        return [self.added] if self.removed is None else [self.added, self.removed]

    @property
    def all_rows(self) -> list[DataFrame]:
        """The added and the removed rows, in as few DataFrames as possible."""
        return self.sides

    def map(self, function: Callable[[DataFrame], DataFrame]) -> Delta:
        """Apply the function to each side."""
        return Delta(*map(function, self.sides))

    def weighted(self) -> DataFrame:
        """Both sides as one DataFrame, with a `WEIGHT` of 1 or -1."""
        return union(map(with_weight, self.sides, (1, -1)))

    def renamed(self, names: Sequence[str]) -> Delta:
        return self.map(lambda rows: rows.toDF(*names))

    def consolidated(
        self,
        *,
        where: str = "true",
        is_materialized: bool = False,
        stored: DataFrame | None = None,
        sorts_maps: bool = False,
    ) -> DataFrame:
        """Each distinct row once, with its total `WEIGHT` and its number of `ADDED_COPIES`.

        If `stored` rows are given, `ADDED_COPIES` is the number of copies after the delta is applied to them.
        `where` is a condition on those two columns. Two maps with their entries in different orders count as
        different, since a query can see that order, unless `sorts_maps` is set.

        Wide rows are materialized while packed into arrays, so that a job which reads few columns compiles no
        code for the others.
        """
        rows, copies = self.weighted(), f"count_if({WEIGHT} > 0)"
        if stored is not None:
            rows, copies = rows.unionByName(with_weight(stored, 0)), f"sum(IF({WEIGHT} < 0, -1, 1))"
        rows = in_one_task_if_small(rows)
        labels = {field.name: field.dataType.json() for field in rows.schema.fields if field.name != WEIGHT}
        packing = Packing.by_label(labels) if len(labels) > MAX_NARROW_COLUMNS else None
        rows = _consolidate(packing.pack(rows, WEIGHT) if packing else rows, copies, sorts_maps).where(where)
        if is_materialized:
            rows = materialize(rows, is_packed=packing is not None)
        return packing.unpack(rows, [*labels, WEIGHT, ADDED_COPIES]) if packing else rows

    def net(self) -> Delta:
        """The same change, without the rows that are both added and removed."""
        return WeightedDelta.from_consolidated(
            self.consolidated(where=f"{WEIGHT} != 0", is_materialized=True)
        )

    def net_or_none(self) -> tuple[Delta | None, int, int]:
        """The net change, or `None` if there is none, and its numbers of added and removed rows."""
        rows = self.consolidated(where=f"{WEIGHT} != 0", is_materialized=True)
        added, removed = sums(rows, f"greatest({WEIGHT}, 0)", f"greatest(-{WEIGHT}, 0)")
        net = WeightedDelta.from_consolidated(rows)
        return (net if removed else Delta(net.added) if added else None), added, removed

    def materialized(self) -> Delta:
        """The same delta, with both sides computed once, in one job.

        Each side then has the Spark partitions of both. Their number is capped, or it would double with each
        join.
        """
        if self.only_adds:
            return self.map(materialize)
        rows = self.weighted()
        if not is_local(rows):
            rows = rows.coalesce(_TASKS_PER_CORE * core_count(rows.sparkSession))
        return WeightedDelta(materialize(rows))

    def checksums(self, group: str) -> DataFrame:
        """Compare the two sides by checksum, for each value `g` of the expression `group`.

        `n` is the number of added rows. If `differs` is true the sides differ; if false, they probably do
        not.
        """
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


class WeightedDelta(Delta):
    """A delta whose two sides come from one DataFrame, so that one plan can process both."""

    def __init__(self, rows: DataFrame) -> None:
        """`rows` have a last column `WEIGHT`, of 1 or -1."""
        self._rows = rows

    @classmethod
    def from_consolidated(cls, rows: DataFrame) -> WeightedDelta:
        """The net change, from the result of `consolidated`."""
        names = sql.quoted(name for name in rows.columns if name not in (WEIGHT, ADDED_COPIES))
        sign = f"IF({WEIGHT} > 0, 1, -1) AS {WEIGHT}"
        return cls(_repeated(rows, f"abs({WEIGHT})").selectExpr(*names, sign))

    # Spark analyzes each DataFrame as it is made, so a side is made only when it is needed.
    @cached_property
    def added(self) -> DataFrame:
        return self._rows.where(f"{WEIGHT} > 0").drop(WEIGHT)

    @cached_property
    def removed(self) -> DataFrame:
        return self._rows.where(f"{WEIGHT} < 0").drop(WEIGHT)

    @property
    def only_adds(self) -> bool:
        return False

    @property
    def all_rows(self) -> list[DataFrame]:
        return [self._rows.drop(WEIGHT)]

    def weighted(self) -> DataFrame:
        return self._rows

    def renamed(self, names: Sequence[str]) -> Delta:
        return WeightedDelta(self._rows.toDF(*names, WEIGHT))


def _consolidate(weighted: DataFrame, copies: str, sorts_maps: bool) -> DataFrame:
    groups, firsts, restored = [], [], []
    signs: list[str] = []
    for i, field in enumerate(field for field in weighted.schema.fields if field.name != WEIGHT):
        name, data_type = sql.quote(field.name), field.dataType
        if is_nested(data_type):
            groups.append(f"{_group_key(name, data_type, sorts_maps)} AS _ips_{i}")
            firsts.append(f"first({name}) AS {name}")
        else:
            groups.append(name)
        if is_float(data_type):  # Grouping turns -0.0 into 0.0, so the sign is grouped beside it.
            zero = f"CAST('-0.0' AS {data_type.typeName()})"
            restored.append(f"IF({_SIGNS}[{len(signs)}], {zero}, {name}) AS {name}")
            signs.append(is_negative_zero(name))
        else:
            restored.append(name)
    if signs:
        groups.append(f"array({', '.join(signs)}) AS {_SIGNS}")
    measures = [f"sum({WEIGHT}) AS {WEIGHT}", f"{copies} AS {ADDED_COPIES}", *firsts]
    grouped = weighted.groupBy(*map(F.expr, groups)).agg(*map(F.expr, measures))
    return grouped.selectExpr(*restored, WEIGHT, ADDED_COPIES)


def _group_key(value: str, data_type: T.DataType, sorts_maps: bool) -> str:
    """Like `comparable`, but cheaper for a long array, as it need not sort in any particular order."""
    if not isinstance(data_type, T.ArrayType) or is_nested(data_type.elementType):
        return comparable(value, data_type, sorts_maps=sorts_maps)
    if is_float(data_type.elementType):
        return sql.struct([value, f"transform({value}, _ips_item -> {is_negative_zero('_ips_item')})"])
    return value


def differing(consolidated: DataFrame) -> DataFrame:
    """Each row that the change adds or removes, once, with its `WEIGHT`."""
    return consolidated.where(f"{WEIGHT} != 0").drop(ADDED_COPIES)


def repeat(consolidated: DataFrame, times: str) -> DataFrame:
    """Repeat each row `times` times, and drop the rows where that SQL expression is below 1."""
    return _repeated(consolidated, times).drop(WEIGHT, ADDED_COPIES)


def _repeated(rows: DataFrame, times: str) -> DataFrame:
    if is_small(rows):
        (further_copies,) = sums(rows, f"greatest({times} - 1, 0)")
        if not further_copies:  # An explode would take a job.
            return rows.where(f"{times} > 0")
        if further_copies > _MAX_UNCOUNTED_COPIES:
            rows = of_unknown_size(rows)
    copies = F.expr(f"explode(sequence(1L, {times}))").alias("_ips_copy")
    return rows.where(f"{times} > 0").select("*", copies).drop("_ips_copy")
