"""Derive each operator's change from the changes of its inputs.

Every added row is a row of the new result, and every removed row one of the old result. So no expression is
evaluated on rows that never coexisted, where it might raise an error that the query itself would not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Expression, Java, column_names
from dagster_ips.query.read.operators import Grouped, Join, Operator, RowWise, Scan, Union
from dagster_ips.query.read.repeatability import has_unrepeatable_function, is_change_exact
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.invariants import ChangedKeys
from dagster_ips.spark.local_rows import is_local
from dagster_ips.spark.rows import materialize, union

_VERSIONS = Version.NEW, Version.OLD
"""Added rows join the new version of the other side, and removed rows the old one."""
_SHARE_WORTH_COUNTING = 0.1


def change_of(evaluation: Evaluation, node: Operator) -> Delta | None:
    """`None` if the operator's rows are known to be the same as before."""
    if isinstance(node, Scan):
        change = evaluation.tables[node.table].change(node.columns)
        if change is None:
            return None
        return change.map(lambda rows: rows.toDF(*column_names(len(node.columns))))
    if isinstance(node, RowWise):
        below = _below_row_wise(node)
        change = change_of(evaluation, below)
        if change is None:
            return None
        return change.map(lambda rows: evaluation.replay_above(node, below, rows))
    changes = [change_of(evaluation, child) for child in node.children]
    if isinstance(node, Join):
        changes = list(map(_netted_if_from_state, node.children, changes))
    if not any(changes):
        return None
    if isinstance(node, Union):
        return _union_change(evaluation, node, changes)
    if isinstance(node, Join):
        return _join_change(evaluation, node, changes)
    assert isinstance(node, Grouped)
    return _grouped_change(evaluation, node, changes)


def _below_row_wise(node: Operator) -> Operator:
    while isinstance(node, RowWise):
        (node,) = node.children
    return node


def _netted_if_from_state(node: Operator, change: Delta | None) -> Delta | None:
    """Cancel equal rows from a state table. An average's sum and count can change while it stays the same."""
    return change.net_or_none()[0] if node.is_from_state and change and change.removed is not None else change


def _total(changes: Iterable[Delta | None]) -> Delta | None:
    found = [change for change in changes if change]
    removed = [change.removed for change in found if change.removed is not None]
    return Delta(union(c.added for c in found), union(removed) if removed else None) if found else None


def _union_change(evaluation: Evaluation, node: Union, changes: list[Delta | None]) -> Delta | None:
    """The user's own union decides the types, and the names of nested fields."""

    def replayed(sides: list[DataFrame | None]) -> DataFrame:
        pairs = zip(node.children, sides, strict=True)
        return evaluation.replay(
            node, [node.catalyst.emptied(c.java) if rows is None else rows for c, rows in pairs]
        )

    added = replayed([change.added if change else None for change in changes])
    removed = [change.removed if change else None for change in changes]
    return Delta(added, None if all(rows is None for rows in removed) else replayed(removed))


def _computed(node: Operator, change: Delta) -> Delta:
    """Materialize a change that is read twice, if a join or a union makes it expensive to recompute."""
    return change.materialized() if isinstance(_below_row_wise(node), Join | Union) else change


def _both_versions(
    evaluation: Evaluation, node: Operator, change: Delta | None, wanted: Restriction | None
) -> list[DataFrame | Java]:
    """The operator's wanted rows after and before the batch, from one scan where a second would be large."""
    if change is None:
        return [evaluation.plan(node, Version.NEW, wanted)] * 2
    is_large = (
        wanted
        and wanted.keys.count
        and evaluation.rows_scanned(node, wanted) > evaluation.tuning.large_target_rows
    )
    if not (is_large and node.is_row_wise) or node.volatile or has_unrepeatable_function(node):
        return [evaluation.plan(node, version, wanted) for version in _VERSIONS]
    new = materialize(evaluation.rows(node, Version.NEW, wanted))
    if not is_local(new):
        return [new, evaluation.plan(node, Version.OLD, wanted)]
    added, *removed = (evaluation.filtered(node, rows, wanted) for rows in change.sides)
    return [new, Delta(union([new, *removed]), added).net().added]


def _grouped_change(evaluation: Evaluation, node: Grouped, changes: list[Delta | None]) -> Delta | None:
    """The groups that changed, before and after."""
    if node.has_one_group:
        return Delta(*(evaluation.rows(node, version) for version in _VERSIONS)).net_or_none()[0]
    order = [node.frame.order] if node.frame else []
    changed = ChangedKeys.of(
        (
            change.map(partial(_keys_of, evaluation, child, [*expressions, *order]))
            for child, change, expressions in zip(node.children, changes, node.keys, strict=True)
            if change
        ),
        is_small=evaluation.is_small_batch,
    )
    keys = evaluation.profile(changed.keys)
    if not keys.count:
        return None

    if node.frame:
        reached = Restriction([*node.keys[0], *order], keys).widened(node.frame.above, node.frame.below)
        new, old = (evaluation.rows(node, version, reached) for version in _VERSIONS)
    else:
        inputs = [
            _both_versions(evaluation, child, change, Restriction(by, keys))
            for child, change, by in zip(node.children, changes, node.keys, strict=True)
        ]
        new, old = (evaluation.replay(node, version) for version in zip(*inputs, strict=True))
    if node.name in ("Aggregate", "Window") and is_change_exact(node.children[0]):
        new, old = materialize(new), materialize(old)
        found = (_keys_of(evaluation, node, [*node.keys[0], *order], each) for each in (new, old))
        changed.check(*found, allows_other_keys=bool(node.frame))
    return Delta(new, old).net_or_none()[0]


def _keys_of(
    evaluation: Evaluation, node: Operator, keys: Sequence[Expression], rows: DataFrame
) -> DataFrame:
    return evaluation.values(node, [rows], keys)


def _count_reach(evaluation: Evaluation, rows: DataFrame, node: Operator) -> None:
    """Count the rows that a small table's change reaches, from the key columns, before joining them."""
    if evaluation.size(node) > evaluation.tuning.large_target_rows:
        evaluation.count_replaced(
            rows.count() // 2, node
        )  # Joining a row costs half as much as replacing it.


def _join_change(evaluation: Evaluation, join: Join, changes: list[Delta | None]) -> Delta | None:
    """Join the outer side's change to the inner side, and the inner side's change to unchanged outer rows."""
    outer, inner = join.outer_side, 1 - join.outer_side
    outer_change, inner_change = changes[outer], changes[inner]

    def joined(outer_rows: DataFrame, inner_rows: DataFrame | Java) -> DataFrame:
        return evaluation.replay(join, [inner_rows, outer_rows] if outer else [outer_rows, inner_rows])

    def with_inner_side(sides: Sequence[DataFrame], wanted: Restriction | None) -> Delta:
        if inner_change and len(sides) == 1:
            return Delta(joined(sides[0], evaluation.plan(join.children[inner], Version.NEW, wanted)))
        return Delta(
            *map(joined, sides, _both_versions(evaluation, join.children[inner], inner_change, wanted))
        )

    parts: list[Delta | None] = []
    is_read_twice = bool(inner_change and outer_change and outer_change.removed is not None)
    if outer_change:
        is_narrowed = evaluation.is_worth_narrowing(join, inner)
        if is_narrowed or is_read_twice:
            outer_change = _computed(join.children[outer], outer_change)
        wanted = evaluation.matching_rows(join, inner, outer_change.sides) if is_narrowed else None
        if not wanted or wanted.keys.count or join.how not in ("inner", "semi"):
            parts.append(with_inner_side(outer_change.sides, wanted))
    if inner_change:
        wanted = None
        if join.how != "inner" or evaluation.is_worth_narrowing(join, outer):
            inner_change = _computed(join.children[inner], inner_change)
            wanted = evaluation.matching_rows(join, outer, inner_change.sides)
        if wanted and not wanted.keys.count:
            return _total(parts)
        stayed = evaluation.rows(join.children[outer], Version.OLD, wanted)
        if wanted and wanted.keys.count > _SHARE_WORTH_COUNTING * evaluation.size(join.children[inner]):
            _count_reach(evaluation, stayed, join.children[outer])
        if outer_change and outer_change.removed is not None:
            stayed = Delta(stayed, outer_change.removed).net().added
        if join.how == "inner":
            parts.append(inner_change.map(lambda rows: joined(stayed, rows)))
        else:
            # Whether an outer row has a match depends on the whole inner side, so join it to both the old and
            # the new version.
            stayed, same_keys = materialize(stayed), wanted and Restriction(join.keys[inner], wanted.keys)
            parts.append(with_inner_side([stayed, stayed], same_keys).net_or_none()[0])
    return _total(parts)
