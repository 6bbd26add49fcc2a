"""Compute each source's snapshot, greatest event time and watermark for the cursor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.capture import FileSet, capture_snapshot
from dagster_ips.iceberg.cursor import Position, least
from dagster_ips.iceberg.cursor_lookup import upstream_cursor
from dagster_ips.iceberg.extent import range_fields, stored_ranges
from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.spark import sql


def positions(source: SourceInput, *, may_use_spark: bool) -> tuple[Position, Position]:
    """The source's position before and after the batch."""
    span, column = source.span, source.span.definition.event_time
    before = span.position
    if before is None or source.is_full or before.event_time != column:
        seen = None
        if column and span.from_snapshot is not None:
            sides = capture_snapshot(source.manifests, span.from_snapshot).sides
            seen = _greatest(source, column, sides, lambda: source.old, may_use_spark)
        before = _position(source, span.from_snapshot, seen, None)
    seen = before.greatest_event_time
    if column:
        sides = source.files.sides
        is_append_only = source.files.is_append_only
        if not may_use_spark:
            sides = [source.files.main]
        newest = _greatest(
            source, column, sides, lambda: source.changed_rows.unnetted.added, may_use_spark, is_append_only
        )
        seen = _max(seen, newest)
    return before, _position(source, span.to_snapshot, seen, before.watermark)


def _position(source: SourceInput, snapshot: int | None, seen: int | None, floor: int | None) -> Position:
    column, table = source.span.definition.event_time, source.table
    marks = [seen] if column else []
    # A table that an incremental asset fills is complete only as far as that asset's own sources are.
    upstream = upstream_cursor(table, snapshot)
    if upstream and any(position.has_watermark for position in upstream.sources.values()):
        marks.append(upstream.watermark)
    return Position(
        table=table.name,
        uuid=table.uuid,
        snapshot=snapshot,
        schema_digest=table.schema_digest,
        schema_id=table.schema_id,
        abandoned=() if source.is_full else source.span.abandoned,
        event_time=column,
        greatest_event_time=seen,
        has_watermark=bool(marks),
        watermark=_max(floor, least(marks)) if marks else None,
    )


def _max(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _greatest(
    source: SourceInput,
    column: str,
    sides: Sequence[FileSet],
    rows: Callable[[], DataFrame],
    may_use_spark: bool,
    is_append_only: bool = True,
) -> int | None:
    """The greatest event time, in microseconds.

    Column bounds give it exactly if no row was deleted. Otherwise Spark computes it, if `may_use_spark`.
    """
    field = range_fields(source.table, [column])[column]
    if field.type not in TEMPORAL:
        raise IPSError(
            f"{source.table.name}: event_time {column!r} is a {field.type}. Use a timestamp or a date."
        )
    values = stored_ranges(source.manifests, sides, [field], from_partitions=False)[field]
    greatest = values.upper
    is_exact = is_append_only and not any(side.delete_files for side in sides) and greatest is not None
    if values.intervals and not is_exact and may_use_spark:
        name = sql.quote(*(schema.find(source.table.fields, column) or ()))
        greatest = rows().selectExpr(f"max({sql.stored_value(name, field.type)})").collect()[0][0]
    return None if greatest is None else int(greatest) * (MICROS_PER_DAY if field.type == "date" else 1)
