"""What a writer knows of one batch. Nothing here can write to a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet, profile
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.target import Target
from dagster_ips.spark.tuning import Tuning


class BatchSource(Protocol):
    """One source in one batch: its `old` rows, its `new` rows, and the `change` between them."""

    name: str
    table: TableState
    columns: Mapping[str, str]
    """From `Source(columns=)`: SQL that computes a target column from this source."""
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
    sources: Sequence[BatchSource]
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
    has_earlier_rows: bool = False
    """Some stored rows may have been written by an earlier version of the query."""
    volatile_columns: frozenset[str] = frozenset()
    """In lower case, the columns that differ in each call, such as a load time. They decide no tie."""
    crossing_size: int = 0
    """The number of rows in the files that a moved clock can add to the query's input, or remove from it."""
    warnings: list[str] = field(default_factory=list)
    """A writer adds what the user should know of this batch's rows."""

    @property
    def can_reproduce_rows(self) -> bool:
        """Whether a removed source row gives the same output now as when that output was stored."""
        return not (self.has_changed_lookup or self.has_earlier_rows)

    @property
    def changed_size(self) -> int:
        return sum(source.changed_size for source in self.sources) + self.crossing_size

    @property
    def is_small(self) -> bool:
        return self.changed_size <= self.tuning.small_batch_rows

    def profile_keys(self, keys: DataFrame, columns: Sequence[str], *, reads_sources: bool = False) -> KeySet:
        """The `KeySet` by which the target is read, and with `reads_sources` the sources too.

        A column that partitions one of those tables is listed by value, as a range would skip few files.
        """
        tables = [self.target.table, *(source.table for source in self.sources if reads_sources)]
        by_value = {
            path[0].lower()
            for table in filter(None, tables)
            for path, column in table.fields.items()
            if any(
                part.get("source-id") == column.id and part["transform"] == "identity" for part in table.spec
            )
        }
        exact = [i for i, name in enumerate(columns) if name.lower() in by_value]
        return profile(keys, self.tuning, exact=exact, is_small=self.is_small)

    def few_keys(self, keys: DataFrame) -> KeySet:
        """The `KeySet` of keys that are expected to be few, whatever the size of the batch."""
        return profile(materialize(keys), self.tuning, is_small=True)
