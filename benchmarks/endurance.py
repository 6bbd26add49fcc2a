"""What one lingering run holds on to, over hundreds of batches."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import psutil
import pyarrow as pa
from pyspark.sql import DataFrame

from benchmarks.report import Table, progress
from benchmarks.site import Site
from dagster_ips import Audit, MergeRows, iceberg_source, incremental_asset
from dagster_ips.iceberg import private_icdc

_ROWS_PER_COMMIT = 100
_READINGS = 5


def endurance(site: Site, batches: int) -> Iterator[Table]:
    """Each batch commits the next one's rows, half of them updates, so the run never runs dry."""
    tables = site.catalog.load()
    context: Any = site.spark.sparkContext
    runtime, every = context._jvm.Runtime.getRuntime(), batches // _READINGS
    rows: list[tuple[str, ...]] = []
    sent, most_cached, most_icdc, since = 0, 0, 0, time.monotonic()

    def send() -> None:
        first = sent * _ROWS_PER_COMMIT // 2
        data = pa.table({"id": range(first, first + _ROWS_PER_COMMIT), "version": [sent] * _ROWS_PER_COMMIT})
        tables.create_namespace_if_not_exists("endurance")
        tables.create_table_if_not_exists("endurance.source", data.schema).append(data)

    def relay(events: DataFrame) -> DataFrame:
        nonlocal sent, most_cached, most_icdc, since
        sent += 1
        most_cached = max(most_cached, context._jsc.getPersistentRDDs().size())
        most_icdc = max(most_icdc, len(list(private_icdc.folder().glob("*/*"))))
        if sent % every == 0:
            runtime.gc()
            megabytes = psutil.Process().memory_info().rss, runtime.totalMemory() - runtime.freeMemory()
            seconds = f"{(time.monotonic() - since) / every:.1f}"
            rows.append(
                (
                    str(sent),
                    *(f"{n / 1e6:,.0f}" for n in megabytes),
                    str(most_cached),
                    str(most_icdc),
                    seconds,
                )
            )
            progress(str(rows[-1]))
            most_cached, most_icdc, since = 0, 0, time.monotonic()
        if sent < batches:
            send()
        return events

    send()
    asset = incremental_asset(
        "endurance.target",
        sources={"events": iceberg_source("endurance.source")},
        strategy=MergeRows(["id"], latest_by="version"),
        audits=[Audit("has_id", expect="id IS NOT NULL")],
        linger_seconds=1,
    )(relay)
    site.run(asset, "noop")
    latest = site.spark.sql("SELECT id, max(version) AS version FROM endurance.source GROUP BY id")
    site.create("endurance.expected", latest, None)
    site.require_equal("endurance.target", "endurance.expected")
    yield Table(
        ("Batch", "Python MB", "JVM heap MB", "Most cached results", "Most ICDC tables", "Seconds each"), rows
    )
