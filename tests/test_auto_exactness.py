"""The derived plan gives Spark's own values: whatever the key's type, the files' layout or the settings."""

import datetime as dt
from decimal import Decimal

import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows, Auto, MergeAggregates, RecomputeKeys
from tests.breadth import split
from tests.derived import Derived, run_incrementally, sql_function
from tests.lake import AS_IF_LARGE

RULES = "spark.sql.optimizer.excludedRules"
OPTIMIZER = "org.apache.spark.sql.catalyst.optimizer"


@pytest.fixture
def years(lake):
    lake.tune(small_table_rows=0)
    lake.create("t", "id int, day date")
    for row in ("(1, DATE'2024-03-01')", "(2, DATE'2025-03-01')", "(3, DATE'2026-03-01')"):
        lake.insert("t", row)


def test_a_year_that_is_joined_to_a_bigint_finds_its_rows_and_skips_the_other_years(lake, years):
    lake.create("rates", "y bigint, rate int")
    lake.insert("rates", "(2025, 10)")
    derived = Derived(lake, "SELECT id, rate FROM {t} JOIN {rates} ON year(day) = y", ["t", "rates"])
    derived.run("full")
    lake.insert("rates", "(2026, 20)")
    lake.sql("UPDATE @rates SET rate = 11 WHERE y = 2025")
    with lake.without(lake.data_files("t", "id = 1")):
        assert run_incrementally(lake, derived.asset) == [(2, 11), (3, 20)]


@pytest.mark.parametrize(
    ("key", "measure", "strategy"),
    split(
        [
            ("bigint(year(day))", "count(DISTINCT id)", None),
            ("bigint(year(day))", "max(id)", MergeAggregates(["k"], max=["n"])),
            ("trunc(day, 'day')", "count(DISTINCT id)", None),  # Always NULL.
        ]
    ),
)
def test_a_group_by_a_function_of_a_date_is_recomputed_from_all_its_rows(lake, years, key, measure, strategy):
    derived = Derived(lake, f"SELECT {key} k, {measure} n FROM {{t}} GROUP BY 1", ["t"], strategy=strategy)
    lake.insert("t", "(9, DATE'2026-04-01')")
    derived.run("full")
    lake.insert("t", "(4, DATE'2026-05-01')")
    lake.sql("DELETE FROM @t WHERE id = 9")
    derived.run()


# The column, the table's properties, the filter, two rows that pass, and a further file in which one passes.
ICEBERG_DISAGREES = {
    "NaN": ("x double", {}, "x > 0", "(1, 10), (1, 20)", "(2, double('NaN'))"),
    "negative zero": ("x float", {}, "x >= 0", "(1, 10), (1, 20)", "(2, float('-0.0'))"),
    "nested": (
        "x struct<v: double>",
        {},
        "x.v > 0",
        "(1, struct(10D)), (1, struct(20D))",
        "(2, struct(double('NaN')))",
    ),
    "invalid UTF-8": ("x string", {}, "x < 'é'", "(1, 'a'), (1, 'b')", "(2, string(X'C328'))"),
    "NULL struct in ORC": (
        "x struct<v: int>",
        {"write.format.default": "orc"},
        "x.v IS NULL",
        "(1, struct(int(NULL))), (1, struct(int(NULL)))",
        "(2, NULL), (2, struct(3))",
    ),
    "Julian date in ORC": (
        "x date",
        {"write.format.default": "orc"},
        "x IN (DATE'0001-01-02', DATE'2026-01-01')",
        "(1, DATE'2026-01-01'), (1, DATE'2026-01-01')",
        "(2, DATE'0001-01-02')",
    ),
    "ORC": ("x int", {"write.format.default": "orc"}, "NOT x <=> 3", "(1, 1), (1, 2)", "(2, NULL), (2, 3)"),
}


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("name", "strategy"),
    split(
        [
            *((name, Auto("incremental")) for name in ICEBERG_DISAGREES),
            ("NaN", MergeAggregates(["k"], sum=["n"])),
        ]
    ),
)
def test_spark_judges_a_filter_whichever_file_a_row_lies_in(lake, name, strategy):
    column, properties, condition, first, later = ICEBERG_DISAGREES[name]
    lake.create("t", f"id int, {column}", properties=properties)
    lake.insert("t", first)
    function = sql_function(f"SELECT 1 k, count(*) n FROM {{t}} WHERE {condition} GROUP BY 1", ["t"])
    asset = lake.asset("out", strategy, function, {"t": "t"})
    lake.run(asset)
    lake.insert("t", later)
    assert run_incrementally(lake, asset) == [(1, 3)]
    if name == "NaN":
        assert [each.result for each in ips.verify(lake.defs(asset))] == ["equal"]
        lake.refresh(asset)
        assert lake.rows("out") == [(1, 3)]
    lake.sql("DELETE FROM @t WHERE id = 2")
    assert run_incrementally(lake, asset) == [(1, 2)]


@pytest.mark.breadth
def test_a_key_before_the_gregorian_calendar_leaves_a_copy_on_write_orc_target(lake):
    lake.create("t", "day date, n int")
    lake.insert("t", "(DATE'0001-01-01', 1), (DATE'1000-01-01', 2), (DATE'1200-01-28', 3)")
    properties = {f"write.{each}.mode": "copy-on-write" for each in ("merge", "delete")}
    properties["write.format.default"] = "orc"
    asset = lake.asset("out", RecomputeKeys(["day"]), lambda t: t, {"t": "t"}, table_properties=properties)
    lake.run(asset)
    lake.sql("UPDATE @t SET n = 13 WHERE n = 3")
    assert [n for _, n in run_incrementally(lake, asset)] == [1, 2, 13]


def test_the_range_of_a_field_has_nulls_if_an_orc_file_has_a_null_struct(lake):
    lake.create("t", "id int, s struct<v: int>", properties={"write.format.default": "orc"})
    lake.insert("t", "(1, NULL), (2, struct(3))")
    consumer = ips.Consumer(lake.catalog, "reader", table=lake.name("cursors"))
    with consumer.capture(lake.name("t"), range_columns=["s.v"]) as capture:
        assert capture.changes.ranges["s.v"].has_nulls


def test_a_key_in_the_year_one_finds_its_rows_in_orc_and_still_skips_files(lake):
    lake.create("t", "id int, day date", properties={"write.format.default": "orc"})
    for row in ("(1, DATE'0001-01-02')", "(2, DATE'2026-01-01')"):
        lake.insert("t", row)
    derived = Derived(lake, "SELECT day, count(DISTINCT id) n FROM {t} GROUP BY day", ["t"])
    derived.run("full")
    lake.insert("t", "(3, DATE'0001-01-02')")
    with lake.without(lake.data_files("t", "id = 2")):
        assert run_incrementally(lake, derived.asset) == [(dt.date(1, 1, 2), 2), (dt.date(2026, 1, 1), 1)]


def test_a_null_partition_does_not_pass_a_filter_and_other_partitions_are_still_skipped(lake):
    lake.create("t", "id int, p int", "p")
    lake.insert("t", "(1, 1), (2, NULL), (3, 3), (4, 9)")
    asset = lake.asset(
        "out", Auto("incremental"), lambda t: t.where("p < 2 OR p = 3").where("p != 3 OR p = 1"), {"t": "t"}
    )
    negated = lake.asset("other", Auto("incremental"), lambda t: t.where("p != 3 OR p = 1"), {"t": "t"})
    with lake.without(lake.data_files("t", "id = 4")):
        lake.run(asset)
    lake.run(negated)
    assert (lake.rows("out"), lake.rows("other")) == ([(1, 1)], [(1, 1), (4, 9)])


def test_over_spark_connect_a_filter_on_a_float_is_kept_from_iceberg_too(lake, monkeypatch):
    monkeypatch.setattr("dagster_ips.jvm.exact_scans.is_connect", lambda spark: True)
    lake.create("t", "id int, x double, s struct<v: float, w: int>")
    lake.insert("t", "(1, double('NaN'), struct(float('NaN'), 1))")
    lake.run(lake.asset("out", AppendRows(), lambda t: t.where("x > 0 AND s.v > 0").select("id"), {"t": "t"}))
    assert lake.rows("out") == [(1,)]


SIDES = "SELECT struct(a, b) s FROM {t} UNION ALL SELECT struct(b, a) FROM {t} WHERE a > 1"


@pytest.mark.parametrize(
    "query",
    split(
        [
            "SELECT struct(a) s FROM {t} WHERE a < 2 UNION ALL SELECT struct(b) FROM {t}",
            # Spark cannot write this union as it is. The average has the full refresh replay the query.
            "SELECT s, avg(a) n FROM (SELECT struct(a) s, a FROM {t} WHERE false "
            "UNION ALL SELECT struct(b), a FROM {t}) GROUP BY s",
            "SELECT s FROM (SELECT struct(a) s FROM {t} UNION SELECT struct(b) FROM {t}) "
            "WHERE (SELECT count(*) FROM {t} t WHERE s.a = t.b) < 2",
            f"SELECT s.a, count(DISTINCT s.b) n FROM ({SIDES}) GROUP BY 1",
            "SELECT l.a, r.b FROM (SELECT struct(a) s, a FROM {t}) l FULL JOIN "
            "(SELECT struct(b) s, b FROM {t}) r ON l.s = r.s",
        ]
    ),
)
def test_structs_are_matched_by_position_as_spark_matches_them(lake, query):
    lake.tune(**AS_IF_LARGE, small_table_rows=0)
    lake.create("t", "a int, b int")
    lake.insert("t", "(1, 5), (7, 2)")
    derived = Derived(lake, query, ["t"])
    derived.run("full")
    lake.insert("t", "(2, 7)")
    lake.sql("DELETE FROM @t WHERE a = 1")
    derived.run()


@pytest.mark.breadth
def test_a_rank_over_a_limit_among_ties_leaves_no_trace_of_an_earlier_choice(lake):
    top = "SELECT *, rank() OVER (ORDER BY n) r FROM (SELECT * FROM {t} ORDER BY n DESC LIMIT 1)"
    lake.create("t", "id int, n int")
    lake.create("names", "id int, name string")
    lake.insert("names", "(1, 'a'), (2, 'b'), (3, 'c')")
    lake.insert("t", "(1, 10)")
    derived = Derived(lake, f"SELECT id, n, r, name FROM ({top}) JOIN {{names}} USING (id)", ["t", "names"])
    derived.run("full")
    lake.insert("t", "(2, 10)")
    ((winner, *_),) = run_incrementally(lake, derived.asset)
    lake.sql(f"DELETE FROM @t WHERE id = {winner}")
    derived.run()
    lake.insert("t", "(3, 99)")
    assert run_incrementally(lake, derived.asset) == [(3, 99, 1, "c")]


@pytest.mark.parametrize(
    ("excluded", "mean"), split([("", "0.000437"), (f"{OPTIMIZER}.DecimalAggregates", "0.000438")])
)
def test_an_average_of_short_decimals_is_rounded_as_the_session_rounds_it(lake, excluded, mean):
    lake.create("t", "k int, v decimal(10,2)")
    lake.sql("INSERT INTO @t SELECT 1, IF(id = 0, 0.07, 0) FROM range(159)")
    derived = Derived(lake, "SELECT k, avg(v) v FROM {t} GROUP BY k", ["t"])
    with lake.setting(RULES, excluded):
        derived.run("full")
        lake.insert("t", "(1, 0)")
        derived.run()
    assert lake.rows("out") == [(1, Decimal(mean))]


def test_a_day_that_occurs_twice_keeps_all_its_rows(lake):
    # At 00:01 on 7 November 2010 the clocks there went back to 23:01 on the 6th.
    lake.create("t", "id int, ts timestamp")
    with lake.setting("spark.sql.session.timeZone", "America/St_Johns"):
        sixth = lambda t: t.where(F.to_date("ts") == dt.date(2010, 11, 6)).select("id")  # noqa: E731
        asset = lake.asset("out", Auto("incremental"), sixth, {"t": "t"})
        lake.run(asset)
        lake.insert("t", "(1, TIMESTAMP'2010-11-07 02:00:00Z'), (2, TIMESTAMP'2010-11-07 03:00:00Z')")
        assert run_incrementally(lake, asset) == [(1,), (2,)]


@pytest.mark.parametrize("order", split(["ORDER BY at DESC", ""]))
def test_a_subquery_for_the_latest_value_of_another_column_is_incremental(lake, order):
    lake.create("o", "id int")
    lake.create("p", "item int, price int, at int")
    lake.insert("o", "(1), (2), (3)")
    lake.insert("p", "(1, 10, 5)")
    query = f"SELECT id, (SELECT price FROM {{p}} p WHERE p.item = o.id {order} LIMIT 1) price FROM {{o}} o"
    derived = Derived(lake, query, ["o", "p"])
    derived.run("full")
    lake.insert("p", "(1, 99, 1), (2, 20, 1), (2, 21, 3), (2, 22, 2)" if order else "(2, 21, 3)")
    assert run_incrementally(lake, derived.asset) == [(1, 10), (2, 21), (3, None)]


@pytest.mark.parametrize(
    "query",
    split(
        [
            "SELECT id FROM (SELECT id, ended - began took FROM {t}) ORDER BY took LIMIT 2",
            "SELECT string(ended - began) took, avg(id) id FROM {t} GROUP BY ended - began",
            "SELECT id, sum(double(id)) OVER (ORDER BY struct(id, id)) total FROM {t}",
        ]
    ),
)
def test_a_state_table_holds_intervals_and_structs_that_repeat_a_name(lake, query):
    def row(number, micros):
        return f"({number}, timestamp_micros(0), timestamp_micros({micros}))"

    lake.create("t", "id int, began timestamp, ended timestamp")
    lake.insert("t", f"{row(1, 5)}, {row(2, 10**12)}, {row(3, 7)}")
    derived = Derived(lake, query, ["t"])
    derived.run("full")
    lake.insert("t", f"{row(4, -1)}, {row(5, 10**12)}")
    lake.sql("DELETE FROM @t WHERE id = 1")
    derived.run()


def test_the_reason_for_a_recursive_query_is_in_the_users_words(lake):
    lake.create("t", "n int")
    lake.insert("t", "(1)")
    steps = "WITH RECURSIVE r(n) AS (SELECT n FROM {t} UNION ALL SELECT n + 1 FROM r WHERE n < 2)"
    assert "WITH RECURSIVE" in Derived(lake, f"{steps} SELECT * FROM r", ["t"]).run("full")["explain"]


@pytest.mark.breadth
def test_a_key_that_thirty_projections_each_use_twice_is_not_written_out(lake):
    def relabelled(t):
        for i in range(30):
            t = t.withColumn("c", F.when(F.col("c") == i, i + 2).otherwise(F.col("c")))
        return t.groupBy("c").agg(F.count_distinct("id").alias("n"))

    lake.create("t", "id int, c int")
    lake.insert("t", "(1, 0), (2, 1), (3, 50)")
    derived = Derived(lake, relabelled)
    derived.run("full")
    lake.insert("t", "(4, 2)")
    with lake.setting("spark.sql.constraintPropagation.enabled", "true"):
        derived.run()


def test_a_new_row_meets_todays_lookup_also_through_an_aggregate(lake):
    lake.create("t", "k int")
    lake.create("rates", "k int, rate int")
    lake.insert("rates", "(1, 10)")
    query = "SELECT * FROM {t} JOIN (SELECT k, avg(rate) rate FROM {rates} GROUP BY k) USING (k)"
    derived = Derived(lake, query, ["t", "rates"], lookups={"rates": lake.source("rates")})
    derived.run("full")
    lake.insert("rates", "(2, 20)")
    lake.insert("t", "(2)")
    assert "a state table holds its rows" in derived.run("full")["reason"]


def test_an_update_that_only_reorders_a_map_is_a_change(lake):
    lake.create("t", "id int, m map<string, int>")
    lake.insert("t", "(1, map('a', 1, 'b', 2))")
    derived = Derived(lake, "SELECT id, map_keys(m)[0] k FROM {t}", ["t"])
    derived.run("full")
    lake.sql("UPDATE @t SET m = map('b', 2, 'a', 1)")
    assert run_incrementally(lake, derived.asset) == [(1, "b")]


def test_a_function_of_the_sessions_time_zone_is_incremental(lake):
    lake.create("t", "ts timestamp_ntz")
    derived = Derived(
        lake, "SELECT convert_timezone('Asia/Tokyo', ts) ts, current_timezone() zone FROM {t}", ["t"]
    )
    derived.run("full")
    lake.insert("t", "(TIMESTAMP_NTZ '2026-01-01 20:00')")
    derived.run()


def test_a_group_goes_whose_sum_is_the_smallest_long(lake):
    lake.create("t", "k int, v bigint")
    lake.insert("t", f"(1, {-(2**63)}), (2, 5)")
    derived = Derived(lake, "SELECT k, sum(v) v FROM {t} GROUP BY k", ["t"])
    derived.run("full")
    lake.sql("DELETE FROM @t WHERE k = 1")
    derived.run()
    assert derived.stored == [(2, 5)]
