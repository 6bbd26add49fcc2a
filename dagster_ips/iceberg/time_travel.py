"""Find the versions of a table that its readers have seen, and the one that was current at a given time."""

from __future__ import annotations

import datetime as dt

from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor_lookup, history
from dagster_ips.iceberg.table import TableState


def visible_snapshots(table: TableState, *, is_main: bool) -> dict[int, int]:
    """Like `history.former_heads`, but without the snapshots inside one of this library's batches."""
    inner = cursor_lookup.half_batches(table)
    return {
        at: since for at, since in history.former_heads(table, is_main=is_main).items() if at not in inner
    }


def snapshot_at(table: TableState, head: int | None, point: int | dt.datetime) -> int | None:
    """The snapshot that an id or a time means. A naive time is UTC."""
    if isinstance(point, int):
        if point in table.snapshots:
            return point
        raise IPSError(
            f"{table.name}: there is no snapshot {point}; it may have expired. Choose a later one."
        )
    moment = point if point.tzinfo else point.replace(tzinfo=dt.timezone.utc)
    ancestors = list(table.ancestors(head))
    heads = visible_snapshots(table, is_main=head == table.head)
    for snapshot in ancestors:
        if snapshot.id in heads and heads[snapshot.id] <= moment.timestamp() * 1000:
            return snapshot.id
    oldest = ancestors[-1:]
    if oldest and (oldest[0].parent is not None or oldest[0].sequence_number > 1):
        raise IPSError(f"{table.name}: its history at {moment.isoformat()} has expired. Choose a later time.")
    return None
