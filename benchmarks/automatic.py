"""The derived plan against a trusted strategy that fits the same query, and its latency on a star schema."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean, median
from typing import Literal

import dagster as dg
from pyspark.sql import DataFrame, Window, functions as F

from benchmarks import by_hand
from benchmarks.meter import Cost, in_turns, measure
from benchmarks.playback import Feed, dated, latest
from benchmarks.report import Table, progress
from benchmarks.site import Site
from benchmarks.strategies import dated_totals
from dagster_ips import (
    AppendRows,
    Auto,
    Changes,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    Source,
    iceberg_source,
    incremental_asset,
)
from dagster_ips.engine.strategies.base import Strategy

Function = Callable[[DataFrame], DataFrame]
_WARM_UP = 3
_DAY_AND_ACCOUNT = ["event_date", "account_id"]


def _distinct_events(events: DataFrame) -> DataFrame:
    return dated(events).groupBy(*_DAY_AND_ACCOUNT).agg(F.count_distinct("event_id").alias("events"))


def _rolling(events: DataFrame) -> DataFrame:
    days = Window.partitionBy("account_id").orderBy(F.unix_date("event_date")).rangeBetween(-2, 0)
    return dated_totals(events).withColumn("seconds", F.sum("seconds").over(days))


# Each query, and a declared strategy that gives its result, with the function that the strategy takes.
_QUERIES: dict[str, tuple[Function, Strategy, Function]] = {
    "Each row by itself": (dated, AppendRows(), dated),
    "Latest row of each key": (latest, MergeRows(["event_date", "event_id"], latest_by="received_at"), dated),
    "Sums and counts": (
        dated_totals,
        MergeAggregates(_DAY_AND_ACCOUNT, sum=["plays", "seconds"]),
        dated_totals,
    ),
    "Distinct count": (_distinct_events, RecomputeKeys(_DAY_AND_ACCOUNT), _distinct_events),
    "Rolling sum": (_rolling, RecomputeRange("event_date", preceding=2), _rolling),
}


def _hidden(function: Function) -> Callable[[Changes], DataFrame]:
    """The same function, in a form whose query cannot be read, so that its strategy is trusted."""

    def on_changes(events: Changes) -> DataFrame:
        _ = events.batch_id
        return function(events.rows)

    return on_changes


def against_trusted(site: Site, rows_per_day: int, batches: int) -> Iterator[Table]:
    feed = Feed(site, "automatic.events", rows_per_day)
    feed.start()
    plain = iceberg_source(feed.table)
    mapped = Source(plain, columns={"event_date": "to_date(event_ts)"})
    rivals: dict[str, dict[str, dg.AssetsDefinition]] = {name: {} for name in _QUERIES}
    for i, (name, (query, strategy, function)) in enumerate(_QUERIES.items()):
        ways: dict[str, tuple[Strategy, Callable[..., DataFrame]]] = {
            "auto": (Auto("incremental"), query),
            "declared": (strategy, function),
            "trusted": (strategy, _hidden(function)),
        }
        for way, (declared, given) in ways.items():
            table = f"automatic.q{i}_{way}"
            source = plain if isinstance(declared, Auto | AppendRows) else mapped
            decorate = incremental_asset(
                table, sources={"events": source}, strategy=declared, partition_by=["event_date"]
            )
            rivals[name][table] = decorate(given)
            site.run(rivals[name][table], "full")
    seconds: dict[str, list[float]] = {table: [] for assets in rivals.values() for table in assets}
    for number in range(_WARM_UP + batches):
        feed.land(rows_per_day)
        for assets in rivals.values():
            for table in in_turns(sorted(assets), number):
                seconds[table].append(measure(partial(site.run, assets[table])).cpu_seconds)
        progress(
            f"batch {number + 1} of {_WARM_UP + batches}: {[round(each[-1], 1) for each in seconds.values()]}"
        )
    rows = []
    for name, assets in rivals.items():
        site.require_equal(*assets)
        *derived, trusted = (fmean(seconds[table][_WARM_UP:]) for table in assets)
        ratios = (f"{each / trusted:.2f}" for each in derived)
        rows.append((name, f"`{type(_QUERIES[name][1]).__name__}`", *ratios, f"{trusted:.1f}"))
    yield Table(("Daily batch", "Strategy", "No strategy", "With the strategy", "Trusted, CPU s"), rows)


_REFRESH_CHOICES: tuple[Literal["cheapest", "incremental"], ...] = "cheapest", "incremental"
_DIMENSIONS = {"customer": 100_000, "product": 10_000, "shop": 1000, "day": 365}


def _star(
    sale: DataFrame, customer: DataFrame, product: DataFrame, shop: DataFrame, day: DataFrame
) -> DataFrame:
    for name, rows in zip(_DIMENSIONS, (customer, product, shop, day), strict=True):
        sale = sale.join(rows, name)
    groups = (f"{name}_group" for name in _DIMENSIONS)
    return sale.groupBy(*groups).agg(F.count("*").alias("sales"), F.avg("amount").alias("mean"))


def star_latency(site: Site, facts: int, repeats: int) -> Iterator[Table]:
    spark = site.spark
    keys = (f"pmod(xxhash64(id, '{name}'), {size}) AS {name}" for name, size in _DIMENSIONS.items())
    sales = spark.range(facts).selectExpr("id AS sale", *keys, "id % 100 AS amount")
    site.create("star.sale", sales, None, by_hand.MERGE_ON_READ)
    for name, size in _DIMENSIONS.items():
        rows = spark.range(size).selectExpr(f"id AS {name}", f"id % 10 AS {name}_group")
        site.create(f"star.{name}", rows, None, by_hand.MERGE_ON_READ)
    changed = {"sale": "amount", **{name: f"{name}_group" for name in _DIMENSIONS}}
    sources = {name: iceberg_source(f"star.{name}") for name in changed}
    assets = {
        refresh: incremental_asset(f"star.{refresh}", sources=sources, strategy=Auto(refresh))(_star)
        for refresh in _REFRESH_CHOICES
    }
    for asset in assets.values():
        site.run(asset, "full")
    costs: dict[tuple[str, str], list[Cost]] = {(name, refresh): [] for name in changed for refresh in assets}
    for key in range(1 + repeats):  # The first round is the warm-up.
        for name, column in changed.items():
            spark.sql(f"UPDATE star.{name} SET {column} = ({column} + 1) % 10 WHERE {name} = {key}")
            for refresh, asset in assets.items():
                costs[name, refresh].append(measure(partial(site.run, asset, None)))
        progress(f"round {key + 1} of {1 + repeats}")
    site.create("star.plain", _star(*(spark.table(f"star.{name}") for name in changed)), None)
    site.require_equal("star.plain", *(f"star.{refresh}" for refresh in assets))

    def figures(runs: list[Cost]) -> tuple[str, str]:
        return f"{median(run.cpu_seconds for run in runs[1:]):.1f}", f"{runs[-1].jobs:.0f}"

    sizes = {"sale": facts, **_DIMENSIONS}
    yield Table(
        ("One row updated in", "Its rows", "`Auto()`, CPU s", "Jobs", "Forced incremental, CPU s", "Jobs"),
        [
            (name, f"{size:,}", *(each for refresh in assets for each in figures(costs[name, refresh])))
            for name, size in sizes.items()
        ],
    )
