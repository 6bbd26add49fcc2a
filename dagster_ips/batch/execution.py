"""Carry out a batch: alter the target, stage the edit, audit it and publish it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cache

from pyspark.sql import DataFrame

from dagster_ips.batch import state_tables
from dagster_ips.batch.analysis import Analysis
from dagster_ips.batch.counting import count_batch
from dagster_ips.batch.decision import Mode
from dagster_ips.batch.definition import Output
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.outcome import Outcome, Reading
from dagster_ips.batch.publishing import advance_cursor, advance_shared_cursor
from dagster_ips.errors import ConflictError, IPSError, StrategyError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import refs
from dagster_ips.iceberg.commits import Publication
from dagster_ips.iceberg.cursor import Cursor, StatePosition
from dagster_ips.phases import Phase
from dagster_ips.query.query import Scope
from dagster_ips.spark import sql
from dagster_ips.spark.audits import AuditError, AuditResult, run_audit
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.schema_change import SchemaChange
from dagster_ips.spark.staging import Stage


def execute(inputs: Inputs, output: Output, analysis: Analysis) -> Outcome:
    outcome, plan = _publish(inputs, output, analysis), inputs.plan
    if outcome.cursor and plan.stored.cursor:
        for unused in plan.stored.cursor.states.keys() - outcome.cursor.states.keys():
            with suppress(IPSError):  # The batch has landed, and `clean` drops what is left.
                state_tables.drop(inputs.env, unused)
    text = analysis.derivation.text if analysis.derivation else None
    return replace(
        outcome,
        explanation=text,
        estimate=analysis.estimate,
        judged=analysis.verdict,
        audits=(*analysis.audits, *outcome.audits),
        row_warnings=analysis.warnings,
    )


def _publish(inputs: Inputs, output: Output, analysis: Analysis) -> Outcome:
    env, plan, edit, change = inputs.env, inputs.plan, analysis.edit, analysis.target_change
    definition, owner = plan.definition, plan.definition.owner
    target = change.schema_change.apply(inputs.reader.spark, env.lake) if change else plan.target
    if target is None or (plan.target is None and target.head is not None):
        raise ConflictError(f"{definition.table}: another run filled it first. Run again.")
    readings = {source.name: Reading.of(source) for source in inputs.sources}
    if plan.backfill and edit.is_empty and all(each.edit.is_empty for each in analysis.role_edits or ()):
        return replace(Outcome.of_nothing(plan), readings=readings)
    layout = change.layout(target) if change else plan.layout
    cursor = inputs.next_cursor(target, layout)
    # A branch that exists already belongs to a run that will lose to this one, or failed its audit.
    stale = [branch.name for branch in refs.staging_branches(target) if branch.belongs_to(*definition.owners)]
    reach(FaultPoint.COMPUTED)
    if analysis.verdict:
        cursor = cursor.model_copy(update={"verdict": analysis.verdict, "query": None})
    if analysis.derivation:
        cursor = cursor.model_copy(update={"query": analysis.derivation.fingerprint})
    with env.stopwatch.timing(Phase.WRITE):
        cursor = cursor.model_copy(update={"states": _write_states(inputs, analysis, cursor)})
    if change is None or edit.is_empty:
        snapshot = advance_cursor(env, definition, plan.sources, target, cursor, drop_branches=stale)
        return _reloaded(inputs, Outcome(plan, target, snapshot, cursor, readings))

    branch, committer = (
        refs.new_branch(owner, env.run_id),
        env.committer(target, changes_schema=bool(change.drop_columns)),
    )
    stage = Stage(
        env.lake, inputs.reader.spark, committer, target, branch, env.tuning, change.schema_change.replaced
    )
    try:
        with env.stopwatch.timing(Phase.WRITE):
            staged, snapshot = stage.write(edit, owner, cursor)
            schema_change, written = change.schema_change, staged.total(snapshot, "added-records")
            rows = cache(lambda: _output_columns(inputs.reader.snapshot(staged, snapshot), schema_change))
            audits = _audit(output, edit, rows()) if output.audits else ()
            counts, by_value = count_batch(
                inputs, output, edit, staged, snapshot, rows, can_read_old=not schema_change.replaced
            )
        if any(result.blocks for result in audits):
            raise AuditError(env.lake.name, definition.table, branch, (*analysis.audits, *audits), by_value)
        outcome = Outcome(plan, staged, snapshot, cursor, readings, written, counts, by_value, audits)
        publication = Publication(
            owner, cursor, branch, snapshot, stale, change.drop_columns, change.rename_columns
        )
        advance_cursor(env, definition, plan.sources, staged, cursor, publication)
    except AuditError:
        raise  # The branch stays, for the user to inspect.
    except BaseException:
        stage.discard()
        raise
    return _reloaded(inputs, outcome) if change.drop_columns else outcome


def _write_states(inputs: Inputs, analysis: Analysis, cursor: Cursor) -> dict[str, StatePosition]:
    """The state tables for the next cursor: those that the batch writes, and those that it has no word on."""
    keeps_stages = analysis.state_edits is None and (analysis.derivation or not analysis.verdict)
    states = {
        name: position
        for name, position in cursor.states.items()
        if (analysis.role_edits is None if position.role else keeps_stages)
    }
    for state in (*(analysis.state_edits or ()), *(analysis.role_edits or ())):
        states[state.table] = state_tables.write(inputs.env, inputs.plan.definition, state, cursor)
    return states


def execute_external(inputs: Inputs, function: Function) -> Outcome:
    """Hand the batch to a function that writes by itself, and commit the cursor afterwards."""
    plan = inputs.plan
    # Made before the function runs, as it can fail: a misspelt event time must not follow a write.
    cursor = inputs.next_cursor()
    has_work = plan.mode is Mode.FULL or inputs.has_changed_rows
    if has_work and (result := function(inputs.arguments({}, Scope.CHANGE))) is not None:
        raise StrategyError(
            f"{plan.definition.table}: under ExternalWrite the function writes by itself, but it returned "
            f"{type(result).__name__}. The cursor did not move. Return None, or choose another strategy."
        )
    readings = {source.name: Reading.of(source) for source in inputs.sources}
    target, snapshot = advance_shared_cursor(
        inputs.env, plan.definition, plan.sources, cursor, plan.stored.snapshot
    )
    return Outcome(plan, target, snapshot, cursor, readings)


def _reloaded(inputs: Inputs, outcome: Outcome) -> Outcome:
    """With the target as published. The batch has landed, so a failure here must not fail it."""
    with suppress(Exception):
        return replace(outcome, target=inputs.env.lake.load(inputs.plan.definition.table))
    return outcome


def _output_columns(rows: DataFrame, change: SchemaChange) -> DataFrame:
    names = change.output.names
    return rows.selectExpr(*(f"{sql.quote(change.replaced.get(n, n))} AS {sql.quote(n)}" for n in names))


def _audit(output: Output, edit: Edit, staged: DataFrame) -> tuple[AuditResult, ...]:
    written = staged if edit.replaces_all else staged.limit(0) if edit.add is None else edit.add
    return tuple(
        run_audit(audit, written if audit.scope == "batch" else staged)
        for audit in output.audits
        if not audit.on_failure
    )
