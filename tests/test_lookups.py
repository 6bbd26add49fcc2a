"""A lookup that changes rewrites no stored row, and never makes a batch corrupt one."""

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, MergeAggregates, status
from tests import faults


@pytest.fixture
def tables(lake):
    lake.create("orders", "customer int, amount int", "customer")
    lake.create("customers", "customer int, region string")
    lake.insert("orders", "(1, 100), (2, 20)")
    lake.insert("customers", "(1, 'EU'), (2, 'US')")
    return {"sources": {"orders": "orders"}, "lookups": {"customers": lake.source("customers")}}


def joined(orders, customers):
    return orders.join(customers, "customer").select("region", "amount")


def totals(orders, customers):
    return joined(orders, customers).groupBy("region").agg(F.sum("amount").alias("amount"))


def changed_lookups(lake, asset):
    return status(dg.Definitions(lake.with_upstreams([asset]), resources={"ips": lake.manager}))[
        0
    ].changed_lookups


def test_status_lists_a_changed_lookup_until_the_next_full_refresh(lake, tables):
    asset = lake.asset("out", AppendRows(), joined, **tables)
    lake.run(asset)
    lake.sql("UPDATE @customers SET region = 'US'")
    assert changed_lookups(lake, asset) == ("customers",)
    lake.insert("orders", "(1, 5)")
    assert lake.run(asset)["mode"] == "incremental"
    assert changed_lookups(lake, asset) == ("customers",)

    lake.refresh(asset)
    assert (lake.rows("out"), changed_lookups(lake, asset)) == ([("US", 100), ("US", 20), ("US", 5)], ())


def test_rows_are_still_subtracted_after_a_lookup_is_compacted(lake, tables):
    asset = lake.asset("out", MergeAggregates(["region"], sum=["amount"]), totals, **tables)
    lake.insert("orders", "(3, 5)")
    lake.insert("customers", "(3, 'US')")
    lake.run(asset)
    lake.compact("customers")
    lake.sql("DELETE FROM @orders WHERE customer = 3")
    with lake.without(lake.data_files("orders")):
        lake.run(asset)
    assert (lake.rows("out"), changed_lookups(lake, asset)) == ([("EU", 100), ("US", 20)], ())


def test_each_batch_of_a_lingering_run_reads_the_lookup_afresh(lake, tables):
    def arrive():
        lake.insert("customers", "(3, 'JP')")
        lake.insert("orders", "(3, 5)")

    with faults.at("published", arrive):
        lake.run(lake.asset("out", AppendRows(), joined, linger_seconds=0.1, **tables))
    assert lake.rows("out") == [("EU", 100), ("JP", 5), ("US", 20)]
