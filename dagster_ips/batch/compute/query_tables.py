"""The tables that a derived plan scans in one batch: sources, lookups and state tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.capture.rewrites import last_rewrite_at
from dagster_ips.engine.cost import Estimate
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.extent import volume
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.replay.evaluation import Version
from dagster_ips.spark.checksums import where_checksums_differ
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, without_location
from dagster_ips.spark.rows import select
from dagster_ips.spark.tuning import Tuning

_MAX_SMALL_FILES = 32
_CHECKSUM_FACTOR = 5


def _is_small(table: TableState, snapshot: int | None, tuning: Tuning, *, is_largest: bool) -> bool:
    """Whether to read the table whole, without looking for files to skip.

    A partitioned table, or the query's largest, is likely to grow, so it is small only while it has one file.
    """
    has_totals = snapshot is None or "total-data-files" in table.snapshots[snapshot].summary
    files, rows = (table.total(snapshot, f"total-{key}") for key in ("data-files", "records"))
    max_files = 1 if is_largest or table.spec else _MAX_SMALL_FILES
    return has_totals and files <= max_files and rows <= tuning.small_table_rows


def _select(change: Delta, columns: Sequence[str]) -> Delta:
    return change.map(lambda rows: select(rows, columns))


def rows_to_net(source: SourceInput) -> int:
    """The rows of rewritten files, old and new, that must be compared to find a copy-on-write change."""
    if source.span.definition.ignores_deletes:
        return 0
    replaced = [pair for pair in source.files.pairs if pair.before.files and not pair.same_files]
    return sum(pair.before.rows + pair.after.rows for pair in replaced)


def is_netted_by_checksum(source: SourceInput, tuning: Tuning) -> bool:
    """Whether the rewritten rows are so many that two more scans of them cost less than shuffling them."""
    return rows_to_net(source) > tuning.max_compared_rows * _CHECKSUM_FACTOR


def was_refreshed(source: SourceInput) -> bool:
    """Whether an upstream asset had a full refresh, on request or after an edit such as a new column.

    Such a refresh seldom changes many of the rows that the query uses. So the rows are always compared, which
    also spares the assets further downstream a full refresh.
    """
    table, span = source.table, source.span
    return last_rewrite_at(table, span.from_snapshot) != last_rewrite_at(table, span.to_snapshot)


def deleted_rows(source: SourceInput) -> int:
    """About how many rows the batch's delete files remove."""
    before, after = (
        sum(source.table.total(at, f"total-{kind}-deletes") for kind in ("position", "equality"))
        for at in (source.span.from_snapshot, source.span.to_snapshot)
    )
    return abs(after - before)


@dataclass
class SourceTable:
    source: SourceInput
    tuning: Tuning
    estimate: Estimate
    is_joined: bool
    """Whether the query joins this source to another."""
    scans: list[tuple[Bounds, int]] = field(default_factory=list)
    """For each scan of unchanged rows, its filter and the rows in the files that it cannot skip."""
    _changes: dict[tuple[str, ...], Delta | None] = field(default_factory=dict)
    _removed: int = 0

    @property
    def state(self) -> TableState:
        return self.source.table

    @property
    def size(self) -> int:
        return self.state.total(self.source.span.to_snapshot, "total-records")

    def is_small(self, *, is_largest: bool) -> bool:
        return _is_small(self.state, self.source.span.to_snapshot, self.tuning, is_largest=is_largest)

    def read(self, version: Version, bounds: Bounds) -> DataFrame:
        source = self.source
        if not source.is_full:
            source.note_scan(bounds)
            self.scans.append((bounds, self.rows_within(bounds)))
        return source.old if version is Version.OLD and source.changed_size else source.new

    def change(self, columns: Sequence[str]) -> Delta | None:
        if self.source.changed_size and tuple(columns) not in self._changes:
            self._changes[tuple(columns)] = self._read_change(columns)
        return self._changes.get(tuple(columns))

    def unnetted_change(self, columns: Sequence[str]) -> Delta | None:
        source = self.source
        is_plain = source.files.has_copied_rows or source.span.definition.ignores_deletes
        if is_plain or source.files.is_append_only or source.changed_size <= self.tuning.max_checkpoint_rows:
            return self.change(columns)
        return _select(source.changed_rows.raw, columns)

    def rows_within(self, bounds: Bounds) -> int:
        source = self.source
        return source.with_retries(lambda: volume(source.manifests, source.span.to_snapshot, bounds)).rows

    def _read_change(self, columns: Sequence[str]) -> Delta | None:
        source, span = self.source, self.source.span
        before = self.state.total(span.from_snapshot, "total-records")
        if source.files.is_append_only or span.definition.ignores_deletes:
            added = _select(source.change, columns)
            # A join reads its change several times, and Spark cannot broadcast what it has not measured.
            return (
                added.materialized()
                if self.is_joined and source.changed_size <= self.tuning.small_batch_rows
                else added
            )
        change = _select(source.changed_rows.raw, columns)
        if not source.changed_rows.needs_netting and self.size - before > self.tuning.small_batch_rows:
            self._count_removed(deleted_rows(source))
            # Each read of the removed rows decodes the whole files that they were in.
            is_few = self.size - before + deleted_rows(source) <= self.tuning.max_checkpoint_rows
            return change.materialized() if self.is_joined and is_few else change
        if is_netted_by_checksum(source, self.tuning):
            differing = where_checksums_differ(change, source.changed_size)
            if differing is None:
                return None
            self._count_removed(differing.changed_rows // 2)
            if not was_refreshed(source):
                self.estimate.require_netting_is_cheaper(differing.rows)
            return differing.change.net_or_none()[0]
        # Netted on these columns alone, so that an update of any other column causes no work.
        net, _, removed = change.net_or_none()
        self._count_removed(removed)
        return net

    def _count_removed(self, rows: int) -> None:
        """Add removed source rows to the cost estimate, as a share of all source rows.

        A row of a small table may affect a much larger share of the result. A join adds that where needed.
        """
        if rows > self._removed:  # A self-join reads the change again.
            self.estimate.replace((rows - self._removed) / max(self.estimate.source_rows, 1))
            self._removed = rows


@dataclass(frozen=True)
class UnchangedTable:
    """A lookup, or a state table that the batch does not edit."""

    state: TableState | None
    snapshot: int | None
    rows: DataFrame
    tuning: Tuning

    @property
    def size(self) -> int:
        return self.state.total(self.snapshot, "total-records") if self.state else 0

    def is_small(self, *, is_largest: bool) -> bool:
        return self.state is None or _is_small(self.state, self.snapshot, self.tuning, is_largest=is_largest)

    def read(self, version: Version, bounds: Bounds) -> DataFrame:
        return self.rows

    def change(self, columns: Sequence[str]) -> Delta | None:
        return None

    def unnetted_change(self, columns: Sequence[str]) -> Delta | None:
        return self.change(columns)

    def rows_within(self, bounds: Bounds) -> int:
        return self.size


@dataclass(frozen=True)
class EditedTable(UnchangedTable):
    """A state table with an edit that is not written yet. `rows` are the stored ones."""

    edit: Edit

    @cached_property
    def _removed_and_kept(self) -> tuple[DataFrame | None, DataFrame]:
        rows, remove = self.rows, self.edit.remove
        if self.edit.replaces_all:
            return rows, rows.limit(0)
        if remove is None:
            return None, rows
        if remove.keys is None:
            return rows.where(remove.where), rows.where(f"NOT coalesce({remove.where}, false)")
        kept = remove.keys.anti_join(rows, remove.columns)
        if remove.located is not None and without_location(remove.located).columns == rows.columns:
            return without_location(remove.located), kept
        return remove.keys.semi_join(rows.where(remove.where), remove.columns), kept

    @cached_property
    def _change(self) -> Delta | None:
        removed, _ = self._removed_and_kept
        change = Delta(self.rows.limit(0) if self.edit.add is None else self.edit.add, removed)
        is_by_key = self.edit.remove and self.edit.remove.keys
        return change if removed is None or is_by_key else change.net_or_none()[0]

    def read(self, version: Version, bounds: Bounds) -> DataFrame:
        if version is Version.OLD:
            return self.rows
        _, kept = self._removed_and_kept
        return kept if self.edit.add is None else kept.unionByName(self.edit.add)

    def change(self, columns: Sequence[str]) -> Delta | None:
        return self._change and _select(self._change, columns)
