"""A set of keys that stays in Spark, with the literal bounds that let scans for them skip files."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from pyspark.sql import DataFrame, Row, functions as F

from dagster_ips.iceberg.bounds import INTEGERS, TEMPORAL, can_prune
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, UNBOUNDED, ChangeRange, Interval, ascii_interval, union
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.pruning import NO_FILTER, Filter, filter_for
from dagster_ips.spark.tuning import Tuning
from dagster_ips.spark.types import iceberg_type

# What a broadcast's hash table takes for each key, beside 8 bytes for each column.
_BYTES_PER_ENTRY = 32
_MAX_BOUND_BYTES = 128
_BUCKETS_PER_DOUBLING = 12


def key_names(count: int) -> list[str]:
    return [f"_ips_key_{i}" for i in range(count)]


def select_keys(rows: DataFrame, expressions: Sequence[str], *more: str) -> DataFrame:
    names = key_names(len(expressions))
    return rows.selectExpr(*(f"{e} AS {name}" for e, name in zip(expressions, names, strict=True)), *more)


@dataclass(frozen=True)
class KeyGroup:
    """The number of keys in a group, and the range of each key column."""

    count: int
    ranges: tuple[ChangeRange, ...]


@dataclass(frozen=True)
class KeySet:
    """Keys, with statistics that cover at least those keys."""

    rows: DataFrame
    """Has the columns that `key_names` gives, and may repeat a key."""
    count: int
    types: tuple[str, ...]
    ranges: tuple[ChangeRange, ...]
    groups: tuple[KeyGroup, ...]
    """Empty where the keys were not counted in groups."""
    width: int
    """The most bytes that the strings, binaries and nested values of one key take."""
    tuning: Tuning

    @classmethod
    def of(cls, rows: DataFrame, groups: Sequence[KeyGroup], width: int, tuning: Tuning) -> KeySet:
        types = tuple(iceberg_type(field.dataType) for field in rows.schema.fields)
        ranges = tuple(union(group.ranges[i] for group in groups) for i in range(len(types)))
        return cls(rows, sum(group.count for group in groups), types, ranges, tuple(groups), width, tuning)

    @property
    def is_distinct(self) -> bool:
        """Whether the counts prove that no key repeats."""
        return len(self.groups) == self.count

    @property
    def _are_literals(self) -> bool:
        """Whether each group is one key that can be written as literals. A string may stand for a UUID."""
        return set(self.types) <= INTEGERS and all(
            (values.has_nulls and not values.intervals)
            or (not values.has_nulls and values.lower == values.upper and sql.literal(values.lower, kind))
            for group in self.groups
            for kind, values in zip(self.types, group.ranges, strict=True)
        )

    def subset(self, rows: DataFrame, count: int) -> KeySet:
        """Some of these keys, at most `count`, under the same ranges."""
        return replace(self, rows=select_keys(rows, key_names(len(self.types))), count=count, groups=())

    def columns(self, positions: Sequence[int]) -> KeySet:
        """The keys in some of their columns alone. It runs no job, and a key may then repeat."""
        if list(positions) == list(range(len(self.types))):
            return self
        names = key_names(len(self.types))
        return replace(
            self,
            rows=select_keys(self.rows, [names[i] for i in positions]),
            types=tuple(self.types[i] for i in positions),
            ranges=tuple(self.ranges[i] for i in positions),
            groups=tuple(KeyGroup(g.count, tuple(g.ranges[i] for i in positions)) for g in self.groups),
        )

    def within(self, extents: Sequence[ChangeRange]) -> KeySet:
        """Without the groups that lie outside these ranges, one for each column."""
        names = key_names(len(self.types))
        limits = {
            i: extent.at_most(sql.MAX_INTERVALS)
            for i, extent in enumerate(extents)
            if extent != UNBOUNDED and can_prune(self.types[i])
        }
        inside = [
            group for group in self.groups if all(group.ranges[i].overlaps(e) for i, e in limits.items())
        ]
        if len(inside) == len(self.groups):
            return self
        where = sql.all_of(sql.exactly_within(names[i], self.types[i], e) for i, e in limits.items())
        return KeySet.of(self.rows.where(where), inside, self.width, self.tuning)

    def deduplicated(self) -> KeySet:
        return self if self.is_distinct else replace(self, rows=self.rows.distinct())

    @property
    def with_join_hint(self) -> DataFrame:
        """The keys, broadcast only below a fixed size, so that the driver's memory is bounded."""
        size = self.count * (_BYTES_PER_ENTRY + 8 * len(self.types) + self.width)
        is_off = str(self.rows.sparkSession.conf.get("spark.sql.autoBroadcastJoinThreshold")).startswith("-")
        return self.rows.hint("merge" if is_off or size > self.tuning.max_broadcast_bytes else "broadcast")

    def equals(self, expressions: Sequence[str]) -> str:
        # Plain equality where no key is NULL: Spark joins faster on it.
        return sql.all_of(
            f"{expression} {'<=>' if values.has_nulls else '='} {name}"
            for expression, name, values in zip(
                expressions, key_names(len(self.types)), self.ranges, strict=True
            )
        )

    def _as_condition(self, expressions: Sequence[str]) -> str | None:
        """A condition for just these keys, where they are few and known. This saves a broadcast."""
        if not 0 < len(self.groups) <= self.tuning.max_literal_keys or not self._are_literals:
            return None
        tests = (zip(expressions, self.types, group.ranges, strict=True) for group in self.groups)
        return sql.any_of(sql.all_of(sql.exactly_within(*test) for test in each) for each in tests)

    def semi_join(self, rows: DataFrame, expressions: Sequence[str]) -> DataFrame:
        """The rows in which the expressions give one of these keys. To read a table, use `restrict`."""
        if condition := self._as_condition(expressions):
            return rows.where(condition)
        return rows.join(self.with_join_hint, F.expr(self.equals(expressions)), "left_semi")

    def anti_join(self, rows: DataFrame, expressions: Sequence[str]) -> DataFrame:
        if condition := self._as_condition(expressions):
            return rows.where(f"NOT coalesce({condition}, false)")
        return rows.join(self.with_join_hint, F.expr(self.equals(expressions)), "left_anti")

    def restrict(
        self,
        rows: DataFrame,
        table: TableState | None,
        expressions: Sequence[str],
        prune_by: Sequence[str | None] | None = None,
    ) -> tuple[DataFrame, Filter]:
        """A table's rows that have these keys, and the filter by which their scan skips files."""
        scan = self.filter_for(table, expressions if prune_by is None else prune_by)
        return self.semi_join(rows.where(scan.where), [f"({each})" for each in expressions]), scan

    def filter_for(self, table: TableState | None, expressions: Sequence[str | None]) -> Filter:
        """A filter on the table that covers these keys. An expression of `None` leaves that column out."""
        if table is None:
            return NO_FILTER
        return Filter.all_of(
            filter_for(self.rows.sparkSession, table, expression, kind, values)
            for expression, kind, values in zip(expressions, self.types, self.ranges, strict=True)
            if expression is not None
        )


def profile(
    keys: DataFrame, tuning: Tuning, *, exact: Collection[int] = (), is_small: bool = False
) -> KeySet:
    """Count keys and find their ranges, in one job whose result has a fixed greatest size.

    Times are grouped by day, and the `exact` columns by value, so that one late row adds one day. Failing
    those, the first integer is grouped by magnitude, so that one old id does not span all the ids since.
    """
    types = tuple(iceberg_type(field.dataType) for field in keys.schema.fields)
    names = key_names(len(types))
    values = {i: sql.stored_value(names[i], kind) for i, kind in enumerate(types) if can_prune(kind)}
    times = [
        values[i] if types[i] == "date" else sql.floor_divide(values[i], MICROS_PER_DAY)
        for i in values
        if types[i] in TEMPORAL
    ]
    coarse = [*times, *(values[i] for i in exact if i in values and types[i] not in TEMPORAL)]
    integer = next((i for i, kind in enumerate(types) if kind in INTEGERS and not coarse), None)
    if integer is not None:
        number = f"CAST({names[integer]} AS DOUBLE)"
        coarse = [f"CAST(sign({number}) * log2(abs({number}) + 1) * {_BUCKETS_PER_DOUBLING} AS INT)"]
    sizes = [_size(name, kind) for name, kind in zip(names, types, strict=True)]
    measures = ["count(1) AS n", f"max({' + '.join(sizes)}) AS width"]
    measures += [f"count({name}) AS n{i}" for i, name in enumerate(names)]
    measures += [f"{end}({value}) AS {end}{i}" for i, value in values.items() for end in ("min", "max")]
    # Strings come as bytes, as they may be long and need not be valid UTF-8.
    collected = ["n", "width", *(f"n{i}" for i in range(len(types)))] + [
        f"substring(CAST({end}{i} AS BINARY), 1, {_MAX_BOUND_BYTES}) AS {end}{i}"
        if types[i] == "string"
        else f"{end}{i}"
        for i in values
        for end in ("min", "max")
    ]
    for grouping in ([list(values.values())] if is_small else []) + [coarse, []]:
        grouped = keys.groupBy(*(F.expr(group).alias(f"g{i}") for i, group in enumerate(grouping)))
        measured = grouped.agg(*map(F.expr, measures)).selectExpr(*collected)
        found = measured.coalesce(1).limit(tuning.max_key_groups + 1).collect()
        if len(found) <= tuning.max_key_groups:
            break

    def span(group: Row, i: int) -> ChangeRange:
        if not group[f"n{i}"]:
            return ChangeRange(has_nulls=True)
        ends = (group[f"min{i}"], group[f"max{i}"]) if i in values else (None, None)
        return ChangeRange((_decoded(*ends) if types[i] == "string" else ends,), group[f"n{i}"] < group["n"])

    groups = [KeyGroup(row["n"], tuple(span(row, i) for i in range(len(types)))) for row in found if row["n"]]
    if integer is not None and grouping is coarse:
        groups = _clusters(groups, integer)
    return KeySet.of(keys, groups, max((row["width"] or 0 for row in found), default=0), tuning)


def _clusters(groups: Sequence[KeyGroup], column: int) -> list[KeyGroup]:
    """Join the groups that only a narrow gap in this column parts. Each interval costs a test of each row."""
    nulls = [group for group in groups if not group.ranges[column].intervals]
    ordered = sorted((g for g in groups if g.ranges[column].intervals), key=lambda g: g.ranges[column].lower)
    spans = [group.ranges[column] for group in ordered]
    gaps = [after.lower - before.upper for before, after in pairwise(spans)]
    cuts = [i + 1 for i, gap in enumerate(gaps) if gap * sql.MAX_INTERVALS > spans[-1].upper - spans[0].lower]
    return nulls + [
        KeyGroup(
            sum(group.count for group in members),
            tuple(union(ranges).at_most(1) for ranges in zip(*(g.ranges for g in members), strict=True)),
        )
        for first, end in pairwise([0, *cuts, len(ordered)])
        if (members := ordered[first:end])
    ]


def _size(column: str, kind: str) -> str:
    """About how many bytes a value takes beyond its 8 in the row."""
    if kind in ("string", "binary"):
        return f"coalesce(octet_length({column}), 0)"
    if kind in ("struct", "list"):  # An element takes 8 bytes or more, and 3 characters or more as text.
        return f"coalesce(octet_length(CAST({column} AS STRING)) * 3L, 0)"
    return "16" if kind.startswith("decimal") else "0"


def _decoded(lower: bytes, upper: bytes) -> Interval:
    """An interval of Python strings that covers one of Spark's, whose ends may be cut short."""
    first, last = (end.decode(errors="replace") for end in (lower, upper))
    last += "\ufffd" if len(upper) == _MAX_BOUND_BYTES else ""
    return ascii_interval(first, last) if "\ufffd" in first + last else (first, last)
