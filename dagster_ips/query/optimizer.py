"""Optimize a query as far as that simplifies it: SQL and DataFrame code then look alike, comma joins have
keys, and subqueries and set operations are joins."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from pyspark.sql import DataFrame

from dagster_ips.query.catalyst import Catalyst, Java, items
from dagster_ips.reasons import NotIncremental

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
    "OptimizeIn",
    "RemoveLiteralFromGroupExpressions",
)
# The same, but Spark's setting cannot exclude them.
_SKIPPED_RULES = (
    "ExtractGroupingPythonUDFFromAggregate",
    "ExtractPythonUDFFromAggregate",
    "ExtractPythonUDFs",
    "NormalizeFloatingNumbers",
    "RewriteDistinctAggregates",
)
_SETTINGS = {
    "spark.sql.optimizer.excludedRules": ",".join(f"{_OPTIMIZER}.{rule}" for rule in _EXCLUDED_RULES),
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.debug.maxToStringFields": str(2**31 - 1),
}


@contextmanager
def planning_settings(catalyst: Catalyst) -> Iterator[None]:
    """Makes the plan and its text the same however the session is tuned."""
    settings = catalyst.spark.conf
    before = {key: settings.get(key, None) for key in _SETTINGS}
    catalyst.activate()
    try:
        for key, value in _SETTINGS.items():
            settings.set(key, value)
        yield
    finally:
        for key, old in before.items():
            settings.unset(key) if old is None else settings.set(key, old)


def optimize(catalyst: Catalyst, rows: DataFrame) -> Java:
    """The optimized plan, in which the current time is not yet a literal. Needs `planning_settings`."""
    plan, stand_ins = rows._jdf.queryExecution().analyzed(), {}
    if catalyst.contains(plan, "CURRENT_LIKE"):
        stand_ins = _stand_ins_for_time(catalyst)
        plan = plan.transformAllExpressionsWithSubqueries(catalyst.rule(stand_ins))
        if catalyst.contains(plan, "CURRENT_LIKE"):
            raise NotIncremental("it reads a property of the session, such as current_user()")
    for max_iterations, rules in _batches(catalyst):
        for _ in range(max_iterations):
            before = plan
            for rule in rules:
                plan = rule(plan)
            if plan.fastEquals(before):
                break
    if stand_ins:
        plan = plan.transformAllExpressionsWithSubqueries(catalyst.rule({v: k for k, v in stand_ins.items()}))
    return plan


def _stand_ins_for_time(catalyst: Catalyst) -> dict[Java, Java]:
    """For each function of the current time, an expression of its type that no rule can fold."""
    zone = catalyst.option(catalyst.spark.conf.get("spark.sql.session.timeZone"))
    new = catalyst.expression_class
    functions = new("CurrentTimestamp")(), new("Now")(), new("CurrentDate")(zone), new("LocalTimestamp")(zone)
    return {
        function: new("BoundReference")(2**31 - 1 - i, function.dataType(), False)
        for i, function in enumerate(functions)
    }


@lru_cache(maxsize=2)
def _batches(catalyst: Catalyst) -> list[tuple[int, list[Java]]]:
    """The session's own rules in their own order: each batch's greatest number of passes, and its rules."""

    def is_wanted(rule: Java) -> bool:
        return rule.ruleName().rpartition(".")[2] not in (*_EXCLUDED_RULES, *_SKIPPED_RULES)

    return [
        (batch.strategy().maxIterations(), [rule.apply for rule in items(batch.rules()) if is_wanted(rule)])
        for batch in items(catalyst.session.sessionState().optimizer().batches())
    ]
