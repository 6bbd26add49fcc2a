"""Keep a tag on each source at its cursor, so that expiry cannot strand the consumer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from dagster_ips.batch.environment import Environment
from dagster_ips.batch.plan import Plan, SourcePlan
from dagster_ips.errors import CatalogError, IPSError
from dagster_ips.iceberg.commits import Committer
from dagster_ips.iceberg.refs import Pin, pins
from dagster_ips.iceberg.table import TableState


def _wanted(plan: Plan, source: SourcePlan) -> Pin | None:
    if source.to_snapshot is None or not source.definition.pin:
        return None
    return Pin(plan.definition.table, plan.definition.owner, source.name, source.to_snapshot)


def pin(env: Environment, plan: Plan) -> None:
    """Comes before publishing, so that no committed cursor is ever without its pin."""
    for source in plan.sources:
        wanted = _wanted(plan, source)
        if wanted and wanted.name not in source.table.refs:
            create(env, source.table, wanted)


def create(env: Environment, table: TableState, wanted: Pin) -> None:
    """Raises if the snapshot has expired, as a cursor there would be stranded from the start."""
    cause = _try(env, table, lambda c: c.create_ref(table, wanted.name, "tag", wanted.snapshot))
    if cause is None:
        return
    with suppress(CatalogError):
        if wanted.snapshot not in env.lake.load(table.name).snapshots:
            raise IPSError(
                f"{table.name}: snapshot {wanted.snapshot} expired before it could be pinned, so the cursor "
                f"of {wanted.owner} did not move. Try again; snapshots must outlast a batch."
            )
    _warn(env, table, cause)


def superseded(plan: Plan) -> dict[str, list[str]]:
    """By table, the pins to drop after publishing. A pin made since the plan may be a successor's."""
    mine = plan.definition.table, plan.definition.owner
    keep = {_wanted(plan, source) for source in plan.sources}
    return {
        source.table.name: [
            p.name for p in pins(source.table) if (p.target, p.owner) == mine and p not in keep
        ]
        for source in plan.sources
    }


def unpin(env: Environment, table: TableState, names: list[str]) -> None:
    if names and (cause := _try(env, table, lambda committer: committer.drop_refs(table, names))):
        _warn(env, table, cause)


def unpin_superseded(env: Environment, plan: Plan) -> None:
    tables = {source.table.name: source.table for source in plan.sources}
    for name, stale in superseded(plan).items():
        unpin(env, tables[name], stale)


def _try(env: Environment, table: TableState, change: Callable[[Committer], None]) -> str | None:
    """Why the change failed, if it did."""
    if not env.lake.can_commit(table) and not env.sessions.is_running:
        return "only Spark can commit to it, and this run has no JVM"
    try:
        change(env.committer(table))
    except Exception as error:
        return env.describe(error)
    return None


def _warn(env: Environment, table: TableState, cause: str) -> None:
    env.warn_once(
        f"pin {table.name}",
        f"{table.name}: the cursor could not be pinned ({cause}). If its snapshot expires, the next run "
        "takes the fallback. Allow tags on the table, or set Source(pin=False).",
    )
