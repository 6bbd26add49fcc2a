"""Name, find, write and drop state tables. They hold a plan's stages, remembered deletes or rejected rows.

The target's cursor records a snapshot of each state table, and batches read only that snapshot. So publishing
the target commits its state too. A state table that is ahead of the cursor, as after a crash or a rollback of
the target, is rolled back before it is written.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession, types as T

from dagster_ips.batch.decide.decision import Mode, Plan, decide
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import ConflictError, CursorError, IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import cursor_lookup, own_files, placement, refs, schema, services
from dagster_ips.iceberg.commits import Publication, final_schema
from dagster_ips.iceberg.cursor import Cursor, StatePosition
from dagster_ips.iceberg.fingerprint import Fingerprint
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.position_deletes import MERGE_ON_READ
from dagster_ips.iceberg.table import TableState
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.procedures import Procedures
from dagster_ips.spark.schema_change import REPLACEMENT_PREFIX, SchemaChange, plan_schema_change
from dagster_ips.spark.staging import StagingWriter

STATE_OF = "dagster-ips.state-of"
"""The property that marks a state table or a quarantine table. Its value is the target's name."""
OWNER = "dagster-ips.state-owner"
TARGET_UUID = "dagster-ips.state-of-uuid"
"""Distinguishes the target from a later table with the same name."""
DROPPED = "dagster-ips.state-dropped"
"""Marks a state table whose files are being deleted."""
QUARANTINE = "quarantine"


@dataclass(frozen=True)
class StateEdit:
    table: str
    columns: T.StructType
    edit: Edit
    base: TableState | None
    """The table that the edit was computed against, or `None` if the edit replaces all its rows."""
    role: str | None = None
    """What the table holds, such as `quarantine`. `None` for a stage of the derived plan."""


def namespace(icdc_namespace: str) -> str:
    return f"{icdc_namespace}_state"


def table_name(env: Environment, definition: Definition, stage: str) -> str:
    """The name of a stage's state table.

    The name changes with the stage's query, so one table's columns can only be added or widened.
    """
    unique = schema.digest([definition.table, definition.owner, stage])[:12]
    return f"{namespace(env.icdc_namespace)}.{_readable(definition.table)}_{unique}"


def _readable(table: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", table.lower()).strip("_")[:60]


def is_named_for(name: str, target: str) -> bool:
    """Whether `table_name` gives names like this one to the state tables of that target."""
    return re.fullmatch(rf".*_state\.{_readable(target)}_[0-9a-f]{{12}}", name) is not None


def is_internal(table: TableState) -> bool:
    """Whether this is a state table. The name decides, as a quarantine table has the same properties."""
    return STATE_OF in table.properties and is_named_for(table.name, table.properties[STATE_OF])


def name_for_role(env: Environment, definition: Definition, role: str, columns: T.StructType) -> str:
    """The name of the state table for a role, such as `quarantine`.

    The name changes with the columns, so a failed refresh with new columns leaves the old table intact.
    """
    return table_name(env, definition, f"{role} {columns.simpleString()}")


def at_cursor(lake: Lake, cursor: Cursor | None) -> dict[str, TableState]:
    """The cursor's state tables by name, each at its recorded snapshot. Lost tables are left out."""
    positions = cursor.states if cursor else {}
    return {name: table for name, at in positions.items() if (table := at_position(lake, name, at))}


def at_position(lake: Lake, name: str, position: StatePosition | None) -> TableState | None:
    """The table with the recorded snapshot's rows as its head, or `None` if those rows are lost."""
    table = lake.find(name) if position else None
    if position is None or table is None or table.uuid != position.uuid or DROPPED in table.properties:
        return None
    recorded = table.fields_for_digest(position.schema_digest)
    # A batch that was never published may have added or widened a column, which loses nothing.
    if recorded is None or not recorded.keys() <= table.fields.keys():
        return None
    if schema.evolution(recorded, table.fields).redefined:
        return None
    for owner in cursor_lookup.owners(table):
        with suppress(CursorError):
            found = cursor_lookup.find(table, owner)
            if found.snapshot == position.snapshot and not found.outside_writes:
                return table  # No row has changed since, though files may have been compacted.
    if position.snapshot not in table.snapshots:
        return None
    return table.with_head(position.snapshot)


def write(
    env: Environment,
    definition: Definition,
    target: TableState,
    state: StateEdit,
    recorded: StatePosition | None,
) -> StatePosition:
    """Publish the edit to the state table. `recorded` is that table's position in the target's cursor."""
    table = env.lake.find(state.table)
    if state.base is None:
        if table and not is_internal(table):
            raise IPSError(
                f"{state.table}: {definition.table} needs this name for a state table, but an unrelated "
                "table already has it. Rename that table."
            )
        if table and DROPPED in table.properties:
            drop(env, state.table)
            table = None
    elif table is None or table.head != state.base.head:
        table = _set_back(env.sessions.get(state.table), env.lake, state.base)
    recorded = recorded if state.base and state.edit.is_empty else None
    position = commit(env, definition, target, table, state, recorded=recorded)
    if not recorded:
        reach(FaultPoint.STATE_WRITTEN)
    return position


def commit(
    env: Environment,
    definition: Definition,
    target: TableState,
    before: TableState | None,
    state: StateEdit,
    *,
    recorded: StatePosition | None = None,
    copied: Mapping[str, StatePosition] | None = None,
) -> StatePosition:
    """Create or alter a state table or a quarantine table, and apply the edit on top of `before`.

    If `recorded` is given, the rows at that position are already right, and only the columns may change.
    `copied` is the state table of which a quarantine table is a copy.
    """
    lake, spark, owner = env.lake, env.sessions.get(state.table), definition.owner
    change = _plan_change(definition, target, before, state)
    if state.base and not state.role:  # The stage's stored rows stay, and so do their types.
        change = replace(change, replaced={})
    table = _apply(env, change)
    if table.head != (before and before.head) or (before and before.uuid != table.uuid):
        raise ConflictError(f"{table.name}: another run wrote to this table first. Run again.")
    if recorded and not change.replaced:
        _move_files(env, before, table)
        return recorded.model_copy(update={"schema_digest": table.schema_digest})
    # The table's own cursor has no sources. It marks the library's snapshots, and so shows outside writes.
    own = Cursor(
        target_uuid=table.uuid,
        base=table.head,
        sources={},
        definition=Fingerprint(),
        states=dict(copied or {}),
        is_asset=False,
        run_id=env.run_id,
        previous_owners=tuple(name for name in cursor_lookup.owners(table) if name != owner),
    )
    dropped, renamed = (
        _dropped_columns(target, table, change),
        {new: name for name, new in change.replaced.items()},
    )
    stale = [branch.name for branch in refs.staging_branches(table) if branch.belongs_to(*definition.owners)]
    branch, committer = refs.new_branch(owner, env.run_id), env.committer(table, changes_schema=bool(dropped))
    stage = StagingWriter(lake, spark, committer, table, branch, env.tuning, change.replaced)
    try:
        staged, snapshot = stage.write(state.edit, owner, own)
        committer.publish(staged, Publication(owner, own, branch, snapshot, stale, dropped, renamed))
    except BaseException:
        stage.discard()
        raise
    if state.base and not state.edit.replaces_all:
        _move_files(env, before, table)
    digest = schema.schema_digest(schema.flatten(final_schema(table, dropped, renamed)))
    return StatePosition(uuid=table.uuid, snapshot=snapshot, schema_digest=digest, role=state.role)


def _plan_change(
    definition: Definition, target: TableState, table: TableState | None, state: StateEdit
) -> SchemaChange:
    is_state = is_named_for(state.table, table.properties.get(STATE_OF, "") if table else definition.table)
    folder = state.table.rpartition(".")[2] if is_state else _readable(state.table)
    properties = placement.properties(target, folder, state.columns.names, table)
    properties[TARGET_UUID] = target.uuid
    marks = {STATE_OF: definition.table, OWNER: definition.owner}
    if table is None:
        # The user chose a quarantine table's namespace, and with it the default location.
        location = (
            placement.location(target, folder) if is_state or placement.has_own_location(target) else None
        )
        properties = {**MERGE_ON_READ, **marks, **properties}
        return plan_schema_change(state.table, None, state.columns, properties=properties, location=location)
    if not is_state:  # Keep the properties that the user has set on a quarantine table.
        properties = {key: value for key, value in properties.items() if key not in table.properties} | marks
    columns = T.StructType([f for f in state.columns.fields if not f.name.startswith(REPLACEMENT_PREFIX)])
    return plan_schema_change(state.table, table, columns, properties=properties)


def _apply(env: Environment, change: SchemaChange) -> TableState:
    spark = env.sessions.get(change.table)
    try:
        return change.apply(spark, env.lake)
    except Exception as error:
        if isinstance(error, IPSError) or not (change.location and env.lake.is_rest):
            raise
        cause = env.describe(error)
    # A catalog service may allow a table only within the location of its own namespace.
    table = replace(change, location=None).apply(spark, env.lake)
    env.log.warning(
        f"{table.name}: the catalog refused to store this table beside its target ({cause}), so it is in "
        f"{table.location}. The table holds source data, so restrict access to it as you do for the target."
    )
    return table


def _move_files(env: Environment, before: TableState | None, table: TableState) -> None:
    """Rewrite a table's files if its data path has just changed. Snapshot expiry deletes the old files."""
    if before and before.properties.get(placement.DATA_PATH) != table.properties.get(placement.DATA_PATH):
        try:
            Procedures(env.sessions.get(table.name), env.lake.name).rewrite_data_files(
                table, {"rewrite-all": "true"}
            )
        except Exception as error:
            env.log.warning(
                f"{table.name}: new files are written beside its target, but the older files could not be "
                f"moved there ({env.describe(error)}). Run Iceberg's rewrite_data_files on this table, with "
                "the option rewrite-all."
            )


def _dropped_columns(target: TableState, table: TableState, change: SchemaChange) -> list[str]:
    """The columns to drop from a state table or a quarantine table.

    A quarantine table loses the columns that the target has lost, and keeps those that its user added. A
    state table keeps the columns that are no longer written, because its older snapshots need them.
    """
    written = {change.replaced.get(name, name).lower() for name in change.output.names}
    replaced = {name.lower() for name in change.replaced}
    lost = {field["name"].lower() for each in target.schemas for field in each["fields"]}
    lost -= {name.lower() for name in schema.columns(target.fields)}
    dropped = []
    for name in schema.columns(table.fields):
        is_ours = name.lower() in lost or name.startswith(REPLACEMENT_PREFIX)
        if name.lower() in replaced or (is_ours and name.lower() not in written and not is_internal(table)):
            dropped.append(name)
    partitioned = {part["source-id"] for part in table.spec}
    for path, field in table.fields.items():
        if path[0] in dropped and field.id in partitioned:
            raise IPSError(
                f"{table.name}: the output lost or retyped {path[0]!r}, which this table is partitioned by. "
                "Drop that partition field, and run again."
            )
    return dropped


def _set_back(spark: SparkSession, lake: Lake, base: TableState) -> TableState:
    """Roll the table back to `base`.

    The result has that snapshot as its head, so staging detects a conflict if another run commits meanwhile.
    """
    assert base.head is not None
    Procedures(spark, lake.name).set_current_snapshot(base, base.head)
    return lake.load(base.name).with_head(base.head)


def drop(env: Environment, name: str) -> None:
    """Drop a state table, and delete its files. Any other table, a quarantine table too, is left alone."""
    if (table := env.lake.find(name)) is None or not is_internal(table):
        return
    if services.is_in_s3_tables(table):
        raise IPSError(
            f"{name}: S3 Tables drops a table only with a purge, so this one was kept. Drop it by hand."
        )
    if DROPPED not in table.properties:
        with env.translating_errors(name):
            Procedures(env.sessions.get(name), env.lake.name).set_properties(table, {DROPPED: "true"})
    if (marked := env.lake.find(name)) and DROPPED in marked.properties:
        own_files.drop(env.lake, marked)


def lost(lake: Lake, cursor: Cursor | None) -> list[str]:
    """The cursor's state tables that no longer have the rows that it records."""
    found = at_cursor(lake, cursor)
    return [name for name in (cursor.states if cursor else ()) if name not in found]


def foreseen(env: Environment, plan: Plan) -> Plan:
    """The plan that a run would follow, given that a lost state table forces a fallback. Needs no JVM."""
    if plan.mode is Mode.INCREMENTAL and (names := lost(env.lake, plan.cursor)):
        reason = Reason(Cause.STATE_LOST, f"the state table {names[0]} is lost")
        return decide(plan, env.sessions.time_zone(), obstacle=reason)
    return plan
