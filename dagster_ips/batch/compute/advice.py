"""Say what would have made a batch cheaper, from the scans that it really ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.compute.query_tables import SourceTable, rows_to_net
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.cursor_lookup import upstream_cursor
from dagster_ips.iceberg.extent import file_extent
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState

_MAX_HINTS = 3
_MIN_SHARE = 0.5
"""A scan that skips half of a table already follows the table's layout."""


def advice(tables: Iterable[SourceTable]) -> list[str]:
    """At most one hint for each large source, starting with the one that would save the most rows."""
    savings = Counter[str]()
    for table in tables:
        if table.size > table.tuning.small_table_rows:
            savings.update(dict(_hints(table).most_common(1)))
    return [
        f"{hint}: the batch read {rows:,} rows for that." for hint, rows in savings.most_common(_MAX_HINTS)
    ]


def _hints(table: SourceTable) -> Counter[str]:
    """Each suggested change to the source's layout, with the rows of the reads that it could prune."""
    source, hints = table.source, Counter[str]()
    if (rewritten := rows_to_net(source)) > _MIN_SHARE * table.size and _may_copy_on_write(source.table):
        hints[f"Make updates and deletes of {source.table.name} merge-on-read"] = rewritten
    for bounds, rows in table.scans:
        if rows > _MIN_SHARE * table.size and (column := _column_to_sort_by(source, bounds)):
            hints[f"Partition or sort {source.table.name} by {column}"] += rows
    return hints


def _may_copy_on_write(table: TableState) -> bool:
    """Whether merge-on-read could spare some rewrites. An incremental asset already uses it where it can."""
    modes = (table.properties.get(f"write.{command}.mode") for command in ("merge", "update", "delete"))
    return any(mode != "merge-on-read" for mode in modes) and upstream_cursor(table, table.head) is None


def _column_to_sort_by(source: SourceInput, bounds: Bounds) -> str | None:
    """The first column of a scan's filter that has several values, unless the table is laid out by one."""
    table = source.table
    if any(_is_laid_out_by(table, field) for field in bounds):
        return None
    for path, field in table.fields.items():
        if field in bounds:
            extent = source.with_retries(
                partial(file_extent, source.manifests, source.span.to_snapshot, field, {})
            )
            if extent.intervals and (extent.lower is None or extent.lower != extent.upper):
                return ".".join(path)
    return None


def _is_laid_out_by(table: TableState, field: Field) -> bool:
    orders = table.metadata.get("sort-orders") or ()
    order: list[dict[str, object]] = next(
        (o["fields"] for o in orders if o["order-id"] == table.metadata.get("default-sort-order-id")), []
    )
    return any(part.get("source-id") == field.id for part in (*table.spec, *order[:1]))
