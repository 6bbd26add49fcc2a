"""Each operator under `Auto`, with all its sources changing in one batch."""

from contextlib import closing
from uuid import uuid4

import pytest
from pyspark.sql import Window, functions as F

from tests.breadth import split
from tests.derived import BATCHES, Derived
from tests.lake import AS_IF_LARGE, Lake
from tests.recorded import RecordedHistory

JOINED = "{orders} o JOIN {customers} c ON o.customer = c.customer"


def _joined(how):
    return f"SELECT o.id, o.amount, c.region FROM {JOINED.replace('JOIN', f'{how} JOIN')}"


def with_udfs(orders):
    doubled = F.udf(lambda n: n and 2 * n, "int")
    return orders.select("id", doubled("n").alias("n")).where(doubled("n") > 4)


def grouped_in_pandas(orders):
    def share(rows):
        return rows.assign(n=rows.n / rows.n.sum())[["id", "n"]]

    return orders.groupBy("customer").applyInPandas(share, "id long, n double")


def cogrouped(orders, customers):
    def count(left, right):
        return left.assign(n=len(right))[["id", "n"]]

    groups = orders.groupBy("customer").cogroup(customers.groupBy("customer"))
    return groups.applyInPandas(count, "id long, n int")


def moving_sum(orders):
    days = Window.partitionBy("item").orderBy(F.unix_date("day")).rangeBetween(-2, 0)
    return orders.select("id", "item", "day", F.sum("amount").over(days).alias("total"))


def last_day(orders):
    seconds = Window.orderBy(F.col("at").cast("long")).rangeBetween(-86400, 0)
    return orders.select("id", "n", F.to_timestamp("day").alias("at")).withColumn(
        "n", F.sum("n").over(seconds)
    )


def pivoted(orders):
    return orders.groupBy("customer").pivot("item", ["a", "b"]).sum("n")


def self_joined(orders):
    return orders.join(orders.groupBy("item").agg(F.max("n").alias("most")), "item")


# The query, and the number of state tables that it needs.
QUERIES = {
    "filter": ("SELECT id, upper(item) AS item FROM {orders} WHERE amount > 10", 0),
    "explode": ("SELECT item, tag FROM {items} LATERAL VIEW OUTER explode(tags) AS tag", 0),
    "udf": (with_udfs, 0),
    "union all": ("SELECT customer FROM {orders} UNION ALL SELECT customer FROM {customers}", 0),
    "union": ("SELECT customer FROM {orders} UNION SELECT customer FROM {customers}", 0),
    "intersect": ("SELECT customer FROM {orders} INTERSECT SELECT customer FROM {customers}", 0),
    "except all": ("SELECT customer FROM {orders} EXCEPT ALL SELECT customer FROM {customers}", 1),
    "inner join": (_joined("INNER"), 0),
    "left join": (_joined("LEFT"), 0),
    "right join": (_joined("RIGHT"), 0),
    "full join": (_joined("FULL"), 0),
    "range join": ("SELECT id, region FROM {orders} JOIN {customers} ON day < since", 0),
    "two keys": (f"SELECT id, region, price FROM {JOINED} LEFT JOIN {{items}} i ON i.item = o.item", 0),
    "self join": (self_joined, 1),
    "exists": (
        "SELECT * FROM {customers} c WHERE EXISTS (SELECT 1 FROM {orders} o WHERE o.customer = c.customer)",
        0,
    ),
    "in or": ("SELECT id FROM {orders} WHERE n > 4 OR item IN (SELECT item FROM {items} WHERE price < 5)", 0),
    "not in": ("SELECT * FROM {customers} WHERE customer NOT IN (SELECT customer FROM {orders})", 0),
    "distinct": ("SELECT DISTINCT customer, item FROM {orders}", 0),
    "sums": (f"SELECT region, sum(amount) s, count(*) n, min(day) lo, max(n) hi FROM {JOINED} GROUP BY 1", 0),
    "average": (f"SELECT region, avg(amount) a, avg(n) b FROM {JOINED} GROUP BY 1", 1),
    "having": ("SELECT item FROM {orders} GROUP BY item HAVING sum(amount) > 45", 1),
    "count distinct": ("SELECT item, count(DISTINCT customer) n, median(n) m FROM {orders} GROUP BY item", 0),
    "rollup": ("SELECT item, customer, sum(n) n FROM {orders} GROUP BY ROLLUP (item, customer)", 1),
    "pivot": (pivoted, 1),
    "aggregate twice": (
        "SELECT n, count(*) m FROM (SELECT count(*) n FROM {orders} GROUP BY item) GROUP BY n",
        1,
    ),
    "no keys": ("SELECT count(*) n, avg(amount) a, max(day) d FROM {orders}", 1),
    "no keys, no rows": ("SELECT count(*) n, avg(amount) a FROM {orders} WHERE id = 7", 1),
    "no keys, distinct": ("SELECT count(DISTINCT customer) n FROM {orders}", 1),
    "window": ("SELECT id, customer, rank() OVER (PARTITION BY customer ORDER BY amount) r FROM {orders}", 0),
    "latest": (
        "SELECT customer, id FROM (SELECT *, row_number() OVER (PARTITION BY customer ORDER BY id DESC) r "
        "FROM {orders}) WHERE r = 1",
        0,
    ),
    "range frame": (
        "SELECT id, item, day, sum(n) OVER (PARTITION BY item ORDER BY day RANGE 2 PRECEDING) s "
        "FROM {orders}",
        0,
    ),
    "range frame in days": (moving_sum, 0),
    "range frame in seconds": (last_day, 0),
    "no partition": ("SELECT id, sum(n) OVER (ORDER BY id) s FROM {orders}", 1),
    "top": (f"SELECT region, sum(amount) s FROM {JOINED} GROUP BY 1 ORDER BY s DESC, 1 LIMIT 2", 1),
    "scalar subquery": ("SELECT id FROM {orders} WHERE n < (SELECT max(price) FROM {items})", 1),
    "correlated": ("SELECT id, (SELECT count(*) FROM {items} i WHERE i.item = o.item) n FROM {orders} o", 1),
    "constant rows": (
        "SELECT id, v FROM {orders} JOIN (VALUES ('a', 1), ('b', 2)) t(item, v) USING (item)",
        0,
    ),
    "applyInPandas": (grouped_in_pandas, 0),
    "cogroup": (cogrouped, 0),
}
# One query for each way of maintaining a result.
CORE = [
    "filter",
    "except all",
    "full join",
    "two keys",
    "exists",
    "sums",
    "average",
    "count distinct",
    "latest",
    "range frame",
    "top",
    "applyInPandas",
]


@pytest.fixture(scope="module")
def history(spark, catalog):
    with closing(Lake(spark, catalog, f"recorded_{uuid4().hex[:10]}")) as lake:
        return RecordedHistory(lake, BATCHES)


@pytest.mark.parametrize("name", split(QUERIES, *CORE))
def test_operator_follows_appends_updates_deletes_and_a_rollback(lake, history, name):
    query, states = QUERIES[name]
    derived = Derived(lake, query)
    history.replay(lake, derived.names, batches=0)
    first = {table: lake.head(table) for table in derived.names}
    derived.run("full")
    results = [derived.stored]
    for batches in range(1, len(BATCHES) + 1):
        history.replay(lake, derived.names, batches)
        derived.run()
        results.append(derived.stored)
    lake.tune(**AS_IF_LARGE, small_table_rows=0)
    for table, snapshot in first.items():
        lake.rollback(table, snapshot)
    derived.run()
    assert any(rows != results[0] for rows in results)
    assert len(derived.state_tables()) == states
