"""Say what would have made a batch cheaper, from the scans that it really ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial
from os.path import commonprefix
from typing import Any

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.compute.query_tables import SourceTable, rows_to_net
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.cursor_lookup import upstream_cursor
from dagster_ips.iceberg.extent import file_extent
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState

_MAX_HINTS = 3
_MIN_SHARE = 0.5
"""A scan that skips half of a table already follows the table's layout."""
_MAX_KEY_RANGES = 16
"""Keys that are scattered over more ranges than this would hit most files of a sorted table too."""


def advice(tables: Iterable[SourceTable]) -> list[str]:
    """At most one hint for each large source, starting with the one that concerns the most rows."""
    savings = Counter[str]()
    for table in tables:
        if table.size > table.tuning.small_table_rows:
            savings.update(dict(_hints(table).most_common(1)))
    return [f"{hint} {rows:,} rows." for hint, rows in savings.most_common(_MAX_HINTS)]


def _hints(table: SourceTable) -> Counter[str]:
    """Each suggested change to the source's layout, with the rows of the reads that it could prune."""
    source, hints = table.source, Counter[str]()
    if (rewritten := rows_to_net(source)) > _MIN_SHARE * table.size and _may_copy_on_write(source.table):
        change = f"Make updates and deletes of {source.table.name} merge-on-read"
        hints[f"{change}: comparing its rewritten files read"] = rewritten
    for bounds, rows in table.scans:
        if rows > _MIN_SHARE * table.size and (column := _column_to_sort_by(source, bounds)):
            change = f"Partition or sort {source.table.name} by {column}"
            hints[f"{change}: looking up the changed keys read"] += rows
    return hints


def _may_copy_on_write(table: TableState) -> bool:
    """Whether merge-on-read could spare some rewrites. An incremental asset already uses it where it can."""
    modes = (table.properties.get(f"write.{command}.mode") for command in ("merge", "update", "delete"))
    return any(mode != "merge-on-read" for mode in modes) and upstream_cursor(table, table.head) is None


def _column_to_sort_by(source: SourceInput, bounds: Bounds) -> str | None:
    """The first column in which a scan's filter is selective, unless the table is laid out by one already."""
    table = source.table
    if any(_is_laid_out_by(table, field) for field in bounds):
        return None
    for path, field in table.fields.items():
        if field in bounds:
            extent = source.with_retries(
                partial(file_extent, source.manifests, source.span.to_snapshot, field, {})
            )
            if extent.intervals and _is_selective(bounds[field], extent):
                return ".".join(path)
    return None


def _is_selective(wanted: ChangeRange, extent: ChangeRange) -> bool:
    """Whether the wanted values cover a small part of a column's range. True if that range is unknown."""
    lower, upper = extent.lower, extent.upper
    if lower is None or upper is None:
        return True
    shared = len(commonprefix([lower, upper])) if isinstance(lower, str) else 0  # noqa: RUF071

    def position(value: Any) -> float:
        value = min(max(value, lower), upper)
        if isinstance(value, str):
            return int.from_bytes(value[shared:].encode()[:8].ljust(8, b"\0"), "big")
        return float(value)

    covered = sum(
        position(upper if last is None else last) - position(lower if first is None else first)
        for first, last in wanted.at_most(_MAX_KEY_RANGES).intervals
    )
    return covered < _MIN_SHARE * (position(upper) - position(lower))


def _is_laid_out_by(table: TableState, field: Field) -> bool:
    orders = table.metadata.get("sort-orders") or ()
    order: list[dict[str, object]] = next(
        (o["fields"] for o in orders if o["order-id"] == table.metadata.get("default-sort-order-id")), []
    )
    return any(part.get("source-id") == field.id for part in (*table.spec, *order[:1]))
