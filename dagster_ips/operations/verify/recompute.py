"""Compare a target with the function over its whole sources, as they were at the committed cursors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.environment import Environment
from dagster_ips.batch.plan import Plan, SourcePlan, changed_definition
from dagster_ips.batch.reading import Reader
from dagster_ips.batch.work import Computation, Function
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor as cursors
from dagster_ips.iceberg.history import COMPACTION
from dagster_ips.operations.verify.comparison import Difference, compare
from dagster_ips.query.pushdown import safe_to_filter
from dagster_ips.spark import sql
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.types import kind_of, type_of
from dagster_ips.strategies.merge_aggregates import MergeAggregates
from dagster_ips.strategies.recompute_range import RecomputeRange


@dataclass(frozen=True)
class Comparison:
    difference: Difference
    missing_columns: tuple[str, ...]
    """In the function's output, and not in the target. Rows are compared without them."""
    extra_columns: tuple[str, ...]
    """Published by the asset, and no longer in the function's output."""


class _Whole(Computation):
    """The work of a full refresh at the cursors, with nothing staged."""

    columns: tuple[str, ...] = ()
    """All that the function gave."""

    @property
    def watermarks(self) -> tuple[int | None, int | None]:
        mark = self.plan.cursor.watermark if self.plan.cursor else None
        return mark, mark

    @cached_property
    def stored(self) -> DataFrame:
        assert self.plan.target is not None
        return self.reader.at(self.plan.target, self.plan.target.head)

    def call(self, slices: Mapping[str, DataFrame], *, is_whole: bool = False) -> DataFrame:
        output = self.output(slices, is_whole=is_whole)
        self.definition.strategy.check(self, output)
        self.columns = tuple(output.columns)
        types = {field.name.lower(): field.dataType for field in self.stored.schema.fields}
        fields = [T.StructField(f.name, types.get(f.name.lower(), f.dataType)) for f in output.schema.fields]
        wanted = T.StructType(fields)
        return output if wanted.simpleString() == output.schema.simpleString() else output.to(wanted)


def verify(
    env: Environment,
    plan: Plan,
    function: Function,
    partitions: Partitions | None,
    *,
    samples: int,
    progress: Callable[[str], None],
) -> Comparison:
    """`plan` holds one reading of the target, so its rows and its cursors belong together."""
    definition = plan.definition
    at_cursors = replace(plan, mode="incremental", sources=tuple(_at_cursor(plan, s) for s in plan.sources))
    with env.translating_errors(definition.table), Reader(env, definition.owner, definition.table) as reader:
        progress("starting Spark")
        env.sessions.get(definition.table)
        progress("calling the function on the whole sources")
        work = _Whole(reader, at_cursors, function)
        expected, stored = definition.strategy.whole(work), work.stored
        if partitions:
            expression = f"({definition.partition_expr})"
            where = partitions.condition(expression, kind_of(type_of(expected, expression)))
            partitions.check_values(definition.table, stored, expression)
            expected, stored = safe_to_filter(expected).where(where), stored.where(where)
        held, given = ({name.lower() for name in names} for names in (stored.columns, work.columns))
        shared = [name for name in work.columns if name.lower() in held]
        columns = [sql.column(name).alias(name) for name in shared]
        progress("comparing rows")
        difference = compare(
            stored.select(*columns), expected.select(*columns), summed=_summed(plan, shared), samples=samples
        )
    if any(source.has_new_schema for source in plan.sources):
        return Comparison(difference, (), ())
    owned = [path[0] for path in plan.owned_fields() or () if len(path) == 1]
    return Comparison(
        difference,
        tuple(name for name in work.columns if name not in shared),
        tuple(name for name in owned if name.lower() not in given),
    )


def _at_cursor(plan: Plan, source: SourcePlan) -> SourcePlan:
    position, table = source.position, source.table
    if position is None or position.uuid != table.uuid:
        cause = f"its cursor is not on the table that is now {table.name}"
    elif position.snapshot is not None and position.snapshot not in table.snapshots:
        cause = f"snapshot {position.snapshot} of {table.name}, its cursor, has expired"
    else:
        at = position.snapshot
        return replace(source, from_snapshot=at, to_snapshot=at, goal=at)
    raise IPSError(f"{plan.definition.table}: it cannot be verified, as {cause}. Run the asset first.")


def _summed(plan: Plan, columns: list[str]) -> list[str]:
    """The columns that may hold sums. A function of single rows gives the same digits every time."""
    strategy = plan.definition.strategy
    if isinstance(strategy, MergeAggregates):
        return [name for name in columns if name.lower() in map(str.lower, strategy.sum)]
    return columns if strategy.recomputes else []


def exceptions(plan: Plan, time_zone: str | None) -> Iterator[str]:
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
    if cause := changed_definition(plan, time_zone):
        yield f"Since the last run {cause}."
    for source_plan in plan.sources:
        if source_plan.has_new_schema:
            yield f"{source_plan.table.name} has a new schema, so only shared columns are compared."


def _outside_writes(plan: Plan) -> list[int]:
    """Also those that later batches were published on top of, as far as history is kept."""
    target, key = plan.target, cursors.PREFIX + plan.definition.owner
    if target is None:
        return []
    inside = cursors.half_batches(target)
    found = [snapshot for snapshot in plan.found.outside_writes if snapshot not in inside]
    since: list[int] = []
    for snapshot in target.ancestors(plan.found.snapshot):
        if key in snapshot.summary:
            found, since = [*found, *since], []
            if snapshot.count("total-records") == snapshot.count("added-records"):
                break  # A full refresh: nothing older is left.
        elif (
            snapshot.operation != COMPACTION and snapshot.id not in inside and cursors.changes_files(snapshot)
        ):
            since.append(snapshot.id)
    return found
