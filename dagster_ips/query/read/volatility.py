"""Find where a query depends on time, on chance, or on how its rows are split into files and tasks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from dagster_ips.jvm.catalyst import Expression, items
from dagster_ips.query.read.operators import Grouped, Join, Operator, RowWise, Union
from dagster_ips.query.read.repeatability import encrypted_columns
from dagster_ips.reasons import NotIncremental

_POSITIONAL = re.compile(r"\b(monotonically_increasing_id|spark_partition_id|input_file_\w+)\(", re.I)


def _volatile_expressions(node: Operator) -> Iterator[Expression]:
    """The expressions of an operator, if time or chance has a part in it or in an operator below."""
    if not node.java.deterministic() or node.catalyst.contains(node.java, "CURRENT_LIKE"):
        yield from map(Expression, items(node.java.expressions()))


def require_volatile_only_as_output(node: Operator) -> None:
    """Time and chance may fill a column. Where they decide which rows exist, no stored row can stay."""
    below = frozenset().union(*(child.volatile for child in node.children))
    for expression in _volatile_expressions(node):
        is_volatile = node.catalyst.is_volatile(expression)
        uses_volatile = bool(expression.references & below)
        if is_volatile and (match := _POSITIONAL.search(expression.java.sql())):
            raise NotIncremental(f"it calls {match[1].lower()}(), whose value depends on the other rows")
        if node.name != "Project" and (is_volatile or uses_volatile):
            raise NotIncremental(
                f"its {node.name} depends on time or chance, in {expression.java.sql()[:100]}. Those can "
                "only fill an output column"
            )
        if expression.references - below and (
            uses_volatile or node.catalyst.contains(expression.java, "CURRENT_LIKE")
        ):
            raise NotIncremental(
                f"it combines a column with time or chance, in {expression.java.sql()[:100]}, so stored "
                "rows would go stale. Compute that in a view over the target"
            )


def has_volatile_rows(root: Operator) -> bool:
    """Whether time or chance decides which rows the query has, so that it has no one right result."""
    for node in root.walk():
        below = frozenset().union(*(child.volatile for child in node.children))
        if isinstance(node, Grouped) and any(key.references & below for keys in node.keys for key in keys):
            return True
        if node.name == "Filter" or isinstance(node, Join):
            for expression in _volatile_expressions(node):
                if node.catalyst.is_volatile(expression) or expression.references & below:
                    return True
    return False


def numbered_columns(node: Operator) -> frozenset[int]:
    """The ids of the columns that come from `monotonically_increasing_id`, which restarts in each batch."""
    if not node.volatile:
        return frozenset()
    below = frozenset().union(*map(numbered_columns, node.children))
    found = set(node.ids & below)
    if isinstance(node, Union):
        for child in node.children:
            found |= {a.id for a, b in zip(node.output, child.output, strict=True) if b.id in below}
    for column, each in node.definitions.items() if isinstance(node, RowWise) else ():
        if column in node.volatile and (each.references & below or "monotonically_" in each.java.sql()):
            found.add(column)
    return frozenset(found)


def volatile_columns(root: Operator, names: Sequence[str]) -> list[str]:
    """Those of the output's columns that have other values each time that the query runs."""
    differing = root.volatile | encrypted_columns(root)
    return [name for name, column in zip(names, root.output, strict=True) if column.id in differing]


def constant_columns(root: Operator, names: Sequence[str]) -> dict[str, str]:
    """The text of each output column that is a literal. Python may have put the time there."""
    defined = {
        i: each for node in root.walk() if isinstance(node, RowWise) for i, each in node.definitions.items()
    }
    return {
        name: str(defined[column.id].java.toString())
        for name, column in zip(names, root.output, strict=True)
        if column.id in defined and defined[column.id].kind == "Literal"
    }
