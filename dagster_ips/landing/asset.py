"""The `landing_asset` decorator, and the step that reports to Dagster what has landed."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import dagster as dg

from dagster_ips.assets import op_builder, run_tags
from dagster_ips.assets.dagster_internals import ObjectText, job_specs
from dagster_ips.assets.events import step_output
from dagster_ips.assets.metadata import materialization, snapshot_text, table_metadata
from dagster_ips.assets.op_builder import KINDS
from dagster_ips.assets.run_tags import ADOPT_TAG
from dagster_ips.assets.source import AssetLike, CoercibleToAssetKey, table_spec
from dagster_ips.assets.step import io_manager
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.landing.definition import Landing
from dagster_ips.landing.run import Landed, land

LANDING = "dagster_ips/landing"
_TRIGGER_SECONDS = 10


@dataclass(frozen=True, repr=False)
class _Declared:
    """A landing asset's definition and function. Kept in metadata, which survives Dagster's copies."""

    landing: Landing
    function: Callable[..., Any]
    io_manager_key: str

    def __repr__(self) -> str:
        return f"Lands a stream, partitioned by {', '.join(self.landing.partition_by) or 'nothing'}"

    @property
    def other_parameters(self) -> list[str]:
        return [name for name in inspect.signature(self.function).parameters if name != "spark"]


def landing_asset(
    table: str,
    *,
    partition_by: Sequence[str],
    checkpoint: str | os.PathLike[str],
    run_seconds: float | None = None,
    trigger_seconds: float = _TRIGGER_SECONDS,
    table_properties: Mapping[str, object] | None = None,
    io_manager_key: str = "ips",
    key: CoercibleToAssetKey | None = None,
    name: str | None = None,
    key_prefix: str | Sequence[str] | None = None,
    description: str | None = None,
    group_name: str | None = None,
    owners: Sequence[str] | None = None,
    kinds: Set[str] | None = KINDS,
    tags: Mapping[str, str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    deps: Iterable[AssetLike | dg.AssetDep] | None = None,
    code_version: str | None = None,
    automation_condition: dg.AutomationCondition[Any] | None = None,
    freshness_policy: dg.FreshnessPolicy | None = None,
    retry_policy: dg.RetryPolicy | None = None,
    op_tags: Mapping[str, Any] | None = None,
    pool: str | None = None,
    hooks: Set[dg.HookDefinition] | None = None,
    config_schema: Any = None,
    resource_defs: Mapping[str, object] | None = None,
    required_resource_keys: Iterable[str] | None = None,
    **unknown: NoReturn,
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
    """Land a stream in an Iceberg table that is partitioned by event time, exactly once.

    The function takes `spark`, and optionally `context`, `config` and resources. It returns a streaming
    DataFrame. `key` and the arguments after it are those of Dagster's `@asset`. There is no `partitions_def`,
    because a stream is read from one checkpoint and cannot be run for a single partition.

    Args:
        table: `namespace.table`. By default the asset's key is `namespace/table`.
        partition_by: Iceberg partitioning, as in Spark DDL: `"hours(event_ts)"`. Lateness is measured on the
            first field that is a time.
        checkpoint: A folder or URI for this table alone, which Spark's driver and executors can reach.
        run_seconds: How long a run keeps landing. By default it lands what is available, and ends.
        trigger_seconds: With `run_seconds`, the time from one micro-batch to the next.
        table_properties: Iceberg properties for the table.
        io_manager_key: The resource key of the `IPSIOManager`.
        key: The asset's key, in place of the default.
        name: The last part of the key. With it, the table's name is not part of the key.
        key_prefix: Parts to put before the key.
        description: Shown in the UI. By default the function's docstring.
        group_name: The asset's group.
        owners: Email addresses, or teams as `team:name`.
        kinds: The icons that the UI shows.
        tags: The asset's tags. Run tags such as `ips/full_refresh` do not belong here.
        metadata: The asset's definition metadata.
        deps: Further upstream assets, which the function is not given.
        code_version: The version of the function, as Dagster shows it.
        automation_condition: When Dagster's declarative automation runs the asset.
        freshness_policy: How recently the asset must have been materialized.
        retry_policy: How Dagster retries a failed step.
        op_tags: Tags for the asset's op.
        pool: The concurrency pool of the asset's op.
        hooks: Dagster hooks to run after the step.
        config_schema: The schema of `context.op_config`, for a function with no `config` parameter.
        resource_defs: Resources for this asset alone.
        required_resource_keys: Resources that the function reads from `context.resources`.
        **unknown: Any other keyword is an error.

    Returns:
        A decorator that makes the asset. Calling the asset directly calls the plain function.

    Raises:
        DefinitionError: If an argument is invalid, or the function has no parameter `spark`.
        CheckpointError: In a run, if the checkpoint does not match the table.

    Example:
        ```python
        from pyspark.sql import DataFrame, SparkSession

        import dagster_ips as ips

        @ips.landing_asset("raw.clicks", partition_by=["days(ts)"], checkpoint="checkpoints/clicks")
        def clicks(spark: SparkSession) -> DataFrame:
            rows = spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 10).load()
            return rows.selectExpr("timestamp AS ts", "value AS click_id")
        ```
    """
    landing = Landing(
        table=table,
        partition_by=(partition_by,) if isinstance(partition_by, str) else tuple(partition_by or ()),
        checkpoint=_location(table, checkpoint),
        table_properties=op_builder.as_properties(table, table_properties),
        run_seconds=run_seconds,
        trigger_seconds=trigger_seconds,
    )
    op_builder.check_arguments(table, "landing_asset", unknown, tags=tags, op_tags=op_tags)
    if run_seconds is None and trigger_seconds != _TRIGGER_SECONDS:
        warnings.warn(f"{table}: trigger_seconds does nothing without run_seconds. Give both.", stacklevel=2)
    asset_key = op_builder.asset_key(table, key, name, key_prefix)

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        _check_parameters(table, function)
        declared = _Declared(landing, function, io_manager_key)
        spec = table_spec(
            table,
            io_manager_key,
            key=asset_key,
            description=inspect.getdoc(function) if description is None else description,
            kinds=kinds,
            metadata={**(metadata or {}), LANDING: ObjectText.of(declared)},
            deps=deps,
            group_name=group_name,
            owners=owners,
            tags=tags,
            code_version=code_version,
            automation_condition=automation_condition,
            freshness_policy=freshness_policy,
        )
        hints = op_builder.parameter_hints(function)
        return op_builder.build_asset(
            spec,
            partial(_run_step, declared),
            {name: hints[name] for name in declared.other_parameters},
            resource_keys=[*(required_resource_keys or ()), *(resource_defs or ()), io_manager_key],
            ins={},
            op_tags=op_tags,
            retry_policy=retry_policy,
            pool=pool,
            hooks=hooks,
            config_schema=config_schema,
            resource_defs=resource_defs,
        )

    return decorate


def _location(table: str, checkpoint: object) -> str:
    text = os.fspath(checkpoint) if isinstance(checkpoint, os.PathLike) else checkpoint
    if not isinstance(text, str) or not text.strip(" /") or isinstance(text, dg.EnvVar):
        raise DefinitionError(
            f"{table}: checkpoint is not a path. Give a folder or a URI. For an EnvVar, call its get_value()."
        )
    # Spark would resolve a relative path against its own working directory, which may differ from ours.
    return text.rstrip("/") if re.match(r"[A-Za-z][\w+.-]+:/", text) else os.path.abspath(text)


def _check_parameters(table: str, function: Callable[..., Any]) -> None:
    parameters = op_builder.named_parameters(table, function)
    if "spark" not in parameters:
        raise DefinitionError(
            f"{table}: the function takes {parameters}. Give it a parameter `spark`, for the session."
        )


def _run_step(
    declared: _Declared, context: dg.AssetExecutionContext, given: Mapping[str, Any]
) -> Iterator[Any]:
    landing = declared.landing
    manager = io_manager(landing.table, declared.io_manager_key, given)
    others = {name: given[name] for name in declared.other_parameters}
    run_tags.check(context, landing.table)
    if run_tags.wants_full_refresh(landing.table, context.run.tags):
        context.log.warning(f"{landing.table}: {FULL_REFRESH_TAG} does not apply to a landing asset.")
    adopt = _adopts(context, landing.table)
    with (
        manager.environment(context.log, context.run.run_id) as env,
        closing(
            land(env, landing, lambda spark: declared.function(spark=spark, **others), adopt=adopt)
        ) as run,
    ):
        # If the run is cancelled while Dagster records an event, Dagster never closes this generator.
        manager.on_teardown(run.close)
        for landed in run:
            if landed.is_last:
                yield step_output(context, landing.table, landed.snapshot, _metadata(landed))
            else:
                yield materialization(context.asset_key, landed.snapshot, _metadata(landed))


def _adopts(context: dg.AssetExecutionContext, table: str) -> bool:
    """Whether the run adopts this table's checkpoint. The tag names a table, as a run may land several."""
    given = context.run.tags.get(ADOPT_TAG)
    if given is None or given.strip().lower() == "false":
        return False
    found = (spec.metadata.get(LANDING) for spec in job_specs(context.job_def))
    if given.strip() not in {table, *(text.declared.landing.table for text in found if text)}:
        raise IPSError(
            f"{table}: the run tag {ADOPT_TAG} is {given!r}, which is not a table that this run lands. Write "
            f"{ADOPT_TAG}={table}, or remove the tag."
        )
    return given.strip() == table


def _metadata(landed: Landed) -> dict[str, Any]:
    arrivals = landed.arrivals
    own: dict[str, Any] = {
        "snapshot": snapshot_text(landed.snapshot),
        "batches": arrivals.batches,
        "rows_landed": arrivals.rows,
        "files_written": arrivals.files,
        "partitions_touched": len(arrivals.partitions),
    }
    if arrivals.has_event_time:
        own |= {
            "rows_late": arrivals.rows_late,
            "rows_without_event_time": arrivals.rows_without_time,
            "lateness_median_seconds": arrivals.seconds_late(0.5),
            "lateness_p99_seconds": arrivals.seconds_late(0.99),
            "lateness_max_seconds": arrivals.max_seconds_late,
        }
    shown = {f"dagster_ips/{name}": value for name, value in own.items() if value is not None}
    return {**table_metadata(landed.table, landed.snapshot), **shown}
