"""A Dagster job that compacts targets and expires their snapshots."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import dagster as dg

from dagster_ips.arguments import check_table_name
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.assets.op_builder import op_name
from dagster_ips.assets.source import TABLE
from dagster_ips.errors import DefinitionError
from dagster_ips.landing.asset import LANDING
from dagster_ips.maintenance.compact_and_expire import maintain


def build_maintenance_job(
    targets: Sequence[dg.AssetsDefinition | str],
    *,
    name: str = "ips_maintenance",
    io_manager_key: str = "ips",
    keep_snapshots_days: float = 7,
    small_file_mb: float = 16,
    **job_arguments: Any,
) -> dg.JobDefinition:
    """A job with one step for each target. It is safe beside runs and pins, and changes no row.

    Args:
        targets: Incremental or landing assets, or the names of their tables.
        name: The job's name.
        io_manager_key: The resource key of the `IPSIOManager`.
        keep_snapshots_days: How far back a target can still be read or rolled back.
        small_file_mb: Smaller files are merged, once a partition has five.
        job_arguments: Dagster's own, such as `tags` and `executor_def`.
    """
    if not (0 <= keep_snapshots_days < math.inf and 0 < small_file_mb < math.inf):
        raise DefinitionError(
            f"{name}: keep_snapshots_days must be 0 or more, and small_file_mb more than 0."
        )
    if isinstance(targets, str | dg.AssetsDefinition) or not targets:
        raise DefinitionError(f"{name}: targets is {targets!r}. Give a list of incremental assets.")
    tables = {}
    for target in targets:
        table, key = _table(name, target)
        tables[table] = key

    def step(table: str, key: dg.AssetKey | None, called: str) -> dg.OpDefinition:
        @dg.op(name=called, description=f"Maintains {table}.", required_resource_keys={io_manager_key})
        def maintain_target(context: dg.OpExecutionContext) -> None:
            manager = getattr(context.resources, io_manager_key)
            with manager.environment(context.log, context.run_id) as env:
                done = maintain(
                    env,
                    table,
                    must_exist=key is None,  # An asset's table may be yet to come; a name may be misspelt.
                    small_file_bytes=int(small_file_mb * 2**20),
                    keep_ms=int(keep_snapshots_days * 86_400_000),
                )
            counts = asdict(done)
            told = ", ".join(f"{count} {what.replace('_', ' ')}" for what, count in counts.items())
            context.log.info(f"{table}: {told}.")
            if key:
                context.log_event(
                    dg.AssetObservation(key, metadata={f"dagster_ips/{k}": n for k, n in counts.items()})
                )

        return maintain_target

    steps: dict[str, dg.OpDefinition] = {}
    for table, key in tables.items():
        called = op_name(dg.AssetKey([name, *table.split(".")]))
        if called in steps:
            called += f"_{len(steps)}"
        steps[called] = step(table, key, called)

    @dg.job(name=name, **{"description": "Compacts targets and expires their snapshots.", **job_arguments})
    def maintenance() -> None:
        for each in steps.values():
            each()

    return maintenance


def _table(job: str, target: dg.AssetsDefinition | str) -> tuple[str, dg.AssetKey | None]:
    if isinstance(target, str):
        return check_table_name(target), None
    for spec in target.specs if isinstance(target, dg.AssetsDefinition) else ():
        if LANDING in spec.metadata:
            return spec.metadata[TABLE], spec.key
    found = incremental_assets([target]) if isinstance(target, dg.AssetsDefinition) else {}
    for key, (_, incremental) in found.items():
        if incremental.definition.output:
            return incremental.definition.table, key
    shown = getattr(target, "key", target)
    raise DefinitionError(
        f"{job}: {shown} is no incremental or landing asset that writes its own table. Maintain that "
        "table where it is written."
    )
