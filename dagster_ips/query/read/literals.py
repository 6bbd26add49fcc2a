"""Find the output columns that are literals. Python code may have put the time or the run's id there."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import FullJoin, Join, Operator, RowWise, Union


def literal_columns(root: Operator, names: Sequence[str]) -> dict[str, str]:
    """The text of each output column that is a literal. Under a union, the text has that of each branch."""
    found = {name: _literals(root, column.id) for name, column in zip(names, root.output, strict=True)}
    return {
        name: ", ".join(str(literal.java.toString()) for literal in literals.values())
        for name, literals in found.items()
        if literals
    }


def with_stamps(root: Operator, columns: Collection[int]) -> Operator:
    """The query with these literal output columns marked as volatile, as their values differ in each run."""
    stamps = frozenset(stamp for column in columns for stamp in _literals(root, column))

    def marked(node: Operator) -> Operator:
        node = replace(node, children=tuple(map(marked, node.children)))
        return replace(node, stamps=stamps) if isinstance(node, RowWise) else node

    return marked(root) if stamps else root


def _literals(node: Operator, column: int) -> dict[int, Expression]:
    """The literals that fill a column, by the ids of their aliases. Empty if anything else may fill it."""
    if isinstance(node, Union):
        position = [each.id for each in node.output].index(column)
        branches = [_literals(child, child.output[position].id) for child in node.children]
        return {i: each for branch in branches for i, each in branch.items()} if all(branches) else {}
    if isinstance(node, RowWise) and (definition := node.definitions.get(column)):
        if definition.kind == "Literal":
            return {column: definition}
        return {} if definition.id is None else _literals(node.children[0], definition.id)
    if isinstance(node, Join | FullJoin):  # A literal on a side that may be NULL tells whether a row matched.
        is_inner = isinstance(node, Join) and node.how == "inner"
        is_preserved = isinstance(node, Join) and column in node.children[node.outer_side].ids
        if not (is_inner or is_preserved):
            return {}
    return next((_literals(child, column) for child in node.children if column in child.ids), {})
