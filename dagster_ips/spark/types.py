"""Map Spark's types to Iceberg's and back, and make values of any type comparable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, types as T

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
_SPARK_NAMES = {"int": "integer", "timestamptz": "timestamp", "timestamp": "timestamp_ntz", "unknown": "void"}
_MAX_SORT_KEYS = 32
_STORABLE = frozenset({"boolean", "long", "float", "double", "date", "string", "binary", "variant"})


def iceberg_type(spark_type: T.DataType) -> str:
    """The name of the Iceberg type that stores this type, such as `timestamptz` or `decimal(9,2)`."""
    name = spark_type.typeName()
    return spark_type.simpleString() if name == "decimal" else _ICEBERG_NAMES.get(name, name)


def as_spark_sees(type_name: str) -> str:
    return "string" if type_name == "uuid" else "binary" if type_name.startswith("fixed") else type_name


def is_storable(spark_type: T.DataType) -> bool:
    return spark_type.typeName() in {*_STORABLE, *_ICEBERG_NAMES, "decimal", "struct", "map"}


def with_unique_field_names(
    spark_type: T.DataType, convert: Callable[[T.DataType], T.DataType] = lambda leaf: leaf
) -> T.DataType:
    """The type with numbered fields in each struct that repeats a name, as `struct(a, a)` does.

    `convert` gives the type of each value that is not nested.
    """
    if isinstance(spark_type, T.StructType):
        is_unique = len({name.lower() for name in spark_type.names}) == len(spark_type.fields)
        return T.StructType(
            [
                T.StructField(
                    field.name if is_unique else f"f{i}",
                    with_unique_field_names(field.dataType, convert),
                    field.nullable,
                    field.metadata,
                )
                for i, field in enumerate(spark_type.fields)
            ]
        )
    if isinstance(spark_type, T.ArrayType):
        return T.ArrayType(with_unique_field_names(spark_type.elementType, convert), spark_type.containsNull)
    if isinstance(spark_type, T.MapType):
        key, value = (with_unique_field_names(t, convert) for t in (spark_type.keyType, spark_type.valueType))
        return T.MapType(key, value, spark_type.valueContainsNull)
    return convert(spark_type)


def storable_form(spark_type: T.DataType) -> T.DataType:
    """A type that a state table can hold, with text for intervals. A cast there and back loses nothing."""

    def as_text(leaf: T.DataType) -> T.DataType:
        return T.StringType() if leaf.simpleString().startswith(("interval", "time(")) else leaf

    return with_unique_field_names(spark_type, as_text)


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


def _contains(spark_type: T.DataType, test: Callable[[T.DataType], bool]) -> bool:
    """Whether the type itself, or any type nested in it, passes the test."""
    return test(spark_type) or any(test(member) for _, member in parts(spark_type))


def can_be_key(spark_type: T.DataType) -> bool:
    return not _contains(spark_type, lambda each: each.typeName() in ("map", "variant"))


def is_collated(spark_type: T.DataType) -> bool:
    return _contains(spark_type, lambda each: getattr(each, "collation", "UTF8_BINARY") != "UTF8_BINARY")


def has_floats(spark_type: T.DataType) -> bool:
    return _contains(spark_type, is_float)


def type_of(rows: DataFrame, expression: str) -> T.DataType:
    return rows.selectExpr(expression).schema[0].dataType


def is_float(spark_type: T.DataType) -> bool:
    return isinstance(spark_type, T.FloatType | T.DoubleType)


def is_negative_zero(value: str) -> str:
    return f"IF({value} = 0, CAST({value} AS STRING) = '-0.0', false)"


def comparable(value: str, spark_type: T.DataType, depth: int = 0, *, sorts_maps: bool = True) -> str:
    """SQL to group or sort a value by. Spark cannot group by maps and variants, and merges -0.0 with 0.0.

    Without `sorts_maps`, two maps differ if their entries are in a different order.
    """
    item, of = f"_ips_item_{depth}", partial(comparable, sorts_maps=sorts_maps)
    if isinstance(spark_type, T.MapType):
        entry = T.StructType().add("key", spark_type.keyType).add("value", spark_type.valueType)
        entries = of(f"map_entries({value})", T.ArrayType(entry), depth)
        return f"array_sort({entries})" if sorts_maps else entries
    if isinstance(spark_type, T.ArrayType):
        return f"transform({value}, {item} -> {of(item, spark_type.elementType, depth + 1)})"
    if isinstance(spark_type, T.StructType):
        members = (of(f"{value}.{sql.quote(f.name)}", f.dataType, depth) for f in spark_type.fields)
        return f"IF({value} IS NULL, NULL, {sql.struct(members)})"
    if spark_type.typeName() == "variant":  # JSON alone cannot tell a date from a string.
        precise = "map('timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX')"
        return sql.struct([f"to_json({value}, {precise})", f"schema_of_variant({value})"])
    if is_float(spark_type):
        return f"IF({value} IS NULL, NULL, {sql.struct([value, f'NOT {is_negative_zero(value)}'])})"
    return value


def is_nested(spark_type: T.DataType) -> bool:
    return spark_type.typeName() in ("map", "array", "struct", "variant")


def content_order(schema: T.StructType) -> list[str]:
    """Sort keys that order rows by all their values. Columns go by name, so their position has no effect."""
    values = []
    for field in sorted(schema.fields, key=lambda field: field.name.lower()):
        name, data_type = sql.quote(field.name), field.dataType
        values += (
            [name, f"NOT {is_negative_zero(name)}"] if is_float(data_type) else [comparable(name, data_type)]
        )
    # Spark's planner slows down sharply with the number of sort keys, and a struct sorts by its members.
    return values if len(values) <= _MAX_SORT_KEYS else [sql.struct(values)]


def tie_order(schema: T.StructType, volatile: Collection[str]) -> tuple[list[str], list[str]]:
    """`content_order` of the deterministic columns, and then of the `volatile` ones, named in lower case."""
    stable = [field for field in schema.fields if field.name.lower() not in volatile]
    others = [field for field in schema.fields if field.name.lower() in volatile]
    return content_order(T.StructType(stable)), content_order(T.StructType(others))


def spark_schema(schema: Mapping[str, Any]) -> T.StructType:
    """The columns that Spark gives a schema in Iceberg's JSON form."""

    def convert(json_type: Any) -> Any:
        if isinstance(json_type, str):
            name = as_spark_sees(json_type.replace(" ", ""))
            return _SPARK_NAMES.get(name, name)
        if json_type["type"] == "list":
            element, is_nullable = convert(json_type["element"]), not json_type["element-required"]
            return {"type": "array", "elementType": element, "containsNull": is_nullable}
        if json_type["type"] == "map":
            types = {"keyType": convert(json_type["key"]), "valueType": convert(json_type["value"])}
            return {"type": "map", **types, "valueContainsNull": not json_type["value-required"]}
        fields = [
            {"name": f["name"], "type": convert(f["type"]), "nullable": not f["required"], "metadata": {}}
            for f in json_type["fields"]
        ]
        return {"type": "struct", "fields": fields}

    return T.StructType.fromJson(convert({**schema, "type": "struct"}))
