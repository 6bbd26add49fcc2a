"""The body of an incremental asset's step: run its batches, and report each to Dagster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals, partitions, run_tags
from dagster_ips.assets.checks import check_result, previous_result
from dagster_ips.assets.events import Reporter
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.io_manager import IPSIOManager, SourceConfig
from dagster_ips.assets.termination import raise_if_ended
from dagster_ips.assets.whole_table import read_whole
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG, Plan
from dagster_ips.batch.decide.pending import Request
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.run import run
from dagster_ips.errors import IPSError
from dagster_ips.spark.audits import AuditError, AuditResult, run_audit


def run_step(
    declared: Incremental, context: dg.AssetExecutionContext, given: Mapping[str, Any]
) -> Iterator[Any]:
    """Run an asset's batches, or only its audits if only checks are selected, and yield Dagster's events."""
    (spec,) = dagster_internals.specs(context.assets_def)
    incremental = declared.with_spec(spec)
    if dagster_internals.are_events_deferred(context.run) and spec.key in context.selected_asset_keys:
        dagster_internals.report_planned(context)
    definition = incremental.definition_for(given)
    manager = io_manager(definition.table, incremental.io_manager_key, given)
    run_tags.check(context, definition.table)
    full_refresh = run_tags.wants_full_refresh(definition.table, context.run.tags)
    audits: dict[str, AuditResult] = {}

    def record(results: Iterable[AuditResult]) -> None:
        for result in results:
            earlier = audits.get(result.audit.name)
            audits[result.audit.name] = earlier + result if earlier else result

    wanted = {key.name for key in context.selected_asset_check_keys}

    def checks(branch: str | None = None) -> list[dg.AssetCheckResult]:
        return [check_result(context.instance, spec.key, r, branch) for n, r in audits.items() if n in wanted]

    with manager.environment(context.log, context.run.run_id) as env:
        if spec.key not in context.selected_asset_keys:
            if full_refresh:
                context.log.warning(
                    f"{definition.table}: {FULL_REFRESH_TAG} is ignored, because the run selects only checks."
                )
            record(_audit_published(env, definition, context))
            yield from checks()
            return
        configs = {name: given[input_name] for name, input_name in incremental.inputs.items()}
        # A prefix outside the ICDC namespace would hide the table from `clean`.
        prefixes = {n: c.icdc_table.rpartition(".")[2] for n, c in configs.items() if c.icdc_table}
        env = replace(
            env,
            before_publish=lambda: raise_if_ended(context),
            icdc_prefixes={name: f"{env.icdc_namespace}.{prefix}" for name, prefix in prefixes.items()},
        )
        is_confirmed = any(config.discard_history for config in configs.values())
        if is_confirmed or run_tags.may_discard_history(definition.table, context.run.tags):
            definition = replace(definition, may_discard_history=True)
        request = Request(
            full_refresh=full_refresh or any(config.full_refresh for config in configs.values()),
            up_to={name: c.to_snapshot for name, c in configs.items() if c.to_snapshot is not None},
        )
        partitions_def = spec.partitions_def
        has_keys = partitions_def and (context.has_partition_key or context.has_partition_key_range)
        is_manual = run_tags.BATCH_TAG not in context.run.tags
        keys = context.partition_keys if has_keys and is_manual else []
        backfill = partitions.selected(partitions_def, keys) if partitions_def and keys else None
        reporter = Reporter(context, spec, keys)
        reporter.report_start(definition)
        try:
            for outcome, is_last in run(env, definition, incremental.bind(given), request, backfill):
                if is_manual:
                    _warn_of_unused_config(env, outcome.plan, configs)
                    configs = {}  # The config describes the first batch only.
                record(outcome.audits)
                yield from reporter.events(outcome, is_last=is_last)
        except AuditError as failure:
            record(failure.results)
            reporter.report_blocked(failure.changed_values)
            yield from checks(failure.branch)
            raise
        # Check results come after the Output, or Dagster would attach them to the previous materialization.
        yield from checks()
        for audit in definition.output.audits if definition.output else ():
            if audit.name in wanted - audits.keys() and (
                result := previous_result(context.instance, spec.key, audit, definition.owners[1:])
            ):
                yield result


def io_manager(table: str, key: str, given: Mapping[str, Any]) -> IPSIOManager:
    """The `IPSIOManager` among an op's arguments. Raises if the resource with this key has another type."""
    if not isinstance(manager := given[key], IPSIOManager):
        raise IPSError(
            f"{table}: the resource {key!r} is a {type(manager).__name__}. Make it an IPSIOManager."
        )
    return manager


def _warn_of_unused_config(env: Environment, plan: Plan, configs: Mapping[str, SourceConfig]) -> None:
    """Warn of run config that has no effect. A re-execution replays stale config, so this must not raise."""
    for source in (source for source in plan.sources if source.name in configs):
        config, unused = configs[source.name], []
        if config.to_snapshot not in (None, source.latest):
            unused.append(f"to_snapshot {config.to_snapshot} is not between the cursor and the head")
        if config.from_snapshot not in (None, str(source.from_snapshot)):
            unused.append("from_snapshot does not move the cursor; use `dagster-ips reset` for that")
        if config.has_ranges:
            unused.append("ranges are always computed from the changed files")
        namespace = (config.icdc_table or "").rpartition(".")[0]
        if namespace not in ("", env.icdc_namespace, f"{env.lake.name}.{env.icdc_namespace}"):
            unused.append(f"icdc_table must be in the namespace {env.icdc_namespace}")
        for cause in unused:
            env.log.warning(f"{plan.definition.table}: run config for {source.name} is not used: {cause}.")


def _audit_published(
    env: Environment, definition: Definition, context: dg.AssetExecutionContext
) -> list[AuditResult]:
    """With only checks selected there is no batch, so the audits read the whole published table."""
    wanted = {key.name for key in context.selected_asset_check_keys}
    with env.translating_errors(definition.table):
        rows = read_whole(env, definition.table)
        audits = definition.output.audits if definition.output else ()
        return [run_audit(audit, rows) for audit in audits if audit.name in wanted]
