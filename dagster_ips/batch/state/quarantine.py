"""Keep the user's quarantine table equal to the quarantined rows of the batch that was last published.

Those rows are in a state table, which a batch writes before its target. The quarantine table is a copy,
written after the target, so a batch that is not published changes neither its rows nor its columns.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pyspark.sql import types as T

from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import OWNER, QUARANTINE, STATE_OF, StateEdit
from dagster_ips.errors import ConflictError, CursorError, IPSError
from dagster_ips.iceberg import cursor_lookup, retries, schema
from dagster_ips.iceberg.cursor import Cursor, StatePosition
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import conform
from dagster_ips.spark.schema_change import QUARANTINE_COLUMNS
from dagster_ips.spark.types import spark_schema

_MAX_ATTEMPTS = 5


def _state(cursor: Cursor | None) -> dict[str, StatePosition]:
    """The state table of quarantined rows, if the cursor has one."""
    return {name: at for name, at in cursor.states.items() if at.role == QUARANTINE} if cursor else {}


def _original(name: str, cursor: Cursor | None) -> dict[str, StatePosition]:
    """The table that the quarantine table `name` must be a copy of. A table is never copied onto itself."""
    return {other: at for other, at in _state(cursor).items() if other != name}


def _copied(table: TableState | None) -> dict[str, StatePosition]:
    """The state table snapshot that the quarantine table copies, if nobody has changed the copy."""
    with suppress(CursorError):
        if table and (owners := cursor_lookup.owners(table)):
            found = cursor_lookup.find_latest(table, owners)
            return {} if found.outside_writes else _state(found.cursor)
    return {}


def require_own(env: Environment, definition: Definition) -> None:
    """Raise if the quarantine table's name is taken by a table that belongs to someone else."""
    name = definition.output.quarantine_table if definition.output else None
    table = env.lake.find(name) if name else None
    if table is None:
        return
    target = table.properties.get(STATE_OF)
    is_renamed = target and table.properties.get(OWNER) in definition.owners and not env.lake.find(target)
    if state_tables.is_internal(table) or not (target == definition.table or is_renamed):
        raise IPSError(
            f"{name}: {definition.table} needs this name for its quarantine table, but an unrelated table "
            "already has it. Rename that table, or give another quarantine_table."
        )


def is_behind(env: Environment, work: PendingWork) -> bool:
    """Whether the copy is out of date, as after a crash or a rollback of the target. Needs no JVM."""
    name = work.definition.output.quarantine_table if work.definition.output else None
    if not name or not (state := _original(name, work.cursor)) or work.has_new_row_audits:
        return False
    if _copied(env.lake.find(name)) == state:
        return False
    return all(state_tables.at_position(env.lake, *each) for each in state.items())


def update(
    env: Environment, definition: Definition, batch: tuple[StateEdit, Cursor | None, Cursor] | None = None
) -> None:
    """Copy the published state table to the quarantine table.

    `batch` holds the last edit of that state table, and the cursors before and after it. If the copy is only
    that edit behind, the edit is applied instead of copying every row.
    """
    with (
        env.translating_errors(definition.table),
        TableReader(env, definition.owner, definition.table) as reader,
    ):
        retries.for_conflict(lambda error: isinstance(error, ConflictError), _MAX_ATTEMPTS)(
            _update, reader, definition, batch
        )


def _update(
    reader: TableReader, definition: Definition, batch: tuple[StateEdit, Cursor | None, Cursor] | None
) -> None:
    env, name = reader.env, definition.output.quarantine_table if definition.output else None
    assert name
    # Loaded before the target, so that a slow run cannot overwrite a newer copy with older rows.
    table = env.lake.find(name)
    target = env.lake.load(definition.table)
    cursor = cursor_lookup.find_latest(target, definition.owners).cursor
    state, copied = _original(name, cursor), _copied(table)
    if not state or state == copied:
        return
    require_own(env, definition)
    (source,) = (state_tables.at_position(env.lake, *each) for each in state.items())
    if source is None:
        return
    shown = {*QUARANTINE_COLUMNS, *map(str.lower, schema.columns(target.fields))}
    columns = T.StructType([f for f in spark_schema(source.schema).fields if f.name.lower() in shown])
    if batch and batch[0].base and copied == _state(batch[1]) and state == _state(batch[2]):
        edit = batch[0].edit
        if edit.remove and edit.remove.located is not None:  # Those positions are the state table's.
            edit = replace(edit, remove=replace(edit.remove, located=None))
    else:
        edit = Edit(add=conform(reader.at(source, source.head), columns), replaces_all=True)
    copy = StateEdit(name, columns, edit, None if edit.replaces_all else table, QUARANTINE)
    state_tables.commit(env, definition, target, table, copy, copied=state)
