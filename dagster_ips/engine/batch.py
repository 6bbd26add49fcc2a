"""What a strategy is given. Nothing here can write to a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.query import Query
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.target import Target
from dagster_ips.spark.tuning import Tuning


class MappedSource(Protocol):
    """A source, and how a strategy's columns are computed from it."""

    name: str
    table: TableState
    columns: Mapping[str, str]
    """From `Source(columns=)` and, in a batch, from the query's lineage."""


class Input(MappedSource, Protocol):
    """One source in one batch: its `old` rows, its `new` rows, and the `change` between them."""

    changed_size: int
    """The number of rows in the files that changed."""

    @property
    def old(self) -> DataFrame: ...

    @property
    def new(self) -> DataFrame: ...

    @property
    def change(self) -> Delta:
        """Exactly the rows added and removed. Under `deletes="ignore"` none count as removed."""

    @property
    def unnetted_change(self) -> Delta:
        """Cheaper than `change`, as a row that was written again unchanged may be on both sides."""

    @property
    def rewritten_files(self) -> Delta | None:
        """If one commit rewrote files: all the rows of the changed files, the copied ones included."""

    @property
    def is_append_only(self) -> bool:
        """Whether the metadata proves that no row was removed or rewritten."""

    def changed_partitions(self, field: Field) -> list[ChangeRange] | None:
        """A column's range in each partition with a changed row, if metadata shows which those are."""

    def note_scan(self, bounds: Bounds) -> None:
        """Count a read of `new`, under this filter, in the batch's metadata."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    table: str
    sources: Sequence[Input]
    query: Query
    target: Target
    tuning: Tuning
    watermarks: tuple[int | None, int | None]
    """Before and after the batch."""
    is_partial: bool
    """The target may hold rows that no live source row gives."""
    has_changed_lookup: bool
    """The stored rows may have been computed from other contents of a lookup."""
    state: Target
    """The strategy's state table, which has no rows unless `Strategy.state_role` asks for one."""
    is_exact: bool = False
    """The stored rows are known to be the derived plan's own, so only that plan can break an invariant."""
    warnings: list[str] = field(default_factory=list)
    """A strategy adds what the user should know of this batch's rows."""

    @property
    def changed_size(self) -> int:
        return sum(source.changed_size for source in self.sources)

    @property
    def is_small(self) -> bool:
        return self.changed_size <= self.tuning.small_batch_rows
