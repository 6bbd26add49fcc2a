"""Compare a target with the function over its whole sources, as they were at the committed cursors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch import state_tables
from dagster_ips.batch.analysis import make_batch
from dagster_ips.batch.decision import Plan, changed_definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.pending import SourceSpan, owned_fields
from dagster_ips.batch.reading import Reader
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor as cursors, schema
from dagster_ips.iceberg.history import COMPACTION
from dagster_ips.operations.verify.comparison import Difference, compare
from dagster_ips.query.pushdown_barrier import safe_to_filter
from dagster_ips.spark import sql
from dagster_ips.spark.partitions import Partitions
from dagster_ips.strategies.auto import Auto
from dagster_ips.strategies.merge_aggregates import MergeAggregates
from dagster_ips.strategies.recompute_range import RecomputeRange


def compare_with_target(
    env: Environment,
    plan: Plan,
    function: Function,
    partitions: Partitions | None,
    *,
    samples: int,
    progress: Callable[[str], None],
) -> Difference:
    """Recompute and compare. The rows and the cursors both come from `plan.target`, so they match."""
    definition, target, table = plan.definition, plan.target, plan.definition.table
    assert target and plan.cursor and definition.output
    at_cursors = replace(plan, sources=tuple(_at_cursor(table, source) for source in plan.sources))
    with env.translating_errors(table), Reader(env, definition.owner, table) as reader:
        progress("starting Spark")
        stored = reader.at(target, target.head)
        types = {field.name.lower(): field.dataType for field in stored.schema.fields}

        def in_stored_types(output: DataFrame) -> T.StructType:
            definition.strategy.check(table, inputs.sources, output)
            fields = output.schema.fields
            return T.StructType(
                [T.StructField(f.name, types.get(f.name.lower(), f.dataType)) for f in fields]
            )

        progress("calling the function on the whole sources")
        inputs = Inputs(reader, at_cursors)
        batch = replace(
            make_batch(inputs, function, in_stored_types), watermarks=(plan.cursor.watermark,) * 2
        )
        expected = definition.strategy.whole(batch)
        if partitions:
            expression = f"({definition.output.partition_expr})"
            where = partitions.condition(expected, expression)
            partitions.check_values(table, stored, expression)
            expected, stored = safe_to_filter(expected).where(where), stored.where(where)
        shared = [name for name in expected.columns if name.lower() in types]
        columns = [sql.column(name).alias(name) for name in shared]
        progress("comparing rows")
        difference = compare(
            stored.select(*columns), expected.select(*columns), summed=_summed(plan, shared), samples=samples
        )
    if any(source.has_new_schema for source in plan.sources):
        return difference
    owned = schema.columns(owned_fields(target, plan.layout) or {})
    return replace(
        difference,
        missing_columns=tuple(name for name in expected.columns if name not in shared),
        extra_columns=tuple(name for name in owned if name.lower() not in map(str.lower, expected.columns)),
    )


def _at_cursor(table: str, source: SourceSpan) -> SourceSpan:
    if source.position is None or source.lost_position:
        raise IPSError(f"{table}: it cannot be verified, as {source.lost_position}. Run the asset first.")
    at = source.position.snapshot
    return replace(source, from_snapshot=at, to_snapshot=at, goal=at)


def _summed(plan: Plan, columns: list[str]) -> list[str]:
    """The columns that may hold sums. A function of single rows gives the same digits every time."""
    strategy = plan.definition.strategy
    if isinstance(strategy, MergeAggregates):
        return [name for name in columns if name.lower() in map(str.lower, strategy.sum)]
    return columns if strategy.recomputes or isinstance(strategy, Auto) else []


def exceptions(env: Environment, plan: Plan) -> Iterator[str]:
    """The reasons, other than a fault, for which this target may differ from the whole result."""
    definition, strategy = plan.definition, plan.definition.strategy
    for name, lookup in definition.lookups.items():
        yield f"The lookup {name} ({lookup.table}) is read as it is now; its changes rewrite no stored row."
    for name, source in definition.sources.items():
        if source.start != "full":
            yield f"The source {name} has start={source.start}, so older rows are left to backfills."
        if source.ignores_deletes:
            yield f"The source {name} has deletes='ignore', so rows removed from it stay in the target."
    if isinstance(strategy, RecomputeRange) and strategy.complete_only:
        yield "complete_only holds back grains that the watermark has not passed, so they are not expected."
    if outside := _outside_writes(plan):
        yield f"Snapshots {outside} changed the target's rows from outside."
    if reason := changed_definition(definition, plan.cursor, env.sessions.time_zone()):
        yield f"Since the last run {reason.text}."
    if plan.has_new_code:
        yield "The function was edited since the last run."
    for name in state_tables.lost(env.lake, definition.owner, plan.cursor):
        yield f"The state table {name} is lost, so the next batch needs a full refresh."
    for source_plan in plan.sources:
        if source_plan.has_new_schema:
            yield f"{source_plan.table.name} has a new schema, so only shared columns are compared."


def _outside_writes(plan: Plan) -> list[int]:
    """The snapshots by which others changed the target since its last full refresh, unless expired."""
    target, key = plan.target, cursors.PREFIX + plan.definition.owner
    if target is None:
        return []
    inside = cursors.half_batches(target)
    found = [snapshot for snapshot in plan.stored.outside_writes if snapshot not in inside]
    since: list[int] = []
    for snapshot in target.ancestors(plan.stored.snapshot):
        if key in snapshot.summary:
            found, since = [*found, *since], []
            if snapshot.count("total-records") == snapshot.count("added-records"):
                break  # A full refresh: nothing older is left.
        elif (
            snapshot.operation != COMPACTION and snapshot.id not in inside and cursors.changes_files(snapshot)
        ):
            since.append(snapshot.id)
    return found
