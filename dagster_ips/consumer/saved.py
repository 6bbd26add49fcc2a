"""A capture as JSON, and reading, committing or releasing it in any process."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from dagster_ips.batch import pins
from dagster_ips.batch.capture.reading import SourceInput, TableReader
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.write.publishing import advance_shared_cursor
from dagster_ips.errors import ConflictError, CursorError, IPSError
from dagster_ips.iceberg import cursor as cursors, cursor_lookup, history, icdc, refs
from dagster_ips.iceberg.capture import ChangeSet
from dagster_ips.iceberg.cursor import Cursor, Position
from dagster_ips.iceberg.fingerprint import Stored
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.iceberg.migrations import migrate
from dagster_ips.iceberg.table import TableState

VERSION = 2
SOURCE = "source"
"""The name of a consumer's one source, in its cursor and pins."""


class SavedCapture(Stored):
    """The stored form of a capture. It holds names and snapshot ids, and no catalog property."""

    version: int = VERSION
    catalog: str
    consumer: str
    cursor_table: str
    cursor_snapshot: int | None
    """The snapshot of the cursor table that held the consumer's cursor at capture."""
    cursor: Cursor
    """The cursor that committing the capture stores. Its `run_id` identifies this capture."""
    mode: str
    reason: str
    batch_id: str
    from_snapshot: int | None
    is_empty: bool
    has_more: bool
    range_columns: tuple[str, ...]
    pin: bool | Literal["lazy"]
    icdc_namespace: str
    icdc: ICDCTable | None = None

    @property
    def position(self) -> Position:
        return self.cursor.sources[SOURCE]

    @property
    def wanted_pin(self) -> refs.Pin | None:
        snapshot = self.position.snapshot
        if snapshot is None or not self.pin:
            return None
        return refs.Pin(self.cursor_table, self.consumer, SOURCE, snapshot)

    @classmethod
    def parse(cls, text: str | bytes) -> SavedCapture:
        with suppress(*cursors.MALFORMED):
            fields = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
            if fields["version"] > VERSION:
                raise IPSError(
                    f"{fields.get('cursor_table')}: the capture has format version {fields['version']}, and "
                    f"this release reads up to {VERSION}. Upgrade dagster-ips."
                )
            fields |= {"version": VERSION, "cursor": migrate(fields["cursor"])}
            saved = cls.model_validate_json(json.dumps(fields))
            if SOURCE in saved.cursor.sources:
                return saved
        raise IPSError("This text is not a saved capture. Pass what Capture.to_json() returned, unchanged.")


def restore(env: Environment, saved: SavedCapture) -> SourceInput | None:
    """The capture's change, or `None` if its ICDC table was dropped.

    That table may point at files which only a snapshot between the capture's ends held. If expiry has deleted
    such a file, the same change is captured again from the two ends.
    """
    table = env.lake.find(saved.icdc.name) if saved.icdc else None
    if saved.icdc is None or table is None:
        return None
    source, start, end = env.lake.load(saved.position.table), saved.from_snapshot, saved.position.snapshot
    if not {start, end} <= {None, *source.snapshots}:
        raise IPSError(f"{source.name}: a snapshot of this capture has expired. Capture again.")
    saved_table = replace(saved.icdc, catalog=saved.catalog)

    def saved_files() -> ChangeSet | None:
        files = icdc.read_change(table, saved_table, start, end)
        may_be_expired = start is not None and history.between(source, start, end) is None
        return None if may_be_expired and not icdc.has_all_files(files) else files

    files = env.lake.with_retries(table.name, saved_files)
    restored = SourceInput(
        TableReader(env, saved.consumer, source.name, is_shared=files is not None),
        SourceSpan(SOURCE, SourceDefinition(source.name), source, None, start, end, end),
        is_full=saved.mode == "full",
        batch_id=saved.batch_id,
        range_columns=saved.range_columns,
        files=files,
    )
    if files:
        restored.icdc = saved_table
    return restored


def commit(env: Environment, saved: SavedCapture) -> None:
    """Advance the consumer's cursor to the capture's, unless that was done already."""
    if saved.mode == "noop" or _is_committed(env, saved):
        return
    followed = SourceDefinition(saved.position.table, pin=saved.pin)
    definition = Definition(saved.consumer, saved.cursor_table, {SOURCE: followed}, is_asset=False)
    source, snapshot = env.lake.find(followed.table), saved.position.snapshot
    # The capture has already pinned its snapshot, so the source gets a commit only if that pin is gone, or a
    # lazy pin is now due.
    spans = []
    if source and snapshot in source.snapshots:
        spans.append(SourceSpan(SOURCE, followed, source, to_snapshot=snapshot))
    try:
        advance_shared_cursor(env, definition, spans, saved.cursor, saved.cursor_snapshot)
    except ConflictError:
        if not _is_committed(env, saved):
            raise


def _is_committed(env: Environment, saved: SavedCapture) -> bool:
    table = env.lake.find(saved.cursor_table)
    if table is None:
        return False
    key = cursors.PREFIX + saved.consumer
    stored = _stored_cursor(table, saved.consumer)
    if stored and stored.run_id == saved.cursor.run_id:
        return True
    return any(f'"{saved.cursor.run_id}"' in s.summary.get(key, "") for s in table.ancestors(table.head))


def _stored_cursor(table: TableState | None, consumer: str) -> Cursor | None:
    with suppress(CursorError):
        return cursor_lookup.find(table, consumer).cursor if table else None
    return None


def release(env: Environment, saved: SavedCapture) -> None:
    """Drop the ICDC table, and the pin unless the cursor or another capture needs it."""
    if saved.icdc:
        icdc.drop(env.lake, saved.icdc.name)
    wanted = saved.wanted_pin
    stored = _stored_cursor(env.lake.find(saved.cursor_table), saved.consumer)
    if wanted is None or (stored and any(p.snapshot == wanted.snapshot for p in stored.sources.values())):
        return
    source = env.lake.find(saved.position.table)
    if source and wanted.name in source.refs and not _is_shared(env, saved):
        pins.update(env, source, (), [wanted])


def _is_shared(env: Environment, saved: SavedCapture) -> bool:
    """Whether another capture of this consumer ends at the same snapshot, and so needs the same pin."""
    prefix = icdc.name_prefix(saved.icdc_namespace, saved.consumer, SOURCE)
    others = (
        env.lake.find(name) for name in env.lake.tables(saved.icdc_namespace) if name.startswith(prefix)
    )
    expected = {
        icdc.OWNER: saved.consumer,
        icdc.CURSOR_TABLE: saved.cursor_table,
        icdc.TO_SNAPSHOT: str(saved.position.snapshot),
    }
    return any(other and expected.items() <= other.properties.items() for other in others)
