"""Work out which of a table's snapshots may expire, by its own settings and by what readers need."""

from __future__ import annotations

import time
from collections.abc import Iterable

from dagster_ips.iceberg import cursor_lookup, refs
from dagster_ips.iceberg.table import MAIN, Snapshot, TableState

MAX_AGE = "history.expire.max-snapshot-age-ms"
_MIN_COUNT = "history.expire.min-snapshots-to-keep"
_MAX_REF_AGE = "history.expire.max-ref-age-ms"
DEFAULT_MAX_AGE_MS = 5 * 86_400_000


def _ref_setting(table: TableState, branch: str, name: str) -> int | None:
    value: int | None = (table.metadata.get("refs") or {}).get(branch, {}).get(name)
    return value


def max_age_ms(table: TableState, branch: str | None = None) -> int:
    """The age at which the table, or one of its branches, lets a snapshot expire."""
    own = _ref_setting(table, branch, "max-snapshot-age-ms") if branch else None
    return own or table.int_property(MAX_AGE, DEFAULT_MAX_AGE_MS)


def is_set(table: TableState) -> bool:
    """Whether the table or its main branch sets a retention, in place of Iceberg's default."""
    return MAX_AGE in table.properties or bool(_ref_setting(table, MAIN, "max-snapshot-age-ms"))


def invalid_setting(table: TableState) -> str | None:
    """A retention property that is not a whole number. -1, meant as no limit, would expire every snapshot."""
    keys = MAX_AGE, _MIN_COUNT, _MAX_REF_AGE
    return next((key for key in keys if not table.properties.get(key, "0").isdecimal()), None)


def may_delete_files(table: TableState) -> bool:
    return table.is_enabled("gc.enabled", default=True)


def _oldest_ms(table: TableState, snapshots: Iterable[int | None], at_most: int) -> int:
    """The time of the oldest of these snapshots that the table still has, if that is before `at_most`."""
    return min([at_most, *(table.snapshots[at].timestamp_ms for at in snapshots if at in table.snapshots)])


def own_cursors(table: TableState) -> list[int | None]:
    """The snapshots that hold the table's cursors."""
    return [cursor_lookup.find(table, owner).snapshot for owner in cursor_lookup.owners(table)]


def _is_aged_out(table: TableState, name: str, now: int) -> bool:
    """Whether Iceberg's next expiry removes the ref."""
    age = _ref_setting(table, name, "max-ref-age-ms") or table.int_property(_MAX_REF_AGE, 0)
    head = table.snapshots.get(table.refs[name])
    return name != MAIN and head is not None and 0 < age < now - head.timestamp_ms


def _ancestors_with_cursor(table: TableState, retained: set[int]) -> set[int]:
    """The ancestors that each retained snapshot needs, back to the batch that stored its cursor.

    A compaction stores no cursor, so after a rollback to it the cursor is read from an ancestor.
    """
    found, halves = set[int](), cursor_lookup.half_batches(table)
    for start in retained - halves:
        path = []
        for each in table.ancestors(start):
            if each.id != start and each.id in retained:
                break
            path.append(each.id)
            if cursor_lookup.is_stored_in(each):
                found.update(path)
                break
    return found


def expirable(
    table: TableState, needed: Iterable[int | None], named: Iterable[int] = (), age_ms: int | None = None
) -> list[Snapshot]:
    """The snapshots that may expire.

    The oldest cursor, pin or `needed` snapshot is kept, with all later snapshots. So is the snapshot that
    was the head when the retention period began, because time travel to that moment reads it.

    Args:
        table: The table.
        needed: Snapshots to keep, along with all later ones.
        named: Single snapshots to keep.
        age_ms: The age at which a snapshot expires, in place of the table's.
    """
    now, named = int(time.time() * 1000), set(named)
    kept = [*needed, *own_cursors(table), *(pin.snapshot for pin in refs.pins(table))]
    main_age = _ref_setting(table, MAIN, "max-snapshot-age-ms")
    start = now - max(max_age_ms(table) if age_ms is None else age_ms, main_age or 0)
    earlier_heads = [entry["snapshot-id"] for entry in table.snapshot_log if entry["timestamp-ms"] <= start]
    before = _oldest_ms(table, [*kept, *earlier_heads[-1:]], start)
    # If the main branch sets an age, Iceberg expires everything older, including snapshots that are needed.
    # In that case expiry must not run at all.
    if not may_delete_files(table) or (main_age and _oldest_ms(table, [*kept, *named], now) < now - main_age):
        return []
    heads = {name: head for name, head in table.refs.items() if not _is_aged_out(table, name, now)}
    retained = {*heads.values(), *named}
    on_branches: set[int] = set()
    for name, head in heads.items():
        if (table.metadata.get("refs") or {}).get(name, {}).get("type") != "tag":
            age, history = _ref_setting(table, name, "max-snapshot-age-ms"), list(table.ancestors(head))
            count = _ref_setting(table, name, "min-snapshots-to-keep") or table.int_property(_MIN_COUNT, 1)
            young = (each for each in history if each.timestamp_ms >= (now - age if age else before))
            retained |= {each.id for each in (*history[:count], *young)}
            on_branches |= {each.id for each in history}
    retained |= _ancestors_with_cursor(table, retained)
    return [
        each
        for each in table.snapshots.values()
        if each.id not in retained and (each.id in on_branches or each.timestamp_ms < before)
    ]
