"""The `incremental_asset` decorator."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import dagster as dg

from dagster_ips.arguments import check_flag, check_number, check_table_name
from dagster_ips.assets import partitions
from dagster_ips.assets.incremental import DEFINITION, Incremental
from dagster_ips.assets.io_manager import INCREMENTAL_OP
from dagster_ips.assets.op_builder import (
    OP_ARGUMENTS,
    OTHER_ARGUMENTS,
    SPEC_ARGUMENTS,
    CallableAsset,
    as_properties,
    asset_key,
    check_arguments,
    named_parameters,
    op_name,
    parameter_hints,
    sign,
)
from dagster_ips.assets.source import AssetLike, Source, table_metadata
from dagster_ips.assets.step import run_step
from dagster_ips.batch.changes import Changes
from dagster_ips.batch.definition import Definition, Output, SourceDefinition
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.audits import Audit
from dagster_ips.strategies.base import Strategy
from dagster_ips.strategies.external_write import ExternalWrite


def incremental_asset(
    table: str,
    *,
    sources: Mapping[str, Source | AssetLike],
    strategy: Strategy,
    lookups: Mapping[str, Source | AssetLike] | None = None,
    partition_by: Sequence[str] = (),
    table_properties: Mapping[str, str] | None = None,
    partition_expr: str | None = None,
    audits: Sequence[Audit] = (),
    fallback: Literal["full_refresh", "fail"] = "full_refresh",
    linger_seconds: float = 0,
    io_manager_key: str = "ips",
    **asset_arguments: Any,
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
    """Keep an Iceberg table equal to a plain function of other tables, at a cost that follows their change.

    Args:
        table: The target, as `namespace.table`. Split at its dots, it is also the default key.
        sources: By parameter name, the tables whose changes are followed.
        strategy: Fixes the slice that the function reads, and how its result is written.
        lookups: By parameter name, tables that are read whole. Their changes rewrite nothing.
        partition_by: The target's Iceberg partitioning, as in Spark DDL: `"days(ts)"`.
        table_properties: Iceberg properties for the target.
        partition_expr: With `partitions_def`, the column or SQL expression that gives a row's partition.
        audits: Checks on each staged batch.
        fallback: What to do when a batch cannot be applied incrementally.
        linger_seconds: How long a run that has caught up waits for more.
        io_manager_key: The resource key of the `IPSIOManager`.
        asset_arguments: Dagster's own, such as `partitions_def`, `code_version` and `retry_policy`.
    """
    check_table_name(table)
    check_arguments(
        table, "incremental_asset", asset_arguments, SPEC_ARGUMENTS | OP_ARGUMENTS | OTHER_ARGUMENTS
    )
    check_number(table, "linger_seconds", linger_seconds)
    check_flag(table, "complete_only", getattr(strategy, "complete_only", False))
    if not isinstance(audits, Collection) or not all(isinstance(audit, Audit) for audit in audits):
        raise DefinitionError(f"{table}: audits is {audits!r}. Give a list of Audit.")
    partitions_def = asset_arguments.get("partitions_def")
    partitions.check_partitions(table, partitions_def, partition_expr)
    followed, looked_up = _as_sources(sources), _as_sources(lookups or {})
    key = asset_key(table, asset_arguments)
    output = Output(
        strategy=strategy,
        partition_by=(partition_by,) if isinstance(partition_by, str) else tuple(partition_by),
        table_properties=as_properties(table, table_properties),
        partition_expr=partition_expr,
        is_partitioned_by_time=isinstance(partitions_def, dg.TimeWindowPartitionsDefinition),
        audits=tuple(audits),
    )
    is_external = isinstance(strategy, ExternalWrite)
    if is_external and (audits or partition_expr or partition_by or table_properties):
        raise DefinitionError(
            f"{table}: under ExternalWrite the function does the writing, so audits, partitions, "
            "partition_by and table_properties would do nothing. Remove them."
        )

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        hints = parameter_hints(function)
        definition = Definition(
            owner=key.to_user_string(),
            table=table,
            sources={name: source.to_definition() for name, source in followed.items()},
            output=None if is_external else output,
            lookups={name: _lookup(table, name, source) for name, source in looked_up.items()},
            takes_changes=frozenset(name for name, hint in hints.items() if hint is Changes),
            fallback=fallback,
            linger_seconds=linger_seconds,
        )
        _check_parameters(definition, function, followed, io_manager_key)
        first_name = {source.key: name for name, source in reversed(followed.items())}
        incremental = Incremental(
            definition, function, io_manager_key, {n: first_name[s.key] for n, s in followed.items()}
        )
        ins = {name: dg.AssetIn(k, input_manager_key=io_manager_key) for k, name in first_name.items()}
        given = {name: value for name, value in asset_arguments.items() if name in SPEC_ARGUMENTS}
        deps = {
            s.key: partitions.mapping(partitions_def, s.spec)
            for s in (*looked_up.values(), *followed.values())
        }
        given["deps"] = [
            *(dg.AssetDep(k, partition_mapping=m) for k, m in deps.items()),
            *(given.get("deps") or ()),
        ]
        given["metadata"] = {
            **table_metadata(table),
            **(given.get("metadata") or {}),
            DEFINITION: incremental,
        }
        kinds = {"iceberg"} if is_external else {"iceberg", "spark"}
        spec = dg.AssetSpec(key, **{"description": inspect.getdoc(function), "kinds": kinds, **given})
        for_op = {name: value for name, value in asset_arguments.items() if name in OP_ARGUMENTS}
        for_op["op_tags"] = {**(for_op.get("op_tags") or {}), INCREMENTAL_OP: "true"}
        if partitions_def:
            for_op.setdefault("backfill_policy", dg.BackfillPolicy.single_run())
        required = asset_arguments.get("required_resource_keys") or ()
        build = dg.multi_asset(
            name=op_name(key),
            specs=[spec.with_io_manager_key(io_manager_key)],
            ins=ins,
            check_specs=[
                dg.AssetCheckSpec(a.name, asset=key, blocking=a.blocking, description=a.expect)
                for a in audits
            ],
            can_subset=bool(audits),
            **for_op,
        )
        try:
            asset = build(_body(incremental, hints, required))
        except dg.DagsterInvalidDefinitionError as error:
            # Dagster takes any parameter that is no resource or config for another input.
            strangers = [name for name in incremental.other_parameters if f"['{name}']" in str(error)]
            if not strangers:
                raise
            raise DefinitionError(
                f"{table}: the function's parameters {strangers} are not in sources or lookups, and are not "
                "annotated as resources. Add them there, or correct their names."
            ) from None
        return CallableAsset.of(asset)

    return decorate


def _as_sources(given: Mapping[str, Source | AssetLike]) -> dict[str, Source]:
    if not isinstance(given, Mapping):
        raise DefinitionError(f"sources and lookups map parameter names to assets, but one is {given!r}.")
    return {name: source if isinstance(source, Source) else Source(source) for name, source in given.items()}


def _lookup(table: str, name: str, source: Source) -> SourceDefinition:
    definition = source.to_definition()
    if definition != SourceDefinition(definition.table, branch=definition.branch):
        raise DefinitionError(f"{table}: the lookup {name!r} is read whole. Give it only table= and branch=.")
    return definition


def _check_parameters(
    definition: Definition, function: Callable[..., Any], sources: Mapping[str, Source], io_manager_key: str
) -> None:
    table, parameters = definition.table, named_parameters(definition.table, function)
    names = [*definition.sources, *definition.lookups]
    if missing := [name for name in names if name not in parameters]:
        raise DefinitionError(
            f"{table}: the function has no parameter for {missing}; it takes {parameters}. It needs "
            "one for each name in sources and lookups."
        )
    if reserved := [name for name in names if name in ("context", "config", io_manager_key)]:
        raise DefinitionError(f"{table}: {reserved} cannot name a source or lookup. Rename it.")
    if others := sorted(definition.takes_changes - definition.sources.keys()):
        raise DefinitionError(
            f"{table}: {others} is annotated Changes, but is not in sources. Only sources change."
        )
    named = (
        f"{definition.strategy.describe()} {definition.output and definition.output.partition_expr}".lower()
    )
    for name, source in sources.items():
        # No refusal: `columns` is part of the stored definition, so removing an entry costs a rebuild.
        if unused := [column for column in source.columns if column.lower() not in named]:
            warnings.warn(
                f"{table}: the source {name!r} maps the columns {unused}, which neither the strategy nor "
                "partition_expr names, so the mapping does nothing. Check their spelling.",
                stacklevel=3,
            )
        may_inherit = source.spec is None or DEFINITION in source.spec.metadata
        if definition.strategy.needs_watermark and not source.event_time and not may_inherit:
            raise DefinitionError(
                f"{table}: complete_only waits for a watermark, and the source {name!r} has none. Give it "
                "Source(event_time=...)."
            )


def _body(incremental: Incremental, hints: Mapping[str, Any], required: Sequence[str]) -> Callable[..., Any]:
    def body(context: dg.AssetExecutionContext, **given: Any) -> Iterator[Any]:
        yield from run_step(context, incremental, given)

    others = {name: hints[name] for name in incremental.other_parameters}
    return sign(body, incremental.inputs.values(), [*required, incremental.io_manager_key], others)
