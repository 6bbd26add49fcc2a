"""The rows that an edit adds to a target and removes from it, inside and outside a frozen region."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.frozen.periods import PeriodChange, by_period
from dagster_ips.batch.frozen.region import Region
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta, differing
from dagster_ips.spark.edit import Edit, Removal, without_location
from dagster_ips.spark.rows import conform, has_rows, no_rows


@dataclass(frozen=True)
class EditRows:
    edit: Edit
    columns: T.StructType
    """The output's columns."""
    stored: DataFrame
    """The target's rows before the edit."""
    volatile_columns: Collection[str]

    @property
    def added(self) -> DataFrame:
        if self.edit.add is None:
            return no_rows(self.stored.sparkSession, self.columns)
        return conform(self.edit.add, self.columns)

    def removed(self, where: str) -> DataFrame | None:
        """The stored rows that the edit removes, of those that meet `where`."""
        rows, remove = conform(self.stored, self.columns).where(where), self.edit.remove
        if self.edit.replaces_all:
            return rows
        if remove is None:
            return None
        if (located := self._whole_rows(remove)) is not None:
            return conform(without_location(located), self.columns).where(where)
        return remove.matched(rows)

    def changes(self, region: Region, where: str) -> list[PeriodChange]:
        """How the edit would change the rows that meet `where`. A new column or a load time is no change."""
        stored = {name.lower() for name in self.stored.columns}
        compared = [
            # The last digits of a sum depend on the order of its rows.
            f"CAST({name} AS FLOAT) AS {name}" if each.dataType == T.DoubleType() else name
            for each in self.columns.fields
            if each.name.lower() in stored and each.name not in self.volatile_columns
            for name in [sql.quote(each.name)]
        ]
        change = Delta(self.added.where(where), self.removed(where))
        change = change.map(lambda rows: rows.selectExpr(*compared))
        rows = (
            change.weighted() if change.removed is None else differing(change.consolidated(sorts_maps=True))
        )
        return by_period(rows, region.period())

    def live_part(self, region: Region, *, may_be_empty: bool) -> Edit:
        """The edit without the region's frozen rows. With `may_be_empty`, a job checks if any row is left."""
        edit, live, remove = self.edit, region.live, self.edit.remove
        add, changed = (None if rows is None else rows.where(live) for rows in (edit.add, edit.changed))
        removed = self.removed(live)
        if edit.replaces_all:
            remove, changed = Removal(live), Delta(self.added.where(live), removed).weighted()
        elif remove:
            if (located := self._whole_rows(remove)) is not None:
                located = located.where(live)
            remove = replace(remove, where=sql.all_of([remove.where, live]), located=located)
        if may_be_empty and not edit.replaces_all:
            add = add if has_rows(add) else None
            remove = remove if has_rows(removed) else None
        return Edit(add=add, add_count=edit.add_count, remove=remove, changed=changed)

    def _whole_rows(self, remove: Removal) -> DataFrame | None:
        """The removed rows with all their columns, or `None` if the writer read only keys or positions."""
        located = remove.located
        return located if located is not None and {*self.columns.names} <= {*located.columns} else None
