"""Tell whether a query's result over two batches is its results over each of them, put together."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence, Set

from dagster_ips.jvm.catalyst import Expression, Java, function_of, items
from dagster_ips.query.findings import Findings, label
from dagster_ips.query.plan.lineage import below
from dagster_ips.query.read.builder import ORDERING, conjuncts
from dagster_ips.query.read.operators import Aggregate, Grouped, GroupedMap, Join, Opaque, Operator, Union

_PICKING = {"First", "Last", "AnyValue", "MaxBy"}
_RANKS = {"RowNumber", "Rank", "DenseRank"}


def follows(node: Operator, sources: Collection[str]) -> bool:
    """Whether it reads a source, and not only lookups and constants."""
    return not node.tables.isdisjoint(sources)


def combines_rows(node: Operator, sources: Collection[str]) -> bool:
    """Whether its output for a source row depends on the other source rows, or repeats in each batch."""
    changing = [i for i, child in enumerate(node.children) if follows(child, sources)]
    if isinstance(node, Join):
        return len(changing) > 1 or (node.how != "inner" and changing == [1 - node.outer_side])
    if isinstance(node, Union):
        return 0 < len(changing) < len(node.children)
    return bool(changing) and isinstance(node, Grouped) and not isinstance(node, GroupedMap)


def combining_operators(root: Operator, sources: Collection[str]) -> list[Operator]:
    return [node for node in root.walk() if combines_rows(node, sources)]


def needs_other_rows(node: Operator) -> str:
    if isinstance(node, Union):
        return "its union adds rows from outside the source, which each batch would add again"
    return f"its {label(node)} needs rows from other batches"


def opaque_steps(root: Operator, sources: Collection[str]) -> Iterator[str]:
    """The steps on a source's rows that cannot be seen into. An RDD may have been made from a source."""
    for node in root.walk():
        if isinstance(node, GroupedMap) and follows(node, sources):
            yield "it has a grouped UDF, such as applyInPandas"
        elif isinstance(node, Opaque) and (follows(node, sources) or node.name == "LogicalRDD"):
            yield f"it has the operator {node.name}" if node.children else "it reads an RDD or a checkpoint"


def judge_ahead_of_latest(
    root: Operator, node: Operator, keys: Sequence[Expression], latest_by: Sequence[Expression]
) -> Findings:
    """A query may drop rows by itself that would lose to the latest row of their key anyway."""
    misfit = Findings(misfits=[needs_other_rows(node)])
    doubt = Findings(doubts=[f"only the data can tell whether its {label(node)} keeps the latest row"])
    if isinstance(node, Aggregate) and not node.measures:
        return Findings()
    by, order = ([below(root, node, each) for each in given] for given in (keys, latest_by))
    if not isinstance(node, Grouped) or not node.keys[0] or None in by or order[0] is None:
        return misfit
    groups = {key.id for key in node.keys[0]}
    results = {column.id for column in node.output} - groups
    ranks = node.ids - node.children[0].ids if node.name == "Window" else frozenset()
    if any(key and key.references & results for key in by) or _may_drop_winner(root, node, groups, ranks):
        return misfit
    if isinstance(node, Aggregate):
        pairs = zip(node.output[len(node.groups) :], map(function_of, node.measures), strict=True)
        is_picking = all(
            f.kind in _PICKING or (f.kind == "Max" and c.id in order[0].references) for c, f in pairs
        )
        return doubt if is_picking else misfit
    windows = items(node.java.windowExpressions()) if node.name == "Window" else []
    if not windows or any(Expression(w).children[0].children[0].kind not in _RANKS for w in windows):
        return misfit
    sorts = items(node.java.orderSpec())
    if not _is_latest_first(sorts[0]) and order[0].id not in groups:
        return misfit
    is_same_order = len(sorts) == len(order) and all(
        column and column.is_same(Expression(sort.child())) and _is_latest_first(sort)
        for column, sort in zip(order, sorts, strict=True)
    )
    return Findings() if is_same_order else doubt


def _is_latest_first(sort: Java) -> bool:
    has_nulls_last = sort.nullOrdering().sql() == "NULLS LAST" or not sort.child().nullable()
    return bool(has_nulls_last and not sort.isAscending())


def _may_drop_winner(root: Operator, node: Operator, groups: Set[int | None], ranks: Set[int]) -> bool:
    """Whether a later step can drop a group's first row and not the others, which would leave a stale one."""
    if root is node or node not in root.walk():
        return False
    if root.name == "Filter":
        terms = conjuncts(Expression(root.java.condition()))
        is_harmless = all(term.references <= groups or _keeps_first(term, ranks) for term in terms)
    elif isinstance(root, Join):
        is_harmless = root.how in ("left", "right") or all(
            root.references & child.ids <= groups for child in root.children if node in child.walk()
        )
    else:
        is_harmless = root.name in ("Project", *ORDERING)
    return not is_harmless or any(_may_drop_winner(child, node, groups, ranks) for child in root.children)


def _keeps_first(condition: Expression, ranks: Set[int]) -> bool:
    if condition.kind not in ("EqualTo", "LessThanOrEqual", "LessThan"):
        return False
    column, bound = condition.children
    if column.id not in ranks or bound.kind != "Literal":
        return False
    last = bound.java.value() - (condition.kind == "LessThan")
    return bool(last == 1 if condition.kind == "EqualTo" else last >= 1)
