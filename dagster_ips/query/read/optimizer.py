"""Normalize a query with Spark's optimizer.

Afterwards SQL and DataFrame code look alike, comma joins have keys, and subqueries and set operations are
joins.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Catalyst, Java, items
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark.java import compiled
from dagster_ips.spark.overrides import (
    EXCLUDED_RULES,
    NO_CONSTRAINTS,
    SETTINGS_LOCK,
    WHOLE_PLAN_TEXT,
    also_excluding,
    overriding,
)

_OPTIMIZER = "org.apache.spark.sql.catalyst.optimizer"
# These rules prepare a plan for execution. They hide what an operator means, or give a result that differs
# between processes. Spark still applies them when an operator is replayed.
_EXCLUDED_RULES = (
    "CostBasedJoinReorder",
    "DecimalAggregates",
    "FoldablePropagation",
    "InferFiltersFromConstraints",
    "InferFiltersFromGenerate",
    "InferWindowGroupLimit",
    "InjectRuntimeFilter",
    "LimitPushDown",
    "LimitPushDownThroughWindow",
    "MergeScalarSubqueries",
    "MergeSubplans",
    "RemoveLiteralFromGroupExpressions",
)
# More such rules, which `spark.sql.optimizer.excludedRules` cannot exclude.
_SKIPPED_RULES = (
    "ExtractGroupingPythonUDFFromAggregate",
    "ExtractPythonUDFFromAggregate",
    "ExtractPythonUDFs",
    "NormalizeFloatingNumbers",
    "RewriteDistinctAggregates",
)
_LEAST_DRAWN_SEED = 10**9
"""A smaller seed is assumed to be the user's, as Spark picks its own from all 64-bit integers."""


@contextmanager
def planning_settings(catalyst: Catalyst) -> Iterator[None]:
    """Makes the plan and its text the same however the session is tuned.

    The rules that the session excludes stay excluded, as a rule can change a result.
    """
    catalyst.activate()
    with SETTINGS_LOCK:
        excluded = also_excluding(catalyst.spark, *_EXCLUDED_RULES)
        with overriding(catalyst.spark, {**NO_CONSTRAINTS, **WHOLE_PLAN_TEXT, **excluded}):
            yield


def optimize(catalyst: Catalyst, rows: DataFrame) -> Java:
    """The optimized plan, in which the current time is not yet a literal. Needs `planning_settings`."""
    plan, stand_ins = rows._jdf.queryExecution().analyzed(), {}
    if catalyst.contains(plan, "CURRENT_LIKE"):
        stand_ins = _stand_ins_for_time(catalyst)
        # The session's time zone is part of the asset's fingerprint, so it is as good as a constant.
        zone = catalyst.literal(catalyst.spark.conf.get("spark.sql.session.timeZone"))
        replacements = {**stand_ins, catalyst.expression_class("CurrentTimeZone")(): zone}
        plan = _with_inline_tables_as_unions(catalyst, plan)
        plan = plan.transformAllExpressionsWithSubqueries(catalyst.rule(replacements))
        if catalyst.contains(plan, "CURRENT_LIKE"):
            raise NotIncremental("it reads a property of the session, such as current_user()")
    skipped = " ".join([*_EXCLUDED_RULES, *_SKIPPED_RULES])
    plan = compiled("Trees").optimize(plan, catalyst.session.sessionState().optimizer(), skipped)
    if stand_ins:
        plan = plan.transformAllExpressionsWithSubqueries(catalyst.rule({v: k for k, v in stand_ins.items()}))
    plan = _with_field_names_of(catalyst, rows, plan)
    return plan if plan.deterministic() else _with_numbered_seeds(catalyst, plan)


def session_applies(catalyst: Catalyst, name: str) -> bool:
    """Whether the session would apply a rule that `optimize` leaves out. Needs `planning_settings`."""
    excluded = [rule.strip() for rule in (catalyst.spark.conf.get(EXCLUDED_RULES) or "").split(",")]
    return excluded.count(f"{_OPTIMIZER}.{name}") <= _EXCLUDED_RULES.count(name)


def _with_inline_tables_as_unions(catalyst: Catalyst, plan: Java) -> Java:
    """Spark's optimizer would evaluate a `VALUES` list that reads the clock. It leaves a `SELECT` alone."""
    unions, new = {}, catalyst.plan_class
    for table in catalyst.find_plans(plan, "LeafNode"):
        if table.nodeName() == "ResolvedInlineTable":
            columns = items(table.output())
            rows: list[Java] = []
            for row in items(table.rows()):
                named = [  # A union has the column ids of its first input.
                    catalyst.alias(value, column.name(), None if rows else column.exprId())
                    for value, column in zip(items(row), columns, strict=True)
                ]
                rows.append(catalyst.project(named, new("OneRowRelation")()))
            unions[table] = new("Union")(catalyst.seq(rows), False, False) if rows[1:] else rows[0]
    return plan.transformUpWithSubqueries(catalyst.rule(unions)) if unions else plan


def _with_field_names_of(catalyst: Catalyst, rows: DataFrame, plan: Java) -> Java:
    """If Spark drops the first side of a union as empty, structs get the field names of the next side."""
    if "struct<" not in rows.schema.simpleString().removeprefix("struct<"):
        return plan
    named, is_renamed = [], False
    for column, field in zip(catalyst.output_of(plan), rows.schema.fields, strict=True):
        if column.type.simpleString() == field.dataType.simpleString():
            named.append(column.java)
        else:
            value = catalyst.cast(column.java, catalyst.java_type(field.dataType).asNullable())
            named.append(catalyst.alias(value, field.name))
            is_renamed = True
    return catalyst.project(named, plan) if is_renamed else plan


def _with_numbered_seeds(catalyst: Catalyst, plan: Java) -> Java:
    """Spark draws new seeds for each plan. Numbered in order, they give the same digest every time."""
    numbers: dict[int, int] = {}
    numbered = {}
    for function in catalyst.find(plan, "ExpressionWithRandomSeed"):
        seed = function.seedExpression().eval(None) or 0
        if abs(seed) >= _LEAST_DRAWN_SEED:
            number = numbers.setdefault(seed, len(numbers))
            numbered[function] = function.withNewSeed(_LEAST_DRAWN_SEED + number)
    return plan.transformAllExpressionsWithSubqueries(catalyst.rule(numbered))


def clock_functions(catalyst: Catalyst) -> list[Java]:
    zone = catalyst.option(catalyst.spark.conf.get("spark.sql.session.timeZone"))
    new = catalyst.expression_class
    return [new("CurrentTimestamp")(), new("Now")(), new("CurrentDate")(zone), new("LocalTimestamp")(zone)]


def _stand_ins_for_time(catalyst: Catalyst) -> dict[Java, Java]:
    """For each function of the current time, an expression of its type that no rule can fold.

    A `SortOrder` has its child's type, and Spark knows not to evaluate it over the rows of an inline table.
    """
    new = catalyst.expression_class
    ascending = getattr(new("Ascending$"), "MODULE$")
    order = ascending, ascending.defaultNullOrdering(), catalyst.nil
    return {
        function: new("SortOrder")(new("BoundReference")(2**31 - 1 - i, function.dataType(), False), *order)
        for i, function in enumerate(clock_functions(catalyst))
    }
