"""Declare that the function maps each row on its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.append import AppendWriter
from dagster_ips.engine.writers.base import Writer


@dataclass(frozen=True)
class AppendRows(Strategy):
    """For a function that maps each row of one source to output rows on its own.

    If the query cannot be read, the function is called on the added rows and its result is appended. A batch
    with removed rows then needs the fallback, unless the source has `deletes="ignore"`.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.long_plays",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.AppendRows(),
        )
        def long_plays(plays: DataFrame) -> DataFrame:
            return plays.where("seconds >= 30")
        ```
    """

    takes_one_source: ClassVar[bool] = True

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return AppendWriter(batch, query)
