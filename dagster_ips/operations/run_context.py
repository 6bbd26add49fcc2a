"""Give a command the context, config, resources and Spark settings that a function has in a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import dagster as dg

from dagster_ips.assets.dagster_internals import config_fields
from dagster_ips.assets.op_builder import op_function, parameter_hints
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.operations.project import Asset, error_text

T = TypeVar("T")


def as_in_a_run(
    env: Environment,
    asset: Asset,
    config: Mapping[str, Any] | None,
    use: Callable[[Mapping[str, Any]], T],
    *,
    resource_config: Mapping[str, Any] | None = None,
    tags: Mapping[str, str] | None = None,
    run_id: str | None = None,
) -> T:
    """Call `use` in a run on an ephemeral instance, as only a run gets a context, config and resources."""
    op, names = asset.assets_def.op, asset.incremental.other_parameters

    def call(given: Mapping[str, Any]) -> T:
        with env.sessions.using(asset.definition.spark_settings):
            return use(given)

    if not names:
        return call({})
    spec = asset.assets_def.get_asset_spec()
    ended: list[T | Exception] = []

    def step(context: dg.AssetExecutionContext, given: Mapping[str, Any]) -> Iterator[Any]:
        resources = {
            name: getattr(context.resources, name) for name in names if name in op.required_resource_keys
        }
        try:
            ended.append(call({**resources, **given}))
        except Exception as error:
            ended.append(error)
        yield dg.MaterializeResult()

    hints = {
        name: hint for name, hint in parameter_hints(asset.incremental.function).items() if name == "config"
    }
    stand_in = dg.multi_asset(
        name=op.name,
        specs=[
            dg.AssetSpec(spec.key, metadata=spec.metadata, code_version=spec.code_version, tags=spec.tags)
        ],
        required_resource_keys=set(op.required_resource_keys),
        config_schema=None if hints else config_fields(op),
    )(op_function(step, hints))
    run_config: dict[str, Any] = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    if config is not None:
        run_config["ops"] = {op.name: {"config": dict(config)}}
    if resource_config:
        run_config["resources"] = resource_config
    try:
        job = dg.Definitions([stand_in], resources=asset.resources).resolve_implicit_global_asset_job_def()
        job.execute_in_process(run_config, tags=tags, run_id=run_id)
    except dg.DagsterError as error:
        raise IPSError(
            f"{asset.definition.table}: the function's config or resources could not be set up: "
            f"{error_text(error)} Give this command the config and the environment variables that runs have."
        ) from None
    if isinstance(ended[0], Exception):
        raise ended[0]
    return ended[0]
