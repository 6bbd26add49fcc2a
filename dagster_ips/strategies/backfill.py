"""Replace some partitions of a target with the matching rows of the whole result."""

from __future__ import annotations

from pyspark.sql import DataFrame

from dagster_ips.spark import netting
from dagster_ips.spark.edit import Edit, replace_keys
from dagster_ips.spark.keys import profile, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.types import can_be_key, kind_of, type_of
from dagster_ips.strategies.base import Strategy
from dagster_ips.strategies.columns import quoted
from dagster_ips.strategies.inputs import Work
from dagster_ips.strategies.slices import stored_filter


def backfill(work: Work, strategy: Strategy, expression: str, partitions: Partitions) -> Edit:
    """Only rows that differ are touched, so that a backfill which changes nothing commits nothing."""
    new = netting.materialize(strategy.within(work, expression, partitions))
    where = partitions.condition(expression, kind_of(type_of(new, expression)))
    old = work.stored.where(where)
    is_empty = work.is_partial and work.stored.isEmpty()
    partitions.check_values(work.table, strategy.whole(work) if is_empty else work.stored, expression)
    if not strategy.row_keys:
        columns = _identity(new) or [expression]
        keys = profile(select_keys(old.unionByName(new), columns))
        return replace_keys(old, new, keys, columns, where)
    # A key's row may have moved here from another partition, and must not stay there as well.
    columns = quoted(strategy.row_keys)
    keys = profile(netting.materialize(select_keys(old.unionByName(new), columns)))
    if not keys.count:
        return Edit()
    where = stored_filter(work, keys, columns).where
    return replace_keys(keys.keep(work.stored.where(where), columns), new, keys, columns, where)


def _identity(rows: DataFrame) -> list[str]:
    """Where rows have no key, all the columns that can be compared stand in for one."""
    return quoted(field.name for field in rows.schema.fields if can_be_key(field.dataType))
