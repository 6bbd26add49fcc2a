"""The base class of all writers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import expression_for
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name, filter_for
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.types import iceberg_type, type_of


@dataclass(frozen=True)
class Writer:
    """Turns the query's rows into an edit of the target. This one serves a query that is always rebuilt."""

    batch: Batch
    query: QueryInput

    @property
    def row_keys(self) -> Sequence[str]:
        """Columns under which the target has one row at most."""
        return ()

    def increment(self) -> Edit:
        """The edit that applies the sources' change to the target. May raise `NeedsFallback`."""
        raise NotImplementedError

    def finish(self, output: DataFrame) -> DataFrame:
        """What the target holds, given the query's result over the whole sources."""
        return output

    def all_rows(self) -> DataFrame:
        return self.finish(self.query.all_rows())

    def full_refresh(self) -> Edit:
        return Edit(add=self.all_rows(), is_materialized=False, replaces_all=True)

    def rows_of_partitions(self, expression: str, partitions: Partitions) -> DataFrame:
        """The rows of a full refresh in some partitions. Spark pushes the condition into the scans."""
        result = safe_to_filter(self.all_rows())
        self._note_partition_scan(result, expression, partitions)
        return result.where(partitions.condition(result, expression))

    def _note_partition_scan(self, result: DataFrame, expression: str, partitions: Partitions) -> None:
        """Count in the batch's metadata what a filter on these partitions is expected to read."""
        type_name = iceberg_type(type_of(result, expression))
        values = partitions.values(type_name)
        for source in self.batch.sources:
            mapped = expression_for(source, bare_name(expression) or "") or expression[1:-1]
            source.note_scan(
                filter_for(result.sparkSession, source.table, mapped, type_name, values).bounds
                if values
                else {}
            )
