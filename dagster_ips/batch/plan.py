"""Decide what the next batch is, from metadata alone. Planning changes nothing and starts no JVM."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.errors import CursorError, IPSError
from dagster_ips.iceberg import cursor as cursors, history, schema
from dagster_ips.iceberg.cursor import Cursor, CursorLookup, Position
from dagster_ips.iceberg.schema import Evolution, Fields
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.layout import NEXT
from dagster_ips.spark.pruning import base_column
from dagster_ips.strategies.columns import mapping_for

FULL_REFRESH_TAG = "ips/full_refresh"
Mode = Literal["noop", "incremental", "full", "refused"]
_UNCHANGED = Evolution({}, frozenset(), ())


@dataclass(frozen=True)
class Request:
    """What a run asks of its next batch."""

    full_refresh: bool = False
    up_to: Mapping[str, int | None] = field(default_factory=dict)
    """For some sources, a snapshot to stop at. It counts only between the cursor and the head."""
    uncut: bool = False


@dataclass(frozen=True)
class SourcePlan:
    name: str
    definition: SourceDefinition
    table: TableState
    position: Position | None
    from_snapshot: int | None
    to_snapshot: int | None
    goal: int | None
    """Where the run stops. Limits can end a batch before it."""
    evolution: Evolution = _UNCHANGED

    @property
    def has_new_schema(self) -> bool:
        return self.position is not None and self.position.schema_digest != self.table.schema_digest

    @property
    def pending_since_ms(self) -> int | None:
        """When the oldest snapshot that this batch takes was committed."""
        steps = history.between(self.table, self.from_snapshot, self.to_snapshot)
        if steps is None and self.to_snapshot is not None:
            return self.table.snapshots[self.to_snapshot].timestamp_ms
        return steps[0].timestamp_ms if steps else None

    @property
    def is_pending(self) -> bool:
        has_new_clock = self.position is not None and self.position.event_time != self.definition.event_time
        return self.from_snapshot != self.to_snapshot or self.has_new_schema or has_new_clock


@dataclass(frozen=True)
class Plan:
    """One batch: what it reads, how it is applied, and why."""

    definition: Definition
    mode: Mode
    reason: str
    target: TableState | None
    found: CursorLookup
    sources: tuple[SourcePlan, ...]

    @property
    def cursor(self) -> Cursor | None:
        return self.found.cursor if self.found.cursor and self.found.cursor.sources else None

    @property
    def is_cut(self) -> bool:
        return any(source.to_snapshot != source.goal for source in self.sources)

    @property
    def batch_id(self) -> str:
        """The same for every attempt at the same change."""
        spans = [(s.name, s.table.uuid, s.from_snapshot, s.to_snapshot) for s in self.sources]
        rebuilt_from = self.found.snapshot if self.mode == "full" else None
        return schema.digest([self.definition.owner, self.mode == "full", rebuilt_from, sorted(spans)])

    def range_columns(self, source: SourcePlan) -> list[str]:
        """The source's columns to report ranges for: those asked for, and the one behind the strategy's."""
        names, needed = list(source.definition.range_columns), self.definition.strategy.range_column
        if needed:
            mapped = mapping_for(source.definition.columns, needed)
            fields = source.table.fields
            if path := base_column(fields, mapped) if mapped else schema.find(fields, needed):
                names.append(".".join(path))
        return list(dict.fromkeys(names))

    def owned_fields(self) -> Fields | None:
        """The target's columns that the function gave, as last published."""
        layout = self.cursor.layout if self.cursor else None
        fields = self.target.past_fields(layout.schema_digest) if self.target and layout else None
        if fields is None or layout is None:
            return None
        foreign = layout.foreign_columns
        return {p: f for p, f in fields.items() if p[0] not in foreign and not p[0].startswith(NEXT)}

    def as_full(self, reason: str) -> Plan:
        whole = tuple(replace(s, from_snapshot=None, to_snapshot=s.goal) for s in self.sources)
        return replace(self, mode="full", reason=reason, sources=whole)

    def fall_back(self, cause: str) -> Plan:
        is_partial = self.definition.is_partial or bool(self.found.cursor and self.found.cursor.is_partial)
        if self.definition.fallback == "full_refresh" and not is_partial:
            return self.as_full(cause)
        why = "the target may hold more than its sources can rebuild" if is_partial else "fallback is 'fail'"
        return self.refuse(f"{cause}. That needs a full refresh, but {why}, so nothing was changed")

    def refuse(self, cause: str) -> Plan:
        remedy = (
            f"Rebuild with the run tag {FULL_REFRESH_TAG}=true, or move the cursor with `dagster-ips reset`."
        )
        return replace(self, mode="refused", reason=f"{self.definition.table}: {cause}. {remedy}")

    def __str__(self) -> str:
        spans = (f"  {s.name} ({s.table.name}): {s.from_snapshot} -> {s.to_snapshot}" for s in self.sources)
        return "\n".join([f"{self.definition.owner}: {self.mode}, {self.reason}", *spans])


def make_plan(
    definition: Definition,
    request: Request,
    *,
    load: Callable[[str], TableState],
    find: Callable[[str], TableState | None],
    time_zone: str | None,
) -> Plan:
    # The target comes first: a source read before it could be older than its cursor, and look rolled back.
    target = find(definition.table)
    found = _find_cursor(target, definition, request)
    positions = found.cursor.sources if found.cursor else {}
    tables = {name: load(name) for name in dict.fromkeys(s.table for s in definition.sources.values())}
    is_first = not positions and not found.lost and not request.full_refresh
    sources = tuple(
        _plan_source(name, source, tables[source.table], positions.get(name), request, is_first=is_first)
        for name, source in definition.sources.items()
    )
    plan = Plan(definition, "incremental", "new snapshots", target, found, sources)
    if request.full_refresh:
        return plan.as_full(f"the run has the tag {FULL_REFRESH_TAG}")
    if found.lost:
        return plan.fall_back(f"the cursor is gone: {found.lost}")
    if plan.cursor is None:
        return _first(plan)
    if cause := changed_definition(plan, time_zone) or _lost_source(plan) or _altered_target(plan):
        return plan.fall_back(cause)
    if any(source.from_snapshot != source.to_snapshot for source in sources):
        return plan
    if any(source.is_pending for source in sources):
        return replace(plan, reason="a source's schema or event time changed")
    if plan.cursor.definition.get("code_version") != definition.code_version:
        return replace(plan, reason="the new code_version is only recorded, as the target cannot be rebuilt")
    return replace(plan, mode="noop", reason="nothing is pending")


def _find_cursor(target: TableState | None, definition: Definition, request: Request) -> CursorLookup:
    try:
        return cursors.find(target, definition.owner) if target else CursorLookup()
    except CursorError as error:
        if request.full_refresh and error.is_corrupt:
            return CursorLookup()
        raise


def _first(plan: Plan) -> Plan:
    definition, target = plan.definition, plan.target
    if definition.starts_late:
        return replace(plan, reason="first run, from the given start")
    summary = target.snapshots[target.head].summary if target and target.head is not None else None
    if summary is not None and summary.get("total-data-files") != "0" and not definition.is_external:
        if plan.found.cursor is None:
            return plan.refuse(
                f"it has rows, and {definition.owner} never published to it. To keep them, adopt the table "
                "with Source(start='latest')"
            )
        if definition.is_partial:
            return plan.fall_back("the cursor was forgotten")
    return plan.as_full("first run")


def _plan_source(
    name: str,
    source: SourceDefinition,
    table: TableState,
    position: Position | None,
    request: Request,
    *,
    is_first: bool,
) -> SourcePlan:
    goal = head = table.branch_head(source.branch)
    start = position.snapshot if position else _start(source, table, head) if is_first else None
    if name in request.up_to:
        bound = request.up_to[name]
        is_after_cursor = start is None or history.between(table, start, bound) is not None
        if is_after_cursor and bound is not None and history.between(table, bound, head) is not None:
            goal = bound
    limits = history.Limits() if request.uncut else source.limits
    limits = replace(limits, stop_before_removals=source.ignores_deletes)
    end = goal
    if limits != history.Limits() and (steps := history.between(table, start, goal)):
        end = history.cut(steps, limits, _former_heads(table, is_main=head == table.head))
    seen = table.past_fields(position.schema_digest) if position else None
    evolution = schema.evolution(seen, table.fields) if seen and seen is not table.fields else _UNCHANGED
    return SourcePlan(name, source, table, position, start, end, goal, evolution)


def _former_heads(table: TableState, *, is_main: bool) -> dict[int, int]:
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
    heads = _former_heads(table, is_main=head == table.head)
    for snapshot in ancestors:
        if snapshot.id in heads and heads[snapshot.id] <= moment.timestamp() * 1000:
            return snapshot.id
    oldest = ancestors[-1:]
    if oldest and (oldest[0].parent is not None or oldest[0].sequence_number > 1):
        raise IPSError(f"{table.name}: its history at {moment.isoformat()} has expired. Choose a later time.")
    return None


def changed_definition(plan: Plan, time_zone: str | None) -> str | None:
    if plan.cursor is None:
        return None
    recorded, definition = plan.cursor.definition, plan.definition
    for part, now in definition.fingerprint(time_zone).items():
        before = recorded.get(part)
        is_unknown = part == "session time zone" and None in (before, now)
        is_only_recorded = part == "code_version" and definition.is_partial
        if before != now and not is_unknown and not is_only_recorded:
            return f"the definition changed: {part} was {before}, and is now {now}"
    if plan.cursor.is_partial and not definition.is_partial:
        return "the definition changed: start is now 'full'"
    return None


def _lost_source(plan: Plan) -> str | None:
    for source in plan.sources:
        position, table = source.position, source.table
        if position is None or position.uuid != table.uuid:
            return f"the source {table.name} was dropped and recreated"
        if position.snapshot is not None and position.snapshot not in table.snapshots:
            return (
                f"snapshot {position.snapshot} of {table.name}, the cursor of {plan.definition.owner}, has "
                "expired"
            )
        if table.past_fields(position.schema_digest) is None:
            return f"the schema that {table.name} had at the cursor has expired"
        if source.evolution.redefined:
            return (
                f"the column {'.'.join(source.evolution.redefined[0])} of {table.name} now means another "
                "field"
            )
    return None


def _altered_target(plan: Plan) -> str | None:
    if plan.target is None or plan.cursor is None or plan.cursor.layout is None:
        return None
    owned = plan.owned_fields()
    if owned is None:
        return "the target does not have the columns that its cursor records"
    for path, was in owned.items():
        now = plan.target.fields.get(path)
        if now is None or now.id != was.id:
            return f"the target's column {'.'.join(path)} was dropped, renamed or replaced"
    return None
