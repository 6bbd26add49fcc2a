"""Walk a table's history: the stretches that can change rows, and where a backlog may be cut."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dagster_ips.iceberg.table import Snapshot, TableState

COMPACTION = "replace"


def between(
    table: TableState, start_exclusive: int | None, end_inclusive: int | None
) -> list[Snapshot] | None:
    """The snapshots that lead from one to the other, oldest first; `None` across a gap or a rollback."""
    if start_exclusive == end_inclusive:
        return []
    steps = []
    for snapshot in table.ancestors(end_inclusive):
        steps.append(snapshot)
        if snapshot.parent == start_exclusive:
            return steps[::-1]
    return None


def segments(table: TableState, start: int | None, end: int | None) -> list[tuple[int | None, int | None]]:
    """The (exclusive start, inclusive end) of each stretch between compactions.

    Without an unbroken lineage it is one stretch: comparing its two ends is right for any history.
    """
    steps = between(table, start, end)
    if steps is None or start is None:
        return [(start, end)] if start != end else []
    found: list[tuple[int | None, int | None]] = []
    first = last = start
    for snapshot in steps:
        if snapshot.operation == COMPACTION:
            found.append((first, last))
            first = snapshot.id
        last = snapshot.id
    return [(a, b) for a, b in (*found, (first, last)) if a != b]


def as_of(table: TableState, head: int | None, timestamp_ms: int) -> Snapshot | None:
    """The newest ancestor of `head` that was committed by then."""
    return next((s for s in table.ancestors(head) if s.timestamp_ms <= timestamp_ms), None)


@dataclass(frozen=True)
class Limits:
    """The most that one batch may take from a source."""

    snapshots: int | None = None
    files: int | None = None
    rows: int | None = None
    stop_before_removals: bool = False
    """Keeps a row from being added and removed within one batch, where the two would cancel."""


def cut(steps: Sequence[Snapshot], limits: Limits, never_at: Collection[int]) -> int:
    """The last of `steps` that fits in one batch. A snapshot that is too large alone is taken whole."""
    end, files, rows = None, 0, 0
    for count, snapshot in enumerate(steps, start=1):
        if snapshot.operation != COMPACTION:
            files += snapshot.count("added-data-files") + snapshot.count("added-delete-files")
            rows += snapshot.count("added-records")
        used = ((count, limits.snapshots), (files, limits.files), (rows, limits.rows))
        is_over = any(most is not None and amount > most for amount, most in used)
        removes = limits.stop_before_removals and snapshot.operation not in ("append", COMPACTION)
        if end is not None and (is_over or removes):
            break
        if snapshot.id not in never_at:
            end = snapshot.id
    return steps[-1].id if end is None else end
