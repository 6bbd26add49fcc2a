"""Quote identifiers and write literals, so that no name or value is ever parsed as SQL."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pyspark.sql import Column, functions as F, types as T

from dagster_ips.iceberg.ranges import ChangeRange, to_python

MAX_INTERVALS = 32
MAX_IN_LIST = 200  # Iceberg stops pruning by a longer IN list.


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


def literal(value: Any, type_name: str) -> str | None:
    """A value in Iceberg's units as a constant that Spark pushes down; `None` past the type's limits."""
    if value is None:
        return None
    if type_name == "string":
        return f"CAST(X'{value.encode().hex()}' AS STRING)"
    if isinstance(value, Decimal):
        # Trailing zeros would count against Spark's limit of 38 digits.
        whole, _, fraction = f"{value:f}".partition(".")
        return f"{whole}.{fraction.rstrip('0')}".rstrip(".") + "BD"
    limit = 2**31 if type_name == "date" else 2**63
    if not -limit <= value < limit:
        return None
    if type_name == "date":
        return f"date_from_unix_date({value:d})"
    if type_name == "timestamptz":
        return f"timestamp_micros({value:d}L)"
    if type_name == "timestamp":
        moment = to_python(value, type_name)
        return None if moment is None else f"TIMESTAMP_NTZ '{moment.isoformat(' ')}'"
    return f"{value:d}L"


def instant(milliseconds: int) -> str:
    """A timestamp literal. On Spark 3.5 a procedure's argument cannot be an expression."""
    return f"TIMESTAMP_LTZ '{to_python(milliseconds * 1000, 'timestamptz').isoformat(' ')}'"


def within(expression: str, type_name: str, values: ChangeRange) -> str:
    """A short condition that holds for every value in the range, and possibly for other values too."""
    terms = [f"{expression} IS NULL"] if values.has_nulls else []
    points = [literal(a, type_name) for a, b in values.intervals if a == b]
    most_comparisons = 1 if type_name == "string" else MAX_INTERVALS
    if most_comparisons < len(points) == len(values.intervals) <= MAX_IN_LIST and None not in points:
        return any_of([*terms, f"{expression} IN ({', '.join(map(str, points))})"])
    return exactly_within(expression, type_name, values.at_most(MAX_INTERVALS))


def exactly_within(expression: str, type_name: str, values: ChangeRange) -> str:
    terms = [f"{expression} IS NULL"] if values.has_nulls else []
    for lower, upper in values.intervals:
        ends = ((">=", literal(lower, type_name)), ("<=", literal(upper, type_name)))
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


def stored_value(expression: str, type_name: str) -> str:
    """Convert a date to days and a timestamp to microseconds.

    A collected `datetime` would be in local time.
    """
    if type_name == "date":
        return f"unix_date({expression})"
    if type_name == "timestamptz":
        return f"unix_micros({expression})"
    if type_name == "timestamp":
        seconds = f"hour({expression}) * 3600 + minute({expression}) * 60"
        return (
            f"((unix_date(CAST({expression} AS DATE)) * 86400L + {seconds}) * 1000000L"
            f" + CAST(date_part('SECOND', {expression}) * 1000000 AS BIGINT))"
        )
    return expression


def floor_divide(expression: str, width: int) -> str:
    """Integer division that rounds down. `floor(a / b)` goes through a double, and loses digits."""
    return f"(({expression}) DIV {width:d}L - IF(({expression}) % {width:d}L < 0, 1, 0))"


def type_ddl(data_type: T.DataType) -> str:
    """The type for DDL, with every nested field nullable, so that a later batch cannot fail on a NULL."""
    if isinstance(data_type, T.StructType):
        return f"STRUCT<{', '.join(f'{quote(f.name)}: {type_ddl(f.dataType)}' for f in data_type.fields)}>"
    if isinstance(data_type, T.ArrayType):
        return f"ARRAY<{type_ddl(data_type.elementType)}>"
    if isinstance(data_type, T.MapType):
        return f"MAP<{type_ddl(data_type.keyType)}, {type_ddl(data_type.valueType)}>"
    if isinstance(data_type, T.StringType):
        return "string"  # Iceberg stores no collation.
    # A plain TIMESTAMP would follow the session's spark.sql.timestampType.
    names = {"tinyint": "int", "smallint": "int", "timestamp": "timestamp_ltz"}
    return names.get(data_type.simpleString(), data_type.simpleString())
