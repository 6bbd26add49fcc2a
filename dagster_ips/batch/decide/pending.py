"""Find the work that is pending: the cursor, and each source's snapshots after it. Needs no JVM."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dagster_ips.batch.decide import clock, peers
from dagster_ips.batch.decide.alignment import Wait, align
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.decide.spans import SourceSpan, next_span
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.errors import CursorError, DefinitionError
from dagster_ips.iceberg import cursor_lookup, history
from dagster_ips.iceberg.cursor import Clock, Cursor, Frozen, Layout
from dagster_ips.iceberg.cursor_lookup import CursorLookup
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.table import TableState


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
    def is_clock_unknown(self) -> bool:
        """Whether a batch must check if the query follows the clock. Never true for a partial target."""
        return bool(self.query and self.query.may_use_clock) and not self.definition.is_partial

    @property
    def has_clock_moved(self) -> bool:
        has_moved = self.cursor is not None and clock.has_moved(self.cursor.clock, self.clock)
        return has_moved or self.is_clock_unknown

    @property
    def is_clock_due(self) -> bool:
        """Whether the clock has moved enough for a batch, even if no source has a new snapshot."""
        interval = 0 if self.request.ignores_clock_interval else self.definition.clock_interval_seconds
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
        recorded = [*cursor.previous_owners, self.stored.owner] if cursor else []
        names = [*recorded, *self.definition.previous_owners]
        return tuple(name for name in dict.fromkeys(names) if name and name != self.definition.owner)

    @property
    def is_capped(self) -> bool:
        """Whether a limit leaves snapshots for a further batch."""
        return any(source.to_snapshot != source.goal for source in self.sources)

    @property
    def query(self) -> QueryFingerprint | None:
        """The query's fingerprint in the cursor."""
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


def find_pending_work(
    definition: Definition,
    request: Request,
    *,
    load: Callable[[SourceDefinition], TableState],
    find: Callable[[str], TableState | None],
    assets: Callable[[], Iterable[Definition]] = tuple,
) -> PendingWork:
    """Load the target and the sources, and find the snapshots that the next batch reads.

    `assets` gives the definitions of all assets, in which to look for this asset's peers.
    """
    # The target comes first: a source read before it could be older than its cursor, and look rolled back.
    target, stored = find(definition.table), CursorLookup()
    try:
        stored = cursor_lookup.find_latest(target, definition.owners) if target else stored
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
        next_span(name, source, tables[source.full_name], positions.get(name), request, is_first=is_first)
        for name, source in definition.sources.items()
    )
    sources, wait = align(sources, lambda: peers.latest_origins(definition, assets(), find))
    instant = clock.for_batch(stored.cursor.clock if stored.cursor else None)
    return PendingWork(definition, request, target, stored, sources, wait=wait, clock=instant)
