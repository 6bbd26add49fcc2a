"""A small change runs through joins and aggregates as one plan, with a weight on each row."""

import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.spark import local_rows
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.rows import materialize, plan_text
from tests.breadth import split
from tests.derived import Derived
from tests.lake import AS_IF_LARGE, MERGE_ON_READ, ordered


@pytest.mark.parametrize(
    "query",
    split(
        [
            "SELECT k, sum(6 DIV (a.n - b.n)) s, min(a.n) m FROM {a} a JOIN {b} b USING (k) GROUP BY k",
            "SELECT k, 6 DIV (a.n - b.n) AS s FROM {a} a JOIN {b} b USING (k)",
            "SELECT a.k, b.n FROM {a} a JOIN {b} b ON a.k = b.k AND 6 DIV (a.n - b.n) != 0",
        ]
    ),
)
@pytest.mark.parametrize("tuning", split([{}, AS_IF_LARGE]))
def test_no_expression_sees_an_old_row_joined_to_a_new_one(lake, ansi, query, tuning):
    """The removed row of `a` and the added row of `b` both have n = 5, and would divide by zero."""
    lake.tune(**tuning)
    for table, rows in {"a": "(1, 5), (1, 8), (2, 7)", "b": "(1, 2), (2, 1), (2, 1)"}.items():
        lake.create(table, "k int, n int", properties=MERGE_ON_READ)
        lake.insert(table, rows)
    derived = Derived(lake, query, ["a", "b"])
    derived.run("full")
    before = derived.stored
    lake.sql("UPDATE @a SET n = 2 WHERE n = 5")
    lake.sql("UPDATE @b SET n = 5 WHERE n = 2")
    derived.run()
    assert derived.stored != before


@pytest.mark.breadth
def test_many_removed_rows_are_not_paired_with_many_added_rows_of_the_same_key(lake, monkeypatch):
    lake.create("a", "k int, x bigint")
    lake.create("b", "k int, y bigint")
    lake.sql("INSERT INTO @a SELECT IF(id < 500, 0, 1), id FROM range(0, 501, 1, 1)")
    lake.insert("b", "(1, 1)")
    derived = Derived(lake, "SELECT k, sum(x * y) s FROM {a} JOIN {b} USING (k) GROUP BY k", ["a", "b"])
    derived.run("full")
    lake.sql("DELETE FROM @a WHERE k = 0")
    lake.sql("INSERT INTO @b SELECT 0, id FROM range(0, 500, 1, 1)")
    netted, net = [], Delta.net
    monkeypatch.setattr(Delta, "net", lambda self: netted.append(self.weighted().count()) or net(self))
    derived.run()
    assert 0 < max(netted) <= 1001


@pytest.mark.breadth
def test_after_an_accepted_edit_the_new_filter_sees_no_removed_row(lake, ansi):
    lake.create("t", "id int, k string, v string")
    lake.insert("t", "(1, 'a', '30'), (2, 'a', 'bad'), (3, 'b', '1')")
    query = "SELECT k, count(*) n FROM {{t}} WHERE {} GROUP BY k"
    Derived(lake, query.format("v != ''"), ["t"]).run("full")
    edited = Derived(lake, query.format("CAST(v AS INT) > 0"), ["t"])
    ips.reset(lake.defs(edited.asset), to="current")
    lake.sql("UPDATE @t SET v = '5' WHERE id = 2")
    edited.run()


@pytest.mark.parametrize("distinct", split([3, 30]))
def test_many_copies_of_a_few_rows_are_not_small_enough_to_broadcast(spark, distinct):
    rows = spark.range(0, 6000, 1, 2).selectExpr(f"id % {distinct} AS k")
    with local_rows.keeping(10):
        removed = Delta(rows.limit(0), rows).net().removed
    assert removed.count() == 6000
    assert removed._jdf.queryExecution().optimizedPlan().stats().sizeInBytes() > 1 << 30


def test_a_checkpoint_with_too_many_rows_for_the_driver_is_grouped_with_no_shuffle_and_broadcast(spark):
    overestimated = spark.range(0, 10**6, 1, 4).where("id < 100")
    with local_rows.keeping(10):
        rows = materialize(overestimated)
    assert not local_rows.is_local(rows) and local_rows.is_small(rows)
    assert "Exchange" not in plan_text(rows.groupBy(F.col("id") % 3).count())
    assert 100 * 8 <= rows._jdf.queryExecution().optimizedPlan().stats().sizeInBytes() < 100_000
    assert ordered(rows.collect()) == ordered(spark.range(100).collect())
