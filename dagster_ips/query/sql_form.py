"""Move between an expression over a scan and SQL over its table."""

from __future__ import annotations

from dagster_ips.jvm.catalyst import Expression, items
from dagster_ips.query.read.operators import Scan
from dagster_ips.query.read.optimizer import optimize, planning_settings
from dagster_ips.query.replay.restriction import pruning_text
from dagster_ips.spark import session


def parsed(scan: Scan, text: str) -> Expression | None:
    """The SQL as the optimizer would leave it in the query, or `None` if Spark rejects it."""
    catalyst = scan.catalyst
    try:
        with planning_settings(catalyst):
            rows = catalyst.as_frame(scan.java.child()).selectExpr(f"({text}) AS _ips_value")
            plan = optimize(catalyst, rows)
    except Exception as error:
        if session.is_from_spark(error):
            return None
        raise
    return Expression(items(plan.projectList())[0].child()) if plan.nodeName() == "Project" else None


def gives(scan: Scan, text: str, expression: Expression) -> bool:
    """Whether the SQL is this very expression."""
    found = parsed(scan, text)
    return found is not None and found.is_same(expression)


def sql_for(scan: Scan, expression: Expression) -> tuple[str | None, bool]:
    """SQL that is proved to give the expression, and whether a filter on it skips files. A UDF has none."""
    text = pruning_text(expression, dict(zip((c.id for c in scan.output), scan.columns, strict=True)))
    if text:
        return text, True
    unqualified = scan.catalyst.substitute(expression, {column.id: column for column in scan.output})
    text = str(unqualified.java.sql())
    return text if gives(scan, text, expression) else None, False
