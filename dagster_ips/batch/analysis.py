"""Call the function and work out what a batch would do to its target. No source or target is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.decision import Mode, Plan, changed_definition, differs_only_in_case
from dagster_ips.batch.declared import judge_batch, require_right_rows
from dagster_ips.batch.definition import Output
from dagster_ips.batch.derivation import Derivation, derive
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.query_reader import QueryReader
from dagster_ips.batch.stage_runner import StageRunner
from dagster_ips.batch.state_tables import StateEdit
from dagster_ips.batch.target_change import TargetChange, plan_target_change
from dagster_ips.batch.verdict import Judgement
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.fingerprint import Verdict
from dagster_ips.iceberg.lake import redact
from dagster_ips.query import java_errors
from dagster_ips.query.query import Query, Scope
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental, Reason
from dagster_ips.spark import session
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.target import Target
from dagster_ips.spark.types import type_of
from dagster_ips.strategies.auto import Auto, WholeQuery
from dagster_ips.strategies.backfill import backfill
from dagster_ips.strategies.base import Strategy
from dagster_ips.strategies.batch import Batch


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


def _has_work(inputs: Inputs) -> bool:
    before, after = inputs.watermarks
    return inputs.has_changed_rows or (inputs.plan.definition.strategy.needs_watermark and before != after)


def _needs_schema(plan: Plan) -> bool:
    return plan.layout is None or any(source.has_new_schema for source in plan.sources)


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

    batch = make_batch(inputs, queries.function, analyze_output)
    if judgement:
        require_right_rows(inputs, queries, judgement, batch)
    if plan.mode is Mode.NOOP:
        return Analysis(verdict=judgement.verdict if judgement else None)
    if derivation:
        found = _derived(inputs, output, batch, derivation)
    else:
        found = Analysis(_declared(inputs, output, batch, judgement))
    if _needs_schema(plan) and target_change is None:
        batch.query({source.name: source.new.limit(0) for source in inputs.sources}, Scope.EMPTY)
    return replace(found, target_change=target_change, verdict=judgement.verdict if judgement else None)


def _edit(inputs: Inputs, output: Output, batch: Batch, strategy: Strategy, *, has_work: bool) -> Edit:
    if inputs.plan.mode is Mode.FULL:
        return Edit(add=strategy.whole(batch), is_materialized=False, replaces_all=True)
    if inputs.plan.backfill:
        return backfill(batch, strategy, f"({output.partition_expr})", inputs.plan.backfill)
    return strategy.increment(batch) if has_work else Edit()


def _declared(inputs: Inputs, output: Output, batch: Batch, judgement: Judgement | None) -> Edit:
    try:
        return _edit(inputs, output, batch, output.strategy, has_work=_has_work(inputs))
    except Exception as error:
        computes_keys = judgement and judgement.columns != judgement.verdict.columns
        if inputs.plan.mode is Mode.FULL or not computes_keys or not java_errors.is_from_data(error):
            raise
        text = f"a key's expression failed on rows that the query may not meet ({session.explain(error)})"
    raise NeedsFallback(Cause.QUERY_NOT_INCREMENTAL, redact(text, inputs.env.lake.secrets))


def _derived(inputs: Inputs, output: Output, batch: Batch, derivation: Derivation) -> Analysis:
    derivation.require_usable(inputs)
    if derivation.plan is None:
        strategy = WholeQuery(output.strategy)
        return Analysis(_edit(inputs, output, batch, strategy, has_work=False), derivation=derivation)
    batch.query.conformed(derivation.plan.output)  # Checks the output before any work is done.
    stages = StageRunner(inputs, batch, derivation.plan, derivation.state_tables)
    has_work = inputs.has_changed_rows or not (inputs.plan.cursor and inputs.plan.cursor.query)
    edit = _edit(inputs, output, batch, stages.as_strategy(), has_work=has_work or derivation.follows_schema)
    return Analysis(
        edit, derivation=derivation, state_edits=stages.state_edits or None, estimate=stages.estimate_text
    )


def make_batch(inputs: Inputs, function: Function, analyze: Callable[[DataFrame], T.StructType]) -> Batch:
    """What a strategy is given. `analyze` is as for `Query`."""
    plan, table = inputs.plan, inputs.plan.definition.table
    return Batch(
        table=table,
        sources=inputs.sources,
        query=Query(table, lambda slices, scope: function(inputs.arguments(slices, scope)), analyze),
        target=Target(inputs.env.lake, plan.target, inputs.reader.at),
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
