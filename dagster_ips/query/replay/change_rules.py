"""Derive each operator's change from the changes of its inputs.

Every added row is a row of the new result, and every removed row one of the old result. So no expression is
evaluated on rows that never coexisted, where it might raise an error that the query itself would not.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Expression, column_names
from dagster_ips.query.read.operators import Grouped, Join, Operator, RowWise, Scan, Union
from dagster_ips.query.read.repeatability import gives_same_rows_again, is_change_exact
from dagster_ips.query.replay import weighted
from dagster_ips.query.replay.evaluation import Evaluation
from dagster_ips.query.replay.join_rule import join_change
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.query.replay.versions import NEW_AND_OLD, both_versions
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.invariants import ChangedKeys
from dagster_ips.spark.rows import materialize


def change_of(evaluation: Evaluation, node: Operator) -> Delta | None:
    """`None` if the operator's rows are known to be the same as before."""
    if isinstance(node, Scan):
        change = evaluation.tables[node.table].change(node.columns)
        if change is None:
            return None
        return change.renamed(column_names(len(node.columns)))
    if isinstance(node, RowWise):
        below = node.below_row_wise
        change = change_of(evaluation, below)
        if change is None:
            return None
        if evaluation.takes_one_plan(change) and weighted.can_replay_above(node, below):
            return weighted.replay_above(node, below, change)
        return change.map(lambda rows: evaluation.replay_above(node, below, rows))
    changes = [change_of(evaluation, child) for child in node.children]
    if isinstance(node, Join):
        changes = list(map(_netted_if_from_state, node.children, changes))
    if not any(changes):
        return None
    if isinstance(node, Union):
        return _union_change(evaluation, node, changes)
    if isinstance(node, Join):
        return join_change(evaluation, node, changes)
    assert isinstance(node, Grouped)
    return _grouped_change(evaluation, node, changes)


def _netted_if_from_state(node: Operator, change: Delta | None) -> Delta | None:
    """Cancel equal rows from a state table. An average's sum and count can change while it stays the same."""
    return _netted(node, change) if node.is_from_state and change and not change.only_adds else change


def _netted(node: Operator, change: Delta) -> Delta | None:
    return change.net_or_none()[0] if gives_same_rows_again(node) else change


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


def _grouped_change(evaluation: Evaluation, node: Grouped, changes: list[Delta | None]) -> Delta | None:
    """The groups that changed, before and after."""
    if node.has_one_group:
        return _netted(node, Delta(*(evaluation.rows(node, version) for version in NEW_AND_OLD)))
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
        new, old = (evaluation.rows(node, version, reached) for version in NEW_AND_OLD)
    else:
        inputs = [
            both_versions(evaluation, child, change, Restriction(by, keys))
            for child, change, by in zip(node.children, changes, node.keys, strict=True)
        ]
        new, old = (evaluation.replay(node, version) for version in zip(*inputs, strict=True))
    if node.name in ("Aggregate", "Window") and is_change_exact(node.children[0]):
        new, old = materialize(new), materialize(old)
        found = (_keys_of(evaluation, node, [*node.keys[0], *order], each) for each in (new, old))
        changed.check(*found, allows_other_keys=bool(node.frame))
    return _netted(node, Delta(new, old))


def _keys_of(
    evaluation: Evaluation, node: Operator, keys: Sequence[Expression], rows: DataFrame
) -> DataFrame:
    return evaluation.values(node, [rows], keys)
