"""The playback pipeline, against an answer worked out in plain Python, and the demo's own arithmetic."""

from collections import Counter
from datetime import date, timedelta
from pathlib import Path

from pyspark.sql import SparkSession

from dagster_ips import IcebergCatalog
from example_project.demo.lookback import LookbackJob, Read
from example_project.demo.recompute import count_differences
from example_project.playback.feed import Event, PlaybackFeed
from tests.example_lake import ExampleLake

SMALL_FEED = PlaybackFeed(events_per_day=2_000, accounts=400)


def assert_targets_match(example: ExampleLake, events: list[Event]) -> None:
    in_order = sorted(events, key=lambda event: event.received_at)
    latest = {event.event_id: event for event in in_order if event.account_id != 0}
    seconds: Counter[tuple[date, int]] = Counter()
    for event in latest.values():
        seconds[event.event_ts.date(), event.account_id] += event.seconds
    weekly = {
        (day, account): sum(seconds[day - timedelta(back), account] for back in range(7))
        for day, account in seconds
    }
    assert example.rows("analytics.playback_daily", *Event._fields) == sorted(latest.values())
    for table, totals in (("playback_daily_agg", seconds), ("playback_rolling_7d", weekly)):
        rows = example.rows(f"analytics.{table}", "event_date", "account_id", "seconds")
        assert rows == sorted((*key, total) for key, total in totals.items())


def test_late_and_resent_events_reach_all_three_stages(spark: SparkSession, tmp_path: Path) -> None:
    example = ExampleLake(spark, tmp_path)
    history = SMALL_FEED.land(example.tables, days=20)
    assert [run.mode for run in example.catch_up().values()] == ["full"] * 3

    batch = SMALL_FEED.land(example.tables, days=3)
    assert batch.later_than(timedelta(days=14))
    assert {event.event_id for event in batch.events} & {event.event_id for event in history.events}
    runs = example.catch_up()

    assert [run.mode for run in runs.values()] == ["incremental"] * 3
    assert runs["playback_daily"].read == Read(rows=len(batch.events), files=3)
    assert runs["playback_daily"].days_touched == len(
        {event.event_ts.date() for event in batch.events if event.account_id != 0}
    )
    assert_targets_match(example, history.events + batch.events)
    assert example.catch_up() == {}


def test_about_three_percent_of_events_are_late_and_a_few_much_later() -> None:
    events = [event for day in range(40, 45) for event in PlaybackFeed().arrivals(day)]
    first_reports = {event.event_id: event for event in reversed(events)}.values()
    days_late = Counter((event.received_at - event.event_ts).days for event in first_reports)
    assert 0.025 < sum(days_late[days] for days in range(1, 15)) / len(events) < 0.035
    assert 0 < sum(count for days, count in days_late.items() if days > 14) < 50
    assert 0 < len(events) - len(first_reports) < len(events) / 100


def test_a_lookback_job_reads_the_files_of_fourteen_days(tmp_path: Path) -> None:
    tables = IcebergCatalog.local(tmp_path).load()
    SMALL_FEED.land(tables, days=3)
    window = SMALL_FEED.land(tables, days=14)
    read = LookbackJob("raw.playback", "event_ts").read(tables, window.last_day)
    assert read == Read(rows=len(window.events), files=14)


def test_the_demo_counts_missing_extra_and_repeated_rows_as_differences(spark: SparkSession) -> None:
    actual = spark.sql("VALUES (1, NULL), (2, 'repeated'), (2, 'repeated'), (3, 'extra')")
    expected = spark.sql("VALUES (1, NULL), (2, 'repeated'), (4, 'missing')")
    assert count_differences(actual, expected) == 3
