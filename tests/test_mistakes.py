"""A declaration that is wrong in an honest way still gives right rows, incrementally where that can be."""

import datetime as dt

import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows, IPSError, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange
from tests.derived import Derived, sql_function, unchecked

COLUMNS = "id int, k string, ts timestamp, v int"
FIRST, SECOND = "TIMESTAMP '2026-01-01 20:00'", "TIMESTAMP '2026-01-02 02:00'"
JAN = [None, *(dt.date(2026, 1, day) for day in (1, 2))]
NEW_YORK_DAY = "SELECT date(from_utc_timestamp(ts, 'America/New_York')) day, sum(v) n FROM {t} GROUP BY 1"
TOP = "SELECT id, v FROM (SELECT *, rank() OVER (PARTITION BY k ORDER BY v DESC) n FROM {t}) WHERE n = 1"
WEEK = "SELECT day, sum(v) OVER (ORDER BY day RANGE 6 PRECEDING) n FROM (SELECT date(ts) day, v FROM {t})"


def start(lake, rows=f"(1, 'a', {FIRST}, 10)"):
    lake.create("t", COLUMNS)
    lake.insert("t", rows)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("strategy", "query", "second", "right"),
    [
        (
            MergeAggregates(["k"], sum=["mean", "n"]),
            "SELECT k, avg(v) mean, count(DISTINCT id) n FROM {t} GROUP BY k",
            f"(1, 'a', {FIRST}, 20)",
            [("a", 15, 1)],
        ),
        (
            MergeAggregates(["k"], sum=["n"]),
            "SELECT k, sum(v) n FROM {t} GROUP BY k HAVING n > 15",
            f"(2, 'a', {FIRST}, 10)",
            [("a", 20)],
        ),
        (AppendRows(), lambda t: t.select("id").dropDuplicates(), f"(1, 'b', {FIRST}, 5)", [(1,)]),
        (
            MergeRows(["k"], latest_by="ts"),
            "SELECT k, max(ts) > NULL ts, sum(v) n FROM {t} GROUP BY k",
            f"(2, 'a', {FIRST}, 5)",
            [("a", None, 15)],
        ),
        (RecomputeKeys(["id"]), TOP, f"(2, 'a', {FIRST}, 20)", [(2, 20)]),
        (RecomputeRange("day"), WEEK, f"(2, 'a', {SECOND}, 5)", [(JAN[1], 10), (JAN[2], 15)]),
    ],
    ids=["average", "having", "dropDuplicates", "sum", "top row", "window"],
)
def test_a_query_that_does_not_fit_its_strategy_is_maintained_by_the_derived_plan(
    lake, strategy, query, second, right
):
    start(lake)
    asset = Derived(lake, query, ["t"], strategy=strategy).asset
    lake.run(asset)
    lake.insert("t", second)
    run = lake.run(asset)
    assert (run["mode"], run["verdict"], lake.rows("out")) == ("incremental", "fits", right)


def test_every_command_shows_the_derived_plan_and_its_state_table_goes_with_an_edit(lake):
    def asset(measure):
        function = sql_function(f"SELECT k, {measure} n FROM {{t}} GROUP BY k", ["t"])
        return lake.asset("out", MergeAggregates(["k"], sum=["n"]), function, {"t": "t"})

    start(lake)
    wrong = asset("avg(v)")
    assert ips.plan(lake.defs(wrong))[0].verdict == "unknown"
    lake.run(wrong)
    lake.insert("t", f"(2, 'a', {FIRST}, 20)")
    with lake.without(lake.data_files("t", "id = 1")):
        lake.run(wrong)
    defs = lake.defs(wrong)
    (plan,), (status,), (explained,) = ips.plan(defs), ips.status(defs), ips.explain(defs)
    assert (plan.verdict, explained.verdict, status.warnings) == ("fits", "fits", ())
    assert explained.result == "incremental" and "State table" in explained.text
    assert (ips.verify(defs)[0].result, len(status.state_tables)) == ("equal", 1)

    right = asset("sum(double(v))")
    assert (lake.refresh(right)["verdict"], lake.rows("out")) == ("fits", [("a", 30)])
    (status,) = ips.status(lake.defs(right))
    assert (status.warnings, status.state_tables) == ((), ())


def test_a_generated_id_never_repeats(lake):
    start(lake)
    numbered = "SELECT k, monotonically_increasing_id() n FROM {t}"
    asset = Derived(lake, numbered, ["t"], strategy=AppendRows()).asset
    lake.run(asset)
    lake.insert("t", f"(2, 'b', {FIRST}, 5)")
    run = lake.run(asset)
    assert (run["mode"], run["verdict"]) == ("full", "fits")
    assert lake.query("SELECT count(*), count(DISTINCT n) FROM @out") == [(2, 2)]


def test_lineage_finds_a_key_under_another_name_and_skips_files_by_it(lake):
    lake.create("customers", "id int")
    lake.create("orders", "id int, customer_id int, amount int", "customer_id")
    lake.insert("customers", "(1), (2)")
    lake.insert("orders", "(2, 1, 7), (1, 2, 10)")
    query = (
        "SELECT c.id, sum(amount) n FROM {customers} c LEFT JOIN {orders} ON c.id = customer_id GROUP BY 1"
    )
    totals = Derived(lake, query, ["customers", "orders"], strategy=RecomputeKeys(["id"]))
    totals.run("full")
    lake.insert("orders", "(3, 1, 5)")
    with lake.without(lake.data_files("orders", "customer_id = 2")):
        run = lake.run(totals.asset)
    assert (run["mode"], run["verdict"], lake.rows("out")) == ("incremental", "fits", [(1, 12), (2, 10)])


def test_a_range_column_needs_no_mapping(lake):
    start(lake, f"(1, 'a', {FIRST}, 10)")
    daily = "SELECT date(ts) day, sum(v) n FROM {t} GROUP BY 1"
    asset = Derived(lake, daily, ["t"], strategy=RecomputeRange("day")).asset
    lake.run(asset)
    lake.insert("t", f"(2, 'a', {SECOND}, 5)")
    with lake.without(lake.data_files("t", "id = 1")):
        run = lake.run(asset)
    assert (run["mode"], lake.rows("out")) == ("incremental", [(JAN[1], 10), (JAN[2], 5)])
    assert run["t/ranges"]["ts"]["lower"].startswith("2026-01-02")


@pytest.mark.parametrize(
    ("strategy", "query", "columns", "right"),
    [
        (RecomputeKeys(["k"]), "SELECT lower(k) k, sum(v) n FROM {t} GROUP BY 1", {}, ("a", 15)),
        (RecomputeRange("day"), NEW_YORK_DAY, {"day": "to_date(ts)"}, (JAN[1], 15)),
    ],
    ids=["lower", "New York"],
)
def test_a_key_that_is_declared_wrongly_is_computed_as_the_query_computes_it(
    lake, strategy, query, columns, right
):
    start(lake)
    asset = Derived(lake, query, ["t"], strategy=strategy, sources={"t": lake.source("t", columns=columns)})
    asset.run("full")
    lake.insert("t", "(2, 'z', TIMESTAMP '2026-03-01 12:00', 1)")
    with lake.without(lake.data_files("t", "id = 1")):
        lake.run(asset.asset)
    lake.insert("t", f"(3, 'A', {SECOND}, 5)")
    asset.run()
    assert right in lake.rows("out")
    lake.sql("DELETE FROM @t WHERE id = 1")
    assert asset.run()["verdict"] == "fits"


def test_a_computed_key_is_not_evaluated_on_rows_that_the_query_drops(lake):
    start(lake, f"(1, '7', {FIRST}, 10), (2, 'x', {FIRST}, 0)")
    query = "SELECT int(k) AS number, sum(v) n FROM {t} WHERE v > 0 GROUP BY 1"
    totals = Derived(lake, query, ["t"], strategy=RecomputeKeys(["number"]), fallback="fail")
    totals.run("full")
    lake.insert("t", f"(3, '07', {FIRST}, 5), (4, 'y', {FIRST}, 0)")
    totals.run()
    assert lake.rows("out") == [(7, 15)]


def test_a_target_that_a_trusted_strategy_made_wrong_is_rebuilt_once_its_query_can_be_read(lake):
    start(lake)
    distinct = sql_function("SELECT DISTINCT k FROM {t}", ["t"])
    trusted, checked = (
        lake.asset("out", AppendRows(), f, {"t": "t"}) for f in (unchecked(distinct), distinct)
    )
    lake.run(trusted)
    lake.insert("t", f"(2, 'a', {FIRST}, 5)")
    assert (lake.run(trusted)["verdict"], lake.rows("out")) == ("unknown", [("a",), ("a",)])
    lake.insert("t", f"(3, 'b', {FIRST}, 5)")
    run = lake.run(checked)
    assert run["mode"] == "full" and "the stored rows differ" in run["reason"]
    lake.insert("t", f"(4, 'b', {FIRST}, 5)")
    assert (lake.run(checked)["mode"], lake.rows("out")) == ("incremental", [("a",), ("b",)])


@pytest.mark.breadth
def test_a_target_that_is_still_right_is_not_rebuilt_and_gains_its_state(lake):
    start(lake, f"(1, 'a', {FIRST}, 10), (2, 'b', {FIRST}, 1)")
    mean, strategy = "SELECT k, avg(v) n FROM {t} GROUP BY k", MergeAggregates(["k"], sum=["n"])
    lake.run(lake.asset("out", strategy, unchecked(sql_function(mean, ["t"])), {"t": "t"}))
    means = Derived(lake, mean, ["t"], strategy=strategy, fallback="fail")
    for value in (20, 60):
        lake.insert("t", f"(3, 'a', {FIRST}, {value})")
        assert means.run()["rows_written"] == 1
    assert lake.rows("out") == [("a", 30), ("b", 1)]


@pytest.mark.parametrize("query", [TOP, "SELECT monotonically_increasing_id() n FROM {t}"])
def test_a_partial_target_whose_query_needs_old_rows_is_refused_whatever_is_declared(lake, query):
    start(lake)
    asset = Derived(
        lake, query, ["t"], strategy=AppendRows(), sources={"t": lake.source("t", deletes="ignore")}
    ).asset
    with pytest.raises(IPSError, match=r"out: .*the sources cannot rebuild the target.*Nothing was written"):
        lake.run(asset)
    assert ips.explain(lake.defs(asset))[0].result == "refused"
    assert lake.access.find(lake.name("out")) is None


@pytest.mark.parametrize("deduplicate", [lambda t: t.distinct(), lambda t: t.dropDuplicates(["id", "ts"])])
def test_dropping_repeats_of_an_event_needs_no_old_rows(lake, deduplicate):
    start(lake)
    strategy, sources = ips.ApplyChanges(["id"], sequence_by="ts"), {"t": lake.source("t", deletes="ignore")}
    asset = lake.asset("out", strategy, deduplicate, sources)
    lake.run(asset)
    lake.sql("DELETE FROM @t")
    lake.insert("t", f"(2, 'b', {FIRST}, 5), (2, 'b', {FIRST}, 5)")
    run = lake.run(asset)
    assert (run["mode"], run["verdict"]) == ("incremental", "fits")
    assert lake.query("SELECT id, v FROM @out") == [(1, 10), (2, 5)]


def test_a_function_that_reads_its_own_target_is_never_rebuilt(lake):
    def unseen(t):
        return t.select("k").distinct().join(lake.frame("out"), "k", "left_anti")

    start(lake)
    lake.create("out", "k string")
    asset = lake.asset("out", AppendRows(), unseen, {"t": "t"})
    lake.run(asset)
    lake.insert("t", f"(2, 'a', {FIRST}, 5), (3, 'b', {FIRST}, 5)")
    assert (lake.run(asset)["verdict"], lake.rows("out")) == ("unknown", [("a",), ("b",)])
    lake.insert("t", f"(4, 'c', {FIRST}, 5)")
    lake.run(lake.asset("out", AppendRows(), lambda t: unseen(t.where("v > 0")), {"t": "t"}))
    assert lake.rows("out") == [("a",), ("b",), ("c",)]


@pytest.mark.parametrize("strategy", [AppendRows(), ips.Auto()])
def test_reading_a_source_by_name_is_an_error_before_any_write(lake, strategy):
    start(lake)
    functions = (
        lambda t: lake.frame("t"),
        lambda t: t.where(f"v >= (SELECT max(v) FROM {lake.catalog.name}.{lake.name('t')})"),
        unchecked(lambda t: t.unionByName(lake.frame("t"))),
    )
    for function in functions:
        with pytest.raises(IPSError, match=r"out: the function reads its source \w+\.t by name.*argument t"):
            lake.run(lake.asset("out", strategy, function, {"t": "t"}))
        assert lake.access.find(lake.name("out")) is None
    baseline = f"SELECT id FROM @t VERSION AS OF {lake.head('t')}"
    lake.run(lake.asset("out", strategy, lambda t: t.join(lake.sql(baseline), "id"), {"t": "t"}))
    assert lake.rows("out") == lake.rows("t")


def test_a_function_whose_query_can_be_read_is_called_once_in_an_incremental_batch(lake):
    start(lake)
    calls = lake.spark.sparkContext.accumulator(0)

    def positive(t):
        calls.add(1)
        return t.where(F.col("v") > 0)

    asset = lake.asset("out", AppendRows(), positive, {"t": "t"})
    lake.run(asset)
    lake.insert("t", f"(2, 'a', {FIRST}, 5)")
    assert (lake.run(asset)["verdict"], calls.value) == ("fits", 2 + 1)


def test_reading_the_query_leaves_no_view_in_the_way_of_the_real_call(lake):
    def through_a_view(t):
        t.createTempView(lake.namespace)
        return t.sparkSession.table(lake.namespace)

    start(lake)
    assert lake.run(lake.asset("out", AppendRows(), through_a_view, {"t": "t"}))["verdict"] == "fits"
    assert lake.rows("out") == lake.rows("t")


@pytest.mark.parametrize(
    ("column", "mode"), [("current_timestamp()", "incremental"), ("input_file_name()", "full")]
)
def test_a_volatile_column_does_not_hide_that_a_query_drops_duplicates(lake, column, mode):
    start(lake)
    function = lambda t: t.selectExpr("id", f"{column} AS loaded").dropDuplicates(["id"])  # noqa: E731
    asset = lake.asset("out", AppendRows(), function, {"t": "t"})
    lake.run(asset)
    lake.insert("t", f"(1, 'b', {FIRST}, 5), (2, 'b', {FIRST}, 5)")
    assert (lake.run(asset)["mode"], lake.query("SELECT id FROM @out")) == (mode, [(1,), (2,)])


def test_lifetime_totals_may_have_a_load_time(lake):
    def totals(t):
        return t.groupBy("k").agg(F.sum("v").alias("n"), F.max(F.current_timestamp()).alias("loaded"))

    start(lake)
    strategy = MergeAggregates(["k"], sum=["n"], max=["loaded"])
    asset = lake.asset("out", strategy, totals, {"t": lake.source("t", deletes="ignore")})
    lake.run(asset)
    lake.sql("DELETE FROM @t")
    lake.insert("t", f"(2, 'a', {FIRST}, 5)")
    assert (lake.run(asset)["verdict"], lake.query("SELECT k, n FROM @out")) == ("fits", [("a", 15)])


def test_a_filter_on_the_row_that_drop_duplicates_picks_follows_a_delete(lake):
    start(lake, f"(1, 'bad', {FIRST}, 1), (1, 'ok', {FIRST}, 1)")
    function = lambda t: t.dropDuplicates(["id", "ts"]).where("k = 'ok'")  # noqa: E731
    asset = Derived(lake, function, strategy=MergeRows(["id"], latest_by="ts"))
    lake.run(asset.asset)
    lake.sql("DELETE FROM @t WHERE k = 'bad'")
    asset.run()
    assert len(lake.rows("out")) == 1


def test_a_run_that_cannot_read_the_query_does_not_take_lifetime_averages_from_their_state(lake):
    start(lake)
    mean, strategy = (
        sql_function("SELECT k, avg(v) n FROM {t} GROUP BY k", ["t"]),
        MergeAggregates(["k"], sum=["n"]),
    )
    sources = {"t": lake.source("t", deletes="ignore")}
    lake.run(readable := lake.asset("out", strategy, mean, sources))
    lake.insert("t", f"(2, 'a', {FIRST}, 20)")
    with pytest.raises(IPSError, match=r"only the derived plan can maintain.*Nothing was changed"):
        lake.run(lake.asset("out", strategy, unchecked(mean), sources))
    lake.run(readable)
    assert lake.rows("out") == [("a", 15)]
