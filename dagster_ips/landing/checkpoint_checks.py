"""Check that a checkpoint matches its table. Otherwise Spark and Iceberg silently repeat or skip rows."""

from __future__ import annotations

from dagster_ips.assets.run_tags import ADOPT_TAG
from dagster_ips.iceberg.table import TableState
from dagster_ips.landing import epochs
from dagster_ips.landing.checkpoint import Checkpoint
from dagster_ips.landing.definition import Landing
from dagster_ips.landing.epochs import NO_EPOCH, Binding, LastLandedEpoch, epoch_of


def mismatch(
    landing: Landing,
    table: TableState | None,
    binding: Binding | None,
    landed: LastLandedEpoch | None,
    checkpoint: Checkpoint,
) -> str | None:
    """The cause and the remedy of a mismatch, or `None` if the checkpoint and the table are at one epoch."""
    shown, adopt = f"the checkpoint {landing.shown_checkpoint}", _adopt(landing.table)
    if binding and binding.fault:
        return binding.fault
    if landed is None:
        return (
            f"the table's history no longer shows which batches of {shown} it holds: the table was replaced, "
            "or its snapshots expired after a run was killed. To land everything again, drop the table and "
            f"delete the checkpoint. Or {adopt} to continue from the checkpoint, whose unfinished batch may "
            "then land twice."
        )
    is_bound = landed.epoch > NO_EPOCH or (binding is not None and checkpoint.query is not None)
    if checkpoint.query is None and (is_bound or checkpoint.planned > NO_EPOCH):
        return (
            f"{shown} is lost or damaged, and a new checkpoint would land the same rows again. Restore the "
            "checkpoint, or correct its path. Or empty its folder, make the stream start after the landed "
            f"rows (by its offsets, or by moving the landed files away), and {adopt}."
        )
    is_unused = checkpoint.planned == NO_EPOCH and landed.epoch == NO_EPOCH
    if is_unused:
        if table and binding is None and table.may_have_files:
            return (
                "the table has rows from another writer, and the stream may hold the same rows. Land in a "
                f"new table, or make the stream start after those rows and {adopt}."
            )
        return None
    if table is None or not is_bound or landed.query not in (None, checkpoint.query):
        return (
            f"{shown} belongs to another table, or to a dropped table of the same name. Give the table its "
            f"own checkpoint (an empty folder, if the table is new), or {adopt} to land only the rows that "
            "this checkpoint has not read."
        )
    if landed.epoch > checkpoint.planned:
        kept = [s.id for s in epochs.snapshots_of(table, landed.query) if epoch_of(s) == checkpoint.committed]
        rollback = f", or roll the table back to snapshot {kept[0]} to land the rest again" if kept else ""
        return (
            f"{shown} is stale: it ends at batch {checkpoint.planned}, and the table holds batch "
            f"{landed.epoch}. Restore the newest checkpoint{rollback}. Or {adopt}, which lands the batches "
            f"after {checkpoint.committed} a second time."
        )
    if landed.epoch < checkpoint.committed:
        return (
            f"the table was rolled back, or {shown} has been used for another table: the checkpoint has "
            f"finished batch {checkpoint.committed}, and the table lacks those from {landed.epoch + 1} on. "
            f"Set the table to its newest snapshot, or {adopt} to continue without the rows of those batches."
        )
    return epochs_out_of_order(table, landed.query)


def epochs_out_of_order(table: TableState, query: str | None) -> str | None:
    """The cause and the remedy, if the table skips or repeats an epoch."""
    if (found := epochs.out_of_order(table, query)) is None:
        return None
    new, old = found
    if epoch_of(new) > epoch_of(old):
        return (
            f"the table was rolled back to snapshot {old.id} while a run was landing, so it lacks batches "
            f"{epoch_of(old) + 1} to {epoch_of(new) - 1}. To continue without their rows, "
            f"{_adopt(table.name)}."
        )
    return (
        f"two queries on one checkpoint both landed batch {epoch_of(new)}, in snapshots {old.id} and "
        f"{new.id}. Stop the other query, delete the rows that {new.id} added, and {_adopt(table.name)}."
    )


def break_in_history(table: TableState, query: str | None, last_seen: int | None) -> str | None:
    """The cause and the remedy, if snapshot `last_seen` is not an ancestor of the newest batch."""
    newest = next(iter(epochs.snapshots_of(table, query)), None)
    if newest is None or last_seen not in table.snapshots:
        return None
    before = list(table.ancestors(newest.id))
    is_cut_by_expiry = before[-1].parent is not None
    is_older = newest.timestamp_ms < table.snapshots[last_seen].timestamp_ms
    if is_cut_by_expiry or is_older or any(snapshot.id == last_seen for snapshot in before):
        return None
    return (
        "the table was replaced or rolled back while a run was landing, so it lacks the rows of snapshot "
        f"{last_seen}. To land everything again, drop the table and delete the checkpoint. Or "
        f"{_adopt(table.name)} to continue without those rows."
    )


def _adopt(table: str) -> str:
    return f"run once with the tag {ADOPT_TAG}={table}"
