"""Turn the assets of one run into Dagster's run request, with its config and tags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.incremental import VERIFY_CHECK
from dagster_ips.assets.io_manager import RUN_PARTITION
from dagster_ips.assets.launching.groups import Group, Launch
from dagster_ips.assets.metadata import ranges_json, snapshot_text
from dagster_ips.assets.run_tags import ATTEMPT_TAG, BATCH_TAG, CODE_TAG, FROM_SENSOR, SERIES_TAG, of_asset
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.environment import Environment
from dagster_ips.iceberg import icdc
from dagster_ips.iceberg.extent import default_range_columns, estimate_ranges

InputConfig = dict[str, dict[str, Any]]


def planned_inputs(env: Environment, plan: Plan, has_time: Callable[[], bool]) -> InputConfig:
    """For each source, the pending snapshots and value ranges that the sensor found, as input config."""
    inputs = {}
    for source in plan.sources:
        columns = []
        if plan.mode is not Mode.REFUSED and has_time():
            columns = plan.definition.range_columns(source.name, source.table.fields)
            columns = columns or default_range_columns(source.table, source.definition.event_time)
        inputs[source.name] = {
            "from_snapshot": snapshot_text(source.from_snapshot),
            "to_snapshot": snapshot_text(source.latest),
            "ranges": ranges_json(estimate_ranges(source.table, source.from_snapshot, source.goal, columns)),
        }
    return inputs


def checks_to_run(repository: dg.RepositoryDefinition, key: dg.AssetKey) -> list[dg.AssetCheckKey]:
    """All the asset's checks except `verify`, which is expensive and has its own schedule."""
    return [
        spec.key
        for spec in dagster_internals.check_specs(repository, key)
        if VERIFY_CHECK not in spec.metadata
    ]


def run_request(
    env: Environment, repository: dg.RepositoryDefinition, group: Group, *, in_process: bool
) -> dg.RunRequest:
    keys = [launch.asset.key for launch in group.launches]
    config: dict[str, Any] = {
        "ops": {each.asset.op.name: {"inputs": _inputs(env, each, group)} for each in group.launches}
    }
    job = dagster_internals.sensor_job(repository, keys)
    if in_process and dagster_internals.executor_name(job, {}) == dagster_internals.DEFAULT_EXECUTOR:
        config["execution"] = {"config": {"in_process": {}}}
    checks = [spec for key in keys for spec in dagster_internals.check_specs(repository, key)]
    wanted = [check for key in keys for check in checks_to_run(repository, key)]
    tags, partition = _tags(group), None
    if group.partitions_def:
        partition = dagster_internals.last_partition_key(group.partitions_def)
        tags[dagster_internals.DEFER_EVENTS_TAG] = "true"
        # The run is for no one partition, so it shows none, unless a user's own check may ask for it.
        if {check for each in group.launches for check in each.asset.check_keys}.issuperset(wanted):
            for source in config["ops"][group.launches[0].asset.op.name]["inputs"].values():
                source[RUN_PARTITION] = partition
            partition = None
    # There is no run key. Dagster drops a request whose key was used before, and a batch may need a new run.
    return dg.RunRequest(
        asset_selection=keys,
        asset_check_keys=wanted if len(wanted) < len(checks) else None,
        partition_key=partition,
        run_config=config,
        tags=tags,
    )


def _inputs(env: Environment, launch: Launch, group: Group) -> InputConfig:
    """The run config of an asset's inputs.

    A source that the same run writes gets no `to_snapshot`, so that the asset reads the rows that the run
    adds.
    """
    inputs = {}
    for name, planned in launch.inputs.items():
        prefix = icdc.name_prefix(env.icdc_namespace, launch.definition.owner, name)
        bounds = {} if launch.definition.sources[name].full_name in group.targets else planned
        inputs[name] = {**bounds, "icdc_table": f"{env.lake.name}.{prefix}"}
    return inputs


def _tags(group: Group) -> dict[str, str]:
    tags = {BATCH_TAG: FROM_SENSOR, ATTEMPT_TAG: str(max(launch.attempt for launch in group.launches))}
    for launch in group.launches:
        own = {
            SERIES_TAG: launch.series,
            BATCH_TAG: launch.batch,
            CODE_TAG: launch.definition.code_digest,
            ATTEMPT_TAG: str(launch.attempt),
        }
        tags |= {of_asset(tag, launch.definition.owner): value for tag, value in own.items() if value}
    return tags
