"""Declare that the function computes each period from the rows of that period and those around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from pyspark.sql import DataFrame

from dagster_ips.arguments import validate
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import (
    require_columns,
)
from dagster_ips.engine.grains import Grains
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.ranges import RangeWriter
from dagster_ips.errors import DefinitionError


@dataclass(frozen=True)
class RecomputeRange(Strategy):
    """For a function whose output at t comes from input in [t - preceding, t + following].

    If the query cannot be read, the function is called on the source rows around the changed grains, and its
    result replaces those grains. With `complete_only`, and in a table that was adopted with `start`, changed
    grains are always replaced. `preceding` and `following` matter only where the query cannot be read.

    Args:
        column: A date, timestamp or integer column of the target.
        grain: `"hour"`, `"day"`, `"month"` or `"year"` in UTC, or a width for an integer column.
        preceding: How many grains back the function looks. `None` is a running total.
        following: How many grains ahead it looks.
        complete_only: Hold a grain back until the watermark has passed its end.

    Raises:
        DefinitionError: If `grain` is unknown, `preceding` or `following` is negative, or `complete_only`
            is given with a width.
        StrategyError: In a run, if the output lacks `column`, or its type has no such grain. Where the
            query cannot be read, the same holds for each source.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.rolling_week",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.RecomputeRange("day", grain="day", preceding=6),
        )
        def rolling_week(plays: DataFrame) -> DataFrame:
            week = "PARTITION BY account ORDER BY day RANGE BETWEEN 6 PRECEDING AND CURRENT ROW"
            return plays.selectExpr("account", "day", f"sum(seconds) OVER ({week}) AS seconds").distinct()
        ```
    """

    column: str
    _: KW_ONLY
    grain: str | int = "day"
    preceding: int | None = 0
    following: int = 0
    complete_only: bool = False

    def __post_init__(self) -> None:
        validate("RecomputeRange", RecomputeRange, complete_only=self.complete_only)
        is_width = type(self.grain) is int and self.grain > 0
        margins = (self.following, 0 if self.preceding is None else self.preceding)
        problem = None
        if not isinstance(self.column, str) or not self.column.strip():
            problem = f"column is {self.column!r}. Give one column's name."
        elif not is_width and self.grain not in ("hour", "day", "month", "year"):
            problem = f"grain is {self.grain!r}. Use 'hour', 'day', 'month', 'year' or a positive integer."
        elif not all(type(margin) is int and margin >= 0 for margin in margins):
            problem = "preceding and following count grains. Give integers from 0 up."
        elif self.complete_only and is_width:
            problem = "complete_only waits for event time. Use a grain of time, not a width."
        if problem:
            raise DefinitionError(f"RecomputeRange: {problem}")

    @property
    def range_column(self) -> str:
        return self.column

    @property
    def needs_watermark(self) -> bool:
        return self.complete_only

    @property
    def recomputed_by(self) -> Sequence[str]:
        return [self.column]

    @property
    def _grains(self) -> Grains:
        return Grains(self.column, self.grain, self.preceding, self.following)

    def check(self, table: str, output: DataFrame) -> None:
        require_columns(table, output, [self.column], "range column")
        self._grains.require_type(table, self._grains.type_in(output))

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return RangeWriter(batch, query, self._grains, self.complete_only)
