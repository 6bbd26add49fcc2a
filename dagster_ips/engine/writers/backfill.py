"""Replace some partitions of a target with the matching rows of a full refresh."""

from __future__ import annotations

from dataclasses import replace

from pyspark.sql import DataFrame

from dagster_ips.engine.writers.base import Writer
from dagster_ips.spark import sql
from dagster_ips.spark.edit import Edit, replace_keys
from dagster_ips.spark.keys import profile, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import can_be_key


def backfill(writer: Writer, expression: str, partitions: Partitions, *, has_state: bool) -> Edit:
    """Only rows that differ are touched, so that a backfill which changes nothing commits nothing.

    `has_state` says that the strategy keeps a state table of its own.
    """
    batch, edit = writer.batch, _replace_partitions(writer, expression, partitions)
    # The rows from before `start` need their state too. And from a stale state table, a later batch would
    # bring back the old contents of a lookup.
    if has_state and (batch.is_partial or (batch.has_changed_lookup and not edit.is_empty)):
        return replace(edit, side_edits=writer.full_refresh().side_edits)
    return edit


def _replace_partitions(writer: Writer, expression: str, partitions: Partitions) -> Edit:
    batch = writer.batch
    new = materialize(writer.rows_of_partitions(expression, partitions))
    stored, where = batch.target.rows(like=new), partitions.condition(new, expression)
    is_empty = batch.is_partial and stored.isEmpty()
    partitions.check_values(batch.table, writer.all_rows() if is_empty else stored, expression)
    old = stored.where(where)
    if not writer.row_keys:
        # All the columns that can be compared stand in for a key.
        columns = sql.quoted(f.name for f in new.schema.fields if can_be_key(f.dataType)) or [expression]
        keys = profile(select_keys(old.unionByName(new), columns), batch.tuning)
        return replace_keys(old, new, keys, columns, where)
    columns = sql.quoted(writer.row_keys)
    if batch.has_changed_lookup:
        new = _with_moved_rows(writer, old, new)
    # A key's row may have moved here from another partition, and must not stay there as well.
    keys = profile(materialize(select_keys(old.unionByName(new), columns)), batch.tuning)
    if not keys.count:
        return Edit()
    old, scan = keys.restrict(stored, batch.target.table, columns)
    return replace_keys(old, new, keys, columns, scan.where)


def _with_moved_rows(writer: Writer, old: DataFrame, new: DataFrame) -> DataFrame:
    """`new`, and the rows of the keys that have left these partitions for others."""
    batch, columns = writer.batch, sql.quoted(writer.row_keys)
    gone = profile(materialize(select_keys(old, columns).subtract(select_keys(new, columns))), batch.tuning)
    if not gone.count:
        return new
    moved, _ = gone.restrict(safe_to_filter(writer.all_rows()), batch.target.table, columns)
    return materialize(new.unionByName(moved))
