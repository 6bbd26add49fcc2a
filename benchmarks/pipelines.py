"""The contenders for the two-stage pipeline. Each keeps `<namespace>.plays` and `<namespace>.totals`."""

from __future__ import annotations

from collections.abc import Callable

import dagster as dg
from pyspark.sql import DataFrame, functions as F

from benchmarks import by_hand
from benchmarks.playback import Feed, dated, latest, totals
from benchmarks.report import progress
from dagster_ips import Auto, MergeAggregates, MergeRows, iceberg_source, incremental_asset
from dagster_ips.engine.strategies.base import Strategy


class Pipeline:
    title: str

    def __init__(self, feed: Feed, namespace: str) -> None:
        self.feed, self.site, self.spark = feed, feed.site, feed.site.spark
        self.namespace = namespace
        self.plays, self.totals = f"{namespace}.plays", f"{namespace}.totals"

    def stage_one(self) -> None:
        raise NotImplementedError

    def stage_two(self) -> None:
        raise NotImplementedError

    def _copy(self, loaded: Pipeline, properties: dict[str, str] | None = None) -> None:
        for mine, theirs in ((self.plays, loaded.plays), (self.totals, loaded.totals)):
            self.site.create(mine, self.spark.table(theirs).where(self.feed.window), "event_date", properties)


class Library(Pipeline):
    """Default settings, so each run does its own upkeep."""

    title = "dagster-ips, declared"
    first: tuple[Strategy, Callable[[DataFrame], DataFrame]] = (
        MergeRows(["event_date", "event_id"], latest_by="received_at"),
        dated,
    )
    second: Strategy = MergeAggregates(["event_date", "account_id"], sum=["plays", "seconds"])
    required_mode: str | None = "incremental"

    def __init__(self, feed: Feed, namespace: str = "library") -> None:
        super().__init__(feed, namespace)
        strategy, function = self.first
        first = incremental_asset(
            self.plays,
            sources={"events": iceberg_source(feed.table)},
            strategy=strategy,
            partition_by=["event_date"],
        )(function)
        second = incremental_asset(
            self.totals, sources={"plays": first}, strategy=self.second, partition_by=["event_date"]
        )(totals)
        self._assets = first, second
        for asset in self._assets:
            self.site.run(asset, "full")

    def stage_one(self) -> None:
        self._run(self._assets[0])

    def stage_two(self) -> None:
        self._run(self._assets[1])

    def _run(self, asset: dg.AssetsDefinition) -> None:
        if (mode := self.site.run(asset, self.required_mode)) != "incremental":
            progress(f"{asset.key.to_user_string()} was {mode}")

    def require_right(self) -> None:
        """Compare both tables with the plain functions over all the events."""
        plays = latest(self.spark.table(self.feed.table))
        plays.createOrReplaceTempView("plain_plays")
        totals(plays).createOrReplaceTempView("plain_totals")
        self.site.require_equal(self.plays, "plain_plays")
        self.site.require_equal(self.totals, "plain_totals")


class Derived(Library):
    title = "dagster-ips, Auto"
    first = Auto(), latest
    second = Auto()
    required_mode = None  # Auto may choose a full refresh, and then pays for it.


class Floor(Pipeline):
    """The reads and writes that the library's plan needs, with no join, no cursor and no Dagster run.

    Its tables are not right: it only shows what tuning cannot remove.
    """

    title = "Reads and writes alone"

    def __init__(self, loaded: Pipeline) -> None:
        super().__init__(loaded.feed, "floor")
        self._loaded = loaded
        for mine, theirs in ((self.plays, loaded.plays), (self.totals, loaded.totals)):
            self.site.create(mine, self.spark.table(theirs).limit(0), "event_date")
        self._source = by_hand.Follower(self.site, self.feed.table)

    def stage_one(self) -> None:
        self._change = dated(self._source.advance())
        self._scan(self._loaded.plays, "event_id")
        self._change.writeTo(self.plays).option("distribution-mode", "none").append()

    def stage_two(self) -> None:
        self._scan(self._loaded.plays, "account_id", "seconds")
        self._scan(self._loaded.totals, "account_id", "plays", "seconds")
        totals(self._change).writeTo(self.totals).option("distribution-mode", "none").append()

    def _scan(self, table: str, *columns: str) -> None:
        earlier_days = self.spark.table(table).where(self.feed.earlier_days)
        earlier_days.select(*(F.bit_xor(name) for name in columns)).collect()


class Lookback(Pipeline):
    """Each stage reads only the window, shuffles it once, and overwrites the window's partitions."""

    title = "14-day lookback"

    def __init__(self, loaded: Pipeline) -> None:
        super().__init__(loaded.feed, "lookback")
        for mine, theirs in ((self.plays, loaded.plays), (self.totals, loaded.totals)):
            self.site.create(mine, self.spark.table(theirs).limit(0), "event_date")

    def stage_one(self) -> None:
        events = self.spark.table(self.feed.table).where(self.feed.window.replace("event_date", "event_ts"))
        # The write wants rows together by day, and that serves the window function too.
        days = dated(events).repartition("event_date")
        latest(days).writeTo(self.plays).option("distribution-mode", "none").overwritePartitions()

    def stage_two(self) -> None:
        totals(self.spark.table(self.plays).where(self.feed.window)).writeTo(
            self.totals
        ).overwritePartitions()


class ByHand(Pipeline):
    """A MERGE of the change, then a join on the changed keys."""

    title = "Netflix's patterns by hand"

    def __init__(self, loaded: Pipeline) -> None:
        super().__init__(loaded.feed, "by_hand")
        self._copy(loaded, by_hand.MERGE_ON_READ)
        self._source = by_hand.Follower(self.site, self.feed.table)

    def stage_one(self) -> None:
        self._change = dated(self._source.advance())
        self._days = by_hand.days_of(self._change)
        by_hand.merge_latest(self.plays, latest(self._change), self._days)

    def stage_two(self) -> None:
        plays = by_hand.of_changed_keys(self.spark.table(self.plays), self._change, self._days)
        by_hand.replace_totals(self.totals, totals(plays), self._days)


class BuiltIn(Pipeline):
    """Structured Streaming, then Iceberg's changelog view.

    A stream cannot read the first stage's table, as that has overwrites. The changelog cannot read delete
    files, so that table is copy-on-write.
    """

    title = "Streaming and changelog view"

    def __init__(self, loaded: Pipeline) -> None:
        super().__init__(loaded.feed, "built_in")
        self._copy(loaded)
        self._cursor = self.site.head(self.plays)
        history = self.spark.table(f"{self.feed.table}.snapshots")
        self._start_ms = history.agg(F.unix_millis(F.max("committed_at"))).collect()[0][0] + 1

    def stage_one(self) -> None:
        def merge(events: DataFrame, _: int) -> None:
            by_hand.merge_latest(self.plays, latest(events), by_hand.days_of(dated(events)))

        events = self.spark.readStream.option("stream-from-timestamp", self._start_ms).table(self.feed.table)
        writer = events.writeStream.foreachBatch(merge).trigger(availableNow=True)
        checkpoint = self.site.folder / f"checkpoint-{self._start_ms}"
        writer.option("checkpointLocation", str(checkpoint)).start().awaitTermination()

    def stage_two(self) -> None:
        start, self._cursor = self._cursor, self.site.head(self.plays)
        # Rows that a rewrite carried over cancel in the sums, which is far cheaper than removing them.
        span = {"start-snapshot-id": str(start), "end-snapshot-id": str(self._cursor)}
        rows = self.spark.read.options(**span).table(f"{self.plays}.changes")
        sign = F.when(F.col("_change_type") == "DELETE", -1).otherwise(1)
        change = rows.groupBy("event_date", "account_id").agg(
            F.sum(sign).alias("plays"), F.sum(sign * F.col("seconds")).alias("seconds")
        )
        # Spark cannot plan a MERGE that reads the changelog itself.
        change = change.where("plays != 0 OR seconds != 0").localCheckpoint()
        by_hand.add_totals(self.totals, change, self.feed.window)
