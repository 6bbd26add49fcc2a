"""Keep a state table, and each of its snapshots, for as long as a cursor in the target refers to it.

The target can be rolled back to any snapshot that it still has, and the next batch then needs that state.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import CatalogError
from dagster_ips.iceberg import cursor as cursors, cursor_lookup, retention, services
from dagster_ips.iceberg.table import TableState


def named_snapshots(target: TableState) -> dict[str, set[int]]:
    """By state table, the snapshots that any cursor of the target names."""
    named = defaultdict(set)
    for entries in (target.properties, *(snapshot.summary for snapshot in target.snapshots.values())):
        for key, text in entries.items():
            if key.startswith(cursors.PREFIX) and '"states"' in text:
                with suppress(*cursors.MALFORMED):
                    cursor = json.loads(text)
                    if cursor.get("is_asset", True) and cursor["target_uuid"] == target.uuid:
                        for name, position in cursor["states"].items():
                            named[name].add(position["snapshot"])
    return dict(named)


def current_snapshots(target: TableState) -> dict[str, int]:
    """By state table, the snapshot that the next batch builds on."""
    found = (cursor_lookup.find(target, owner).cursor for owner in cursor_lookup.owners(target))
    return {name: at.snapshot for cursor in found if cursor for name, at in cursor.states.items()}


def tables(
    env: Environment, target: TableState, quarantine_tables: Iterable[str | None]
) -> Iterator[tuple[TableState, int | None, set[int]]]:
    """The target's state and quarantine tables.

    Each comes with the snapshot that the current cursor names, and the snapshots that any cursor names.
    """
    named, current = named_snapshots(target), current_snapshots(target)
    for name in dict.fromkeys(filter(None, [*current, *named, *quarantine_tables])):
        table = env.lake.find(name)
        of = table.properties.get(state_tables.STATE_OF) if table else None
        if table and of and (name in named or of == target.name):
            yield table, current.get(name), named.get(name, set())


def drop_unused(env: Environment, target: TableState) -> Iterator[str]:
    """Drop the target's state tables that none of its snapshots names, and yield their names."""
    published = [at for at in retention.own_cursors(target) if at in target.snapshots]
    if not published or services.is_in_s3_tables(target):  # S3 Tables can only drop with a purge.
        return
    published_ms = max(target.snapshots[at].timestamp_ms for at in published)
    used = {*named_snapshots(target), *current_snapshots(target)}
    names = []
    with suppress(CatalogError):  # An asset with no state needs no right to that namespace.
        names = env.lake.tables(state_tables.namespace(env.icdc_namespace))
    for name in names:
        if name in used or not state_tables.is_named_for(name, target.name):
            continue
        table = env.lake.find(name)
        if table is None or not state_tables.is_internal(table):
            continue
        if table.properties.get(state_tables.TARGET_UUID) != target.uuid:
            continue
        # A run that has written the table since the last batch may be about to publish.
        if table.metadata["last-updated-ms"] < published_ms or state_tables.DROPPED in table.properties:
            state_tables.drop(env, name)
            yield name
