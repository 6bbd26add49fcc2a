"""A state table's snapshot lives as long as a snapshot of its target names it, and so does the table.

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
from dagster_ips.iceberg import cursor as cursors, retention, services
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
    found = (cursors.find(target, owner).cursor for owner in cursors.owners(target))
    return {name: at.snapshot for cursor in found if cursor for name, at in cursor.states.items()}


def tables(
    env: Environment, target: TableState, quarantine_tables: Iterable[str | None]
) -> Iterator[tuple[TableState, int | None, set[int]]]:
    """The target's state tables and quarantine table, each with its current and its named snapshots."""
    named, current = named_snapshots(target), current_snapshots(target)
    for name in dict.fromkeys(filter(None, [*current, *named, *quarantine_tables])):
        table = env.lake.find(name)
        of = table.properties.get(state_tables.STATE_OF) if table else None
        if table and of and (name in named or of == target.name):
            yield table, current.get(name), named.get(name, set())


def drop_unused(env: Environment, target: TableState, before_expiry: TableState) -> Iterator[str]:
    """Drop the target's state tables that none of its snapshots names, and yield their names."""
    published = [at for at in retention.own_cursors(target) if at in target.snapshots]
    if not published or services.is_in_s3_tables(target):  # That service drops no table without a purge.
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
        # Release 0.2.0 did not record the target's UUID.
        assumed = before_expiry.uuid if name in named_snapshots(before_expiry) else None
        if table.properties.get(state_tables.TARGET_UUID, assumed) != target.uuid:
            continue
        # A run that has written the table since the last batch may be about to publish.
        if table.metadata["last-updated-ms"] < published_ms or state_tables.DROPPED in table.properties:
            state_tables.drop(env, name)
            yield name
