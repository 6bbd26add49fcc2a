"""After a lookup has changed, a removed row leaves nothing behind, and a backfill loses or doubles no row."""

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, ApplyChanges, Auto, MergeAggregates, MergeRows, RecomputeRange
from tests.lake import AS_BY_SENSOR


@pytest.fixture
def tables(lake):
    lake.create("orders", "customer int, day int, amount int")
    lake.create("customers", "customer int, region string")
    lake.insert("orders", "(1, 1, 100), (2, 2, 20)")
    lake.insert("customers", "(1, 'EU'), (2, 'US')")
    return {"sources": {"orders": "orders"}, "lookups": {"customers": lake.source("customers")}}


def joined(orders, customers):
    return orders.join(customers, "customer").select("customer", "region", "day", "amount")


def strategy_and_function(name, key):
    def totals(orders, customers):
        return joined(orders, customers).groupBy(key).agg(F.sum("amount").alias("amount"))

    return {
        "sums": (MergeAggregates([key], sum=["amount"]), totals),
        "rows": (MergeRows([key]), joined),
        "history": (ApplyChanges([key], sequence_by="day", history=True), joined),
    }[name]


@pytest.mark.breadth
@pytest.mark.parametrize("name", ["sums", "rows", "history"])
@pytest.mark.parametrize(
    ("key", "change", "mode"),
    [
        ("region", "UPDATE @customers SET region = 'US'", "full"),
        ("customer", "DELETE FROM @customers WHERE customer = 1", "incremental"),
    ],
)
def test_a_removed_row_leaves_the_key_that_it_was_stored_under(lake, tables, name, key, change, mode):
    asset = lake.asset("out", *strategy_and_function(name, key), **tables)
    lake.run(asset)
    lake.sql(change)
    lake.sql("DELETE FROM @orders WHERE customer = 1")
    assert lake.run(asset)["mode"] == mode
    assert lake.query("SELECT amount FROM @out") == [(20,)]


def partitioned(lake, tables, strategy, function, column, keys):
    partitions = {"partitions_def": dg.StaticPartitionsDefinition(keys), "partition_expr": column}
    asset = lake.asset("out", strategy, function, **tables, **partitions)
    lake.run(asset, partition_key=keys[0], tags=AS_BY_SENSOR)
    return asset


@pytest.mark.parametrize(("strategy", "backfilled"), [(Auto("incremental"), "EU"), (AppendRows(), "US")])
def test_a_row_that_a_lookup_moves_is_in_one_partition_after_a_backfill_of_either(
    lake, tables, strategy, backfilled
):
    asset = partitioned(lake, tables, strategy, joined, "region", ["EU", "US"])
    lake.sql("UPDATE @customers SET region = 'US'")
    lake.run(asset, partition_key=backfilled)
    assert lake.query("SELECT region, amount FROM @out") == [("US", 100), ("US", 20)]


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_backfill_by_a_source_column_applies_the_lookup_to_its_partitions_alone(lake, tables, is_readable):
    def query(orders, customers):
        return joined(orders if is_readable else orders.localCheckpoint(), customers)

    asset = partitioned(lake, tables, AppendRows(), query, "day", ["1", "2"])
    lake.sql("UPDATE @customers SET region = 'JP'")
    lake.run(asset, partition_key="1")
    assert lake.query("SELECT day, region FROM @out") == [(1, "JP"), (2, "US")]


def test_a_backfill_keeps_a_key_whose_latest_row_is_now_in_another_partition(lake, tables):
    lake.insert("orders", "(2, 1, 100)")
    lake.sql("UPDATE @orders SET amount = 100")
    asset = partitioned(lake, tables, MergeRows(["amount"], latest_by="day"), joined, "day", ["1", "2"])
    lake.sql("DELETE FROM @customers WHERE customer = 2")
    lake.run(asset, partition_key="2")
    assert lake.rows("out") == [(1, "EU", 1, 100)]


def test_a_key_that_only_gains_rows_keeps_its_adopted_history(lake, tables):
    lake.create("out", "customer int, amount bigint")
    lake.insert("out", "(1, 1000), (2, 20)")
    sources = {"orders": lake.source("orders", start="latest")}
    asset = lake.asset(
        "out",
        Auto("incremental"),
        strategy_and_function("sums", "customer")[1],
        sources,
        lookups=tables["lookups"],
    )
    lake.run(asset)
    lake.sql("UPDATE @customers SET region = 'JP'")
    lake.insert("orders", "(1, 3, 5)")
    lake.sql("DELETE FROM @orders WHERE customer = 2")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(1, 1005)])


def test_a_deduplicated_lookup_may_change_with_no_rebuild(lake, tables):
    def query(orders, customers):
        return joined(orders, customers.dropDuplicates(["customer"]))

    lake.run(asset := lake.asset("out", AppendRows(), query, **tables))
    lake.sql("UPDATE @customers SET region = 'JP'")
    lake.insert("orders", "(1, 3, 5)")
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.query("SELECT day, region FROM @out") == [(1, "EU"), (2, "US"), (3, "JP")]


@pytest.mark.breadth
def test_a_rolling_mean_takes_a_changed_lookup_in_a_batch_and_in_a_backfill(lake, tables):
    def rolling(orders, customers):
        daily = joined(orders, customers).groupBy("day", "region").agg(F.avg("amount").alias("mean"))
        return daily.selectExpr("*", "count(*) OVER (ORDER BY day RANGE 1 PRECEDING) AS n")

    lake.insert("orders", "(1, 9, 7)")
    asset = partitioned(lake, tables, RecomputeRange("day", grain=1), rolling, "day", ["1", "2", "9"])
    lake.sql("UPDATE @customers SET region = 'JP'")
    lake.sql("DELETE FROM @orders WHERE day = 1")
    assert lake.run(asset, partition_key="1", tags=AS_BY_SENSOR).modes[0] == "incremental"
    assert lake.rows("out") == [(2, "JP", 20, 1), (9, "EU", 7, 1)]
    assert lake.run(asset, partition_key="9").modes[0] == "incremental"
    assert lake.rows("out") == [(2, "JP", 20, 1), (9, "JP", 7, 1)]
