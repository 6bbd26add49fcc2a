"""What Dagster shows of a table and of a batch. Numbers stay numbers, so that they are plotted."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from dagster_ips.batch.decision import Mode, Plan
from dagster_ips.batch.outcome import Outcome, Reading
from dagster_ips.iceberg.ranges import ChangeRange, to_python
from dagster_ips.iceberg.schema import columns
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.audits import AuditResult
from dagster_ips.spark.rows import Sample


def snapshot_text(snapshot: int | None) -> str | None:
    """A snapshot id as text, as ids overflow JavaScript's numbers."""
    return None if snapshot is None else str(snapshot)


def materialization(
    key: dg.AssetKey, snapshot: int | None, metadata: Mapping[str, Any], partition: str | None = None
) -> dg.AssetMaterialization:
    """A materialization whose data version is the table's snapshot."""
    return dg.AssetMaterialization(
        key, partition=partition, metadata=metadata, tags={"dagster/data_version": str(snapshot)}
    )


def table_metadata(table: TableState, snapshot: int | None) -> dict[str, Any]:
    """Dagster's standard metadata for a table at a snapshot: name, location, columns and row count."""
    shown = [dg.TableColumn(name, table.fields[name,].type) for name in columns(table.fields)]
    facts: dict[str, Any] = {
        "dagster/table_name": table.name,
        "dagster/uri": table.location,
        "dagster/column_schema": dg.TableSchema(shown),
    }
    summary = table.snapshots[snapshot].summary if snapshot in table.snapshots else {}
    # Equality deletes do not say how many rows they remove.
    if "total-records" in summary and summary.get("total-equality-deletes", "0") == "0":
        facts["dagster/row_count"] = max(
            0, int(summary["total-records"]) - int(summary.get("total-position-deletes", 0))
        )
    return facts


def ranges_json(ranges: Mapping[str, ChangeRange]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.hex()
        return None if value is None else str(value)

    return {
        name: {
            "lower": plain(values.lower),
            "upper": plain(values.upper),
            "intervals": [[plain(a), plain(b)] for a, b in values.at_most(50).intervals],
            "has_nulls": values.has_nulls,
        }
        for name, values in ranges.items()
    }


def _share(reading: Reading) -> float:
    return reading.read.rows / reading.whole.rows if reading.whole.rows else 0.0


def lag_seconds(plan: Plan) -> float:
    """The age of the oldest commit that the plan takes."""
    waited = [since for source in plan.sources if (since := source.pending_since_ms)]
    return round(max(0.0, time.time() - min(waited) / 1000), 3) if waited else 0.0


def batch_metadata(outcome: Outcome, changed_partitions: int | None = None, shown: int = 0) -> dict[str, Any]:
    plan = outcome.plan
    own: dict[str, Any] = {
        "mode": plan.mode.value,
        "reason": outcome.reason,
        "rows_written": outcome.rows_written,
    }
    lines = [
        f"**{plan.mode.value}**: {outcome.reason}. Wrote {outcome.rows_written:,} rows.",
        "",
        "| Source | Snapshots | Ranges | Files read | Rows read | Share |",
        "|---|---|---|---|---|---|",
    ]
    for source in plan.sources:
        reading = outcome.readings[source.name]
        start = source.to_snapshot if plan.mode is Mode.NOOP else source.from_snapshot
        facts = {
            "from_snapshot": snapshot_text(start),
            "to_snapshot": snapshot_text(source.to_snapshot),
            "icdc_table": reading.icdc_table,
            "ranges": dg.MetadataValue.json(ranges_json(reading.ranges)),
            "files_read": reading.read.files,
            "files_total": reading.whole.files,
            "rows_read": reading.read.rows,
            "rows_total": reading.whole.rows,
            "share_read": _share(reading),
        }
        own |= {f"{source.name}/{key}": value for key, value in facts.items()}
        ranges = "; ".join(f"{name}: {values}" for name, values in reading.ranges.items())
        lines.append(
            f"| {source.table.name} | {start or 'start'} → {source.to_snapshot} | {_cell(ranges)} "
            f"| {reading.read.files:,} of {reading.whole.files:,} | {reading.read.rows:,} of "
            f"{reading.whole.rows:,} | {_share(reading):.1%} |"
        )
    own["lag_seconds"] = lag_seconds(plan) if plan.mode is Mode.INCREMENTAL else 0.0
    if outcome.cursor and (watermark := to_python(outcome.cursor.watermark, "timestamptz")):
        own["watermark"] = watermark.isoformat()
        own["watermark_lag_seconds"] = round(time.time() - watermark.timestamp(), 3)
    if changed_partitions is not None:
        own["partitions_changed"] = changed_partitions
        if shown < changed_partitions:
            lines += ["", f"{changed_partitions:,} partitions changed; only the last {shown} are marked."]
    if outcome.explanation:
        own["explain"] = outcome.explanation
    if outcome.verdict:
        own |= {"verdict": outcome.verdict.result, "verdict_reason": outcome.verdict.text}
    if warnings := outcome.warnings:
        own["warning"] = " ".join(warnings)
        lines += (line for text in warnings for line in ("", f"**Warning:** {text}"))
    own["summary"] = dg.MetadataValue.md("\n".join(lines))
    standard = table_metadata(outcome.target, outcome.snapshot) if outcome.target else {}
    if plan.definition.output is None:
        standard = {"dagster/table_name": plan.definition.table}
    return {**standard, **{f"dagster_ips/{key}": value for key, value in own.items()}}


def _cell(value: object) -> str:
    return "NULL" if value is None else str(value).replace("|", "\\|").replace("\n", " ")


def markdown_table(sample: Sample) -> dg.MarkdownMetadataValue:
    rows: list[Iterable[object]] = [sample[0], ["---"] * len(sample[0]), *(row.values() for row in sample)]
    return dg.MetadataValue.md("\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows))


def check_result(key: dg.AssetKey, result: AuditResult, branch: str | None) -> dg.AssetCheckResult:
    """One audit's result over all the batches of a run."""
    audit, count = result.audit, result.violations
    metadata: dict[str, Any] = {"dagster_ips/violations": count}
    if result.sample:
        metadata["dagster_ips/sample"] = markdown_table(result.sample)
    if branch and count:
        metadata["dagster_ips/staged_branch"] = branch
    return dg.AssetCheckResult(
        passed=count == 0,
        asset_key=key,
        check_name=audit.name,
        metadata=metadata,
        severity=dg.AssetCheckSeverity.ERROR if audit.blocking else dg.AssetCheckSeverity.WARN,
    )
