"""No filter that the library adds to the function's input or output changes its result."""

import datetime as dt

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import (
    AppendRows,
    Changes,
    IPSError,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    verify,
)

DAILY = {"partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-02-01"), "partition_expr": "day"}


def verified(lake, asset, *partitions):
    defs = dg.Definitions(lake.with_upstreams([asset]), resources={"ips": lake.manager})
    return verify(defs, asset.key, partitions=partitions)[0]


@pytest.mark.parametrize("nulls", ["FIRST", "LAST"])
def test_a_running_total_counts_the_rows_with_no_day(lake, nulls):
    def running(rows):
        return rows.selectExpr("day", f"sum(v) OVER (ORDER BY day NULLS {nulls}) AS v")

    lake.create("src", "day date, v int")
    lake.insert("src", "(NULL, 100), (DATE '2026-01-01', 1)")
    asset = lake.asset("out", RecomputeRange("day", preceding=None), running, {"rows": "src"})
    lake.run(asset)
    for row in ("(DATE '2026-01-02', 1)", "(NULL, 1000)"):
        lake.insert("src", row)
        assert lake.run(asset)["mode"] == "incremental"
        assert lake.rows("out") == sorted(map(tuple, running(lake.frame("src")).collect()), key=repr)


@pytest.mark.parametrize(
    "strategy", [RecomputeRange("day", preceding=1, following=1), RecomputeKeys(["user"])]
)
def test_a_session_over_midnight_is_not_split(lake, strategy):
    def sessions(rows):
        counted = rows.groupBy("user", F.session_window("ts", "30 minutes")).count()
        return counted.select("user", F.to_date("session_window.start").alias("day"), "count")

    lake.create("src", "user int, ts timestamp")
    lake.insert("src", "(1, TIMESTAMP '2026-01-03 23:50:00'), (1, TIMESTAMP '2026-01-04 00:05:00')")
    source = lake.source("src", columns={"day": "to_date(ts)"})
    asset = lake.asset("out", strategy, sessions, {"rows": source}, **DAILY)
    lake.run(asset, partition_key="2026-01-01")
    lake.insert("src", "(2, TIMESTAMP '2026-01-02 12:00:00')")
    run = lake.run(asset, partition_key="2026-01-04")
    right = [(1, dt.date(2026, 1, 3), 2), (2, dt.date(2026, 1, 2), 1)]
    assert (set(run.modes), lake.rows("out")) == ({"incremental"}, right)
    assert verified(lake, asset, "2026-01-04").result == "equal"

    lake.insert("out", "(1, DATE '2026-01-04', 1)")
    assert verified(lake, asset, "2026-01-04").extra_rows == 1


def test_a_backfill_gives_changes_as_a_full_refresh_does(lake):
    seen = []

    def added(rows: Changes):
        seen.append((rows.is_full, rows.from_snapshot, rows.ranges["day"].upper.day, rows.removed.count()))
        return rows.added

    lake.create("src", "day date")
    lake.insert("src", "(DATE '2026-01-01'), (DATE '2026-01-02')")
    asset = lake.asset(
        "out", AppendRows(), added, {"rows": lake.source("src", range_columns=["day"])}, **DAILY
    )
    lake.run(asset, partition_key="2026-01-01")
    lake.sql("DELETE FROM @out WHERE day(day) = 2")
    assert lake.run(asset, partition_key="2026-01-02")["reason"] == "backfill of 1 partition"
    assert (lake.rows("out"), set(seen)) == (lake.rows("src"), {(True, None, 2, 0)})


@pytest.mark.parametrize("strategy", [MergeRows(["k"], latest_by="v"), MergeAggregates(["k"], max=["v"])])
def test_a_function_of_the_added_rows_is_given_the_removed_and_the_older_ones_too(lake, strategy):
    def greatest(rows: Changes):
        return (
            rows.added
            if isinstance(strategy, MergeRows)
            else rows.added.groupBy("k").agg(F.max("v").alias("v"))
        )

    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 1), (1, 2), (2, 2)")
    asset = lake.asset("out", strategy, greatest, {"rows": "src"})
    lake.run(asset)
    lake.sql("DELETE FROM @src WHERE v = 2")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(1, 1)])


def backfilled(lake, value, partitions_def, key):
    """An asset whose one row is stale, after a backfill of the partition that holds it."""
    lake.sql(f"CREATE TABLE @src USING iceberg AS SELECT {value} AS day, 1 AS v")
    options = {"partitions_def": partitions_def, "partition_expr": "day"}
    asset = lake.asset("out", AppendRows(), lambda rows: rows, {"rows": "src"}, **options)
    lake.run(asset, partition_key=key)
    lake.sql("UPDATE @out SET v = 0")
    lake.run(asset, partition_key=key)
    return lake.query("SELECT v FROM @out")


@pytest.mark.parametrize(
    ("value", "partitions_def", "key"),
    [
        ("'2026-01-05'", dg.MonthlyPartitionsDefinition("2026-01-01"), "2026-01-01"),
        ("20260105", dg.MonthlyPartitionsDefinition("20260101", fmt="%Y%m%d"), "20260101"),
        ("'05/01/2026'", dg.WeeklyPartitionsDefinition("04/01/2026", fmt="%d/%m/%Y"), "04/01/2026"),
    ],
)
def test_a_backfill_finds_the_days_inside_a_window_when_they_are_written_as_its_key_is(
    lake, value, partitions_def, key
):
    assert backfilled(lake, value, partitions_def, key) == [(1,)]


@pytest.mark.parametrize("value", ["20260105", "'2026-1-5'", "'2026-01-05 10:00'"])
def test_a_backfill_is_refused_when_the_values_are_neither_times_nor_keys(lake, value):
    with pytest.raises(IPSError, match=r"out: partition_expr gives '2026.*'2026-01-05'.*to_date"):
        backfilled(lake, value, DAILY["partitions_def"], "2026-01-05")
