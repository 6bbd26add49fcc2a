"""The default strategy, which declares nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from dagster_ips.arguments import validate
from dagster_ips.engine.strategies.base import Strategy


@dataclass(frozen=True)
class Auto(Strategy):
    """Reads the function's query, and derives how to maintain it. This is the default strategy.

    A query that cannot be proved incremental gets a full refresh, with the reason. `explain` shows the plan.

    Args:
        refresh: With `"cheapest"`, each batch is incremental or full, whichever costs this asset less. Small
            tables are rebuilt. With `"incremental"` a batch is never full for its cost. With `"full"` every
            batch that has changes is a full refresh, and the asset keeps no state tables. Changing this
            rebuilds nothing by itself.

    Raises:
        DefinitionError: If `refresh` is none of these, if it is `"full"` for a target that may not be
            rebuilt, or if the function takes a source as `Changes`.
        StrategyError: In a run, if the target may hold more than its sources can rebuild, and the query
            would need to read their old rows.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.mean_seconds",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.Auto(refresh="incremental"),
        )
        def mean_seconds(plays: DataFrame) -> DataFrame:
            return plays.groupBy("account").agg(F.avg("seconds").alias("seconds"))
        ```
    """

    refresh: Literal["cheapest", "incremental", "full"] = "cheapest"

    def __post_init__(self) -> None:
        validate("Auto", Auto, refresh=self.refresh)

    def arguments(self) -> dict[str, Any]:
        """Empty, as `refresh` changes a batch's cost and never its rows."""
        return {}

    def describe(self) -> str:
        return "Auto()" if self.refresh == "cheapest" else f"Auto(refresh={self.refresh!r})"
