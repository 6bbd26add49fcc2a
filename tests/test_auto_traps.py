"""Queries on which a naive derivation gives wrong rows, fails, or claims more than it can prove."""

import contextlib
import datetime as dt

import pytest
from pyspark.sql import functions as F

from dagster_ips import Auto, Changes
from dagster_ips.errors import DefinitionError, FallbackError, StrategyError
from tests import faults
from tests.breadth import split
from tests.derived import BATCHES, Derived, create_tables
from tests.lake import AS_IF_LARGE, MERGE_ON_READ

LATE_ORDER = "(9, 1, 'z', DATE'2024-01-01', 900, 9)"


def collecting(orders):
    return orders.where(F.col("amount") == orders.agg(F.max("amount")).first()[0])


def swallowing(orders):
    count = 0
    with contextlib.suppress(Exception):
        count = orders.count()
    return orders.select("id", F.lit(count).alias("n"))


def pivoting(orders):
    return orders.groupBy("item").pivot("customer").count().fillna(0)


def checkpointing(orders):
    return orders.localCheckpoint(eager=False)


def mapping_partitions(orders):
    return orders.select("id").mapInPandas(lambda parts: (part.head(100) for part in parts), "id long")


NOT_INCREMENTAL = {
    "collect": (collecting, "runs an action"),
    "swallowed": (swallowing, "runs an action"),
    "pivot": (pivoting, "runs an action"),
    "checkpoint": (checkpointing, "runs an action"),
    "unknown operator": (mapping_partitions, "MapInPandas"),
    "chance in a filter": ("SELECT id FROM {orders} WHERE rand() < id", "filter uses rand()"),
    "chance as a join key": (
        "SELECT a.id FROM (SELECT id, int(rand()) + id r FROM {orders}) a JOIN {orders} b ON r = b.id",
        "join uses rand()",
    ),
    "position": ("SELECT id, least(monotonically_increasing_id(), 0) n FROM {orders}", "other rows"),
}


@pytest.mark.breadth
@pytest.mark.parametrize("name", split(NOT_INCREMENTAL, "collect", "unknown operator", "chance in a filter"))
def test_what_cannot_be_proved_is_a_full_refresh_with_its_reason(lake, name):
    query, reason = NOT_INCREMENTAL[name]
    derived = Derived(lake, query)
    create_tables(lake, derived.names)
    derived.run("full")
    lake.insert("orders", LATE_ORDER)
    run = derived.run("full")
    assert reason in run["reason"] and reason in run["explain"]
    assert lake.run(derived.asset)["mode"] == "noop"


def test_a_table_that_is_read_by_name_is_not_assumed_unchanged(lake):
    create_tables(lake, ["orders", "items"])
    derived = Derived(lake, lambda orders: orders.join(lake.frame("items"), "item"), fallback="fail")
    derived.run("full")
    lake.insert("orders", LATE_ORDER)
    with pytest.raises(FallbackError, match=r"items, which is not one of its arguments.*source or a lookup"):
        lake.run(derived.asset)


def test_time_and_chance_may_fill_a_column_and_are_not_frozen_while_a_run_lingers(lake):
    def stamped(orders):
        return orders.select("id", "n", F.current_timestamp().alias("at"), F.expr("uuid()").alias("uuid"))

    create_tables(lake, ["orders"])
    asset = lake.asset("out", Auto("incremental"), stamped, {"orders": "orders"}, linger_seconds=0.2)
    with faults.at("published", lambda: lake.sql("UPDATE @orders SET n = 99 WHERE id = 1")):
        assert lake.run(asset).modes == ["full", "incremental", "noop"]
    rows = {row.id: row for row in lake.frame("out").collect()}
    assert (lake.frame("out").count(), len({row.uuid for row in rows.values()}), rows[1].n) == (6, 6, 99)
    assert len({rows[i].at for i in range(2, 7)}) == 1 and rows[1].at > rows[2].at


@pytest.mark.breadth
def test_a_join_on_a_choice_among_ties_leaves_no_trace_of_an_earlier_choice(lake):
    def any_per_item(orders, customers):
        return orders.dropDuplicates(["item"]).join(customers, "customer").select("item", "id", "region")

    lake.create("orders", "item string, id int, customer int", properties=MERGE_ON_READ)
    lake.create("customers", "customer int, region string")
    lake.insert("customers", "(1, 'old'), (2, 'old'), (3, 'old')")
    for customer in (1, 2, 3):
        lake.insert("orders", f"('a', {customer}, {customer})")
    derived = Derived(lake, any_per_item)
    lake.run(derived.asset)
    ((_, chosen, _),) = lake.rows("out")
    # The same rows in another order, so that computing the old side again would choose another.
    lake.sql(f"INSERT OVERWRITE @orders SELECT * FROM @orders ORDER BY id = {chosen}")
    lake.run(derived.asset)
    lake.sql("UPDATE @customers SET region = 'new'")
    assert lake.run(derived.asset)["mode"] == "incremental"
    assert lake.rows("out") == [("a", chosen, "new")]
    lake.sql(f"DELETE FROM @orders WHERE id = {chosen}")
    assert lake.run(derived.asset)["mode"] == "incremental"
    assert [row[1] != chosen for row in lake.rows("out")] == [True]


def test_a_sum_of_doubles_is_recomputed_and_not_subtracted(lake):
    lake.create("t", "k int, x double")
    lake.insert("t", "(1, 1e20), (1, 1), (2, double('inf')), (2, 2)")
    query = "SELECT s, count(*) n FROM (SELECT k, sum(x) s FROM {t} GROUP BY k) GROUP BY s"
    derived = Derived(lake, query, ["t"])
    derived.run("full")
    lake.sql("DELETE FROM @t WHERE x > 2")
    derived.run()
    assert lake.rows("out") == [(1.0, 1), (2.0, 1)]


@pytest.mark.parametrize("keys", split([["who"], []]))
def test_a_late_row_merges_two_sessions(lake, keys):
    def sessions(t):
        counts = t.groupBy(*keys, F.session_window("ts", "10 minutes")).count()
        return counts.select(*keys, "session_window.start", "count")

    lake.create("t", "who int, ts timestamp")
    lake.insert("t", "(1, TIMESTAMP'2026-01-01 00:00'), (1, TIMESTAMP'2026-01-01 00:15')")
    derived = Derived(lake, sessions)
    derived.run("full")
    lake.insert("t", "(1, TIMESTAMP'2026-01-01 00:08')")
    derived.run()
    assert [row[-1] for row in lake.rows("out")] == [3]
    lake.sql("DELETE FROM @t WHERE minute(ts) = 8")
    derived.run()
    assert [row[-1] for row in lake.rows("out")] == [1, 1]


LOOSE_KEYS = {
    "float": "SELECT x, count(*) n, max(id) top FROM {t} GROUP BY x",
    "float join": "SELECT a.id, b.id other FROM {t} a JOIN {t} b ON a.x <=> b.x",
    "float window": "SELECT id, string(x) text, count(*) OVER (PARTITION BY x) n FROM {t}",
    "collated": "SELECT count(*) n, max(id) top FROM {t} GROUP BY collate(s, 'UTF8_LCASE')",
    "two collations": "SELECT id, length(a || b) n "
    "FROM (SELECT id, collate(s, 'UTF8_LCASE') a, collate(s, 'UNICODE') b FROM {t})",
    "collated join": "SELECT a.id, b.id other FROM {t} a JOIN {t} b ON collate(a.s, 'UTF8_LCASE') = b.s",
    "only a map": "SELECT map(s, x) m FROM {t} WHERE s IS NOT NULL AND x = 1",
    "not in": "SELECT id FROM {t} WHERE id NOT IN (SELECT IF(s = 'A', NULL, 1) FROM {t})",
}


@pytest.mark.parametrize("name", split(LOOSE_KEYS, "float join", "collated"))
def test_keys_that_spark_compares_loosely(lake, name):
    lake.tune(**AS_IF_LARGE, small_table_rows=0)
    lake.create("t", "id int, x double, s string")
    lake.insert("t", "(1, 0, 'a'), (2, double('NaN'), 'b'), (3, NULL, NULL), (4, 1, 'c')")
    derived = Derived(lake, LOOSE_KEYS[name], ["t"])
    derived.run("full")
    lake.insert("t", "(5, double('-0.0'), 'A'), (6, double('NaN'), NULL), (7, NULL, 'B'), (8, 1, 'd')")
    derived.run()
    lake.sql("DELETE FROM @t WHERE id IN (2, 4, 5)")
    derived.run()


def test_rows_that_never_coexisted_raise_no_error(lake):
    for table, value in (("a", 1), ("b", 2)):
        lake.create(table, "k int, v int")
        lake.insert(table, f"(1, {value})")
    derived = Derived(lake, "SELECT k, 1 / (a.v - b.v) r FROM {a} a JOIN {b} b USING (k)", ["a", "b"])
    derived.run("full")
    lake.sql("UPDATE @a SET v = 2")
    lake.sql("UPDATE @b SET v = 1")
    with lake.setting("spark.sql.ansi.enabled", "true"):
        derived.run()


def test_a_key_that_fails_only_on_rows_which_the_query_drops_does_not_fail_the_asset(lake):
    lake.tune(small_table_rows=0)
    lake.create("a", "k int, text string")
    lake.create("b", "k int")
    lake.insert("a", "(1, '1'), (2, 'no number')")
    lake.insert("b", "(1)")
    query = "SELECT int(text) n, count(DISTINCT k) m FROM {a} JOIN {b} USING (k) GROUP BY 1"
    derived = Derived(lake, query, ["a", "b"])
    derived.run("full")
    lake.insert("a", "(1, '2')")
    lake.run(derived.asset)
    assert lake.rows("out") == [(1, 1), (2, 1)]


def test_the_old_side_is_read_with_todays_schema_and_may_have_expired(lake):
    create_tables(lake, ["orders", "customers"])
    query = "SELECT id, n, region FROM {orders} LEFT JOIN {customers} USING (customer)"
    derived = Derived(lake, query, sources={"customers": lake.source("customers", pin=False)})
    derived.run("full")
    lake.sql("ALTER TABLE @orders ADD COLUMN note string FIRST")
    lake.sql("ALTER TABLE @orders DROP COLUMN amount")
    lake.sql("ALTER TABLE @customers RENAME COLUMN since TO joined")
    lake.sql("UPDATE @customers SET region = 'w' WHERE customer = 1")
    derived.run()
    lake.sql("UPDATE @customers SET region = 'e' WHERE customer = 1")
    lake.expire("customers")
    assert "expired" in derived.run("full")["reason"]


@pytest.mark.breadth
def test_more_keys_than_can_be_broadcast_or_collected(lake):
    lake.tune(
        **AS_IF_LARGE, small_table_rows=0, max_broadcast_bytes=0, max_key_groups=1, max_position_deletes=0
    )
    create_tables(lake)
    query = (
        "SELECT region, item, count(DISTINCT id) n, max(price) p FROM {orders} "
        "JOIN {customers} USING (customer) LEFT JOIN {items} USING (item) GROUP BY 1, 2"
    )
    derived = Derived(lake, query)
    derived.run("full")
    derived.apply(statement for batch in BATCHES for statement in batch)
    derived.run()


@pytest.mark.breadth
def test_spark_jobs_grow_no_faster_than_the_number_of_joins(lake):
    lake.tune(small_table_rows=0)
    lake.create("t", "k int, v int")
    lake.insert("t", "(1, 1), (2, 2)")

    def jobs(joins):
        query = "SELECT t0.k FROM {t} t0 " + " ".join(
            f"JOIN {{t}} t{i + 1} ON t{i}.v = t{i + 1}.k" for i in range(joins)
        )
        derived = Derived(lake, query, ["t"], table=f"out{joins}")
        derived.run("full")
        lake.insert("t", f"({joins + 10}, {joins + 10})")
        return lake.count_jobs(lambda: lake.run(derived.asset))

    assert jobs(6) <= 2.5 * jobs(3)


def test_a_partial_target_keeps_what_its_source_has_dropped(lake):
    create_tables(lake, ["orders"])
    sources = {"orders": lake.source("orders", deletes="ignore")}
    derived = Derived(
        lake, "SELECT item, avg(n) n FROM {orders} WHERE item = 'a' GROUP BY 1", sources=sources
    )
    derived.run("full")
    lake.sql("DELETE FROM @orders")
    lake.insert("orders", "(9, 1, 'a', NULL, 1, 12)")
    assert lake.run(derived.asset)["mode"] == "incremental"
    assert lake.rows("out") == [("a", 6.0)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT item, count(DISTINCT n) n FROM {orders} GROUP BY 1",
        "SELECT id, price FROM {orders} JOIN {items} USING (item)",
        "SELECT id FROM {orders} WHERE day < current_date()",
    ],
)
@pytest.mark.parametrize("option", [{"deletes": "ignore"}, {"start": "latest"}])
def test_a_partial_target_refuses_a_plan_that_reads_old_rows(lake, query, option):
    derived = Derived(lake, query, sources={"orders": lake.source("orders", **option)})
    create_tables(lake, derived.names)
    with pytest.raises(StrategyError, match=r"out: .*cannot rebuild the target.*Nothing was written"):
        lake.run(derived.asset)
    assert lake.access.find(lake.name("out")) is None


@pytest.mark.breadth
def test_a_changed_lookup_above_an_aggregate_leaves_no_stale_row(lake):
    create_tables(lake, ["orders", "items"])
    query = "SELECT * FROM (SELECT item, sum(n) n FROM {orders} GROUP BY 1) JOIN {items} USING (item)"
    derived = Derived(lake, query, lookups={"items": lake.source("items")})
    derived.run("full")
    lake.insert("orders", "(9, 1, 'a', NULL, 1, 12)")
    derived.run()
    lake.sql("UPDATE @items SET price = 7")
    lake.insert("orders", "(10, 1, 'a', NULL, 1, 12)")
    assert lake.run(derived.asset)["mode"] == "incremental"
    # Only the key that changed is recomputed, so only it takes the new price.
    assert lake.query("SELECT item, n, price FROM @out") == [("a", 30, 7), ("b", 2, 2)]


def test_a_function_that_takes_changes_needs_a_declared_strategy(lake):
    def ranged(orders: Changes):
        return orders.rows.where(F.col("day") > dt.date(2024, 1, 1))

    with pytest.raises(DefinitionError, match=r"Changes.*strategy"):
        lake.asset("out", Auto(), ranged, {"orders": "orders"})


def test_the_latest_row_by_a_computed_key_is_kept_under_constraint_propagation(lake):
    ranked = "SELECT *, row_number() OVER (PARTITION BY d, k ORDER BY v DESC, s DESC) n FROM"
    rows = "(SELECT day(d) k, s, d, v, 1D x FROM {t})"
    derived = Derived(lake, f"SELECT k, s, d, v, x FROM ({ranked} {rows}) WHERE n = 1", ["t"])
    lake.create("t", "k int, s string, d date, v decimal(12,2)")
    lake.insert("t", ", ".join(f"({k}, 'a', DATE '2026-01-0{k}', 1)" for k in (1, 2, 3)))
    derived.run("full")
    lake.sql("DELETE FROM @t WHERE k = 2")
    lake.sql("UPDATE @t SET v = 3 WHERE k = 1")
    with lake.setting("spark.sql.constraintPropagation.enabled", "true"):
        derived.run()


def test_a_join_key_is_not_computed_for_a_new_row_that_a_filter_drops(lake):
    def joined(codes, names):
        numbers = codes.where(F.col("code").rlike("^[0-9]+$")).withColumn("n", F.col("code").cast("int"))
        return numbers.join(names, "n")

    lake.tune(**AS_IF_LARGE, small_table_rows=0)
    lake.create("codes", "code string")
    lake.create("names", "n int, name string")
    lake.insert("codes", "('1'), ('x')")
    lake.insert("names", "(1, 'a'), (2, 'b')")
    asset = lake.asset("out", Auto("incremental"), joined, {"codes": "codes", "names": "names"})
    lake.run(asset)
    lake.insert("codes", "('2'), ('y')")
    run = lake.run(asset)
    assert run["mode"] == "incremental", run["reason"]
    assert lake.rows("out") == [(1, "1", "a"), (2, "2", "b")]
