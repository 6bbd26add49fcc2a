"""What a strategy is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.changed_rows import ChangedRows


class Input(Protocol):
    """One source, as one batch sees it."""

    name: str
    table: TableState
    columns: Mapping[str, str]
    ignores_deletes: bool
    changed_size: int
    """The rows in the files that changed."""

    @property
    def changed(self) -> ChangedRows: ...

    @property
    def current(self) -> DataFrame: ...

    def note_scan(self, bounds: Bounds) -> None:
        """Count a read of `current`, under this filter, in the batch's metadata."""


class Batch(Protocol):
    """A function and its inputs, as a strategy sees them."""

    table: str
    is_partial: bool
    """The target may hold rows that no live source row gives."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def watermarks(self) -> tuple[int | None, int | None]:
        """Before and after the batch."""

    @property
    def has_changed_lookup(self) -> bool:
        """Whether the stored rows may have been computed from other contents of a lookup."""

    def call(self, slices: Mapping[str, DataFrame], *, is_whole: bool = False) -> DataFrame:
        """The function's output for these inputs, in the target's types.

        With `is_whole` the slices come from the whole sources, and `Changes` is as in a full refresh.
        """


class Work(Batch, Protocol):
    """A batch that will be applied to a target."""

    @property
    def target(self) -> TableState:
        """Like `stored`, available once the function has been called."""

    @property
    def stored(self) -> DataFrame: ...

    @property
    def located(self) -> DataFrame:
        """`stored`, with each row's file and position if rows can be removed by those."""

    def stored_extent(self, column: str, within: Bounds | None = None) -> ChangeRange:
        """Covers the column's stored values: by partitions or, given a filter, by the files that meet it."""
