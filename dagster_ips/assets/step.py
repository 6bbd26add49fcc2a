"""The body of an incremental asset's step: run its batches, and tell Dagster of each."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_ips.assets import partitions, run_tags
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.io_manager import IPSIOManager, Published, SourceConfig
from dagster_ips.assets.metadata import batch_metadata, check_result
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
    context: dg.AssetExecutionContext, declared: Incremental, given: Mapping[str, Any]
) -> Iterator[Any]:
    spec = next(iter(context.assets_def.specs))
    incremental = declared.under(spec)
    definition, manager = incremental.definition, given[incremental.io_manager_key]
    if not isinstance(manager, IPSIOManager):
        raise IPSError(
            f"{definition.table}: the resource {incremental.io_manager_key!r} is a {type(manager).__name__}. "
            "Make it an IPSIOManager."
        )
    run_tags.check(context, definition.table)
    full_refresh = run_tags.wants_full_refresh(definition.table, context.run.tags)
    audits: dict[str, AuditResult] = {}

    def note(results: Iterable[AuditResult]) -> None:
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
            note(_audit_published(env, definition, context))
            yield from checks()
            return
        configs = {name: given[input_name] for name, input_name in incremental.inputs.items()}
        # A stem outside the ICDC namespace would hide the table from `clean`.
        stems = {n: c.icdc_table.rpartition(".")[2] for n, c in configs.items() if c.icdc_table}
        env = replace(
            env, icdc_prefixes={name: f"{env.icdc_namespace}.{stem}" for name, stem in stems.items()}
        )
        request = Request(
            full_refresh=full_refresh,
            up_to={name: c.to_snapshot for name, c in configs.items() if c.to_snapshot is not None},
        )
        has_keys = spec.partitions_def and (context.has_partition_key or context.has_partition_key_range)
        keys = context.partition_keys if has_keys else []
        is_by_hand = run_tags.BATCH_TAG not in context.run.tags
        is_backfill = keys and is_by_hand
        backfill = (
            partitions.selected(spec.partitions_def, keys) if is_backfill and spec.partitions_def else None
        )
        try:
            for outcome, is_last in run(
                env, definition, incremental.bind({**given, "context": context}), request, backfill
            ):
                if is_by_hand:
                    _warn_of_unused_config(env, outcome.plan, configs)
                    configs = {}  # The config describes the first batch only.
                note(outcome.audits)
                yield from _report(context, spec, outcome, keys, is_last=is_last)
        except AuditError as failure:
            note(failure.results)
            yield from checks(failure.branch)
            raise
        # After the Output, or Dagster would attach them to the previous materialization.
        yield from checks()


def _warn_of_unused_config(env: Environment, plan: Plan, configs: Mapping[str, SourceConfig]) -> None:
    """No refusal, as a re-execution replays config that has gone stale, and must succeed."""
    for source in (source for source in plan.sources if source.name in configs):
        config, unused = configs[source.name], []
        if config.to_snapshot not in (None, source.goal):
            unused.append(f"to_snapshot {config.to_snapshot} is not between the cursor and the head")
        if config.from_snapshot not in (None, str(source.from_snapshot)):
            unused.append("from_snapshot moves no cursor, as `dagster-ips reset` does")
        if config.has_ranges:
            unused.append("ranges are always worked out from the change")
        if (config.icdc_table or "").rpartition(".")[0] not in (
            "",
            env.icdc_namespace,
            f"{env.lake.name}.{env.icdc_namespace}",
        ):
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
    version = str(outcome.snapshot)
    changed = (
        partitions.changed_keys(spec.partitions_def, outcome.changed_values) if spec.partitions_def else None
    )
    marked = changed[-_MAX_EVENTS[outcome.plan.mode] :] if changed else []
    metadata = batch_metadata(outcome, None if changed is None else len(changed), len(marked))
    carried = set(keys) if is_last else set()
    others: list[str | None] = [key for key in marked if key not in carried]
    if not is_last and not others:
        others = [keys[-1] if keys else None]
    for key in others:
        yield dg.AssetMaterialization(
            spec.key, partition=key, metadata=metadata, tags={"dagster/data_version": version}
        )
    if is_last:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", dg.BetaWarning)  # For data_version.
            output = dg.Output(
                Published(outcome.plan.definition.table),
                output_name=context.op_execution_context.output_for_asset_key(spec.key),
                metadata=metadata,
                data_version=dg.DataVersion(version),
            )
        yield output


def _audit_published(
    env: Environment, definition: Definition, context: dg.AssetExecutionContext
) -> list[AuditResult]:
    """With only checks selected there is no batch, so they see the table as it stands."""
    wanted = {key.name for key in context.selected_asset_check_keys}
    with env.translating_errors(definition.table):
        rows = read_whole(env, definition.table)
        audits = definition.output.audits if definition.output else ()
        return [run_audit(audit, rows) for audit in audits if audit.name in wanted]
