"""Find the assets that are in a queued or started run, and fail the runs whose process has died."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import dagster as dg

from dagster_ips.assets import dagster_internals, heartbeat, run_tags
from dagster_ips.assets.launching.steps import Step, started_steps

SLOW_SECONDS = 30
"""Once a step of a shared run has taken this long, the run's other assets may be launched separately."""
_IN_FLIGHT = [
    getattr(dg.DagsterRunStatus, name)
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


def busy_assets(
    context: dg.SensorEvaluationContext,
    repository: dg.RepositoryDefinition,
    own: Mapping[dg.AssetKey, dg.AssetsDefinition],
    heartbeat_timeout: float | None,
    now: float,
) -> dict[dg.AssetKey, str]:
    """For each asset that is in a queued or started run, that run's id. `own` has the sensor's assets."""
    busy: dict[dg.AssetKey, str] = {}
    for record in context.instance.get_run_records(dg.RunsFilter(statuses=_IN_FLIGHT)):
        run = record.dagster_run
        is_ours = repository.has_job(run.job_name) and not dagster_internals.is_from_another_location(
            run, context
        )
        job = repository.get_job(run.job_name) if is_ours else None
        keys = dagster_internals.run_selection(run)
        if keys is None:
            keys = [spec.key for spec in dagster_internals.job_specs(job)] if job else []
        assets = {own[key].op.name: own[key] for key in keys if key in own}
        if job and assets and run.status is dg.DagsterRunStatus.STARTED:
            steps = started_steps(context.instance, run.run_id)
            silence = _seconds_without_heartbeat(context.instance, run, job, assets, steps, now)
            if heartbeat_timeout is not None and silence > heartbeat_timeout:
                message = (
                    f"The run has sent no heartbeat for {silence:.0f} s, so its process is presumed dead."
                )
                dagster_internals.fail_run(context.instance, run, message)
                context.log.warning(f"Marked run {run.run_id} as failed. {message}")
                continue
            if run_tags.is_shared(run):
                keys = _still_waiting(assets, steps, now)
        busy |= dict.fromkeys(keys, run.run_id)
    return busy


def _seconds_without_heartbeat(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    job: dg.JobDefinition,
    own_steps: Collection[str],
    steps: Mapping[str, Step],
    now: float,
) -> float:
    """How long ago the run's last heartbeat was, or 0 if no heartbeat is expected now.

    If each step has its own process, heartbeats are sent only while one of the library's steps runs.
    """
    starts = [step.since for key, step in steps.items() if key in own_steps and step.is_running]
    is_in_process = dagster_internals.executor_name(job, run.run_config) == dg.in_process_executor.name
    last = heartbeat.last(instance, run.run_id) if starts or is_in_process else None
    return 0 if last is None else now - max([last, *starts])


def _still_waiting(
    assets: Mapping[str, dg.AssetsDefinition], steps: Mapping[str, Step], now: float
) -> set[dg.AssetKey]:
    """The assets that a shared run has not finished.

    If the run is held up by a slow step, only the started assets and their downstream assets count. The
    others may be launched in a new run.
    """
    unfinished = {name: a for name, a in assets.items() if name not in steps or not steps[name].has_ended}
    if not any(step.is_running and now - step.since > SLOW_SECONDS for step in steps.values()):
        return {asset.key for asset in unfinished.values()}
    waiting = {asset.key for name, asset in unfinished.items() if name in steps}
    while added := {a.key for a in unfinished.values() if waiting.intersection(a.dependency_keys)} - waiting:
        waiting |= added
    return waiting
