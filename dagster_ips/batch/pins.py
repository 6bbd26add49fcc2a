"""Pin each source's cursor snapshot with an Iceberg tag, so that the snapshot cannot expire.

A commit to a source can make the source's own writers retry. A batch therefore makes at most one commit to
each source, which adds the new tag and drops the tags that the cursor has passed.

The tag at the previous cursor must stay until the batch is published. The next batch drops it or, if the
source gets no new commit, a sensor tick or a no-op run does.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import CatalogError, IPSError
from dagster_ips.iceberg import cursor_lookup, retention, services
from dagster_ips.iceberg.refs import Pin, pins
from dagster_ips.iceberg.table import MAIN, TableState

_SHARE_OF_MAX_AGE = 0.75


def nears_expiry(table: TableState, snapshot: int, branch: str = MAIN) -> bool:
    """Whether the snapshot has reached three quarters of the age at which the table lets it expire."""
    max_age = retention.max_age_ms(table, branch)
    return time.time() * 1000 - table.snapshots[snapshot].timestamp_ms >= max_age * _SHARE_OF_MAX_AGE


def is_throttled(env: Environment, table: TableState) -> bool:
    """Whether a lingering run has pinned this table too recently to do so again."""
    return time.monotonic() < env.pinned_at.get(table.uuid, float("-inf")) + env.pin_interval_seconds


def pin(env: Environment, definition: Definition, sources: Sequence[SourceSpan]) -> None:
    """Pin the batch's end snapshots.

    Call this before publishing, so that the new cursor is never unpinned.
    """
    _pin(env, definition, sources, {source.name: source.to_snapshot for source in sources})


def pin_cursor(env: Environment, work: PendingWork, *, is_sensor: bool = False) -> None:
    """Add any deferred pin at the published cursor, and drop older pins. A failure is only a warning.

    The sensor starts no JVM, and pins only a snapshot that nears expiry.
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


def _own_pins(env: Environment, definition: Definition, table: TableState) -> list[Pin]:
    """The consumer's tags, under its present key or a previous one."""
    target = _target_catalog(env, table), definition.table
    return [
        tag for tag in pins(table) if (tag.catalog, tag.target) == target and tag.owner in definition.owners
    ]


def is_pinned(env: Environment, definition: Definition, source: SourceSpan) -> bool:
    at = source.name, _cursor(source)
    return any((tag.source, tag.snapshot) == at for tag in _own_pins(env, definition, source.table))


def _writable_tables(spans: Sequence[SourceSpan]) -> dict[tuple[str, str], TableState]:
    """The distinct source tables, except those in a read-only catalog."""
    writable = (s for s in spans if not (s.definition.catalog and s.definition.catalog.read_only))
    return {(source.table.catalog, source.table.name): source.table for source in writable}


def _is_caught_up(source: SourceSpan) -> bool:
    """Whether the cursor is at the source's head."""
    return _cursor(source) is not None and _cursor(source) == source.table.refs.get(source.definition.branch)


def _is_passed(table: TableState, tag: Pin, cursor: int | None) -> bool:
    """Whether the tag is older than the cursor. A newer tag may belong to a run that is about to publish."""
    at = table.snapshots.get(cursor) if cursor is not None else None
    pinned = table.snapshots.get(tag.snapshot)
    if at is None or pinned is None:
        return False
    return (pinned.sequence_number, pinned.timestamp_ms) < (at.sequence_number, at.timestamp_ms)


def _is_obsolete(table: TableState, tag: Pin, source: SourceSpan, pinned_snapshot: int | None) -> bool:
    if tag.snapshot in (pinned_snapshot, _cursor(source)):
        return False
    # If the cursor is at the source's head, a newer tag is on a snapshot that was rolled back.
    return _is_caught_up(source) or _is_passed(table, tag, _cursor(source))


def _pin(
    env: Environment,
    definition: Definition,
    spans: Sequence[SourceSpan],
    snapshots: Mapping[str, int | None],
    *,
    is_sensor: bool = False,
) -> None:
    for name, table in _writable_tables(spans).items():
        sources = {s.name: s for s in spans if (s.table.catalog, s.table.name) == name and s.definition.pin}
        own = _own_pins(env, definition, table)
        if is_sensor and not own and all(s.definition.pin is True for s in sources.values()):
            continue  # The runs have failed to pin this table, so every tick would fail too.
        throttled = is_throttled(env, table)
        wanted = [
            Pin(definition.table, definition.owner, source.name, snapshot, _target_catalog(env, table))
            for source in sources.values()
            if (snapshot := snapshots[source.name]) is not None
            and (
                (source.definition.pin is True and not is_sensor and not throttled)
                or nears_expiry(table, snapshot, source.definition.branch)
            )
        ]
        drop = [
            tag
            for tag in own
            if tag.source not in sources
            or _is_obsolete(table, tag, sources[tag.source], snapshots[tag.source])
        ]
        # The tags of a previous key are renamed, so that none is left once `previous_keys` is removed.
        previous = [tag for tag in own if tag.owner != definition.owner]
        if previous and not is_sensor:
            wanted += [replace(tag, owner=definition.owner) for tag in previous if tag not in drop]
            drop += [tag for tag in previous if tag not in drop]
        add = [tag for tag in dict.fromkeys(wanted) if tag.name not in table.refs]
        if is_sensor and not add:
            # If the source has pending work, its batch drops the tags and saves this commit.
            can_commit = env.lake_of(table).can_commit(table)
            drop = [
                t for t in drop if can_commit and t.source in sources and _is_caught_up(sources[t.source])
            ]
        if add or (drop and not throttled):
            env.pinned_at[table.uuid] = time.monotonic()
            update(env, table, add, drop, may_use_spark=not is_sensor)


def unpin_left_behind(env: Environment, work: PendingWork) -> None:
    """After a batch, drop the tags that no later tick or no-op run could drop.

    These are tags on a table that only Spark can commit to, or that the asset has stopped reading.
    `dagster-ips clean` drops any tag that this misses.
    """
    with suppress(IPSError):
        for name, table in _writable_tables(work.sources).items():
            if not env.lake_of(table).can_commit(table):
                ends = {
                    s.name: s.to_snapshot for s in work.sources if (s.table.catalog, s.table.name) == name
                }
                own = _own_pins(env, work.definition, table)
                update(env, table, (), [t for t in own if _is_passed(table, t, ends.get(t.source))])
        read = {source.table.uuid for source in work.sources}
        for position in work.cursor.sources.values() if work.cursor else ():
            former = None if position.uuid in read else env.lake.find(position.table)
            if former and former.uuid == position.uuid:
                update(env, former, (), _own_pins(env, work.definition, former))


def unpin_others(env: Environment, definition: Definition, spans: Sequence[SourceSpan]) -> None:
    """After a reset, drop each of the asset's tags that is not at the new cursor."""
    keep = {(source.name, source.to_snapshot) for source in spans if source.definition.pin}
    for table in _writable_tables(spans).values():
        update(
            env,
            table,
            (),
            [tag for tag in _own_pins(env, definition, table) if (tag.source, tag.snapshot) not in keep],
        )


def unpin_passed(env: Environment, table: TableState) -> None:
    """Drop every consumer's tags that its cursor has passed, so that their snapshots can expire."""
    passed = []
    for tag in (tag for tag in pins(table) if tag.catalog is None):
        with suppress(IPSError):
            cursor = cursor_lookup.find(env.lake.load(tag.target), tag.owner).cursor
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
    """Add and drop tags in one commit.

    A failure is only a warning, unless a snapshot to pin has expired. A cursor at that snapshot could not
    continue, so this raises.
    """
    if add and services.is_in_s3_tables(table):
        add = ()
        env.warn_once(
            f"pin {table.name}",
            f"{table.name}: the cursor is not pinned, because any tag stops S3 Tables from expiring the "
            "table's snapshots. Set the table's retention longer than this asset's lag, and set "
            "Source(pin=False).",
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
        cause = "only Spark can commit to the table safely, and this process has no Spark session"
    with suppress(CatalogError):
        for tag in add:
            if tag.snapshot not in env.lake_of(table).load(table.name).snapshots:
                raise IPSError(
                    f"{table.name}: snapshot {tag.snapshot} expired before it could be pinned, so the cursor "
                    f"of {tag.owner} did not move. Run again, and keep the table's snapshots for longer than "
                    "a batch takes."
                )
    if not add:
        return env.warn_once(
            f"unpin {table.name}",
            f"{table.name}: an older pin could not be dropped ({cause}), so its snapshot cannot expire. "
            "Allow commits to the table, or run `dagster-ips clean`.",
        )
    return env.warn_once(
        f"pin {table.name}",
        f"{table.name}: the cursor could not be pinned ({cause}). If the cursor's snapshot expires, the "
        "next run needs a full refresh. Allow tags on the table, or set Source(pin=False).",
    )
