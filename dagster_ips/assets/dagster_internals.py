"""Every use of a part of Dagster that is neither marked `@public` nor shown in its guides, with the reason.

Check this module first when a new Dagster release breaks something. The one use elsewhere is
`EnvVar.env_var_name` in `dagster_ips.arguments`, which the layers that import no Dagster need.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import dagster as dg

LazyDefinitions: type[Any] = type(dg.definitions(lambda: dg.Definitions()))
"""The class of a function under `@dg.definitions`, which Dagster does not export."""


class CallableAsset(dg.AssetsDefinition):
    """An asset whose direct call, as in a unit test, runs the user's function and not the op.

    Dagster has no hook for that. It also copies assets with private methods, each of which would lose this
    class, and may lose the metadata in which the sensor and the commands find the asset's definition.
    """

    @staticmethod
    def of(asset: dg.AssetsDefinition) -> dg.AssetsDefinition:
        asset.__class__ = CallableAsset
        return asset

    def __call__(self, *args: object, **kwargs: object) -> object:
        (declared,) = (v for v in _own_metadata(self.get_asset_spec()).values() if hasattr(v, "function"))
        return declared.function(*args, **kwargs)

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
    """The assets that no run can materialize. Nothing public tells them from the others."""
    assets = repository.assets_defs_by_key
    return [asset.get_asset_spec(key) for key, asset in assets.items() if not asset.is_executable]


def check_specs(repository: dg.RepositoryDefinition, key: dg.AssetKey) -> list[dg.AssetCheckSpec]:
    """An asset's checks, wherever they are defined. Only the graph finds them by the asset."""
    graph = repository.asset_graph
    return [graph.get_check_spec(check) for check in sorted(graph.get(key).check_keys)]


def job_specs(job: dg.JobDefinition) -> list[dg.AssetSpec]:
    """The assets that a job materializes. A step's context shows only the step's own."""
    return [job.asset_layer.get(key).to_asset_spec() for key in job.asset_layer.executable_asset_keys]


def sensor_selection(sensor: dg.SensorDefinition, repository: dg.RepositoryDefinition) -> set[dg.AssetKey]:
    """The keys that a sensor targets. Only Dagster parses a selection, and only its graph resolves one."""
    return set((sensor.asset_selection or dg.AssetSelection.all()).resolve(repository.asset_graph))


def run_selection(run: dg.DagsterRun) -> Collection[dg.AssetKey] | None:
    """The assets that a run selects, or `None` for its whole job. A run that is queued has no events yet."""
    return run.asset_selection


def is_from_another_location(run: dg.DagsterRun, context: dg.SensorEvaluationContext) -> bool:
    """Whether a run is of another code location than the sensor. Locations can have jobs of one name."""
    theirs, own = run.remote_job_origin, context.code_location_origin
    return bool(theirs and own and theirs.location_name != own.location_name)


def latest_materializations(
    instance: dg.DagsterInstance, keys: Sequence[dg.AssetKey]
) -> dict[dg.AssetKey, dg.AssetMaterialization]:
    """One query for all the keys. The public method takes one for each, on every tick."""
    events = instance.get_latest_materialization_events(keys)
    return {key: e.asset_materialization for key, e in events.items() if e and e.asset_materialization}


def config_fields(op: dg.OpDefinition) -> dict[str, dg.Field] | None:
    """An asset's config schema, as the dict that another asset takes. The public `config_schema` is none."""
    return dict(getattr(op.config_schema.config_type, "fields", {})) or None


def last_partition_key(partitions_def: dg.PartitionsDefinition[str]) -> str | None:
    """The public `get_partition_keys` would list years of hours on every tick."""
    return partitions_def.get_last_partition_key()


def time_span(partitions_def: dg.TimeWindowPartitionsDefinition) -> tuple[float, float]:
    """When the first window starts and the last ends, in Unix time, without listing those between."""
    first, last = partitions_def.get_first_partition_window(), partitions_def.get_last_partition_window()
    return (first.start.timestamp(), last.end.timestamp()) if first and last else (0, 0)


def partition_key_at(partitions_def: dg.TimeWindowPartitionsDefinition, timestamp: float) -> str:
    """The key of the window at a Unix time, or of the one before if it is excluded. Lists no other keys."""
    return partitions_def.get_partition_key_for_timestamp(timestamp)
