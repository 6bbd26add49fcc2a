"""Find the *origins* of a snapshot: the upstream snapshots that its rows come from. Needs no JVM."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.errors import CursorError
from dagster_ips.iceberg import cursor as cursors, cursor_lookup
from dagster_ips.iceberg.cursor import Cursor, Origin
from dagster_ips.iceberg.table import TableState

Origins = Mapping[tuple[str, str], Origin]
"""Each origin under two keys: its table's UUID and branch, and its table's name and branch.

The UUID survives a rename of the table or the catalog, and the name survives recreating the table.
"""


def origins_of(table: TableState, branch: str, snapshot: int | None) -> Origins:
    """The snapshot itself and, if an asset published it, the origins in that asset's cursor."""
    upstream = _publisher(table, snapshot)
    found = list(upstream.origins or ()) if upstream else []
    committed_ms = table.snapshots[snapshot].timestamp_ms if snapshot is not None and not found else None
    found.append(Origin(f"{table.catalog}.{table.name}", table.uuid, branch, snapshot, committed_ms))
    return {(key, each.branch): each for each in found for key in (each.uuid, each.table) if key}


def combined(parts: Iterable[Origins]) -> Origins:
    return {key: origin for part in parts for key, origin in part.items()}


def next_origins(sources: Sequence[SourceSpan]) -> tuple[Origin, ...]:
    """The origins for the cursor of a batch that reads these spans."""
    parts = (origins_of(s.table, s.definition.branch, s.to_snapshot) for s in sources if s.definition.align)
    return tuple(dict.fromkeys(combined(parts).values()))


def disagreement(first: Origins, second: Origins) -> Origin | None:
    """An upstream table that is at different snapshots in `first` and `second`, if there is one."""
    differing = (
        origin for key, origin in first.items() if second.get(key, origin).snapshot != origin.snapshot
    )
    return next(differing, None)


def _publisher(table: TableState, snapshot: int | None) -> Cursor | None:
    # Searching the lineage takes time in the number of snapshots, and most snapshots hold their own cursor.
    for key, text in table.snapshots[snapshot].summary.items() if snapshot is not None else ():
        if key.startswith(cursors.PREFIX):
            with suppress(CursorError):
                if (cursor := cursors.parse(table.name, key, text)).is_asset:
                    return cursor
    return cursor_lookup.upstream_cursor(table, snapshot)
