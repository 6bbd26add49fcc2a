"""Each strategy against its pattern written by hand, both as Dagster assets over the raw events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

import dagster as dg
from pyspark.sql import DataFrame

from benchmarks import by_hand
from benchmarks.meter import Cost, in_turns, mean, measure
from benchmarks.playback import Feed, dated, latest, totals
from benchmarks.report import Table, progress
from benchmarks.site import Site
from dagster_ips import (
    AppendRows,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    Source,
    iceberg_source,
    incremental_asset,
)
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.spark.delta import Delta


def dated_totals(events: DataFrame) -> DataFrame:
    return totals(dated(events))


def _append(table: str, change: DataFrame, events: DataFrame) -> None:
    change.writeTo(table).append()


def _merge(table: str, change: DataFrame, events: DataFrame) -> None:
    by_hand.merge_latest(table, latest(change), by_hand.days_of(change))


def _add(table: str, change: DataFrame, events: DataFrame) -> None:
    by_hand.add_totals(table, totals(change), by_hand.days_of(change))


def _join(table: str, change: DataFrame, events: DataFrame) -> None:
    days = by_hand.days_of(change)
    by_hand.replace_totals(table, totals(by_hand.of_changed_keys(events, change, days)), days)


def _overwrite(table: str, change: DataFrame, events: DataFrame) -> None:
    totals(events.where(by_hand.days_of(change))).writeTo(table).overwritePartitions()


@dataclass(frozen=True)
class Pattern:
    strategy: Strategy
    function: Callable[[DataFrame], DataFrame]
    by_hand: Callable[[str, DataFrame, DataFrame], None]
    """Given the target, the new events and all events."""


_RANGE_WARM_UP = 2
_KEYS = ["event_date", "account_id"]
PATTERNS = [
    Pattern(AppendRows(), dated, _append),
    Pattern(MergeRows(["event_date", "event_id"], latest_by="received_at"), dated, _merge),
    Pattern(MergeAggregates(_KEYS, sum=["plays", "seconds"]), dated_totals, _add),
    Pattern(RecomputeKeys(_KEYS), dated_totals, _join),
    Pattern(RecomputeRange("event_date"), dated_totals, _overwrite),
]


class _Rivals:
    def __init__(self, feed: Feed, pattern: Pattern) -> None:
        self.name, self._site = type(pattern.strategy).__name__, feed.site
        self.tables = ours, theirs = [
            f"{feed.table}_targets.{self.name.lower()}_{who}" for who in ("ips", "hand")
        ]
        source = Source(iceberg_source(feed.table), columns={"event_date": "to_date(event_ts)"})
        self._ours = incremental_asset(
            ours, sources={"events": source}, strategy=pattern.strategy, partition_by=["event_date"]
        )(pattern.function)
        site, spark = feed.site, feed.site.spark
        site.run(self._ours, "full")
        site.create(theirs, spark.table(ours), "event_date", by_hand.MERGE_ON_READ)
        follower = by_hand.Follower(site, feed.table)

        @dg.asset(key=theirs.split("."))
        def hand_written() -> None:
            pattern.by_hand(theirs, dated(follower.advance()), dated(spark.table(feed.table)))

        self._theirs = hand_written

    def batch(self, number: int) -> tuple[Cost, Cost]:
        runs = [(self._ours, "incremental"), (self._theirs, None)]
        costs = {
            mode: measure(partial(self._site.run, asset, mode)) for asset, mode in in_turns(runs, number)
        }
        return costs["incremental"], costs[None]


def _race(feed: Feed, rows: int, warm_up: int, batches: int) -> dict[str, list[tuple[Cost, Cost]]]:
    feed.start()
    rivals = [_Rivals(feed, pattern) for pattern in PATTERNS]
    costs: dict[str, list[tuple[Cost, Cost]]] = {each.name: [] for each in rivals}
    for number in range(warm_up + batches):
        feed.land(rows)
        for each in rivals:
            costs[each.name].append(each.batch(number))
        progress(f"batch {number + 1} of {warm_up + batches}")
    for each in rivals:
        feed.site.require_equal(*each.tables)
    return {name: pairs[warm_up:] for name, pairs in costs.items()}


def strategy_cost(site: Site, rows_per_day: int, batches: int) -> Iterator[Table]:
    rows = []
    for name, pairs in _race(Feed(site, "strategies.events", rows_per_day), rows_per_day, 1, batches).items():
        ours, theirs = (mean(side) for side in zip(*pairs, strict=True))
        cpu = ours.cpu_seconds, theirs.cpu_seconds
        ratios = cpu[0] / cpu[1], ours.wall_seconds / theirs.wall_seconds
        rows.append((f"`{name}`", *(f"{ratio:.2f}" for ratio in ratios), *(f"{s:.1f}" for s in cpu)))
    yield Table(("Daily batch", "CPU ratio", "Wall ratio", "CPU s", "By hand"), rows)


def range_floor(site: Site, rows_per_day: int, batches: int) -> Iterator[Table]:
    """`RecomputeRange` and its pattern by hand, beside the bare work that they have to do."""
    feed = Feed(site, "range.events", rows_per_day)
    feed.start()
    rivals, spark, scratch = _Rivals(feed, PATTERNS[-1]), site.spark, "range.floor"
    site.create(scratch, spark.table(rivals.tables[0]).limit(0), "event_date")

    def bare(compares: bool) -> None:
        new = totals(dated(spark.table(feed.table)).where(feed.window))
        if compares:
            new = new.localCheckpoint(eager=False)
            stored = spark.table(rivals.tables[0]).where(feed.window)
            Delta(added=new, removed=stored).checksums("event_date").collect()
        new.writeTo(scratch).option("distribution-mode", "none").append()

    titles = ("`RecomputeRange`", "By hand", "The query and an append", "The same, with the comparison")
    rounds = []
    for number in range(_RANGE_WARM_UP + batches):
        feed.land(rows_per_day)
        floors = {compares: measure(partial(bare, compares)) for compares in in_turns((False, True), number)}
        rounds.append([cost.cpu_seconds for cost in (*rivals.batch(number), floors[False], floors[True])])
        progress(f"batch {number + 1} of {_RANGE_WARM_UP + batches}")
    site.require_equal(*rivals.tables)
    seconds = list(zip(*rounds[_RANGE_WARM_UP:], strict=True))
    yield Table(
        ("Daily batch", "CPU ratio", "CPU s", "Least", "Most"),
        [
            (title, f"{sum(own) / sum(seconds[1]):.2f}", *(f"{of(own):.1f}" for of in (fmean, min, max)))
            for title, own in zip(titles, seconds, strict=True)
        ],
    )


def overhead(site: Site, batches: int) -> Iterator[Table]:
    rows = []
    for name, pairs in _race(Feed(site, "one_row.events", 1000), 1, batches // 2, batches).items():
        ours, theirs = (median(cost.wall_seconds for cost in side) for side in zip(*pairs, strict=True))
        rows.append((f"`{name}`", f"{ours - theirs:+.2f}", f"{ours:.2f}", f"{theirs:.2f}"))
    yield Table(("One-row batch", "Overhead, s", "Wall s", "By hand"), rows)
