"""Move quarantined rows from where release 0.2.0 stored them into a state table.

That release had no state table for these rows: its cursor names the user's quarantine table. Moving rows
takes Spark, so `iceberg/migrations.py` cannot do it while it reads the cursor.
"""

from __future__ import annotations

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute.row_audits import rows_left
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import QUARANTINE, StateEdit
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import conform
from dagster_ips.spark.schema_change import stored_schema


def in_state_table(inputs: Inputs, state: StateEdit) -> StateEdit:
    """Turn an edit of the user's quarantine table into one that fills a state table with the edit's result.

    An edit of any other table is returned as it is.
    """
    table, edit = state.base, state.edit
    if state.role != QUARANTINE or table is None or state_tables.is_internal(table):
        return state
    if not edit.replaces_all:
        stored = conform(inputs.reader.at(table, table.head), stored_schema(state.columns, {}))
        rows = rows_left(stored, edit.remove)
        edit = Edit(
            add=rows if edit.add is None else rows.unionByName(edit.add),
            add_count=table.total(table.head, "total-records") + (edit.add_count or 0),
            replaces_all=True,
        )
    name = state_tables.name_for_role(inputs.env, inputs.plan.definition, QUARANTINE, state.columns)
    return StateEdit(name, state.columns, edit, None, QUARANTINE)
