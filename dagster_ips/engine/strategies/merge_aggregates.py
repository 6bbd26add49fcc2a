"""Declare that the function is a group by whose results can be combined across batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, types as T

from dagster_ips.engine.batch import Batch, BatchSource
from dagster_ips.engine.columns import (
    require_columns,
    store_names,
)
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.aggregates import AggregateWriter
from dagster_ips.engine.writers.base import Writer
from dagster_ips.errors import DefinitionError, StrategyError


@dataclass(frozen=True)
class MergeAggregates(Strategy):
    """For a group by over one source whose other columns are all sums, counts, minima or maxima.

    If the query cannot be read, the function is called on the changed rows alone, and its result is combined
    with the stored rows.

    Args:
        keys: The columns grouped by.
        sum: Output columns that are sums or counts.
        min: Output columns that are minima.
        max: Output columns that are maxima.

    Raises:
        DefinitionError: If `keys` is empty, or a column is named twice.
        StrategyError: In a run, if the output lacks a named column. Where the query cannot be read, also if
            the output has a column that is not named, or a column under `sum` is not a number.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.totals",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.MergeAggregates(["account"], sum=["seconds"], max=["last_day"]),
        )
        def totals(plays: DataFrame) -> DataFrame:
            return plays.groupBy("account").agg(
                F.sum("seconds").alias("seconds"), F.max("day").alias("last_day")
            )
        ```
    """

    keys: Sequence[str]
    _: KW_ONLY
    sum: Sequence[str] = ()
    min: Sequence[str] = ()
    max: Sequence[str] = ()

    takes_one_source: ClassVar[bool] = True

    def __post_init__(self) -> None:
        store_names(self, "keys")
        for argument in ("sum", "min", "max"):
            store_names(self, argument, may_be_empty=True)
        if len({name.lower() for name in self._columns}) < len(self._columns):
            raise DefinitionError(
                f"MergeAggregates: {self._columns} names a column twice. Give each one role."
            )

    @property
    def _columns(self) -> list[str]:
        return [*self.keys, *self.sum, *self.min, *self.max]

    def check(self, table: str, output: DataFrame) -> None:
        require_columns(table, output, self._columns, "column")

    def check_sources(self, table: str, sources: Sequence[BatchSource], output: DataFrame) -> None:
        types = {field.name.lower(): field.dataType for field in output.schema.fields}
        others = [name for name in types if name not in map(str.lower, self._columns)]
        others += [name for name in self.sum if not isinstance(types[name.lower()], T.NumericType)]
        if others:
            raise StrategyError(
                f"{table}: MergeAggregates cannot combine the columns {others}. List sums and counts "
                "under sum, minima under min and maxima under max. Anything else, such as an average or a "
                "distinct count, needs RecomputeKeys."
            )

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return AggregateWriter(batch, query, keys=self.keys, sum=self.sum, min=self.min, max=self.max)
