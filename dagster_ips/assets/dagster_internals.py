"""Every use of a part of Dagster that is neither marked `@public` nor shown in its guides, with the reason.

Check this module first when a new Dagster release breaks something. The one use elsewhere is
`EnvVar.env_var_name` in `dagster_ips.arguments`, which the layers that import no Dagster need.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.events import AssetMaterializationPlannedData
from dagster._core.execution.build_resources import wrap_resource_for_execution

DEFER_EVENTS_TAG = "dagster/defer_asset_events"
"""In a run with this tag, Dagster logs no planned or materialized events by itself.

The partition key that such a run must carry is therefore not marked as materialized.
"""
HIDDEN_TAG_PREFIX = ".dagster/"
"""The UI does not show a run tag with this prefix."""
DEFAULT_EXECUTOR = "default"

LazyDefinitions: type[Any] = type(dg.definitions(lambda: dg.Definitions()))
"""The class of a function under `@dg.definitions`, which Dagster does not export."""


class RunEnded(dg.DagsterError, dg.DagsterExecutionInterruptedError):
    """An interrupt that ends the run. After a plain one, Dagster would follow the step's retry policy."""


class ObjectText(str):
    """A string that carries a Python object in an asset's metadata.

    The UI shows the string. It would show the object itself as unserializable.
    """

    declared: Any

    @classmethod
    def of(cls, declared: object, shown: str | None = None) -> ObjectText:
        text = cls(shown or repr(declared))
        text.declared = declared
        return text


class CallableAsset(dg.AssetsDefinition):
    """An asset whose direct call, as in a unit test, runs the user's function and not the op.

    Dagster has no hook for that. The private methods with which Dagster copies an asset are overridden too. A
    copy would otherwise lose this class, and could lose the metadata that holds the asset's definition.
    """

    @staticmethod
    def of(asset: dg.AssetsDefinition) -> dg.AssetsDefinition:
        asset.__class__ = CallableAsset
        return asset

    def __call__(self, *args: object, **kwargs: object) -> object:
        (text,) = (v for v in self.get_asset_spec().metadata.values() if isinstance(v, ObjectText))
        return text.declared.function(*args, **kwargs)

    def map_asset_specs(self, fn: Callable[[dg.AssetSpec], dg.AssetSpec]) -> dg.AssetsDefinition:
        def keeping_metadata(spec: dg.AssetSpec) -> dg.AssetSpec:
            mapped = fn(spec)
            return mapped.replace_attributes(metadata={**_own_metadata(spec), **mapped.metadata})

        return self.of(super().map_asset_specs(keeping_metadata))

    def with_attributes(self, **attributes: Any) -> dg.AssetsDefinition:
        own, copy = _own_metadata(self.get_asset_spec()), super().with_attributes(**attributes)
        if not own.keys() <= copy.get_asset_spec().metadata.keys():
            copy = copy.map_asset_specs(lambda spec: spec.merge_attributes(metadata=own))
        return self.of(copy)

    def subset_for(self, *args: Any, **kwargs: Any) -> dg.AssetsDefinition:
        subset = super().subset_for(*args, **kwargs)
        return self.of(subset) if subset.keys else subset


def _own_metadata(spec: dg.AssetSpec) -> dict[str, Any]:
    return {key: value for key, value in spec.metadata.items() if key.startswith("dagster_ips/")}


def specs(asset: dg.AssetsDefinition) -> list[dg.AssetSpec]:
    """All of a definition's specs. The public `keys` is empty in a run that selects only checks."""
    return list(asset.specs)


def external_specs(repository: dg.RepositoryDefinition) -> list[dg.AssetSpec]:
    """The assets that no run can materialize. No public attribute identifies them."""
    assets = repository.assets_defs_by_key
    return [asset.get_asset_spec(key) for key, asset in assets.items() if not asset.is_executable]


def check_specs(repository: dg.RepositoryDefinition, key: dg.AssetKey) -> list[dg.AssetCheckSpec]:
    """An asset's checks, wherever they are defined. Only the asset graph can look them up by asset."""
    graph = repository.asset_graph
    return [graph.get_check_spec(check) for check in sorted(graph.get(key).check_keys)]


def check_ops(
    repository: dg.RepositoryDefinition, checks: Iterable[dg.AssetCheckKey]
) -> list[dg.OpDefinition]:
    """The ops that evaluate these checks. Only the asset graph can look them up."""
    nodes = (repository.asset_graph.assets_def_for_key(check).node_def for check in checks)
    return [op for node in nodes for op in node.iterate_op_defs()]


def job_specs(job: dg.JobDefinition) -> list[dg.AssetSpec]:
    """The assets that a job materializes. A step's context shows only the step's own."""
    return [job.asset_layer.get(key).to_asset_spec() for key in job.asset_layer.executable_asset_keys]


def job_assets(job: dg.JobDefinition) -> list[dg.AssetsDefinition]:
    """The definitions of the assets that a job materializes."""
    return [job.asset_layer.get(key).assets_def for key in job.asset_layer.executable_asset_keys]


def step_dependencies(context: dg.AssetExecutionContext) -> Mapping[str, set[str]]:
    """For each step that this process's plan executes, the steps that it waits for."""
    return dict(context.get_step_execution_context().execution_plan.get_executable_step_deps())


def input_config(context: dg.AssetExecutionContext, op: str, name: str) -> Mapping[str, Any]:
    """The config of an input of any op of the run, with the job's defaults."""
    found = context.get_step_execution_context().resolved_run_config.ops.get(op)
    return cast(Mapping[str, Any], found.inputs.get(name) if found else None) or {}


def given_run_config(context: dg.AssetExecutionContext) -> Mapping[str, Any]:
    """The run's config, or else the job's default. An `EnvVar` in it is still only a name."""
    return context.run.run_config or context.job_def.run_config or {}


def allow_missing_results(context: dg.AssetExecutionContext) -> None:
    """Stop Pipes from requiring a result for every check: an audit of an empty table gives none."""
    context.get_step_execution_context()._requires_typed_event_stream = False


def sensor_selection(sensor: dg.SensorDefinition, repository: dg.RepositoryDefinition) -> set[dg.AssetKey]:
    """The keys that a sensor targets. Resolving a selection needs the asset graph."""
    return set((sensor.asset_selection or dg.AssetSelection.all()).resolve(repository.asset_graph))


def run_selection(run: dg.DagsterRun) -> Collection[dg.AssetKey] | None:
    """The assets that a run selects, or `None` for its whole job. A queued run has no events to tell from."""
    return run.asset_selection


def is_from_another_location(run: dg.DagsterRun, context: dg.SensorEvaluationContext) -> bool:
    """Whether a run belongs to another code location. Two locations can have jobs of the same name."""
    theirs, own = run.remote_job_origin, context.code_location_origin
    return bool(theirs and own and theirs.location_name != own.location_name)


def latest_materializations(
    instance: dg.DagsterInstance, keys: Sequence[dg.AssetKey]
) -> dict[dg.AssetKey, dg.AssetMaterialization]:
    """Each asset's last materialization, in one query. The public method needs one query for each key."""
    events = instance.get_latest_materialization_events(keys)
    return {key: e.asset_materialization for key, e in events.items() if e and e.asset_materialization}


def config_fields(op: dg.OpDefinition) -> dict[str, dg.Field] | None:
    """An op's config schema as a dict of fields, which the public `config_schema` is not."""
    return dict(getattr(op.config_schema.config_type, "fields", {})) or None


def default_configs(definition: object) -> Iterator[Any]:
    """The config that the code gives an op or a resource, and the resources nested in it, as run config."""
    owner = definition if isinstance(definition, dg.OpDefinition) else wrap_resource_for_execution(definition)
    field = owner.config_schema.as_field()
    for each in (field, *getattr(field.config_type, "fields", {}).values()):
        if each.default_provided:
            yield json.loads(each.default_value_as_json_str)
    for nested in getattr(owner, "nested_resources", {}).values():
        yield from default_configs(nested)


def requires_config(op: dg.OpDefinition) -> bool:
    return bool(op.config_schema.as_field().is_required)


def last_partition_key(partitions_def: dg.PartitionsDefinition[str]) -> str | None:
    """The last partition's key. The public `get_partition_keys` would list years of hours on every tick."""
    return partitions_def.get_last_partition_key()


def time_span(partitions_def: dg.TimeWindowPartitionsDefinition) -> tuple[float, float]:
    """When the first window starts and the last ends, in Unix time, without listing those between."""
    first, last = partitions_def.get_first_partition_window(), partitions_def.get_last_partition_window()
    return (first.start.timestamp(), last.end.timestamp()) if first and last else (0, 0)


def partition_key_at(partitions_def: dg.TimeWindowPartitionsDefinition, timestamp: float) -> str:
    """The key of the window at a Unix time, without listing all keys.

    If that window is excluded, the key is that of the window before it.
    """
    return partitions_def.get_partition_key_for_timestamp(timestamp)


def input_keys(asset: dg.AssetsDefinition, names: Iterable[str]) -> set[dg.AssetKey]:
    """The assets that these inputs load. The public `dependency_keys` also lists assets in `deps`."""
    return {asset.keys_by_input_name[name] for name in names}


def is_partitioned(job: dg.JobDefinition, key: dg.AssetKey) -> bool:
    """Whether an upstream asset is partitioned. A step's context tells this only for an input."""
    return job.asset_layer.get(key).partitions_def is not None


def executor_name(job: dg.JobDefinition, run_config: Mapping[str, Any]) -> str:
    """The name of a run's executor. Under Dagster's default executor, the run config chooses it."""
    if job.executor_def.name != dg.multi_or_in_process_executor.name:
        return str(job.executor_def.name)
    return str(next(iter((run_config.get("execution") or {}).get("config") or ()), DEFAULT_EXECUTOR))


def is_in_process(job: dg.JobDefinition, run: dg.DagsterRun) -> bool:
    """Whether all the run's steps share one process."""
    return executor_name(job, run.run_config) in (dg.in_process_executor.name, "execute_in_process_executor")


def lend_partition(run: dg.DagsterRun, key: str) -> None:
    """Give this process's copy of a run a partition, unless the run has one.

    Dagster needs a partition to load a partitioned input. In the stored run, the UI would show it.
    """
    if not run.tags.keys() & {"dagster/partition", "dagster/asset_partition_range_start"}:
        cast(dict[str, str], run.tags)["dagster/partition"] = key


def sensor_job(repository: dg.RepositoryDefinition, keys: Iterable[dg.AssetKey]) -> dg.JobDefinition:
    """The implicit job that Dagster builds for a sensor's runs of these assets."""
    return cast(dg.JobDefinition, repository.get_implicit_job_def_for_assets(keys))


def are_events_deferred(run: dg.DagsterRun) -> bool:
    return run.tags.get(DEFER_EVENTS_TAG) == "true"


@contextmanager
def deferring_events(run: dg.DagsterRun) -> Iterator[None]:
    """Within the block, an `Output` logs no materialization.

    An `Output` cannot give each partition its own data version, so the caller logs those events itself. Only
    this process's copy of the run gets the tag. Dagster handles a yielded event before it resumes the step,
    so the tag is still set at that time.
    """
    tags, was_deferred = cast(dict[str, str], run.tags), are_events_deferred(run)
    tags[DEFER_EVENTS_TAG] = "true"
    try:
        yield
    finally:
        if not was_deferred:
            del tags[DEFER_EVENTS_TAG]


def report_planned(context: dg.AssetExecutionContext, partition: str | None = None) -> None:
    """Log a planned materialization. The UI then shows it as running, or as failed if the run fails."""
    step = context.get_step_execution_context().step.key
    planned = AssetMaterializationPlannedData(context.asset_key, partition)
    event = dg.DagsterEvent.build_asset_materialization_planned_event(context.run.job_name, step, planned)
    context.instance.report_dagster_event(event, context.run.run_id, logging.DEBUG)


def added_metadata(context: dg.AssetExecutionContext) -> dict[str, Any]:
    """What the function gave to `add_output_metadata` and `add_asset_metadata`, for the `Output`."""
    step, key = context.get_step_execution_context(), context.asset_key
    output = context.op_execution_context.output_for_asset_key(key)
    return {**(step.get_output_metadata(output) or {}), **(step.get_asset_metadata(key) or {})}


def latest_event_ids(
    instance: dg.DagsterInstance, key: dg.AssetKey, *, planned: bool = False
) -> Mapping[str, int]:
    """The event id of each partition's last materialization, or of its last planned one.

    The public method pages through all the asset's events.
    """
    types = dg.DagsterEventType
    event_type = types.ASSET_MATERIALIZATION_PLANNED if planned else types.ASSET_MATERIALIZATION
    return instance.get_latest_storage_id_by_partition(key, event_type)


def latest_tag(
    instance: dg.DagsterInstance, key: dg.AssetKey, tag: str, partitions: Sequence[str]
) -> dict[str, str]:
    """A tag's value on each partition's last materialization, without paging through all events."""
    found = instance.event_log_storage.get_latest_tags_by_partition(
        key, dg.DagsterEventType.ASSET_MATERIALIZATION, [tag], partitions
    )
    return {partition: tags[tag] for partition, tags in found.items()}


def last_evaluation(
    instance: dg.DagsterInstance, key: dg.AssetCheckKey
) -> tuple[str, dg.AssetCheckEvaluation] | None:
    """A check's last result and its run's id. Dagster+ does not give user code the check's history."""
    summary = instance.event_log_storage.get_asset_check_summary_records([key]).get(key)
    record = summary.last_completed_check_execution_record if summary else None
    return (record.run_id, record.evaluation) if record and record.evaluation else None


def evaluations_in_run(instance: dg.DagsterInstance, run_id: str) -> list[dg.AssetCheckEvaluation]:
    """A run's check results, newest first. No public attribute of an event holds them."""
    wanted = dg.DagsterEventType.ASSET_CHECK_EVALUATION
    records = instance.get_records_for_run(run_id, of_type=wanted, ascending=False).records
    return [record.event_log_entry.get_dagster_event().asset_check_evaluation_data for record in records]


class CheckResultOfTable(dg.AssetCheckResult):
    """A result that belongs to the asset's latest materialization, whatever its partition.

    Dagster would attach it to the run's own partition, which a batch need not change.
    """

    def _get_partitioned_target_materialization_data(
        self, step_context: Any, asset_key: dg.AssetKey, partition_key: str
    ) -> AssetCheckEvaluationTargetMaterializationData | None:
        for last in step_context.instance.fetch_materializations(asset_key, limit=1).records:
            return AssetCheckEvaluationTargetMaterializationData(
                storage_id=last.storage_id, run_id=last.run_id, timestamp=last.timestamp
            )
        return None


def can_share_with_a_thread(instance: dg.DagsterInstance) -> bool:
    """Whether another thread may use the instance. An in-memory instance has a single SQLite connection."""
    return not instance.is_ephemeral


def log_to_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str, timestamp: float) -> None:
    """Add a debug line to a run's log, from outside its steps."""
    entry = dg.EventLogEntry(None, logging.DEBUG, message, run.run_id, timestamp)  # type: ignore[no-untyped-call]
    instance.handle_new_event(entry)


def end_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    """Mark a run as failed, or as canceled if it was being terminated.

    Dagster's run monitoring does the same, but not for the default run launcher.
    """
    if run.status is dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run, message)
    else:
        instance.report_run_failed(run, message)
