"""Split an aggregate into partial results that can be stored and combined, and a step that finishes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dagster_ips.jvm.catalyst import Expression, filter_of, function_of, items
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import Aggregate, Constant, Operator
from dagster_ips.query.read.optimizer import session_applies
from dagster_ips.spark.java import compiled
from dagster_ips.spark.types import is_collated, is_nested, is_storable, storable_form

ONE_GROUP = "one group"
"""Names the constant key under which an aggregate with no keys is stored."""
_ROLES = {"Count": "count", "Sum": "sum", "Min": "min", "Max": "max", "Average": "average"}


@dataclass(frozen=True)
class Measure:
    """How one column of an aggregate combines with a change."""

    role: str
    """`sum`, `min`, `max`, `average`, `count`, or `rows` for `count(*)`."""
    argument: Expression
    filter: Expression | None

    def has_same_input(self, other: Measure) -> bool:
        is_same_filter = self.filter is other.filter or bool(
            self.filter and other.filter and self.filter.is_same(other.filter)
        )
        return is_same_filter and self.argument.is_same(other.argument)


def value_counts(measures: Mapping[int, Measure]) -> dict[int, int]:
    """For each sum, a measure that counts its non-NULL inputs, if there is one."""
    counts = defaultdict(list)
    for i, measure in measures.items():
        if measure.role == "count":
            counts[measure.argument.references].append(i)
    return {
        i: j
        for i, total in measures.items()
        if total.role == "sum"
        for j in counts[total.argument.references]
        if measures[j].has_same_input(total)
    }


def measures_of(node: Operator) -> dict[int, Measure] | None:
    """An aggregate's measures by column id, or `None` unless all of them can be merged with a change."""
    if not isinstance(node, Aggregate) or len(node.keys[0]) < len({column.id for column in node.groups}):
        return None
    if any(storable_form(column.type) != column.type for column in node.groups):
        return None
    found = {}
    for column, expression in zip(node.output[len(node.groups) :], node.measures, strict=True):
        function, data_type = function_of(expression), column.type
        if function.kind not in _ROLES or expression.is_distinct or len(function.children) != 1:
            return None
        if function.function_name.startswith("try_") or is_nested(data_type) or is_collated(data_type):
            return None
        if not is_storable(data_type):
            return None
        role, (argument,) = _ROLES[function.kind], function.children
        condition = filter_of(expression)
        if (
            role == "count"
            and condition is None
            and argument.kind == "Literal"
            and not argument.java.nullable()
        ):
            role = "rows"
        found[column.id] = Measure(role, argument, condition)
    return found


def split(node: Aggregate, store: Callable[[Operator], Operator]) -> Operator:
    """Rewrite an aggregate as a projection over stored partial results, such as a sum and a count.

    The aggregate must have `measures_of`. `store` makes an operator a state table, and returns the scan of
    that table.
    """
    catalyst, (child,), java = node.catalyst, node.children, compiled("Partials")
    groups = [column.java for column in node.groups]
    if not groups:
        key = catalyst.alias(catalyst.literal(True), ONE_GROUP)
        child = builder.project([*(column.java for column in child.output), key], child)
        groups = [key.toAttribute()]
    stored = store(builder.aggregate(groups, items(java.partials(node.java)), child))
    if not node.groups:  # An aggregate with no keys has one row even when it has no input.
        one_row = catalyst.plan_class("OneRowRelation")()
        stored = builder.join_all(
            Constant(catalyst=catalyst, name="Values", java=one_row, output=()), stored, "left"
        )
    finished = java.finished(node.java, stored.java, session_applies(catalyst, "DecimalAggregates"))
    return builder.build(catalyst, finished, stored)
