"""Spark's types in Iceberg's words, and values made comparable whatever their type."""

from __future__ import annotations

from collections.abc import Iterator

from pyspark.sql import Column, DataFrame, functions as F, types as T

from dagster_ips.iceberg.schema import Path
from dagster_ips.spark import sql

_ICEBERG_NAMES = {
    "byte": "int",
    "short": "int",
    "integer": "int",
    "timestamp": "timestamptz",
    "timestamp_ntz": "timestamp",
    "array": "list",
    "char": "string",
    "varchar": "string",
}
_STORABLE = frozenset({"boolean", "long", "float", "double", "date", "string", "binary", "variant"})


def kind_of(spark_type: T.DataType) -> str:
    name = spark_type.typeName()
    return spark_type.simpleString() if name == "decimal" else _ICEBERG_NAMES.get(name, name)


def as_spark_sees(kind: str) -> str:
    return "string" if kind == "uuid" else "binary" if kind.startswith("fixed") else kind


def is_storable(spark_type: T.DataType) -> bool:
    return spark_type.typeName() in {*_STORABLE, *_ICEBERG_NAMES, "decimal", "struct", "map"}


def parts(spark_type: T.DataType, path: Path = ()) -> Iterator[tuple[Path, T.DataType]]:
    """Each nested field as (path, type), under the paths that Iceberg gives them."""
    members: list[tuple[str, T.DataType]] = []
    if isinstance(spark_type, T.StructType):
        members = [(field.name, field.dataType) for field in spark_type.fields]
    elif isinstance(spark_type, T.ArrayType):
        members = [("element", spark_type.elementType)]
    elif isinstance(spark_type, T.MapType):
        members = [("key", spark_type.keyType), ("value", spark_type.valueType)]
    for name, member in members:
        yield (*path, name), member
        yield from parts(member, (*path, name))


def can_be_key(spark_type: T.DataType) -> bool:
    kinds = [spark_type, *(member for _, member in parts(spark_type))]
    return not any(kind.typeName() in ("map", "variant") for kind in kinds)


def type_of(rows: DataFrame, expression: str) -> T.DataType:
    return rows.selectExpr(expression).schema[0].dataType


def comparable(value: Column, spark_type: T.DataType) -> Column:
    """A stand-in to group and sort by. Spark refuses maps and variants, and merges -0.0 with 0.0."""
    if isinstance(spark_type, T.MapType):
        key_type, value_type = spark_type.keyType, spark_type.valueType
        return F.array_sort(
            F.transform(
                F.map_entries(value),
                lambda e: _tuple([comparable(e["key"], key_type), comparable(e["value"], value_type)]),
            )
        )
    if isinstance(spark_type, T.ArrayType):
        element_type = spark_type.elementType
        return F.transform(value, lambda element: comparable(element, element_type))
    if isinstance(spark_type, T.StructType):
        members = [comparable(value[field.name], field.dataType) for field in spark_type.fields]
        return F.when(value.isNotNull(), _tuple(members))
    if spark_type.typeName() == "variant":  # JSON alone cannot tell a date from a string.
        precise = {"timestampFormat": "yyyy-MM-dd HH:mm:ss.SSSSSSXXX"}
        return _tuple([F.to_json(value, precise), F.call_function("schema_of_variant", value)])
    if isinstance(spark_type, T.FloatType | T.DoubleType):
        is_positive_zero = F.when(value == 0, ~value.cast("string").startswith("-"))
        return F.when(value.isNotNull(), _tuple([value, is_positive_zero]))
    return value


def _tuple(members: list[Column]) -> Column:
    return F.struct(*(member.alias(f"f{i}") for i, member in enumerate(members)))


def is_plain(spark_type: T.DataType) -> bool:
    """Whether grouping by a value keeps it exactly."""
    return spark_type.typeName() not in ("map", "array", "struct", "variant", "float", "double")


def content(schema: T.StructType) -> list[Column]:
    """A row's values, to sort by. In the order of their names, so that moving a column changes nothing."""
    fields = sorted(schema.fields, key=lambda field: field.name.lower())
    return [comparable(sql.column(field.name), field.dataType) for field in fields]
