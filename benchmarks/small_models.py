"""Six models over a few thousand rows, in which one row of each source changes in each batch."""

from __future__ import annotations

from benchmarks.projects import Project
from benchmarks.site import Site

_SOURCES = {
    "customers": (
        1000,
        ["id AS customer_id", "concat('name ', id) AS name", "concat('c', id % 12) AS country"],
    ),
    "orders": (
        5000,
        [
            "id AS order_id",
            "id * 7 % 1000 AS customer_id",
            "date_add(DATE'2024-01-01', CAST(id % 90 AS INT)) AS day",
            "IF(id % 9 = 0, 'Returned', 'Placed') AS status",
        ],
    ),
    "payments": (
        6000,
        ["id AS payment_id", "id % 5000 AS order_id", "CAST(id % 997 AS DECIMAL(10, 2)) AS amount"],
    ),
}
_MODELS = {
    "clean_orders": (
        "SELECT order_id, customer_id, day, lower(status) AS status FROM orders WHERE status != 'Test'",
        ["orders"],
    ),
    "order_totals": (
        "SELECT order_id, sum(amount) AS paid, avg(amount) AS mean FROM payments GROUP BY order_id",
        ["payments"],
    ),
    "order_facts": (
        "SELECT * FROM clean_orders LEFT JOIN order_totals USING (order_id) "
        "LEFT JOIN customers USING (customer_id)",
        ["clean_orders", "order_totals", "customers"],
    ),
    "last_orders": (
        "SELECT customer_id, order_id, paid FROM (SELECT *, row_number() OVER (PARTITION BY customer_id "
        "ORDER BY day DESC, order_id DESC) AS n FROM order_facts) WHERE n = 1",
        ["order_facts"],
    ),
    "customer_facts": (
        "SELECT * FROM customers LEFT JOIN (SELECT customer_id, count(*) AS order_count, "
        "min(day) AS first_day, sum(paid) AS lifetime_value FROM order_facts GROUP BY customer_id) "
        "USING (customer_id)",
        ["customers", "order_facts"],
    ),
    "daily_revenue": (
        "SELECT day, country, sum(paid) AS revenue, count(DISTINCT customer_id) AS buyers FROM order_facts "
        "GROUP BY day, country",
        ["order_facts"],
    ),
}


def small_models(site: Site) -> Project:
    """Creates the sources, with Iceberg's default of copy-on-write."""
    for name, (rows, columns) in _SOURCES.items():
        site.create(f"shop.{name}", site.spark.range(rows, numPartitions=1).selectExpr(*columns), None)

    def change(_: Site, number: int) -> None:
        site.spark.sql(f"UPDATE shop.customers SET country = 'new' WHERE customer_id = {number}")
        site.spark.sql(f"UPDATE shop.orders SET status = 'Shipped' WHERE order_id = {number}")
        site.spark.sql(f"INSERT INTO shop.payments VALUES ({10_000 + number}, {number}, 5)")

    return Project("shop", _MODELS, change)
