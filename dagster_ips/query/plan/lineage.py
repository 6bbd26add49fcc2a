"""Follow an expression down a plan, towards the tables from which its value comes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import Frame, Grouped, Join, Operator, Scan, Union
from dagster_ips.query.replay.restriction import column_expression
from dagster_ips.spark.pruning import ColumnExpression


def _in_child(
    node: Operator, expression: Expression, child: int, *, crosses_frames: bool = False
) -> Expression | None:
    """The expression over a child's columns. A join key of one side gives the equal key of the other."""
    if crosses_frames and _frame_along(node, expression):
        return expression
    pushed = node.push_down(expression, child)
    if pushed or not isinstance(node, Join) or not (other := node.push_down(expression, 1 - child)):
        return pushed
    pairs = zip(node.keys[child], node.keys[1 - child], strict=True)
    return next((own for own, theirs in pairs if theirs.is_same(other)), None)


def _frame_along(node: Operator, expression: Expression) -> Frame | None:
    """The operator's bounded window frame, if the window is ordered by this expression."""
    frame = node.frame if isinstance(node, Grouped) else None
    return frame if frame and frame.order.id == expression.id else None


def scanned_columns(
    node: Operator, expression: Expression, *, crosses_frames: bool = False
) -> list[tuple[str, ColumnExpression]]:
    """Each scan that a filter on the expression reaches: its table, and the column that is filtered there.

    With `crosses_frames` it also passes a window that is ordered by the expression. The caller must then
    widen the filter by the window's frame.
    """
    if isinstance(node, Scan):
        filtered = column_expression(expression, node.names)
        return [(node.table, filtered)] if filtered else []
    return [
        found
        for i, child in enumerate(node.children)
        if (pushed := _in_child(node, expression, i, crosses_frames=crosses_frames))
        for found in scanned_columns(child, pushed, crosses_frames=crosses_frames)
    ]


def source_column(
    root: Operator, expression: Expression, source: str, *, crosses_frames: bool
) -> ColumnExpression | None:
    """The source's column for an expression of the output, if every scan of the source gives the same."""
    scanned = scanned_columns(root, expression, crosses_frames=crosses_frames)
    found = [column for table, column in scanned if table == source]
    scans = sum(isinstance(node, Scan) and node.table == source for node in root.walk())
    return found[0] if len(found) == scans and len(set(found)) == 1 else None


def window_frames(root: Operator) -> list[Frame]:
    """The bounded frames of all the plan's windows."""
    return [node.frame for node in root.walk() if isinstance(node, Grouped) and node.frame]


@dataclass(frozen=True)
class KeyOrigin:
    node: Operator
    keys: Sequence[Expression]
    """Over the operator's output."""
    frames: tuple[Frame, ...] = ()
    """Those of the windows above that are ordered by the key, through which a row affects its neighbours."""


def key_origins(
    node: Operator,
    keys: Sequence[Expression],
    lookups: Set[str],
    *,
    crosses_frames: bool = False,
    crosses_filters: bool = False,
) -> Iterator[KeyOrigin]:
    """The lowest operators whose changed rows show every key that a batch can affect.

    For a sum by day over a filtered source, that is the filter: the aggregate need not be computed to find
    the affected days. An input that reads only `lookups` never changes, and so is left out.
    `crosses_frames` is for a single key that is recomputed in ranges. With `crosses_filters`, the keys of
    rows that a filter drops count too.
    """
    pushed = {
        child: [each for key in keys if (each := _in_child(node, key, i, crosses_frames=crosses_frames))]
        for i, child in enumerate(node.children)
        if child.tables - lookups
    }
    is_lowest = not node.children if crosses_filters else node.is_row_wise
    if is_lowest or any(len(found) < len(keys) for found in pushed.values()):
        yield KeyOrigin(node, keys)
        return
    frame = _frame_along(node, keys[0]) if crosses_frames else None
    for child, found in pushed.items():
        for origin in key_origins(
            child, found, lookups, crosses_frames=crosses_frames, crosses_filters=crosses_filters
        ):
            yield replace(origin, frames=(*origin.frames, frame)) if frame else origin


def is_independent_of(node: Operator, expression: Expression, lookups: Set[str]) -> bool:
    """Whether the expression's value in a row is decided without these tables."""
    if node.tables.isdisjoint(lookups):
        return True
    by_child = (
        (pushed := _in_child(node, expression, i)) is not None and is_independent_of(child, pushed, lookups)
        for i, child in enumerate(node.children)
    )
    # One side of a join decides the value for both, but each branch of a union has its own.
    return all(by_child) if isinstance(node, Union) else any(by_child)


def below(root: Operator, node: Operator, expression: Expression) -> Expression | None:
    """The same expression over the output of an operator further down, if it can be pushed that far."""
    if root is node:
        return expression
    for i, child in enumerate(root.children):
        if node in child.walk() and (pushed := root.push_down(expression, i)):
            return below(child, node, pushed)
    return None
