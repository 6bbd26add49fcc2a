"""Declare that the target has one row for each key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import (
    require_columns,
    store_names,
)
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.latest import LatestWriter


@dataclass(frozen=True)
class MergeRows(Strategy):
    """The target has one row for each key: the latest of the rows that the function gives for it.

    If the query cannot be read, the function must map each row of its one source on its own.

    Args:
        keys: Columns of the function's output. NULL equals NULL.
        latest_by: A column or a list. The greatest wins whatever the arrival order, NULL loses, and ties go
            by row content. Without it, two live rows for a key are an error.

    Raises:
        DefinitionError: If `keys` or `latest_by` is empty or repeats a column.
        StrategyError: In a run, if the output lacks one of these columns, or if two live rows have the
            same key and there is no `latest_by`.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.last_play",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.MergeRows(["account"], latest_by="day"),
        )
        def last_play(plays: DataFrame) -> DataFrame:
            return plays.select("account", "day", "seconds")
        ```
    """

    keys: Sequence[str]
    _: KW_ONLY
    latest_by: str | Sequence[str] | None = None

    takes_one_source: ClassVar[bool] = True

    def __post_init__(self) -> None:
        store_names(self, "keys")
        if self.latest_by is not None:
            store_names(self, "latest_by")

    def check(self, table: str, output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")
        require_columns(table, output, self.latest_by or (), "latest_by column")

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return LatestWriter(batch, query, self.keys, self.latest_by or ())
