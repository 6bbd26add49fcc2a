"""Give the engine one batch's tables, and a way to call the user's function on them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.inputs import Function, Inputs
from dagster_ips.batch.compute import row_audits
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.inputs.function_input import FunctionInput
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.calls import Scope, require_frame
from dagster_ips.query.read.repeatability import with_new_seeds
from dagster_ips.spark.target import Target


def tables_by_role(inputs: Inputs, states: Mapping[str, TableState]) -> dict[str, TableState]:
    """The state tables that belong to no stage: a strategy's own, and those of rejected rows."""
    positions = inputs.plan.cursor.states if inputs.plan.cursor else {}
    return {role: table for name, table in states.items() if (role := positions[name].role)}


def make_batch(
    inputs: Inputs,
    states: Mapping[str, TableState],
    volatile_columns: Collection[str] = (),
    *,
    has_earlier_rows: bool = False,
) -> Batch:
    """`states` has the cursor's state tables by name."""
    plan, lake, by_role = inputs.plan, inputs.env.lake, tables_by_role(inputs, states)
    rejected = [by_role[role] for role in row_audits.ROLES if role in by_role]
    return Batch(
        table=plan.definition.table,
        sources=inputs.sources,
        target=Target(lake, plan.target, inputs.reader.at, rejected),
        state=Target(lake, by_role.get(plan.definition.strategy.state_role or ""), inputs.reader.at),
        tuning=inputs.env.tuning,
        watermarks=inputs.watermarks,
        is_partial=plan.definition.is_partial,
        has_changed_lookup=inputs.has_changed_lookup,
        has_earlier_rows=has_earlier_rows,
        volatile_columns=frozenset(map(str.lower, volatile_columns)),
    )


def function_input(
    inputs: Inputs, batch: Batch, function: Function, conform: Callable[[DataFrame], DataFrame]
) -> FunctionInput:
    """`conform` casts each of the function's results to the types in which it is stored."""
    table, strategy = batch.table, inputs.plan.definition.strategy

    def call(slices: Mapping[str, DataFrame], scope: Scope) -> DataFrame:
        output = require_frame(table, function(inputs.arguments(slices, scope)))
        output = conform(strategy.with_own_columns(table, output))
        # Only the result that replaces the whole target may use the function's own seeds.
        return output if inputs.plan.mode is Mode.FULL else with_new_seeds(output)

    return FunctionInput(batch, call, sources_have_keys=bool(strategy.recomputed_by))
