"""Find the cursor that belongs to a table's present state, through rollbacks, expiry and outside writes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from dagster_ips.errors import CursorError
from dagster_ips.iceberg.cursor import PREFIX, Cursor, parse
from dagster_ips.iceberg.history import COMPACTION
from dagster_ips.iceberg.table import Snapshot, TableState, index_snapshots, read_metadata

_CHANGE_COUNTS = ("added-data-files", "deleted-data-files", "added-delete-files", "removed-delete-files")


@dataclass(frozen=True)
class CursorLookup:
    """The result of looking for one owner's cursor in a table."""

    cursor: Cursor | None = None
    snapshot: int | None = None
    lost: str | None = None
    """Why there is no cursor, though this owner has published here."""
    outside_writes: tuple[int, ...] = ()
    owner: str | None = None
    """The name under which the cursor was found."""
    depth: int = 0
    """How many snapshots have been committed after the cursor's."""


def find(table: TableState, owner: str, at: int | None = None) -> CursorLookup:
    """The cursor of the table's head, or of snapshot `at`."""
    key, head = PREFIX + owner, table.head if at is None else at
    copy = table.properties.get(key)
    copy_at = None
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(copy or "")
        # A property can be copied along to another table, as by CREATE TABLE LIKE.
        copy, copy_at = (copy, stored["at"]) if stored["target_uuid"] == table.uuid else (None, None)
    passed: list[Snapshot] = []
    for snapshot in lineage(table, head, key, through_log=copy is not None):
        if key in snapshot.summary:
            is_rolled_back = head == table.head and copy_at not in (None, snapshot.id)
            return _validated_lookup(table, owner, snapshot.summary[key], snapshot.id, passed, is_rolled_back)
        passed.append(snapshot)
        if copy and copy_at is not None and snapshot.parent == copy_at and copy_at not in table.snapshots:
            return _validated_lookup(table, owner, copy, copy_at, passed)
    if copy is None:
        return CursorLookup()
    parse(table.name, owner, copy)
    return CursorLookup(
        lost="the target was replaced, or rolled back or expired past every snapshot with a cursor"
    )


def find_latest(table: TableState, names: Iterable[str]) -> CursorLookup:
    """The last cursor that one asset published under any of its names."""
    found = [find(table, name) for name in names]
    return min(found, key=lambda each: (each.cursor is None, each.lost is None, each.depth))


def is_stored_in(snapshot: Snapshot) -> bool:
    """Whether the snapshot holds a cursor, and so ends a batch."""
    return any(key.startswith(PREFIX) for key in snapshot.summary)


def changes_files(snapshot: Snapshot) -> bool:
    return any(map(snapshot.count, _CHANGE_COUNTS))


def _validated_lookup(
    table: TableState,
    owner: str,
    text: str,
    snapshot: int,
    passed: list[Snapshot],
    is_rolled_back: bool = False,
) -> CursorLookup:
    """Parse a cursor, which is lost if the later snapshots in `passed` may end in the middle of a batch."""
    cursor = parse(table.name, owner, text)
    outside = tuple(s.id for s in passed if s.operation != COMPACTION and changes_files(s))
    completed = {s.parent for s in passed if is_stored_in(s)}
    if outside and not (half_batches(table) - completed).isdisjoint(outside):
        return CursorLookup(lost="the target was rolled back to the middle of a batch")
    # The first half of a batch only removes rows. Only the second half identifies it, and that snapshot may
    # have expired.
    removals = {s.id for s in passed if s.id in outside and s.operation != "append"} - completed
    if is_rolled_back and cursor.layout and removals and not removals <= _former_heads(table):
        return CursorLookup(lost="the target was rolled back to what may be the middle of a batch")
    return CursorLookup(cursor, snapshot, outside_writes=outside, owner=owner, depth=len(passed))


def lineage(table: TableState, head: int | None, key: str, through_log: bool) -> Iterator[Snapshot]:
    """The head's ancestors, followed past expiry through earlier metadata files.

    Sequence numbers could not tell an expired ancestor from a snapshot that was rolled back.
    """
    known = dict(table.snapshots)
    log = [entry["metadata-file"] for entry in table.metadata_log] if through_log else []

    def read_older() -> None:
        with suppress(FileNotFoundError):
            for older in index_snapshots(read_metadata(table.io, log.pop())).values():
                if known.setdefault(older.id, older).parent is None:
                    known[older.id] = replace(known[older.id], parent=older.parent)

    while head is not None:
        while log and head not in known:
            read_older()
        if head not in known:
            return
        # PyIceberg's expiry blanks the parent's id.
        while log and known[head].parent is None and key not in known[head].summary:
            read_older()
        yield known[head]
        head = known[head].parent


def _batches(table: TableState) -> Iterator[tuple[Snapshot, int | None]]:
    """Each batch's last snapshot, and the head that the batch started from."""
    for snapshot in table.snapshots.values():
        for key, text in snapshot.summary.items():
            if key.startswith(PREFIX):
                with suppress(ValueError, KeyError, TypeError):
                    yield snapshot, json.loads(text)["base"]


def half_batches(table: TableState) -> set[int]:
    """Snapshots inside a batch, which the table's readers never saw as its head."""
    return {last.parent for last, base in _batches(table) if last.parent is not None and last.parent != base}


def _former_heads(table: TableState) -> set[int | None]:
    """Snapshots that cannot be half a batch: committed straight to `main`, or built on by a batch."""
    log = {(entry["snapshot-id"], entry["timestamp-ms"]) for entry in table.snapshot_log}
    direct = {s.id for s in table.snapshots.values() if (s.id, s.timestamp_ms) in log}
    return direct | {base for _, base in _batches(table)}


def owners(table: TableState) -> list[str]:
    """The assets and consumers that have published a cursor to this table."""
    return [key.removeprefix(PREFIX) for key in table.properties if key.startswith(PREFIX)]


def asset_cursors(table: TableState, at: int | None) -> list[CursorLookup]:
    """The readable cursors of all the assets that have published to the table by then, the latest first."""
    if at is None:
        return []
    summary = table.snapshots[at].summary if at in table.snapshots else {}
    found = []
    for key in dict.fromkeys(key for key in (*summary, *table.properties) if key.startswith(PREFIX)):
        with suppress(CursorError):
            found.append(find(table, key.removeprefix(PREFIX), at))
    return sorted(
        (each for each in found if each.cursor and each.cursor.is_asset), key=lambda each: each.depth
    )


def upstream_cursor(table: TableState, at: int | None) -> Cursor | None:
    """The cursor of the asset that published this snapshot of a source, if one did."""
    return next((found.cursor for found in asset_cursors(table, at)), None)
