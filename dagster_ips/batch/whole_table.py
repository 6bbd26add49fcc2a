"""Read and write whole tables, for ordinary assets."""

from __future__ import annotations

from typing import cast

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.batch.definition import check_table_name
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import layout, sql


def read_whole(env: Environment, table: str) -> DataFrame:
    env.lake.load(check_table_name(table))
    spark, name = env.sessions.get(table), sql.table(env.lake.name, table)
    spark.catalog.refreshTable(name)
    return spark.table(name)


def write_whole(env: Environment, table: str, value: object) -> TableState:
    """Replace the rows in one commit. The table keeps its history, so its consumers stay incremental."""
    if not isinstance(getattr(value, "schema", None), T.StructType):
        raise IPSError(f"{table}: the asset returned {type(value).__name__}. Return a Spark DataFrame.")
    rows = cast(DataFrame, value)
    spark, name = env.sessions.get(table), sql.table(env.lake.name, check_table_name(table))
    state = env.lake.find(table) or layout.create(spark, env.lake, table, rows.schema, (), {})
    if (owned := cursor.upstream_cursor(state, state.head)) and owned.layout:
        raise IPSError(
            f"{table}: an incremental asset owns this table, so it was left alone. Write to another."
        )
    spark.catalog.refreshTable(name)
    stored = {path: field.type for path, field in state.fields.items()}
    if stored == {path: field.type for path, field in layout.output_fields(table, rows.schema).items()}:
        rows.writeTo(name).overwrite(F.lit(True))
    else:
        rows.writeTo(name).using("iceberg").replace()
    return env.lake.load(table)
