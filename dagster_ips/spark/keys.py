"""A set of keys that stays in Spark, with the literal bounds that let scans for them skip files."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, Row, functions as F

from dagster_ips.iceberg.bounds import INTEGERS, TEMPORAL, can_prune
from dagster_ips.iceberg.ranges import ANYTHING, MICROS_PER_DAY, ChangeRange, Interval, ascii_interval, union
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.pruning import Filter, filter_for
from dagster_ips.spark.types import kind_of

_MAX_BOXES = 2000
_MAX_LISTED = 8
_MAX_BROADCAST_BYTES = 48 << 20
# What a broadcast's hash table takes for each key, beside 8 bytes for each column.
_BYTES_PER_ENTRY = 32
_MAX_BOUND_BYTES = 128


def key_names(count: int) -> list[str]:
    return [f"_ips_key_{i}" for i in range(count)]


def select_keys(rows: DataFrame, expressions: Sequence[str], *more: str) -> DataFrame:
    names = key_names(len(expressions))
    return rows.selectExpr(*(f"{e} AS {name}" for e, name in zip(expressions, names, strict=True)), *more)


@dataclass(frozen=True)
class Box:
    """Some keys, by their number and a range for each column."""

    count: int
    ranges: tuple[ChangeRange, ...]


@dataclass(frozen=True)
class KeySet:
    """`rows` has the columns `key_names` gives, and may repeat a key. The rest covers at least its keys."""

    rows: DataFrame
    count: int
    kinds: tuple[str, ...]
    ranges: tuple[ChangeRange, ...]
    boxes: tuple[Box, ...] = ()
    """Groups of the keys, where they were counted."""
    width: int = 0
    """The most bytes that the strings, binaries and nested values of one key take."""

    @classmethod
    def of(cls, rows: DataFrame, kinds: tuple[str, ...], boxes: Sequence[Box], width: int) -> KeySet:
        ranges = tuple(union(box.ranges[i] for box in boxes) for i in range(len(kinds)))
        return cls(rows, sum(box.count for box in boxes), kinds, ranges, tuple(boxes), width)

    @property
    def is_distinct(self) -> bool:
        """Whether the counts prove that no key repeats."""
        return len(self.boxes) == self.count

    @property
    def _is_spelt_out(self) -> bool:
        """Whether each box is one key that literals can spell. A string may stand for a UUID."""
        return set(self.kinds) <= INTEGERS and all(
            (values.has_nulls and not values.intervals)
            or (not values.has_nulls and values.lower == values.upper and sql.literal(values.lower, kind))
            for box in self.boxes
            for kind, values in zip(self.kinds, box.ranges, strict=True)
        )

    def narrowed(self, rows: DataFrame, count: int) -> KeySet:
        return replace(self, rows=select_keys(rows, key_names(len(self.kinds))), count=count, boxes=())

    def among(self, extents: Sequence[ChangeRange]) -> KeySet:
        """Without the boxes that lie outside these ranges, one for each column."""
        names = key_names(len(self.kinds))
        limits = {
            i: extent.at_most(sql.MAX_INTERVALS)
            for i, extent in enumerate(extents)
            if extent != ANYTHING and can_prune(self.kinds[i])
        }
        inside = [box for box in self.boxes if all(box.ranges[i].overlaps(e) for i, e in limits.items())]
        if len(inside) == len(self.boxes):
            return self
        where = sql.all_of(sql.exactly_within(names[i], self.kinds[i], e) for i, e in limits.items())
        return KeySet.of(self.rows.where(where), self.kinds, inside, self.width)

    def deduplicated(self) -> KeySet:
        return self if self.is_distinct else replace(self, rows=self.rows.distinct())

    @property
    def hinted(self) -> DataFrame:
        """Broadcast only below a fixed size, so that nothing on the driver grows with the data."""
        size = self.count * (_BYTES_PER_ENTRY + 8 * len(self.kinds) + self.width)
        is_off = str(self.rows.sparkSession.conf.get("spark.sql.autoBroadcastJoinThreshold")).startswith("-")
        return self.rows.hint("merge" if is_off or size > _MAX_BROADCAST_BYTES else "broadcast")

    def equals(self, expressions: Sequence[str]) -> str:
        # Plain equality where no key is NULL: Spark joins faster on it.
        return sql.all_of(
            f"{expression} {'<=>' if values.has_nulls else '='} {name}"
            for expression, name, values in zip(
                expressions, key_names(len(self.kinds)), self.ranges, strict=True
            )
        )

    def _listed(self, expressions: Sequence[str]) -> str | None:
        """A condition for just these keys, where they are few and known. It spares a broadcast."""
        if not 0 < len(self.boxes) <= _MAX_LISTED or not self._is_spelt_out:
            return None
        tests = (zip(expressions, self.kinds, box.ranges, strict=True) for box in self.boxes)
        return sql.any_of(sql.all_of(sql.exactly_within(*test) for test in each) for each in tests)

    def keep(self, rows: DataFrame, expressions: Sequence[str]) -> DataFrame:
        if listed := self._listed(expressions):
            return rows.where(listed)
        return rows.join(self.hinted, F.expr(self.equals(expressions)), "left_semi")

    def keep_keys(self, rows: DataFrame) -> DataFrame:
        """Like `keep`, for rows whose key columns have the same names as these."""
        renamed = {name: f"{name}_kept" for name in key_names(len(self.kinds))}
        return self.keep(rows.withColumnsRenamed(renamed), list(renamed.values()))

    def discard(self, rows: DataFrame, expressions: Sequence[str]) -> DataFrame:
        if listed := self._listed(expressions):
            return rows.where(f"NOT coalesce({listed}, false)")
        return rows.join(self.hinted, F.expr(self.equals(expressions)), "left_anti")

    def filter_for(self, table: TableState, expressions: Sequence[str | None]) -> Filter:
        """A filter on the table that covers these keys. An expression of `None` leaves that column out."""
        return Filter.all_of(
            filter_for(self.rows.sparkSession, table, expression, kind, values)
            for expression, kind, values in zip(expressions, self.kinds, self.ranges, strict=True)
            if expression is not None
        )


def profile(keys: DataFrame, *, exact: Collection[int] = (), is_small: bool = False) -> KeySet:
    """Count keys and find their ranges, in one job whose result has a fixed greatest size.

    Times are grouped by day, and the `exact` columns by value, so that one late row adds one day.
    """
    kinds = tuple(kind_of(field.dataType) for field in keys.schema.fields)
    names = key_names(len(kinds))
    values = {i: sql.stored_value(names[i], kind) for i, kind in enumerate(kinds) if can_prune(kind)}
    times = [
        values[i] if kinds[i] == "date" else sql.floor_divide(values[i], MICROS_PER_DAY)
        for i in values
        if kinds[i] in TEMPORAL
    ]
    coarse = [*times, *(values[i] for i in exact if i in values and kinds[i] not in TEMPORAL)]
    sizes = [_size(name, kind) for name, kind in zip(names, kinds, strict=True)]
    measures = ["count(1) AS n", f"max({' + '.join(sizes)}) AS width"]
    measures += [f"count({name}) AS n{i}" for i, name in enumerate(names)]
    measures += [f"{end}({value}) AS {end}{i}" for i, value in values.items() for end in ("min", "max")]
    # Strings come as bytes, as they may be long and need not be valid UTF-8.
    collected = ["n", "width", *(f"n{i}" for i in range(len(kinds)))] + [
        f"substring(CAST({end}{i} AS BINARY), 1, {_MAX_BOUND_BYTES}) AS {end}{i}"
        if kinds[i] == "string"
        else f"{end}{i}"
        for i in values
        for end in ("min", "max")
    ]
    for groups in ([list(values.values())] if is_small else []) + [coarse, []]:
        grouped = keys.groupBy(*(F.expr(group).alias(f"g{i}") for i, group in enumerate(groups)))
        measured = grouped.agg(*map(F.expr, measures)).selectExpr(*collected)
        found = measured.coalesce(1).limit(_MAX_BOXES + 1).collect()
        if len(found) <= _MAX_BOXES:
            break

    def span(box: Row, i: int) -> ChangeRange:
        if not box[f"n{i}"]:
            return ChangeRange(has_nulls=True)
        ends = (box[f"min{i}"], box[f"max{i}"]) if i in values else (None, None)
        return ChangeRange((_decoded(*ends) if kinds[i] == "string" else ends,), box[f"n{i}"] < box["n"])

    boxes = [Box(row["n"], tuple(span(row, i) for i in range(len(kinds)))) for row in found if row["n"]]
    return KeySet.of(keys, kinds, boxes, max((row["width"] or 0 for row in found), default=0))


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
