"""Detect that an asset's key differs from the key under which its cursor is stored. Needs no JVM."""

from __future__ import annotations

from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.iceberg.cursor_lookup import CursorLookup


def remedy(owner: str | None) -> str:
    return f"If this asset had the key {owner}, carry its cursor over with previous_keys=[{owner!r}]"


def other_writers(work: PendingWork) -> list[CursorLookup]:
    """The cursors of other assets that write the target's rows, the latest first."""
    target, own = work.target, work.definition.owners
    if target is None or set(cursor_lookup.owners(target)) <= set(own):
        return []
    found = cursor_lookup.asset_cursors(target, target.head)
    return [each for each in found if each.owner not in own and each.cursor and each.cursor.sources]


def undeclared_rename(work: PendingWork) -> str | None:
    """The reason to refuse the run, if the asset seems to have been renamed without `previous_keys`.

    Running it would skip changes or apply them twice.
    """
    definition, stored = work.definition, work.stored
    if not definition.is_asset or not (stored.cursor or definition.starts_late):
        return None
    if stored.cursor and work.target and stored.owner in cursor_lookup.owners(work.target):
        return None  # Publishing under another key would have removed that property.
    for other in other_writers(work):
        assert other.cursor
        if stored.cursor and stored.owner in other.cursor.previous_owners and other.depth < stored.depth:
            return (
                f"its cursor has moved on to the key {other.owner}. {remedy(other.owner)}. Otherwise two "
                "assets write this table: remove one"
            )
        function = other.cursor.query
        is_same_code = function.has_code(definition.code_digest or "") if function else False
        is_same_asset = is_same_code and not any(
            other.cursor.definition.differences(definition.fingerprint(None))
        )
        if not stored.cursor and definition.output and other.cursor.is_partial and is_same_asset:
            return f"{other.owner} has published to it with the same definition. {remedy(other.owner)}"
    return None
