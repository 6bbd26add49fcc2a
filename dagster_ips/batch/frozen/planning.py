"""Keep a derived plan from using frozen rows, which may be stale, as its state."""

from __future__ import annotations

from dataclasses import replace

from dagster_ips.batch.frozen.region import columns_in
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method
from dagster_ips.query.read import builder
from dagster_ips.query.read.parsing import ParsedQuery


def builds_on_frozen_rows(plan: DerivedPlan, condition: str) -> bool:
    """Whether a key's stored row is combined with its change, and the key may enter or leave the region."""
    if plan.target.method not in (Method.MERGE, Method.LATEST):
        return False
    keys = {plan.output.columns[i] for i in plan.target.keys}
    return not keys.issuperset(columns_in(condition, plan.output))


def with_filter_on_top(query: ParsedQuery) -> ParsedQuery:
    """The query under `WHERE true`, which makes the planner keep a state table apart from the target."""
    root, catalyst = query.root, query.root.catalyst
    java = catalyst.plan_class("Filter")(catalyst.literal(True), root.java)
    return replace(query, root=builder.build(catalyst, java, root))
