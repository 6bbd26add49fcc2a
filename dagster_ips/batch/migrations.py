"""Bring the state tables of release 0.2.0 to the current format, as part of the first batch that writes.

These steps take Spark, so `iceberg/migrations.py` cannot do them while it reads the cursor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import QUARANTINE, TARGET_UUID, StateEdit
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.procedures import Procedures
from dagster_ips.spark.rows import conform
from dagster_ips.spark.schema_change import stored_schema

if TYPE_CHECKING:
    from dagster_ips.batch.compute.computation import Computed


def unrecorded_stages(
    recorded: QueryFingerprint, plan_without_lookups: Callable[[], DerivedPlan]
) -> dict[str, str]:
    """Each state table by the name of its stage, if the fingerprint lists only the tables, as in 0.2.0.

    That release cut a query into stages as if its lookups were sources. It stored no window at the top of the
    query, but recomputed that window with the target, so today's last stages may have no table.
    """
    if recorded.stages or not recorded.state_tables:
        return {}
    try:
        stages = [stage.name for stage in plan_without_lookups().states]
    except NotIncremental:
        return {}
    return dict(zip(stages, recorded.state_tables, strict=False))


def migrate_state_tables(inputs: Inputs, computed: Computed) -> Computed:
    """The batch, with edits that leave all its state tables in the current format."""
    if computed.state_edits is None:
        return computed
    edits = [_in_state_table(inputs, each) for each in computed.state_edits]
    recorded = inputs.plan.cursor.states if inputs.plan.cursor else {}
    for name in recorded.keys() - {each.table for each in edits}:
        _record_target(inputs, name)
    return replace(computed, state_edits=edits)


def _in_state_table(inputs: Inputs, state: StateEdit) -> StateEdit:
    """Turn an edit of the user's quarantine table into one that fills a state table with the edit's result.

    Release 0.2.0 had no state table for quarantined rows: its cursor names the user's quarantine table.
    """
    table, edit = state.base, state.edit
    if state.role != QUARANTINE or table is None or state_tables.is_internal(table):
        return state
    if not edit.replaces_all:
        stored = conform(inputs.reader.at(table, table.head), stored_schema(state.columns, {}))
        edit = Edit(
            add=edit.applied_to(stored),
            add_count=table.total(table.head, "total-records") + (edit.add_count or 0),
            replaces_all=True,
        )
    name = state_tables.name_for_role(inputs.env, inputs.plan.definition, QUARANTINE, state.columns)
    return StateEdit(name, state.columns, edit, None, QUARANTINE)


def _record_target(inputs: Inputs, name: str) -> None:
    """Give the target's UUID to a state table that the batch stops using, so that upkeep can drop the table.

    Release 0.2.0 did not record that UUID. A state table that stays in use gets it when the batch writes.
    """
    lake, target = inputs.env.lake, inputs.plan.target
    table = lake.find(name)
    if target and table and state_tables.is_internal(table) and TARGET_UUID not in table.properties:
        Procedures(inputs.reader.spark, lake.name).set_properties(table, {TARGET_UUID: target.uuid})
