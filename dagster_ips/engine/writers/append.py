"""Append the rows that the query adds."""

from __future__ import annotations

from dagster_ips.engine.writers.base import Writer
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark.edit import Edit


class AppendWriter(Writer):
    def increment(self) -> Edit:
        (source,) = self.batch.sources
        if (change := self.query.change()) is None:
            return Edit()
        if change.removed is not None:
            raise NeedsFallback(
                Cause.ROWS_REMOVED,
                f"rows were removed from {source.table.name}, which AppendRows cannot undo for a query that "
                "cannot be read",
            )
        return Edit(add=change.added, add_count=source.changed_size, is_materialized=False)
