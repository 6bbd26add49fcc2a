"""Call the function and work out what a batch would do to its target. No source or target is written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.decision import Mode, changed_definition
from dagster_ips.batch.definition import Output
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.target_change import TargetChange, plan_target_change
from dagster_ips.errors import StrategyError
from dagster_ips.query.query import Query, Scope
from dagster_ips.reasons import NeedsFallback, Reason
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.target import Target
from dagster_ips.spark.types import type_of
from dagster_ips.strategies.backfill import backfill
from dagster_ips.strategies.batch import Batch


@dataclass(frozen=True)
class Analysis:
    edit: Edit = field(default_factory=Edit)
    target_change: TargetChange | None = None
    """`None` if the function did not need to be called."""
    obstacle: Reason | None = None
    """Why the batch cannot be incremental. The rest is then empty."""


def analyze(inputs: Inputs, output: Output, function: Function) -> Analysis:
    plan, strategy, env = inputs.plan, output.strategy, inputs.env
    before, after = inputs.watermarks
    has_work = inputs.has_changed_rows or (strategy.needs_watermark and before != after)
    needs_schema = plan.layout is None or any(s.has_new_schema for s in plan.sources)
    is_full = plan.mode is Mode.FULL
    if not (is_full or plan.backfill or has_work or needs_schema):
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

    batch, edit = make_batch(inputs, function, analyze_output), Edit()
    try:
        if is_full:
            edit = Edit(add=strategy.whole(batch), is_materialized=False, replaces_all=True)
        elif plan.backfill:
            edit = backfill(batch, strategy, f"({output.partition_expr})", plan.backfill)
        elif has_work:
            edit = strategy.increment(batch)
        if needs_schema and target_change is None:
            batch.query({source.name: source.new.limit(0) for source in inputs.sources}, Scope.EMPTY)
    except NeedsFallback as needed:
        return Analysis(obstacle=needed.reason)
    is_read_again = not is_full and (output.audits or output.partition_expr)
    if edit.add is not None and not edit.is_materialized and is_read_again:
        edit = replace(edit, add=materialize(edit.add))
    return Analysis(edit, target_change)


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
