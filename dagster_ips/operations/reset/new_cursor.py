"""Publish a cursor that the user chose, with no change of rows."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dagster_ips.batch import pins
from dagster_ips.batch.capture.reading import SourceInput, TableReader
from dagster_ips.batch.capture.watermarks import positions
from dagster_ips.batch.decide.decision import lossy_rebuild
from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.write import next_cursor
from dagster_ips.batch.write.publishing import advance_cursor
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.errors import CursorError, IPSError
from dagster_ips.iceberg import cursor_lookup, schema
from dagster_ips.iceberg.cursor import Cursor, Position
from dagster_ips.iceberg.cursor_lookup import CursorLookup
from dagster_ips.iceberg.table import TableState
from dagster_ips.iceberg.time_travel import snapshot_at

Point = int | dt.datetime | str
"""A snapshot id, a time, `"latest"`, or `"current"` for where the cursor is."""


@dataclass(frozen=True)
class CursorChange:
    definition: Definition
    target: TableState
    old: Cursor | None
    new: Cursor
    sources: tuple[SourceSpan, ...]
    """Each has its old position, and its new snapshot as `to_snapshot`."""


def plan_forget(env: Environment, definition: Definition) -> CursorChange:
    target, stored = _read(env, definition, may_be_newer=True)
    old = stored if stored and stored.sources else None
    sources = tuple(
        SourceSpan(name, source, table, old.sources.get(name) if old else None)
        for name, source in definition.sources.items()
        if (table := env.lake_for(source).find(source.table))
    )
    new = next_cursor.forgotten(_work(definition, target, stored, sources))
    return CursorChange(definition, target, old, new, sources)


def plan_move(env: Environment, definition: Definition, to: Mapping[str, Point]) -> CursorChange:
    if unknown := sorted(to.keys() - definition.sources.keys()):
        raise IPSError(
            f"{definition.table}: it has no source {unknown}. Use one of {list(definition.sources)}."
        )
    target, stored = _read(env, definition, may_be_newer=False)
    old = stored if stored and stored.sources else None
    _require_same_history(definition, old)
    sources = []
    for name, source in definition.sources.items():
        unmoved = SourceSpan(name, source, env.load(source), old.sources.get(name) if old else None)
        at = _snapshot(definition, unmoved, to.get(name, "current"))
        sources.append(replace(unmoved, from_snapshot=at, to_snapshot=at, goal=at))
    with TableReader(env, definition.owner, definition.table) as reader:
        placed = {source.name: _position(reader, definition, source) for source in sources}
    work = _work(definition, target, stored, sources)
    if work.refresh_loses_history and not definition.is_partial:
        raise IPSError(
            f"{definition.table}: it may hold history that its sources no longer have, which any later full "
            "refresh would erase. Nothing was changed. Keep deletes='ignore', or give a source "
            f"start='latest', so that the history stays protected. {lossy_rebuild(definition)}"
        )
    return CursorChange(definition, target, old, next_cursor.after_reset(env, work, placed), tuple(sources))


def _work(
    definition: Definition, target: TableState, stored: Cursor | None, sources: Sequence[SourceSpan]
) -> PendingWork:
    return PendingWork(definition, Request(), target, CursorLookup(stored), tuple(sources))


def _require_same_history(definition: Definition, old: Cursor | None) -> None:
    strategy = definition.strategy
    if not (old and isinstance(strategy, ApplyChanges) and old.definition.strategy == ApplyChanges.__name__):
        return
    if bool((old.definition.arguments or {}).get("history")) != strategy.history:
        raise IPSError(
            f"{definition.table}: its rows were written with history={not strategy.history}, and would be "
            "wrong under the other setting. Nothing was changed. Write to a new table, or rebuild this one."
        )


def commit(env: Environment, change: CursorChange) -> None:
    """Raises `ConflictError` if the target has moved since the change was planned."""
    with env.translating_errors(change.target.name):
        for source in change.sources:
            if source.definition.pin is True:
                env.committer(source.table)  # Starts Spark if only Spark can pin this table.
        advance_cursor(env, change.definition, change.sources, change.target, change.new)
        pins.unpin_others(env, change.definition, change.sources)


def _read(
    env: Environment, definition: Definition, *, may_be_newer: bool
) -> tuple[TableState, Cursor | None]:
    target = env.lake.find(definition.table)
    if target is None:
        raise IPSError(
            f"{definition.table}: the table does not exist, so there is no cursor to reset. Choose where the "
            "first run begins with Source(start=...)."
        )
    try:
        cursor = cursor_lookup.find_latest(target, definition.owners).cursor
    except CursorError as error:
        if not (error.is_corrupt or may_be_newer):
            raise
        cursor = None
    return target, cursor


def _snapshot(definition: Definition, source: SourceSpan, point: Point) -> int | None:
    head = source.table.branch_head(source.definition.branch)
    if point == "latest":
        return head
    if point == "current":
        if source.position and not source.lost_position:
            return source.position.snapshot
        raise IPSError(
            f"{definition.table}: it has no usable cursor on {source.table.name}, so that source's cursor "
            f"must move too. Give the source {source.name!r} a snapshot id, a time or 'latest'."
        )
    if isinstance(point, str | bool) or not isinstance(point, int | dt.datetime):
        raise IPSError(
            f"{definition.table}: {point!r} is not a position for a cursor. Give a snapshot id, a time, "
            "'latest' or 'current'."
        )
    return snapshot_at(source.table, head, point)


def _position(reader: TableReader, definition: Definition, source: SourceSpan) -> Position:
    old = source.position
    if old is None or old.uuid != source.table.uuid:
        old = None
    stays = old is not None and old.snapshot == source.to_snapshot
    fresh = SourceInput(reader, source if stays else replace(source, position=None))
    new = positions(fresh, may_use_spark=False)[1]
    if old is None:
        return new
    seen = source.table.fields_for_digest(old.schema_digest)
    if seen and not schema.evolution(seen, source.table.fields).redefined:
        # An added or widened column stays pending, so that the target still follows it.
        schemas = {"schema_digest": old.schema_digest, "schema_id": old.schema_id}
        new = new.model_copy(update={**schemas, "accepted_schema_id": source.table.schema_id})
    if definition.strategy.needs_watermark and old.has_watermark and new.watermark is not None:
        # A grain is written when the watermark passes it, so a jump would skip the held-back grains.
        lower = None if old.watermark is None else min(old.watermark, new.watermark)
        new = new.model_copy(update={"watermark": lower})
    return new
