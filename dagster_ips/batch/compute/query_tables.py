"""The tables that a derived plan scans in one batch: sources, lookups and state tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.engine.cost import Estimate
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.extent import volume
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.replay.evaluation import Version
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, without_location
from dagster_ips.spark.tuning import Tuning

_MAX_SMALL_FILES = 32


def _is_small(table: TableState, snapshot: int | None, tuning: Tuning, *, is_largest: bool) -> bool:
    """Whether to read the table whole, without looking for files to skip.

    A partitioned table, or the query's largest, is likely to grow, so it is small only while it has one file.
    """
    has_totals = snapshot is None or "total-data-files" in table.snapshots[snapshot].summary
    files, rows = (table.total(snapshot, f"total-{key}") for key in ("data-files", "records"))
    max_files = 1 if is_largest or table.spec else _MAX_SMALL_FILES
    return has_totals and files <= max_files and rows <= tuning.small_table_rows


def _select(change: Delta, columns: Sequence[str]) -> Delta:
    return change.map(lambda rows: rows.selectExpr(*sql.quoted(columns)))


def rows_to_net(source: SourceInput) -> int:
    """The rows of rewritten files, old and new, that must be compared to find a copy-on-write change."""
    if source.span.definition.ignores_deletes:
        return 0
    replaced = [pair for pair in source.files.pairs if pair.before.files and not pair.same_files]
    return sum(pair.before.rows + pair.after.rows for pair in replaced)


@dataclass
class SourceTable:
    source: SourceInput
    tuning: Tuning
    estimate: Estimate
    _changes: dict[tuple[str, ...], Delta | None] = field(default_factory=dict)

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
            found = source.with_retries(lambda: volume(source.manifests, source.span.to_snapshot, bounds))
            self.estimate.scan(found.rows)
        return source.old if version is Version.OLD and source.changed_size else source.new

    def change(self, columns: Sequence[str]) -> Delta | None:
        if self.source.changed_size and tuple(columns) not in self._changes:
            self._changes[tuple(columns)] = self._read_change(columns)
        return self._changes.get(tuple(columns))

    def _read_change(self, columns: Sequence[str]) -> Delta | None:
        source, span = self.source, self.source.span
        before = self.state.total(span.from_snapshot, "total-records")
        if source.files.is_append_only or span.definition.ignores_deletes:
            self.estimate.change(source.changed_size, 0, before)
            return _select(source.change, columns)
        if not source.changed_rows.needs_netting and self.size - before > self.tuning.small_batch_rows:
            deleted = [
                sum(self.state.total(at, f"total-{kind}-deletes") for kind in ("position", "equality"))
                for at in (span.from_snapshot, span.to_snapshot)
            ]
            self.estimate.change(self.size - before, abs(deleted[1] - deleted[0]), before)
            return _select(source.changed_rows.raw, columns)
        # Netted on these columns alone, so that an update of any other column causes no work.
        self.estimate.scan(source.changed_size * (2 if source.changed_rows.needs_netting else 0.5))
        net, added, removed = _select(source.changed_rows.raw, columns).net_or_none()
        self.estimate.change(added, removed, before)
        return net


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
