"""Read Iceberg tables so that Spark decides which rows pass a filter, and Iceberg only skips files.

Iceberg does not agree with Spark on every filter, and what it drops depends on how the rows lie in files.
A row could then be left out when it is added, and subtracted all the same when it is removed.

- Iceberg skips a file of NaN under `x > 0`, and one of -0.0 under `x >= 0`.
- Iceberg orders UUIDs as numbers, and Spark sees strings.
- A file's bounds are wrong past their ASCII prefix if the file holds a string that is not valid UTF-8.
- ORC skips NULLs under `NOT x <=> 3`, and NULL structs under `s.x IS NULL`.
- ORC reads the statistics of a time before October 1582 by the Julian calendar, which is days off.
- Iceberg applies a filter on partition columns alone by itself, and then lets NULL pass `x <> 3`.
"""

from __future__ import annotations

from pyspark.sql import Column, DataFrame, functions as F

from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Catalyst
from dagster_ips.spark import sql
from dagster_ips.spark.java import compiled
from dagster_ips.spark.session import is_connect

_INEXACT_TYPES = ("float", "double", "uuid")


def with_exact_filters(rows: DataFrame, table: TableState) -> DataFrame:
    """Keep inexact filters from reaching Iceberg.

    `rows` is a plain read of the table or of its ICDC table.
    """
    if is_connect(rows.sparkSession):
        return _with_hidden_columns(rows, table)
    catalyst = Catalyst.of(rows.sparkSession)
    return catalyst.as_frame(compiled("ExactScans").apply(rows._jdf.queryExecution().analyzed()))


def _with_hidden_columns(rows: DataFrame, table: TableState) -> DataFrame:
    """Spark Connect hides the scan, so wrap columns in `greatest(x, x)`, which blocks pushdown."""
    is_orc = table.properties.get("write.format.default", "").lower() == "orc"
    partitioned_by = {part.get("source-id") for part in table.spec}
    containers = {path for path, field in table.fields.items() if field.type in ("list", "map")}
    columns: dict[str, Column] = {}
    for path, field in table.fields.items():
        if field.type in ("struct", "list", "map", "variant", "unknown"):
            continue
        if any(path[:depth] in containers for depth in range(len(path))):
            continue
        if field.type in _INEXACT_TYPES or (is_orc and field.id not in partitioned_by):
            value = F.expr(f"greatest({sql.quote(*path)}, {sql.quote(*path)})")
            if len(path) > 1:
                value = columns.get(path[0], sql.column(path[0])).withField(sql.quote(*path[1:]), value)
            columns[path[0]] = value
    if not columns:
        return rows
    return rows.select(
        *(
            columns[each.name].alias(each.name, metadata=each.metadata)
            if each.name in columns
            else sql.column(each.name)
            for each in rows.schema.fields
        )
    )
