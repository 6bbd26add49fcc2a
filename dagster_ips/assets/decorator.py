"""The `incremental_asset` decorator."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any, Literal, NoReturn

import dagster as dg

from dagster_ips.arguments import check_table_name, validate
from dagster_ips.assets import op_builder, partitions
from dagster_ips.assets.checks import check_spec
from dagster_ips.assets.dagster_internals import ObjectText
from dagster_ips.assets.incremental import DEFINITION, Incremental
from dagster_ips.assets.io_manager import INCREMENTAL_OP
from dagster_ips.assets.op_builder import KINDS
from dagster_ips.assets.run_tags import with_refresh_hint
from dagster_ips.assets.source import AssetLike, CoercibleToAssetKey, Source, table_spec
from dagster_ips.assets.sql.functions import SPARK_SETTINGS
from dagster_ips.assets.sql.view import View, as_inputs, inline_views
from dagster_ips.assets.step import run_step
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.definition import Definition, ExistingRows, Output, SourceDefinition
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.audits import Audit

_AUTO = Auto()
_SINGLE_RUN = dg.BackfillPolicy.single_run()


def incremental_asset(
    table: str,
    *,
    sources: Mapping[str, Source | View | AssetLike],
    strategy: Strategy = _AUTO,
    lookups: Mapping[str, Source | View | AssetLike] | None = None,
    partition_by: Sequence[str] = (),
    table_properties: Mapping[str, object] | None = None,
    partition_expr: str | None = None,
    frozen: str | None = None,
    audits: Sequence[Audit] = (),
    quarantine_table: str | None = None,
    fallback: Literal["full_refresh", "fail"] = "full_refresh",
    existing_rows: ExistingRows = "refuse",
    linger_seconds: float = 0,
    clock_interval_seconds: float = 3600,
    previous_keys: Sequence[CoercibleToAssetKey] = (),
    io_manager_key: str = "ips",
    partitions_def: dg.PartitionsDefinition[str] | None = None,
    backfill_policy: dg.BackfillPolicy | None = _SINGLE_RUN,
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
    """Maintain an Iceberg table as a function of other tables, processing only what has changed in them.

    The function has a parameter for each source and lookup, and optionally `context`, `config` and resources.
    It returns a DataFrame. `partitions_def` and the arguments after it are those of Dagster's `@asset`.

    Args:
        table: The target, as `namespace.table`. By default the asset's key is `namespace/table`.
        sources: The tables and views whose changes trigger a batch, by parameter name.
        strategy: How the target is updated. By default the incremental plan is derived from the query.
        lookups: Reference tables, by parameter name. A change to a lookup does not update existing rows.
        partition_by: The target's Iceberg partitioning, as in Spark DDL: `"days(ts)"`.
        table_properties: Iceberg properties for the target.
        partition_expr: With `partitions_def`, the column or SQL expression that gives a row's partition.
        frozen: A SQL condition on the target's columns, such as `"day < current_date() - 60"`. After the
            first build, only a backfill changes or removes the rows that meet it.
        audits: Checks that run on each batch before it is published.
        quarantine_table: Where audits with `on_failure="quarantine"` put rows. By default the target's name,
            followed by `_quarantine`.
        fallback: What to do when a batch cannot be applied incrementally.
        existing_rows: What the first run does if another program has filled the table.
            `"replace_if_reproduced"` replaces the rows only if the function's result has every one of them.
        linger_seconds: How long a run that has caught up waits for new commits.
        clock_interval_seconds: If the query uses a value that moves all the time, such as
            `now() - INTERVAL 1 DAY`, how old that value may get before the sensor launches a run.
        previous_keys: The asset's keys before a rename, such as `["staging/plays"]`. The asset keeps the
            cursor and pins that were stored under those keys.
        io_manager_key: The resource key of the `IPSIOManager`.
        partitions_def: Time-window or static partitions. Each batch materializes those that it changes.
        backfill_policy: With `partitions_def`, how a backfill is split into runs. By default it is one run.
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
        code_version: Changing it rebuilds the target. Under `Auto`, so does an edit of the query.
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
        DefinitionError: If an argument is invalid, or the function's parameters do not match the sources
            and lookups.
        FallbackError: In a run, if a batch needs a full refresh that may not run automatically.
        StrategyError: In a run, if the function's output does not fit the strategy.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.daily",
            sources={"plays": ips.iceberg_source("raw.plays")},
            partition_by=["day"],
            group_name="playback",
        )
        def daily(plays: DataFrame) -> DataFrame:
            return plays.groupBy("day").agg(F.sum("seconds").alias("seconds"))
        ```
    """
    check_table_name(table)
    op_builder.check_arguments(table, "incremental_asset", unknown, tags=tags, op_tags=op_tags)
    if not isinstance(audits, Collection) or not all(isinstance(audit, Audit) for audit in audits):
        raise DefinitionError(f"{table}: audits is {audits!r}. Give a list of Audit.")
    if any(audit.on_failure == "quarantine" for audit in audits):
        quarantine_table = check_table_name(
            f"{table}_quarantine" if quarantine_table is None else quarantine_table
        )
    elif quarantine_table is not None:
        raise DefinitionError(
            f"{table}: no audit has on_failure='quarantine', so quarantine_table would stay empty. Remove it."
        )
    partitions.check_partitions(table, partitions_def, partition_expr)
    source_inputs, lookup_inputs = as_inputs(sources), as_inputs(lookups or {})
    if source_inputs.keys() & lookup_inputs.keys():
        raise DefinitionError(f"{table}: a source and a lookup have the same name. Rename one.")
    source_tables, views = inline_views(source_inputs, reserved=lookup_inputs)
    lookup_tables, lookup_views = inline_views(lookup_inputs, reserved={*source_tables, *views})
    asset_key = op_builder.asset_key(table, key, name, key_prefix)
    if frozen is not None and not (isinstance(frozen, str) and frozen.strip()):
        raise DefinitionError(
            f"{table}: frozen is {frozen!r}. Give a SQL condition, such as 'day < current_date() - 60'."
        )
    output = Output(
        strategy=strategy,
        partition_by=(partition_by,) if isinstance(partition_by, str) else tuple(partition_by),
        table_properties=op_builder.as_properties(table, table_properties),
        partition_expr=partition_expr,
        partition_minutes=partitions.boundary_minutes(partitions_def),
        audits=tuple(audits),
        quarantine_table=quarantine_table,
        existing_rows=existing_rows,
        frozen=frozen and frozen.strip(),
    )
    validate(table, Output, existing_rows=existing_rows)
    is_external = isinstance(strategy, ExternalWrite)
    if is_external and (audits or partition_expr or partition_by or table_properties or frozen):
        raise DefinitionError(
            f"{table}: under ExternalWrite the function does the writing, so audits, partitions, frozen, "
            "partition_by and table_properties would do nothing. Remove them."
        )

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        hints = op_builder.parameter_hints(function)
        definition = Definition(
            owner=asset_key.to_user_string(),
            table=table,
            sources={name: source.to_definition() for name, source in source_tables.items()},
            output=None if is_external else output,
            lookups={name: _lookup(table, name, source) for name, source in lookup_tables.items()},
            takes_changes=frozenset(name for name, hint in hints.items() if hint is Changes),
            fallback=fallback,
            spark_settings=getattr(function, SPARK_SETTINGS, {}),
            linger_seconds=linger_seconds,
            clock_interval_seconds=clock_interval_seconds,
            previous_owners=op_builder.previous_owners(table, previous_keys),
        )
        _check_parameters(
            definition, function, [*source_inputs, *lookup_inputs], source_tables, io_manager_key
        )
        first_name = {source.key: name for name, source in reversed(source_tables.items())}
        inputs = {name: first_name[source.key] for name, source in source_tables.items()}
        incremental = Incremental(definition, function, io_manager_key, inputs, views | lookup_views)
        ins = {name: dg.AssetIn(k, input_manager_key=io_manager_key) for k, name in first_name.items()}
        upstream = {
            s.key: dg.AssetDep(s.key, partition_mapping=partitions.mapping(partitions_def, s.spec))
            for s in (*lookup_tables.values(), *source_tables.values())
        }
        spec = table_spec(
            table,
            io_manager_key,
            key=asset_key,
            description=with_refresh_hint(
                inspect.getdoc(function) if description is None else description,
                is_partitioned=partitions_def is not None,
            ),
            kinds={"iceberg"} if is_external and kinds is KINDS else kinds,
            metadata={**(metadata or {}), DEFINITION: ObjectText.of(incremental)},
            deps=[*upstream.values(), *(deps or ())],
            partitions_def=partitions_def,
            group_name=group_name,
            owners=owners,
            tags=tags,
            code_version=code_version,
            automation_condition=automation_condition,
            freshness_policy=freshness_policy,
        )
        return op_builder.build_asset(
            spec,
            partial(run_step, incremental),
            {name: hints[name] for name in incremental.other_parameters},
            resource_keys=[*(required_resource_keys or ()), *(resource_defs or ()), io_manager_key],
            ins=ins,
            check_specs=[check_spec(asset_key, audit) for audit in audits],
            can_subset=bool(audits),
            op_tags={**(op_tags or {}), INCREMENTAL_OP: "true"},
            backfill_policy=backfill_policy if partitions_def or backfill_policy is not _SINGLE_RUN else None,
            retry_policy=retry_policy,
            pool=pool,
            hooks=hooks,
            config_schema=config_schema,
            resource_defs=resource_defs,
        )

    return decorate


def _lookup(table: str, name: str, source: Source) -> SourceDefinition:
    definition = source.to_definition()
    if definition != SourceDefinition(definition.table, branch=definition.branch, catalog=definition.catalog):
        raise DefinitionError(
            f"{table}: the lookup {name!r} is read whole, so the options for incremental reading do not "
            "apply. Give it only table=, branch= and catalog=."
        )
    return definition


def _check_parameters(
    definition: Definition,
    function: Callable[..., Any],
    names: Sequence[str],
    sources: Mapping[str, Source],
    io_manager_key: str,
) -> None:
    table, parameters = definition.table, op_builder.named_parameters(definition.table, function)
    if missing := [name for name in names if name not in parameters]:
        raise DefinitionError(
            f"{table}: the function has no parameter for {missing}; it takes {parameters}. It needs "
            "one for each name in sources and lookups."
        )
    if reserved := [name for name in names if name in ("context", "config", io_manager_key)]:
        raise DefinitionError(f"{table}: the names {reserved} are reserved. Rename that source or lookup.")
    if others := sorted(definition.takes_changes - definition.sources.keys()):
        raise DefinitionError(
            f"{table}: {others} is annotated Changes, but is not a table in sources. Add it to sources, or "
            "annotate it as a DataFrame."
        )
    named = (
        f"{definition.strategy.describe()} {definition.output and definition.output.partition_expr}".lower()
    )
    for name, source in sources.items():
        # Only a warning: `columns` is part of the stored definition, so removing an entry costs a rebuild.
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
