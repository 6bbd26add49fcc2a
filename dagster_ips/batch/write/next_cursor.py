"""Build the cursor that a batch, a capture or a reset publishes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dagster_ips.batch.capture import kept_history, rewrites
from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute import row_audits
from dagster_ips.batch.compute.computation import Computed
from dagster_ips.batch.decide.origins import next_origins
from dagster_ips.batch.decide.outside_changes import owned_fields
from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.frozen import losses
from dagster_ips.batch.state import state_tables
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.cursor import Cursor, Layout, Position, StatePosition
from dagster_ips.iceberg.fingerprint import Fingerprint, QueryFingerprint
from dagster_ips.iceberg.table import TableState


def after_batch(
    inputs: Inputs, computed: Computed, target: TableState, states: Mapping[str, StatePosition]
) -> Cursor:
    """`target` is the table after the batch's DDL, and `states` are the state tables once written."""
    plan, change, output = inputs.plan, computed.target_change, inputs.plan.definition.output
    return _after_reading(
        inputs,
        target,
        run_id=inputs.env.run_id,
        query=computed.query,
        states=dict(states),
        clock=computed.clock,
        frozen=computed.frozen,
        row_audits=output.row_audits_digest if output else None,
        layout=change.layout(target) if change else plan.layout,
        is_exact=computed.is_exact,
        keeps_history=kept_history.keeps_history(plan, inputs.sources),
    )


def after_capture(inputs: Inputs, run_id: str | None) -> Cursor:
    """For a consumer, or under `ExternalWrite`.

    Others write the table that stores such a cursor, so its commit sets `target_uuid` and `base`.
    """
    return _after_reading(inputs, None, run_id=run_id)


def after_reset(env: Environment, work: PendingWork, positions: Mapping[str, Position]) -> Cursor:
    """A cursor at the chosen positions. It records today's definition, so that the next run accepts it."""
    definition, stored, old = work.definition, work.stored.cursor, work.cursor
    is_moved = any(s.position is None or s.position.snapshot != s.to_snapshot for s in work.sources)
    keeps_history = work.refresh_loses_history if is_moved else work.keeps_history
    recorded = old.states if old else {}
    lost = {name for name in state_tables.lost(env.lake, old) if recorded[name].role}
    has_rejected_rows = all(recorded[name].role not in row_audits.ROLES for name in lost)
    return _after_move(
        work,
        work.target,
        positions,
        env.sessions.time_zone(),
        lookups=old.lookups if old else {},
        query=_accepted(definition, work.query, is_moved=is_moved),
        states={name: at for name, at in recorded.items() if name not in lost},
        clock=work.recorded_clock,
        frozen=losses.after_reset(work.frozen, work.sources) if work.frozen else None,
        row_audits=old.row_audits if old and has_rejected_rows else None,
        layout=_with_foreign_columns(work.layout, work.target),
        keeps_history=keeps_history if definition.is_partial else None,
        last_rewrite=stored.last_rewrite if stored else None,
    )


def forgotten(work: PendingWork) -> Cursor:
    """A cursor with no sources. It keeps only what is still true of the target's rows."""
    stored = work.stored.cursor
    return _cursor(
        work,
        work.target,
        sources={},
        definition=Fingerprint(),
        origins=stored.origins if stored else None,
        clock=work.recorded_clock,
        frozen=work.frozen,
        keeps_history=work.refresh_loses_history or None,
        last_rewrite=stored.last_rewrite if stored else None,
    )


def _after_reading(inputs: Inputs, target: TableState | None, **fields: Any) -> Cursor:
    plan = inputs.plan
    recorded_zone = plan.cursor.definition.time_zone if plan.cursor else None
    return _after_move(
        plan,
        target,
        {name: after for name, (_, after) in inputs.positions.items()},
        inputs.env.sessions.time_zone() or recorded_zone,
        lookups=inputs.lookup_positions,
        last_rewrite=rewrites.last_rewrite(plan, inputs.sources),
        **fields,
    )


def _after_move(
    work: PendingWork,
    target: TableState | None,
    positions: Mapping[str, Position],
    time_zone: str | None,
    **fields: Any,
) -> Cursor:
    definition = work.definition
    return _cursor(
        work,
        target,
        sources=dict(positions),
        definition=definition.fingerprint(time_zone),
        origins=next_origins(work.sources) if definition.is_asset else None,
        is_partial=definition.is_partial,
        **fields,
    )


def _cursor(work: PendingWork, target: TableState | None, **fields: Any) -> Cursor:
    return Cursor(
        target_uuid=target.uuid if target else "",
        base=work.target.head if target and work.target else None,
        is_asset=work.definition.is_asset,
        previous_owners=work.previous_owners,
        **fields,
    )


def _accepted(
    definition: Definition, recorded: QueryFingerprint | None, *, is_moved: bool
) -> QueryFingerprint | None:
    """The query fingerprint of a reset, which accepts the stored rows as the current function's result."""
    code = definition.code_digest or ""
    if definition.output is None:
        return None
    if recorded and recorded.engine and is_moved and recorded.has_code(code):  # Only the position was chosen.
        return recorded
    update = {"code": code, "config": None, "is_accepted": True}
    return (recorded or QueryFingerprint(code=code, engine="")).model_copy(update=update)


def _with_foreign_columns(old: Layout | None, target: TableState | None) -> Layout | None:
    """The layout that a reset stores. With `None`, the next batch accepts the target's columns as they are.

    Only the layout records which columns other writers added, and a full refresh must keep those columns.
    """
    if old is None or target is None or not old.foreign_columns:
        return None
    owned = owned_fields(target, old) or {}
    added = [name for name in schema.columns(target.fields) if owned and (name,) not in owned]
    foreign = tuple(dict.fromkeys([*old.foreign_columns, *added]))
    return old.model_copy(update={"schema_digest": target.schema_digest, "foreign_columns": foreign})
