"""The `landing_asset` decorator, and the step that tells Dagster what has landed."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import dagster as dg

from dagster_ips.assets import op_builder, run_tags
from dagster_ips.assets.io_manager import IPSIOManager, Published
from dagster_ips.assets.metadata import snapshot_text, table_facts
from dagster_ips.assets.run_tags import ADOPT_TAG
from dagster_ips.assets.source import table_metadata
from dagster_ips.batch.decision import FULL_REFRESH_TAG
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.landing.definition import Landing
from dagster_ips.landing.run import Landed, land

LANDING = "dagster_ips/landing"
_TRIGGER_SECONDS = 10
# A stream has one position, so there is nothing for a partition's run to land.
_ARGUMENTS = (op_builder.SPEC_ARGUMENTS | op_builder.OP_ARGUMENTS | op_builder.OTHER_ARGUMENTS) - {
    "partitions_def",
    "backfill_policy",
}


@dataclass(frozen=True, repr=False)
class _Declared:
    """Kept in the asset's metadata, which outlives Dagster's copies of the asset."""

    landing: Landing
    function: Callable[..., Any]
    io_manager_key: str

    def __repr__(self) -> str:
        return f"by {', '.join(self.landing.partition_by)}"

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
    table_properties: Mapping[str, str] | None = None,
    io_manager_key: str = "ips",
    **asset_arguments: Any,
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
    """Land a stream in an Iceberg table that is partitioned by event time, exactly once.

    The function takes `spark`, and maybe `context`, `config` and resources. It returns a streaming DataFrame.

    Args:
        table: `namespace.table`. Split at its dots, it is also the default key.
        partition_by: Iceberg partitioning, as in Spark DDL: `"hours(event_ts)"`. Lateness is measured on the
            first field that is a time.
        checkpoint: A folder or URI for this table alone, which Spark's driver and executors can reach.
        run_seconds: How long a run keeps landing. By default it lands what is available, and ends.
        trigger_seconds: With `run_seconds`, the time from one micro-batch to the next.
        table_properties: Iceberg properties for the table.
        io_manager_key: The resource key of the `IPSIOManager`.
        asset_arguments: Dagster's own, such as `group_name` and `retry_policy`.
    """
    landing = Landing(
        table=table,
        partition_by=(partition_by,) if isinstance(partition_by, str) else tuple(partition_by or ()),
        checkpoint=_location(table, checkpoint),
        table_properties=op_builder.as_properties(table, table_properties),
        run_seconds=run_seconds,
        trigger_seconds=trigger_seconds,
    )
    op_builder.check_arguments(table, "landing_asset", asset_arguments, _ARGUMENTS)
    if run_seconds is None and trigger_seconds != _TRIGGER_SECONDS:
        warnings.warn(f"{table}: trigger_seconds does nothing without run_seconds. Give both.", stacklevel=2)
    key = op_builder.asset_key(table, asset_arguments)

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        _check_parameters(table, function)
        declared = _Declared(landing, function, io_manager_key)
        given = {name: value for name, value in asset_arguments.items() if name in op_builder.SPEC_ARGUMENTS}
        given["metadata"] = {**table_metadata(table), **(given.get("metadata") or {}), LANDING: declared}
        defaults: dict[str, Any] = {"description": inspect.getdoc(function), "kinds": {"iceberg", "spark"}}
        asset = dg.multi_asset(
            name=op_builder.op_name(key),
            specs=[dg.AssetSpec(key, **(defaults | given)).with_io_manager_key(io_manager_key)],
            **{name: value for name, value in asset_arguments.items() if name in op_builder.OP_ARGUMENTS},
        )
        try:
            built = asset(_body(declared, asset_arguments.get("required_resource_keys") or ()))
            strangers = [name for name in declared.other_parameters if name in built.op.ins]
        except dg.DagsterInvalidDefinitionError as error:
            if not (strangers := [name for name in declared.other_parameters if f"'{name}'" in str(error)]):
                raise
        if strangers:
            raise DefinitionError(
                f"{table}: the function's parameters {strangers} are not annotated as resources. A landing "
                "asset has no inputs: annotate them, or remove them."
            )
        return op_builder.CallableAsset.of(built)

    return decorate


def _location(table: str, checkpoint: object) -> str:
    text = os.fspath(checkpoint) if isinstance(checkpoint, os.PathLike) else checkpoint
    if not isinstance(text, str) or not text.strip(" /") or isinstance(text, dg.EnvVar):
        raise DefinitionError(
            f"{table}: checkpoint is no path. Give a folder or a URI; for an EnvVar, its get_value()."
        )
    # Spark would resolve a relative path against its own folder, wherever that is.
    return text.rstrip("/") if re.match(r"[A-Za-z][\w+.-]+:/", text) else os.path.abspath(text)


def _check_parameters(table: str, function: Callable[..., Any]) -> None:
    parameters = op_builder.named_parameters(table, function)
    if "spark" not in parameters:
        raise DefinitionError(
            f"{table}: the function takes {parameters}. Give it a parameter `spark`, for the session."
        )


def _body(declared: _Declared, required: Sequence[str]) -> Callable[..., Any]:
    def body(context: dg.AssetExecutionContext, **given: Any) -> Iterator[Any]:
        yield from _run_step(context, declared, {**given, "context": context})

    hints = op_builder.parameter_hints(declared.function)
    others = {name: hints[name] for name in declared.other_parameters}
    return op_builder.sign(body, (), [*required, declared.io_manager_key], others)


def _run_step(
    context: dg.AssetExecutionContext, declared: _Declared, given: Mapping[str, Any]
) -> Iterator[Any]:
    landing, manager = declared.landing, given[declared.io_manager_key]
    if not isinstance(manager, IPSIOManager):
        raise IPSError(
            f"{landing.table}: the resource {declared.io_manager_key!r} is a {type(manager).__name__}. "
            "Make it an IPSIOManager."
        )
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
        # Dagster drops this generator unclosed if a cancellation comes while it records an event.
        manager._at_teardown(run.close)
        for landed in run:
            yield _event(context, landed)


def _adopts(context: dg.AssetExecutionContext, table: str) -> bool:
    """The tag names its table, so that a run of several landings adopts only one checkpoint."""
    given = context.run.tags.get(ADOPT_TAG)
    if given is None or given.strip().lower() == "false":
        return False
    layer = context.job_def.asset_layer
    found = (layer.get(key).metadata.get(LANDING) for key in layer.executable_asset_keys)
    if given.strip() not in {table, *(declared.landing.table for declared in found if declared)}:
        raise IPSError(
            f"{table}: the run tag {ADOPT_TAG} is {given!r}, which is no table that this run lands. Write "
            f"{ADOPT_TAG}={table}, or remove the tag."
        )
    return given.strip() == table


def _event(
    context: dg.AssetExecutionContext, landed: Landed
) -> dg.AssetMaterialization | dg.Output[Published]:
    key, version, metadata = context.asset_key, str(landed.snapshot), _metadata(landed)
    if not landed.is_last:
        return dg.AssetMaterialization(key, metadata=metadata, tags={"dagster/data_version": version})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # For data_version.
        return dg.Output(
            Published(landed.table.name),
            output_name=context.op_execution_context.output_for_asset_key(key),
            metadata=metadata,
            data_version=dg.DataVersion(version),
        )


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
            "lateness_max_seconds": arrivals.most_seconds_late,
        }
    shown = {f"dagster_ips/{name}": value for name, value in own.items() if value is not None}
    return {**table_facts(landed.table, landed.snapshot), **shown}
