"""Map each new row on its own, and append the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from dagster_ips.spark.edit import Edit
from dagster_ips.strategies.base import NeedsFallback, Strategy
from dagster_ips.strategies.inputs import Work


@dataclass(frozen=True)
class AppendRows(Strategy):
    """For a function that maps each row of one source to output rows on its own.

    A batch with removed rows needs the fallback, unless the source has `deletes="ignore"`.
    """

    takes_one_source: ClassVar[bool] = True

    def increment(self, work: Work) -> Edit:
        (source,) = work.inputs
        changed = source.changed
        if not changed.is_append_only:
            if not source.ignores_deletes and not changed.removed.isEmpty():
                raise NeedsFallback(
                    f"rows were removed from {source.table.name}, which AppendRows cannot undo"
                )
            if changed.added.isEmpty():
                return Edit()
        return Edit(work.call({source.name: changed.added}), source.changed_size, is_computed=False)
