"""Find what a table's downstream assets depend on: its snapshots, its schemas and its record of rewrites."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dagster_ips.batch.environment import Environment
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.refs import pins
from dagster_ips.iceberg.table import TableState


def _consumers_cursors(env: Environment, table: TableState, others: Iterable[str] = ()) -> Iterator[Cursor]:
    """The cursors of the known assets that read this table, and the cursors in the tables `others`."""
    readers = {
        consumer.table
        for consumer in env.consumers()
        if any(each.table == table.name for each in consumer.tables_read.values())
    }
    for target in filter(None, map(env.lake.find, readers.union(others))):
        yield from filter(
            None, (cursor_lookup.find(target, key).cursor for key in cursor_lookup.owners(target))
        )


def consumers_snapshots(env: Environment, table: TableState) -> Iterator[int | None]:
    """The snapshots of this table at which its consumers' cursors are, whether or not they are pinned."""
    for cursor in _consumers_cursors(env, table):
        # A lookup's snapshot serves only to detect a change. Once the lookup has changed, it may expire.
        lookups = [at for at in cursor.lookups.values() if not at.has_changed]
        yield from (at.snapshot for at in cursor.sources.values() if at.uuid == table.uuid)
        yield from (at.snapshot for at in lookups if at.uuid == table.uuid)


def may_be_schema_followed(env: Environment, table: TableState) -> bool:
    """Whether a consumer may have recorded the table's present schema in its cursor."""
    # A consumer in another catalog, whose cursor cannot be read from here.
    if any(tag.catalog for tag in pins(table)):
        return True
    return any(
        (at.uuid, at.schema_digest) == (table.uuid, table.schema_digest)
        for cursor in _consumers_cursors(env, table, (tag.target for tag in pins(table)))
        for positions in (cursor.sources, cursor.lookups)
        for at in positions.values()
    )


def are_deletes_ignored(env: Environment, table: str) -> bool:
    """Whether a known asset reads this table, or one that is computed from it, with `deletes="ignore"`."""
    assets, reached, pending = list(env.consumers()), {table}, [table]
    while pending:
        name = pending.pop()
        for asset in assets:
            sources = [source for source in asset.sources.values() if source.table == name]
            if any(source.ignores_deletes for source in sources):
                return True
            if sources and asset.table not in reached:
                reached.add(asset.table)
                pending.append(asset.table)
    return False
