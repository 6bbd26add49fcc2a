"""Derive the plan that maintains a target: from the query, and from what its strategy says the target is."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.jvm.catalyst import Expression, function_of
from dagster_ips.query.plan.derived_plan import DerivedPlan, require_derivable
from dagster_ips.query.plan.lineage import below, key_origins
from dagster_ips.query.plan.stages import Method, Stage, cut_into_stages
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import Aggregate, Grouped, Operator, RowWise
from dagster_ips.query.read.optimizer import planning_settings
from dagster_ips.query.read.parsing import ParsedQuery, unreadable_on_error
from dagster_ips.query.read.repeatability import drawn_columns, is_change_exact
from dagster_ips.query.read.volatility import has_volatile_rows
from dagster_ips.reasons import NeverIncremental, NotIncremental
from dagster_ips.spark import sql


def derive_plan(
    query: ParsedQuery,
    strategy: Strategy,
    lookups: Set[str] = frozenset(),
    *,
    keeps_stored_rows: bool = False,
) -> DerivedPlan:
    """The plan for a query whose output has passed `strategy.check`.

    Args:
        query: The function's query.
        strategy: The asset's.
        lookups: The names of the tables whose changes are not followed.
        keeps_stored_rows: Whether the target has rows that the function would not give, as after adoption.
            A strategy that recomputes then replaces only the changed keys, and needs no state table.

    Raises:
        NotIncremental: If no plan can be proved right.
    """
    with unreadable_on_error(), planning_settings(query.root.catalyst):
        require_derivable(query.root, allows_stale_values=not isinstance(strategy, Auto))
        if isinstance(strategy, MergeRows):
            stages = _for_merge_rows(query, strategy, lookups)
        elif isinstance(strategy, ApplyChanges):
            stages = _for_change_feed(query, strategy, lookups)
        elif strategy.recomputed_by and (keeps_stored_rows or strategy.needs_watermark):
            stages = [_recomputing_stage(query, strategy.recomputed_by, lookups)]
        else:
            stages = cut_into_stages(query.root)
    return DerivedPlan(query.root, stages, query.output)


def _for_merge_rows(query: ParsedQuery, strategy: MergeRows, lookups: Set[str]) -> list[Stage]:
    root = query.root
    if any(isinstance(node, Grouped) for node in root.walk()):
        stages, keys = cut_into_stages(root), {column.id for column in _columns(query, strategy.keys)}
        has_unique_keys = stages[-1].method in (Method.MERGE, Method.LATEST)
        if has_unique_keys and all(root.output[i].id in keys for i in stages[-1].keys):
            return stages  # The query gives one row for each key by itself.
    if strategy.latest_by:
        root = _without_deduplication(root, _columns(query, [*strategy.keys, *strategy.latest_by]))
    return cut_into_stages(root, has_own_writer=True, lookups=lookups)


def _for_change_feed(query: ParsedQuery, strategy: ApplyChanges, lookups: Set[str]) -> list[Stage]:
    if strategy.conditions:
        any_holds = sql.any_of(f"({condition}\n)" for condition in strategy.conditions.values())
        if has_volatile_rows(query.then(lambda events: events.where(any_holds)).root):
            raise NeverIncremental("a condition of ApplyChanges uses the clock or a random value")
    root = _without_deduplication(query.root, _columns(query, [*strategy.keys, *strategy.sequence_by]))
    return cut_into_stages(root, has_own_writer=True, lookups=lookups)


def _without_deduplication(root: Operator, event: Sequence[Expression]) -> Operator:
    """The query without a last `distinct` or `dropDuplicates` that only drops repeats of the same event.

    The writer keeps one row of each event anyway. The query's own step would read old source rows.
    """

    def rebuilt(node: Operator) -> Operator:
        if isinstance(node, RowWise):
            return replace(node, children=(rebuilt(node.children[0]),))
        if not isinstance(node, Aggregate) or len(node.keys[0]) < len(node.groups):
            return node
        picks, groups = list(map(function_of, node.measures)), {column.id for column in node.groups}
        if any(pick.kind != "First" or pick.java.ignoreNulls() for pick in picks):
            return node
        if any(measure.java.filter().isDefined() for measure in node.measures):
            return node
        if not all((origin := below(root, node, each)) and origin.references <= groups for each in event):
            return node
        picked = zip(node.output[len(node.groups) :], picks, strict=True)
        values = (node.catalyst.alias(pick.children[0].java, c.name, c.java_id) for c, pick in picked)
        return builder.project([*(column.java for column in node.groups), *values], node.children[0])

    return rebuilt(root)


def _recomputing_stage(query: ParsedQuery, names: Sequence[str], lookups: Set[str]) -> Stage:
    """A stage with no state table, from which a writer gets the changed keys and the rows of those keys."""
    root, keys = query.root, _columns(query, names)
    for node, _ in key_origins(root, keys, lookups):
        unstable = (each.instability for each in node.walk() if isinstance(each, Grouped))
        if cause := next(filter(None, unstable), None):
            raise NotIncremental(
                f"its {cause} combines rows with different values of {', '.join(names)}, and may give "
                "another result each time that it is computed"
            )
        if not is_change_exact(node, lookups):
            raise NotIncremental("it joins rows whose values differ each time that they are computed")
    if any(key.id in root.volatile | drawn_columns(root) for key in keys):
        raise NotIncremental(f"it fills {', '.join(names)} from the clock or with random values")
    return Stage(root=root, method=Method.DECLARED, input=root)


def _columns(query: ParsedQuery, names: Sequence[str]) -> list[Expression]:
    return [query.columns[name.lower()] for name in names]
