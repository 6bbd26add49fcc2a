"""How far a cursor is behind its source, from metadata alone."""

from __future__ import annotations

from dataclasses import dataclass

from dagster_ips.iceberg import history
from dagster_ips.iceberg.capture import capture
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.table import TableState

_ROW_COUNTS = ("added-records", "deleted-records", "added-position-deletes", "added-equality-deletes")


@dataclass(frozen=True)
class Lag:
    snapshots: int | None
    """`None` where no lineage leads from the cursor to the head, as after a rollback or expiry."""
    rows: int
    """Rows written and deleted. All the rows of a rewritten file count, except in a compaction."""
    since_ms: int | None
    """When the oldest change that is not consumed was committed."""


def lag(table: TableState, cursor: int | None, head: int | None) -> Lag:
    steps = history.between(table, cursor, head)
    if steps is None:
        sides = capture(Manifests(table), cursor, head).sides
        return Lag(None, sum(side.rows for side in sides), _since(table, cursor))
    rows = sum(s.count(key) for s in steps if s.operation != history.COMPACTION for key in _ROW_COUNTS)
    return Lag(len(steps), rows, steps[0].timestamp_ms if steps else None)


def _since(table: TableState, cursor: int | None) -> int | None:
    """When the cursor's snapshot last stopped being the head, as far as the snapshot log still tells."""
    since = None
    for entry in reversed(table.snapshot_log):
        if entry["snapshot-id"] == cursor:
            break
        since = entry["timestamp-ms"]
    return since
