"""Dagster metadata for a table and for a batch. Numbers are stored as numbers, so that the UI plots them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg

from dagster_ips.assets import summary
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.outcome import Outcome, Reading
from dagster_ips.iceberg.ranges import ChangeRange, to_python
from dagster_ips.iceberg.schema import columns
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import Sample

DATA_VERSION = "dagster/data_version"


def snapshot_text(snapshot: int | None) -> str | None:
    """A snapshot id as a string, because the UI's JavaScript would round a 64-bit integer."""
    return None if snapshot is None else str(snapshot)


def materialization(
    key: dg.AssetKey, snapshot: int | None, metadata: Mapping[str, Any]
) -> dg.AssetMaterialization:
    """A materialization whose data version is the table's snapshot."""
    return dg.AssetMaterialization(key, metadata=metadata, tags={DATA_VERSION: str(snapshot)})


def table_metadata(table: TableState, snapshot: int | None) -> dict[str, Any]:
    """Dagster's standard metadata for a table at a snapshot: name, location, columns and row count."""
    shown = [dg.TableColumn(name, table.fields[name,].type) for name in columns(table.fields)]
    facts: dict[str, Any] = {
        "dagster/table_name": table.name,
        "dagster/uri": table.location,
        "dagster/column_schema": dg.TableSchema(shown),
    }
    if (rows := table.row_count(snapshot)) is not None:
        facts["dagster/row_count"] = rows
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


def _share_read(reading: Reading) -> float:
    return reading.read.rows / reading.whole.rows if reading.whole.rows else 0.0


def lag_seconds(plan: Plan) -> float:
    """The age in seconds of the oldest source commit that the batch has to process."""
    waited = [since for source in plan.sources if (since := source.pending_since_ms)]
    return round(max(0.0, time.time() - min(waited) / 1000), 3) if waited else 0.0


def batch_metadata(outcome: Outcome, changed_partitions: int | None = None) -> dict[str, Any]:
    plan = outcome.plan
    own: dict[str, Any] = {"mode": plan.mode.value, "reason": outcome.reason}
    if outcome.warnings:
        own["warning"] = " ".join(outcome.warnings)
    if outcome.advice:
        own["advice"] = " ".join(outcome.advice)
    own |= _row_counts(outcome.rows, outcome.rows_written) if plan.definition.output else {"rows_written": 0}
    for source in plan.sources:
        reading = outcome.readings[source.name]
        start = source.to_snapshot if plan.mode is Mode.NOOP else source.from_snapshot
        facts = {
            "from_snapshot": snapshot_text(start),
            "to_snapshot": snapshot_text(source.to_snapshot),
            "icdc_table": reading.icdc_table,
            "ranges": dg.MetadataValue.json(ranges_json(reading.ranges)),
            "files_changed": reading.changed.files,
            "files_read": reading.read.files,
            "files_total": reading.whole.files,
            "rows_read": reading.read.rows,
            "rows_total": reading.whole.rows,
            "share_read": _share_read(reading),
        }
        own |= {f"{source.name}/{key}": value for key, value in facts.items()}
    seconds = {phase.value: round(outcome.seconds.get(phase, 0.0), 3) for phase in Phase}
    own |= {f"seconds/{phase}": value for phase, value in seconds.items()}
    own["lag_seconds"] = lag_seconds(plan) if plan.mode is Mode.INCREMENTAL else 0.0
    if outcome.cursor and (watermark := to_python(outcome.cursor.watermark, "timestamptz")):
        own["watermark"] = watermark.isoformat()
        own["watermark_lag_seconds"] = round(time.time() - watermark.timestamp(), 3)
    if changed_partitions is not None:
        own["partitions_changed"] = changed_partitions
    if plan.definition.frozen:
        own["late_rows"] = outcome.late_rows
    if outcome.upkeep:
        own["upkeep"] = "; ".join(outcome.upkeep)
    if outcome.verdict:
        own |= {"verdict": outcome.verdict.result, "verdict_reason": outcome.verdict.text}
    for name, cost in (("cost", outcome.cost), ("last_refresh", outcome.last_refresh)):
        if cost:
            own |= {f"{name}/seconds": cost.seconds, f"{name}/jobs": cost.jobs}
    if outcome.explanation:
        own["explain"] = outcome.explanation
    standard = table_metadata(outcome.target, outcome.snapshot) if outcome.target else {}
    if plan.definition.output is None:
        standard = {"dagster/table_name": plan.definition.table}
    return {
        **summary.of_batch(outcome),
        **{f"dagster_ips/{key}": value for key, value in own.items()},
        **standard,
    }


def partition_metadata(batch: Mapping[str, Any], partition: str, rows: RowCounts | None) -> dict[str, Any]:
    """A batch's metadata with one partition's row counts, if they are known.

    The counts of the whole batch move to keys under `dagster_ips/batch/`.
    """
    counted = [f"dagster_ips/{name}" for name in _row_counts(RowCounts(), 0)]
    own = _row_counts(rows, rows.added + rows.changed) if rows else {}
    shown: dict[str, Any] = {}
    for key, value in batch.items():
        if key == counted[0]:
            shown |= {f"dagster_ips/{name}": count for name, count in own.items()}
        shown[key.replace("/", "/batch/") if key in counted else key] = value
    return {**shown, summary.SUMMARY: summary.of_partition(batch, partition, rows)}


def _row_counts(rows: RowCounts, written: int) -> dict[str, int]:
    return {
        "rows_added": rows.added,
        "rows_changed": rows.changed,
        "rows_removed": rows.removed,
        "rows_written": written,
    }


def _cell(value: object) -> str:
    return "NULL" if value is None else str(value).replace("|", "\\|").replace("\n", " ")


def markdown_table(sample: Sample) -> dg.MarkdownMetadataValue:
    rows: list[Iterable[object]] = [sample[0], ["---"] * len(sample[0]), *(row.values() for row in sample)]
    return dg.MetadataValue.md("\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows))
