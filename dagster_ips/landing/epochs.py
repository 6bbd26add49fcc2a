"""Find which streaming query lands in a table, and up to which epoch.

An epoch is Spark's number for a micro-batch. Iceberg's sink commits one snapshot for each, even if empty.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from pydantic import ValidationError

from dagster_ips.errors import CheckpointError
from dagster_ips.iceberg.cursor_lookup import lineage
from dagster_ips.iceberg.fingerprint import Stored
from dagster_ips.iceberg.table import Snapshot, TableState

QUERY, EPOCH = "spark.sql.streaming.queryId", "spark.sql.streaming.epochId"
BINDING = "dagster-ips.landing"
RUN = f"{BINDING}.run"
MARKER = f"{BINDING}.marker"
"""Marks an empty snapshot whose only purpose is to tell Iceberg's sink which epoch the table is at."""
NO_EPOCH = -1


class Binding(Stored):
    """Binds a table to a streaming query: at `snapshot`, the table held the epochs of `query` up to `epoch`.

    The binding is stored as a table property, so that it survives snapshot expiry.
    """

    version: Literal[1] = 1
    table_uuid: str
    query: str | None
    """`None` until the first run ends, as Spark chooses the id when it starts."""
    epoch: int
    snapshot: int | None
    sequence_number: int
    partition_by: tuple[str, ...]
    run: str | None
    """The run that is landing, or that was killed while landing. `None` once the run has ended."""
    fault: str | None = None
    """The error of a run that found rows missing or duplicated.

    It is kept until the checkpoint is adopted.
    """


@dataclass(frozen=True)
class LastLandedEpoch:
    """The last epoch in the table's present state."""

    query: str | None = None
    epoch: int = NO_EPOCH

    @property
    def marker(self) -> dict[str, str]:
        """The summary of a snapshot after which the sink skips every epoch up to this one."""
        return {QUERY: str(self.query), EPOCH: str(self.epoch), MARKER: "true"}


def read_binding(table: TableState) -> Binding | None:
    if BINDING not in table.properties:
        return None
    try:
        binding = Binding.model_validate_json(table.properties[BINDING])
    except ValidationError:
        raise CheckpointError(
            f"{table.name}: the table property {BINDING} is corrupt, or was written by a newer release. "
            "Upgrade dagster-ips, or unset the property."
        ) from None
    # A property can be copied along to another table, as by CREATE TABLE LIKE.
    return binding if binding.table_uuid == table.uuid else None


def bind(
    table: TableState, landed: LastLandedEpoch, partition_by: tuple[str, ...], run: str | None
) -> Binding:
    return Binding(
        table_uuid=table.uuid,
        query=landed.query,
        epoch=landed.epoch,
        snapshot=table.head,
        sequence_number=0 if table.head is None else table.snapshots[table.head].sequence_number,
        partition_by=partition_by,
        run=run,
    )


def epoch_of(snapshot: Snapshot) -> int:
    return int(snapshot.summary[EPOCH])


def last_landed_epoch(table: TableState, binding: Binding | None) -> LastLandedEpoch | None:
    """The table's last epoch, or `None` if its history no longer shows it."""
    recorded = LastLandedEpoch(binding.query, binding.epoch) if binding else LastLandedEpoch()
    oldest = None
    for oldest in lineage(table, table.head, QUERY, through_log=binding is not None):
        if binding and oldest.id == binding.snapshot:
            return recorded
        if QUERY in oldest.summary and recorded.query in (None, oldest.summary[QUERY]):
            return LastLandedEpoch(oldest.summary[QUERY], epoch_of(oldest))
        if binding and oldest.parent is not None and oldest.parent == binding.snapshot:
            return recorded
    # A snapshot with no parent need not be the table's first. CREATE OR REPLACE and PyIceberg's expiry also
    # leave one, so the sequence number is checked too.
    if binding is None or oldest is None or (oldest.parent is None and oldest.sequence_number <= 1):
        return LastLandedEpoch(recorded.query)
    has_only_expired = oldest.parent is not None and oldest.sequence_number > binding.sequence_number
    # If no run is recorded as landing, the last run ended normally and recorded its last epoch.
    return recorded if has_only_expired and binding.run is None else None


def snapshots_of(table: TableState, query: str | None) -> list[Snapshot]:
    """The query's snapshots that the sink can see, newest first, back to the last marker."""
    found = []
    for snapshot in table.ancestors(table.head):
        if query is not None and snapshot.summary.get(QUERY) == query:
            found.append(snapshot)
            if MARKER in snapshot.summary:
                break
    return found


def out_of_order(table: TableState, query: str | None) -> tuple[Snapshot, Snapshot] | None:
    """The first snapshot whose epoch is not its predecessor's plus one, and that predecessor."""
    steps = pairwise(reversed(snapshots_of(table, query)))
    return next(((new, old) for old, new in steps if epoch_of(new) != epoch_of(old) + 1), None)


def needed_snapshots(table: TableState) -> list[int]:
    """The snapshots that must not expire. The sink needs the last epoch's snapshot to skip landed batches."""
    needed = [s.id for s in table.ancestors(table.head) if QUERY in s.summary][:1]
    if binding := read_binding(table):
        # Two batches out of order are the evidence on which runs fail until the user adopts the checkpoint.
        needed += [s.id for s in out_of_order(table, binding.query) or ()]
    return needed
