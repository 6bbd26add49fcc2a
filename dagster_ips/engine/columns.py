"""Check the columns that a strategy names, and find them in its sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pyspark.sql import DataFrame, types as T

from dagster_ips.engine.batch import BatchSource
from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.iceberg import schema
from dagster_ips.spark import sql
from dagster_ips.spark.keys import select_keys
from dagster_ips.spark.rows import sample
from dagster_ips.spark.types import can_be_key, iceberg_type, is_collated, type_of


def store_names(strategy: object, argument: str, *, may_be_empty: bool = False) -> None:
    """Store an argument as a tuple of distinct column names."""
    value = getattr(strategy, argument)
    given = (value,) if isinstance(value, str) else tuple(value)
    are_names = all(isinstance(name, str) and name.strip() for name in given)
    if not are_names or len(set(given)) < len(given) or not (given or may_be_empty):
        raise DefinitionError(
            f"{type(strategy).__name__}: {argument} is {value!r}. Give one or more column names, each once."
        )
    object.__setattr__(strategy, argument, given)


def require_columns(table: str, output: DataFrame, columns: Iterable[str], role: str) -> None:
    types = {field.name.lower(): field.dataType for field in output.schema.fields}
    for name in columns:
        if name.lower() not in types:
            raise StrategyError(
                f"{table}: the {role} {name!r} is not among the function's columns {output.columns}. "
                "Add the column to the function's result, or correct the strategy."
            )
        if not can_be_key(types[name.lower()]):
            raise StrategyError(
                f"{table}: the {role} {name!r} holds a map or a variant, which Spark cannot compare. "
                "Use another column."
            )
        _refuse_collation(table, f"the {role} {name!r}", types[name.lower()])


def _refuse_collation(table: str, what: str, spark_type: T.DataType) -> None:
    if is_collated(spark_type):
        raise StrategyError(
            f"{table}: {what} is a {spark_type.simpleString()}. Iceberg stores no collation, so stored "
            "values would compare differently. Use a plain string, such as lower(name)."
        )


def mapping_for(columns: Mapping[str, str], column: str) -> str | None:
    """What `Source(columns=)` says of a column, in any letter case."""
    return {name.lower(): expression for name, expression in columns.items()}.get(column.lower())


def expression_for(source: BatchSource, column: str) -> str | None:
    """SQL that computes a target column from a source, if any is known."""
    mapped = mapping_for(source.columns, column)
    path = schema.find(source.table.fields, column)
    return mapped or (sql.quote(*path) if path and len(path) == 1 else None)


def required_expression(source: BatchSource, column: str) -> str:
    expression = expression_for(source, column)
    if expression is None:
        raise StrategyError(
            f"{source.table.name}: there is no column {column!r} among "
            f"{schema.columns(source.table.fields)}. Say how to compute it, with "
            f"Source(columns={{{column!r}: '<SQL>'}}), or correct the strategy."
        )
    return expression


def require_same_type(table: str, sources: Sequence[BatchSource], output: DataFrame, column: str) -> None:
    """Raise if the function changes a key's type, as source keys would then not match the stored ones."""
    output_type = iceberg_type(type_of(output, sql.quote(column)))
    for source in sources:
        spark_type = type_of(source.new, required_expression(source, column))
        _refuse_collation(table, f"the expression for {column!r}", spark_type)
        given = iceberg_type(spark_type)
        if given != output_type and not {given, output_type} <= {"int", "long"}:
            raise StrategyError(
                f"{table}: {column!r} is a {output_type} in the output but a {given} in {source.table.name}. "
                f"Say how to compute it, with Source(columns={{{column!r}: '<SQL>'}})."
            )


def show_keys(keys: DataFrame, columns: Sequence[str]) -> str:
    """A few keys, for a message. `keys` has the columns that `select_keys` gives."""
    few = sample(select_keys(keys, keys.columns[: len(columns)]), 3)
    return ", ".join(str(dict(zip(columns, row.values(), strict=True))) for row in few)
