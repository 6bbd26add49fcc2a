"""The function of a dbt model's asset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg
from pyspark.sql import DataFrame

from dagster_ips.assets.sql.functions import SPARK_SETTINGS, UNBUILT_COLUMNS, as_asset_function, run_sql
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.dbt.compilation import Compilation, Node, table_of
from dagster_ips.dbt.project import CompiledProject
from dagster_ips.dbt.query import ModelQuery
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest


def model_function(
    node: Node,
    compilation: Compilation,
    project: CompiledProject | None,
    parameters: Mapping[str, str],
    io_manager_key: str,
) -> Callable[..., DataFrame]:
    """A function that runs the model's SQL. `parameters` has a name for each of the query's views."""
    table, loaded = table_of(node), compilation.query(node)

    def text_of(query: ModelQuery) -> SqlText:
        return SqlText.parse(query.sql, f"the compiled SQL of {node['original_file_path']}")

    def function(context: Any = None, **tables: DataFrame) -> DataFrame:
        spark, query = next(iter(tables.values())).sparkSession, loaded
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
    setattr(function, SPARK_SETTINGS, compilation.settings)
    if project:
        setattr(function, UNBUILT_COLUMNS, project.unbuilt_columns)
    return as_asset_function(function, hints, digest([text_of(loaded).version, compilation.settings]))
