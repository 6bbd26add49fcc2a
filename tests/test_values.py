"""A key, a bound or a total means what it means to Spark, whatever its type, collation or time zone."""

import datetime as dt
from decimal import Decimal

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, IPSError, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange

SUMS = MergeAggregates(["k"], sum=["v"])


def sql(query):
    return lambda rows: rows.sparkSession.sql(query, rows=rows)


@pytest.mark.parametrize(
    ("kind", "removed"),
    [("decimal(38,18)", "12345678901234567890.123456789012345678"), ("bigint", str(-(2**63)))],
)
def test_the_widest_number_is_subtracted_exactly(lake, kind, removed):
    lake.create("src", f"id int, k int, v {kind}")
    lake.insert("src", f"(1, 0, CAST('{removed}' AS {kind})), (2, 0, 1)")
    asset = lake.asset("out", SUMS, sql("SELECT k, sum(v) v FROM {rows} GROUP BY k"), {"rows": "src"})
    lake.run(asset)
    lake.sql("DELETE FROM @src WHERE id = 1")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(0, Decimal(1))])


def test_a_total_that_overflows_only_on_the_way_is_right(lake):
    lake.create("src", "id int, k int, v bigint")
    lake.insert("src", f"(1, 0, {2**63 - 1})")
    asset = lake.asset("out", SUMS, sql("SELECT k, sum(v) v FROM {rows} GROUP BY k"), {"rows": "src"})
    lake.run(asset)
    lake.sql("UPDATE @src SET v = v - 1")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(0, 2**63 - 2)])


def test_without_ansi_a_total_that_has_overflowed_stays_null(lake):
    lake.create("src", "k int, v decimal(38,0)")
    lake.insert("src", f"(0, {'9' * 38}), (0, {'9' * 38})")
    asset = lake.asset("out", SUMS, sql("SELECT k, sum(v) v FROM {rows} GROUP BY k"), {"rows": "src"})
    with lake.setting("spark.sql.ansi.enabled", "false"):
        lake.run(asset)
        lake.insert("src", "(0, 5)")
        assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(0, None)])


@pytest.mark.parametrize(
    ("strategy", "query"),
    [
        (SUMS, "SELECT collate(k, 'UTF8_LCASE') k, sum(v) v FROM {rows} GROUP BY 1"),
        (MergeAggregates(["v"], min=["k"]), "SELECT v, min(collate(k, 'UNICODE')) k FROM {rows} GROUP BY 1"),
        (RecomputeKeys(["k"]), "SELECT collate(k, 'UTF8_LCASE') k, sum(v) v FROM {rows} GROUP BY 1"),
        (MergeRows(["v"], latest_by="k"), "SELECT v, array(collate(k, 'UNICODE')) k FROM {rows}"),
    ],
)
def test_a_collated_column_that_the_strategy_compares_is_refused(lake, strategy, query):
    lake.create("src", "k string, v int")
    with pytest.raises(IPSError, match=r"out: the .*'k' is a .*collate.*no collation.*lower"):
        lake.run(lake.asset("out", strategy, sql(query), {"rows": "src"}))
    assert lake.access.find(lake.name("out")) is None


def test_a_collated_column_that_is_only_stored_works(lake):
    query = "SELECT v, min(collate(k, 'UNICODE')) k FROM {rows} GROUP BY v"
    lake.create("src", "k string, v int")
    asset = lake.asset("out", RecomputeKeys(["v"]), sql(query), {"rows": "src"})
    for name in ("apple", "Zebra"):
        lake.insert("src", f"('{name}', 1)")
        run = lake.run(asset)
    assert (run["mode"], lake.rows("out")) == ("incremental", [(1, "apple")])


@pytest.mark.parametrize("strategy", [SUMS, RecomputeKeys(["k"])])
def test_a_key_that_is_not_utf8_finds_its_stored_row(lake, strategy):
    lake.create("src", "k string, v int")
    asset = lake.asset("out", strategy, sql("SELECT k, sum(v) v FROM {rows} GROUP BY k"), {"rows": "src"})
    for value in (1, 10):
        lake.insert("src", f"(CAST(X'636166e9' AS STRING), {value})")
        run = lake.run(asset)
    assert (run["mode"], lake.query("SELECT hex(k), v FROM @out")) == ("incremental", [("636166E9", 11)])


def test_a_local_day_that_is_two_intervals_is_read_whole(lake):
    lake.create("src", "ts timestamp, v int")
    source = lake.source("src", columns={"day": "to_date(ts)"})
    query = "SELECT to_date(ts) day, sum(v) v FROM {rows} GROUP BY 1"
    asset = lake.asset("out", RecomputeKeys(["day"]), sql(query), {"rows": source})
    with lake.setting("spark.sql.session.timeZone", "America/St_Johns"):
        lake.insert("src", "(TIMESTAMP '2010-11-06 15:00:00Z', 1), (TIMESTAMP '2010-11-07 03:00:00Z', 10)")
        lake.run(asset)
        lake.insert("src", "(TIMESTAMP '2010-11-06 16:00:00Z', 100)")
        assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(dt.date(2010, 11, 6), 111)])


@pytest.mark.breadth
def test_the_local_day_after_the_clocks_go_back_follows_a_change(lake):
    query = """
        SELECT day, sum(v) OVER (ORDER BY unix_date(date(day)) RANGE 1 PRECEDING) v
        FROM (SELECT date_trunc('day', ts) day, sum(v) v FROM {rows} GROUP BY 1)"""
    lake.create("src", "ts timestamp, v int")
    source = lake.source("src", columns={"day": "date_trunc('day', ts)"})
    asset = lake.asset("out", RecomputeRange("day", preceding=1), sql(query), {"rows": source})
    with lake.setting("spark.sql.session.timeZone", "Europe/London"):
        lake.insert("src", ", ".join(f"(TIMESTAMP '2026-10-{day} 12:00:00', 1)" for day in range(24, 29)))
        lake.run(asset)
        lake.insert("src", "(TIMESTAMP '2026-10-25 12:00:00', 10)")
        assert lake.run(asset)["mode"] == "incremental"
        assert lake.query("SELECT day(day), v FROM @out") == [(24, 1), (25, 12), (26, 12), (27, 2), (28, 2)]


def test_a_zoned_column_stays_zoned_when_the_session_prefers_zoneless_times(lake):
    lake.create("src", "ts timestamp, times array<timestamp>")
    asset = lake.asset(
        "out", MergeRows(["ts"]), lambda rows: rows, {"rows": "src"}, partition_by=["days(ts)"]
    )
    with lake.setting("spark.sql.timestampType", "TIMESTAMP_NTZ"):
        for micros in (1, 2):
            lake.insert("src", f"(timestamp_micros({micros}), array(timestamp_micros(3)))")
            run = lake.run(asset)
    assert [field.type for field in lake.state("out").fields.values()] == [
        "timestamptz",
        "list",
        "timestamptz",
    ]
    assert (run["mode"], lake.rows("out")) == ("incremental", lake.rows("src"))


def test_row_ids_are_the_sources_own_when_an_append_merges_manifests(lake):
    lake.create("src", "id int", "id", {"format-version": 3, "commit.manifest.min-count-to-merge": 2})
    asset = lake.asset(
        "out", AppendRows(), lambda rows: rows.selectExpr("id", "_row_id AS r"), {"rows": "src"}
    )
    for first in (1, 3, 5):
        lake.insert("src", f"({first}), ({first}), ({first + 1})")
        run = lake.run(asset)
    assert (run["mode"], lake.rows("out")) == ("incremental", lake.query("SELECT id, _row_id FROM @src"))


@pytest.mark.parametrize("later", [["day", "more", "v"], ["day", "other"]])
def test_an_ordinary_asset_keeps_its_tables_partitioning_when_its_columns_change(lake, later):
    @dg.asset(key=[lake.namespace, "out"], io_manager_key="ips")
    def ordinary():
        return lake.spark.range(1).select(*(F.lit(1).alias(name) for name in later))

    lake.create("out", "day int, v int", "day, bucket(2, v)")
    lake.run(ordinary)
    kept = ["day", "v_bucket"] if "v" in later else ["day"]
    assert [part["name"] for part in lake.state("out").spec] == kept
    assert (lake.frame("out").columns, lake.rows("out")) == (later, [(1,) * len(later)])
