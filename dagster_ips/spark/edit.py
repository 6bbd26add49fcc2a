"""What a batch does to its target: remove some rows, then add some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame

from dagster_ips.spark.delta import ADDED_COPIES, WEIGHT, Delta, differing, repeat, with_weight
from dagster_ips.spark.keys import KeySet, select_keys
from dagster_ips.spark.local_rows import sums
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import union

FILE, POSITION = "_ips_file", "_ips_pos"


def without_location(rows: DataFrame) -> DataFrame:
    """Stored rows without their file and position."""
    return rows.drop(FILE, POSITION)


@dataclass(frozen=True)
class Removal:
    """The stored rows that meet `where` and, given `keys`, have one of those keys in `columns`."""

    where: str
    keys: KeySet | None = None
    columns: Sequence[str] = ()
    located: DataFrame | None = None
    """Exactly the rows to remove, with `FILE` and `POSITION`, if the writer has already read them."""
    count: int = 0
    """An upper bound on the rows in `located`."""

    @classmethod
    def of(cls, rows: DataFrame, count: int, where: str, keys: KeySet, columns: Sequence[str]) -> Removal:
        return cls(where, keys, columns, located=rows if FILE in rows.columns else None, count=count)

    def matched(self, rows: DataFrame) -> DataFrame:
        """Those of the rows that are to be removed."""
        rows = rows.where(self.where)
        return rows if self.keys is None else self.keys.semi_join(rows, self.columns)

    def unmatched(self, rows: DataFrame) -> DataFrame:
        """Those of the rows that stay."""
        outside = rows.where(f"NOT coalesce({self.where}, false)")
        if self.keys is None:
            return outside
        return outside.unionByName(self.keys.anti_join(rows.where(self.where), self.columns))


EVERY_ROW = Removal("true")


@dataclass(frozen=True, kw_only=True)
class Edit:
    """A writer's output. No DataFrame here reads the staging branch, so staging changes none of them."""

    add: DataFrame | None = None
    add_count: int | None = None
    """About how many rows `add` has, if that is known."""
    remove: Removal | None = None
    changed: DataFrame | None = None
    """The rows that are added or removed, each with its `WEIGHT`, if those are not just `add`."""
    replaced: RowCounts | None = None
    """How many stored rows are updated and deleted, if that is known and `add` repeats no stored row."""
    is_materialized: bool = True
    """Whether reading `add` again is cheap and gives the same rows."""
    replaces_all: bool = False
    keys: KeySet | None = None
    """Covers the keys of all the added and removed rows, if the writer has already found them."""
    side_edits: Mapping[str, Edit] = field(default_factory=dict)
    """By role, the edits of the side tables: state tables of rows that are kept out of the target."""

    @property
    def is_empty(self) -> bool:
        return self.add is None and self.remove is None

    @property
    def changed_rows(self) -> DataFrame | None:
        return with_weight(self.add, 1) if self.changed is None and self.add is not None else self.changed

    @property
    def removes_all(self) -> bool:
        return self.replaces_all or self.remove is EVERY_ROW

    def applied_to(self, rows: DataFrame) -> DataFrame:
        """The rows after the edit."""
        if self.replaces_all:
            rows = rows.limit(0)
        elif self.remove:
            rows = self.remove.unmatched(rows)
        return rows if self.add is None else rows.unionByName(self.add)

    def with_side_edit(
        self,
        role: str,
        added: DataFrame,
        added_count: int | None,
        removed: DataFrame | None = None,
        removed_count: int = 0,
    ) -> Edit:
        """Split off a side table's part of an edit for which a writer read that table and the target as one.

        Args:
            role: What the side table holds.
            added: The rows that go to the side table. The caller takes them out of `add`.
            added_count: Their number. It may be `None` if the edit removes all rows.
            removed: The side table's rows that `remove` matches, with any `FILE` and `POSITION`.
            removed_count: Their number.
        """
        remove, side = self.remove, Edit()
        if added_count or self.removes_all:
            side = Edit(add=added, add_count=added_count, replaces_all=self.removes_all)
        if remove and removed is not None:
            if removed_count:
                located = removed if FILE in removed.columns else None
                side = replace(side, remove=replace(remove, located=located, count=removed_count))
            if remove.located is not None:  # Read as the target's, a side table's rows have no location.
                remove = replace(remove, located=remove.located.where(f"{FILE} IS NOT NULL"))
        return replace(self, remove=remove, side_edits={**self.side_edits, role: side})


def overwrite(rows: DataFrame, changed: DataFrame) -> Edit:
    """Write the whole target again, with no comparison. `changed` covers the rows that differ."""
    return Edit(add=rows, remove=EVERY_ROW, changed=with_weight(changed, 1), is_materialized=False)


def replace_keys(old: DataFrame, new: DataFrame, keys: KeySet, columns: Sequence[str], where: str) -> Edit:
    """Turn `old` into `new`, touching only the keys that differ. `keys` covers both; `where` covers `old`."""
    rows = Delta(added=new, removed=without_location(old)).consolidated(is_materialized=True)
    edit = _differences(rows, old, keys, columns, where)
    assert edit
    return edit


def apply_change(
    old: DataFrame, change: Delta, keys: KeySet, columns: Sequence[str], where: str
) -> Edit | None:
    """Like `replace_keys`, given the change to `old`. `None` if it removes a row that `old` lacks."""
    rows = change.consolidated(is_materialized=True, stored=without_location(old))
    return _differences(rows, old, keys, columns, where)


def _differences(
    rows: DataFrame, old: DataFrame, keys: KeySet, columns: Sequence[str], where: str
) -> Edit | None:
    terms = f"{WEIGHT} < 0", f"{WEIGHT} > 0", ADDED_COPIES, WEIGHT, f"{ADDED_COPIES} < 0"
    lost, gained, new_size, growth, lacking = sums(rows, *terms)
    if lacking:
        return None
    if not lost:
        return Edit(add=repeat(rows, WEIGHT), add_count=gained) if gained else Edit()
    old_size = new_size - growth
    stale = keys.subset(select_keys(rows.where(f"{WEIGHT} < 0"), columns), lost)
    if lost == old_size:  # No stored row stays, which is usual for an aggregate.
        add, removed = repeat(rows, ADDED_COPIES), old
    else:
        rewritten = repeat(stale.semi_join(rows, columns), ADDED_COPIES)
        add = rewritten.unionByName(repeat(stale.anti_join(rows, columns), WEIGHT))
        removed = stale.semi_join(old, columns)
    removal = Removal.of(removed, old_size, where, stale, columns)
    return Edit(add=add if new_size else None, add_count=new_size, remove=removal, changed=differing(rows))


def combine(first: Edit, second: Edit) -> Edit:
    """Merge two edits that touch different keys, and have the same key columns and `where` filter."""
    if first.is_empty or second.is_empty:
        return second if first.is_empty else first
    edits, remove = (first, second), first.remove or second.remove
    if first.remove and second.remove:
        remove = _combine_removals(first.remove, second.remove)
    adds = [edit.add for edit in edits if edit.add is not None]
    return Edit(
        add=union(adds) if adds else None,
        add_count=sum(edit.add_count or 0 for edit in edits),
        remove=remove,
        changed=union(edit.changed_rows for edit in edits if edit.changed_rows is not None),
    )


def _combine_removals(a: Removal, b: Removal) -> Removal:
    assert a.keys is not None and b.keys is not None
    located = None
    if a.located is not None and b.located is not None:
        located = union(rows.select(FILE, POSITION) for rows in (a.located, b.located))
    keys = a.keys.subset(a.keys.rows.union(b.keys.rows), a.keys.count + b.keys.count)
    return Removal(a.where, keys, a.columns, located, a.count + b.count)
