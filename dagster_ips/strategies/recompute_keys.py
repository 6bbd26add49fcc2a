"""Recompute the keys that changed, from all their rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.errors import StrategyError
from dagster_ips.spark import netting
from dagster_ips.spark.edit import Edit, replace_keys
from dagster_ips.spark.keys import select_keys
from dagster_ips.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.strategies.columns import (
    names,
    quoted,
    require_alike,
    require_columns,
    required_expression,
    show_keys,
)
from dagster_ips.strategies.inputs import Batch, Work
from dagster_ips.strategies.slices import (
    look_up,
    profile_keys,
)


@dataclass(frozen=True)
class RecomputeKeys(Strategy):
    """For a function that computes each key's output from that key's input: group by, window, join.

    Args:
        keys: Target columns. Each source has them, or says how to compute them in `Source(columns=)`.
    """

    keys: Sequence[str]

    recomputes: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        names(self, "keys", self.keys)

    def check(self, work: Batch, output: DataFrame) -> None:
        require_columns(work, output, self.keys, "key")
        for key in self.keys:
            require_alike(work, output, key)

    def increment(self, work: Work) -> Edit:
        expressions = {s.name: [required_expression(s, key) for key in self.keys] for s in work.inputs}
        changed = [
            select_keys(rows, expressions[source.name])
            for source in work.inputs
            if source.changed_size
            for rows in source.changed.rough
            if rows is not None
        ]
        distinct = netting.materialize(netting.union(changed).distinct())
        keys = profile_keys(work, distinct, self.keys, (source.table for source in work.inputs))
        if not keys.count:
            return Edit()
        slices = {}
        for source in work.inputs:
            mine = [f"({expression})" for expression in expressions[source.name]]
            scan = keys.filter_for(source.table, expressions[source.name])
            source.note_scan(scan.bounds)
            slices[source.name] = keys.keep(source.current.where(scan.where), mine)
        output, columns = netting.materialize(work.call(slices)), quoted(self.keys)
        if stray := show_keys(select_keys(keys.discard(output, columns), columns), self.keys):
            raise StrategyError(
                f"{work.table}: the function returned keys that it was not given, such as {stray}. Under "
                "RecomputeKeys it must keep the keys of its input; if it derives one, say how in "
                "Source(columns=)."
            )
        old, scan = look_up(work, keys, self.keys)
        return replace_keys(netting.materialize(old), output, keys, columns, scan.where)
