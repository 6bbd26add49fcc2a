"""Drop what dead runs and removed assets left behind."""

from __future__ import annotations

import datetime as dt
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import dagster as dg

from dagster_ips.assets.dagster_internals import run_selection
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import icdc
from dagster_ips.iceberg.table import TableState
from dagster_ips.operations.clean.garbage import STATE_TABLE, CatalogScan, Leftover, Rules
from dagster_ips.operations.project import Defs, Key, Project, key_text

_EXECUTING = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


@dataclass(frozen=True)
class Cleanup:
    """The objects that `clean` drops, and those that it keeps."""

    dropped: tuple[Leftover, ...]
    """What was dropped or, until `is_applied`, would be."""
    kept: tuple[Leftover, ...]
    unreadable: tuple[str, ...] = ()
    """Why some tables of the catalog could not be read."""
    errors: tuple[str, ...] = ()
    """Why some objects could not be dropped."""
    is_applied: bool = False


def clean(
    defs: Defs,
    asset_key: Key | None = None,
    *,
    instance: dg.DagsterInstance | None = None,
    older_than: dt.timedelta = dt.timedelta(days=1),
    saved: bool = False,
    confirm: Callable[[Cleanup], bool] | None = None,
) -> Cleanup:
    """Drop the ICDC tables, state tables, staging branches and pins that nothing needs.

    No data file is deleted, except a dropped state table's own.

    Args:
        defs: The definitions. Give those of every code location that uses the catalog, as a list.
        asset_key: Only this asset's objects. It may be one that is no longer defined.
        instance: The Dagster instance, which knows the runs that have ended.
        older_than: How long to keep the objects of a run that the instance does not know. An asset that is
            not in `defs` also keeps its pins for this long after it last published.
        saved: Also drop the ICDC tables of saved captures that have not been committed.
        confirm: Called with the proposal, if it drops anything. Nothing is dropped unless it returns `True`.

    Returns:
        What was dropped and what was kept, each with its reason.

    Raises:
        IPSError: If the definitions have no `IPSIOManager`, the key is unknown, or `older_than` is negative.
        CatalogError: If the catalog cannot be listed.

    Example:
        ```python
        import datetime as dt

        from my_project import defs

        import dagster_ips as ips

        for item in ips.clean(defs, older_than=dt.timedelta(days=3)).dropped:
            print(item.kind, item.table, item.reason)
        ```
    """
    if not isinstance(older_than, dt.timedelta) or older_than < dt.timedelta(0):
        raise IPSError(f"older_than is {older_than!r}. Give a datetime.timedelta of 0 or more.")
    with Project(defs) as project:
        rules = Rules(
            cutoff_ms=int((time.time() - older_than.total_seconds()) * 1000),
            defined={(a.definition.table, owner) for a in project.assets for owner in a.definition.owners},
            is_finished=lambda run_id: _is_finished(instance, run_id),
            is_running=lambda owner: _is_running(instance, owner),
            owner=None if asset_key is None else key_text(asset_key),
            drop_saved=saved,
        )
        if not project.environments():
            raise IPSError("The definitions have no IPSIOManager, so there is no catalog to clean. Add one.")
        found, env_of = _scan(project, rules)
        is_known = rules.owner in (None, *(asset.key for asset in project.assets))
        if not (is_known or found.dropped or found.kept):
            project.select(asset_key)  # Raises, with the keys that exist.
        if confirm and found.dropped:
            if not confirm(found):
                return found
            # A run may have begun during the question. Drop only what was confirmed and is still unused.
            shown = found.dropped
            found, env_of = _scan(project, rules)
            found = replace(found, dropped=tuple(item for item in found.dropped if item in shown))
        dropped, errors = [], []
        for item in found.dropped:
            try:
                _drop(env_of[item], item)
                dropped.append(item)
            except IPSError as error:
                errors.append(str(error))
        return replace(found, dropped=tuple(dropped), errors=tuple(errors), is_applied=True)


def _other_sources(project: Project, env: Environment, unreadable: list[str]) -> list[TableState]:
    """The sources in other catalogs that the IO manager's assets may have pinned."""
    found = {}
    for asset in (asset for asset in project.assets if project.environment(asset) is env):
        for source in asset.definition.sources.values():
            try:
                if (lake := env.lake_for(source)) is not env.lake and not lake.is_read_only:
                    found[source.full_name] = lake.load(source.table)
            except IPSError as error:
                unreadable.append(str(error))
    return list(found.values())


def _scan(project: Project, rules: Rules) -> tuple[Cleanup, dict[Leftover, Environment]]:
    """IO managers can share a catalog, so an object may be seen twice. It stays if either view keeps it."""
    scans, failures = [], list[str]()
    for env in project.environments():
        others = _other_sources(project, env, failures)
        scans.append((env, CatalogScan(env.lake, env.icdc_namespace, rules, env.lake.all_tables(), others)))
    kept = dict.fromkeys(item for _, scan in scans for item in scan.kept)
    env_of = {item: env for env, scan in scans for item in scan.to_drop if item not in kept}
    unreadable = dict.fromkeys([*failures, *(text for _, scan in scans for text in scan.unreadable)])
    return Cleanup(tuple(env_of), tuple(kept), tuple(unreadable)), env_of


def _drop(env: Environment, item: Leftover) -> None:
    if item.kind == STATE_TABLE:
        state_tables.drop(env, item.table)
    elif item.ref is None:
        icdc.drop(env.lake, item.table)
    elif table := env.catalogs.lakes[item.catalog].find(item.table):
        with env.translating_errors(item.table):
            env.committer(table).drop_refs(table, [item.ref])


def _is_finished(instance: dg.DagsterInstance | None, run_id: str) -> bool | None:
    run = instance.get_run_by_id(run_id) if instance else None
    return run.is_finished if run else None


def _is_running(instance: dg.DagsterInstance | None, owner: str) -> bool:
    """Whether a run may be executing the asset.

    A run with no asset selection counts, as it runs a whole job.
    """
    records = instance.get_run_records(dg.RunsFilter(statuses=_EXECUTING)) if instance else ()
    selections = (run_selection(record.dagster_run) for record in records)
    return any(keys is None or dg.AssetKey.from_user_string(owner) in keys for keys in selections)
