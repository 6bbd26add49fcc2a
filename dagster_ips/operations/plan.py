"""What each asset's next run would do, and why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from dagster_ips.batch.decide.decision import Mode, Plan, changed_definition
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.verdict import verdict_for
from dagster_ips.engine.strategies.append_rows import AppendRows
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.iceberg.capture import capture
from dagster_ips.iceberg.extent import estimate_ranges
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.operations.explain import explain_asset
from dagster_ips.operations.project import Asset, Defs, Key, Project
from dagster_ips.reasons import Cause


@dataclass(frozen=True)
class PlannedChange:
    """One source's change in the next batch. A strategy that recomputes reads more than the change."""

    name: str
    table: str
    from_snapshot: int | None
    to_snapshot: int | None
    head_snapshot: int | None
    files: int
    rows: int
    """In those files, before any delete file applies."""
    files_total: int
    rows_total: int
    is_append_only: bool
    ranges: Mapping[str, ChangeRange]


@dataclass(frozen=True)
class AssetPlan:
    """What one asset's next batch would do, and why."""

    asset_key: str
    table: str
    strategy: str
    mode: str
    """`noop`, `incremental`, `full`, `refused` or `error`."""
    reason: str
    sources: tuple[PlannedChange, ...] = ()
    notes: tuple[str, ...] = ()
    verdict: str | None = None
    """Under a declared strategy, `fits` if the library vouches for the last batch's rows, or `unknown`."""
    verdict_reason: str = ""


def plan(defs: Defs, asset_key: Key | None = None, *, full_refresh: bool = False) -> tuple[AssetPlan, ...]:
    """Work out the next batch of incremental assets. It changes nothing.

    A cause of fallback that lies in the function's output shows only in a run. Spark is started only before
    the first run of an asset with `start` or `deletes="ignore"`, whose query may be refused.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.
        full_refresh: Plan as if the run had the tag `ips/full_refresh=true`.

    Returns:
        A plan for each asset. One that cannot be planned has the mode `error`, and hides no other.

    Raises:
        IPSError: If no incremental asset has the key.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        (totals,) = ips.plan(defs, "playback/totals")
        print(totals.mode, totals.reason, [source.rows for source in totals.sources])
        ```
    """
    with Project(defs) as project:
        request = Request(full_refresh=full_refresh)
        return tuple(_plan(project, asset, request) for asset in project.select(asset_key))


def _plan(project: Project, asset: Asset, request: Request) -> AssetPlan:
    names = asset.key, asset.definition.table, asset.definition.strategy.describe()
    try:
        env = project.environment(asset)
        batch = state_tables.foreseen(env, env.plan(asset.definition, request))
        changes = tuple(_change(env, batch, s) for s in batch.sources if batch.mode is not Mode.REFUSED)
    except Exception as error:
        return AssetPlan(*names, "error", project.describe(asset, error))
    if refusal := _first_refusal(env, asset, batch):
        return AssetPlan(*names, Mode.REFUSED.value, refusal)
    notes = tuple(_notes(batch, changes))
    return AssetPlan(*names, batch.mode.value, batch.explanation, changes, notes, *_verdict(batch))


def _is_unread(batch: Plan) -> bool:
    """Whether this is the first run of a partial target, which serves only some queries."""
    return (
        batch.cursor is None
        and batch.definition.output is not None
        and not batch.definition.strategy.recomputed_by
        and batch.definition.is_partial
        and batch.mode is not Mode.REFUSED
    )


def _first_refusal(env: Environment, asset: Asset, batch: Plan) -> str | None:
    if _is_unread(batch):
        with suppress(Exception):  # Without Java or the run's config, a note refers to `explain`.
            result, text, _ = explain_asset(env, asset)
            return text if result == "refused" else None
    return None


def _verdict(batch: Plan) -> tuple[str | None, str]:
    is_current = not (batch.has_new_code or changed_definition(batch.definition, batch.cursor, None))
    verdict = verdict_for(batch.definition.strategy, batch.query if is_current else None)
    return (verdict.result, verdict.text) if verdict else (None, "")


def _change(env: Environment, batch: Plan, source: SourceSpan) -> PlannedChange:
    table, start, end = source.table, source.from_snapshot, source.to_snapshot
    change = env.lake_of(table).with_retries(table.name, lambda: capture(Manifests(table), start, end))
    columns = batch.definition.range_columns(source.name, table.fields) if change.sides else []
    return PlannedChange(
        name=source.name,
        table=table.name,
        from_snapshot=start,
        to_snapshot=end,
        head_snapshot=source.latest,
        files=sum(side.files for side in change.sides),
        rows=sum(side.rows for side in change.sides),
        files_total=table.total(end, "total-data-files"),
        rows_total=table.total(end, "total-records"),
        is_append_only=change.is_append_only,
        ranges=env.lake_of(table).with_retries(
            table.name, lambda: estimate_ranges(table, start, end, columns)
        ),
    )


def _notes(batch: Plan, changes: tuple[PlannedChange, ...]) -> Iterator[str]:
    definition = batch.definition
    if changes and batch.is_capped:
        yield "This batch stops short of the head. The same run goes on with more batches."
    may_remove = not all(change.is_append_only for change in changes) and not definition.ignores_deletes
    if may_remove and isinstance(definition.strategy, AppendRows) and batch.query and batch.query.doubt:
        yield "Files were removed or rewritten. If rows went with them, AppendRows takes the fallback."
    if _is_unread(batch):
        yield "The run refuses a query that needs a source's old rows. See `dagster-ips explain`."
    elif (
        batch.mode is Mode.INCREMENTAL and isinstance(definition.strategy, Auto) and not definition.is_partial
    ):
        yield "The run reads the query, and may then choose a full refresh. See `dagster-ips explain`."
    if batch.has_new_code and batch.reason.cause is Cause.NEW_SNAPSHOTS and not definition.is_partial:
        yield "The function was edited, so the run rebuilds the target if its query differs."
    if batch.stored.outside_writes and definition.output:
        yield f"Snapshots {list(batch.stored.outside_writes)} changed the target from outside, and stay."
