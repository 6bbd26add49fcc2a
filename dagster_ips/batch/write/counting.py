"""Find out how many rows a staged batch changes, and in which partitions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.definition import Output
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import EVERY_ROW, Edit
from dagster_ips.spark.row_counts import PartitionValues, RowCounts, count_by_partition, count_rows
from dagster_ips.spark.target import Target


def count_batch(
    inputs: Inputs,
    output: Output,
    edit: Edit,
    table: TableState,
    snapshot: int,
    staged: Callable[[], DataFrame],
    *,
    can_read_old: bool,
) -> tuple[RowCounts, PartitionValues | None]:
    """The batch's row counts, in total and by partition.

    The totals need no Spark job if the edit or the snapshot's summary has them.
    """
    old, tuning = inputs.plan.target, inputs.env.tuning
    written, rows_after = table.total(snapshot, "added-records"), table.row_count(snapshot) or 0
    rows_before = (old.row_count(old.head) or 0) if old else 0
    is_rewrite = edit.replaces_all or edit.remove is EVERY_ROW
    if is_rewrite and not output.partition_expr:
        return RowCounts(added=written, removed=rows_before), None
    if edit.remove is None and not output.partition_expr:
        return RowCounts(added=written), None
    changed, keys = edit.changed_rows, edit.remove.columns if edit.remove else ()
    if changed is not None and not is_rewrite and edit.add_count is not None and edit.is_materialized:
        removed = edit.remove.count if edit.remove else 0
        if (
            max(edit.add_count + removed, *(s.changed_size for s in inputs.sources))
            <= tuning.small_batch_rows
        ):
            changed = changed.coalesce(1)

    by_value = None
    if output.partition_expr and edit.replaces_all:
        new = staged()
        before = Target(inputs.env.lake, old, inputs.reader.at).rows(like=new) if can_read_old else None
        changed = Delta(new, before).weighted()
    if output.partition_expr and changed is not None:
        expression, limit = f"({output.partition_expr})", tuning.max_partition_values
        by_value = count_by_partition(
            changed, keys, expression, minutes=output.partition_minutes, limit=limit
        )
        by_value = replace(by_value, are_counts_exact=edit.remove is not EVERY_ROW)

    if is_rewrite:
        return RowCounts(added=written, removed=rows_before), by_value
    if by_value and by_value.is_complete:
        total = sum(by_value.counts.values(), RowCounts())
        if not (total.added and total.removed):  # Otherwise a key may have moved to another partition.
            return total, by_value
    if edit.remove is None or changed is None:
        return RowCounts(added=written), by_value
    if edit.replaced:
        return replace(edit.replaced, added=written - edit.replaced.changed), by_value
    if edit.remove.keys is None and written > tuning.max_compared_rows and not by_value:
        return RowCounts(added=written, removed=max(0, rows_before + written - rows_after)), by_value
    return count_rows(changed, keys), by_value
