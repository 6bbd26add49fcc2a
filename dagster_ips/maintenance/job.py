"""A Dagster job that compacts targets and expires their snapshots."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import dagster as dg
from pydantic import Field, FiniteFloat

from dagster_ips.arguments import check_table_name, validate
from dagster_ips.assets.dagster_internals import specs
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.assets.op_builder import op_name
from dagster_ips.assets.source import TABLE
from dagster_ips.errors import DefinitionError
from dagster_ips.landing.asset import LANDING
from dagster_ips.maintenance.targets import maintain


def build_maintenance_job(
    targets: Sequence[dg.AssetsDefinition | str],
    *,
    name: str = "ips_maintenance",
    io_manager_key: str = "ips",
    keep_snapshots_days: Annotated[FiniteFloat, Field(ge=0)] = 7,
    small_file_mb: Annotated[FiniteFloat, Field(gt=0)] = 16,
    description: str | None = "Compacts targets and expires their snapshots.",
    tags: Mapping[str, str] | None = None,
    executor_def: dg.ExecutorDefinition | None = None,
    **job_arguments: Any,
) -> dg.JobDefinition:
    """Build a job that compacts each target and expires its snapshots. It is safe to run alongside batches.

    Args:
        targets: Incremental or landing assets, or the names of their tables.
        name: The job's name.
        io_manager_key: The resource key of the `IPSIOManager`.
        keep_snapshots_days: How far back a target can still be read or rolled back. If the table or one of
            its branches sets a longer retention, that retention applies. If it sets none, a value over 5
            becomes the retention of a table that the library created, so that upkeep expires nothing sooner.
        small_file_mb: Data files under this size are merged, once a partition has five of them.
        description: Shown in the UI.
        tags: Tags for the job and its runs.
        executor_def: How the steps are executed.
        **job_arguments: Any other argument of Dagster's `@job`, such as `op_retry_policy` and `hooks`.

    Returns:
        A job with one step for each target, to list in `Definitions` or to schedule.

    Raises:
        DefinitionError: If a number is out of range, or a target is not a table that the library writes.
        MissingTableError: In a run, if a target given by its name does not exist.

    Example:
        ```python
        import dagster as dg

        import dagster_ips as ips

        maintenance = ips.build_maintenance_job(["playback.totals"], keep_snapshots_days=14)
        weekly = dg.ScheduleDefinition(job=maintenance, cron_schedule="0 3 * * 0")
        ```
    """
    validate(
        name, build_maintenance_job, keep_snapshots_days=keep_snapshots_days, small_file_mb=small_file_mb
    )
    if isinstance(targets, str | dg.AssetsDefinition) or not targets:
        raise DefinitionError(f"{name}: targets is {targets!r}. Give a list of incremental assets.")
    tables = dict(_table(name, target) for target in targets)

    def step(table: str, key: dg.AssetKey | None, step_name: str) -> dg.OpDefinition:
        @dg.op(name=step_name, description=f"Maintains {table}.", required_resource_keys={io_manager_key})
        def maintain_target(context: dg.OpExecutionContext) -> None:
            manager = getattr(context.resources, io_manager_key)
            with manager.environment(context.log, context.run_id) as env:
                done = maintain(
                    env,
                    table,
                    # An asset's table may not be built yet, but a missing name is probably misspelt.
                    must_exist=key is None,
                    small_file_bytes=int(small_file_mb * 2**20),
                    keep_ms=int(keep_snapshots_days * 86_400_000),
                )
            counts = done._asdict()
            summary = ", ".join(f"{count} {what.replace('_', ' ')}" for what, count in counts.items())
            context.log.info(f"{table}: {summary}.")
            if key:
                context.log_event(
                    dg.AssetObservation(key, metadata={f"dagster_ips/{k}": n for k, n in counts.items()})
                )

        return maintain_target

    steps: dict[str, dg.OpDefinition] = {}
    for table, key in tables.items():
        step_name = op_name(dg.AssetKey([name, *table.split(".")]))
        if step_name in steps:
            step_name += f"_{len(steps)}"
        steps[step_name] = step(table, key, step_name)

    @dg.job(name=name, description=description, tags=tags, executor_def=executor_def, **job_arguments)
    def maintenance() -> None:
        for each in steps.values():
            each()

    return maintenance


def _table(job: str, target: dg.AssetsDefinition | str) -> tuple[str, dg.AssetKey | None]:
    if isinstance(target, str):
        return check_table_name(target), None
    if isinstance(target, dg.AssetsDefinition):
        for spec in specs(target):
            if LANDING in spec.metadata:
                return spec.metadata[TABLE], spec.key
        for key, (_, incremental) in incremental_assets([target]).items():
            if incremental.definition.output:
                return incremental.definition.table, key
    shown = getattr(target, "key", target)
    raise DefinitionError(
        f"{job}: {shown} is not an incremental or landing asset that writes its own table. Maintain that "
        "table with the system that writes it."
    )
