"""Run the demo: `make demo`, or `python -m example_project.demo`."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from datetime import timedelta
from itertools import chain

import dagster as dg
from pyiceberg.catalog import Catalog
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from rich.console import Console

from dagster_ips import IcebergCatalog, verify
from dagster_ips.testing import clock_at
from example_project.definitions import build_definitions
from example_project.demo.lookback import LOOKBACK_DAYS, LookbackJob
from example_project.demo.quiet_spark import start_spark
from example_project.demo.recompute import Comparison, compare_targets
from example_project.demo.report import cycle_table, report_runs
from example_project.demo.sensor_loop import run_until_idle
from example_project.flights.feed import land_flights
from example_project.playback.feed import PlaybackFeed
from example_project.searches.assets import searches_daily, searches_last_week
from example_project.searches.feed import land_searches
from example_project.settings import STATE_DIR, local_catalog
from example_project.subscriptions.feed import SubscriptionFeed

DEMO_DIR = STATE_DIR / "demo"

# Each cycle's days of playback and subscriptions, and of flights. The last reaches 2013's final arrival.
CYCLES = [(30, 362), (1, 1), (1, 1), (1, 2)]

LOOKBACK_JOBS = {
    "playback_daily": LookbackJob("raw.playback", "event_ts"),
    "playback_daily_agg": LookbackJob("analytics.playback_daily", "event_date"),
    "playback_rolling_7d": LookbackJob("analytics.playback_daily_agg", "event_date", days=LOOKBACK_DAYS + 6),
    "carrier_delays_daily": LookbackJob("raw.flights", "flight_date"),
    "fleet_delays": LookbackJob("raw.flights", days=None),
    "most_delayed_destinations": LookbackJob("raw.flights", days=None),
    "searches_last_week": LookbackJob("raw.searches", "day", days=7),
    "searches_daily": LookbackJob("raw.searches", "day"),
    "subscriptions": LookbackJob("raw.subscription_changes", days=None),
    "subscription_history": LookbackJob("raw.subscription_changes", days=None),
}

console = Console(highlight=False)


def main() -> int:
    warnings.simplefilter("ignore", dg.BetaWarning)
    shutil.rmtree(DEMO_DIR, ignore_errors=True)
    DEMO_DIR.mkdir(parents=True)
    catalog = local_catalog(DEMO_DIR / "warehouse")
    spark = start(catalog)
    defs, tables = build_definitions(catalog), catalog.load()
    with dg.DagsterInstance.ephemeral() as instance:
        for number, (playback_days, flight_days) in enumerate(CYCLES, start=1):
            console.rule(f"Cycle {number} of {len(CYCLES)}")
            run_cycle(defs, instance, tables, playback_days, flight_days)
    console.print(
        "Late events change days of the rolling week that a lookback would leave wrong, so that stage reads "
        "more. docs/example.md explains the counts.\n"
    )
    return 0 if targets_are_right(spark, catalog, defs) else 1


def start(catalog: IcebergCatalog) -> SparkSession:
    log = DEMO_DIR / "spark.log"
    console.print(f"Starting Spark, which downloads jars once. Log: {os.path.relpath(log)}")
    try:
        return start_spark(catalog.spark_config(), log)
    except PySparkException:
        sys.exit(f"Spark did not start. It needs Java 17 or 21, and says:\n{log.read_text()[-2000:]}")


def run_cycle(
    defs: dg.Definitions, instance: dg.DagsterInstance, tables: Catalog, playback_days: int, flight_days: int
) -> None:
    with console.status("Landing new data"):
        events = PlaybackFeed().land(tables, playback_days)
        flights = land_flights(tables, flight_days)
        changes = SubscriptionFeed().land(tables, playback_days)
        searches = land_searches(tables, events.last_day)
    console.print(f"{events}\n{flights}\n{changes}\n{searches}")

    runs = []
    with console.status("Running what the sensor asks for") as status, clock_at(events.last_day):
        for run in report_runs(run_until_idle(defs, instance)):
            today = events.last_day if run.asset.startswith(("playback", "searches")) else flights.last_day
            runs.append((run, LOOKBACK_JOBS[run.asset].read(tables, today)))
            status.update(f"Running what the sensor asks for: {run.asset} is done")
    console.print(cycle_table(runs))
    if playback_days == 1 and (lost := events.later_than(timedelta(days=LOOKBACK_DAYS))):
        console.print(f"A {LOOKBACK_DAYS}-day lookback would have lost {lost} of these events.\n")


def verified_searches(defs: dg.Definitions) -> Iterator[Comparison]:
    """`verify` reads the clock as the last run did, and leaves out the frozen rows."""
    for asset in (searches_last_week, searches_daily):
        (found,) = verify(defs, asset.key)
        if found.result not in ("equal", "different"):
            sys.exit(found.reason)
        yield Comparison(found.table, found.stored_rows, found.missing_rows + found.extra_rows)


def targets_are_right(spark: SparkSession, catalog: IcebergCatalog, defs: dg.Definitions) -> bool:
    console.rule("Each target against a full recompute from the raw tables")
    differing = 0
    with console.status("Recomputing"):
        for target in chain(compare_targets(spark, catalog.name), verified_searches(defs)):
            verdict = f"[red]{target.differing_rows:,} differ" if target.differing_rows else "[green]equal"
            console.print(f"{target.table:<36}{target.rows:>9,} rows  {verdict}")
            differing += target.differing_rows
    return differing == 0


if __name__ == "__main__":
    sys.exit(main())
