"""`Auto` reads what the change needs: each test takes the other files away. And it weighs each batch."""

import pytest
from pyspark.sql import functions as F

from dagster_ips import Auto, ChangeRange
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import profile
from dagster_ips.spark.tuning import Tuning
from tests.breadth import split
from tests.derived import Derived, record_costs
from tests.lake import AS_IF_LARGE, MERGE_ON_READ, ordered

STAR = "{sales} JOIN {shops} USING (shop) JOIN {towns} USING (town)"


@pytest.fixture
def star(lake):
    """Shop i is in town i, and has its sales in files of its own, one for each day."""
    lake.create("sales", "id int, shop int, day date, n int", "shop, day", MERGE_ON_READ)
    lake.create("shops", "shop int, town int", "shop", MERGE_ON_READ)
    lake.create("towns", "town int, name string", "town", MERGE_ON_READ)
    lake.sql("INSERT INTO @sales SELECT id, id % 3, DATE'2026-01-01' + int(id % 4) * 10, id FROM range(24)")
    lake.sql("INSERT INTO @shops SELECT id, id FROM range(3)")
    lake.sql("INSERT INTO @towns SELECT id, string(id) FROM range(3)")

    def built(query, **options):
        names = [name for name in ("sales", "shops", "towns") if f"{{{name}}}" in query]
        derived = Derived(lake, query, names, **options)
        derived.run("full")
        return derived

    return built


@pytest.fixture
def generated_code(lake):
    """The tests' session interprets its plans, which is slow over millions of rows."""
    with (
        lake.setting("spark.sql.codegen.wholeStage", "true"),
        lake.setting("spark.sql.codegen.factoryMode", "FALLBACK"),
    ):
        yield


def run_without(derived, files):
    with derived.lake.without(files):
        run = derived.lake.run(derived.asset)
    assert run["mode"] == "incremental", run["reason"]
    derived.require_equal()
    return run


@pytest.mark.breadth
@pytest.mark.parametrize("measures", split(["sum(n) s, count(*) m", "avg(n) a", "sum(n) / count(*) r"]))
def test_an_aggregate_over_a_join_reads_no_old_fact_when_only_facts_change(lake, star, measures):
    derived = star(f"SELECT name, {measures} FROM {STAR} GROUP BY name")
    old = lake.data_files("sales")
    lake.insert("sales", "(100, 1, DATE'2026-01-01', 5)")
    assert run_without(derived, old)["sales/rows_read"] == 1
    untouched = lake.data_files("sales", "shop != 2 OR day > DATE'2026-01-01'")
    lake.sql("UPDATE @sales SET n = 0 WHERE id = 8")
    run_without(derived, untouched)


@pytest.mark.breadth
def test_keys_skip_files_across_two_joins_in_both_directions(lake, star):
    derived = star(f"SELECT shop, id, name FROM {STAR}", partition_by=["shop"])
    others = [file for table in ("sales", "shops", "out") for file in lake.data_files(table, "shop != 1")]
    others += lake.data_files("towns", "town != 1")
    lake.sql("UPDATE @towns SET name = 'new' WHERE town = 1")
    run_without(derived, others)
    lake.insert("sales", "(100, 1, DATE'2026-01-01', 5)")
    run_without(derived, others)


@pytest.mark.parametrize("first", split([0, -50_000]))
def test_one_old_id_among_many_new_ones_reads_no_file_between_them(lake, first):
    for table in ("orders", "items"):
        lake.create(table, "id long, n int")
    for start in range(first, first + 90_000, 30_000):
        lake.sql(f"INSERT INTO @orders SELECT id, 1 FROM range({start}, {start + 30_000}, 1, 1)")
        if start == first:
            ends = set(lake.data_files("orders"))
        elif start == first + 30_000:
            between = set(lake.data_files("orders")) - ends
    derived = Derived(
        lake, "SELECT id, o.n + i.n AS n FROM {orders} o JOIN {items} i USING (id)", ["orders", "items"]
    )
    lake.insert("items", f"({first + 1}, 1)")
    derived.run("full")
    lake.sql(
        f"INSERT INTO @items SELECT id, 1 FROM range({first + 87_000}, {first + 90_000}) "
        f"UNION ALL VALUES ({first}, 1), (NULL, 1)"
    )
    assert run_without(derived, between)["rows_written"] == 3001


def test_the_intervals_of_many_ids_hold_the_extreme_ones_and_are_one_where_ids_are_scattered(spark):
    least, most = -(2**63), 2**63 - 1
    ends = spark.createDataFrame([(least,), (most,), (most - 1,), (0,), (None,)], "_ips_key_0 long")
    assert profile(ends, Tuning()).ranges == (ChangeRange(((least, least), (0, 0), (most - 1, most)), True),)
    scattered = profile(spark.range(0, 10**9, 10**5).toDF("_ips_key_0"), Tuning())
    assert (scattered.count, scattered.ranges) == (10_000, (ChangeRange(((0, 10**9 - 10**5),)),))


def test_a_recomputed_group_reaches_the_facts_through_a_dimension(lake, star):
    derived = star(f"SELECT town, median(n) m FROM {STAR} GROUP BY town")
    lake.insert("sales", "(100, 1, DATE'2026-01-01', 500)")
    run_without(derived, lake.data_files("sales", "shop != 1"))


def test_a_range_frame_reads_only_its_margins(lake, star):
    frame = "PARTITION BY shop ORDER BY day RANGE 10 PRECEDING"
    derived = star(f"SELECT id, shop, day, sum(n) OVER ({frame}) s FROM {{sales}}")
    lake.insert("sales", "(100, 1, DATE'2026-01-01', 500)")
    run_without(derived, lake.data_files("sales", "shop != 1 OR day > DATE'2026-01-11'"))


def test_an_unchanged_scalar_subquery_and_an_unused_column_cause_no_work(lake, star):
    derived = star("SELECT id FROM {sales} WHERE shop < (SELECT max(shop) FROM {shops})")
    lake.insert("shops", "(0, 7)")
    lake.sql("UPDATE @shops SET town = 9 WHERE shop = 2")
    assert run_without(derived, lake.data_files("sales"))["rows_written"] == 0


def test_the_latest_row_of_each_key_reads_no_old_row_until_a_key_loses_its_latest(lake, star):
    ranked = "SELECT *, row_number() OVER (PARTITION BY shop ORDER BY day DESC, id DESC) r FROM {sales}"
    derived = star(f"SELECT * FROM ({ranked}) WHERE r = 1")
    old = lake.data_files("sales")
    lake.insert("sales", "(100, 0, DATE'2026-01-01', 1), (101, 1, DATE'2026-03-01', 1), (102, 7, NULL, 1)")
    assert "MergeRows(['shop'], latest_by=['day', 'id'])" in run_without(derived, old)["explain"]
    lake.sql("DELETE FROM @sales WHERE id = 101")
    run_without(derived, lake.data_files("sales", "shop != 1"))


def test_a_top_ten_is_finished_from_its_state(lake, star):
    derived = star("SELECT shop, sum(n) n FROM {sales} GROUP BY shop ORDER BY n DESC LIMIT 2")
    old = lake.data_files("sales")
    lake.insert("sales", "(100, 0, DATE'2026-01-01', 500)")
    run_without(derived, old)


@pytest.mark.parametrize(
    ("options", "mode"),
    split(
        [
            ({"strategy": Auto()}, "full"),
            ({"strategy": Auto("incremental")}, "incremental"),
            ({"strategy": Auto(), "fallback": "fail"}, "incremental"),
        ]
    ),
)
def test_a_batch_that_changes_most_rows_is_full_unless_that_is_ruled_out(lake, options, mode):
    lake.create("t", "id long, n long")
    lake.sql("INSERT INTO @t SELECT id, id FROM range(5000)")
    derived = Derived(lake, "SELECT id, n + 1 AS n FROM {t}", ["t"], **options)
    derived.run("full")
    lake.insert("t", "(-1, 0)")
    derived.run()
    lake.sql("UPDATE @t SET n = n + 1")
    derived.run(mode)


@pytest.mark.breadth
def test_a_few_rows_that_rewrite_many_large_files_make_a_full_refresh_before_any_is_compared(
    lake, generated_code
):
    lake.create("t", "id long, n long")
    lake.sql("INSERT INTO @t SELECT id, 1 FROM range(0, 3000000, 1, 10)")
    derived = Derived(lake, "SELECT id % 3 AS k, sum(n) AS n FROM {t} GROUP BY 1", ["t"], strategy=Auto())
    derived.run("full")
    record_costs(lake, refresh_seconds=1.0)
    rewritten = lake.data_files("t", "id IN (1000000, 2000000, 2900000)")
    lake.sql("DELETE FROM @t WHERE id IN (1000000, 2000000, 2900000)")
    with lake.without(rewritten):
        assert "an incremental batch is estimated at" in derived.run("full")["reason"]


@pytest.mark.breadth
def test_rewritten_files_of_a_source_that_the_query_does_not_read_cost_nothing(lake, generated_code):
    for table, rows in {"t": 10, "unused": 3_000_000}.items():
        lake.create(table, "id long")
        lake.sql(f"INSERT INTO @{table} SELECT id FROM range(0, {rows}, 1, 10)")
    derived = Derived(lake, lambda t, unused: t.groupBy(t.id % 3).count().toDF("k", "n"), strategy=Auto())
    derived.run("full")
    record_costs(lake, refresh_seconds=2.0)
    lake.insert("t", "(10)")
    lake.sql("DELETE FROM @unused WHERE id IN (1000000, 2000000, 2900000)")
    assert run_without(derived, lake.data_files("unused"))["rows_written"] == 1


def test_the_partitions_of_a_change_do_not_double_with_each_join(spark):
    change = Delta(spark.range(3), spark.range(1))
    for _ in range(6):
        change = change.materialized()
    assert change.added.rdd.getNumPartitions() <= 3 * spark.sparkContext.defaultParallelism
    assert [side.count() for side in change.sides] == [3, 1]


def test_an_expensive_filter_sees_only_the_rows_of_the_changed_keys(lake):
    calls = lake.spark.sparkContext.accumulator(0)

    @F.udf("boolean")
    def is_wanted(note):
        calls.add(1)
        return note != "3"

    def joined(shops, sales):
        return shops.join(sales.where(is_wanted("note") & (F.col("day") == 1)), "shop")

    lake.create("shops", "shop int")
    lake.create("sales", "shop int, day int, note string", "day")
    lake.sql("INSERT INTO @sales SELECT id DIV 4, id % 2, string(id) FROM range(400)")
    lake.insert("shops", "(50)")
    asset = lake.asset("out", Auto("incremental"), joined, {"shops": "shops", "sales": "sales"})
    lake.run(asset)
    lake.insert("shops", "(0), (99)")
    lake.tune(**AS_IF_LARGE, small_table_rows=0)
    before = calls.value
    with lake.without(lake.data_files("sales", "day = 0")):
        assert lake.run(asset)["mode"] == "incremental"
    assert calls.value - before == 4
    assert lake.rows("out") == ordered(
        [(0, 1, "1"), (50, 1, "201"), (50, 1, "203"), (99, 1, "397"), (99, 1, "399")]
    )
