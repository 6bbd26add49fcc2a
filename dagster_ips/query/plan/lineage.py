"""Follow an expression down a plan, to the columns whose files a filter on it can skip."""

from __future__ import annotations

from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import Join, Operator, Scan
from dagster_ips.query.replay.restriction import pruning_text


def scanned_columns(node: Operator, expression: Expression) -> list[tuple[str, str]]:
    """Each table that a filter on the expression reaches as a predicate, with the SQL that is filtered."""
    if isinstance(node, Scan):
        names = {column.id: name for column, name in zip(node.output, node.columns, strict=True)}
        text = pruning_text(expression, names)
        return [(node.table, text)] if text else []
    found = []
    for i, child in enumerate(node.children):
        if pushed := node.push_down(expression, i):
            found += scanned_columns(child, pushed)
            for key, other in (
                zip(node.keys[i], node.keys[1 - i], strict=True) if isinstance(node, Join) else ()
            ):
                found += scanned_columns(node.children[1 - i], other) if key.is_same(pushed) else []
    return found


def below(root: Operator, node: Operator, expression: Expression) -> Expression | None:
    """The same expression over the output of an operator further down, if it can be pushed that far."""
    if root is node:
        return expression
    for i, child in enumerate(root.children):
        if node in child.walk() and (pushed := root.push_down(expression, i)):
            return below(child, node, pushed)
    return None
