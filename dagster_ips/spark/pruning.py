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
    map_bounds,
    to_python,
)
from dagster_ips.iceberg.schema import Field, Fields, Path, lowered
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
    """A predicate that lets a scan skip files. It keeps every wanted row, and may keep other rows too.

    `where` is the predicate as SQL, and `bounds` is the same predicate as a range for each column.
    """

    where: str
    bounds: Bounds

    @classmethod
    def all_of(cls, filters: Iterable[Filter]) -> Filter:
        parts = list(filters)
        return cls(sql.all_of(f.where for f in parts), {k: v for f in parts for k, v in f.bounds.items()})


NO_FILTER = Filter("true", {})


@dataclass(frozen=True)
class ColumnExpression:
    """A column, or its date, year or truncation: an expression whose range gives a range of the column."""

    path: Path
    sql: str
    result_type: str | None = None
    """The Iceberg type of the function's result, or `None` for the bare column."""
    unit: str | None = None
    """The period to which the function truncates the column. Minutes and seconds count as `hour`."""

    def as_date(self) -> ColumnExpression | None:
        if self.result_type == "int":
            return None
        unit = "day" if self.unit in (None, "hour") else self.unit
        return ColumnExpression(self.path, f"CAST({self.sql} AS DATE)", "date", unit)

    def year(self) -> ColumnExpression:
        return ColumnExpression(self.path, f"year({self.sql})", "int", "year")

    def date_trunc(self, unit: str) -> ColumnExpression | None:
        if (period := UNITS.get(unit.lower())) is None:
            return None
        return ColumnExpression(self.path, f"date_trunc({sql.text(unit)}, {self.sql})", "timestamptz", period)

    def trunc(self, unit: str) -> ColumnExpression | None:
        if (period := UNITS.get(unit.lower())) in (None, "day", "hour"):
            return None  # For a unit under a week, `trunc` gives NULL.
        return ColumnExpression(self.path, f"trunc({self.sql}, {sql.text(unit)})", "date", period)


def bare_name(expression: str) -> str | None:
    """The column's name if the expression is just a column, ignoring parentheses and backticks."""
    match = re.fullmatch(rf"[\s(]*{_NAME}[\s)]*", expression)
    return match and (match[1][1:-1].replace("``", "`") if match[1].startswith("`") else match[1])


def base_column(fields: Fields, expression: str) -> Path | None:
    """The column that an expression is, or is a date, a year or a truncation of."""
    parsed = _parse(fields, expression)
    return parsed.path if parsed else None


def _parse(fields: Fields, expression: str) -> ColumnExpression | None:
    """Parse SQL that the user wrote, as in `Source(columns=)`."""

    def column(name: str) -> ColumnExpression | None:
        path = _find(fields, name)
        return ColumnExpression(path, name) if path else None

    if match := re.fullmatch(_NAME, expression):
        return column(match[1])
    if (match := _DATE_OF.fullmatch(expression)) and (inner := _parse(fields, match[1] or match[2])):
        return inner.as_date()
    if (match := _YEAR_OF.fullmatch(expression)) and (inner := column(match[1])):
        return inner.year()
    if (match := _DATE_TRUNC.fullmatch(expression)) and (inner := column(match[2])):
        return inner.date_trunc(match[1])
    if (match := _TRUNC.fullmatch(expression)) and (inner := column(match[1])):
        return inner.trunc(match[2])
    return None


def _find(fields: Fields, name: str) -> Path | None:
    if name.startswith("`"):
        return schema.find(fields, name[1:-1].replace("``", "`"))
    exact = tuple(name.split("."))
    path = exact if exact in fields else schema.find(fields, name)
    return None if path and "." in name and len(path) == 1 else path


def filter_for(
    spark: SparkSession, table: TableState, expression: str, type_name: str, values: ChangeRange
) -> Filter:
    """A filter that keeps every row in which the SQL expression, of type `type_name`, lies in `values`."""
    parsed = _parse(table.fields, expression)
    if parsed and (found := column_filter(spark, table, parsed, type_name, values)):
        return found
    fields = [table.fields[parsed.path]] if parsed else list(table.fields.values())
    safe = _safe_range(type_name, values, fields, is_exact=False)
    return NO_FILTER if safe is None else Filter(sql.within(f"({expression})", type_name, safe), {})


def column_filter(
    spark: SparkSession, table: TableState, expression: ColumnExpression, type_name: str, values: ChangeRange
) -> Filter | None:
    """Like `filter_for`, but on the bare column, so that Iceberg skips files. `None` if there is none."""
    matching = (path for path in table.fields if lowered(path) == lowered(expression.path))
    path = expression.path if expression.path in table.fields else next(matching, None)
    if path is None:
        return None
    field = table.fields[path]
    result_type = expression.result_type or field.type
    if result_type != type_name and not {result_type, type_name} <= {"int", "long"}:
        return None  # A range of another type says nothing about the column.
    stored = _safe_range(type_name, values, [field], is_exact=_is_identity_partition(table, field.id))
    if stored is None or (expression.unit and field.type not in TEMPORAL):
        return None
    if expression.unit:
        few = stored.at_most(sql.MAX_INTERVALS)
        stored = _invert_truncation(spark, few, result_type, expression.unit, field.type)
    if field.type in TEMPORAL:
        first = least_safe_time(field.type)
        stored = map_bounds(stored, lambda a: None if a < first else a, lambda b: max(b, first))
    return Filter(sql.within(sql.quote(*path), field.type, stored), {field: stored})


def least_safe_time(type_name: str) -> int:
    """ORC skips the wrong rows by a bound before October 1582, as it uses the Julian calendar there."""
    return _GREGORIAN_DAY * (1 if type_name == "date" else MICROS_PER_DAY)


def _safe_range(
    type_name: str, values: ChangeRange, fields: Iterable[Field], *, is_exact: bool
) -> ChangeRange | None:
    """A superset of `values` that Iceberg can safely compare with these fields' bounds, if there is one."""
    if not can_prune(type_name) or values == UNBOUNDED:
        return None
    if type_name == "string" and any(field.type == "uuid" for field in fields):
        return None  # Iceberg orders UUIDs unlike the strings that Spark sees.
    if type_name == "string" and len(values.intervals) > sql.MAX_IN_LIST:
        # Strings have no widest gaps to keep, and comparing each row with many costs more than its scan.
        values = values.at_most(1)
    if type_name == "string" and not is_exact:
        # A file's bounds are wrong past their ASCII prefix if it holds a string that is not valid UTF-8.
        return ChangeRange(tuple(ascii_interval(*span) for span in values.intervals), values.has_nulls)
    return values


def _is_identity_partition(table: TableState, field_id: int) -> bool:
    """Whether each file holds one value of the column, which its partition gives exactly."""
    return all(
        any((part.get("source-id"), part["transform"]) == (field_id, "identity") for part in spec)
        for spec in table.specs.values()
    )


def _invert_truncation(
    spark: SparkSession, keys: ChangeRange, key_type: str, unit: str, column_type: str
) -> ChangeRange:
    """A range that covers the values of a date or time column which, truncated to `unit`, give these keys.

    The range is computed in local time, where a day or a month is one interval.
    """
    # A date or a time with no zone can pass through the session's zone too, by an implicit cast.
    starts = {
        "date": lambda day: day * MICROS_PER_DAY,
        "int": lambda year: grain_start(year - 1970, "year"),
    }.get(key_type, int)
    spans = [(_bound_in_micros(a, starts), _bound_in_micros(b, starts)) for a, b in keys.intervals]
    offsets = utc_offsets(spark, (end for span in spans for end in span if end is not None))
    local = []
    for first, last in spans:
        if first is not None:
            least, most = offsets[first]
            first += least if key_type == "timestamptz" else least - most
        if last is not None:
            last = _period_end(last + (offsets[last][1] if key_type == "timestamptz" else 0), unit)
        local.append((first, last))
    if column_type == "timestamptz" and not is_utc(spark):
        offsets = utc_offsets(spark, (end for span in local for end in span if end is not None))
        local = [
            (None if a is None else a - offsets[a][1], None if b is None else b - offsets[b][0])
            for a, b in local
        ]
    size = MICROS_PER_DAY if column_type == "date" else 1
    stored = ((None if a is None else a // size, None if b is None else b // size) for a, b in local)
    return ChangeRange(tuple(stored), keys.has_nulls)


def _bound_in_micros(value: int | None, to_micros: Callable[[int], int]) -> int | None:
    """A bound in microseconds, or `None` (unbounded) outside the years 1 to 9999."""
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
