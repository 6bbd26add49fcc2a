"""Choose the steps of a run that share a launch, and describe each to the driver."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.events import Reporter
from dagster_ips.assets.incremental import Incremental, incremental_assets
from dagster_ips.assets.task import Report, SourceConfig, Task
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.pipes import identity, secrets
from dagster_ips.pipes.messages import LaunchStage

_TAGS_NOT_SENT = (dagster_internals.HIDDEN_TAG_PREFIX, "dagster/partition", "dagster/asset_partition")


@dataclass
class StepWork:
    """One step's task, and what the driver has reported on it."""

    asset: dg.AssetsDefinition
    io_manager_key: str
    definition: Definition
    task: Task
    after: Collection[str] = ()
    """The assets of the same launch that this one waits for."""
    reports: list[Report] = field(default_factory=list)
    has_ended: bool = False
    error: Exception | None = None

    @property
    def spec(self) -> dg.AssetSpec:
        return dagster_internals.specs(self.asset)[0]

    def reporter(self, context: dg.AssetExecutionContext) -> Reporter:
        return Reporter(context, self.asset, self.definition, self.task.partition_keys)

    def stage(self, context: dg.AssetExecutionContext, env: Environment) -> LaunchStage:
        def warn(name: str) -> None:
            context.log.warning(
                f"{self.definition.table}: {name!r} looks like a secret, so the driver does not get it. Give "
                "it as an EnvVar, and set that variable for the driver too."
            )

        def clean(config: Any) -> Any:
            return secrets.without([*env.lake.secrets, *secrets.in_environment()], config, warn)

        # First, as this opens the sources' catalogs, and so learns their secrets.
        identity_digests = identity.of_asset(env, self.definition, self.spec)
        run_config, op = dagster_internals.given_run_config(context), self.asset.op
        resources = (run_config.get("resources") or {}).items()
        needed = op.required_resource_keys - {self.io_manager_key}
        tags = {tag: value for tag, value in self.task.tags.items() if not tag.startswith(_TAGS_NOT_SENT)}
        # The library's own tags name tables, which may be named like a secret.
        own_tags = {tag: tags.pop(tag) for tag in list(tags) if tag.startswith("ips/")}
        return LaunchStage(
            asset=self.definition.owner,
            task=replace(self.task, tags={**clean(tags), **own_tags}),
            identity=identity_digests,
            after=sorted(self.after),
            config=clean(((run_config.get("ops") or {}).get(op.name) or {}).get("config")),
            resource_config={key: clean(config) for key, config in resources if key in needed},
        )


def followers(
    context: dg.AssetExecutionContext, first: StepWork, earlier: Mapping[str, StepWork]
) -> Iterator[StepWork]:
    """The run's later steps that the driver can take on after `first`, upstream first.

    `earlier` has, by step key, the steps that have started and those that an earlier launch has finished.
    """
    is_shared = dagster_internals.is_in_process(context.job_def, context.run)
    if not is_shared or first.definition.linger_seconds:
        return
    assets = incremental_assets(dagster_internals.job_assets(context.job_def)).values()
    candidates = {asset.op.name: (asset, each) for asset, each in assets if _can_follow(asset, each, first)}
    dependencies = dagster_internals.step_dependencies(context)
    succeeded = {step for step, work in earlier.items() if work.has_ended and work.error is None}
    launched = {first.asset.op.name: first.definition.owner}
    for step in TopologicalSorter(dict(sorted(dependencies.items()))).static_order():
        if step not in candidates or step in launched or step in earlier:
            continue
        if not dependencies[step] <= succeeded | launched.keys():
            continue
        asset, incremental = candidates[step]
        try:
            configs = {
                name: SourceConfig.parse(each, dagster_internals.input_config(context, step, each))
                for name, each in incremental.inputs.items()
            }
        except IPSError:  # The asset's own step reports this.
            continue
        definition = incremental.definition_for({"context": None})
        after = [launched[each] for each in dependencies[step] if each in launched]
        launched[step] = definition.owner
        task = Task.of(context, asset.get_asset_spec(), configs)
        yield StepWork(asset, incremental.io_manager_key, definition, task, after)


def _can_follow(asset: dg.AssetsDefinition, incremental: Incremental, first: StepWork) -> bool:
    return (
        bool(asset.keys)
        and incremental.io_manager_key == first.io_manager_key
        and incremental.definition.output is not None
        and not incremental.definition.linger_seconds
        # The launching step holds only its own pool's slot.
        and asset.op.pool in (None, first.asset.op.pool)
        # Only an asset's own step has its config and resources, against which the driver's are checked.
        and set(incremental.other_parameters) <= {"context"}
        and not dagster_internals.config_fields(asset.op)
    )
