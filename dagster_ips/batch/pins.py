"""Keep a tag on each source at its cursor, so that expiry cannot strand the consumer.

Each commit to a source can make its own writers retry, so a batch makes at most one: it adds the new tag
and drops those that the cursor has passed. The tag of the cursor before the batch keeps rows that the source
has deleted since. It goes with the next batch or, once the source is quiet, in a sensor tick or a no-op run.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dagster_ips.batch.decide.pending import PendingWork, SourceSpan
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import CatalogError, IPSError
from dagster_ips.iceberg import cursor as cursors, retention, services
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.refs import Pin, pins
from dagster_ips.iceberg.table import MAIN, TableState

_DUE_SHARE = 0.75


def nears_expiry(table: TableState, snapshot: int, branch: str = MAIN) -> bool:
    """Whether the snapshot has reached three quarters of the age at which the table lets it expire."""
    max_age = retention.max_age_ms(table, branch)
    return time.time() * 1000 - table.snapshots[snapshot].timestamp_ms >= max_age * _DUE_SHARE


def is_throttled(env: Environment, table: TableState) -> bool:
    """Whether a lingering run has pinned this table too recently to do so again."""
    return time.monotonic() < env.pinned_at.get(table.uuid, float("-inf")) + env.pin_interval_seconds


def pin(env: Environment, definition: Definition, sources: Sequence[SourceSpan]) -> None:
    """Pin where the batch ends. This comes before publishing, so that the new cursor is never unpinned."""
    _pin(env, definition, sources, {source.name: source.to_snapshot for source in sources})


def pin_cursor(env: Environment, work: PendingWork, *, is_sensor: bool = False) -> None:
    """Make a pin that was put off for a published cursor, and drop passed ones. Warns instead of raising.

    The sensor uses no JVM, and pins only a snapshot that nears expiry.
    """
    try:
        snapshots = {source.name: _cursor(source) for source in work.sources}
        _pin(env, work.definition, work.sources, snapshots, is_sensor=is_sensor)
    except Exception as error:
        env.log.warning(f"{work.definition.table}: its cursor could not be pinned ({env.describe(error)}).")


def _cursor(source: SourceSpan) -> int | None:
    return source.position.snapshot if source.position and not source.lost_position else None


def _target_catalog(env: Environment, source: TableState) -> str | None:
    return None if source.catalog == env.lake.name else env.lake.name


def _own(env: Environment, definition: Definition, table: TableState) -> list[Pin]:
    """The consumer's tags, under its present key or a previous one."""
    target = _target_catalog(env, table), definition.table
    return [
        tag for tag in pins(table) if (tag.catalog, tag.target) == target and tag.owner in definition.owners
    ]


def is_pinned(env: Environment, definition: Definition, source: SourceSpan) -> bool:
    at = source.name, _cursor(source)
    return any((tag.source, tag.snapshot) == at for tag in _own(env, definition, source.table))


def _tables(spans: Sequence[SourceSpan]) -> dict[tuple[str, str], TableState]:
    """The distinct sources, but for those in a read-only catalog."""
    writable = (s for s in spans if not (s.definition.catalog and s.definition.catalog.read_only))
    return {(source.table.catalog, source.table.name): source.table for source in writable}


def _is_quiet(source: SourceSpan) -> bool:
    """Whether the cursor is at the source's head."""
    return _cursor(source) is not None and _cursor(source) == source.table.refs.get(source.definition.branch)


def _is_passed(table: TableState, tag: Pin, cursor: int | None) -> bool:
    """A newer tag may belong to a run that is about to publish."""
    at, pinned = (
        table.snapshots.get(cursor) if cursor is not None else None,
        table.snapshots.get(tag.snapshot),
    )
    if at is None or pinned is None:
        return False
    return (pinned.sequence_number, pinned.timestamp_ms) < (at.sequence_number, at.timestamp_ms)


def _pin(
    env: Environment,
    definition: Definition,
    spans: Sequence[SourceSpan],
    snapshots: Mapping[str, int | None],
    *,
    is_sensor: bool = False,
) -> None:
    for name, table in _tables(spans).items():
        sources = {s.name: s for s in spans if (s.table.catalog, s.table.name) == name and s.definition.pin}
        if (
            is_sensor
            and not _own(env, definition, table)
            and all(s.definition.pin is True for s in sources.values())
        ):
            continue  # Runs could not pin it, so each tick would fail too.
        is_too_soon = is_throttled(env, table)
        wanted = [
            Pin(definition.table, definition.owner, source.name, snapshot, _target_catalog(env, table))
            for source in sources.values()
            if (snapshot := snapshots[source.name]) is not None
            and (
                (source.definition.pin is True and not is_sensor and not is_too_soon)
                or nears_expiry(table, snapshot, source.definition.branch)
            )
        ]
        drop = [
            tag
            for tag in _own(env, definition, table)
            if tag.source not in sources
            or (
                tag.snapshot != snapshots[tag.source]
                # A tag that is newer than a quiet source's head is on a snapshot that was rolled back.
                and (_is_quiet(sources[tag.source]) or _is_passed(table, tag, _cursor(sources[tag.source])))
                and tag.snapshot != _cursor(sources[tag.source])
            )
        ]
        # The tags of a previous key are renamed, so that none is left once `previous_keys` is removed.
        previous = [tag for tag in _own(env, definition, table) if tag.owner != definition.owner]
        if previous and not is_sensor:
            wanted += [replace(tag, owner=definition.owner) for tag in previous if tag not in drop]
            drop += [tag for tag in previous if tag not in drop]
        add = [tag for tag in dict.fromkeys(wanted) if tag.name not in table.refs]
        if is_sensor and not add:
            # A source with pending work gets its commit from the batch.
            can_commit = env.lake_of(table).can_commit(table)
            drop = [t for t in drop if can_commit and t.source in sources and _is_quiet(sources[t.source])]
        if add or (drop and not is_too_soon):
            env.pinned_at[table.uuid] = time.monotonic()
            update(env, table, add, drop, may_use_spark=not is_sensor)


def unpin_left_behind(env: Environment, work: PendingWork) -> None:
    """After a batch, drop the tags that no later tick or no-op run could. The rest is left to `clean`.

    Those are on a table that only Spark can commit to, or that the asset has stopped reading.
    """
    with suppress(IPSError):
        for name, table in _tables(work.sources).items():
            if not env.lake_of(table).can_commit(table):
                ends = {
                    s.name: s.to_snapshot for s in work.sources if (s.table.catalog, s.table.name) == name
                }
                own = _own(env, work.definition, table)
                update(env, table, (), [t for t in own if _is_passed(table, t, ends.get(t.source))])
        read = {source.table.uuid for source in work.sources}
        for position in work.cursor.sources.values() if work.cursor else ():
            former = None if position.uuid in read else env.lake.find(position.table)
            if former and former.uuid == position.uuid:
                update(env, former, (), _own(env, work.definition, former))


def unpin_others(env: Environment, definition: Definition, spans: Sequence[SourceSpan]) -> None:
    """After a reset, drop each tag that was there before and that the new cursor is not at."""
    keep = {(source.name, source.to_snapshot) for source in spans if source.definition.pin}
    for table in _tables(spans).values():
        update(
            env,
            table,
            (),
            [tag for tag in _own(env, definition, table) if (tag.source, tag.snapshot) not in keep],
        )


def unpin_passed(env: Environment, table: TableState) -> None:
    """Drop every consumer's tags that its cursor has passed, so that their snapshots can expire."""
    passed = []
    for tag in (tag for tag in pins(table) if tag.catalog is None):
        with suppress(IPSError):
            cursor = cursors.find(env.lake.load(tag.target), tag.owner).cursor
            at = cursor.sources.get(tag.source) if cursor else None
            if at and at.uuid == table.uuid and _is_passed(table, tag, at.snapshot):
                passed.append(tag)
    update(env, table, (), passed)


def update(
    env: Environment,
    table: TableState,
    add: Collection[Pin],
    drop: Collection[Pin],
    *,
    may_use_spark: bool = True,
) -> None:
    """Warns if it fails, but raises if a snapshot has expired, as a cursor there would be stranded."""
    if add and services.is_in_s3_tables(table):
        add = ()
        env.warn_once(
            f"pin {table.name}",
            f"{table.name}: the cursor is not pinned, as any tag stops S3 Tables from expiring the table's "
            "snapshots. Have it keep them for longer than this asset's lag, and set Source(pin=False).",
        )
    if not add and not drop:
        return None
    if env.lake_of(table).can_commit(table) or (may_use_spark and env.sessions.is_running):
        try:
            tags = {tag.name: tag.snapshot for tag in add}
            return env.committer(table).update_tags(table, tags, [tag.name for tag in drop])
        except Exception as error:
            cause = env.describe(error)
    else:
        cause = "only Spark can commit to it safely, and there is no JVM here"
    with suppress(CatalogError):
        for tag in add:
            if tag.snapshot not in env.lake_of(table).load(table.name).snapshots:
                raise IPSError(
                    f"{table.name}: snapshot {tag.snapshot} expired before it could be pinned, so the cursor "
                    f"of {tag.owner} did not move. Try again; snapshots must outlast a batch."
                )
    if not add:
        return env.warn_once(
            f"unpin {table.name}",
            f"{table.name}: an older pin could not be dropped ({cause}), so its snapshot cannot expire. "
            "Allow commits to the table, or run `dagster-ips clean`.",
        )
    return env.warn_once(
        f"pin {table.name}",
        f"{table.name}: the cursor could not be pinned ({cause}). If its snapshot expires, the next run "
        "takes the fallback. Allow tags on the table, or set Source(pin=False).",
    )


def _consumers_cursors(env: Environment, table: TableState, others: Iterable[str] = ()) -> Iterator[Cursor]:
    """The cursors in the targets of the known assets that read this table, and in some `others`."""
    readers = {
        consumer.table
        for consumer in env.consumers()
        if any(each.table == table.name for each in (*consumer.sources.values(), *consumer.lookups.values()))
    }
    for target in filter(None, map(env.lake.find, readers.union(others))):
        yield from filter(None, (cursors.find(target, key).cursor for key in cursors.owners(target)))


def consumers_snapshots(env: Environment, table: TableState) -> Iterator[int | None]:
    """Where the assets that read this table have got to, whether or not a pin shows it."""
    for cursor in _consumers_cursors(env, table):
        # A lookup's snapshot only shows that it is unchanged, so it is of no use once it is not.
        lookups = [at for at in cursor.lookups.values() if not at.has_changed]
        yield from (at.snapshot for at in cursor.sources.values() if at.uuid == table.uuid)
        yield from (at.snapshot for at in lookups if at.uuid == table.uuid)


def may_be_schema_followed(env: Environment, table: TableState) -> bool:
    """Whether a consumer may have recorded the table's present schema in its cursor."""
    if any(tag.catalog for tag in pins(table)):  # That consumer's cursor is out of reach.
        return True
    return any(
        (at.uuid, at.schema_digest) == (table.uuid, table.schema_digest)
        for cursor in _consumers_cursors(env, table, (tag.target for tag in pins(table)))
        for positions in (cursor.sources, cursor.lookups)
        for at in positions.values()
    )
