"""Map each new row on its own, and append the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from dagster_ips.engine.batch import Batch, MappedSource
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.query.findings import Findings
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.row_independence import combining_operators, needs_other_rows
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark.edit import Edit


@dataclass(frozen=True)
class AppendRows(Strategy):
    """For a function that maps each row of one source to output rows on its own.

    A batch with removed rows needs the fallback, unless the source has `deletes="ignore"`.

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

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        combining = combining_operators(query.root, [source.name for source in sources])
        return Findings(misfits=list(map(needs_other_rows, combining)))

    def increment(self, batch: Batch) -> Edit:
        (source,) = batch.sources
        change = source.change
        if change.removed is not None and not change.removed.isEmpty():
            text = f"rows were removed from {source.table.name}, which AppendRows cannot undo"
            raise NeedsFallback(Cause.ROWS_REMOVED, text)
        if not source.is_append_only and change.added.isEmpty():
            return Edit()
        return Edit(add=batch.query({}), add_count=source.changed_size, is_materialized=False)
