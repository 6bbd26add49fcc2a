"""Recognize the window and the filter by which a query takes the latest row of each key."""

from __future__ import annotations

from dagster_ips.jvm.catalyst import Expression, items
from dagster_ips.query.read.builder import is_key_type
from dagster_ips.query.read.operators import Grouped, Operator
from dagster_ips.spark.types import has_floats

_ONLY_FIRST = {"EqualTo": 1, "LessThanOrEqual": 1, "LessThan": 2}


def descending_row_number(node: Operator) -> tuple[int, list[int]] | None:
    """The ids of the result and order columns, if a window is only a `row_number` by `DESC NULLS LAST`."""
    if node.name != "Window" or not isinstance(node, Grouped):
        return None
    windows, keys = items(node.java.windowExpressions()), node.keys[0]
    if len(windows) != 1 or not keys or len(keys) != node.java.partitionSpec().size():
        return None
    window = Expression(windows[0].child())
    if window.kind != "WindowExpression" or window.children[0].kind != "RowNumber":
        return None
    usable = {c.id for c in node.children[0].output if is_key_type(c) and not has_floats(c.type)}
    order = []
    for each in items(node.java.orderSpec()):
        column = Expression(each.child()).id
        if column is None or column not in usable or each.isAscending():
            return None
        if each.nullOrdering().sql() != "NULLS LAST":
            return None
        order.append(column)
    return (node.output[-1].id, list(dict.fromkeys(order))) if order else None


def keeps_only_first(condition: Expression, row_number: int) -> bool:
    if condition.kind not in _ONLY_FIRST:
        return False
    column, bound = condition.children
    return (
        column.id == row_number
        and bound.kind == "Literal"
        and bound.java.value() == _ONLY_FIRST[condition.kind]
    )
