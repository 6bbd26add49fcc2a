"""Walk a table's history: the segments that can change rows, and where a batch may end."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from dagster_ips.iceberg.table import Snapshot, TableState

COMPACTION = "replace"


def between(
    table: TableState, start_exclusive: int | None, end_inclusive: int | None
) -> list[Snapshot] | None:
    """The snapshots from the start to the end, oldest first; `None` across a gap or a rollback."""
    if start_exclusive == end_inclusive:
        return []
    steps = []
    for snapshot in table.ancestors(end_inclusive):
        steps.append(snapshot)
        if snapshot.parent == start_exclusive:
            return steps[::-1]
    return None


def removes_rows(snapshot: Snapshot) -> bool:
    """Whether the snapshot may have removed a row, going by its summary."""
    if snapshot.operation in ("append", COMPACTION):
        return False
    has_counts = "total-data-files" in snapshot.summary
    return not has_counts or any(map(snapshot.count, ("deleted-data-files", "added-delete-files")))


def keeps_all_rows(table: TableState, start_exclusive: int | None, end_inclusive: int | None) -> bool:
    """Whether the history shows that no row was removed. A start of `None` is the table's creation."""
    steps = between(table, start_exclusive, end_inclusive)
    if steps is None or (start_exclusive is None and steps and steps[0].sequence_number > 1):
        return False
    return not any(map(removes_rows, steps))


def lineages(table: TableState, tips: Collection[int]) -> set[int]:
    """These snapshots and their ancestors."""
    return {snapshot.id for tip in tips for snapshot in table.ancestors(tip)}


def segments(
    table: TableState, start: int | None, end: int | None, keeps_rows: Callable[[Snapshot], bool] = bool
) -> list[tuple[int | None, int | None]]:
    """The (exclusive start, inclusive end) of each segment of history between compactions.

    Without an unbroken lineage there is one segment: comparing the two ends is right for any history.
    A `replace` snapshot counts as a compaction only if `keeps_rows` returns true for it.
    """
    steps = between(table, start, end)
    if steps is None or start is None:
        return [(start, end)] if start != end else []
    found: list[tuple[int | None, int | None]] = []
    first = last = start
    for snapshot in steps:
        if snapshot.operation == COMPACTION and keeps_rows(snapshot):
            found.append((first, last))
            first = snapshot.id
        last = snapshot.id
    return [(a, b) for a, b in (*found, (first, last)) if a != b]


def former_heads(table: TableState, *, is_main: bool) -> dict[int, int]:
    """The snapshots that were once a branch's head, each with the time at which it became visible.

    One commit can add several snapshots, as PyIceberg's `overwrite` does. Java keeps the inner ones out of
    the snapshot log. PyIceberg logs them all, but no metadata file was written between them.
    Only `main` has a log.
    """
    log = table.snapshot_log if is_main else []
    commits = sorted(entry["timestamp-ms"] for entry in table.metadata_log)
    heads: dict[int, int] = {}
    for entry, successor in zip(log, [*log[1:], None], strict=False):
        snapshot, since = table.snapshots.get(entry["snapshot-id"]), entry["timestamp-ms"]
        if snapshot is None:
            continue
        if successor is None or "iceberg-version" in snapshot.summary:
            was_head = True
        elif commits and commits[0] <= since:
            was_head = bisect_left(commits, since) < bisect_left(commits, successor["timestamp-ms"])
        else:
            was_head = _may_end_commit(snapshot)
        if was_head:
            heads.setdefault(snapshot.id, since)
    logged = {entry["snapshot-id"] for entry in log}
    for snapshot in table.snapshots.values():
        is_before_log = not log or snapshot.timestamp_ms < log[0]["timestamp-ms"]
        if is_before_log and snapshot.id not in logged and _may_end_commit(snapshot):
            heads[snapshot.id] = snapshot.timestamp_ms
    return heads


def _may_end_commit(snapshot: Snapshot) -> bool:
    """Guess, where there is no snapshot log, whether a snapshot was the last of its commit.

    Java writes one snapshot for each statement. Other writers may commit a delete and then an append
    together.
    """
    return "iceberg-version" in snapshot.summary or snapshot.operation in ("append", COMPACTION)


@dataclass(frozen=True)
class Limits:
    """The maximum that one batch may read from a source."""

    snapshots: int | None = None
    files: int | None = None
    rows: int | None = None
    stop_before_removals: bool = False
    """End a batch before a snapshot that removes rows, so that an insert and its delete do not cancel out.

    A delete stays in the same batch as the inserts after it, so that reloading the same rows does cancel out.
    """


def batch_end(steps: Sequence[Snapshot], limits: Limits, heads: Collection[int]) -> int:
    """The last of `steps` that is in `heads` and within the limits. An oversized commit is taken whole."""
    end, files, rows = None, 0, 0
    for count, snapshot in enumerate(steps, start=1):
        if snapshot.operation != COMPACTION:
            files += snapshot.count("added-data-files") + snapshot.count("added-delete-files")
            rows += snapshot.count("added-records")
        used = ((count, limits.snapshots), (files, limits.files), (rows, limits.rows))
        is_over = any(limit is not None and amount > limit for amount, limit in used)
        removes = limits.stop_before_removals and snapshot.operation not in ("append", COMPACTION)
        if end is not None and (is_over or removes):
            break
        awaits_reload = limits.stop_before_removals and not rows
        if snapshot.id in heads and not awaits_reload:
            end = snapshot.id
    return steps[-1].id if end is None else end
