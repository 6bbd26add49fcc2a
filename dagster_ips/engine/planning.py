"""Derive the plan that maintains a target: from the query, and from what its strategy says the target is."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from enum import Enum, auto

from dagster_ips.engine.strategies.append_rows import AppendRows
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.jvm.catalyst import Expression, filter_of, function_of
from dagster_ips.query.plan.derived_plan import DerivedPlan, require_derivable
from dagster_ips.query.plan.lineage import key_origins
from dagster_ips.query.plan.stages import Method, Stage, cut_into_stages
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import Aggregate, Grouped, GroupedMap, Join, Opaque, Operator, RowWise
from dagster_ips.query.read.optimizer import planning_settings
from dagster_ips.query.read.parsing import ParsedQuery, unreadable_on_error
from dagster_ips.query.read.repeatability import drawn_columns, is_change_exact
from dagster_ips.query.read.volatility import has_volatile_rows
from dagster_ips.reasons import NeverIncremental, NotIncremental
from dagster_ips.spark import sql


class TargetRows(Enum):
    """What is known of the stored rows. It decides how a strategy that recomputes is maintained."""

    EXACT = auto()
    """They are just what the function gave, so they can be combined with the change."""
    MAY_DIFFER = auto()
    """They may differ, as after a reset. The changed keys are recomputed where that is cheap."""
    MUST_STAY = auto()
    """They differ on purpose, as after adoption. Only the changed keys may be replaced, at any cost."""


def derive_plan(
    query: ParsedQuery,
    strategy: Strategy,
    lookups: Set[str] = frozenset(),
    rows: TargetRows = TargetRows.EXACT,
) -> DerivedPlan:
    """The plan for a query whose output has passed `strategy.check`.

    Raises:
        NotIncremental: If no plan can be proved right.
    """
    root = query.root
    if strategy == Auto(refresh="full"):
        raise NeverIncremental(f"the asset switches that off with {strategy.describe()}")
    with unreadable_on_error(), planning_settings(root.catalyst):
        if isinstance(strategy, Auto):
            require_derivable(root, allows_stale_values=False)
            return DerivedPlan(root, cut_into_stages(root), query.output)
        try:
            require_derivable(root, allows_stale_values=True)
        except NotIncremental as failure:
            if isinstance(strategy, AppendRows) and _is_known_to_combine_rows(root, lookups):
                raise NeverIncremental(failure.why) from None
            raise
        if isinstance(strategy, MergeRows):
            stages = _for_merge_rows(query, strategy, lookups)
        elif isinstance(strategy, ApplyChanges):
            stages = _for_change_feed(query, strategy, lookups)
        elif strategy.recomputed_by:
            stages = _for_recomputing(query, strategy, lookups, rows)
        else:
            stages = cut_into_stages(root, lookups=lookups)
    return DerivedPlan(root, stages, query.output)


def _is_known_to_combine_rows(root: Operator, lookups: Set[str]) -> bool:
    """Whether the part of the query that can be read shows that appending each batch gives wrong rows.

    A query that filters by the clock or reads a table by name, such as its own target, may mean just that.
    """
    nodes = list(root.walk())
    if has_volatile_rows(root) or any(isinstance(node, Opaque) and not node.children for node in nodes):
        return False
    return any(isinstance(n, Grouped) and not isinstance(n, GroupedMap) and n.tables - lookups for n in nodes)


def _for_merge_rows(query: ParsedQuery, strategy: MergeRows, lookups: Set[str]) -> list[Stage]:
    root = query.root
    if any(isinstance(node, Grouped) for node in root.walk()):
        stages, keys = (
            cut_into_stages(root, lookups=lookups),
            {column.id for column in _columns(query, strategy.keys)},
        )
        has_unique_keys = stages[-1].method in (Method.MERGE, Method.LATEST)
        if has_unique_keys and all(root.output[i].id in keys for i in stages[-1].keys):
            return stages  # The query gives one row for each key by itself.
    if strategy.latest_by:
        root = _without_deduplication(root, _columns(query, [*strategy.keys, *strategy.latest_by]), lookups)
    return cut_into_stages(root, has_own_writer=True, lookups=lookups)


def _for_change_feed(query: ParsedQuery, strategy: ApplyChanges, lookups: Set[str]) -> list[Stage]:
    if strategy.conditions:
        any_holds = sql.any_of(f"({condition}\n)" for condition in strategy.conditions.values())
        if has_volatile_rows(query.then(lambda events: events.where(any_holds)).root):
            raise NeverIncremental("a condition of ApplyChanges uses the clock or a random value")
    root = _without_deduplication(
        query.root, _columns(query, [*strategy.keys, *strategy.sequence_by]), lookups
    )
    return cut_into_stages(root, has_own_writer=True, lookups=lookups)


def _without_deduplication(root: Operator, event: Sequence[Expression], lookups: Set[str]) -> Operator:
    """The query without a last `distinct` or `dropDuplicates` that only drops repeats of the same event.

    The writer keeps one row of each event anyway. The query's own step would read old source rows.
    """

    def rebuilt(node: Operator, deciding: frozenset[int]) -> Operator:
        """`deciding` has the ids of the columns that decide which events there are."""
        changing = [child for child in node.children if child.tables - lookups]
        if isinstance(node, RowWise) and node.name == "Project":
            used = (node.definitions[i].references if i in node.definitions else {i} for i in deciding)
            return replace(node, children=(rebuilt(node.children[0], frozenset().union(*used)),))
        if isinstance(node, RowWise | Join) and len(changing) == 1:
            children = (rebuilt(c, deciding | node.references) if c in changing else c for c in node.children)
            return replace(node, children=tuple(children))
        if not isinstance(node, Aggregate) or len(node.keys[0]) < len(node.groups):
            return node
        values = []
        for column, measure in zip(node.output[len(node.groups) :], node.measures, strict=True):
            pick = function_of(measure)
            if pick.kind != "First" or pick.java.ignoreNulls() or filter_of(measure):
                return node
            if column.id in deciding:
                return node
            values.append(node.catalyst.alias(pick.children[0].java, column.name, column.java_id))
        return builder.project([*(column.java for column in node.groups), *values], node.children[0])

    return rebuilt(root, frozenset().union(*(column.references for column in event)))


def _for_recomputing(
    query: ParsedQuery, strategy: Strategy, lookups: Set[str], rows: TargetRows
) -> list[Stage]:
    """The query's own plan, or one with no state table that gives the strategy's writer the changed keys."""
    must_recompute = rows is TargetRows.MUST_STAY or strategy.needs_watermark
    root, names = query.root, strategy.recomputed_by
    if rows is TargetRows.EXACT and not must_recompute:
        return cut_into_stages(root, lookups=lookups)
    keys = _columns(query, names)
    origins = [
        each.node for each in key_origins(root, keys, lookups, crosses_frames=bool(strategy.range_column))
    ]
    if not (must_recompute or all(node.is_row_wise for node in origins)):
        return cut_into_stages(root, lookups=lookups)
    if any(key.id in root.volatile | drawn_columns(root) for key in keys):
        if not must_recompute:
            return cut_into_stages(root, lookups=lookups)
        raise NotIncremental(f"it fills {', '.join(names)} from the clock or with random values")
    for origin in origins:
        _require_exact_change(origin, ", ".join(names), lookups)
    return [Stage(root=root, method=Method.DECLARED, input=root)]


def _require_exact_change(origin: Operator, keys: str, lookups: Set[str]) -> None:
    """With no state table, an operator's old rows must come out just as they did when they were stored."""
    for node in origin.walk():
        if isinstance(node, GroupedMap):
            raise NotIncremental(f"nothing shows that its grouped UDF keeps to one value of {keys}")
        if isinstance(node, Grouped) and node.instability:
            why = (
                f"its {node.instability} combines rows with different values of {keys}, and may give another "
                "result each time that it is computed"
            )
            # The declared margins may cover a window, such as `lag`. They cannot cover a group or a limit.
            raise NotIncremental(why) if node.name == "Window" else NeverIncremental(why)
    if not is_change_exact(origin, lookups):
        raise NotIncremental("it joins rows whose values differ each time that they are computed")


def _columns(query: ParsedQuery, names: Sequence[str]) -> list[Expression]:
    return [query.columns[name.lower()] for name in names]
