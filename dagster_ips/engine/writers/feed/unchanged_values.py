"""Find the values in a change feed that stand for "unchanged", and fill them from earlier events."""

from __future__ import annotations

import base64
import hashlib
import json
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.iceberg.schema import Path
from dagster_ips.spark import sql

DEBEZIUM_PLACEHOLDER = "__debezium_unavailable_value"
IS_UNRESOLVED = "_ips_is_unresolved"


@dataclass(frozen=True)
class UnchangedValues:
    """For each column or struct field, the SQL condition that is true if an event leaves it unchanged."""

    conditions: Mapping[Path, str]

    @classmethod
    def find(
        cls, schema: T.StructType, given: str | Mapping[str, str] | None, skipped: Collection[str]
    ) -> UnchangedValues:
        """`given` is a placeholder value, or conditions by column. `skipped` columns hold no placeholder."""
        if not isinstance(given, str):
            names = {name.lower(): name for name in schema.names}
            return cls({(names[column.lower()],): test for column, test in (given or {}).items()})
        ignored = {name.lower() for name in skipped}
        tests = {
            path: _is_placeholder(sql.quote(*path), data_type, given)
            for path, data_type in _leaves(schema)
            if path[0].lower() not in ignored
        }
        return cls({path: test for path, test in tests.items() if test})

    @property
    def tests(self) -> dict[Path, str]:
        """The conditions, which are false where they would be NULL."""
        return {path: f"coalesce(({test}\n), false)" for path, test in self.conditions.items()}

    @property
    def in_any_column(self) -> str:
        return sql.any_of(self.tests.values())

    def filled(self, events: DataFrame, window: str, is_delete: str) -> DataFrame:
        """The events, with each unchanged value filled from the last event in the window that has the value.

        A delete resets every value to NULL. If no event supplies a value, it is NULL and the row is marked
        `IS_UNRESOLVED`.
        """
        marks = {path: f"_ips_value_{i}" for i, path in enumerate(self.conditions)}
        found = []
        for path, test in self.tests.items():
            # Wrapped in a struct, so that `last` skips only unchanged values, and a real NULL is inherited.
            value = sql.struct([f"IF({is_delete}, NULL, {sql.quote(*path)})", is_delete])
            last = f"last(IF({test} AND NOT {is_delete}, NULL, {value}), true)"
            found.append(f"{last} OVER ({window} ROWS UNBOUNDED PRECEDING) AS {marks[path]}")
        columns = {name: sql.column(name) for name in events.columns}
        for (name, *fields), mark in marks.items():
            known = F.col(f"{mark}.f0")
            columns[name] = columns[name].withField(sql.quote(*fields), known) if fields else known
        is_unresolved = sql.any_of(f"coalesce({mark}.f1, true)" for mark in marks.values())
        return events.selectExpr("*", *found).select(
            *(value.alias(name) for name, value in columns.items()),
            F.expr(is_unresolved).alias(IS_UNRESOLVED),
        )

    def still_needed(self, events: DataFrame, newest_first: str, is_delete: str) -> DataFrame:
        """Each window's newest event if it is a delete or lacks a value, and the events it inherits from."""
        newer = f"OVER ({newest_first} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        supplies = [
            f"({is_delete} OR NOT {test}) AND bool_and({test} AND NOT {is_delete}) {newer}"
            for test in self.tests.values()
        ]
        is_newest = f"row_number() OVER ({newest_first}) = 1"
        is_needed = f"IF({is_newest}, {is_delete} OR {self.in_any_column}, {sql.any_of(supplies)})"
        return (
            events.selectExpr("*", f"{is_needed} AS _ips_is_needed")
            .where("_ips_is_needed")
            .drop("_ips_is_needed")
        )


def _leaves(struct: T.StructType, path: Path = ()) -> Iterator[tuple[Path, T.DataType]]:
    for field in struct.fields:
        if isinstance(field.dataType, T.StructType):
            yield from _leaves(field.dataType, (*path, field.name))
        else:
            yield (*path, field.name), field.dataType


def _is_placeholder(value: str, data_type: T.DataType, placeholder: str) -> str | None:
    """A test for the forms that Debezium's `UnchangedToastedPlaceholder` gives in this type, if any."""
    raw = placeholder.encode()
    if isinstance(data_type, T.StringType):
        forms = (
            placeholder,
            base64.b64encode(raw).decode(),  # Bytes, in JSON.
            json.dumps({placeholder: placeholder}, separators=(",", ":")),  # An hstore, as JSON.
            str(uuid.UUID(bytes=hashlib.md5(raw, usedforsecurity=False).digest(), version=3)),  # In a uuid[].
        )
        return f"{value} IN ({', '.join(str(sql.literal(form, 'string')) for form in forms)})"
    if isinstance(data_type, T.BinaryType):
        return f"{value} = X'{raw.hex()}'"
    if isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.IntegerType | T.LongType):
        return f"{value} = array({', '.join(str(byte) for byte in memoryview(raw).cast('b'))})"
    if isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.StringType | T.BinaryType):
        return (
            f"size({value}) = 1 AND {_is_placeholder(f'get({value}, 0)', data_type.elementType, placeholder)}"
        )
    if isinstance(data_type, T.MapType) and isinstance(data_type.valueType, T.StringType):
        return _is_placeholder(f"map_values({value})", T.ArrayType(data_type.valueType), placeholder)
    return None
