"""The function of a dbt model's asset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg
from pyspark.sql import DataFrame, SparkSession

from dagster_ips.assets.sql.functions import as_asset_function, run_sql
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.dbt.compilation import Compilation, Node, table_of
from dagster_ips.dbt.project import CompiledProject
from dagster_ips.dbt.query import Query
from dagster_ips.errors import IPSError
from dagster_ips.spark import sql
from dagster_ips.spark.time_zone import UTC_NAMES


def model_function(
    node: Node,
    compilation: Compilation,
    project: CompiledProject | None,
    parameters: Mapping[str, str],
    io_manager_key: str,
) -> Callable[..., DataFrame]:
    """A function that runs the model's SQL. `parameters` has a name for each of the query's views."""
    table, loaded = table_of(node), compilation.query(node)

    def text_of(query: Query) -> SqlText:
        return SqlText.parse(query.sql, f"the compiled SQL of {node['original_file_path']}")

    def function(context: Any = None, **tables: DataFrame) -> DataFrame:
        spark, query = next(iter(tables.values())).sparkSession, loaded
        _require_settings(table, spark, compilation.settings)
        if project and context:
            catalog = getattr(context.resources, io_manager_key).catalog.resolved_name()
            query = project.current_query(node, spark, catalog, context.log)
        if query.relations.keys() != parameters.keys():
            raise IPSError(
                f"{table}: the model now reads {sorted(query.relations.values())}, and its asset was "
                f"loaded with {sorted(loaded.relations.values())}. Nothing was written. Reload the code "
                "location."
            )
        return run_sql(table, text_of(query), {view: tables[name] for view, name in parameters.items()})

    hints: dict[str, type] = dict.fromkeys(parameters.values(), DataFrame)
    if compilation.consulted_for(node):
        hints["context"] = dg.AssetExecutionContext
    return as_asset_function(function, hints, text_of(loaded).version)


def _require_settings(table: str, spark: SparkSession, wanted: Mapping[str, str]) -> None:
    def normalized(value: str) -> str:
        return "utc" if value in UTC_NAMES else value.lower()

    for key, value in wanted.items():
        actual = spark.sql(f"SET {sql.quote(key)}").collect()[0][1]  # Unlike conf.get, it has the default.
        if normalized(actual) != normalized(value):
            raise IPSError(
                f"{table}: dbt's profile sets {key} to {value}, and this Spark session has {actual}, so the "
                "rows could differ from dbt's. Nothing was written. Set it in the catalog's "
                "spark_properties."
            )
