"""A set of keys that stays in Spark, with the literal bounds that let scans for them skip files."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, Row, functions as F

from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import INTEGERS, TEMPORAL, Bounds, can_prune
from dagster_ips.iceberg.ranges import (
    ANYTHING,
    MICROS_PER_DAY,
    MICROS_PER_HOUR,
    ChangeRange,
    to_python,
    union,
)
from dagster_ips.iceberg.schema import Fields, Path
from dagster_ips.spark import sql
from dagster_ips.spark.types import kind_of

_MOST_BOXES = 2000
_MOST_EXTENTS = 32
_MOST_LISTED = 8
_MOST_BROADCAST_BYTES = 32 << 20
_NAME = r"\s*(`(?:[^`]|``)+`|[A-Za-z_][\w.]*)\s*"
_DATE_OF = re.compile(rf"(?i)\s*(?:(?:to_date|date)\s*\({_NAME}\)|cast\s*\({_NAME}as\s+date\s*\))\s*")
_TRUNCATED = re.compile(rf"(?i)\s*date_trunc\s*\(\s*['\"](hour|day|week|month|year)['\"]\s*,{_NAME}\)\s*")
_HOURS_AT_MOST = {"hour": 2, "day": 26, "week": 170, "month": 746, "year": 8786}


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

    @classmethod
    def of(cls, rows: DataFrame, kinds: tuple[str, ...], boxes: Sequence[Box]) -> KeySet:
        ranges = tuple(union(box.ranges[i] for box in boxes) for i in range(len(kinds)))
        return cls(rows, sum(box.count for box in boxes), kinds, ranges, tuple(boxes))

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
        return KeySet(select_keys(rows, key_names(len(self.kinds))), count, self.kinds, self.ranges)

    def among(self, extents: Sequence[ChangeRange]) -> KeySet:
        """Without the boxes that lie outside these ranges, one for each column."""
        names = key_names(len(self.kinds))
        limits = {
            i: extent.at_most(_MOST_EXTENTS)
            for i, extent in enumerate(extents)
            if extent != ANYTHING and can_prune(self.kinds[i])
        }
        inside = [box for box in self.boxes if all(box.ranges[i].overlaps(e) for i, e in limits.items())]
        if len(inside) == len(self.boxes):
            return self
        where = sql.all_of(sql.exactly_within(names[i], self.kinds[i], e) for i, e in limits.items())
        return KeySet.of(self.rows.where(where), self.kinds, inside)

    @property
    def hinted(self) -> DataFrame:
        """Broadcast only below a fixed size, so that nothing on the driver grows with the data."""
        size = self.count * sum(8 if kind in INTEGERS else 64 for kind in self.kinds)
        is_off = str(self.rows.sparkSession.conf.get("spark.sql.autoBroadcastJoinThreshold")).startswith("-")
        return self.rows.hint("merge" if is_off or size > _MOST_BROADCAST_BYTES else "broadcast")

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
        if not 0 < len(self.boxes) <= _MOST_LISTED or not self._is_spelt_out:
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

    def filter_for(self, rows: DataFrame, fields: Fields, expressions: Sequence[str | None]) -> Filter:
        found = [
            filter_for(rows, fields, expression, kind, values)
            for expression, kind, values in zip(expressions, self.kinds, self.ranges, strict=True)
            if expression is not None
        ]
        return Filter(sql.all_of(f.where for f in found), {k: v for f in found for k, v in f.bounds.items()})


@dataclass(frozen=True)
class Filter:
    """A condition that only saves reading: it may let other rows through. `bounds` says it to Python."""

    where: str
    bounds: Bounds


NO_FILTER = Filter("true", {})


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
    measures = ["count(1) AS n", *(f"count({name}) AS n{i}" for i, name in enumerate(names))]
    measures += [f"{end}({value}) AS {end}{i}" for i, value in values.items() for end in ("min", "max")]
    for groups in ([list(values.values())] if is_small else []) + [coarse, []]:
        grouped = keys.groupBy(*(F.expr(group).alias(f"g{i}") for i, group in enumerate(groups)))
        boxes = grouped.agg(*map(F.expr, measures)).coalesce(1).limit(_MOST_BOXES + 1).collect()
        if len(boxes) <= _MOST_BOXES:
            break

    def span(box: Row, i: int) -> ChangeRange:
        ends = (box[f"min{i}"], box[f"max{i}"]) if i in values else (None, None)
        return ChangeRange((ends,) if box[f"n{i}"] else (), has_nulls=box[f"n{i}"] < box["n"])

    columns = range(len(kinds))
    return KeySet.of(keys, kinds, [Box(b["n"], tuple(span(b, i) for i in columns)) for b in boxes if b["n"]])


def bare_name(expression: str) -> str | None:
    """The name in an expression that is nothing more, whatever its brackets and quotes."""
    match = re.fullmatch(rf"[\s(]*{_NAME}[\s)]*", expression)
    return match and (match[1][1:-1].replace("``", "`") if match[1].startswith("`") else match[1])


def base_column(fields: Fields, expression: str) -> Path | None:
    """The column that an expression is, or is a date or a truncation of."""
    match = (
        re.fullmatch(_NAME, expression) or _DATE_OF.fullmatch(expression) or _TRUNCATED.fullmatch(expression)
    )
    if not match:
        return None
    name = match[match.lastindex or 0]
    if name.startswith("`"):
        return schema.find(fields, name[1:-1].replace("``", "`"))
    path = schema.find(fields, name)
    return None if path and "." in name and len(path) == 1 else path


def filter_for(rows: DataFrame, fields: Fields, expression: str, kind: str, values: ChangeRange) -> Filter:
    """A filter for `expression in values`, on the stored column where it can be: only that prunes files."""
    path = base_column(fields, expression)
    if not can_prune(kind) or values == ANYTHING or (path and fields[path].type == "uuid"):
        return NO_FILTER  # Iceberg orders UUIDs unlike the strings that Spark sees.
    stored = None
    if path:
        field, truncated = fields[path], _TRUNCATED.fullmatch(expression)
        if re.fullmatch(_NAME, expression):
            is_alike = field.type == kind or {field.type, kind} <= {"int", "long"}
            stored = values if is_alike else None
        elif truncated and field.type == kind == "timestamptz":
            reach = _HOURS_AT_MOST[truncated[1].lower()] * MICROS_PER_HOUR
            spans = tuple((a, None if b is None else b + reach) for a, b in values.intervals)
            stored = ChangeRange(spans, values.has_nulls)
        elif not truncated and kind == "date" and field.type in TEMPORAL:
            stored = _days_as(rows, field.type, values.at_most(32))
        if stored is not None:
            return Filter(sql.within(sql.quote(*path), field.type, stored), {field: stored})
    return Filter(sql.within(f"({expression})", kind, values), {})


def _days_as(rows: DataFrame, kind: str, days: ChangeRange) -> ChangeRange:
    """The values of a date or time column that fall on these days, in the session's time zone."""
    if kind == "date":
        return days
    ends = [*(a for a, _ in days.intervals), *(b + 1 for _, b in days.intervals if b is not None)]
    edges = {day for day in ends if to_python(day, "date")}
    midnight = {day: day * MICROS_PER_DAY for day in edges}
    if kind == "timestamptz" and edges:
        starts = (f"unix_micros(CAST({sql.literal(day, 'date')} AS TIMESTAMP))" for day in midnight)
        row = rows.sparkSession.sql(f"SELECT * FROM VALUES ({', '.join(starts)})").collect()[0]
        midnight = dict(zip(midnight, row, strict=True))
    spans = []
    for first, last in days.intervals:
        end = None if last is None else midnight.get(last + 1)
        spans.append((midnight.get(first), None if end is None else end - 1))
    return ChangeRange(tuple(spans), days.has_nulls)
