"""Each strategy gives the plain function's rows, incrementally, and reads only the files that it needs."""

import datetime as dt
from decimal import Decimal

import pytest
from pyspark.sql import Window, functions as F

from dagster_ips import AppendRows, IPSError, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange
from tests.derived import unchecked

JAN = {day: f"DATE '2026-01-{day:02}'" for day in range(1, 32)}


def same(rows):
    return rows


@pytest.fixture(params=["derived", "trusted"])
def either(request):
    """Leaves a function as it is, or hides its query so that it is called on slices of its sources."""
    return unchecked if request.param == "trusted" else lambda function: function


def test_a_trusted_append_reads_only_new_files_and_rebuilds_when_a_row_is_removed(lake):
    lake.create("plays", "id int")
    lake.insert("plays", "(1), (2)")
    doubled = lake.asset(
        "doubled", AppendRows(), unchecked(lambda rows: rows.selectExpr("id * 2 AS id")), {"rows": "plays"}
    )
    first = lake.run(doubled)
    assert (first["mode"], first["reason"]) == ("full", "first run")

    old = lake.data_files("plays")
    lake.insert("plays", "(3)")
    lake.insert("plays", "(99)")
    lake.sql("DELETE FROM @plays WHERE id = 99")
    snapshots = len(lake.state("doubled").snapshots)
    with lake.without(old):
        run = lake.run(doubled)
    assert lake.rows("doubled") == [(2,), (4,), (6,)]
    assert (run["mode"], run["rows/rows_read"], run["rows/rows_total"], run["dagster/row_count"]) == (
        "incremental",
        1,
        3,
        3,
    )
    assert len(lake.state("doubled").snapshots) == snapshots + 1
    assert run.events[-1].tags["dagster/data_version"] == str(lake.head("doubled"))

    lake.sql("DELETE FROM @plays WHERE id = 1")
    run = lake.run(doubled)
    assert run["mode"] == "full" and "rows were removed" in run["reason"]
    assert lake.rows("doubled") == [(4,), (6,)]
    assert lake.icdc_tables() == []


def test_the_latest_row_wins_in_any_order_and_its_runner_up_returns_when_it_is_deleted(lake, either):
    lake.create("events", "id int, day date, version int")
    lake.insert("events", f"(1, {JAN[1]}, 5), (NULL, {JAN[1]}, 1), (2, {JAN[1]}, NULL), (3, {JAN[2]}, 1)")
    strategy = MergeRows(["id"], latest_by="version")
    latest = lake.asset(
        "latest",
        strategy,
        either(lambda rows: rows.withColumn("u", F.expr("uuid()"))),
        {"rows": "events"},
        partition_by=["day"],
    )
    lake.run(latest)
    lake.insert("events", f"(1, {JAN[3]}, 4), (NULL, {JAN[2]}, 2), (2, {JAN[3]}, 0), (3, {JAN[1]}, 1)")
    assert lake.run(latest)["mode"] == "incremental"
    shown = "SELECT id, day(day), version FROM @latest"
    assert lake.query(shown) == [(1, 1, 5), (2, 3, 0), (3, 2, 1), (None, 2, 2)]

    lake.sql("DELETE FROM @events WHERE version = 5 OR id = 2")
    assert lake.run(latest)["mode"] == "incremental"
    assert lake.query(shown) == [(1, 3, 4), (3, 2, 1), (None, 2, 2)]


def test_two_live_rows_for_a_key_are_refused_and_other_target_files_are_not_opened(lake, either):
    lake.create("events", "id int, day date, v int")
    lake.insert("events", f"(1, {JAN[1]}, 0), (2, {JAN[2]}, 0)")
    merged = lake.asset(
        "merged", MergeRows(["day", "id"]), either(same), {"rows": "events"}, partition_by=["day"]
    )
    lake.run(merged)
    lake.sql("UPDATE @events SET v = 1 WHERE id = 2")
    with lake.without(lake.data_files("merged", "id = 1")):
        assert lake.run(merged)["rows_written"] == 1
    assert lake.rows("merged") == lake.rows("events")

    head = lake.head("merged")
    lake.insert("events", f"(1, {JAN[1]}, 7)")
    with pytest.raises(IPSError, match=r"merged: more than one live row.*'id': '1'.*latest_by"):
        lake.run(merged)
    with pytest.raises(IPSError, match="more than one live row"):
        lake.refresh(merged)
    assert (lake.head("merged"), lake.icdc_tables()) == (head, [])


def test_recompute_keys_follows_two_sources_and_prunes_by_a_derived_key_without_broadcasting(lake, either):
    def joined(plays, rates):
        daily = plays.groupBy(F.to_date("ts").alias("day")).agg(F.sum("v").alias("v"))
        return daily.join(rates, "day", "left")

    with (
        lake.setting("spark.sql.session.timeZone", "America/Los_Angeles"),
        lake.setting("spark.sql.autoBroadcastJoinThreshold", "-1"),
    ):
        lake.create("plays", "ts timestamp, v int", "days(ts)")
        lake.create("rates", "day date, rate int")
        lake.insert(
            "plays",
            ", ".join(
                f"(TIMESTAMP '2026-01-{t}', 1)" for t in ("01 01:00", "01 23:00", "10 12:00", "20 12:00")
            ),
        )
        sources = {"plays": lake.source("plays", columns={"day": "to_date(ts)"}), "rates": "rates"}
        daily = lake.asset("daily", RecomputeKeys(["day"]), either(joined), sources, partition_by=["day"])
        lake.run(daily)

        lake.insert("plays", "(TIMESTAMP '2026-01-01 12:00', 5)")
        lake.sql("DELETE FROM @plays WHERE day(ts) = 20")
        lake.insert("rates", f"({JAN[1]}, 9)")
        with lake.without(
            lake.data_files("plays", "day(ts) = 10") + lake.data_files("daily", "day(day) = 10")
        ):
            run = lake.run(daily)
        # The change is in two files. Only recomputing reads the three files of the changed days.
        assert (run["mode"], run["plays/files_read"]) == ("incremental", 2 + 3 if either is unchecked else 2)
        assert lake.query("SELECT day(day), v, rate FROM @daily") == [(1, 7, 9), (10, 1, None)]


def test_output_for_a_key_that_was_not_asked_for_is_refused(lake):
    lake.create("plays", "id int")
    unreadable = unchecked(lambda rows: rows.selectExpr("id + 1 AS id"))
    shifted = lake.asset("shifted", RecomputeKeys(["id"]), unreadable, {"rows": "plays"})
    lake.run(shifted)
    lake.insert("plays", "(1)")
    with pytest.raises(IPSError, match="keys that it was not given"):
        lake.run(shifted)
    assert lake.rows("shifted") == []


def test_recompute_range_rewrites_the_affected_days_of_two_sources_and_empties_those_that_vanish(
    lake, either
):
    def rolling(web, app):
        daily = web.unionByName(app).groupBy("day").agg(F.sum("v").alias("v"))
        return daily.withColumn("v", F.sum("v").over(Window.orderBy(F.unix_date("day")).rangeBetween(-2, 1)))

    for table in ("web", "app"):
        lake.create(table, "day date, v int", "day")
    lake.insert(
        "web", ", ".join(f"({JAN[day]}, {day})" for day in (1, 2, 3, 4, 5, 6, 15, 25, 26)) + ", (NULL, 1)"
    )
    strategy = RecomputeRange("day", preceding=2, following=1)
    asset = lake.asset(
        "rolling", strategy, either(rolling), {"web": "web", "app": "app"}, partition_by=["day"]
    )
    lake.run(asset)
    lake.insert("app", f"({JAN[3]}, 100), (NULL, 1)")
    lake.sql(f"DELETE FROM @web WHERE day = {JAN[25]}")
    with lake.without(
        lake.data_files("web", "day(day) = 15") + lake.data_files("rolling", "day(day) IN (1, 6, 15)")
    ):
        run = lake.run(asset)
    assert (run["mode"], run["rows_written"]) == ("incremental", 6)
    assert run["app/ranges"]["day"] == {
        "lower": "2026-01-03",
        "upper": "2026-01-03",
        "intervals": [["2026-01-03"] * 2],
        "has_nulls": True,
    }
    assert lake.rows("rolling") == sorted(
        map(tuple, rolling(lake.frame("web"), lake.frame("app")).collect()), key=repr
    )


@pytest.mark.parametrize(
    ("kind", "grain", "first", "late", "written"),
    [
        ("bigint", 10, ["-25", "-5", "7"], "-1", 3),
        (
            "timestamp_ntz",
            "month",
            ["'1969-11-30 23:59:59.999999'", "'1969-12-31'", "'2026-01-01'"],
            "'1969-12-01'",
            3,
        ),
        (
            "timestamp",
            "hour",
            ["'2026-03-08 01:59:59'", "'2026-03-08 03:00:00'", "'+12026-01-01'"],
            "'2026-03-08 03:30:00'",
            3,
        ),
    ],
)
def test_a_running_total_is_rewritten_from_the_changed_grain_on(lake, kind, grain, first, late, written):
    def running(rows):
        return rows.withColumn("n", F.count("*").over(Window.orderBy("t")))

    with lake.setting("spark.sql.session.timeZone", "America/New_York"):
        lake.create("ticks", f"t {kind}")
        lake.insert("ticks", ", ".join(f"(CAST({value} AS {kind}))" for value in first))
        asset = lake.asset(
            "running", RecomputeRange("t", grain=grain, preceding=None), unchecked(running), {"rows": "ticks"}
        )
        lake.run(asset)
        lake.insert("ticks", f"(CAST({late} AS {kind}))")
        run = lake.run(asset)
        assert (run["mode"], run["rows_written"]) == ("incremental", written)
        assert lake.query("SELECT string(t), n FROM @running") == lake.query(
            "SELECT string(t), count(*) OVER (ORDER BY t) FROM @ticks"
        )


def test_sums_are_subtracted_without_reading_the_source_and_vanish_with_their_last_row(lake, either):
    def sums(rows):
        return rows.groupBy("k").agg(F.sum("v").alias("v"), F.count("*").alias("n"))

    lake.create("sales", "k string, v decimal(38,2), id int", "id")
    lake.insert("sales", "('a', 1.10, 1), ('a', 2.20, 2), ('b', NULL, 1), ('b', 5, 3), ('c', 7, 4)")
    asset = lake.asset("sums", MergeAggregates(["k"], sum=["v", "n"]), either(sums), {"rows": "sales"})
    lake.run(asset)
    lake.sql("DELETE FROM @sales WHERE id = 2")
    with lake.without(lake.data_files("sales")):
        assert lake.run(asset)["rows/rows_read"] == 1
    lake.sql("DELETE FROM @sales WHERE id > 2")
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("sums") == [("a", Decimal("1.10"), 1), ("b", None, 1)]


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        (RecomputeKeys(["dya"]), {}, "key 'dya' is not among"),
        (MergeRows(["m"]), {}, "map or a variant"),
        (RecomputeRange("s"), {}, "is a string, which has no grain"),
        (RecomputeKeys(["t"]), {}, r"date in the output but a timestamptz.*Source\(columns="),
        (RecomputeKeys(["one"]), {}, r"no column 'one'.*Source\(columns="),
        (AppendRows(), {"range_columns": ["dya"]}, "there is no column 'dya'"),
        (AppendRows(), {"columns": {"x": "dya"}}, r"UNRESOLVED_COLUMN.*dya.*Correct the column"),
    ],
)
def test_a_column_that_cannot_work_is_refused_before_any_write(lake, strategy, options, message):
    lake.create("src", "s string, m map<int,int>, t timestamp")
    asset = lake.asset(
        "out",
        strategy,
        unchecked(lambda rows: rows.selectExpr("s", "m", "date(t) t", "1 one")),
        {"rows": lake.source("src", **options)},
    )
    with pytest.raises(IPSError, match=message) as raised:
        lake.run(asset)
    assert "\n" not in str(raised.value)
    assert lake.access.find(lake.name("out")) is None


@pytest.mark.parametrize("transform", ["days(s)", "hours(d)", "bucket(4, f)", "truncate(2, d)"])
def test_a_partition_transform_that_does_not_fit_its_column_is_refused(lake, transform):
    lake.create("src", "s string, d date, f double")
    asset = lake.asset("out", AppendRows(), same, {"rows": "src"}, partition_by=[transform])
    with pytest.raises(IPSError, match=rf"out: partition_by applies \w+ to '{transform[-2]}'.*Cast"):
        lake.run(asset)
    assert lake.access.find(lake.name("out")) is None


def test_complete_only_holds_a_day_until_the_slowest_source_has_passed_it(lake, either):
    def daily(fast, slow):
        return fast.unionByName(slow).groupBy("day").count()

    for table, days in (("fast", (1, 2, 3, 4)), ("slow", (1, 2))):
        lake.create(table, "day date")
        lake.insert(table, ", ".join(f"({JAN[day]})" for day in days))
    sources = {name: lake.source(name, event_time="day") for name in ("fast", "slow")}
    counts = lake.asset("counts", RecomputeRange("day", complete_only=True), either(daily), sources)
    copy = lake.asset("copy", AppendRows(), same, {"rows": counts})
    assert lake.run(counts, copy)["watermark"] == "2026-01-02T00:00:00+00:00"
    assert lake.rows("counts") == [(dt.date(2026, 1, 1), 2)]
    lake.insert("slow", f"({JAN[9]})")
    run = lake.run(counts, copy)
    assert (run.modes, run["watermark"]) == (["incremental"] * 2, "2026-01-04T00:00:00+00:00")
    assert lake.query("SELECT day(day), count FROM @copy") == [(1, 2), (2, 2), (3, 1)]


def test_null_rows_of_orc_files_pass_a_filter_under_which_iceberg_by_itself_skips_them(lake):
    lake.create("src", "id int, v int", properties={"write.format.default": "orc"})
    lake.insert("src", "(1, 1)")
    asset = lake.asset("out", AppendRows(), lambda rows: rows.where("NOT v <=> 3"), {"rows": "src"})
    lake.run(asset)
    lake.insert("src", "(2, NULL)")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(1, 1), (2, None)])
    found = lake.sql("SELECT id FROM @src WHERE NOT v <=> 3").collect()
    assert [row.id for row in found] == [1], "Iceberg has mended this: let ExactScans pass such a filter on"
