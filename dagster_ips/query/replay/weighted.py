"""Run operators on a change's added and removed rows in one plan, by passing each row's weight along.

For a small change, planning and compiling cost more than running, so one plan costs half as much as two.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from dagster_ips.jvm.catalyst import Catalyst, Column, Java, column_names
from dagster_ips.query.read.operators import Aggregate, Join, Operator
from dagster_ips.spark.delta import WEIGHT, Delta, WeightedDelta
from dagster_ips.spark.java import compiled


def can_replay_above(root: Operator, below: Operator) -> bool:
    """Whether all the unary operators above `below`, up to `root`, can pass the weight on."""
    return root is below or (_passes_weight(root) and can_replay_above(root.children[0], below))


def replay_above(root: Operator, below: Operator, change: Delta) -> WeightedDelta:
    """Run those operators on the change of `below`.

    An aggregate gives one row for a group's added rows, and one for its removed rows.
    """

    def plan(node: Operator) -> Java:
        if node is below:
            return _to_plan(change, node)
        return compiled("Columns").passingOn(
            node.replay([plan(node.children[0])]), _weight(node.catalyst).java
        )

    return _to_delta(plan(root), root)


def replay_join(join: Join, side: int, change: Delta, other: Java) -> WeightedDelta:
    """Join one side's change to a plan of the other side. The join must output that side's columns."""
    plan = _to_plan(change, join.children[side])
    return _to_delta(join.replay([other, plan] if side else [plan, other]), join)


def _passes_weight(node: Operator) -> bool:
    """Spark pushes no filter below a random function, so each side would compute the other's rows too."""
    is_known = node.name in ("Project", "Filter") or (isinstance(node, Aggregate) and bool(node.groups))
    return is_known and not node.volatile


@lru_cache(maxsize=2)
def _weight(catalyst: Catalyst) -> Column:
    named = [catalyst.alias(catalyst.literal(1), WEIGHT)]
    return catalyst.output_of(catalyst.project(named, catalyst.plan_class("OneRowRelation")()))[0]


def _columns(node: Operator) -> Sequence[Column]:
    return [*node.output, _weight(node.catalyst)]


def _to_plan(change: Delta, node: Operator) -> Java:
    return node.catalyst.to_plan(change.weighted(), _columns(node))


def _to_delta(plan: Java, node: Operator) -> WeightedDelta:
    rows = node.catalyst.to_frame(plan, _columns(node))
    return WeightedDelta(rows.toDF(*column_names(len(node.output)), WEIGHT))
