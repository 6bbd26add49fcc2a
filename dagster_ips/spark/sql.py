"""The one place where names and values become SQL. Both stay text, whatever they contain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pyspark.sql import Column, functions as F, types as T

from dagster_ips.iceberg.ranges import ChangeRange, to_python

MAX_INTERVALS = 32
_MAX_IN_LIST = 200  # Iceberg stops pruning by a longer IN list.


def quote(*parts: str) -> str:
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def quoted(columns: Iterable[str]) -> list[str]:
    return [quote(name) for name in columns]


def column(name: str) -> Column:
    return F.col(quote(name))


def table(catalog: str, name: str) -> str:
    return quote(catalog, *name.split("."))


def text(value: str) -> str:
    """A string literal for DDL, which takes no expressions or parameters."""
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'").replace("$", "\\u0024") + "'"


def table_properties(properties: Mapping[str, str]) -> str:
    return f"TBLPROPERTIES ({', '.join(f'{text(key)} = {text(value)}' for key, value in properties.items())})"


def literal(value: Any, kind: str) -> str | None:
    """A value in Iceberg's units as a constant that Spark pushes down; `None` past the type's limits."""
    if value is None:
        return None
    if kind == "string":
        return f"CAST(X'{value.encode().hex()}' AS STRING)"
    if isinstance(value, Decimal):
        # Zeros that Python's copy may end in would count against Spark's 38 digits.
        whole, _, fraction = f"{value:f}".partition(".")
        return f"{whole}.{fraction.rstrip('0')}".rstrip(".") + "BD"
    limit = 2**31 if kind == "date" else 2**63
    if not -limit <= value < limit:
        return None
    if kind == "date":
        return f"date_from_unix_date({value:d})"
    if kind == "timestamptz":
        return f"timestamp_micros({value:d}L)"
    if kind == "timestamp":
        moment = to_python(value, kind)
        return None if moment is None else f"TIMESTAMP_NTZ '{moment.isoformat(' ')}'"
    return f"{value:d}L"


def instant(milliseconds: int) -> str:
    """A plain literal, which is all that a procedure takes on Spark 3.5."""
    return f"TIMESTAMP_LTZ '{to_python(milliseconds * 1000, 'timestamptz').isoformat(' ')}'"


def within(expression: str, kind: str, values: ChangeRange) -> str:
    """A condition that holds for every value in the range, and maybe for more: it is kept short."""
    terms = [f"{expression} IS NULL"] if values.has_nulls else []
    points = [literal(a, kind) for a, b in values.intervals if a == b]
    if MAX_INTERVALS < len(points) == len(values.intervals) <= _MAX_IN_LIST and None not in points:
        return any_of([*terms, f"{expression} IN ({', '.join(map(str, points))})"])
    return exactly_within(expression, kind, values.at_most(MAX_INTERVALS))


def exactly_within(expression: str, kind: str, values: ChangeRange) -> str:
    terms = [f"{expression} IS NULL"] if values.has_nulls else []
    for lower, upper in values.intervals:
        ends = ((">=", literal(lower, kind)), ("<=", literal(upper, kind)))
        tests = [f"{expression} {operator} {value}" for operator, value in ends if value is not None]
        terms.append(all_of(tests or [f"{expression} IS NOT NULL"]))
    return any_of(terms)


def struct(members: Iterable[str]) -> str:
    named = (f"'f{i}', {member}" for i, member in enumerate(members))
    return f"named_struct({', '.join(named)})"


def all_of(terms: Iterable[str]) -> str:
    return _balanced("AND", list(terms) or ["true"])


def any_of(terms: Iterable[str]) -> str:
    return _balanced("OR", list(terms) or ["false"])


def _balanced(operator: str, terms: list[str]) -> str:
    if len(terms) == 1:
        return f"({terms[0]})"
    half = len(terms) // 2
    return f"({_balanced(operator, terms[:half])} {operator} {_balanced(operator, terms[half:])})"


def stored_value(expression: str, kind: str) -> str:
    """An expression in Iceberg's units. Collected as a Python time, it would shift with the local zone."""
    if kind == "date":
        return f"unix_date({expression})"
    if kind == "timestamptz":
        return f"unix_micros({expression})"
    if kind == "timestamp":
        seconds = f"hour({expression}) * 3600 + minute({expression}) * 60"
        return (
            f"((unix_date(CAST({expression} AS DATE)) * 86400L + {seconds}) * 1000000L"
            f" + CAST(date_part('SECOND', {expression}) * 1000000 AS BIGINT))"
        )
    return expression


def floor_divide(expression: str, width: int) -> str:
    """Exact for any long, which floor(a / b) is not."""
    return f"(({expression}) DIV {width:d}L - IF(({expression}) % {width:d}L < 0, 1, 0))"


def type_ddl(kind: T.DataType) -> str:
    """With every part nullable, so that a later batch cannot break on a NULL."""
    if isinstance(kind, T.StructType):
        return f"STRUCT<{', '.join(f'{quote(f.name)}: {type_ddl(f.dataType)}' for f in kind.fields)}>"
    if isinstance(kind, T.ArrayType):
        return f"ARRAY<{type_ddl(kind.elementType)}>"
    if isinstance(kind, T.MapType):
        return f"MAP<{type_ddl(kind.keyType)}, {type_ddl(kind.valueType)}>"
    if isinstance(kind, T.StringType):
        return "string"  # Iceberg stores no collation.
    # A plain TIMESTAMP would follow the session's spark.sql.timestampType.
    names = {"tinyint": "int", "smallint": "int", "timestamp": "timestamp_ltz"}
    return names.get(kind.simpleString(), kind.simpleString())
