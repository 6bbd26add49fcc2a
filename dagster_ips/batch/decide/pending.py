"""Find the work that is pending: the cursor, and each source's snapshots after it. Needs no JVM."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dagster_ips.batch.decide import clock, meeting
from dagster_ips.batch.decide.alignment import Wait, align
from dagster_ips.batch.decide.origins import combined, origins_of
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.errors import CursorError, DefinitionError, IPSError
from dagster_ips.iceberg import cursor as cursors, history, schema
from dagster_ips.iceberg.cursor import Clock, Cursor, CursorLookup, Frozen, Layout, Origin, Position
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.schema import Evolution, Fields
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.schema_change import REPLACEMENT_PREFIX


@dataclass(frozen=True)
class Request:
    """What a run asks of its next batch."""

    full_refresh: bool = False
    up_to: Mapping[str, int | None] = field(default_factory=dict)
    """By source, a snapshot to stop at. A snapshot that is not between the cursor and the head is ignored."""
    ignore_limits: bool = False
    applies_clock: bool = False
    """Whether a value that moves all the time is due at once, and not only after the asset's interval."""


@dataclass(frozen=True)
class SourceSpan:
    """The range of one source's snapshots that a batch reads."""

    name: str
    definition: SourceDefinition
    table: TableState
    position: Position | None = None
    """The source's entry in the stored cursor."""
    from_snapshot: int | None = None
    """Exclusive."""
    to_snapshot: int | None = None
    """Inclusive."""
    goal: int | None = None
    """The snapshot at which the run stops. A batch size limit can put `to_snapshot` before it."""
    meeting_point: int | None = None
    """A snapshot before the goal at which even a full refresh stops, as other assets stop there too."""
    withheld: int | None = None
    """The snapshot that would be the goal, if the asset's other sources had caught up with it."""

    @property
    def latest(self) -> int | None:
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


@dataclass(frozen=True)
class PendingWork:
    """A target, its cursor and its sources, as the catalog showed them when the batch was planned."""

    definition: Definition
    request: Request
    target: TableState | None
    stored: CursorLookup
    sources: tuple[SourceSpan, ...]
    wait: Wait | None = field(default=None, kw_only=True)
    clock: int = field(default=0, kw_only=True)
    """The instant at which the batch reads the clock, in microseconds."""

    @property
    def recorded_clock(self) -> Clock | None:
        return self.stored.cursor.clock if self.stored.cursor else None

    @property
    def may_hide_clock(self) -> bool:
        """Release 0.2.0 recorded no settings and no clock, and rebuilt a query that follows the clock."""
        query, definition = self.query, self.definition
        was_rebuilt = bool(query and query.engine and query.settings is None and query.shape is None)
        return was_rebuilt and isinstance(definition.strategy, Auto) and not definition.is_partial

    @property
    def has_clock_moved(self) -> bool:
        is_known = self.cursor is not None and clock.has_moved(self.cursor.clock, self.clock)
        return is_known or self.may_hide_clock

    @property
    def is_clock_due(self) -> bool:
        """Whether the clock alone is reason enough for a batch."""
        interval = 0 if self.request.applies_clock else self.definition.clock_interval_seconds
        return self.cursor is not None and clock.has_moved(self.cursor.clock, self.clock, interval)

    @property
    def frozen(self) -> Frozen | None:
        """What the cursor records of the frozen rows. It outlasts `reset --forget`."""
        return self.stored.cursor.frozen if self.stored.cursor else None

    @property
    def has_new_frozen(self) -> bool:
        return self.definition.frozen != (self.frozen.condition if self.frozen else None)

    @property
    def cursor(self) -> Cursor | None:
        """The stored cursor, or `None` if there is none or `reset --forget` has cleared it."""
        return self.stored.cursor if self.stored.cursor and self.stored.cursor.sources else None

    @property
    def previous_owners(self) -> tuple[str, ...]:
        """The asset's former keys, for its next cursor."""
        cursor = self.stored.cursor
        names = [*cursor.previous_owners, self.stored.owner] if cursor else []
        return tuple(name for name in dict.fromkeys(names) if name and name != self.definition.owner)

    @property
    def is_capped(self) -> bool:
        """Whether a limit leaves snapshots for a further batch."""
        return any(source.to_snapshot != source.goal for source in self.sources)

    @property
    def query(self) -> QueryFingerprint | None:
        """What the cursor records of the function."""
        return self.cursor.query if self.cursor else None

    @property
    def has_new_code(self) -> bool:
        """Whether the function or its config was edited.

        Only Spark can tell whether the query changed too.
        """
        query, definition = self.query, self.definition
        if query is None or definition.output is None:
            return False
        return not query.has_code(definition.code_digest or "") or query.has_other_config(
            definition.config_digest
        )

    @property
    def has_stored_rows(self) -> bool:
        target = self.target
        return target is not None and target.head is not None and target.row_count(target.head) != 0

    @property
    def is_exact(self) -> bool:
        """Whether the target is known to equal the function's result at the cursor."""
        if self.cursor is None:
            return not self.has_stored_rows
        return self.cursor.is_exact and not self.stored.outside_writes

    @property
    def keeps_history(self) -> bool:
        """Whether the target may reflect source rows that the sources no longer had at the cursor."""
        if (stored := self.stored.cursor) and stored.keeps_history is not None:
            return stored.keeps_history
        if self.cursor is None:
            return self.definition.is_partial and self.has_stored_rows
        return self.cursor.is_partial and (
            self.definition.starts_late or self._has_removals(is_pending=False)
        )

    @property
    def refresh_loses_history(self) -> bool:
        """Like `keeps_history`, but for the sources as they are now."""
        return self.definition.output is not None and (
            self.keeps_history or self._has_removals(is_pending=True)
        )

    def _has_removals(self, *, is_pending: bool) -> bool:
        """Whether a source with `deletes="ignore"` may have lost rows.

        With `is_pending` this looks at the snapshots after the cursor, and otherwise at those up to it.
        """
        spans = {source.name: source for source in self.sources}
        for name, recorded in (self.cursor.definition.sources or {}).items() if self.cursor else ():
            span = spans.get(name)
            if not recorded.ignores_deletes:
                continue
            if span is None or span.position is None or span.lost_position:
                return True
            at, head = span.position.snapshot, span.table.branch_head(span.definition.branch)
            if not history.keeps_all_rows(span.table, *((at, head) if is_pending else (None, at))):
                return True
        return False

    @property
    def has_new_row_audits(self) -> bool:
        """Whether the audits that drop or quarantine rows have changed since the last batch."""
        output = self.definition.output
        return output is not None and output.row_audits_digest != (self.cursor and self.cursor.row_audits)

    @property
    def needs_schema(self) -> bool:
        """Whether the function's columns must be checked against the target, even if no row has changed."""
        has_new_rules = self.has_new_row_audits or self.has_new_frozen
        return self.layout is None or has_new_rules or any(s.has_new_schema for s in self.sources)

    @property
    def layout(self) -> Layout | None:
        return self.cursor.layout if self.cursor else None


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


def next_origins(sources: Sequence[SourceSpan]) -> tuple[Origin, ...]:
    """What the target reflects once it has read these spans."""
    parts = (origins_of(s.table, s.definition.branch, s.to_snapshot) for s in sources if s.definition.align)
    return tuple(dict.fromkeys(combined(parts).values()))


def outside_writes(work: PendingWork) -> list[int]:
    """The unexpired snapshots in which other writers changed the target since its last full refresh."""
    target, owners = work.target, (work.definition.owner, *work.previous_owners)
    if target is None:
        return []
    inside = cursors.half_batches(target)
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
            and cursors.changes_files(snapshot)
        ):
            since.append(snapshot.id)
    return found


def batch_id(owner: str, sources: Sequence[SourceSpan], *, is_full: bool, replaces: int | None = None) -> str:
    """An id shared by all attempts at one change. `replaces` is the snapshot that a refresh replaces."""
    spans = sorted((s.name, s.table.uuid, s.from_snapshot, s.to_snapshot) for s in sources)
    return schema.digest([owner, is_full, replaces if is_full else None, spans])


def find_pending_work(
    definition: Definition,
    request: Request,
    *,
    load: Callable[[SourceDefinition], TableState],
    find: Callable[[str], TableState | None],
    assets: Callable[[], Iterable[Definition]] = tuple,
) -> PendingWork:
    """`assets` gives the other assets, among which one may join this asset's target to another."""
    # The target comes first: a source read before it could be older than its cursor, and look rolled back.
    target, stored = find(definition.table), CursorLookup()
    try:
        stored = cursors.find_latest(target, definition.owners) if target else stored
    except CursorError as error:
        if not (request.full_refresh and error.is_corrupt):
            raise
    positions = stored.cursor.sources if stored.cursor else {}
    distinct = {source.full_name: source for source in definition.sources.values()}
    tables = {name: load(source) for name, source in distinct.items()}
    if target and any((t.uuid, t.location) == (target.uuid, target.location) for t in tables.values()):
        raise DefinitionError(f"{definition.table}: it reads its own target. Write to another table.")
    for table in tables.values():
        table.require_unencrypted()
    is_first = not positions and not stored.lost and not request.full_refresh
    sources = tuple(
        _span(name, source, tables[source.full_name], positions.get(name), request, is_first=is_first)
        for name, source in definition.sources.items()
    )
    sources, wait = align(sources, lambda: meeting.peers(definition, assets(), find))
    instant = clock.for_batch(stored.cursor.clock if stored.cursor else None)
    return PendingWork(definition, request, target, stored, sources, wait=wait, clock=instant)


def _span(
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
        end = history.batch_end(steps, limits, former_heads(table, is_main=head == table.head))
    return SourceSpan(name, source, table, position, from_snapshot=start, to_snapshot=end, goal=goal)


def _after_rollback(table: TableState, position: Position, head: int | None) -> tuple[int | None, int | None]:
    """The start and goal that skip every snapshot already read, whose rows the target already reflects."""
    at = position.snapshot
    if at not in table.snapshots or (not position.abandoned and history.between(table, at, head) is not None):
        return at, head
    counted = history.lineages(table, [at, *position.abandoned])
    start = next((snapshot.id for snapshot in table.ancestors(head) if snapshot.id in counted), at)
    return (at, at) if start == head else (start, head)


def former_heads(table: TableState, *, is_main: bool) -> dict[int, int]:
    """The snapshots that have been the table's head, each with the time at which it became the head."""
    inner = cursors.half_batches(table)
    return {
        at: since for at, since in history.former_heads(table, is_main=is_main).items() if at not in inner
    }


def _start(source: SourceDefinition, table: TableState, head: int | None) -> int | None:
    if isinstance(source.start, str):
        return head if source.start == "latest" else None
    return snapshot_at(table, head, source.start)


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
    heads = former_heads(table, is_main=head == table.head)
    for snapshot in ancestors:
        if snapshot.id in heads and heads[snapshot.id] <= moment.timestamp() * 1000:
            return snapshot.id
    oldest = ancestors[-1:]
    if oldest and (oldest[0].parent is not None or oldest[0].sequence_number > 1):
        raise IPSError(f"{table.name}: its history at {moment.isoformat()} has expired. Choose a later time.")
    return None
