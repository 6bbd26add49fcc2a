"""The stored cursor: its format, and finding the one that belongs to a table's present state."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import Field

from dagster_ips.errors import CursorError
from dagster_ips.iceberg.fingerprint import Fingerprint, QueryFingerprint, Stored
from dagster_ips.iceberg.history import COMPACTION
from dagster_ips.iceberg.migrations import migrate
from dagster_ips.iceberg.schema import flatten
from dagster_ips.iceberg.table import Snapshot, TableState, index_snapshots, read_metadata

VERSION = 3
PREFIX = "dagster-ips.cursor."
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, SyntaxError)
"""What reading JSON of the wrong shape can raise."""
_CHANGE_COUNTS = ("added-data-files", "deleted-data-files", "added-delete-files", "removed-delete-files")


class Position(Stored):
    """How far one source has been read."""

    table: str
    uuid: str
    snapshot: int | None
    schema_digest: str
    schema_id: int | None = None
    """Unlike the digest, the schema id also identifies the order of the columns."""
    accepted_schema_id: int | None = None
    """A newer source schema that `reset` has accepted, and that the target has yet to follow."""
    event_time: str | None = None
    greatest_event_time: int | None = None
    has_watermark: bool = False
    watermark: int | None = None
    """Microseconds. `None` with `has_watermark` means that no event time has been seen yet."""
    abandoned: tuple[int, ...] = ()
    """Under `deletes="ignore"`, former cursor snapshots that were rolled back.

    The target keeps their rows.
    """

    def schema_in(self, table: TableState) -> dict[str, Any] | None:
        """The schema with which the source was read, or `None` if it has expired."""
        return table.schema_for(self.schema_digest, self.schema_id)

    def has_schema_of(self, table: TableState) -> bool:
        """Whether the source still has the same fields, in the same order."""
        seen = self.schema_in(table) if self.schema_digest == table.schema_digest else None
        return seen is not None and (seen is table.schema or list(flatten(seen)) == list(table.fields))


class Origin(NamedTuple):
    """A snapshot that a target reflects: of one of its sources, or of a table further upstream."""

    table: str
    """With its catalog's name in front."""
    uuid: str
    branch: str
    snapshot: int | None
    committed_ms: int | None
    """`None` if an incremental asset published the snapshot."""


class LookupPosition(Stored):
    """A lookup as the last batch read it."""

    uuid: str
    snapshot: int | None
    schema_digest: str
    has_changed: bool = False
    """The lookup has changed since the last full refresh, so stored rows may reflect its older rows."""

    def is_readable_in(self, table: TableState) -> bool:
        """False if the lookup was recreated, or its snapshot has expired."""
        return self.uuid == table.uuid and self.snapshot in (None, *table.snapshots)


class StatePosition(Stored):
    """The snapshot of a state table from which the target's rows come."""

    uuid: str
    snapshot: int
    schema_digest: str
    role: str | None = None
    """What the table holds, such as `quarantine`. `None` for a stage of the derived plan."""


def least(marks: Sequence[int | None]) -> int | None:
    """The minimum watermark, or `None` if any source has not seen an event time yet."""
    return None if not marks or None in marks else min(mark for mark in marks if mark is not None)


def least_watermark(positions: Iterable[Position]) -> int | None:
    return least([position.watermark for position in positions if position.has_watermark])


class Layout(Stored):
    """The target's columns and partitioning when the batch was published."""

    schema_digest: str
    output_digest: str
    foreign_columns: tuple[str, ...]
    partition_by: tuple[str, ...]


class Clock(Stored):
    """The one instant at which a batch read the clock. All times are in microseconds."""

    instant: int
    next_change: int | None = None
    """When an expression such as `current_date()` next changes. `None` if the query has none."""
    is_continuous: bool = False
    """The query also has one that changes continuously, such as `now()`, which `next_change` ignores."""


Periods = tuple[tuple[int | str | None, int | str | None], ...]
"""Inclusive intervals of a column's values, in Iceberg's units, but in hours for a timestamp."""


class Frozen(Stored):
    """The asset's `frozen` condition, and the frozen periods in which the target and its sources differ."""

    condition: str
    column: str | None = None
    column_type: str = "int"
    lost: Periods = ()
    """The periods whose frozen rows were computed from source rows that have since been deleted."""
    late: Periods = ()
    """The periods for which the sources have rows that arrived after the period was frozen."""


class Cursor(Stored):
    """The progress of one asset or named consumer. `reset --forget` stores a cursor with no sources."""

    version: int = VERSION
    target_uuid: str
    base: int | None
    """The target's head before the batch. A snapshot between `base` and the cursor's is half a batch."""
    sources: dict[str, Position]
    definition: Fingerprint
    origins: tuple[Origin, ...] | None = None
    """A downstream asset compares these, to combine only versions that agree."""
    lookups: dict[str, LookupPosition] = Field(default_factory=dict)
    query: QueryFingerprint | None = None
    """`None` where the library writes no rows: for a consumer, and under `ExternalWrite`."""
    states: dict[str, StatePosition] = Field(default_factory=dict)
    """By the state table's name."""
    clock: Clock | None = None
    """`None` if neither the query nor `frozen` needs one."""
    frozen: Frozen | None = None
    row_audits: str | None = None
    """A digest of the audits that have taken rows out of the target."""
    layout: Layout | None = None
    is_partial: bool = False
    """The target may hold more than its sources can rebuild."""
    is_exact: bool = False
    """The target is known to equal the function's result: there was no adoption, reset or outside write."""
    keeps_history: bool | None = None
    """Whether a partial target does hold rows that its sources have lost.

    If `None`, their history decides.
    """
    last_rewrite: str | None = None
    """Changes with each batch that computed old rows again, as after an edit or in a backfill."""
    is_asset: bool = True
    run_id: str | None = None
    previous_owners: tuple[str, ...] = ()
    """The asset's former keys. Publishing removes their cursors from the table's properties."""

    @property
    def watermark(self) -> int | None:
        return least_watermark(self.sources.values())

    def replaced_properties(self, table: TableState) -> list[str]:
        return [key for name in self.previous_owners if (key := PREFIX + name) in table.properties]

    def summary(self, owner: str) -> dict[str, str]:
        return {PREFIX + owner: self._json()}

    def copy_for_properties(self, owner: str, snapshot: int) -> dict[str, str]:
        return {PREFIX + owner: self._json(at=snapshot)}

    def _json(self, **more: int) -> str:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"version": VERSION, **fields, **more}, separators=(",", ":"))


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


def parse(table: str, owner: str, text: str) -> Cursor:
    with suppress(*MALFORMED):
        fields = migrate(json.loads(text))
        if fields["version"] == VERSION:
            return Cursor.model_validate_json(json.dumps(fields))
        if fields["version"] > VERSION:
            raise CursorError(
                f"{table}: the cursor of {owner} has format version {fields['version']}, and this release "
                f"reads up to {VERSION}. Upgrade dagster-ips."
            )
    raise CursorError(
        f"{table}: the cursor of {owner} is corrupt. Roll the table back to a good snapshot, or forget the "
        f"cursor with `dagster-ips reset {owner} --forget` and rebuild.",
        is_corrupt=True,
    )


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
    return CursorLookup(lost="the target was replaced, or rolled back or expired beyond its cursors")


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
