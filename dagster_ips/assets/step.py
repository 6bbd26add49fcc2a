"""The body of an incremental asset's step: run its task, here or in a driver, and report to Dagster."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals, run_tags
from dagster_ips.assets.checks import check_result, previous_result
from dagster_ips.assets.events import Reporter
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.assets.task import AuditReport, BatchReport, Task, perform
from dagster_ips.assets.termination import raise_if_ended
from dagster_ips.batch.definition import Definition
from dagster_ips.errors import IPSError


def run_step(
    declared: Incremental, context: dg.AssetExecutionContext, given: Mapping[str, Any]
) -> Iterator[Any]:
    """Run an asset's batches, or only its audits if only checks are selected, and yield Dagster's events."""
    (spec,) = dagster_internals.specs(context.assets_def)
    incremental, is_selected = declared.with_spec(spec), spec.key in context.selected_asset_keys
    if dagster_internals.are_events_deferred(context.run) and is_selected:
        dagster_internals.report_planned(context)
    definition = incremental.definition_for(given)
    manager = io_manager(definition.table, incremental.io_manager_key, given)
    run_tags.check(context, definition.table)
    if is_selected:
        task = Task.of(context, spec, {name: given[each] for name, each in incremental.inputs.items()})
    else:
        task = Task({}, context.run.tags, only_audits=[key.name for key in context.selected_asset_check_keys])
    reporter = Reporter(context, context.assets_def, definition, task.partition_keys)
    if is_selected:
        reporter.report_start()
    with manager.environment(context.log, context.run.run_id) as env:
        env = replace(env, before_publish=lambda: raise_if_ended(context))
        # Under ExternalWrite the function starts its own engine, and may do so through Pipes itself.
        if manager.driver and definition.output:
            reports = manager.driver.perform(context, env, definition, task)
        else:
            reports = perform(env, definition, spec, incremental.bind(given), task)
        for report in reports:
            if isinstance(report, BatchReport):
                yield from reporter.events(report)
            else:
                reporter.report_blocked(report.blocked_values)
                yield from _check_results(context, spec.key, definition, report)


def _check_results(
    context: dg.AssetExecutionContext, key: dg.AssetKey, definition: Definition, report: AuditReport
) -> Iterator[dg.AssetCheckResult]:
    """The audits' results as Dagster's check results.

    Yield them after the Output, or Dagster attaches them to the previous materialization.
    """
    wanted, instance = {check.name for check in context.selected_asset_check_keys}, context.instance
    results = {result.audit.name: result for result in report.results}
    audits = definition.output.audits if definition.output else ()
    for audit in (audit for audit in audits if audit.name in wanted):
        if audit.name in results:
            yield check_result(instance, key, results[audit.name], report.blocked_branch)
        elif not report.blocked_branch and (
            last := previous_result(instance, key, audit, definition.owners[1:])
        ):
            yield last


def io_manager(table: str, key: str, given: Mapping[str, Any]) -> IPSIOManager:
    """The `IPSIOManager` among an op's arguments. Raises if the resource with this key has another type."""
    if not isinstance(manager := given[key], IPSIOManager):
        raise IPSError(
            f"{table}: the resource {key!r} is a {type(manager).__name__}. Make it an IPSIOManager."
        )
    return manager
