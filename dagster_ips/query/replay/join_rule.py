"""Derive a join's change: the outer side's change joined to the inner side, and the reverse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, functions as F

from dagster_ips.jvm.catalyst import Expression, Java
from dagster_ips.query.read.builder import conjuncts
from dagster_ips.query.read.operators import Join, Operator, Union
from dagster_ips.query.read.repeatability import has_unrepeatable_function
from dagster_ips.query.replay import weighted
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.query.replay.versions import both_versions
from dagster_ips.spark.delta import WEIGHT, Delta, WeightedDelta, with_weight
from dagster_ips.spark.local_rows import is_small, sums
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import materialize, union

_SHARE_WORTH_COUNTING = 0.1
_MAX_INNER_ROWS_PER_OUTER_ROW = 20
_MAX_MATCHING_PAIRS = 200_000


def join_change(evaluation: Evaluation, join: Join, changes: Sequence[Delta | None]) -> Delta | None:
    """`changes` has the change of each of the join's children."""
    outer, inner = join.outer_side, 1 - join.outer_side
    outer_change, inner_change = changes[outer], changes[inner]
    if outer_change:
        is_read_twice = inner_change and not outer_change.only_adds
        if is_read_twice or evaluation.is_worth_narrowing(join, inner):
            outer_change = _computed(join.children[outer], outer_change)
    if inner_change and _narrows_outer_side(evaluation, join):
        inner_change = _computed(join.children[inner], inner_change)
    return _JoinRule(evaluation, join, outer_change, inner_change).change()


@dataclass(frozen=True)
class _JoinRule:
    evaluation: Evaluation
    join: Join
    outer_change: Delta | None
    inner_change: Delta | None

    @property
    def _outer(self) -> int:
        return self.join.outer_side

    @property
    def _inner(self) -> int:
        return 1 - self.join.outer_side

    def change(self) -> Delta | None:
        if self.join.how != "inner" and self.outer_change and self.inner_change and self._can_net:
            return self._from_both_changes(self.outer_change)
        parts = [part for part in (self._from_outer_change(), self._from_inner_change()) if part]
        if not parts:
            return None
        total = parts[0] if len(parts) == 1 else _sum(self.evaluation, parts)
        return total.net() if self._nets_afterwards else total

    @cached_property
    def _nets_afterwards(self) -> bool:
        """Whether to join the outer change to the new inner rows, and the inner change to the old outer rows.

        That takes the fewest plans. But it pairs removed outer rows with added inner rows, once with each
        sign, so the result must be netted before any expression sees it. The join itself must do no more
        with those pairs than compare their keys.
        """
        join, outer, inner = self.join, self.outer_change, self.inner_change
        if not (join.how == "inner" and outer and inner and self._can_net):
            return False
        only_compares_keys = len([*conjuncts(Expression(join.java.condition().get()))]) == len(join.keys[0])
        if not only_compares_keys:
            return False
        return is_small(inner.weighted()) and self._matching_pairs(outer, inner) <= _MAX_MATCHING_PAIRS

    @property
    def _can_net(self) -> bool:
        """Whether the outer change gives the same rows every time, and few enough to net them cheaply."""
        evaluation, join, change = self.evaluation, self.join, self.outer_change
        if not (join.keys[0] and change and evaluation.takes_one_plan(change)):
            return False
        if join.volatile or has_unrepeatable_function(join):
            return False
        outer, inner = (evaluation.size(join.children[side]) for side in (self._outer, self._inner))
        has_few_matches = join.how in ("semi", "anti") or inner <= _MAX_INNER_ROWS_PER_OUTER_ROW * outer
        return has_few_matches and is_small(change.weighted())

    def _matching_pairs(self, outer: Delta, inner: Delta) -> int:
        """How many pairs of a changed outer row and a changed inner row have the same keys."""
        left, right = (
            without_pushdown(self.evaluation.values(child, change.all_rows, keys))
            for child, change, keys in zip(self.join.children, (outer, inner), self.join.keys, strict=True)
        )
        both = with_weight(left, 1).union(with_weight(right, -1)).coalesce(1)
        pairs = F.expr(f"count_if({WEIGHT} > 0) * count_if({WEIGHT} < 0) AS pairs")
        return sums(both.groupBy(*left.columns).agg(pairs), "pairs")[0]

    def _from_outer_change(self) -> Delta | None:
        evaluation, join, change, wanted = self.evaluation, self.join, self.outer_change, None
        if change is None:
            return None
        if evaluation.is_worth_narrowing(join, self._inner):
            wanted = evaluation.matching_rows(join, self._inner, change.all_rows)
        if wanted and not wanted.keys.count and join.how in ("inner", "semi"):
            return None
        if self._nets_afterwards or (evaluation.takes_one_plan(change) and not self.inner_change):
            inner_rows = evaluation.plan(join.children[self._inner], Version.NEW, wanted)
            return weighted.replay_join(join, self._outer, change, inner_rows)
        return self._with_inner_side(change.sides, wanted)

    def _from_inner_change(self) -> Delta | None:
        evaluation, join = self.evaluation, self.join
        if self.inner_change is None or (rows := self._reached_outer_rows()) is None:
            return None
        if join.how != "inner":
            # Whether an outer row has a match depends on the whole inner side, so join it to both the old and
            # the new version.
            rows, reached = materialize(rows), self._reached
            same_keys = reached and Restriction(join.keys[self._inner], reached.keys)
            return self._with_inner_side([rows, rows], same_keys).net_or_none()[0]
        if evaluation.takes_one_plan(self.inner_change):
            outer_rows = join.catalyst.to_plan(rows, join.children[self._outer].output)
            return weighted.replay_join(join, self._inner, self.inner_change, outer_rows)
        return self.inner_change.map(lambda changed: self._joined(rows, changed))

    def _from_both_changes(self, outer_change: Delta) -> Delta | None:
        """Read the inner side once, for the changed outer rows and those that the inner change reaches."""
        evaluation, join, wanted = self.evaluation, self.join, None
        stayed = [] if (rows := self._reached_outer_rows()) is None else [rows]
        if evaluation.is_worth_narrowing(join, self._inner):
            wanted = evaluation.matching_rows(join, self._inner, outer_change.all_rows, also=self._reached)
        sides = [union([changed, *stayed]) for changed in outer_change.sides]
        return self._with_inner_side(sides, wanted).net_or_none()[0]

    @cached_property
    def _reached(self) -> Restriction | None:
        """Selects the outer rows with the keys of the inner change. `None` stands for all outer rows."""
        if not (self.inner_change and _narrows_outer_side(self.evaluation, self.join)):
            return None
        return self.evaluation.matching_rows(self.join, self._outer, self.inner_change.all_rows)

    def _reached_outer_rows(self) -> DataFrame | None:
        """The old outer rows that the inner change may match, or `None` if it can match none."""
        evaluation, wanted = self.evaluation, self._reached
        outer, inner = self.join.children[self._outer], self.join.children[self._inner]
        if wanted and not wanted.keys.count:
            return None
        rows = evaluation.rows(outer, Version.OLD, wanted)
        if wanted and wanted.keys.count > _SHARE_WORTH_COUNTING * evaluation.size(inner):
            _count_reach(evaluation, rows, outer)
        if self.outer_change and not (self._nets_afterwards or self.outer_change.only_adds):
            return Delta(rows, self.outer_change.removed).net().added  # The rows that stayed.
        return rows

    def _with_inner_side(self, sides: Sequence[DataFrame], wanted: Restriction | None) -> Delta:
        """Added outer rows join the new version of the inner side, and removed rows the old one."""
        inner = self.join.children[self._inner]
        if len(sides) == 1:
            return Delta(self._joined(sides[0], self.evaluation.plan(inner, Version.NEW, wanted)))
        versions = both_versions(self.evaluation, inner, self.inner_change, wanted)
        return Delta(*map(self._joined, sides, versions))

    def _joined(self, outer_rows: DataFrame, inner_rows: DataFrame | Java) -> DataFrame:
        inputs = [inner_rows, outer_rows] if self._outer else [outer_rows, inner_rows]
        return self.evaluation.replay(self.join, inputs)


def _narrows_outer_side(evaluation: Evaluation, join: Join) -> bool:
    """Whether the inner side's change is joined to only the outer rows with its keys."""
    return join.how != "inner" or evaluation.is_worth_narrowing(join, join.outer_side)


def _sum(evaluation: Evaluation, changes: Sequence[Delta]) -> Delta:
    if any(map(evaluation.takes_one_plan, changes)):
        return WeightedDelta(union(change.weighted() for change in changes))
    removed = [change.removed for change in changes if change.removed is not None]
    return Delta(union(change.added for change in changes), union(removed) if removed else None)


def _computed(node: Operator, change: Delta) -> Delta:
    """Materialize a change that is read twice, if a join or a union makes it expensive to recompute."""
    return change.materialized() if isinstance(node.below_row_wise, Join | Union) else change


def _count_reach(evaluation: Evaluation, rows: DataFrame, node: Operator) -> None:
    """Count the rows that a small table's change reaches, from the key columns, before joining them."""
    if evaluation.size(node) > evaluation.tuning.large_target_rows:
        # Joining a row costs half as much as replacing it.
        evaluation.count_replaced(rows.count() // 2, node)
