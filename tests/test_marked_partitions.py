"""A changed row marks the Dagster partition whose window holds it, and no other."""

import datetime as dt
import functools
from collections import Counter

import dagster as dg
import pytest

from dagster_ips import AppendRows
from dagster_ips.assets.partitions import changed_keys
from dagster_ips.spark.row_counts import PartitionValues, RowCounts
from tests.lake import AS_BY_SENSOR

START, END = dt.datetime(2025, 3, 3), dt.datetime(2025, 3, 13)
days = functools.partial(dg.TimeWindowPartitionsDefinition, start=START, end=END, fmt="%Y-%m-%d")
DEFINITIONS = {
    "holiday": days(cron_schedule="0 0 * * *", exclusions=[dt.datetime(2025, 3, 5)]),
    "no_weekends": days(cron_schedule="0 0 * * *", exclusions=["0 0 * * 6", "0 0 * * 0"]),
    "weekday_cron": days(cron_schedule="0 0 * * 1-5"),
    "hour_offset": days(cron_schedule="0 6 * * *", exclusions=["0 6 * * 0"], timezone="America/New_York"),
    "hours": days(cron_schedule="30 * * * *", exclusions=["30 0-8 * * *"], fmt="%Y-%m-%d-%H:%M"),
}


def marks(definition, kind, *values):
    return list(changed_keys(definition, PartitionValues(kind, dict.fromkeys(values, RowCounts(1)))))


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_a_moment_marks_the_window_that_holds_it(definition):
    windows = {key: definition.time_window_for_partition_key(key) for key in definition.get_partition_keys()}
    spans = {key: (w.start.timestamp() * 10**6, w.end.timestamp() * 10**6) for key, w in windows.items()}
    first = int(dt.datetime(2025, 3, 2, tzinfo=dt.timezone.utc).timestamp())
    moments = [(first + hours * 3600) * 10**6 + off for hours in range(13 * 24) for off in (-1, 0, 1)]
    for moment in moments:
        expected = [key for key, (start, end) in spans.items() if start <= moment < end]
        assert marks(definition, "timestamptz", moment) == expected
    assert marks(definition, "timestamptz", *moments) == list(windows)


def test_a_row_on_an_excluded_day_marks_nothing(lake):
    lake.create("src", "day DATE")
    options = {"partitions_def": DEFINITIONS["holiday"], "partition_expr": "day"}
    asset = lake.asset("out", AppendRows(), lambda rows: rows, {"rows": "src"}, **options)
    lake.run(asset)
    lake.insert("src", "(DATE '2025-03-05'), (DATE '2025-03-07'), (DATE '2025-03-13')")
    run = lake.run(asset, partition_key="2025-03-12", tags=AS_BY_SENSOR)
    assert [event.partition for event in run.events] == ["2025-03-07"]
    assert (run["partitions_changed"], len(lake.rows("out"))) == (1, 3)


def test_a_day_that_is_written_as_a_key_marks_the_month_that_holds_it():
    months = dg.MonthlyPartitionsDefinition("20250101", "20250601", fmt="%Y%m%d")
    assert marks(months, "string", "20250105", "20250131", "20250301", "soon") == ["20250101", "20250301"]


@pytest.mark.parametrize(
    ("cron", "zone"), [("0 * * * *", "Asia/Kathmandu"), ("7,40 * * * *", "UTC"), ("*/25 * * * *", "UTC")]
)
def test_each_window_gets_its_own_count_wherever_it_starts(lake, cron, zone):
    windows = days(cron_schedule=cron, timezone=zone, fmt="%Y-%m-%d-%H:%M", end=START + dt.timedelta(days=1))
    lake.create("src", "ts timestamp")
    asset = lake.asset(
        "out", AppendRows(), lambda rows: rows, {"rows": "src"}, partitions_def=windows, partition_expr="ts"
    )
    lake.run(asset)
    first = int(dt.datetime(2025, 3, 3, 2, tzinfo=dt.timezone.utc).timestamp())
    lake.sql(f"INSERT INTO @src SELECT timestamp_seconds(id) FROM range({first}, {first + 7200}, 20, 1)")
    expected = Counter(map(windows.get_partition_key_for_timestamp, range(first, first + 7200, 20)))
    assert {
        e.partition: e.metadata["dagster_ips/rows_added"].value for e in lake.run(asset).events
    } == expected
