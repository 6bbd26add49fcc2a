"""Turn a range of key values into a predicate on a stored column, by which Iceberg skips files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pyspark.sql import SparkSession

from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import TEMPORAL, Bounds, can_prune
from dagster_ips.iceberg.ranges import (
    MICROS_PER_DAY,
    MICROS_PER_HOUR,
    UNBOUNDED,
    ChangeRange,
    ascii_interval,
    grain_of,
    grain_start,
    to_python,
)
from dagster_ips.iceberg.schema import Fields, Path
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.time_zone import is_utc, utc_offsets

_NAME = r"\s*(`(?:[^`]|``)+`|[A-Za-z_][\w.]*)\s*"
_DATE_OF = re.compile(r"(?is)\s*(?:(?:to_date|date)\s*\((.+)\)|cast\s*\((.+)\bas\s+date\s*\))\s*")
_DATE_TRUNC = re.compile(rf"(?i)\s*date_trunc\s*\(\s*['\"](\w+)['\"]\s*,{_NAME}\)\s*")
_TRUNC = re.compile(rf"(?i)\s*trunc\s*\({_NAME},\s*['\"](\w+)['\"]\s*\)\s*")
_YEAR_OF = re.compile(rf"(?i)\s*year\s*\({_NAME}\)\s*")
_GREGORIAN_DAY = -141_426
"""1582-10-16, the first day that is in the Gregorian calendar in every time zone."""
UNITS = {
    **dict.fromkeys(("year", "yyyy", "yy"), "year"),
    **dict.fromkeys(("month", "mon", "mm"), "month"),
    **dict.fromkeys(("day", "dd"), "day"),
    **dict.fromkeys(("hour", "minute", "second"), "hour"),
    "quarter": "quarter",
    "week": "week",
}


@dataclass(frozen=True)
class Filter:
    """A predicate that only saves reading, and may let other rows through.

    `where` is the predicate as SQL, and `bounds` the same as ranges.
    """

    where: str
    bounds: Bounds

    @classmethod
    def all_of(cls, filters: Iterable[Filter]) -> Filter:
        parts = list(filters)
        return cls(sql.all_of(f.where for f in parts), {k: v for f in parts for k, v in f.bounds.items()})


NO_FILTER = Filter("true", {})


@dataclass(frozen=True)
class _ColumnKey:
    """An expression whose values bound those of one column."""

    path: Path
    kind: str
    """The expression's own type. A range of any other type says nothing about the column."""
    unit: str | None = None
    """The unit of time to which the expression truncates the column, if it does."""


def bare_name(expression: str) -> str | None:
    """The name in an expression that is nothing more, whatever its brackets and quotes."""
    match = re.fullmatch(rf"[\s(]*{_NAME}[\s)]*", expression)
    return match and (match[1][1:-1].replace("``", "`") if match[1].startswith("`") else match[1])


def base_column(fields: Fields, expression: str) -> Path | None:
    """The column that an expression is, or is a date, a year or a truncation of."""
    key = _parse(fields, expression)
    return key.path if key else None


def _parse(fields: Fields, expression: str) -> _ColumnKey | None:
    def key(name: str, kind: str | None = None, unit: str | None = None) -> _ColumnKey | None:
        path = _find(fields, name)
        return _ColumnKey(path, kind or fields[path].type, unit) if path else None

    if match := _DATE_OF.fullmatch(expression):
        inner = _parse(fields, match[1] or match[2])
        if inner is None or (inner.unit and inner.kind == "int"):
            return None
        return _ColumnKey(inner.path, "date", "day" if inner.unit in (None, "hour") else inner.unit)
    if match := re.fullmatch(_NAME, expression):
        return key(match[1])
    if match := _YEAR_OF.fullmatch(expression):
        return key(match[1], "int", "year")
    if (match := _DATE_TRUNC.fullmatch(expression)) and (unit := UNITS.get(match[1].lower())):
        return key(match[2], "timestamptz", unit)
    match = _TRUNC.fullmatch(expression)
    unit = UNITS.get(match[2].lower()) if match else None
    # For a unit under a week, `trunc` gives NULL.
    return key(match[1], "date", unit) if match and unit not in (None, "day", "hour") else None


def _find(fields: Fields, name: str) -> Path | None:
    if name.startswith("`"):
        return schema.find(fields, name[1:-1].replace("``", "`"))
    exact = tuple(name.split("."))
    path = exact if exact in fields else schema.find(fields, name)
    return None if path and "." in name and len(path) == 1 else path


def filter_for(
    spark: SparkSession, table: TableState, expression: str, kind: str, values: ChangeRange
) -> Filter:
    """A filter that keeps each row of the table in which the expression, of type `kind`, is in `values`."""
    key = _parse(table.fields, expression)
    field = table.fields[key.path] if key else None
    if not can_prune(kind) or values == UNBOUNDED:
        return NO_FILTER
    candidates = [field] if field else table.fields.values()
    if kind == "string" and any(candidate.type == "uuid" for candidate in candidates):
        return NO_FILTER  # Iceberg orders UUIDs unlike the strings that Spark sees.
    if kind == "string" and not (field and _is_identity_partition(table, field.id)):
        # A file's bounds are wrong past their ASCII prefix if it holds a string that is not valid UTF-8.
        values = ChangeRange(tuple(ascii_interval(*span) for span in values.intervals), values.has_nulls)
    if key and field and (key.kind == kind or {key.kind, kind} <= {"int", "long"}):
        stored = None
        if key.unit is None:
            stored = values
        elif field.type in TEMPORAL:
            few = values.at_most(sql.MAX_INTERVALS)
            stored = _before_truncation(spark, few, key.kind, key.unit, field.type)
        if stored is not None and field.type in TEMPORAL:
            stored = _with_julian_times_as_one(stored, field.type)
        if stored is not None:
            return Filter(sql.within(sql.quote(*key.path), field.type, stored), {field: stored})
    return Filter(sql.within(f"({expression})", kind, values), {})


def _with_julian_times_as_one(values: ChangeRange, kind: str) -> ChangeRange:
    """Covers the values with no bound before October 1582, by which ORC would skip the wrong rows."""
    first = _GREGORIAN_DAY * (1 if kind == "date" else MICROS_PER_DAY)
    spans = (
        (None if a is None or a < first else a, None if b is None else max(b, first))
        for a, b in values.intervals
    )
    return ChangeRange(tuple(spans), values.has_nulls)


def _is_identity_partition(table: TableState, field_id: int) -> bool:
    """Whether each file holds one value of the column, which its partition gives exactly."""
    return all(
        any((part.get("source-id"), part["transform"]) == (field_id, "identity") for part in spec)
        for spec in table.specs.values()
    )


def _before_truncation(
    spark: SparkSession, keys: ChangeRange, key_kind: str, unit: str, column_kind: str
) -> ChangeRange:
    """Covers the values of a date or time column that give these keys when truncated to the unit.

    The work is done in local time, where a day or a month is one interval.
    """
    # A date or a time with no zone can pass through the session's zone too, by an implicit cast.
    starts = {
        "date": lambda day: day * MICROS_PER_DAY,
        "int": lambda year: grain_start(year - 1970, "year"),
    }.get(key_kind, int)
    spans = [(_usable(a, starts), _usable(b, starts)) for a, b in keys.intervals]
    offsets = utc_offsets(spark, (end for span in spans for end in span if end is not None))
    local = []
    for first, last in spans:
        if first is not None:
            least, most = offsets[first]
            first += least if key_kind == "timestamptz" else least - most
        if last is not None:
            last = _period_end(last + (offsets[last][1] if key_kind == "timestamptz" else 0), unit)
        local.append((first, last))
    if column_kind == "timestamptz" and not is_utc(spark):
        offsets = utc_offsets(spark, (end for span in local for end in span if end is not None))
        local = [
            (None if a is None else a - offsets[a][1], None if b is None else b - offsets[b][0])
            for a, b in local
        ]
    size = MICROS_PER_DAY if column_kind == "date" else 1
    stored = ((None if a is None else a // size, None if b is None else b // size) for a, b in local)
    return ChangeRange(tuple(stored), keys.has_nulls)


def _usable(value: int | None, to_micros: Callable[[int], int]) -> int | None:
    """A key in microseconds. Outside the years 1 to 9999 it bounds nothing."""
    return None if value is None or to_python(to_micros(value), "timestamp") is None else to_micros(value)


def _period_end(moment: int, unit: str) -> int:
    """The last microsecond of the hour, day, week, month, quarter or year that a moment lies in."""
    if unit == "hour":
        return moment + MICROS_PER_HOUR - 1
    if unit == "week":  # Weeks start on Monday, and the epoch was a Thursday.
        return ((moment // MICROS_PER_DAY + 3) // 7 * 7 + 4) * MICROS_PER_DAY - 1
    if unit == "quarter":
        return grain_start(grain_of(moment, "month") // 3 * 3 + 3, "month") - 1
    return grain_start(grain_of(moment, unit) + 1, unit) - 1
