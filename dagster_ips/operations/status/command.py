"""Where each asset's cursors are, and how far behind."""

from __future__ import annotations

import datetime as dt
import time
from collections.abc import Iterator
from dataclasses import dataclass

from dagster_ips.batch import pins
from dagster_ips.batch.capture.lookups import lookup_positions
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.frozen.record import late_warning
from dagster_ips.batch.state import state_tables
from dagster_ips.iceberg.ranges import to_python
from dagster_ips.operations.project import Asset, Defs, Key, Project
from dagster_ips.operations.status.lag import lag
from dagster_ips.reasons import Cause

_STATES = {
    Mode.NOOP: "up to date",
    Mode.INCREMENTAL: "behind",
    Mode.FULL: "needs full refresh",
    Mode.REFUSED: "refused",
}


@dataclass(frozen=True)
class SourceStatus:
    """An asset's cursor on one source, and its lag."""

    name: str
    table: str
    cursor_snapshot: int | None
    head_snapshot: int | None
    lag_snapshots: int | None
    """`None` where no lineage leads from the cursor to the head, as after a rollback or expiry."""
    lag_rows: int
    """Rows written and deleted since the cursor. All the rows of a rewritten file count."""
    lag_seconds: float
    """The age of the oldest change that is not consumed."""
    is_pinned: bool
    watermark: dt.datetime | None


@dataclass(frozen=True)
class AssetStatus:
    """Whether one asset is up to date, and why."""

    asset_key: str
    table: str
    state: str
    """`up to date`, `behind`, `waiting`, `never run`, `needs full refresh`, `refused` or `error`."""
    reason: str
    sources: tuple[SourceStatus, ...] = ()
    published_at: dt.datetime | None = None
    run_id: str | None = None
    watermark: dt.datetime | None = None
    held_back_by: str | None = None
    """The source with the earliest watermark."""
    changed_lookups: tuple[str, ...] = ()
    """Lookups whose rows have changed since the last full refresh. Rows stored before that may be stale."""
    state_tables: tuple[str, ...] = ()
    """The tables that hold the asset's intermediate results, remembered deletes and rejected rows."""
    lost_state_tables: tuple[str, ...] = ()
    """The state tables that were dropped or altered. The next batch then needs a full refresh."""
    warnings: tuple[str, ...] = ()
    """Of a cursor that nears expiry, or of late rows that fell among the frozen ones."""


def status(defs: Defs, asset_key: Key | None = None) -> tuple[AssetStatus, ...]:
    """Report the cursors and lag of incremental assets. It changes nothing and starts no JVM.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.

    Returns:
        A status for each asset. An asset that cannot be read gets the state `error`, and raises nothing.

    Raises:
        IPSError: If no incremental asset has the key.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        for asset in ips.status(defs):
            print(asset.asset_key, asset.state, [source.lag_rows for source in asset.sources])
        ```
    """
    with Project(defs) as project:
        return tuple(_status(project, asset) for asset in project.select(asset_key))


def _status(project: Project, asset: Asset) -> AssetStatus:
    table = asset.definition.table
    try:
        env = project.environment(asset)
        if unbuilt := _unbuilt_sources(project, env, asset):
            return AssetStatus(asset.key, table, "never run", f"it waits for the first run of {unbuilt[0]}")
        plan = state_tables.foreseen(env, env.plan(asset.definition))
        lost = state_tables.lost(env.lake, plan.cursor)
        sources = tuple(_source(env, plan, source) for source in plan.sources)
        tables = {name: env.load(lookup) for name, lookup in plan.definition.lookups.items()}
        lookups = lookup_positions(env, plan, tables)
    except Exception as error:
        return AssetStatus(asset.key, table, "error", project.describe(asset, error))
    cursor = plan.cursor
    if cursor is None or plan.target is None:
        is_first = plan.mode is not Mode.REFUSED and not plan.stored.lost
        return AssetStatus(
            asset.key, table, "never run" if is_first else _STATES[plan.mode], plan.explanation, sources
        )
    published = plan.target.snapshots.get(plan.stored.snapshot or 0)
    marks = {name: p.watermark for name, p in cursor.sources.items() if p.has_watermark}
    return AssetStatus(
        asset.key,
        table,
        "waiting" if plan.reason.cause is Cause.WAITING else _STATES[plan.mode],
        plan.explanation,
        sources,
        published_at=to_python(published.timestamp_ms * 1000, "timestamptz") if published else None,
        run_id=cursor.run_id,
        watermark=to_python(cursor.watermark, "timestamptz"),
        held_back_by=min(marks, key=lambda name: (marks[name] is not None, marks[name] or 0), default=None),
        changed_lookups=tuple(name for name, position in lookups.items() if position.has_changed),
        state_tables=tuple(cursor.states),
        lost_state_tables=tuple(lost),
        warnings=(*_expiry_warnings(env, plan), *_late_rows(plan)),
    )


def _unbuilt_sources(project: Project, env: Environment, asset: Asset) -> list[str]:
    """If the asset has no target yet, its sources that other assets have yet to create."""
    if env.lake.find(asset.definition.table):
        return []
    targets = {each.definition.table for each in project.assets}
    read = [source.full_name for source in asset.definition.sources.values()]
    return [table for table in read if table in targets and not env.lake.find(table)]


def _late_rows(plan: Plan) -> Iterator[str]:
    if (frozen := plan.frozen) and frozen.late:
        yield late_warning(plan, frozen)


def _expiry_warnings(env: Environment, plan: Plan) -> Iterator[str]:
    definition = plan.definition
    then = "are refused" if definition.is_partial or definition.fallback == "fail" else "take a full refresh"
    for source in plan.sources:
        at, table = source.position.snapshot if source.position else None, source.table
        if at is None or source.lost_position or pins.is_pinned(env, definition, source):
            continue
        if pins.nears_expiry(table, at, source.definition.branch):
            when = "after the table's next commit" if at == source.latest else "now"
            yield (
                f"The cursor on {source.definition.full_name} is not pinned, and its snapshot {at} nears the "
                f"age at which it expires. Runs then {then}. Run the asset {when}, or have the table's owner "
                "keep snapshots for longer."
            )


def _source(env: Environment, plan: Plan, source: SourceSpan) -> SourceStatus:
    table, position = source.table, source.position
    at = position.snapshot if position else None
    start = at if at in table.snapshots else source.from_snapshot
    is_lost = at is not None and at not in table.snapshots
    behind = env.lake_of(table).with_retries(
        table.name, lambda: lag(table, None if is_lost else start, source.latest)
    )
    return SourceStatus(
        name=source.name,
        table=table.name,
        cursor_snapshot=at,
        head_snapshot=source.latest,
        lag_snapshots=None if is_lost else behind.snapshots,
        lag_rows=behind.rows,
        lag_seconds=round(max(0.0, time.time() - behind.since_ms / 1000), 3) if behind.since_ms else 0.0,
        is_pinned=pins.is_pinned(env, plan.definition, source),
        watermark=to_python(position.watermark, "timestamptz") if position else None,
    )
