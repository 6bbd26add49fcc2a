"""`ApplyChanges` against `MergeRows`, over the same raw events."""

from __future__ import annotations

from collections.abc import Iterator

from pyspark.sql import functions as F

from benchmarks.meter import Cost, mean, measure
from benchmarks.playback import Feed, dated
from benchmarks.report import Table, progress
from benchmarks.site import Site
from dagster_ips import ApplyChanges, MergeRows, iceberg_source, incremental_asset

_KEYS = ["event_date", "event_id"]
_IS_DELETE = "seconds % 100 = 0"
_STRATEGIES = {
    "`MergeRows`": MergeRows(_KEYS, latest_by="received_at"),
    "`ApplyChanges`": ApplyChanges(_KEYS, sequence_by="received_at", delete_when=_IS_DELETE),
    "With `history=True`": ApplyChanges(
        _KEYS, sequence_by="received_at", delete_when=_IS_DELETE, history=True
    ),
}
_WARM_UP = 2


def change_feed_cost(site: Site, rows_per_day: int, batches: int) -> Iterator[Table]:
    feed = Feed(site, "change_feed.events", rows_per_day)
    feed.start()
    tables = merged, latest, history = [f"change_feed.{name}" for name in ("merged", "latest", "history")]
    assets = [
        incremental_asset(
            table,
            sources={"events": iceberg_source(feed.table)},
            strategy=strategy,
            partition_by=["event_date"],
        )(dated)
        for table, strategy in zip(tables, _STRATEGIES.values(), strict=True)
    ]
    for asset in assets:
        site.run(asset, "full")
    costs: list[list[Cost]] = [[] for _ in assets]
    for number in range(_WARM_UP + batches):
        feed.land(rows_per_day)
        for asset, own in zip(assets, costs, strict=True):
            own.append(measure(lambda: site.run(asset)))  # noqa: B023
        progress(f"batch {number + 1} of {_WARM_UP + batches}")
    current = site.spark.table(history).where(F.isnull("valid_to")).drop("valid_from", "valid_to")
    current.createOrReplaceTempView("current_versions")
    site.require_equal(merged, latest, "current_versions", where=f"NOT ({_IS_DELETE})")
    cpu = [mean(own[_WARM_UP:]).cpu_seconds for own in costs]
    rows = [(name, f"{s / cpu[0]:.2f}", f"{s:.1f}") for name, s in zip(_STRATEGIES, cpu, strict=True)]
    yield Table(("Daily batch", "CPU ratio", "CPU s"), rows)
