"""The body of an incremental asset's step: run its batches, and report each to Dagster."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals, partitions, run_tags
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.io_manager import IPSIOManager, Published, SourceConfig
from dagster_ips.assets.metadata import batch_metadata, check_result, materialization
from dagster_ips.assets.whole_table import read_whole
from dagster_ips.batch.decision import FULL_REFRESH_TAG, Mode, Plan
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.pending import Request
from dagster_ips.batch.run import run
from dagster_ips.errors import IPSError
from dagster_ips.spark.audits import AuditError, AuditResult, run_audit

# An event costs about 13 ms.
_MAX_EVENTS = {Mode.FULL: 100, Mode.INCREMENTAL: 400, Mode.NOOP: 0}


def run_step(
    declared: Incremental, context: dg.AssetExecutionContext, given: Mapping[str, Any]
) -> Iterator[Any]:
    """Run an asset's batches, or only its audits if only checks are selected, and yield Dagster's events."""
    (spec,) = dagster_internals.specs(context.assets_def)
    incremental = declared.with_spec(spec)
    definition = incremental.definition_for(given)
    manager = io_manager(definition.table, incremental.io_manager_key, given)
    run_tags.check(context, definition.table)
    full_refresh = run_tags.wants_full_refresh(definition.table, context.run.tags)
    audits: dict[str, AuditResult] = {}

    def record(results: Iterable[AuditResult]) -> None:
        for result in results:
            earlier = audits.get(result.audit.name)
            audits[result.audit.name] = earlier + result if earlier else result

    def checks(branch: str | None = None) -> list[dg.AssetCheckResult]:
        wanted = {key.name for key in context.selected_asset_check_keys}
        return [check_result(spec.key, result, branch) for name, result in audits.items() if name in wanted]

    with manager.environment(context.log, context.run.run_id) as env:
        if spec.key not in context.selected_asset_keys:
            if full_refresh:
                context.log.warning(f"{definition.table}: {FULL_REFRESH_TAG} does not apply to checks alone.")
            record(_audit_published(env, definition, context))
            yield from checks()
            return
        configs = {name: given[input_name] for name, input_name in incremental.inputs.items()}
        # A prefix outside the ICDC namespace would hide the table from `clean`.
        prefixes = {n: c.icdc_table.rpartition(".")[2] for n, c in configs.items() if c.icdc_table}
        env = replace(
            env, icdc_prefixes={name: f"{env.icdc_namespace}.{prefix}" for name, prefix in prefixes.items()}
        )
        request = Request(
            full_refresh=full_refresh,
            up_to={name: c.to_snapshot for name, c in configs.items() if c.to_snapshot is not None},
        )
        partitions_def = spec.partitions_def
        has_keys = partitions_def and (context.has_partition_key or context.has_partition_key_range)
        keys = context.partition_keys if has_keys else []
        is_manual = run_tags.BATCH_TAG not in context.run.tags
        backfill = (
            partitions.selected(partitions_def, keys) if partitions_def and keys and is_manual else None
        )
        try:
            for outcome, is_last in run(env, definition, incremental.bind(given), request, backfill):
                if is_manual:
                    _warn_of_unused_config(env, outcome.plan, configs)
                    configs = {}  # The config describes the first batch only.
                record(outcome.audits)
                yield from _report(context, spec, outcome, keys, is_last=is_last)
        except AuditError as failure:
            record(failure.results)
            yield from checks(failure.branch)
            raise
        # After the Output, or Dagster would attach them to the previous materialization.
        yield from checks()


def io_manager(table: str, key: str, given: Mapping[str, Any]) -> IPSIOManager:
    """The resource of this key among an op's arguments, which must be an `IPSIOManager`."""
    if not isinstance(manager := given[key], IPSIOManager):
        raise IPSError(
            f"{table}: the resource {key!r} is a {type(manager).__name__}. Make it an IPSIOManager."
        )
    return manager


def step_output(
    context: dg.AssetExecutionContext, table: str, snapshot: int | None, metadata: Mapping[str, Any]
) -> dg.Output[Published]:
    """The event that ends a step, and materializes the run's own partitions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # For data_version.
        return dg.Output(
            Published(table),
            output_name=context.op_execution_context.output_for_asset_key(context.asset_key),
            metadata=metadata,
            data_version=dg.DataVersion(str(snapshot)),
        )


def _warn_of_unused_config(env: Environment, plan: Plan, configs: Mapping[str, SourceConfig]) -> None:
    """Only a warning, because a re-execution replays stale config and must still succeed."""
    for source in (source for source in plan.sources if source.name in configs):
        config, unused = configs[source.name], []
        if config.to_snapshot not in (None, source.goal):
            unused.append(f"to_snapshot {config.to_snapshot} is not between the cursor and the head")
        if config.from_snapshot not in (None, str(source.from_snapshot)):
            unused.append("from_snapshot moves no cursor, as `dagster-ips reset` does")
        if config.has_ranges:
            unused.append("ranges are always worked out from the change")
        namespace = (config.icdc_table or "").rpartition(".")[0]
        if namespace not in ("", env.icdc_namespace, f"{env.lake.name}.{env.icdc_namespace}"):
            unused.append(f"icdc_table cannot leave the namespace {env.icdc_namespace}")
        for cause in unused:
            env.log.warning(f"{plan.definition.table}: run config for {source.name} is not used: {cause}.")


def _report(
    context: dg.AssetExecutionContext,
    spec: dg.AssetSpec,
    outcome: Outcome,
    keys: Sequence[str],
    *,
    is_last: bool,
) -> Iterator[Any]:
    """Yield a materialization for each changed partition, and after the last batch the step's output."""
    changed = (
        partitions.changed_keys(spec.partitions_def, outcome.changed_values) if spec.partitions_def else None
    )
    marked = changed[-_MAX_EVENTS[outcome.plan.mode] :] if changed else []
    metadata = batch_metadata(outcome, None if changed is None else len(changed), len(marked))
    in_output = set(keys) if is_last else set()
    others: list[str | None] = [key for key in marked if key not in in_output]
    if not is_last and not others:
        others = [keys[-1] if keys else None]
    for key in others:
        yield materialization(spec.key, outcome.snapshot, metadata, partition=key)
    if is_last:
        yield step_output(context, outcome.plan.definition.table, outcome.snapshot, metadata)


def _audit_published(
    env: Environment, definition: Definition, context: dg.AssetExecutionContext
) -> list[AuditResult]:
    """With only checks selected there is no batch, so the audits read the whole published table."""
    wanted = {key.name for key in context.selected_asset_check_keys}
    with env.translating_errors(definition.table):
        rows = read_whole(env, definition.table)
        audits = definition.output.audits if definition.output else ()
        return [run_audit(audit, rows) for audit in audits if audit.name in wanted]
