"""Count what appends added to a table, and how late it was, from manifests alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from dagster_ips.iceberg.bounds import GRAINS, TEMPORAL, file_range
from dagster_ips.iceberg.manifests import DATA, Entry, Manifests
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, MICROS_PER_HOUR, grain_of, grain_start
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import Snapshot, TableState

_MAX_HOURS = 2**31 - 1


@dataclass
class Arrivals:
    """Running totals of landed batches. Lateness is the commit time minus the event time."""

    batches: int = 0
    rows: int = 0
    files: int = 0
    partitions: set[tuple[int, str]] = field(default_factory=set)
    has_event_time: bool = False
    rows_late: int = 0
    """Rows that landed in a time partition after its hour, day, month or year had ended."""
    rows_without_time: int = 0
    rows_overflowing: int = 0
    """Rows so far from 1970 that Iceberg's number for their hour overflows."""
    max_seconds_late: float | None = None
    _rows_by_seconds_late: Counter[float] = field(default_factory=Counter)

    def add(self, table: TableState, snapshot: Snapshot) -> None:
        manifests = Manifests(table)
        own = [m for m in manifests.of(snapshot.id, DATA).values() if m.added_snapshot_id == snapshot.id]
        self.batches += 1
        for entry in manifests.entries(own):
            if entry.is_added:
                self.rows += entry.rows
                self.files += 1
                self.partitions.add(entry.scope)
                self._add_lateness(table, entry, snapshot.timestamp_ms * 1000)

    def seconds_late(self, quantile: float) -> float | None:
        """A quantile of lateness over rows.

        Each row counts with the lateness of the newest row in its file.
        """
        wanted, seen = quantile * self._rows_by_seconds_late.total(), 0
        for seconds, rows in sorted(self._rows_by_seconds_late.items()):
            seen += rows
            if seen >= wanted:
                return min(seconds, self.max_seconds_late or seconds)
        return None

    def _add_lateness(self, table: TableState, entry: Entry, committed: int) -> None:
        spec_id = entry.manifest.partition_spec_id
        if (found := _time_partition(table, spec_id)) is None:
            return
        position, transform, column = found
        self.has_event_time = True
        if entry.partition[position] is None:
            self.rows_without_time += entry.rows
            return
        times = file_range(table, spec_id, entry.decode(), column)
        if times.lower is None or times.upper is None:
            return
        unit = MICROS_PER_DAY if column.type == "date" else 1
        oldest, newest = times.lower * unit, (times.upper + 1) * unit - 1
        if transform == "hour" and max(newest, -oldest) // MICROS_PER_HOUR > _MAX_HOURS:
            self.rows_overflowing += entry.rows
        end = grain_start(grain_of(newest, transform) + 1, transform) if transform in GRAINS else newest
        if end <= committed:
            self.rows_late += entry.rows
        max_late, min_late = (max(0.0, (committed - moment) / 1e6) for moment in (oldest, newest))
        self.max_seconds_late = max(self.max_seconds_late or 0.0, max_late)
        # Rounding to three significant digits keeps the histogram small, however many files there are.
        self._rows_by_seconds_late[float(f"{min_late:.3g}")] += entry.rows


def _time_partition(table: TableState, spec_id: int) -> tuple[int, str, Field] | None:
    """The first partition field that is a time: its position, transform and column."""
    columns = {column.id: column for column in table.fields.values() if column.type in TEMPORAL}
    for position, part in enumerate(table.specs[spec_id]):
        if part.get("source-id") in columns and part["transform"] in (*GRAINS, "identity"):
            return position, part["transform"], columns[part["source-id"]]
    return None
