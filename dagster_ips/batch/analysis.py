"""Call the function and work out what a batch would do to its target. No source or target is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.decision import Mode, changed_definition
from dagster_ips.batch.definition import Output
from dagster_ips.batch.derivation import Derivation, derive
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.stage_runner import StageRunner
from dagster_ips.batch.state_tables import StateEdit
from dagster_ips.batch.target_change import TargetChange, plan_target_change
from dagster_ips.errors import StrategyError
from dagster_ips.query.query import Query, Scope
from dagster_ips.reasons import NeedsFallback, Reason
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.target import Target
from dagster_ips.spark.types import type_of
from dagster_ips.strategies.auto import Auto
from dagster_ips.strategies.backfill import backfill
from dagster_ips.strategies.base import Strategy
from dagster_ips.strategies.batch import Batch


@dataclass(frozen=True)
class Analysis:
    edit: Edit = field(default_factory=Edit)
    target_change: TargetChange | None = None
    """`None` if the function did not need to be called."""
    obstacle: Reason | None = None
    """Why the batch cannot be incremental. The rest is then empty, but for `derivation`."""
    derivation: Derivation | None = None
    """Under `Auto`, what reading the query gave."""
    state_edits: Sequence[StateEdit] | None = None
    """One for each state table of the derived plan, or `None` if the cursor's stay as they are."""
    estimate: str | None = None


def analyze(inputs: Inputs, output: Output, function: Function, earlier: Analysis | None = None) -> Analysis:
    """`earlier` is the incremental attempt that this full refresh replaces."""
    plan, strategy, env = inputs.plan, output.strategy, inputs.env
    before, after = inputs.watermarks
    has_work = inputs.has_changed_rows or (strategy.needs_watermark and before != after)
    needs_schema = plan.layout is None or any(s.has_new_schema for s in plan.sources)
    is_full = plan.mode is Mode.FULL
    if not (is_full or plan.backfill or has_work or needs_schema or plan.has_new_code):
        return Analysis()
    env.sessions.get(plan.definition.table)  # Only a running session knows its time zone for certain.
    if not is_full and (
        obstacle := changed_definition(plan.definition, plan.cursor, env.sessions.time_zone())
    ):
        return Analysis(obstacle=obstacle)
    target_change: TargetChange | None = None

    def analyze_output(rows: DataFrame) -> T.StructType:
        nonlocal target_change
        _check(inputs, output, rows)
        target_change = plan_target_change(plan, output, rows.schema)
        return target_change.schema_change.stored_schema

    batch, found = make_batch(inputs, function, analyze_output), Analysis()
    try:
        if isinstance(strategy, Auto):
            known = earlier and earlier.derivation
            found = Analysis(
                derivation=known
                or derive(inputs.reader, plan.definition, inputs.tables, function, plan.cursor)
            )
            found = _automatic(inputs, output, batch, found)
        else:
            found = Analysis(_edit(inputs, output, batch, strategy, has_work=has_work))
        if needs_schema and target_change is None:
            batch.query({source.name: source.new.limit(0) for source in inputs.sources}, Scope.EMPTY)
    except NeedsFallback as needed:
        return Analysis(obstacle=needed.reason, derivation=found.derivation)
    edit, is_read_again = found.edit, not is_full and (output.audits or output.partition_expr)
    if edit.add is not None and not edit.is_materialized and is_read_again:
        edit = replace(edit, add=materialize(edit.add))
    return replace(found, edit=edit, target_change=target_change)


def _edit(inputs: Inputs, output: Output, batch: Batch, strategy: Strategy, *, has_work: bool) -> Edit:
    if inputs.plan.mode is Mode.FULL:
        return Edit(add=strategy.whole(batch), is_materialized=False, replaces_all=True)
    if inputs.plan.backfill:
        return backfill(batch, strategy, f"({output.partition_expr})", inputs.plan.backfill)
    return strategy.increment(batch) if has_work else Edit()


def _automatic(inputs: Inputs, output: Output, batch: Batch, found: Analysis) -> Analysis:
    derivation = found.derivation
    assert derivation
    derivation.require_usable(inputs)
    if derivation.plan is None:
        return replace(found, edit=_edit(inputs, output, batch, output.strategy, has_work=False))
    batch.query.conformed(derivation.plan.output)  # Checks the output before any work is done.
    stages = StageRunner(inputs, batch, derivation.plan, derivation.state_tables)
    has_work = inputs.has_changed_rows or inputs.plan.cursor is None
    edit = _edit(inputs, output, batch, stages.as_strategy(), has_work=has_work)
    return replace(found, edit=edit, state_edits=stages.state_edits or None, estimate=stages.estimate_text)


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


def _check(inputs: Inputs, output: Output, rows: DataFrame) -> None:
    """Raise if the definition does not fit the function's output or the sources."""
    output_fields(inputs.plan.definition.table, rows.schema)
    output.strategy.check(inputs.plan.definition.table, inputs.sources, rows)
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
