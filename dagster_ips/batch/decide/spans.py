"""Choose the snapshots of one source that the next batch reads. Needs no JVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import SourceDefinition
from dagster_ips.iceberg import history, schema
from dagster_ips.iceberg.cursor import Position
from dagster_ips.iceberg.schema import Evolution
from dagster_ips.iceberg.table import TableState
from dagster_ips.iceberg.time_travel import snapshot_at, visible_snapshots


@dataclass(frozen=True)
class SourceSpan:
    """The range of one source's snapshots that a batch reads."""

    name: str
    definition: SourceDefinition
    table: TableState
    position: Position | None = None
    """The source's entry in the stored cursor."""
    from_snapshot: int | None = None
    """The snapshot after which the batch starts."""
    to_snapshot: int | None = None
    """The last snapshot that the batch reads."""
    goal: int | None = None
    """The snapshot at which the run stops. A batch size limit can put `to_snapshot` before it."""
    shared_stop: int | None = None
    """A snapshot before the goal at which even a full refresh stops, because the asset's peers stop there."""
    withheld: int | None = None
    """The snapshot that would be the goal, if the asset's other sources had caught up with it."""

    @property
    def latest(self) -> int | None:
        """The snapshot that the run would reach if it did not wait for other sources."""
        return self.goal if self.withheld is None else self.withheld

    @property
    def has_new_schema(self) -> bool:
        return self.position is not None and not self.position.has_schema_of(self.table)

    @property
    def has_new_event_time(self) -> bool:
        return self.position is not None and self.position.event_time != self.definition.event_time

    @property
    def evolution(self) -> Evolution:
        """How the schema has changed since the cursor."""
        seen = self.table.fields_for_digest(self.position.schema_digest) if self.position else None
        if seen and self.has_new_schema:
            return schema.evolution(seen, self.table.fields)
        return Evolution({}, frozenset(), ())

    @property
    def lost_position(self) -> str | None:
        """Why the source can no longer be read at the cursor, if it cannot."""
        if self.position is None:
            return f"the cursor has no position in the source {self.table.name}"
        if self.position.uuid != self.table.uuid:
            return f"the source {self.table.name} was dropped and recreated"
        if self.position.snapshot is not None and self.position.snapshot not in self.table.snapshots:
            return f"snapshot {self.position.snapshot} of {self.table.name}, the cursor, has expired"
        return None

    @property
    def abandoned(self) -> tuple[int, ...]:
        """The former cursor snapshots that were rolled back, including the current one if it was too."""
        if self.position is None or not self.definition.ignores_deletes:
            return ()
        left = (self.position.snapshot,) if self.position.snapshot != self.from_snapshot else ()
        return tuple(
            at for at in (*self.position.abandoned, *left) if at is not None and at in self.table.snapshots
        )

    @property
    def pending_since_ms(self) -> int | None:
        """When the oldest snapshot that this batch takes was committed."""
        steps = history.between(self.table, self.from_snapshot, self.to_snapshot)
        if steps is None and self.to_snapshot is not None:
            return self.table.snapshots[self.to_snapshot].timestamp_ms
        return steps[0].timestamp_ms if steps else None


def batch_id(owner: str, sources: Sequence[SourceSpan], *, is_full: bool, replaces: int | None = None) -> str:
    """An id shared by all attempts at one change. `replaces` is the snapshot that a refresh replaces."""
    spans = sorted((s.name, s.table.uuid, s.from_snapshot, s.to_snapshot) for s in sources)
    return schema.digest([owner, is_full, replaces if is_full else None, spans])


def next_span(
    name: str,
    source: SourceDefinition,
    table: TableState,
    position: Position | None,
    request: Request,
    *,
    is_first: bool,
) -> SourceSpan:
    goal = head = table.branch_head(source.branch)
    start = position.snapshot if position else _start(source, table, head) if is_first else None
    if position and source.ignores_deletes and not request.full_refresh and position.uuid == table.uuid:
        start, goal = _after_rollback(table, position, head)
    if (bound := request.up_to.get(name)) is not None and start != goal:
        is_after_cursor = start is None or history.between(table, start, bound) is not None
        if is_after_cursor and history.between(table, bound, head) is not None:
            goal = bound
    sizes = (
        (None, None, None)
        if request.ignore_limits
        else (source.max_snapshots, source.max_files, source.max_rows)
    )
    limits = history.Limits(*sizes, stop_before_removals=source.ignores_deletes)
    end = goal
    if limits != history.Limits() and (steps := history.between(table, start, goal)):
        end = history.batch_end(steps, limits, visible_snapshots(table, is_main=head == table.head))
    return SourceSpan(name, source, table, position, from_snapshot=start, to_snapshot=end, goal=goal)


def _after_rollback(table: TableState, position: Position, head: int | None) -> tuple[int | None, int | None]:
    """The start and goal that skip every snapshot already read, whose rows the target already reflects."""
    at = position.snapshot
    if at not in table.snapshots or (not position.abandoned and history.between(table, at, head) is not None):
        return at, head
    counted = history.lineages(table, [at, *position.abandoned])
    start = next((snapshot.id for snapshot in table.ancestors(head) if snapshot.id in counted), at)
    return (at, at) if start == head else (start, head)


def _start(source: SourceDefinition, table: TableState, head: int | None) -> int | None:
    if isinstance(source.start, str):
        return head if source.start == "latest" else None
    return snapshot_at(table, head, source.start)
