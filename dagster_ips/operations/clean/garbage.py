"""Find which ICDC tables, state tables, staging branches and pins nothing needs any more."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from dagster_ips.batch.state import state_lifetime, state_tables
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor_lookup, history, icdc, refs
from dagster_ips.iceberg.cursor_lookup import CursorLookup
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.refs import Pin
from dagster_ips.iceberg.table import TableState, read_metadata

ICDC_TABLE, STATE_TABLE, STAGING_BRANCH, PIN = "ICDC table", "state table", "staging branch", "pin"

Decision = tuple[bool, str]
"""Whether an object can be dropped, and why."""


@dataclass(frozen=True)
class Leftover:
    """An object that the library made in a catalog, and the reason to drop or keep it."""

    catalog: str
    kind: str
    """`ICDC table`, `state table`, `staging branch` or `pin`."""
    table: str
    ref: str | None
    reason: str = field(compare=False)


@dataclass(frozen=True)
class Rules:
    cutoff_ms: int
    """An object of an unknown run counts as live if it was made after this time."""
    defined: Collection[tuple[str, str]]
    """The target and key of each defined asset."""
    is_finished: Callable[[str], bool | None]
    """Takes a run's id. Returns `None` if the run is unknown."""
    is_running: Callable[[str], bool]
    """Takes an asset's key. Returns whether a run that may include the asset is in flight."""
    owner: str | None = None
    drop_saved: bool = False


class CatalogScan:
    """One scan of a catalog, which sorts the library's objects into `to_drop` and `kept`.

    Pins are read first, then ICDC tables, then targets. A run makes its pin while it has its ICDC tables,
    and drops those only after publishing, so in this order it cannot slip between two readings.
    """

    def __init__(
        self,
        lake: Lake,
        icdc_namespace: str,
        rules: Rules,
        tables: Iterable[str],
        others: Iterable[TableState],
    ) -> None:
        """`others` are the sources in other catalogs, which may hold pins for this catalog's targets."""
        self.to_drop: list[Leftover] = []
        self.kept: list[Leftover] = []
        self.unreadable: list[str] = []
        self._lake, self._rules = lake, rules
        self._busy: dict[str, str] = {}
        states = list(self._load(name for name in tables if name.rpartition(".")[0] != icdc_namespace))
        pinned = [(state, [pin for pin in refs.pins(state) if pin.catalog is None]) for state in states]
        pinned += [(state, [pin for pin in refs.pins(state) if pin.catalog == lake.name]) for state in others]
        own = dict.fromkeys(self._load(lake.tables(icdc_namespace)))
        for table in filter(icdc.is_icdc, [*own, *states]):
            owner = table.properties.get(icdc.OWNER, "")
            if rules.owner in (None, owner):
                can_drop, reason = self._check_icdc(table, owner)
                if not can_drop:
                    self._busy[owner] = f"{owner} still has the ICDC table {table.name}"
                # An ICDC table in another namespace belongs to another deployment, or only has copied
                # properties.
                if table in own:
                    self._record(ICDC_TABLE, table, None, (can_drop, reason))
        # A target that was renamed still names the state tables of its old name.
        self._named_by = {name: t.name for t in states for name in state_lifetime.named_snapshots(t)}
        for table in states:
            # After an asset's key has changed, the cursor in the table names the owner. The property is the
            # fallback for a table that has no cursor yet.
            owner = next(iter(cursor_lookup.owners(table)), table.properties.get(state_tables.OWNER, ""))
            is_ours = table.name.rpartition(".")[0] == state_tables.namespace(icdc_namespace)
            if state_tables.is_internal(table) and is_ours and rules.owner in (None, owner):
                self._record(STATE_TABLE, table, None, self._check_state(table, owner))
            for branch in refs.staging_branches(table):
                if rules.owner is None or branch.belongs_to(rules.owner):
                    self._record(
                        STAGING_BRANCH, table, branch.name, self._check_run(branch.run_id, branch.created_ms)
                    )
        for table, found in pinned:
            for pin in found:
                if rules.owner in (None, pin.owner):
                    self._record(PIN, table, pin.name, self._check_pin(table, pin))

    def _load(self, names: Iterable[str]) -> Iterator[TableState]:
        for name in names:
            try:
                if table := self._lake.find(name):
                    yield table
            except IPSError as error:
                self.unreadable.append(str(error))

    def _record(self, kind: str, table: TableState, ref: str | None, decision: Decision) -> None:
        can_drop, reason = decision
        (self.to_drop if can_drop else self.kept).append(
            Leftover(table.catalog, kind, table.name, ref, reason)
        )

    def _check_run(self, run_id: str | None, created_ms: int) -> Decision:
        is_finished = self._rules.is_finished(run_id) if run_id else None
        if is_finished is not None:
            return is_finished, f"run {run_id} {'has ended' if is_finished else 'is in flight'}"
        if created_ms <= self._rules.cutoff_ms:
            return True, "its run is unknown, and it is old"
        return False, "its run is unknown, and may be live"

    def _check_icdc(self, table: TableState, owner: str) -> Decision:
        properties = table.properties
        if properties.get(icdc.SAVED) == "true" and not self._rules.drop_saved:
            try:
                now = self._cursor(properties.get(icdc.CURSOR_TABLE, ""), owner)[1].snapshot
            except IPSError:
                now = None
            if now is None or str(now) == properties.get(icdc.CURSOR_SNAPSHOT):
                return False, f"a saved capture that {owner} has not committed"
        created = properties.get(icdc.CREATED_MS) or table.metadata["last-updated-ms"]
        return self._check_run(properties.get(icdc.RUN_ID), int(created))

    def _check_state(self, table: TableState, owner: str) -> Decision:
        try:
            target = self._lake.find(table.properties.get(state_tables.STATE_OF, ""))
            found = (
                [cursor_lookup.find(target, name) for name in {owner, *cursor_lookup.owners(target)}]
                if target
                else []
            )
            own = cursor_lookup.find(table, owner).cursor
        except IPSError as error:
            return False, f"its cursor cannot be read: {error}"
        for each in found:
            if each.cursor and table.name in each.cursor.states:
                return False, f"the cursor of {each.owner} names it"
        if target and table.name in state_lifetime.named_snapshots(target):
            return False, f"a snapshot of {target.name} names it"
        if table.name in self._named_by:
            return False, f"a snapshot of {self._named_by[table.name]} names it"
        has_ended = self._check_run(own.run_id if own else None, table.metadata["last-updated-ms"])[0]
        if not has_ended or owner in self._busy or self._rules.is_running(owner):
            return False, f"a run of {owner} may be about to publish"
        return True, f"no cursor of {owner} names it"

    def _cursor(self, table: str, owner: str) -> tuple[TableState | None, CursorLookup]:
        target = self._lake.find(table)
        return target, cursor_lookup.find(target, owner) if target else CursorLookup()

    def _check_pin(self, source: TableState, pin: Pin) -> Decision:
        rules, owner = self._rules, pin.owner
        is_running = rules.is_running(owner)
        try:
            target, found = self._cursor(pin.target, owner)
        except IPSError as error:
            return False, f"its cursor cannot be read: {error}"
        position = found.cursor.sources.get(pin.source) if found.cursor else None
        at = position.snapshot if position and position.uuid == source.uuid else None
        is_wanted = (pin.target, owner) in rules.defined or bool(found.cursor and not found.cursor.is_asset)
        if is_wanted and at == pin.snapshot:
            return False, f"the cursor of {owner} is here"
        if owner in self._busy:
            return False, self._busy[owner]
        branches = [b for b in refs.staging_branches(target) if b.belongs_to(owner)] if target else []
        if is_running or not all(self._check_run(b.run_id, b.created_ms)[0] for b in branches):
            return False, f"a run of {owner} may be about to publish"
        if not is_wanted and target is None:
            return True, f"{owner} is not defined, and {pin.target} is gone"
        if not is_wanted and target and found.snapshot is not None:
            if _published_by_ms(target, found.snapshot) > rules.cutoff_ms:
                return False, f"{owner} is not defined here, but published lately"
            if at == pin.snapshot:
                return True, f"{owner} is not defined, and has not published lately"
        is_passed = at is not None and history.between(source, pin.snapshot, at)
        if is_passed and history.between(source, at, source.head) is not None:
            return True, f"the cursor of {owner} has passed it"
        if _had_ref(source, pin.name, rules.cutoff_ms):
            return True, f"this catalog has no cursor of {owner}, and the pin is old"
        return False, f"a run of {owner} may be about to publish"


def _published_by_ms(target: TableState, snapshot: int) -> int:
    """The snapshot's time or, if it has expired, that of the oldest one after it."""
    known = target.snapshots.get(snapshot)
    return known.timestamp_ms if known else min(s.timestamp_ms for s in target.ancestors(target.head))


def _had_ref(table: TableState, name: str, moment_ms: int) -> bool:
    """Whether a ref existed at a moment. A ref has no timestamp, so an earlier metadata file is read."""
    if table.metadata["last-updated-ms"] <= moment_ms:
        return True
    earlier = [entry["metadata-file"] for entry in table.metadata_log if entry["timestamp-ms"] <= moment_ms]
    with suppress(OSError):
        return bool(earlier) and name in (read_metadata(table.io, earlier[-1]).get("refs") or {})
    return False
