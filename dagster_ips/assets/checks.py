"""Audits as Dagster's asset checks."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import dagster as dg

from dagster_ips.assets.dagster_internals import CheckResultOfTable, evaluations_in_run, last_evaluation
from dagster_ips.assets.metadata import markdown_table
from dagster_ips.spark.audits import Audit, AuditResult

_STAGED_BRANCH = "dagster_ips/staged_branch"
_PUBLISHED_RUN = "dagster_ips/published_result_in_run"


def check_spec(key: dg.AssetKey, audit: Audit) -> dg.AssetCheckSpec:
    rows = (
        "the rows that each batch writes" if audit.scope == "batch" else "the whole table, after each batch"
    )
    if audit.expect:
        test = f"Every row must meet `{audit.expect}`."
    else:
        is_documented = inspect.isroutine(audit.violations) and inspect.getdoc(audit.violations)
        name = getattr(audit.violations, "__name__", "")
        test = (
            is_documented
            or f"The function `{name if name.isidentifier() else audit.name}` must return no rows."
        )
    effect = "stops the batch from being published" if audit.blocking else "only warns"
    effect = {"drop": "drops the row", "quarantine": "moves the row to quarantine"}.get(
        audit.on_failure or "", effect
    )
    description = f"{test}\n\nIt tests {rows}. A failure {effect}."
    return dg.AssetCheckSpec(audit.name, asset=key, blocking=audit.blocking, description=description)


def check_result(
    instance: dg.DagsterInstance, key: dg.AssetKey, result: AuditResult, branch: str | None
) -> dg.AssetCheckResult:
    """One audit's result over all the batches of a run. `branch` holds a batch that an audit blocked."""
    audit, count = result.audit, result.violations
    metadata: dict[str, Any] = {"dagster_ips/violations": count}
    if result.sample:
        metadata["dagster_ips/sample"] = markdown_table(result.sample)
    if branch:
        metadata[_STAGED_BRANCH] = branch
        if published := _published_result(instance, dg.AssetCheckKey(key, audit.name)):
            metadata[_PUBLISHED_RUN] = dg.MetadataValue.dagster_run(published[0])
    description = f"{count:,} {'row fails' if count == 1 else 'rows fail'}." if count else "No row fails."
    if result.quarantine_table:
        metadata["dagster_ips/quarantine_table"] = result.quarantine_table
    if result.rows_taken_out is not None:
        action = "quarantined" if result.quarantine_table else "dropped"
        metadata[f"dagster_ips/rows_{action}"] = result.rows_taken_out
        description += f" It {action} {result.rows_taken_out:,}." if count else ""
    return CheckResultOfTable(
        passed=count == 0,
        asset_key=key,
        check_name=audit.name,
        description=description,
        metadata=metadata,
        severity=dg.AssetCheckSeverity.ERROR if audit.blocking else dg.AssetCheckSeverity.WARN,
    )


def previous_result(
    instance: dg.DagsterInstance, key: dg.AssetKey, audit: Audit, previous_keys: Sequence[str]
) -> dg.AssetCheckResult | None:
    """The audit's last result, to report again for a run that wrote no rows.

    If a run reports no result, Dagster counts the check as not passed.
    """
    keys = (
        dg.AssetCheckKey(each, audit.name)
        for each in (key, *map(dg.AssetKey.from_user_string, previous_keys))
    )
    last = next((found[1] for each in keys if (found := _published_result(instance, each))), None)
    if last is None and audit.scope == "table":
        return None
    return CheckResultOfTable(
        passed=last is None or last.passed,
        asset_key=key,
        check_name=audit.name,
        description="The run wrote no row" + (", so the last result stands." if last else "."),
        metadata=last.metadata if last else {"dagster_ips/violations": 0},
        # An old failure must not fail this run.
        severity=last.severity if last and last.passed else dg.AssetCheckSeverity.WARN,
    )


def _published_result(
    instance: dg.DagsterInstance, key: dg.AssetCheckKey
) -> tuple[str, dg.AssetCheckEvaluation] | None:
    """The check's last result that describes the table, and its run's id.

    A blocked batch was never published, so its result names the run that has the result before it.
    """
    last = last_evaluation(instance, key)
    if last is None or _STAGED_BRANCH not in last[1].metadata:
        return last
    if link := last[1].metadata.get(_PUBLISHED_RUN):
        for found in evaluations_in_run(instance, run_id := str(link.value)):
            if found.asset_check_key == key and _STAGED_BRANCH not in found.metadata:
                return run_id, found
    return None
