"""The manual's recipes for change feeds, quarantine, renames and other catalogs, in Python and in YAML."""

import re
import textwrap
import uuid

import pytest
import yaml

from dagster_ips import IcebergCatalog, explain, verify
from tests.derived import record_costs
from tests.lake import Lake
from tests.test_components import document, incremental, load
from tests.without_java import examples

in_both_forms = pytest.mark.parametrize("form", ["python", "yaml"])

# The YAML forms of the manual's Python examples.
QUARANTINE = """
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: analytics.good_plays
  sources:
    plays: raw.plays
  query: SELECT id, seconds FROM plays
  audits:
    - {name: is_not_negative, expect: seconds >= 0, on_failure: quarantine}
    - {name: has_id, expect: id IS NOT NULL, on_failure: drop}
"""
RENAMED = """
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: shop.paid_orders
  key: finance/paid_orders
  previous_keys: [shop/paid_orders]
  sources:
    orders: shop.orders
  query: SELECT * FROM orders WHERE amount > 0
"""
OTHER_CATALOG = """
type: dagster_ips.IcebergSourceComponent
attributes:
  table: shop.orders
  catalog:
    name: sales
    properties: {uri: {env: SALES_CATALOG_URI}}
    read_only: true
"""
# Ends where the manual's query on the history goes.
HISTORY = """
type: dagster_ips.IcebergSourceComponent
attributes:
  table: shop.customer_changes
---
type: dagster_ips.IcebergSourceComponent
attributes:
  table: shop.orders
---
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: shop.customer_history
  sources:
    feed: {table: shop.customer_changes, deletes: ignore}
  strategy:
    type: ApplyChanges
    keys: [id]
    sequence_by: [changed_at, lsn]
    delete_when: op = 'd'
    truncate_when: op = 't'
    unchanged: __debezium_unavailable_value
    history: true
  query: |
    SELECT coalesce(after.id, before.id) AS id, after.city, op,
      timestamp_millis(source.ts_ms) AS changed_at, source.lsn
    FROM feed
---
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: shop.orders_by_city
  sources:
    orders: shop.orders
    customers: shop.customer_history
  strategy: {type: Auto, refresh: incremental}
  query: |
"""


def local(lake, text):
    return re.sub(r"\b(shop|raw|analytics)(?=[./])", lake.namespace, text)


def from_python(lake, *scripts):
    names = {}
    exec(local(lake, "\n".join(scripts)), names)
    return names


def from_yaml(lake, text, *documents):
    return load({"defs.yaml": local(lake, "\n---\n".join([text, *map(yaml.safe_dump, documents)]))})


def create_feed(lake):
    row = "struct<id: int, city: string>"
    lake.create(
        "customer_changes", f"before {row}, after {row}, op string, source struct<lsn: int, ts_ms: bigint>"
    )


def send(lake, key, city, lsn):
    sides = f"NULL, ({key}, '{city}'), 'u'" if city else f"({key}, NULL), NULL, 'd'"
    lake.insert("customer_changes", f"({sides}, ({lsn}, {lsn * 1000}))")


def test_a_late_update_revives_no_customer(lake):
    asset = from_python(lake, *examples("strategies.md"))["customers"]
    create_feed(lake)
    send(lake, 1, "Oslo", 1)
    send(lake, 2, None, 5)
    lake.run(asset)
    lake.sql("DELETE FROM @customer_changes")
    send(lake, 2, "Rome", 4)
    send(lake, 1, "Bern", 6)

    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("customers") == [(1, "Bern", 6, "u")]


@pytest.mark.breadth
def test_a_late_move_changes_the_city_of_an_earlier_order(lake):
    text = HISTORY + textwrap.indent(*examples("strategies.md", "sql"), "    ")
    assets = incremental(from_yaml(lake, text))
    create_feed(lake)
    lake.create("orders", "order_id int, customer_id int, ordered_at timestamp")
    lake.insert("orders", ", ".join(f"({at}, 1, timestamp_seconds({at}))" for at in (2, 4, 8)))
    send(lake, 1, "Oslo", 1)
    send(lake, 1, None, 7)
    lake.run(*assets)
    send(lake, 1, "Rome", 3)

    assert lake.run(*assets).modes == ["incremental"] * 2
    assert lake.rows("orders_by_city") == [(2, "Oslo"), (4, "Rome")]
    assert [each.result for each in verify(lake.defs(*assets))] == ["equal"] * 2


@in_both_forms
def test_a_corrected_play_leaves_quarantine(lake, form):
    if form == "python":
        asset = from_python(
            lake, *(each.replace('"analytics.plays"', '"other.plays"') for each in examples("testing.md")[:2])
        )["good_plays"]
    else:
        plays = document("IcebergSource", table="raw.plays")
        (asset,) = incremental(from_yaml(lake, QUARANTINE, plays))
    lake.create("plays", "id int, seconds int")
    lake.insert("plays", "(1, 5), (2, -1), (3, -2)" + ", (NULL, 7)" * 7)
    lake.run(asset)
    record_costs(lake, refresh_seconds=100.0, table="good_plays")
    lake.sql("UPDATE @plays SET seconds = 1 WHERE id = 2")

    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("good_plays") == [(1, 5), (2, 1)]
    assert lake.query("SELECT _ips_audit, id FROM @good_plays_quarantine") == [("is_not_negative", 3)]


@in_both_forms
def test_a_renamed_asset_reads_only_what_is_new(lake, form):
    def asset(edit):
        if form == "python":
            return from_python(lake, edit(*examples("editing.md")))["paid_orders"]
        orders = document("IcebergSource", table="shop.orders")
        return incremental(from_yaml(lake, edit(RENAMED), orders))[0]

    lake.create("orders", "id int, amount int")
    lake.insert("orders", "(1, 5)")
    lake.run(asset(lambda text: re.sub(r" +(key|previous_keys)[=:].*\n", "", text)))
    old = lake.data_files("orders")
    lake.insert("orders", "(2, 7)")

    with lake.without(old):
        assert lake.run(asset(str))["mode"] == "incremental"
    assert lake.rows("paid_orders") == [(1, 5), (2, 7)]


@in_both_forms
def test_orders_of_another_team_are_joined_and_never_written(lake, form, tmp_path, monkeypatch):
    name = f"sales_{uuid.uuid4().hex[:8]}"
    theirs = Lake(lake.spark, IcebergCatalog.local(tmp_path, name=name), lake.namespace)
    theirs.keep_in(theirs.catalog)
    monkeypatch.setenv("SALES_CATALOG_URI", theirs.catalog.properties["uri"])
    if form == "python":
        names = from_python(lake, examples("catalogs.md")[1].replace('"sales"', repr(name)))
        assets = names["orders"], names["orders_in_euros"]
    else:
        joined = document(
            "IncrementalAsset",
            table="shop.orders_in_euros",
            sources={"orders": "shop.orders", "rates": "shop.rates"},
            query="SELECT id, amount * rate AS euros FROM orders JOIN rates USING (day)",
        )
        text = OTHER_CATALOG.replace("name: sales", f"name: {name}")
        assets = incremental(from_yaml(lake, text, joined, document("IcebergSource", table="shop.rates")))
    theirs.create("orders", "id int, day int, amount int")
    theirs.insert("orders", "(1, 1, 10)")
    lake.create("rates", "day int, rate int")
    lake.insert("rates", "(1, 2)")
    lake.run(*assets)
    record_costs(lake, refresh_seconds=100.0, table="orders_in_euros")
    theirs.insert("orders", "(2, 1, 20)")
    before = theirs.state("orders").metadata_location

    assert lake.run(*assets)["mode"] == "incremental"
    assert lake.rows("orders_in_euros") == [(1, 20), (2, 40)]
    assert explain(lake.defs(*assets))[0].result == "incremental"
    assert theirs.state("orders").metadata_location == before
    theirs.close()
