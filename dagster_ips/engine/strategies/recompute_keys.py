"""Declare that the function computes each key's output from that key's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import (
    require_columns,
    store_names,
)
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.keys import KeysWriter


@dataclass(frozen=True)
class RecomputeKeys(Strategy):
    """For a function that computes each key's output from that key's input: group by, window, join.

    If the query cannot be read, the function is called on all the source rows of the changed keys, and its
    result replaces those keys. In a table that was adopted with `start`, changed keys are always replaced.

    Args:
        keys: Target columns. Where the query cannot be read, each source has them or maps them in
            `Source(columns=)`.

    Raises:
        DefinitionError: If `keys` is empty or repeats a column.
        StrategyError: In a run, if the output lacks a key column. Where the query cannot be read, also if a
            source lacks it or has it in another type, or if the function returns keys that it was not given.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.audience",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.RecomputeKeys(["day"]),
        )
        def audience(plays: DataFrame) -> DataFrame:
            return plays.groupBy("day").agg(F.count_distinct("account").alias("accounts"))
        ```
    """

    keys: Sequence[str]

    def __post_init__(self) -> None:
        store_names(self, "keys")

    @property
    def recomputed_by(self) -> Sequence[str]:
        return self.keys

    def check(self, table: str, output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return KeysWriter(batch, query, self.keys)
