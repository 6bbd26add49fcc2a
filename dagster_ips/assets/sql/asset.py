"""An incremental asset from SQL text."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from dagster_ips.assets.decorator import incremental_asset
from dagster_ips.assets.source import AssetLike, Source
from dagster_ips.assets.sql.functions import asset_function
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.assets.sql.view import View, as_inputs
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.external_write import ExternalWrite


def sql_asset(
    table: str,
    query: str | Path | SqlText,
    *,
    sources: Mapping[str, Source | View | AssetLike],
    **options: Any,
) -> dg.AssetsDefinition:
    """Maintain an Iceberg table as the result of a SQL query, processing only what has changed.

    Args:
        table: The target, as `namespace.table`. By default the asset's key is `namespace/table`.
        query: One Spark SQL query, or the `Path` of a file that holds it.
        sources: The tables and views whose changes trigger a batch, by their names in the query.
        **options: Any other argument of `incremental_asset`. The query reads `lookups` by name too.

    Returns:
        The asset.

    Raises:
        DefinitionError: If an argument is invalid, or the SQL is not one statement that reads every source.
        IPSError: In a run, if Spark rejects the SQL. The message names the line of the query.

    Example:
        ```python
        import dagster_ips as ips

        daily = ips.sql_asset(
            "analytics.daily_seconds",
            "SELECT day, sum(seconds) AS seconds FROM plays GROUP BY day",
            sources={"plays": ips.iceberg_source("raw.plays")},
            partition_by=["day"],
        )
        ```
    """
    text, inputs = SqlText.of(query, f"the query of {table}"), as_inputs(sources)
    strategy = options.get("strategy", Auto())
    # Under any other strategy, a batch notices an edit by the query's plan.
    if isinstance(strategy, ExternalWrite) and options.get("code_version") is None:
        options["code_version"] = text.version
    function = asset_function(
        table,
        text,
        strategy,
        sources={
            n: each.to_definition().range_columns for n, each in inputs.items() if isinstance(each, Source)
        },
        views=[name for name, each in inputs.items() if isinstance(each, View)],
        lookups=list(as_inputs(options.get("lookups") or {})),
    )
    return incremental_asset(table, sources=inputs, **options)(function)
