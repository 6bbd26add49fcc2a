"""Find what other writers have done to a target's rows and columns. Needs no JVM."""

from __future__ import annotations

from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.iceberg import cursor as cursors, cursor_lookup, history
from dagster_ips.iceberg.cursor import Layout
from dagster_ips.iceberg.schema import Fields
from dagster_ips.iceberg.table import TableState
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.schema_change import REPLACEMENT_PREFIX


def outside_writes(work: PendingWork) -> list[int]:
    """The unexpired snapshots in which other writers changed the target since its last full refresh."""
    target, owners = work.target, (work.definition.owner, *work.previous_owners)
    if target is None:
        return []
    inside = cursor_lookup.half_batches(target)
    found = [snapshot for snapshot in work.stored.outside_writes if snapshot not in inside]
    since: list[int] = []
    for snapshot in target.ancestors(work.stored.snapshot):
        if any(cursors.PREFIX + owner in snapshot.summary for owner in owners):
            found, since = [*found, *since], []
            if snapshot.count("total-records") == snapshot.count("added-records"):
                break  # A full refresh: nothing older is left.
        elif (
            snapshot.operation != history.COMPACTION
            and snapshot.id not in inside
            and cursor_lookup.changes_files(snapshot)
        ):
            since.append(snapshot.id)
    return found


def owned_fields(target: TableState | None, layout: Layout | None) -> Fields | None:
    """The target's columns that came from the function, as last published."""
    fields = target.fields_for_digest(layout.schema_digest) if target and layout else None
    if fields is None or layout is None:
        return None
    return {
        path: each
        for path, each in fields.items()
        if path[0] not in layout.foreign_columns and not path[0].startswith(REPLACEMENT_PREFIX)
    }


def altered_columns(work: PendingWork) -> Reason | None:
    """A reason for the fallback, if the target has lost a column that came from the function."""
    if work.target is None or work.layout is None:
        return None
    owned = owned_fields(work.target, work.layout)
    if owned is None:
        return Reason(Cause.TARGET_ALTERED, "the target does not have the columns that its cursor records")
    for path, was in owned.items():
        now = work.target.fields.get(path)
        if now is None or now.id != was.id:
            text = f"the target's column {'.'.join(path)} was dropped, renamed or replaced"
            return Reason(Cause.TARGET_ALTERED, text)
    return None
