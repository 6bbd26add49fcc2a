"""What a batch does to its target: remove some rows, then add some."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.spark import netting
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.netting import NEW, OLD


@dataclass(frozen=True)
class Edit:
    """No DataFrame here reads the staging branch, so each means the same before and after the write."""

    add: DataFrame | None = None
    add_count: int | None = None
    """About how many rows `add` has, where that is known."""
    remove_where: str | None = None
    remove_keys: KeySet | None = None
    """With `remove_where`, narrows the removal to rows whose `key_columns` are one of these."""
    key_columns: Sequence[str] = ()
    changed: DataFrame | None = None
    """The rows that come or go, where those are not just `add`."""
    is_computed: bool = True
    """`add` was computed already, so reading it again is cheap and gives the same rows."""
    replaces_all: bool = False

    @property
    def is_empty(self) -> bool:
        return self.add is None and self.remove_where is None


def replace_keys(
    old: DataFrame, new: DataFrame, keys: KeySet, columns: Sequence[str], where: str = "true"
) -> Edit:
    """Turn `old` into `new`, touching only the keys that differ. `keys` covers both; `where` covers `old`."""
    tallied = netting.materialize(netting.tally([old], [new]))
    sums = (f"count_if({OLD} > {NEW})", f"count_if({NEW} > {OLD})", f"coalesce(sum({NEW}), 0)")
    lost, gained, size = tallied.selectExpr(*sums).collect()[0]
    changed = tallied.where(f"{OLD} != {NEW}").drop(OLD, NEW)
    if not lost:
        return Edit(add=netting.surplus(tallied), add_count=gained) if gained else Edit()
    stale = keys.narrowed(select_keys(tallied.where(f"{OLD} > {NEW}"), columns), lost)
    rewritten = netting.repeated(stale.keep(tallied, columns), NEW)
    add = rewritten.unionByName(netting.surplus(stale.discard(tallied, columns)))
    return Edit(add if size else None, size, where, stale, columns, changed)


def combine(first: Edit, second: Edit) -> Edit:
    """Two edits of different keys, under the same key columns and bounds, as one."""
    if first.is_empty or second.is_empty:
        return second if first.is_empty else first
    edits = (first, second)
    adds = [edit.add for edit in edits if edit.add is not None]
    removing = [(edit, edit.remove_keys) for edit in edits if edit.remove_keys is not None]
    changed = [
        rows for edit in edits if (rows := edit.add if edit.changed is None else edit.changed) is not None
    ]
    add, count = netting.union(adds) if adds else None, sum(edit.add_count or 0 for edit in edits)
    if not removing:
        return Edit(add, count)
    edit, keys = removing[0]
    names = key_names(len(keys.kinds))
    stale = keys.narrowed(
        netting.union([k.rows.select(*names) for _, k in removing]), sum(k.count for _, k in removing)
    )
    return Edit(add, count, edit.remove_where, stale, edit.key_columns, netting.union(changed))
