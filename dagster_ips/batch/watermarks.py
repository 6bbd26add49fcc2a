"""Each source's place in event time, as the cursor records it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame

from dagster_ips.batch.reading import SourceInput
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.capture import FileSet, capture_whole
from dagster_ips.iceberg.cursor import Position, least, upstream_cursor
from dagster_ips.iceberg.extent import range_fields, stored_ranges
from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.spark import sql


def positions(source: SourceInput, *, may_use_spark: bool) -> tuple[Position, Position]:
    """The source's position before and after the batch."""
    plan, column = source.plan, source.plan.definition.event_time
    before = plan.position
    if before is None or source.is_full or before.event_time != column:
        seen = None
        if column and plan.from_snapshot is not None:
            sides = capture_whole(source.manifests, plan.from_snapshot).sides
            seen = _greatest(
                source,
                column,
                sides,
                lambda: source.reader.at(source.table, plan.from_snapshot),
                may_use_spark,
            )
        before = _position(source, plan.from_snapshot, seen, None)
    seen = before.greatest_event_time
    if column:
        sides = source.change.sides
        is_plain = source.change.is_append_only
        if not may_use_spark:
            sides = [source.change.main]
        newest = _greatest(source, column, sides, lambda: source.changed.rough[0], may_use_spark, is_plain)
        seen = _most(seen, newest)
    return before, _position(source, plan.to_snapshot, seen, before.watermark)


def _position(source: SourceInput, snapshot: int | None, seen: int | None, floor: int | None) -> Position:
    column, table = source.plan.definition.event_time, source.table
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
        event_time=column,
        greatest_event_time=seen,
        has_watermark=bool(marks),
        watermark=_most(floor, least(marks)) if marks else None,
    )


def _most(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _greatest(
    source: SourceInput,
    column: str,
    sides: Sequence[FileSet],
    rows: Callable[[], DataFrame],
    may_use_spark: bool,
    is_plain: bool = True,
) -> int | None:
    """From column bounds where they are exact, which they are for times in files with no deletes."""
    field = range_fields(source.table, [column])[column]
    if field.type not in TEMPORAL:
        raise IPSError(
            f"{source.table.name}: event_time {column!r} is a {field.type}. Use a timestamp or a date."
        )
    values = stored_ranges(source.manifests, sides, [field], from_partitions=False)[field]
    greatest = values.upper
    is_exact = is_plain and not any(side.delete_files for side in sides) and greatest is not None
    if values.intervals and not is_exact and may_use_spark:
        name = sql.quote(*(schema.find(source.table.fields, column) or ()))
        greatest = rows().selectExpr(f"max({sql.stored_value(name, field.type)})").collect()[0][0]
    return None if greatest is None else int(greatest) * (MICROS_PER_DAY if field.type == "date" else 1)
