"""Tell whether a plan can be maintained from new source rows alone, as a partial target must be."""

from __future__ import annotations

from collections.abc import Collection

from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method
from dagster_ips.query.read.operators import Grouped, Join


def needs_old_rows(plan: DerivedPlan, sources: Collection[str]) -> str | None:
    """The part of the query that reads a source's old rows even when rows are only added, or `None`."""
    changeable = {*sources, *(stage.name for stage in plan.states)}
    for stage in plan.stages:
        if stage.root.tables.isdisjoint(sources):
            continue
        if stage.method is Method.RECOMPUTE:
            return "the query's groups would be recomputed from a source, as for a distinct count or a window"
        for node in stage.input.walk():
            if isinstance(node, Grouped) and not node.tables.isdisjoint(sources):
                return f"the query's {node.name} would be recomputed from a source"
            if isinstance(node, Join) and not node.tables.isdisjoint(sources):
                changing = [
                    i for i, child in enumerate(node.children) if not child.tables.isdisjoint(changeable)
                ]
                if len(changing) > 1 or (node.how != "inner" and changing != [node.outer_side]):
                    return "the query's join would read a source's old rows when its other side changes"
    return None
