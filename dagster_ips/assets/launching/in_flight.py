"""Find the assets that are in a queued or started run, and end the runs whose process has died."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import dagster as dg

from dagster_ips.assets import dagster_internals, heartbeat, run_tags
from dagster_ips.assets.launching.steps import Step, started_steps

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
    """For each asset that is in a queued or started run, that run's id. `own` has the sensor's assets.

    One of the sensor's runs holds an asset until the asset's step has ended, however long the step waits.
    """
    instance, busy = context.instance, dict[dg.AssetKey, str]()
    for record in instance.get_run_records(dg.RunsFilter(statuses=_IN_FLIGHT)):
        run = record.dagster_run
        is_ours = repository.has_job(run.job_name) and not dagster_internals.is_from_another_location(
            run, context
        )
        job = repository.get_job(run.job_name) if is_ours else None
        keys = dagster_internals.run_selection(run)
        if keys is None:
            keys = [spec.key for spec in dagster_internals.job_specs(job)] if job else []
        assets = {own[key].op.name: key for key in keys if key in own}
        if job and assets and run.status in (dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING):
            steps = started_steps(instance, run.run_id)
            if (
                heartbeat_timeout is not None
                and _has_heartbeat(run, job, assets, steps)
                and heartbeat.is_lost(instance, run, heartbeat_timeout, now)
            ):
                message = (
                    f"The run has sent no heartbeat for {heartbeat_timeout:.0f} s, so its process is "
                    "presumed dead."
                )
                dagster_internals.end_run(instance, run, message)
                context.log.warning(f"Ended run {run.run_id}. {message}")
                continue
            if run_tags.is_from_sensor(run):
                keys = [key for name, key in assets.items() if name not in steps or not steps[name].has_ended]
        busy |= dict.fromkeys(keys, run.run_id)
    return busy


def _has_heartbeat(
    run: dg.DagsterRun, job: dg.JobDefinition, own_steps: Collection[str], steps: Mapping[str, Step]
) -> bool:
    """Whether one of the run's processes has set up the IO manager, which answers the sensor."""
    if dagster_internals.is_in_process(job, run):
        return bool(steps)
    return any(step.is_running for key, step in steps.items() if key in own_steps)
