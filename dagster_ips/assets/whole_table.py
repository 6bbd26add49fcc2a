"""Read and write whole tables, for ordinary assets."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.arguments import check_table_name
from dagster_ips.batch.catalogs import CatalogConfig
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.iceberg.schema import widens
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.partition_spec import partition_fields
from dagster_ips.spark.schema_change import output_fields, plan_schema_change, version_upgrade
from dagster_ips.spark.types import as_spark_sees


def read_whole(env: Environment, table: str, catalog: CatalogConfig | None = None) -> DataFrame:
    state = env.catalogs.open(catalog, table).load(check_table_name(table))
    spark, name = env.sessions.get(table), sql.table(state.catalog, table)
    spark.catalog.refreshTable(name)
    return spark.table(name)


def write_whole(env: Environment, table: str, value: object) -> TableState:
    """Replace the rows in one commit. The table keeps its history, so downstream assets stay incremental."""
    if not isinstance(getattr(value, "schema", None), T.StructType):
        raise IPSError(f"{table}: the asset returned {type(value).__name__}. Return a Spark DataFrame.")
    rows = cast(DataFrame, value)
    spark, name = env.sessions.get(table), sql.table(env.lake.name, check_table_name(table))
    state = env.lake.find(table) or plan_schema_change(table, None, rows.schema).apply(spark, env.lake)
    if (owned := cursor_lookup.upstream_cursor(state, state.head)) and owned.layout:
        raise IPSError(
            f"{table}: an incremental asset owns this table, so it was left alone. Write to another."
        )
    spark.catalog.refreshTable(name)
    stored = {path: as_spark_sees(field.type) for path, field in state.fields.items()}
    fields = output_fields(table, rows.schema)
    if all(
        path in fields and (stored_type == fields[path].type or widens(stored_type, fields[path].type))
        for path, stored_type in stored.items()
    ):
        change = plan_schema_change(table, state, rows.schema)
        reorder = _column_order(rows.columns, state) if change.clauses else []
        replace(change, clauses=[*change.clauses, *reorder]).apply(spark, env.lake)
        rows.writeTo(name).overwrite(F.lit(True))
    else:
        kept = [part.ddl(table, fields) for part in partition_fields(state) if part.fits(fields)]
        partitioned = f"PARTITIONED BY ({', '.join(kept)})" if kept else ""
        statement = f"REPLACE TABLE {name} USING iceberg {partitioned}".replace("{", "{{").replace("}", "}}")
        for clause in version_upgrade(state, fields):
            spark.sql(f"ALTER TABLE {name} {clause}")
        spark.sql(f"{statement} AS SELECT * FROM {{rows}}", rows=rows)
    return env.lake.load(table)


def _column_order(names: list[str], before: TableState) -> list[str]:
    """Clauses that move each new column from the end to its place in the output."""
    places = ["FIRST", *(f"AFTER {sql.quote(name)}" for name in names)]
    return [
        f"ALTER COLUMN {sql.quote(name)} {place}"
        for name, place in zip(names, places, strict=False)
        if (name,) not in before.fields
    ]
