"""Compile a batch: find how its target is maintained, or why it cannot be incremental. No row is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.derivation import Derivation, derive
from dagster_ips.batch.compile.edits import FunctionChange
from dagster_ips.batch.compile.kept_rows import KeptRows
from dagster_ips.batch.compile.lookup_effects import lookup_obstacle
from dagster_ips.batch.compile.output import OutputSchema
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG, Mode, Plan, changed_time_zone, lossy_rebuild
from dagster_ips.batch.definition import Definition, Output
from dagster_ips.batch.frozen.freeze import Freeze
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import Cause, Reason


@dataclass(frozen=True)
class Compiled:
    queries: QueryReader
    derivation: Derivation
    schema: OutputSchema
    kept_rows: KeptRows
    states: Mapping[str, TableState]
    """The cursor's state tables by name, each at its recorded snapshot. Empty in a full refresh."""
    unproved_change: FunctionChange | None
    """A change to the function that may or may not alter its result. The stored rows must be compared."""
    freeze: Freeze | None = None


def needs_function(inputs: Inputs) -> bool:
    """False if the batch only moves the cursor, as after a compaction. It then needs no JVM."""
    plan = inputs.plan
    return bool(
        plan.mode is Mode.FULL or plan.backfill or plan.has_new_code or plan.needs_schema or inputs.has_work
    )


def compile_batch(inputs: Inputs, output: Output, queries: QueryReader) -> Compiled | Reason:
    """The compiled batch, or why it needs the fallback.

    Raises:
        StrategyError: If the definition does not fit the query.
        FallbackError: If neither an incremental batch nor a full refresh would keep the stored rows.
    """
    plan, env, kept = inputs.plan, inputs.env, KeptRows(inputs, queries)
    definition, is_full = plan.definition, plan.mode is Mode.FULL
    env.sessions.get(definition.table)  # Only a running session knows its time zone for certain.
    if is_full:
        _require_rebuildable(plan, kept)
    elif obstacle := changed_time_zone(plan.cursor, env.sessions.time_zone()):
        return obstacle
    if freeze := Freeze.of(inputs, queries):
        freeze.skip_frozen_files()
    is_adopted = plan.cursor is None and not is_full and plan.has_stored_rows
    derivation = derive(
        queries,
        is_full=is_full,
        is_exact=plan.is_exact and not inputs.has_changed_lookup,
        is_adopted=is_adopted,
        differs_by_design=lambda: kept.may_differ,
    )
    if derivation.refusal:
        raise StrategyError(derivation.refusal)
    if derivation.is_trusted and not (plan.query and plan.query.doubt):
        env.log.info(f"{definition.table}: its strategy is trusted, as {derivation.fingerprint.doubt}.")

    schema = OutputSchema(inputs, output, queries, derivation.is_trusted)
    schema_obstacle = schema.resolve(queries.now.output) if isinstance(queries.now, ParsedQuery) else None
    if is_full:
        return Compiled(queries, derivation, schema, kept, {}, None, freeze=freeze)
    if derivation.lacks_state and definition.is_partial and not (plan.query and plan.query.skips_state):
        raise FallbackError(_unfillable_state(definition, derivation))
    change = _change_to_stored_rows(inputs, derivation, kept)
    states = state_tables.at_cursor(env.lake, plan.cursor)
    obstacle = (
        _unknown_clock(plan, queries, change)
        or _certain_edit(change, derivation, schema_obstacle)
        or _no_plan(inputs, derivation, queries)
        or schema_obstacle
        or _lost_state(plan, derivation, states)
        or lookup_obstacle(inputs, derivation, queries.now)
        or _backfill_outside_state(plan, derivation)
    )
    return obstacle or Compiled(queries, derivation, schema, kept, states, change, freeze)


def _unfillable_state(definition: Definition, derivation: Derivation) -> str:
    problem = "the query now needs other state tables, and the sources lack the rows to fill them"
    if derivation.is_trusted:
        problem = f"only the derived plan can maintain its state tables, but {derivation.fingerprint.doubt}"
    return (
        f"{definition.table}: {problem}. Nothing was changed. Undo the change, or write the new query to a "
        f"new table. {lossy_rebuild(definition)}"
    )


def _require_rebuildable(plan: Plan, kept: KeptRows) -> None:
    """A function that reads its own target leaves out the stored rows, so a fallback would erase them."""
    is_fallback = plan.reason.cause is not Cause.REFRESH_REQUESTED and plan.has_stored_rows
    if is_fallback and kept.reads_own_target:
        raise FallbackError(
            f"{plan.definition.table}: {plan.reason.text}. That needs a full refresh, but the function reads "
            "its own target and may leave out the stored rows, so nothing was changed. To keep them, undo "
            f"the change, or move the cursor with `dagster-ips reset {plan.definition.owner} --to <current "
            f"or latest>`. The run tag {FULL_REFRESH_TAG}=true replaces them with the function's result."
        )


def _change_to_stored_rows(inputs: Inputs, derivation: Derivation, kept: KeptRows) -> FunctionChange | None:
    """The change to the function, or `None` if it applies only to later batches, which is logged."""
    change, definition, log = derivation.change, inputs.plan.definition, inputs.env.log
    if change is None:
        return None
    if change.is_momentary:
        log.info(f"{definition.table}: {change.text}, so the new query applies to new rows only.")
    elif definition.is_partial or kept.reads_own_target:
        why = (
            "the sources cannot rebuild the target"
            if definition.is_partial
            else "the function reads its own target"
        )
        log.warning(f"{definition.table}: {change.text}. The stored rows stay as they are, as {why}.")
    else:
        return change
    return None


def _unknown_clock(plan: Plan, queries: QueryReader, change: FunctionChange | None) -> Reason | None:
    is_recorded = plan.recorded_clock is not None and plan.recorded_clock.next_change is not None
    if (
        is_recorded
        or (change and plan.has_new_code)
        or not (isinstance(queries.now, ParsedQuery) and queries.now.instant)
    ):
        return None
    return Reason(
        Cause.DEFINITION_CHANGED, "the query uses the clock, and the cursor does not say when it was read"
    )


def _certain_edit(
    change: FunctionChange | None, derivation: Derivation, in_schema: Reason | None
) -> Reason | None:
    if change is None or not change.is_certain or derivation.fingerprint.depends_on_moment:
        return None
    return Reason(
        Cause.DEFINITION_CHANGED, f"{change.text}, and {in_schema.text}" if in_schema else change.text
    )


def _no_plan(inputs: Inputs, derivation: Derivation, queries: QueryReader) -> Reason | None:
    plan = inputs.plan
    may_change_rows = (
        inputs.has_work or plan.backfill or any(source.has_new_schema for source in plan.sources)
    )
    if derivation.plan or derivation.is_trusted or not may_change_rows:
        return None
    if plan.backfill and plan.definition.frozen:  # A full refresh would leave the frozen partitions alone.
        return None
    return Reason(Cause.QUERY_NOT_INCREMENTAL, derivation.why_full(queries))


def _lost_state(plan: Plan, derivation: Derivation, states: Mapping[str, TableState]) -> Reason | None:
    if plan.cursor is None:
        return None
    recorded = plan.cursor.states
    stages = [] if derivation.lacks_state else derivation.fingerprint.state_tables
    for name in (*stages, *(name for name, at in recorded.items() if at.role)):
        if name not in states and name not in derivation.new_state_tables:
            what = "is lost" if name in recorded else "is new to the query"
            return Reason(Cause.STATE_LOST, f"the state table {name} {what}")
    role = plan.definition.strategy.state_role
    if role is None or any(at.role == role for at in recorded.values()):
        return None
    # A partial target starts with no remembered events, and nothing could compute those of earlier batches.
    if plan.definition.is_partial or derivation.lacks_own_state:
        return None
    return Reason(Cause.STATE_LOST, f"the strategy has no state table of the earlier {role}")


def _backfill_outside_state(plan: Plan, derivation: Derivation) -> Reason | None:
    keeps_state = derivation.plan and derivation.plan.states and not derivation.lacks_state
    if plan.backfill and plan.definition.is_partial and keeps_state:
        return Reason(Cause.STATE_LOST, "a backfill cannot add older rows to the state tables")
    return None
