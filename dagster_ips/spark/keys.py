"""A set of keys in a DataFrame, with bounds on the driver that let a scan for those keys skip files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from pyspark.sql import DataFrame, functions as F

from dagster_ips.iceberg.bounds import INTEGERS, TEMPORAL, can_prune
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, UNBOUNDED, ChangeRange, Interval, ascii_interval, union
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import local_rows, sql
from dagster_ips.spark.pruning import NO_FILTER, Filter, filter_for, least_safe_time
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
    """Keys, with statistics that cover all of them and possibly other values too."""

    rows: DataFrame
    """Has the columns that `key_names` gives, and may repeat a key."""
    count: int
    types: tuple[str, ...]
    ranges: tuple[ChangeRange, ...]
    groups: tuple[KeyGroup, ...]
    """Empty where the keys were not counted in groups."""
    width: int
    """The max bytes of one key's variable-length values: strings, binaries and nested values."""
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
        """Whether each group is one key of integers or times. Strings never count, as they may be UUIDs."""
        return set(self.types) <= INTEGERS and all(
            (values.has_nulls and not values.intervals)
            or (
                not values.has_nulls and values.lower == values.upper and sql.literal(values.lower, type_name)
            )
            for group in self.groups
            for type_name, values in zip(self.types, group.ranges, strict=True)
        )

    def subset(self, rows: DataFrame, count: int) -> KeySet:
        """A subset of these keys, with at most `count` rows. The ranges are kept as they are."""
        return replace(self, rows=select_keys(rows, key_names(len(self.types))), count=count, groups=())

    def columns(self, positions: Sequence[int]) -> KeySet:
        """The keys projected to these columns. No job runs, so the result may repeat a key."""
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
        """The keys without the groups that lie outside `extents`, which has one range for each column."""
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
        return (
            self
            if self.is_distinct
            else replace(self, rows=local_rows.in_one_task_if_small(self.rows).distinct())
        )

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

    def collect_condition(self, expressions: Sequence[str]) -> str | None:
        """A condition for just these keys, if they are a few integers or times. This may run a job.

        The condition is safe to push down to Iceberg.
        """
        if self.count > self.tuning.max_literal_keys or not set(self.types) <= INTEGERS:
            return None
        keys = profile(self.rows, self.tuning, is_small=True)
        for type_name, values in zip(keys.types, keys.ranges, strict=True):
            if (
                type_name in TEMPORAL
                and values.lower is not None
                and values.lower < least_safe_time(type_name)
            ):
                return None
        return keys._as_condition(expressions)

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
            filter_for(self.rows.sparkSession, table, expression, type_name, values)
            for expression, type_name, values in zip(expressions, self.types, self.ranges, strict=True)
            if expression is not None
        )


def profile(
    keys: DataFrame, tuning: Tuning, *, exact: Collection[int] = (), is_small: bool = False
) -> KeySet:
    """Count keys and find their ranges, in a job whose collected result is bounded in size.

    Times are grouped by day and the `exact` columns by value, so that one late row widens a scan by only one
    day. Without such columns, the first integer column is grouped by magnitude, so that one old id does not
    make a scan cover all the ids since.
    """
    types = tuple(iceberg_type(field.dataType) for field in keys.schema.fields)
    names = key_names(len(types))
    values = {
        i: sql.stored_value(names[i], type_name) for i, type_name in enumerate(types) if can_prune(type_name)
    }
    times = [
        values[i] if types[i] == "date" else sql.floor_divide(values[i], MICROS_PER_DAY)
        for i in values
        if types[i] in TEMPORAL
    ]
    coarse = [*times, *(values[i] for i in exact if i in values and types[i] not in TEMPORAL)]
    integer = next((i for i, type_name in enumerate(types) if type_name in INTEGERS and not coarse), None)
    if integer is not None:
        number = f"CAST({names[integer]} AS DOUBLE)"
        coarse = [f"CAST(sign({number}) * log2(abs({number}) + 1) * {_BUCKETS_PER_DOUBLING} AS INT)"]
    sizes = [_size(name, type_name) for name, type_name in zip(names, types, strict=True)]
    measures = ["count(1) AS n", f"max({' + '.join(sizes)}) AS width"]
    measures += [f"count({name}) AS n{i}" for i, name in enumerate(names)]
    measures += [f"{end}({value}) AS {end}{i}" for i, value in values.items() for end in ("min", "max")]

    def bound(i: int, value: str) -> str:
        """Strings come as bytes, as they may be long and need not be valid UTF-8."""
        return f"substring(CAST({value} AS BINARY), 1, {_MAX_BOUND_BYTES})" if types[i] == "string" else value

    ends = [(i, end) for i in values for end in ("min", "max")]
    grouping: list[str] = []
    if (local := local_rows.evaluated(keys, tuning.max_key_groups)) is not None:
        present = (f"CAST({name} IS NOT NULL AS INT) AS n{i}" for i, name in enumerate(names))
        bounds = (f"{bound(i, values[i])} AS {end}{i}" for i, end in ends)
        found = _count_copies(
            local.selectExpr(f"{' + '.join(sizes)} AS width", *present, *bounds), len(names)
        )
    else:
        collected = ["n", "width", *(f"n{i}" for i in range(len(types)))]
        collected += [f"{bound(i, f'{end}{i}')} AS {end}{i}" for i, end in ends]
        rows = local_rows.in_one_task_if_small(keys)
        for grouping in ([list(values.values())] if is_small else []) + [coarse, []]:
            grouped = rows.groupBy(*(F.expr(group).alias(f"g{i}") for i, group in enumerate(grouping)))
            measured = grouped.agg(*map(F.expr, measures)).selectExpr(*collected)
            found = [row.asDict() for row in measured.coalesce(1).limit(tuning.max_key_groups + 1).collect()]
            if len(found) <= tuning.max_key_groups:
                break

    def span(group: Mapping[str, Any], i: int) -> ChangeRange:
        if not group[f"n{i}"]:
            return ChangeRange(has_nulls=True)
        pair = (group[f"min{i}"], group[f"max{i}"]) if i in values else (None, None)
        return ChangeRange((_decoded(*pair) if types[i] == "string" else pair,), group[f"n{i}"] < group["n"])

    groups = [KeyGroup(row["n"], tuple(span(row, i) for i in range(len(types)))) for row in found if row["n"]]
    if integer is not None and grouping is coarse:
        groups = _clusters(groups, integer)
    return KeySet.of(keys, groups, max((row["width"] or 0 for row in found), default=0), tuning)


def _count_copies(keys: DataFrame, columns: int) -> list[dict[str, Any]]:
    """Group the statistics of single keys on the driver, with the counts that a Spark job would give."""
    rows = (tuple(bytes(v) if isinstance(v, bytearray) else v for v in row) for row in keys.collect())
    names, groups = keys.columns, []
    for row, copies in Counter(rows).items():
        group = dict(zip(names, row, strict=True))
        groups.append({**group, "n": copies, **{f"n{i}": group[f"n{i}"] * copies for i in range(columns)}})
    return groups


def _clusters(groups: Sequence[KeyGroup], column: int) -> list[KeyGroup]:
    """Merge groups with only a narrow gap between them in this column. Each interval costs a test per row."""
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


def _size(column: str, type_name: str) -> str:
    """SQL that estimates a value's size in bytes, beyond its fixed 8 bytes in a Spark row."""
    if type_name in ("string", "binary"):
        return f"coalesce(octet_length({column}), 0)"
    if type_name in ("struct", "list"):  # An element takes 8 bytes or more, and 3 characters or more as text.
        return f"coalesce(octet_length(CAST({column} AS STRING)) * 3L, 0)"
    return "16" if type_name.startswith("decimal") else "0"


def _decoded(lower: Any, upper: Any) -> Interval:
    """Decode string bounds, which may be truncated or invalid UTF-8, to an interval that covers them."""
    first, last = (end.decode(errors="replace") for end in (lower, upper))
    last += "\ufffd" if len(upper) == _MAX_BOUND_BYTES else ""
    return ascii_interval(first, last) if "\ufffd" in first + last else (first, last)
