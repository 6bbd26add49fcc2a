"""Compare a target with the function over its whole sources, as they were at the committed cursors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Function, Inputs
from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compute import row_audits
from dagster_ips.batch.compute.engine_setup import function_input, make_batch
from dagster_ips.batch.decide.decision import Plan, changed_definition
from dagster_ips.batch.decide.outside_changes import outside_writes, owned_fields
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.frozen.region import Region
from dagster_ips.batch.state import state_tables
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.merge_aggregates import MergeAggregates
from dagster_ips.engine.strategies.recompute_range import RecomputeRange
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.operations.verify.key_sample import KeySample, draw
from dagster_ips.operations.verify.options import Options
from dagster_ips.query.calls import Scope
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import sql
from dagster_ips.spark.comparison import Difference, compare
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.rows import conform


@dataclass(frozen=True)
class Comparison:
    difference: Difference
    ignored_columns: tuple[str, ...]
    sample: KeySample | None


def compare_with_target(
    env: Environment,
    plan: Plan,
    function: Function,
    options: Options,
    partitions: Partitions | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Recompute and compare. The rows and the cursors both come from `plan.target`, so they match."""
    definition, target, table = plan.definition, plan.target, plan.definition.table
    assert target and plan.cursor and definition.output
    at_cursors = replace(plan, sources=tuple(_at_cursor(table, source) for source in plan.sources))
    with env.translating_errors(table), TableReader(env, definition.owner, table) as reader:
        progress("starting Spark")
        stored = reader.at(target, target.head)
        types = {field.name.lower(): field.dataType for field in stored.schema.fields}

        def in_stored_types(output: DataFrame) -> DataFrame:
            definition.strategy.check(table, output)
            fields = (
                T.StructField(f.name, types.get(f.name.lower(), f.dataType)) for f in output.schema.fields
            )
            return conform(output, T.StructType(list(fields)))

        inputs = Inputs(reader, at_cursors)
        instant = plan.cursor.clock.instant if plan.cursor.clock else plan.clock
        queries = QueryReader(reader, definition, inputs.tables, function, None, instant)
        batch = replace(make_batch(inputs, {}), watermarks=(plan.cursor.watermark,) * 2)
        query = function_input(inputs, batch, queries.function_at(instant), in_stored_types)
        named, sample = _named_columns(table, stored, options.ignore), None
        if options.sample_keys:
            progress("drawing keys")
            volatile = queries.volatile_columns()
            sample = draw(
                inputs, queries, stored, options.sample_keys, options.seed or 0, [*named, *volatile]
            )
        progress(f"calling the function on the {'sample' if sample else 'whole sources'}")
        # A truncate affects every key, so a feed with truncates is sampled only after it is applied.
        early = None if getattr(definition.strategy, "truncate_when", None) else sample
        output = query.call({s.name: early.slice(s) if early else s.new for s in inputs.sources}, Scope.WHOLE)
        stamps = plan.query.volatile_columns if plan.query else []
        volatile = list(
            dict.fromkeys([*queries.volatile_columns(output), *(n for n in stamps if n in output.columns)])
        )
        batch = replace(batch, volatile_columns=frozenset(map(str.lower, volatile)))
        expected = definition.strategy.writer(batch, query).finish(
            early.restrict(output) if early else output
        )
        if sample and not early:
            expected = sample.restrict(expected)
        if definition.output.row_audits:
            expected = safe_to_filter(expected).where(row_audits.passes(definition.output.row_audits))
        stored = sample.restrict(stored) if sample else stored
        if region := Region.at_cursor(table, plan.cursor, stored):
            expected, stored = safe_to_filter(expected).where(region.live), stored.where(region.live)
        if partitions:
            expression = f"({definition.output.partition_expr})"
            where = partitions.condition(expected, expression)
            partitions.check_values(table, stored, expression)
            expected, stored = safe_to_filter(expected).where(where), stored.where(where)
        unwanted = {name.lower() for name in (*named, *volatile)}
        shared = [name for name in expected.columns if name.lower() in types]
        ignored = tuple(name for name in shared if name.lower() in unwanted)
        columns = [sql.column(name).alias(name) for name in shared]
        progress("comparing rows")
        difference = compare(
            stored.select(*columns),
            expected.select(*columns),
            summed=shared if options.tolerance else _summed(plan, queries.now, shared),
            ignored=ignored,
            tolerance=options.tolerance,
            samples=options.samples,
        )
    if not any(source.has_new_schema for source in plan.sources):
        owned = schema.columns(owned_fields(target, plan.layout) or {})
        difference = replace(
            difference,
            missing_columns=tuple(name for name in expected.columns if name not in shared),
            extra_columns=tuple(n for n in owned if n.lower() not in map(str.lower, expected.columns)),
        )
    return Comparison(difference, ignored, sample)


def _named_columns(table: str, stored: DataFrame, names: Sequence[str]) -> list[str]:
    known = {name.lower(): name for name in stored.columns}
    if unknown := [name for name in names if name.strip().lower() not in known]:
        raise IPSError(f"{table}: it has no column {unknown} to ignore. Use one of {stored.columns}.")
    found = [known[name.strip().lower()] for name in names]
    if set(found) == set(stored.columns):
        raise IPSError(f"{table}: with all its columns ignored there is nothing to compare. Ignore fewer.")
    return found


def _at_cursor(table: str, source: SourceSpan) -> SourceSpan:
    if source.position is None or source.lost_position:
        raise IPSError(f"{table}: it cannot be verified, as {source.lost_position}. Run the asset first.")
    at = source.position.snapshot
    return replace(source, from_snapshot=at, to_snapshot=at, goal=at)


def _summed(plan: Plan, query: ParsedQuery | NotIncremental, columns: list[str]) -> list[str]:
    """The columns that may hold sums, whose rounding depends on row order. A row-wise query has none."""
    strategy = plan.definition.strategy
    if isinstance(query, ParsedQuery) and not query.root.is_row_wise:
        return columns
    if isinstance(strategy, MergeAggregates):
        return [name for name in columns if name.lower() in map(str.lower, strategy.sum)]
    return columns if strategy.recomputed_by or isinstance(strategy, Auto) else []


def exceptions(env: Environment, plan: Plan) -> Iterator[str]:
    """The reasons, other than a bug, why this target may differ from the function's result."""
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
    if outside := outside_writes(plan):
        yield f"Snapshots {outside} changed the target's rows from outside."
    if reason := changed_definition(definition, plan.cursor, env.sessions.time_zone()):
        yield f"Since the last run {reason.text}."
    for audit in definition.output.row_audits if definition.output else ():
        yield (
            f"Rows that fail the audit {audit.name} today are not expected, but a run audits each row only "
            "when it is written."
        )
    if plan.has_new_code:
        yield "The function was edited since the last run."
    for name in state_tables.lost(env.lake, plan.cursor):
        yield f"The state table {name} is lost, so the next batch needs a full refresh."
    for source_plan in plan.sources:
        if source_plan.has_new_schema:
            yield f"{source_plan.table.name} has a new schema, so only shared columns are compared."
