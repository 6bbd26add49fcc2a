"""Tell cheap expressions from expensive ones, to decide what is computed twice and what is computed last."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Catalyst, Expression, Java, items
from dagster_ips.spark import sql
from dagster_ips.spark.session import is_connect

_ROW_WISE = ("Project", "Filter", "SubqueryAlias")
# Catalyst's tree patterns, in its own spelling.
_UDFS = ("PYTHON_UDF", "SCALA_UDF")
_EXPENSIVE = (*_UDFS, "LIKE_FAMLIY", "REGEXP_EXTRACT_FAMILY", "REGEXP_REPLACE", "JSON_TO_STRUCT")
_UNREPEATABLE = (*_UDFS, "CURRENT_LIKE", "PLAN_EXPRESSION")
_FOR_TASKS_ONLY = ("UserDefinedExpression", "Sequence", "ArrayRepeat", "StringRepeat", "StringSpace")
_CHEAP = frozenset(
    {
        *("Alias", "AttributeReference", "Literal", "Cast", "GetStructField", "Coalesce"),
        *("Year", "TruncDate", "TruncTimestamp"),
        *("And", "Or", "Not", "IsNull", "IsNotNull", "In", "InSet", "StartsWith"),
        *("EqualTo", "EqualNullSafe", "LessThan", "LessThanOrEqual", "GreaterThan", "GreaterThanOrEqual"),
    }
)


def is_cheap(expression: Expression) -> bool:
    """Whether the expression costs about as much as decoding a column.

    Many are neither cheap nor expensive.
    """
    if expression.kind == "Cast" and expression.children[0].type_name == "string":
        return False  # That parses text, and may fail.
    return expression.kind in _CHEAP and all(map(is_cheap, expression.children))


def is_expensive(catalyst: Catalyst, expression: Expression) -> bool:
    """Whether the expression costs many times as much as a look-up in a hash table."""
    return any(catalyst.contains(expression.java, pattern) for pattern in _EXPENSIVE)


def can_run_in_driver(catalyst: Catalyst, plan: Java) -> bool:
    """False if the plan has a UDF, which may need a task, or a function that can make a huge value."""
    return not any(catalyst.find(catalyst.seq([plan]), name) for name in _FOR_TASKS_ONLY)


def is_cheap_to_repeat(rows: DataFrame, columns: Sequence[str]) -> bool:
    """Whether the rows are a deterministic scan of one table, and these columns are cheap to compute."""
    if is_connect(rows.sparkSession):
        return False
    catalyst, plan = Catalyst.of(rows.sparkSession), rows._jdf.queryExecution().analyzed()
    if not plan.deterministic() or any(catalyst.contains(plan, pattern) for pattern in _UNREPEATABLE):
        return False
    if _split(plan)[1].nodeName() != "DataSourceV2Relation":
        return False
    # Once optimized, the plan has only the expressions that these columns need.
    operators, _ = _split(rows.selectExpr(*sql.quoted(columns))._jdf.queryExecution().optimizedPlan())
    return all(is_cheap(Expression(each)) for node in operators for each in items(node.expressions()))


def _split(plan: Java) -> tuple[list[Java], Java]:
    """The projections and filters at the top of a plan, and the node below them."""
    operators = []
    while plan.nodeName() in _ROW_WISE:
        operators.append(plan)
        plan = plan.child()
    return operators, plan
