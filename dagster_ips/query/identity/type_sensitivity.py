"""Find an expression that gives another value once a column is widened or a struct's fields change."""

from __future__ import annotations

from collections.abc import Mapping

from dagster_ips.iceberg.schema import Path
from dagster_ips.jvm.catalyst import Expression, expressions_in, function_of
from dagster_ips.query.read.display import without_strings
from dagster_ips.query.read.operators import Aggregate, GroupedMap, Opaque, Operator, Scan, Union

Changes = frozenset[tuple[Path, str]]
"""What has changed in a value, by the path within it: `int`, `float` or `decimal` for a widening from that
type, `added` for a new field, and `reshaped` for one that was dropped, renamed or moved."""

_ANYWHERE = ("*",)
_NONE: Changes = frozenset()
_PLAIN_UDF = 100  # PythonEvalType.SQL_BATCHED_UDF
_IGNORING = {"IsNull", "IsNotNull", "AtLeastNNonNulls", "Count", "Size", "IsNaN"}
_COMPARING = {"EqualTo", "EqualNullSafe", "LessThan", "LessThanOrEqual", "GreaterThan", "GreaterThanOrEqual"}
_COMPARING |= {"In", "InSet", "SortOrder", "Rank", "DenseRank", "PercentRank", "WindowSpecDefinition"}
_PASSING = {"Alias", "AggregateExpression", "WindowExpression", "KnownNotNull", "Coalesce", "If", "CaseWhen"}
_PASSING |= {"Min", "Max", "MinBy", "MaxBy", "Greatest", "Least", "First", "Last", "AnyValue", "Lag", "Lead"}
_PASSING |= {"NthValue"}
_WRAPPING = {"CreateNamedStruct", "CreateArray", "CreateMap", "CollectList", "CollectSet", "SortArray"}
_WRAPPING |= {"Explode", "PosExplode", "Inline", "Stack", "GetArrayStructFields"}
_ORDERING = {"Min", "Max", "MinBy", "MaxBy", "Greatest", "Least", "CollectSet", "SortArray"}
_MEMBERS = {"GetStructField", "GetArrayItem", "GetMapValue", "ElementAt"}
_ARITHMETIC = {"Add", "Subtract", "Multiply", "Remainder", "Pmod", "IntegralDivide", "Round"}


class _Sensitive(Exception):
    pass


def sensitive_expression(root: Operator, changed: Mapping[tuple[str, str], Changes]) -> str | None:
    """The SQL of the first expression whose value depends on a changed type, or `None`.

    `changed` is keyed by source and lower-case column name. An unknown function counts as depending on the
    type.
    """
    columns: dict[int, Changes] = {}
    try:
        for node in root.walk_up():
            columns |= {i: found for i, found in _of_output(node, columns, changed).items() if found}
    except _Sensitive as found:
        return without_strings(str(found))
    return None


def _of_output(
    node: Operator, columns: Mapping[int, Changes], changed: Mapping[tuple[str, str], Changes]
) -> dict[int, Changes]:
    if isinstance(node, Scan):
        pairs = zip(node.output, node.columns, strict=True)
        return {column.id: changed.get((node.table, name.lower()), _NONE) for column, name in pairs}
    if isinstance(node, Union):
        inputs = zip(node.output, *(child.output for child in node.children), strict=True)
        return {c.id: _NONE.union(*(columns.get(each.id, _NONE) for each in given)) for c, *given in inputs}
    if isinstance(node, Opaque | GroupedMap) or not any(
        child.ids & columns.keys() for child in node.children
    ):
        return {}
    for group in node.groups if isinstance(node, Aggregate) else ():
        _require_comparable(group, columns.get(group.id, _NONE))
    named, rest = {}, _NONE
    for expression in expressions_in(node.java.expressions()):
        found = _of(expression, columns)
        if expression.kind == "Alias":
            named[expression.java.exprId().id()] = found
        else:
            rest |= found
    made = node.ids - named.keys() - frozenset().union(*(child.ids for child in node.children))
    return named | dict.fromkeys(made, _anywhere(rest))


def _anywhere(changes: Changes) -> Changes:
    return frozenset((_ANYWHERE, what) for _, what in changes)


def _require_comparable(expression: Expression, changes: Changes) -> None:
    if any(what == "reshaped" for _, what in changes):
        raise _Sensitive(f"comparing {expression.java.sql()}")


def _of(expression: Expression, columns: Mapping[int, Changes]) -> Changes:
    if expression.id is not None:
        return columns.get(expression.id, _NONE)
    if expression.references.isdisjoint(columns):
        return _NONE
    kind = expression.kind
    changes = _NONE.union(*(_of(child, columns) for child in expression.children))
    if kind == "AggregateExpression" and expression.java.isDistinct():
        for argument in function_of(expression).children:
            _require_comparable(argument, _of(argument, columns))
    if kind in _ORDERING:
        _require_comparable(expression, changes)
    if not changes or kind in _IGNORING:
        return _NONE
    if kind in _COMPARING:
        _require_comparable(expression, changes)
        return _NONE
    if kind in _PASSING:
        return changes
    if kind in _WRAPPING:
        return _anywhere(changes)
    if kind in _MEMBERS:
        name = expression.java.extractFieldName().lower() if kind == "GetStructField" else None
        return frozenset(
            (path if path == _ANYWHERE else path[1:], what)
            for path, what in changes
            if path and (name is None or path[:1] in (_ANYWHERE, (name,)))
        )
    is_scalar = not any(child.type_name in ("struct", "array", "map") for child in expression.children)
    widened = {what for _, what in changes} - {"added", "reshaped"}
    result = _of_numbers(expression, widened) if is_scalar else None
    if result is None:
        # Spark has replaced some functions, such as to_json, with calls that read badly.
        is_internal = kind in ("Invoke", "StaticInvoke")
        used = (each for each in expression.children if each.references)
        raise _Sensitive(f"a function of {next(used).java.sql()}" if is_internal else expression.java.sql())
    return frozenset(((), what) for what in result)


def _of_numbers(expression: Expression, widened: set[str]) -> set[str] | None:
    """The widenings that carry over to a numeric function's result, or `None` if they change its value."""
    kind, result = expression.kind, expression.type_name
    is_decimal = result.startswith("decimal")
    if not widened:
        return set()
    if kind == "PythonUDF":  # Python's numbers have no width. Those of pandas and Arrow overflow and round.
        return set() if expression.java.evalType() == _PLAIN_UDF else None
    if kind in ("Abs", "UnaryMinus"):  # Negating the smallest int overflows.
        return widened if "int" not in widened or expression.java.failOnError() else None
    if kind in ("Sum", "Average"):  # Spark adds integers as longs, and floats as doubles.
        return widened & {"decimal"}
    if kind == "Cast":
        is_same = result in ("double", "integer", "long") if "float" in widened else result != "binary"
        return ({"decimal"} if is_decimal else set()) if is_same else None
    if kind not in _ARITHMETIC or "float" in widened:
        return None
    if is_decimal:  # At precision 38, Spark reduces the scale.
        return None if result.startswith("decimal(38") else widened
    may_overflow = kind in ("Add", "Subtract", "Multiply") and expression.java.evalMode().toString() != "ANSI"
    return None if may_overflow else widened
