"""What a writer can ask about the query's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from pyspark.sql import DataFrame

from dagster_ips.engine.grains import Grains
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet


class QueryInput(Protocol):
    """The query's result in one batch. All rows have the target's column names and types."""

    def all_rows(self) -> DataFrame:
        """The result over the whole sources, after the batch."""

    def change(self, keys: Sequence[str] = (), *, is_net: bool = True) -> Delta | None:
        """The rows that the batch adds to the result and removes from it, or `None` if there are none.

        Args:
            keys: After a lookup has changed, a removed row cannot be computed as it was stored. It then has
                only these columns, with NULL in the others, and the writer must recompute its key.
            is_net: If false, an unchanged row may be on both sides, which is cheaper.
        """

    def changed_keys(self, columns: Sequence[str]) -> DataFrame | None:
        """At least the keys whose rows change, under the names of a `KeySet`. `None` if nothing changes."""

    def rows_of_keys(self, keys: KeySet, columns: Sequence[str]) -> DataFrame:
        """The materialized rows of these keys, after the batch."""

    def range_type(self, grains: Grains) -> str:
        """The Iceberg type of the range column."""

    def changed_grains(self, grains: Grains) -> ChangeRange:
        """At least the grains whose rows change."""

    def rows_of_grains(self, grains: Grains, wanted: ChangeRange, *, is_backfill: bool = False) -> DataFrame:
        """The rows of these grains, after the batch."""
