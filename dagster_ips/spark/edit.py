"""What a batch does to its target: remove some rows, then add some."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.spark import netting
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.netting import NEW, OLD

FILE, POSITION = "_ips_file", "_ips_pos"
LOCATION = (f"_file AS {FILE}", f"_pos AS {POSITION}")


def plain(rows: DataFrame) -> DataFrame:
    """Stored rows without their location."""
    return rows.drop(FILE, POSITION)


@dataclass(frozen=True)
class Removal:
    """The stored rows that meet `where` and, given `keys`, have one of those in `columns`."""

    where: str
    keys: KeySet | None = None
    columns: Sequence[str] = ()
    located: DataFrame | None = None
    """Just those rows, with `FILE` and `POSITION`, where the strategy has read them already."""
    count: int = 0
    """At least as many rows as `located` has."""

    @classmethod
    def of(cls, rows: DataFrame, count: int, where: str, keys: KeySet, columns: Sequence[str]) -> Removal:
        return cls(where, keys, columns, rows if FILE in rows.columns else None, count)


@dataclass(frozen=True)
class Edit:
    """No DataFrame here reads the staging branch, so each means the same before and after the write."""

    add: DataFrame | None = None
    add_count: int | None = None
    """About how many rows `add` has, where that is known."""
    remove: Removal | None = None
    changed: DataFrame | None = None
    """The rows that come or go, where those are not just `add`."""
    is_computed: bool = True
    """`add` was computed already, so reading it again is cheap and gives the same rows."""
    replaces_all: bool = False

    @property
    def is_empty(self) -> bool:
        return self.add is None and self.remove is None


def replace_keys(
    old: DataFrame, new: DataFrame, keys: KeySet, columns: Sequence[str], where: str = "true"
) -> Edit:
    """Turn `old` into `new`, touching only the keys that differ. `keys` covers both; `where` covers `old`."""
    tallied = netting.materialize(netting.tally([plain(old)], [new]))
    sums = (f"count_if({OLD} > {NEW})", f"count_if({NEW} > {OLD})", f"sum({OLD})", f"sum({NEW})")
    lost, gained, old_size, size = tallied.selectExpr(*sums).collect()[0]
    if not lost:
        return Edit(add=netting.surplus(tallied), add_count=gained) if gained else Edit()
    changed = tallied.where(f"{OLD} != {NEW}").drop(OLD, NEW)
    stale = keys.narrowed(select_keys(tallied.where(f"{OLD} > {NEW}"), columns), lost)
    if lost == old_size:  # No stored row stays, which is usual for an aggregate.
        add, gone = netting.repeated(tallied, NEW), old
    else:
        rewritten = netting.repeated(stale.keep(tallied, columns), NEW)
        add = rewritten.unionByName(netting.surplus(stale.discard(tallied, columns)))
        gone = stale.keep(old, columns)
    return Edit(add if size else None, size, Removal.of(gone, old_size, where, stale, columns), changed)


def combine(first: Edit, second: Edit) -> Edit:
    """Two edits of different keys, under the same key columns and bounds, as one."""
    if first.is_empty or second.is_empty:
        return second if first.is_empty else first
    edits = (first, second)
    adds = [edit.add for edit in edits if edit.add is not None]
    changed = [
        rows for edit in edits if (rows := edit.add if edit.changed is None else edit.changed) is not None
    ]
    add, count = netting.union(adds) if adds else None, sum(edit.add_count or 0 for edit in edits)
    remove = (
        _both(first.remove, second.remove)
        if first.remove and second.remove
        else first.remove or second.remove
    )
    return Edit(add, count, remove, netting.union(changed) if remove else None)


def _both(a: Removal, b: Removal) -> Removal:
    assert a.keys is not None and b.keys is not None
    names = key_names(len(a.columns))
    rows = a.keys.rows.select(*names).union(b.keys.rows.select(*names))
    located = None
    if a.located is not None and b.located is not None:
        located = a.located.select(FILE, POSITION).union(b.located.select(FILE, POSITION))
    return Removal(
        a.where, a.keys.narrowed(rows, a.keys.count + b.keys.count), a.columns, located, a.count + b.count
    )
