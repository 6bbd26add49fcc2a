"""Publish a cursor that the user chose, with no change of rows."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dagster_ips.batch import pins
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.plan import Plan, SourcePlan, snapshot_at
from dagster_ips.batch.reading import Reader, SourceInput
from dagster_ips.batch.watermarks import positions
from dagster_ips.errors import CursorError, IPSError
from dagster_ips.iceberg import cursor as cursors, schema
from dagster_ips.iceberg.cursor import Cursor, CursorLookup, Layout, Position
from dagster_ips.iceberg.table import TableState

Point = int | dt.datetime | str
"""A snapshot id, a time, `"latest"`, or `"current"` for where the cursor is."""


@dataclass(frozen=True)
class CursorChange:
    """Each source has its old position, and its new snapshot as `to_snapshot`."""

    plan: Plan
    target: TableState
    cursor: Cursor


def forgetting(env: Environment, definition: Definition) -> CursorChange:
    target, found = _read(env, definition, may_be_newer=True)
    old = found.cursor.sources if found.cursor else {}
    sources = tuple(
        SourcePlan(name, source, table, old.get(name), None, None, None)
        for name, source in definition.sources.items()
        if (table := env.lake.find(source.table))
    )
    cursor = Cursor(
        target_uuid=target.uuid, base=target.head, sources={}, definition={}, is_asset=definition.is_asset
    )
    return CursorChange(Plan(definition, "noop", "reset", target, found, sources), target, cursor)


def moving(env: Environment, definition: Definition, to: Mapping[str, Point]) -> CursorChange:
    """The new cursor takes today's definition and tables as its own, so that the next plan accepts it."""
    if unknown := sorted(to.keys() - definition.sources.keys()):
        raise IPSError(
            f"{definition.table}: it has no source {unknown}. Use one of {list(definition.sources)}."
        )
    target, found = _read(env, definition, may_be_newer=False)
    old = found.cursor.sources if found.cursor else {}
    sources = []
    for name, source in definition.sources.items():
        unmoved = SourcePlan(name, source, env.lake.load(source.table), old.get(name), None, None, None)
        at = _snapshot(definition, unmoved, to.get(name, "current"))
        sources.append(replace(unmoved, from_snapshot=at, to_snapshot=at, goal=at))
    plan = Plan(definition, "noop", "reset", target, found, tuple(sources))
    with Reader(env, definition.owner, definition.table) as reader:
        placed = {source.name: _position(reader, plan, source) for source in sources}
    cursor = Cursor(
        target_uuid=target.uuid,
        base=target.head,
        sources=placed,
        definition=definition.fingerprint(env.sessions.time_zone()),
        layout=_layout(plan, target),
        is_partial=definition.is_partial,
        is_asset=definition.is_asset,
    )
    return CursorChange(plan, target, cursor)


def commit(env: Environment, change: CursorChange) -> None:
    """Raises `ConflictError` if the target has moved since the change was worked out."""
    with env.translating_errors(change.target.name):
        # Comes first: where only Spark can commit, it starts the session that the pins need too.
        committer = env.committer(change.target)
        for source in change.plan.sources:
            if source.definition.pin is True:
                env.committer(source.table)
        pins.pin(env, change.plan)
        committer.commit_cursor_only(change.target, change.plan.definition.owner, change.cursor, ())
        pins.unpin_others(env, change.plan)


def _read(env: Environment, definition: Definition, *, may_be_newer: bool) -> tuple[TableState, CursorLookup]:
    target = env.lake.find(definition.table)
    if target is None:
        raise IPSError(
            f"{definition.table}: the table does not exist, so there is no cursor to reset. Choose where the "
            "first run begins with Source(start=...)."
        )
    try:
        return target, cursors.find(target, definition.owner)
    except CursorError as error:
        if error.is_corrupt or may_be_newer:
            return target, CursorLookup()
        raise


def is_readable(source: SourcePlan) -> bool:
    """Whether the source still has the snapshot of its old position."""
    old, table = source.position, source.table
    return old is not None and old.uuid == table.uuid and old.snapshot in (None, *table.snapshots)


def _snapshot(definition: Definition, source: SourcePlan, point: Point) -> int | None:
    head = source.table.branch_head(source.definition.branch)
    if point == "latest":
        return head
    if point == "current":
        if source.position and is_readable(source):
            return source.position.snapshot
        raise IPSError(
            f"{definition.table}: it has no usable cursor on {source.table.name}, so that one must move too. "
            f"Give the source {source.name!r} a snapshot id, a time or 'latest'."
        )
    if isinstance(point, str | bool) or not isinstance(point, int | dt.datetime):
        raise IPSError(
            f"{definition.table}: {point!r} is no place for a cursor. Give a snapshot id, a time, "
            "'latest' or 'current'."
        )
    return snapshot_at(source.table, head, point)


def _position(reader: Reader, plan: Plan, source: SourcePlan) -> Position:
    old = source.position
    if old is None or old.uuid != source.table.uuid:
        old = None
    stays = old is not None and old.snapshot == source.to_snapshot
    fresh = SourceInput(reader, plan, source if stays else replace(source, position=None))
    new = positions(fresh, may_use_spark=False)[1]
    if old is None:
        return new
    seen = source.table.past_fields(old.schema_digest)
    if seen and not schema.evolution(seen, source.table.fields).redefined:
        # An added or widened column stays pending, so that the target still follows it.
        new = new.model_copy(update={"schema_digest": old.schema_digest})
    if plan.definition.strategy.needs_watermark and old.has_watermark and new.watermark is not None:
        # Grains are released as the watermark passes them, so a jump would leave those held back unwritten.
        lower = None if old.watermark is None else min(old.watermark, new.watermark)
        new = new.model_copy(update={"watermark": lower})
    return new


def _layout(plan: Plan, target: TableState) -> Layout | None:
    """With none, the next batch takes the target's columns as they are, as on adopting a table.

    Only the layout knows the columns that others added, which a full refresh must keep.
    """
    old = plan.cursor.layout if plan.cursor else None
    if old is None or not old.foreign_columns:
        return None
    owned = plan.owned_fields() or {}
    added = [name for name in schema.columns(target.fields) if owned and (name,) not in owned]
    foreign = tuple(dict.fromkeys([*old.foreign_columns, *added]))
    return old.model_copy(update={"schema_digest": target.schema_digest, "foreign_columns": foreign})
