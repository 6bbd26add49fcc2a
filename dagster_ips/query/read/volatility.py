"""Find where a query depends on the clock, on random values, or on where its rows are stored and read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dagster_ips.jvm.catalyst import Expression, expressions_in
from dagster_ips.query.read.operators import Grouped, Join, Operator
from dagster_ips.query.read.repeatability import encrypted_columns
from dagster_ips.reasons import NeverIncremental, NotIncremental

_ROW_NUMBERING = "monotonically_increasing_id"
_PHYSICAL = ("spark_partition_id", "input_file_")
_STEPS = {"Generate": "explode", "Expand": "grouping", "Sort": "sort", "Project": "projection"}


def _volatile_expressions(node: Operator) -> Iterator[Expression]:
    """The operator's expressions, if it or an operator below it has a volatile function."""
    if not node.java.deterministic() or node.catalyst.contains(node.java, "CURRENT_LIKE"):
        yield from expressions_in(node.java.expressions())


def _volatile_functions(root: Operator) -> Iterator[str]:
    """The name of each function that reads the clock or is non-deterministic, from the root downwards."""

    def names(expression: Expression) -> Iterator[str]:
        arguments = [each for each in expression.children if each.is_volatile]
        if not arguments:
            is_udf = expression.kind.endswith("UDF")
            yield "a non-deterministic UDF" if is_udf else f"{expression.function_name}()"
        for argument in arguments:
            yield from names(argument)

    for node in root.walk():
        for expression in _volatile_expressions(node):
            if expression.is_volatile:
                yield from names(expression)


def _volatile_inputs(node: Operator) -> frozenset[int]:
    return frozenset().union(*(child.volatile for child in node.children))


def _uses_volatile_values(node: Operator) -> bool:
    below = _volatile_inputs(node)
    return any(e.is_volatile or e.references & below for e in _volatile_expressions(node))


def _decides_rows(node: Operator) -> bool:
    """Whether a volatile value decides which rows the operator gives."""
    if isinstance(node, Grouped):
        return any(key.references & _volatile_inputs(node) for keys in node.keys for key in keys)
    return (node.name == "Filter" or isinstance(node, Join)) and _uses_volatile_values(node)


def has_volatile_rows(root: Operator) -> bool:
    """Whether the clock or a random value decides which rows the query has."""
    return any(map(_decides_rows, root.walk()))


def require_volatile_only_as_output(root: Operator, *, allows_stale_values: bool) -> None:
    """Raise `NotIncremental` unless the clock and random values do no more than fill output columns.

    Args:
        root: The query.
        allows_stale_values: Whether a column may combine the clock with data, also in an aggregate. Such a
            value goes stale once it is stored.
    """
    functions = list(_volatile_functions(root))
    if not functions:
        return
    if f"{_ROW_NUMBERING}()" in functions and not has_volatile_rows(root):
        raise NeverIncremental(f"it calls {_ROW_NUMBERING}(), whose value depends on the other rows")
    for name in functions:
        if name.startswith(_PHYSICAL):
            raise NotIncremental(f"it calls {name}, whose value depends on where a row is stored or read")
    for node in root.walk_up():
        only_fills_columns = node.name == "Project" or (allows_stale_values and node.name == "Aggregate")
        if (not only_fills_columns or _decides_rows(node)) and _uses_volatile_values(node):
            raise NotIncremental(
                f"its {_STEPS.get(node.name, node.name.lower())} uses {next(_volatile_functions(node))}. The "
                "clock and random values can only fill an output column"
            )
        if not allows_stale_values and _combines_with_data(node):
            raise NotIncremental(
                f"it combines a column with {next(_volatile_functions(node))}, so stored rows would go "
                "stale. Compute that in a view over the target"
            )


def _combines_with_data(node: Operator) -> bool:
    below = _volatile_inputs(node)
    return any(
        each.references - below
        and (each.references & below or node.catalyst.contains(each.java, "CURRENT_LIKE"))
        for each in _volatile_expressions(node)
    )


def volatile_columns(root: Operator, names: Sequence[str]) -> list[str]:
    """The output columns that have other values each time that the query runs."""
    differing = root.volatile | encrypted_columns(root)
    return [name for name, column in zip(names, root.output, strict=True) if column.id in differing]
