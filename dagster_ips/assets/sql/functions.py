"""Turn a SQL statement into the plain function that an incremental asset or an audit calls."""

from __future__ import annotations

import datetime as dt
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, TypeVar

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, types as T

from dagster_ips.assets.sql.text import SqlText, Token, sql_error
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg.ranges import EPOCH, UNBOUNDED, micros, to_python
from dagster_ips.spark import session, sql
from dagster_ips.spark.rows import union
from dagster_ips.spark.types import iceberg_type

R = TypeVar("R")

CODE_DIGEST = "dagster_ips_code_digest"
"""On a function that the library builds from SQL, the attribute that holds the digest of the SQL."""
SPARK_SETTINGS = "dagster_ips_spark_settings"
"""The attribute of a function built from SQL that may hold its `Definition.spark_settings`."""
UNBUILT_COLUMNS = "dagster_ips_unbuilt_columns"
"""The attribute that may hold a callback, which gives a missing source table's columns as DDL, or `None`."""
STAGED = "staged"
_READS = ("SELECT", "WITH", "FROM", "TABLE", "VALUES", "(")
_WRITES = ("INSERT", "MERGE", "UPDATE", "DELETE", "WITH")
_RANGE_PARTS = ("lower", "upper", "has_nulls")
_BATCH_PARTS = ("batch_id", "is_full")

Binding = tuple[str, object]
"""A SQL expression in which `?` stands for the value, and that value."""


@dataclass(frozen=True)
class _Parameter:
    """What a `:name` in the SQL stands for: part of a source column's range, or a property of the batch."""

    source: str
    part: str
    column: str = ""
    is_tested_for_null: bool = False


def asset_function(
    table: str,
    text: SqlText,
    strategy: Strategy,
    *,
    sources: Mapping[str, Sequence[str]],
    views: Sequence[str],
    lookups: Sequence[str],
) -> Callable[..., DataFrame | None]:
    """Validate the SQL, and return the asset's function. `sources` maps each source to its range columns."""
    writes = isinstance(strategy, ExternalWrite)
    _require_first_keyword(text, _WRITES if writes else _READS)
    removed = {f"{name}_removed": name for name in sources if writes and text.mentions(f"{name}_removed")}
    _require_distinct([*sources, *views, *lookups, *removed])
    is_auto = isinstance(strategy, Auto)
    if is_auto and (token := next(_parameter_tokens(text), None)):
        problem = (
            f"{token.text} is available only with a declared strategy. Auto derives the change from the "
            "query and needs no such filter. Remove the filter, or declare a strategy"
        )
        raise sql_error(text.origin, token.line, problem)
    parameters = _used_parameters(text, sources, writes=writes)
    used = {*(parameter.source for parameter in parameters.values()), *removed.values()}
    _require_read(text, [name for name in (*sources, *views) if name not in used])

    def query(**tables: Any) -> DataFrame | None:
        frames = {name: given.rows if isinstance(given, Changes) else given for name, given in tables.items()}
        frames |= {view: tables[source].removed for view, source in removed.items()}
        values = {}
        for name, parameter in parameters.items():
            own = [rows for view, rows in frames.items() if removed.get(view, view) == parameter.source]
            values[name] = _bind(parameter, tables[parameter.source], own, strategy)
        result = run_sql(table, text, frames, values, writes=writes)
        return None if writes else result

    hints: dict[str, type] = dict.fromkeys(sources, DataFrame if is_auto else Changes)
    return as_asset_function(query, hints | dict.fromkeys([*views, *lookups], DataFrame), text.version)


def as_asset_function(query: Callable[..., R], hints: Mapping[str, type], version: str) -> Callable[..., R]:
    """Give a function of `**tables` named parameters, and the version of its SQL as its code's digest."""
    query.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=h) for name, h in hints.items()]
    )
    setattr(query, CODE_DIGEST, f"SQL:{version}")
    return query


def check_query(text: SqlText, sources: Sequence[str]) -> None:
    """Raise unless the SQL is a query that reads each of these sources, and at least one."""
    if not sources:
        raise DefinitionError(f"{text.origin}: sources is empty. Name at least one source.")
    _require_first_keyword(text, _READS)
    _require_distinct(sources)
    _require_read(text, sources)


def audit_function(table: str, text: SqlText) -> Callable[[DataFrame], DataFrame]:
    _require_first_keyword(text, _READS)
    if not text.mentions(STAGED):
        raise DefinitionError(f"{text.origin}: the SQL never reads the audited rows. Select from {STAGED}.")
    function = lambda rows: run_sql(table, text, {STAGED: rows})  # noqa: E731  A check shows a function's name.
    setattr(function, CODE_DIGEST, f"SQL:{text.version}")
    return function


def _require_first_keyword(text: SqlText, allowed: Sequence[str]) -> None:
    first = text.code[0]
    if first.text.upper() not in allowed:
        wanted = "Under ExternalWrite it must write" if allowed is _WRITES else "It must be a query"
        problem = f"the SQL starts with {first.text}. {wanted}, such as {allowed[0]} ..."
        raise sql_error(text.origin, first.line, problem)


def _require_read(text: SqlText, sources: Sequence[str]) -> None:
    for name in sources:
        if not text.mentions(name):
            raise DefinitionError(
                f"{text.origin}: the SQL never reads the source {name!r}. Select from the view {name}. A "
                "table that the SQL names as namespace.table is read whole, and its changes are not tracked."
            )


def _require_distinct(views: Sequence[str]) -> None:
    folded = [name.lower() for name in views]
    if clashing := [name for name in views if folded.count(name.lower()) > 1]:
        raise DefinitionError(f"{clashing} would be one view, as SQL ignores letter case. Rename one.")


def _parameter_tokens(text: SqlText) -> Iterator[Token]:
    """The library's parameters. Any other `:name` is left to Spark, as it may be a type in STRUCT<a :int>."""
    parts = (*_RANGE_PARTS, *_BATCH_PARTS)
    return (
        token for token in text.tokens if token.type == "parameter" and token.text.lower().endswith(parts)
    )


def _used_parameters(
    text: SqlText, sources: Mapping[str, Sequence[str]], *, writes: bool
) -> dict[str, _Parameter]:
    available: dict[str, list[_Parameter]] = {}
    for source, columns in sources.items():
        for column in columns:
            for part in _RANGE_PARTS:
                name = re.sub(r"\W", "_", f"{source}_{column}_{part}").lower()
                available.setdefault(name, []).append(_Parameter(source, part, column))
    if writes and sources:
        available |= {part: [_Parameter(next(iter(sources)), part)] for part in _BATCH_PARTS}
    used = {}
    for token in _parameter_tokens(text):
        name = token.text[1:].lower()
        if name not in available:
            problem = (
                f"there is no parameter {token.text}; there are {[f':{n}' for n in available]}. List the "
                "column in the source's range_columns, and write :<source>_<column>_lower"
            )
            raise sql_error(text.origin, token.line, problem)
        if len(set(available[name])) > 1:
            raise sql_error(text.origin, token.line, f"{token.text} could mean two columns. Rename a source")
        is_tested = re.search(rf"(?i){token.text}\s+IS\s+NULL\b", str(text)) is not None
        used[name] = replace(available[name][0], is_tested_for_null=is_tested)
    return used


def _bind(parameter: _Parameter, given: Changes, views: Sequence[DataFrame], strategy: Strategy) -> Binding:
    """A parameter's value.

    A range covers every row of the source's views, so filtering on it drops no row.
    """
    if parameter.part in _BATCH_PARTS:
        return "?", getattr(given, parameter.part)
    values = UNBOUNDED
    # The range of the change applies only if the view holds nothing but changed rows. Otherwise the view also
    # has unchanged rows, of a recomputed key or of a merge that reads them again.
    if (given.is_append_only or not strategy.takes_one_source) and not strategy.recomputed_by:
        changed = given.ranges[parameter.column]
        values = UNBOUNDED if changed.is_empty else changed
    value = getattr(values, parameter.part)
    if parameter.part == "has_nulls":
        return "?", value
    is_top_level = parameter.column.lower() in map(str.lower, views[0].columns)
    path = [parameter.column] if is_top_level else parameter.column.split(".")
    column = union(rows.selectExpr(f"{sql.quote(*path)} AS value") for rows in views)
    column_type = column.schema[0].dataType
    # An unknown bound is computed with a Spark job. A query that tests the bound for NULL gets NULL instead,
    # unless the strategy recomputes old rows.
    if value is None and (strategy.recomputed_by or not parameter.is_tested_for_null):
        end = "min" if parameter.part == "lower" else "max"
        (found,) = column.selectExpr(
            f"{end}({sql.stored_value('value', iceberg_type(column_type))})"
        ).collect()[0]
        value = to_python(found, iceberg_type(column_type))
    return _bind_typed(value, column_type)


def _bind_typed(value: object, column_type: T.DataType) -> Binding:
    """Bind a value with a cast.

    Times are passed as numbers or text, because PySpark assumes the local zone.
    """
    if isinstance(value, dt.datetime):
        if value.tzinfo:
            return "timestamp_micros(?)", micros(value)
        value = value.isoformat(" ")
    elif isinstance(value, dt.date):
        return "date_from_unix_date(?)", (value - EPOCH.date()).days
    elif isinstance(value, Decimal):
        value = f"{value:f}"
    return f"CAST(? AS {column_type.simpleString()})", value


def _statement(text: SqlText, views: Sequence[str], values: Mapping[str, Binding], *, writes: bool) -> str:
    """The SQL to run. Views become common table expressions, so their names exist only in this statement."""
    markers = {
        f":{name}": binding[0].replace("?", f":p{i}") for i, (name, binding) in enumerate(values.items())
    }
    body = "".join(
        markers.get(token.text.lower(), token.text) if token.type == "parameter" else token.text
        for token in text.tokens
    )
    body = body.replace("{", "{{").replace("}", "}}")
    # All on the first line, so that Spark's line numbers are the file's.
    prefix = "WITH " + ", ".join(
        f"{sql.quote(name)} AS (SELECT * FROM {{v{i}}})" for i, name in enumerate(views)
    )
    if not writes:
        return f"{prefix} SELECT * FROM ({body})"
    return prefix + " " + re.sub(r"(?i)^(\s*)WITH\b", r"\1,", body)


def run_sql(
    table: str,
    text: SqlText,
    views: Mapping[str, DataFrame],
    values: Mapping[str, Binding] | None = None,
    *,
    writes: bool = False,
) -> DataFrame:
    """Run the SQL over these DataFrames. An error names `table`, and the line of the SQL."""
    values = values or {}
    frames = {f"v{i}": frame for i, frame in enumerate(views.values())}
    arguments = {f"p{i}": value for i, (_, value) in enumerate(values.values())}
    try:
        result = frames["v0"].sparkSession.sql(
            _statement(text, list(views), values, writes=writes), args=arguments or None, **frames
        )
        result.schema  # noqa: B018  Spark Connect analyses only when asked.
    except AnalysisException as error:
        cause = session.explain(error)
        position = re.search(r"line (\d+),? pos(?:ition)? \d+", str(error))
    else:
        return result
    cause = re.sub(r"\s*(SQLSTATE: \w+)?[; (]*(line \d+,? pos \d+\)?;?)?$", "", cause).rstrip(".")
    line = f", line {position[1]}" if position else ""
    # Raised outside `except`, as Dagster would print the Java stack of an error's context.
    raise IPSError(f"{table}: {text.origin}{line}: {cause}. Correct the SQL; its views are {list(views)}.")
