"""Split an aggregate into partial results that can be stored and combined, and a step that finishes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyspark.sql import types as T

from dagster_ips.jvm.catalyst import Catalyst, Column, Expression, Java, items
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import Aggregate, Constant, Operator
from dagster_ips.query.read.optimizer import apply_rule
from dagster_ips.spark.types import iceberg_type, is_collated, is_nested, is_storable, storable_form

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

    def counts_values_of(self, other: Measure) -> bool:
        """Whether this measure counts the other's non-NULL inputs, and so shows when the other is NULL."""
        is_same_filter = self.filter is other.filter or bool(
            self.filter and other.filter and self.filter.is_same(other.filter)
        )
        return self.role == "count" and is_same_filter and self.argument.is_same(other.argument)


def measures_of(node: Operator) -> dict[int, Measure] | None:
    """An aggregate's measures by column id, or `None` unless all of them can be merged with a change."""
    if not isinstance(node, Aggregate) or len(node.keys[0]) < len({column.id for column in node.groups}):
        return None
    if any(storable_form(column.type) != column.type for column in node.groups):
        return None
    found = {}
    for column, expression in zip(node.output[len(node.groups) :], node.measures, strict=True):
        java, data_type = expression.java, column.type
        function = Expression(java.aggregateFunction())
        if function.kind not in _ROLES or java.isDistinct() or len(function.children) != 1:
            return None
        if function.java.prettyName().startswith("try_") or is_nested(data_type) or is_collated(data_type):
            return None
        if not is_storable(data_type):
            return None
        role, (argument,) = _ROLES[function.kind], function.children
        condition = Expression(java.filter().get()) if java.filter().isDefined() else None
        if (
            role == "count"
            and condition is None
            and argument.kind == "Literal"
            and not argument.java.nullable()
        ):
            role = "rows"
        found[column.id] = Measure(role, argument, condition)
    return found


def split(
    node: Aggregate, measures: Mapping[int, Measure], store: Callable[[Operator], Operator]
) -> Operator:
    """Rewrite an aggregate as a projection over stored partial results, such as a sum and a count.

    `store` makes an operator a state table, and returns the scan of that table.
    """
    catalyst, (child,) = node.catalyst, node.children
    new, groups = catalyst.expression_class, [column.java for column in node.groups]
    if not groups:
        key = catalyst.alias(catalyst.literal(True), ONE_GROUP)
        child = builder.project([*(column.java for column in child.output), key], child)
        groups = [key.toAttribute()]
    partials: list[Java] = []
    by_hash: dict[int, list[int]] = {}

    def partial(name: str, argument: Java, condition: Expression | None = None) -> int:
        """The position of this partial result among the state's columns."""
        function = new(f"aggregate.{name}")(catalyst.seq([argument]) if name == "Count" else argument)
        wanted = function.toAggregateExpression(False, catalyst.option(condition and condition.java))
        alike = by_hash.setdefault(wanted.semanticHash(), [])
        i = next((i for i in alike if partials[i].semanticEquals(wanted)), len(partials))
        if i == len(partials):
            alike.append(i)
            partials.append(wanted)
        return len(groups) + i

    partial("Count", catalyst.literal(1))
    positions: dict[int, tuple[int, ...]] = {}
    for column, measure in measures.items():
        argument, condition = measure.argument.java, measure.filter
        if measure.role == "average":
            argument = _summed_for_average(catalyst, measure.argument)
        if measure.role in ("sum", "average"):
            positions[column] = partial("Sum", argument, condition), partial("Count", argument, condition)
        else:
            positions[column] = (partial(measure.role.title().replace("Rows", "Count"), argument, condition),)
    named = [catalyst.alias(each, each.aggregateFunction().prettyName()) for each in partials]
    stored = store(builder.aggregate(groups, named, child))
    if not node.groups:  # An aggregate with no keys has one row even when it has no input.
        java = catalyst.plan_class("OneRowRelation")()
        stored = builder.join_all(
            Constant(catalyst=catalyst, name="Values", java=java, output=()), stored, "left"
        )
    finished = [
        _finish(
            catalyst,
            column,
            expression,
            measures[column.id],
            [stored.output[i] for i in positions[column.id]],
        )
        for column, expression in zip(node.output[len(node.groups) :], node.measures, strict=True)
    ]
    return builder.project([*(column.java for column in node.groups), *finished], stored)


def _summed_for_average(catalyst: Catalyst, argument: Expression) -> Java:
    """Spark sums integers as doubles for an average. As decimals they can be subtracted again exactly."""
    data_type = catalyst.type_of(argument)
    if iceberg_type(data_type) not in ("int", "long"):
        return argument.java
    return catalyst.cast(argument.java, catalyst.java_type(T.DecimalType(20, 0)))


def _finish(
    catalyst: Catalyst, column: Column, expression: Expression, measure: Measure, stored: list[Column]
) -> Java:
    values = [each.java for each in stored]
    # With no row in the state table, the count is 0.
    if measure.role in ("average", "count", "rows") and values[-1].nullable():
        zero = catalyst.cast(catalyst.literal(0), values[-1].dataType())
        values[-1] = catalyst.expression_class("Coalesce")(catalyst.seq([values[-1], zero]))
    value = _average(catalyst, expression, *values) if measure.role == "average" else values[0]
    return catalyst.alias(value, column.name, column.java_id)


def _average(catalyst: Catalyst, average: Expression, total: Java, count: Java) -> Java:
    """Spark's own last step of an average, so that the type and the rounding are Spark's too.

    For a short decimal, an optimizer rule averages the unscaled values as doubles, which rounds differently.
    """
    plan = catalyst.project([catalyst.alias(average.java, "value")], catalyst.plan_class("OneRowRelation")())
    optimized = apply_rule(catalyst, "DecimalAggregates", plan).projectList().head().child()
    inner, *_ = catalyst.find(catalyst.seq([optimized]), "aggregate.AggregateExpression")
    function = inner.aggregateFunction()
    if optimized.nodeName() != average.kind:
        unit = catalyst.literal(10 ** total.dataType().scale())
        unit = catalyst.cast(unit, catalyst.java_type(T.DecimalType(12, 0)))
        total = catalyst.expression_class("Multiply")(total, unit)
    buffers = zip(items(function.aggBufferAttributes()), (total, count), strict=True)
    given = {b.exprId().id(): Expression(catalyst.cast(v, b.dataType())) for b, v in buffers}
    value = catalyst.substitute(Expression(function.evaluateExpression()), given).java
    return optimized.transformUp(catalyst.rule({inner: value}))
