"""Compute every target again from the raw tables alone, and compare."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import dagster as dg
from pyspark.sql import DataFrame, SparkSession, Window, functions as F

from example_project.flights.assets import carrier_delays_daily
from example_project.flights.star import fleet_delays, most_delayed_destinations
from example_project.playback.assets import playback_daily, playback_daily_agg, playback_rolling_7d
from example_project.subscriptions.assets import subscriptions


@dataclass(frozen=True)
class Comparison:
    """A target against its full recompute."""

    table: str
    rows: int
    differing_rows: int


def compare_targets(spark: SparkSession, catalog_name: str) -> Iterator[Comparison]:
    """Call the assets as the plain functions that they are, each on the whole result of the one before."""

    def table(name: str) -> DataFrame:
        return spark.table(f"{catalog_name}.{name}")

    events = _call(playback_daily, events=table("raw.playback"), excluded=table("raw.test_accounts"))
    newest_first = Window.partitionBy("event_id").orderBy(F.desc("received_at"))
    plays = events.withColumn("rank", F.row_number().over(newest_first)).where("rank = 1").drop("rank")
    totals = _call(playback_daily_agg, plays=plays)
    arrivals = {"departures": table("raw.flights"), "airports": table("raw.airports")}
    changes = _call(subscriptions, changes=table("raw.subscription_changes")).distinct()
    next_change = F.lead("changed_at").over(Window.partitionBy("account_id").orderBy("lsn"))
    versions = changes.withColumns({"valid_from": F.col("changed_at"), "valid_to": next_change})
    versions = versions.where("op != 'd'")
    expected = {
        "analytics.playback_daily": plays,
        "analytics.playback_daily_agg": totals,
        "analytics.playback_rolling_7d": _call(playback_rolling_7d, totals=totals),
        "analytics.carrier_delays_daily": _call(
            carrier_delays_daily, departures=table("raw.flights"), names=table("raw.airlines")
        ),
        "analytics.fleet_delays": _call(
            fleet_delays, airlines=table("raw.airlines"), planes=table("raw.planes"), **arrivals
        ),
        "analytics.most_delayed_destinations": _call(most_delayed_destinations, **arrivals),
        "analytics.subscriptions": versions.where("valid_to IS NULL").select(*changes.columns),
        "analytics.subscription_history": versions,
    }
    for name, rows in expected.items():
        yield Comparison(name, table(name).count(), count_differences(table(name), rows))


def _call(asset: dg.AssetsDefinition, **inputs: DataFrame) -> DataFrame:
    return cast(DataFrame, asset(**inputs))


def count_differences(actual: DataFrame, expected: DataFrame) -> int:
    """How many distinct rows one side holds more often than the other."""
    signed = actual.withColumn("sign", F.lit(1)).unionByName(expected.withColumn("sign", F.lit(-1)))
    return signed.groupBy(*actual.columns).agg(F.sum("sign").alias("surplus")).where("surplus != 0").count()
