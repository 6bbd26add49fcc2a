"""Name, find, write and drop state tables: a derived plan's, a strategy's, and those of rejected rows.

The target's cursor records a snapshot of each, and only that snapshot counts. So publishing the target
commits its state too, and a state table that ran ahead, as before a crash or a rollback, is set back.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession, types as T

from dagster_ips.batch.decision import Mode, Plan, decide
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import CursorError, IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import cursor as cursors, refs, schema
from dagster_ips.iceberg.commits import Publication
from dagster_ips.iceberg.cursor import Cursor, StatePosition
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState
from dagster_ips.reasons import Cause, NeedsFallback, Reason
from dagster_ips.spark import sql
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.schema_change import plan_schema_change
from dagster_ips.spark.staging import Stage
from dagster_ips.strategies.base import MERGE_ON_READ

STATE_OF = "dagster-ips.state-of"
"""The property that marks a state table. Its value is the target's name."""
OWNER = "dagster-ips.state-owner"


@dataclass(frozen=True)
class StateEdit:
    table: str
    columns: T.StructType
    edit: Edit
    base: TableState | None
    """The table as the edit found it, or `None` if the edit replaces all its rows."""
    role: str | None = None
    """What the table holds, unless that is a stage of the derived plan."""


def namespace(icdc_namespace: str) -> str:
    return f"{icdc_namespace}_state"


def table_name(env: Environment, definition: Definition, stage: str) -> str:
    """Another query for the stage gives another table, so a table's columns at most get wider."""
    readable = re.sub(r"[^a-z0-9]+", "_", definition.table.lower()).strip("_")[:60]
    unique = schema.digest([definition.table, definition.owner, stage])[:12]
    return f"{namespace(env.icdc_namespace)}.{readable}_{unique}"


def name_for_role(env: Environment, definition: Definition, role: str, columns: T.StructType) -> str:
    """Other columns give another table, so that a full refresh which fails leaves the old one whole."""
    return table_name(env, definition, f"{role} {columns.simpleString()}")


def by_role(lake: Lake, cursor: Cursor | None) -> dict[str, TableState]:
    """The cursor's state tables that belong to no stage. Raises `NeedsFallback` if one is lost."""
    found = {}
    for name, position in cursor.states.items() if cursor else ():
        if position.role:
            if (table := at_position(lake, name, position)) is None:
                raise NeedsFallback(Cause.STATE_LOST, f"the state table {name} is lost")
            found[position.role] = table
    return found


def at_position(lake: Lake, name: str, position: StatePosition | None) -> TableState | None:
    """The table with the recorded rows as its head, or `None` if those are lost."""
    table = lake.find(name) if position else None
    if position is None or table is None or table.uuid != position.uuid:
        return None
    recorded = table.fields_for_digest(position.schema_digest)
    # A batch that was never published may have added or widened a column, which loses nothing.
    if recorded is None or not recorded.keys() <= table.fields.keys():
        return None
    if schema.evolution(recorded, table.fields).redefined:
        return None
    for owner in cursors.owners(table):
        with suppress(CursorError):
            found = cursors.find(table, owner)
            if found.snapshot == position.snapshot and not found.outside_writes:
                return table  # At most compacted since.
    if position.snapshot not in table.snapshots:
        return None
    return replace(table, metadata={**table.metadata, "current-snapshot-id": position.snapshot})


def write(env: Environment, definition: Definition, state: StateEdit, cursor: Cursor) -> StatePosition:
    """Publish the edit to the state table. `cursor` is the target's next one, but for its `states`."""
    lake, spark, owner = env.lake, env.sessions.get(state.table), definition.owner
    table = lake.find(state.table)
    if state.base is None:
        table = _ensure_table(spark, lake, definition, state, table)
    elif table is None or table.head != state.base.head:
        table = _set_back(spark, lake, state.base)
    if state.base:  # A column follows the source's if that is widened.
        head, table = table.head, plan_schema_change(state.table, table, state.columns).apply(spark, lake)
        table = replace(table, metadata={**table.metadata, "current-snapshot-id": head})
    if state.base and state.edit.is_empty and (recorded := cursor.states.get(state.table)):
        return recorded.model_copy(update={"schema_digest": table.schema_digest})
    own = cursor.model_copy(
        update={
            "target_uuid": table.uuid,
            "base": table.head,
            "is_asset": False,
            "layout": None,
            "query": None,
            "verdict": None,
            "states": {},
            "row_audits": None,
            "previous_owners": tuple(name for name in cursors.owners(table) if name != owner),
        }
    )
    stale = [branch.name for branch in refs.staging_branches(table) if branch.belongs_to(*definition.owners)]
    branch, committer = refs.new_branch(owner, env.run_id), env.committer(table)
    stage = Stage(lake, spark, committer, table, branch, env.tuning)
    try:
        staged, snapshot = stage.write(state.edit, owner, own)
        committer.publish(staged, Publication(owner, own, branch, snapshot, stale, (), {}))
    except BaseException:
        stage.discard()
        raise
    reach(FaultPoint.STATE_WRITTEN)
    return StatePosition(
        uuid=table.uuid, snapshot=snapshot, schema_digest=table.schema_digest, role=state.role
    )


def _ensure_table(
    spark: SparkSession, lake: Lake, definition: Definition, state: StateEdit, table: TableState | None
) -> TableState:
    properties = {**MERGE_ON_READ, STATE_OF: definition.table, OWNER: definition.owner}
    if table and table.properties.get(STATE_OF) != definition.table:
        other = ", or give another quarantine_table" if state.role == "quarantine" else ""
        raise IPSError(
            f"{state.table}: {definition.table} needs this name for a table of its own, and did not create "
            f"this one. Rename it{other}."
        )
    change = plan_schema_change(state.table, table, state.columns, properties=properties)
    if table and (change.clauses or schema.columns(table.fields) != state.columns.names):
        _drop_table(spark, lake, table.name)  # It was altered from outside.
        change = plan_schema_change(state.table, None, state.columns, properties=properties)
    return change.apply(spark, lake)


def _set_back(spark: SparkSession, lake: Lake, base: TableState) -> TableState:
    """The result keeps the base as its head, so staging notices if another run moves the table meanwhile."""
    name = sql.table(lake.name, base.name)
    spark.catalog.refreshTable(name)
    spark.sql(
        f"CALL {sql.quote(lake.name)}.system.set_current_snapshot({sql.text(name)}, {base.head:d}L)"
    ).collect()
    table = lake.load(base.name)
    return replace(table, metadata={**table.metadata, "current-snapshot-id": base.head})


def drop(env: Environment, name: str) -> None:
    """Drop a state table, and leave its files. Any other table is left alone."""
    if (table := env.lake.find(name)) and STATE_OF in table.properties:
        with env.translating_errors(name):
            _drop_table(env.sessions.get(name), env.lake, name)


def _drop_table(spark: SparkSession, lake: Lake, name: str) -> None:
    spark.sql(f"DROP TABLE IF EXISTS {sql.table(lake.name, name)}")


def lost(lake: Lake, cursor: Cursor | None) -> list[str]:
    """The cursor's state tables that no longer have the rows that it records."""
    positions = cursor.states if cursor else {}
    return [name for name, position in positions.items() if at_position(lake, name, position) is None]


def foreseen(env: Environment, plan: Plan) -> Plan:
    """The plan as a run would change it on finding a state table lost. Needs no JVM."""
    if plan.mode is Mode.INCREMENTAL and (names := lost(env.lake, plan.cursor)):
        reason = Reason(Cause.STATE_LOST, f"the state table {names[0]} is lost")
        return decide(plan, env.sessions.time_zone(), obstacle=reason)
    return plan
