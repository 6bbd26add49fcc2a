"""Give an order to the window that Spark makes of a correlated subquery with a LIMIT.

Spark numbers the subquery's rows with `row_number`. If the subquery sorts by a column that it does not
return, Spark leaves the sort below the window, and gives the window no order. Spark's analyzer refuses such
a window, so it could not be replayed.
"""

from __future__ import annotations

from dagster_ips.jvm.catalyst import Catalyst, Java, items


def is_unordered_row_number(catalyst: Catalyst, window: Java) -> bool:
    return window.orderSpec().isEmpty() and bool(catalyst.find(window.windowExpressions(), "RowNumber"))


def with_explicit_order(catalyst: Catalyst, window: Java) -> Java:
    """The same rows, from a window that is ordered as the subquery is, or else by a constant."""
    child, order = _lift_sort(catalyst, window.child())
    specs = {
        spec: spec.copy(spec.partitionSpec(), order, spec.frameSpecification())
        for spec in catalyst.find(window.windowExpressions(), "WindowSpecDefinition")
    }
    expressions = window.transformExpressionsUp(catalyst.rule(specs)).windowExpressions()
    hint = [] if catalyst.spark.version.startswith("3.") else [catalyst.none]
    ordered = catalyst.plan_class("Window")(expressions, window.partitionSpec(), order, child, *hint)
    return catalyst.project(items(window.output()), ordered)


def _lift_sort(catalyst: Catalyst, plan: Java) -> tuple[Java, Java]:
    """The plan without its sort and with the sort keys as further columns, and the order by those."""
    projections, below = [], plan
    while below.nodeName() == "Project":
        projections.append(below)
        below = below.child()
    if below.nodeName() != "Sort":
        ascending = getattr(catalyst.expression_class("Ascending$"), "MODULE$")
        constant = catalyst.literal(1), ascending, ascending.defaultNullOrdering(), catalyst.nil
        return plan, catalyst.seq([catalyst.expression_class("SortOrder")(*constant)])
    orders = items(below.order())
    keys = [catalyst.alias(each.child(), "_order") for each in orders]
    columns = [key.toAttribute() for key in keys]
    plan = catalyst.project([*items(below.output()), *keys], below.child())
    for projection in reversed(projections):
        plan = catalyst.project([*items(projection.projectList()), *columns], plan)
    pairs = zip(orders, columns, strict=True)
    return plan, catalyst.seq(each.withNewChildren(catalyst.seq([column])) for each, column in pairs)
