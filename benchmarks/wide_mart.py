"""A mart of 10 left joins and 57 columns, with string keys, in which four sources change in each batch."""

from __future__ import annotations

from pyspark.sql import DataFrame

from benchmarks.projects import Project
from benchmarks.site import Site

_NEW_ORDERS, _CHANGED_ROWS = 1000, 10
_MERGE_ON_READ = {f"write.{operation}.mode": "merge-on-read" for operation in ("update", "delete")}
# Each dimension's rows for a million orders, and its number of attributes.
_DIMENSIONS = {
    "customer": (100_000, 6),
    "region": (50, 3),
    "product": (10_000, 5),
    "store": (1000, 4),
    "promotion": (500, 3),
    "carrier": (30, 3),
    "currency": (20, 2),
    "channel": (8, 2),
}
_JOINED_TO_ORDERS = [name for name in _DIMENSIONS if name != "region"]
_SHIPMENT = (
    "tracking_code",
    "shipped_at",
    "delivered_at",
    "weight",
    "fee",
    "warehouse",
    "service",
    "parcels",
)
_ATTRIBUTES = [f"{name}_{i}" for name, (_, count) in _DIMENSIONS.items() for i in range(count)]
_QUERY = f"""
SELECT orders.*, {", ".join([*_ATTRIBUTES, *_SHIPMENT])},
  paid, payment_count, last_paid_at, paid - total AS balance
FROM orders
{" ".join(f"LEFT JOIN {name} ON orders.{name}_id = {name}.id" for name in _JOINED_TO_ORDERS)}
LEFT JOIN region ON customer.region_id = region.id
LEFT JOIN shipments ON shipments.order_id = orders.order_id
LEFT JOIN (
  SELECT order_id, sum(amount) AS paid, count(*) AS payment_count, max(paid_at) AS last_paid_at
  FROM payments GROUP BY order_id
) AS totals ON totals.order_id = orders.order_id
"""


def _key(name: str, number: str) -> str:
    """A key with no order, so that no file can be skipped by it."""
    return f"concat('{name[:3]}_', substring(md5(concat('{name}', {number})), 1, 16))"


def _random(salt: str, below: int) -> str:
    return f"pmod(xxhash64(id, '{salt}'), {below})"


def _time(salt: str) -> str:
    return f"timestamp_seconds(1700000000 + {_random(salt, 60_000_000)})"


def _money(salt: str) -> str:
    return f"CAST({_random(salt, 100_000)} / 100 AS DECIMAL(12, 2))"


def wide_mart(site: Site, facts: int) -> Project:
    """Creates the sources. Each order has one shipment, and there are as many payments as orders."""
    spark, sizes = site.spark, {name: rows for name, (rows, _) in _DIMENSIONS.items()}
    sizes["customer"] = facts // 10

    def orders(first: int, end: int) -> DataFrame:
        return spark.range(first, end).selectExpr(
            f"{_key('order', 'id')} AS order_id",
            *(f"{_key(name, _random(name, sizes[name]))} AS {name}_id" for name in _JOINED_TO_ORDERS),
            f"{_time('ordered')} AS ordered_at",
            f"concat('status ', {_random('status', 6)}) AS status",
            f"concat('note ', {_random('note', 100_000)}) AS note",
            f"CAST({_random('items', 9)} AS INT) AS items",
            f"{_random('gift', 10)} = 0 AS is_gift",
            *(f"{_money(name)} AS {name}" for name in ("subtotal", "discount", "tax", "total")),
        )

    def payments(first: int, end: int) -> DataFrame:
        return spark.range(first, end).selectExpr(
            "id AS payment_id",
            f"{_key('order', _random('paid order', facts))} AS order_id",
            f"{_money('amount')} AS amount",
            f"{_time('paid')} AS paid_at",
        )

    tables = {"orders": orders(0, facts), "payments": payments(0, facts)}
    tables["shipments"] = spark.range(facts).selectExpr(
        f"{_key('order', 'id')} AS order_id",
        f"{_key('tracking', 'id')} AS tracking_code",
        *(f"{_time(name)} AS {name}" for name in ("shipped_at", "delivered_at")),
        *(f"{_money(name)} AS {name}" for name in ("weight", "fee")),
        *(f"concat('{name} ', {_random(name, 20)}) AS {name}" for name in ("warehouse", "service")),
        f"CAST({_random('parcels', 4)} AS INT) AS parcels",
    )
    for name, (_, count) in _DIMENSIONS.items():
        columns = [f"concat('{name} ', {_random(str(i), 10 ** (i + 1))}) AS {name}_{i}" for i in range(count)]
        if name == "customer":
            columns.append(f"{_key('region', _random('region', sizes['region']))} AS region_id")
        rows = spark.range(sizes[name], numPartitions=1)
        tables[name] = rows.selectExpr(f"{_key(name, 'id')} AS key", *columns).withColumnRenamed("key", "id")
    for name, rows in tables.items():
        site.create(f"mart.{name}", rows, None, _MERGE_ON_READ)

    def change(_: Site, number: int) -> None:
        def some(name: str) -> str:
            return ", ".join(_key(name, str(number * 100 + i)) for i in range(_CHANGED_ROWS))

        first = facts + number * _NEW_ORDERS
        orders(first, first + _NEW_ORDERS).coalesce(1).writeTo("mart.orders").append()
        payments(first, first + _CHANGED_ROWS).coalesce(1).writeTo("mart.payments").append()
        spark.sql(f"UPDATE mart.customer SET customer_0 = 'tier {number}' WHERE id IN ({some('customer')})")
        spark.sql(f"DELETE FROM mart.shipments WHERE order_id IN ({some('order')})")

    return Project("mart", {"wide": (_QUERY, list(tables))}, change)
