"""Call the function and work out what a batch would do to its target. No source or target is written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture import rewrites
from dagster_ips.batch.capture.inputs import Function, Inputs
from dagster_ips.batch.compile.derivation import Derivation, derive
from dagster_ips.batch.compile.observed_call import observe
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compile.stored_rows import StoredRows
from dagster_ips.batch.compile.target_change import TargetChange, plan_target_change
from dagster_ips.batch.compute import row_audits
from dagster_ips.batch.compute.stage_runner import StageRunner
from dagster_ips.batch.decide.decision import (
    FULL_REFRESH_TAG,
    Mode,
    Plan,
    changed_definition,
    differs_only_in_case,
)
from dagster_ips.batch.declared import judge_batch, require_right_rows
from dagster_ips.batch.definition import Output
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import StateEdit
from dagster_ips.batch.verdict import Judgement
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.changed_lookups import require_fixed_partitions
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.auto import Auto, WholeQuery
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.backfill import backfill
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.iceberg.fingerprint import Verdict
from dagster_ips.iceberg.lake import redact
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm import java_errors
from dagster_ips.query.query import Query, Scope, require_frame
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental, Reason
from dagster_ips.spark import session
from dagster_ips.spark.audits import AuditResult
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.target import Target
from dagster_ips.spark.types import spark_schema, type_of


@dataclass(frozen=True)
class Analysis:
    edit: Edit = field(default_factory=Edit)
    target_change: TargetChange | None = None
    """`None` if the function did not need to be called."""
    obstacle: Reason | None = None
    """Why the batch cannot be incremental. The rest is then empty, but for `queries`."""
    queries: QueryReader | None = None
    derivation: Derivation | None = None
    """If a derived plan maintains the target."""
    verdict: Verdict | None = None
    """Under a declared strategy, if the function was called."""
    state_edits: Sequence[StateEdit] | None = None
    """One for each state table of the derived plan, or `None` if the cursor's stay as they are."""
    role_edits: Sequence[StateEdit] | None = None
    """Likewise for the other state tables: a strategy's own, and those of rejected rows."""
    audits: tuple[AuditResult, ...] = ()
    """Of the audits that took rows out of `edit`."""
    warnings: Sequence[str] = ()
    estimate: str | None = None


def analyze(inputs: Inputs, output: Output, function: Function, earlier: Analysis | None = None) -> Analysis:
    """`earlier` is the incremental attempt that this full refresh replaces."""
    plan, env = inputs.plan, inputs.env
    has_new_version = plan.cursor and differs_only_in_case(plan.definition, plan.cursor)
    is_full, is_edited = plan.mode is Mode.FULL, plan.has_new_code or has_new_version
    if not (
        is_full or plan.backfill or _has_work(inputs) or _needs_schema(plan) or is_edited or plan.is_unjudged
    ):
        return Analysis()
    env.sessions.get(plan.definition.table)  # Only a running session knows its time zone for certain.
    if not is_full and (
        obstacle := changed_definition(plan.definition, plan.cursor, env.sessions.time_zone())
    ):
        return Analysis(obstacle=obstacle)
    if is_full:
        _require_rebuildable(inputs, function)
    queries = (earlier and earlier.queries) or QueryReader(
        inputs.reader, plan.definition, inputs.tables, function, plan.cursor
    )
    try:
        found = _analyze(inputs, output, queries)
    except NeedsFallback as needed:
        return Analysis(obstacle=needed.reason, queries=queries)
    edit, is_read_again = found.edit, not is_full and (output.audits or output.partition_expr)
    if edit.add is not None and not edit.is_materialized and is_read_again:
        return replace(found, edit=replace(edit, add=materialize(edit.add)))
    return found


def _require_rebuildable(inputs: Inputs, function: Function) -> None:
    """A function that reads its own target leaves out the stored rows, so a fallback would erase them."""
    plan, definition = inputs.plan, inputs.plan.definition
    is_fallback = plan.reason.cause is not Cause.REFRESH_REQUESTED and plan.has_stored_rows
    if is_fallback and not isinstance(definition.strategy, Auto) and observe(inputs, function).reads_target:
        raise FallbackError(
            f"{definition.table}: {plan.reason.text}. That needs a full refresh, but the function reads its "
            "own target and may leave out the stored rows, so nothing was changed. To keep them, undo the "
            f"change, or move the cursor with `dagster-ips reset {definition.owner} --to <current or "
            f"latest>`. The run tag {FULL_REFRESH_TAG}=true replaces them with the function's result."
        )


def _has_work(inputs: Inputs) -> bool:
    before, after = inputs.watermarks
    return inputs.has_changed_rows or (inputs.plan.definition.strategy.needs_watermark and before != after)


def _needs_schema(plan: Plan) -> bool:
    return (
        plan.layout is None
        or plan.has_new_row_audits
        or any(source.has_new_schema for source in plan.sources)
    )


def _analyze(inputs: Inputs, output: Output, queries: QueryReader) -> Analysis:
    plan = inputs.plan
    judgement = None if isinstance(output.strategy, Auto) else judge_batch(inputs, queries)
    derivation = judgement.derivation if judgement else derive(queries)
    follows_schema = plan.mode is not Mode.FULL and bool(queries.old_schemas)
    target_change: TargetChange | None = None

    def analyze_output(rows: DataFrame) -> T.StructType:
        nonlocal target_change
        if (judgement is None or judgement.is_new) and isinstance(queries.now, NotIncremental):
            queries.require_sources_as_arguments(rows)  # The placeholders could not tell.
        _check(inputs, output, rows, is_derived=derivation is not None)
        is_unaltered = follows_schema and queries.is_proved_unaltered
        target_change = plan_target_change(plan, output, rows.schema, is_unaltered=is_unaltered)
        if follows_schema and queries.alteration:
            text = f"a source's schema change can alter old rows, as {queries.alteration}"
            raise NeedsFallback(Cause.SCHEMA_ALTERS_ROWS, queries.redacted(text))
        return target_change.schema_change.stored_schema

    tables = {} if plan.mode is Mode.FULL else state_tables.by_role(inputs.env.lake, plan.cursor)
    batch_of = partial(make_batch, function=queries.function, analyze=analyze_output, states=tables)
    if derivation:
        derivation.require_usable(inputs)
    was_compared = False
    if plan.mode is not Mode.FULL and plan.cursor:
        depends_on_moment = bool(judgement and judgement.verdict.depends_on_moment)
        stored = StoredRows(inputs, queries, batch_of, derivation is not None, depends_on_moment)
        was_compared = _require_right_rows(stored, judgement, derivation)
    if plan.mode is Mode.NOOP:
        return Analysis(verdict=judgement.verdict if judgement else None)
    batch = batch_of(inputs)
    rewrites.count_rows_once(plan, inputs.sources, derivation.plan if derivation else None, queries.now)
    if plan.backfill and batch.has_changed_lookup:
        require_fixed_partitions(batch, queries.now, output.partition_expr or "")
    if derivation:
        found = _derived(inputs, output, batch, derivation, was_compared=was_compared)
        if isinstance(output.strategy, ApplyChanges) and found.edit.add is not None:
            output.strategy.check_events(batch, found.edit.add)
    else:
        found = Analysis(_declared(inputs, output, batch, judgement))
    if _needs_schema(plan) and target_change is None:
        batch.query({source.name: source.new.limit(0) for source in inputs.sources}, Scope.EMPTY)
    found = replace(found, target_change=target_change, verdict=judgement.verdict if judgement else None)
    return replace(_with_role_edits(inputs, output, batch, tables, found), warnings=batch.warnings)


def _require_right_rows(
    stored: StoredRows, judgement: Judgement | None, derivation: Derivation | None
) -> bool:
    """Raise `NeedsFallback` unless the stored rows can stay. Returns whether they had to be compared."""
    queries = stored.queries
    change = judgement.change if judgement else derivation.change if derivation else None
    if judgement and not (change and change.is_certain):
        require_right_rows(stored, judgement)
    if stored.inputs.plan.mode is Mode.NOOP:  # It would record nothing, and so compare again in each run.
        return False
    was_compared = False
    if change:
        was_compared = stored.inputs.is_exact = stored.require_unchanged(change)
    if not (derivation or was_compared) and queries.hides_effect_of_schemas and not queries.alteration:
        stored.require_same_under_new_schemas()
    return was_compared


def _with_role_edits(
    inputs: Inputs, output: Output, batch: Batch, tables: Mapping[str, TableState], found: Analysis
) -> Analysis:
    """Add the edit of the strategy's state table, and divide the target's among it and the rejected rows."""
    change, edits = found.target_change, []
    columns = change.schema_change.stored_schema if change else None
    if (role := output.strategy.state_role) and not found.derivation:
        if table := tables.get(role):
            edit = found.edit.state or Edit()
            edits.append(StateEdit(table.name, columns or spark_schema(table.schema), edit, table, role))
        elif columns:
            name = state_tables.name_for_role(inputs.env, inputs.plan.definition, role, columns)
            edits.append(
                StateEdit(name, columns, replace(found.edit.state or Edit(), replaces_all=True), None, role)
            )
    rejected = {role: table for role, table in tables.items() if role in row_audits.ROLES}
    if not (rejected or output.row_audits):
        return replace(found, role_edits=edits)
    split = row_audits.RowAudits(inputs, output, batch.target, rejected).split(found.edit, columns)
    return replace(found, edit=split.edit, role_edits=[*edits, *split.state_edits], audits=split.results)


def _edit(inputs: Inputs, output: Output, batch: Batch, strategy: Strategy, *, has_work: bool) -> Edit:
    if inputs.plan.mode is Mode.FULL:
        return strategy.full_refresh(batch)
    if inputs.plan.backfill:
        rewrites.require_backfill_keeps_history(inputs.plan, batch, strategy)
        edit = backfill(batch, strategy, f"({output.partition_expr})", inputs.plan.backfill)
        # The rows from before `start` need their state too.
        return (
            replace(edit, state=strategy.full_refresh(batch).state)
            if batch.is_partial and strategy.state_role
            else edit
        )
    return strategy.increment(batch) if has_work else Edit()


def _declared(inputs: Inputs, output: Output, batch: Batch, judgement: Judgement | None) -> Edit:
    plan, role = inputs.plan, output.strategy.state_role
    lacks_state = role and plan.mode is not Mode.FULL and plan.cursor and batch.state.state is None
    if lacks_state and (plan.is_derived or not batch.is_partial):
        raise NeedsFallback(Cause.STATE_LOST, f"the strategy has no state table of the earlier {role}")
    strategy = output.strategy.with_volatile_columns(judgement.verdict.volatile_columns if judgement else ())
    try:
        return _edit(inputs, output, batch, strategy, has_work=_has_work(inputs))
    except Exception as error:
        computes_keys = judgement and judgement.columns != judgement.verdict.columns
        if inputs.plan.mode is Mode.FULL or not computes_keys or not java_errors.is_from_data(error):
            raise
        text = f"a key's expression failed on rows that the query may not meet ({session.explain(error)})"
    raise NeedsFallback(Cause.QUERY_NOT_INCREMENTAL, redact(text, inputs.env.lake.secrets))


def _derived(
    inputs: Inputs, output: Output, batch: Batch, derivation: Derivation, *, was_compared: bool
) -> Analysis:
    if derivation.plan is None:
        strategy = WholeQuery(output.strategy)
        return Analysis(_edit(inputs, output, batch, strategy, has_work=False), derivation=derivation)
    batch.query.conformed(derivation.plan.output)  # Checks the output before any work is done.
    # An edit can leave the target's rows as they are, and change those of a state table.
    is_stale = inputs.plan.mode is not Mode.FULL and (was_compared or derivation.lacks_state)
    rebuilds_state = is_stale and bool(derivation.plan.states)
    stages = StageRunner(
        inputs, batch, derivation.plan, derivation.state_tables, rebuilds_state=rebuilds_state
    )
    has_work = inputs.has_changed_rows or not (inputs.plan.cursor and inputs.plan.cursor.query)
    if rebuilds_state:
        edit = stages.increment()  # It brings every row up to date, so it is any backfill too.
    else:
        edit = _edit(
            inputs, output, batch, stages.as_strategy(), has_work=has_work or derivation.follows_schema
        )
    state_edits = (stages.state_edits or None) if derivation.plan.states else []
    return Analysis(edit, derivation=derivation, state_edits=state_edits, estimate=stages.estimate_text)


def make_batch(
    inputs: Inputs,
    function: Function,
    analyze: Callable[[DataFrame], T.StructType],
    states: Mapping[str, TableState],
) -> Batch:
    """What a strategy is given. `analyze` is as for `Query`, and `states` has state tables by their role."""
    plan, table, strategy = inputs.plan, inputs.plan.definition.table, inputs.plan.definition.strategy
    rejected = [states[role] for role in row_audits.ROLES if role in states]

    def call(slices: Mapping[str, DataFrame], scope: Scope) -> DataFrame:
        return strategy.with_own_columns(
            table, require_frame(table, function(inputs.arguments(slices, scope)))
        )

    return Batch(
        table=table,
        sources=inputs.sources,
        query=Query(table, call, analyze, keeps_seeds=plan.mode is Mode.FULL),
        target=Target(inputs.env.lake, plan.target, inputs.reader.at, rejected),
        state=Target(inputs.env.lake, states.get(strategy.state_role or ""), inputs.reader.at),
        tuning=inputs.env.tuning,
        watermarks=inputs.watermarks,
        is_partial=plan.definition.is_partial,
        has_changed_lookup=any(lookup.has_changed for lookup in inputs.lookup_positions.values()),
    )


def _check(inputs: Inputs, output: Output, rows: DataFrame, *, is_derived: bool) -> None:
    """Raise if the definition does not fit the function's output or the sources."""
    output_fields(inputs.plan.definition.table, rows.schema)
    output.strategy.check(inputs.plan.definition.table, [] if is_derived else inputs.sources, rows)
    for source in inputs.sources:
        for expression in source.columns.values():
            type_of(source.new, expression)
    if output.partition_expr:
        type_of(rows, output.partition_expr)
    for name, (_, after) in inputs.positions.items():
        if output.strategy.needs_watermark and not after.has_watermark and after.snapshot is not None:
            raise StrategyError(
                f"{after.table}: complete_only waits for a watermark, and the source {name!r} has none. Give "
                "it, or the sources of the asset that fills it, Source(event_time=...)."
            )
