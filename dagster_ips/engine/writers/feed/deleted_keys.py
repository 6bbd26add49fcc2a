"""Keep the latest event of each deleted key in a state table. The target holds the other keys.

`LatestWriter` sees the two tables as one, so one look-up finds a key in either.
"""

from __future__ import annotations

from dataclasses import replace

from pyspark.sql import Column, DataFrame, functions as F

from dagster_ips.engine.batch import Batch
from dagster_ips.spark.edit import Edit, Removal
from dagster_ips.spark.keys import select_keys
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import coalesce_if_small, materialize, union

ROLE = "deletes"
"""The role of a change feed's state table, whatever it holds, so that a new argument keeps the table."""


def with_deleted_keys(batch: Batch) -> Batch:
    """The batch, with a target that also reads the state table's rows."""
    state = [batch.state.table] if batch.state.table else []
    return replace(batch, target=replace(batch.target, rejected=[*batch.target.rejected, *state]))


def split(batch: Batch, edit: Edit, like: DataFrame, is_delete: Column) -> Edit:
    """Split an edit: delete events go to the state table, and the rest to the target."""
    if edit.is_empty:
        return edit
    add, remove = like.limit(0) if edit.add is None else edit.add, edit.remove
    deleted = materialize(add.where(is_delete))
    live = replace(
        edit,
        add=None if edit.add is None else add.where(~is_delete),
        changed=None if edit.changed is None else edit.changed.where(~is_delete),
    )
    if edit.removes_all:
        return live.with_side_edit(ROLE, deleted, None)
    if remove is None:
        return live.with_side_edit(ROLE, deleted, deleted.count())

    outdated = materialize(remove.matched(batch.state.located(like)))
    new, old, revived, deleted_again, gone = _count(batch, remove, deleted, outdated)
    live = live.with_side_edit(ROLE, deleted, new, outdated, old)
    replaced = edit.replaced and edit.replaced + RowCounts(
        changed=-(revived + deleted_again + gone), removed=gone + revived + deleted_again - old
    )
    return replace(live, remove=live.remove if remove.count > old else None, replaced=replaced)


def _count(batch: Batch, remove: Removal, deleted: DataFrame, outdated: DataFrame) -> list[int]:
    """Count the state table's added and removed rows, then the revived, re-deleted and newly deleted keys."""
    assert remove.keys is not None
    parts = {
        "added": select_keys(deleted, remove.columns),
        "removed": select_keys(outdated, remove.columns),
        "stored": remove.keys.rows,
    }
    rows = union(keys.withColumn("part", F.lit(name)) for name, keys in parts.items())
    by_key = (
        coalesce_if_small(rows, batch.changed_size, batch.tuning)
        .groupBy(*remove.keys.rows.columns)
        .agg(*(F.expr(f"count_if(part = '{name}') AS {name}") for name in parts))
    )
    (found,) = by_key.selectExpr(
        "sum(added)",
        "sum(removed)",
        "count_if(removed > 0 AND added = 0)",
        "count_if(removed > 0 AND added > 0)",
        "count_if(removed = 0 AND added > 0 AND stored > 0)",
    ).collect()
    return [count or 0 for count in found]
