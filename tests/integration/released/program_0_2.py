"""A program with what release 0.2.0 added, which both that release and today's code run.

Usage: program_0_2.py FOLDER before|after SPARK_SETTINGS. It writes what it saw to FOLDER/<stage>.json.
"""

import json
import sys
from pathlib import Path

import dagster as dg
from pyspark.sql import SparkSession, Window, functions as F

import dagster_ips as ips

FOLDER, STAGE = Path(sys.argv[1]), sys.argv[2]
catalog = ips.IcebergCatalog.local(FOLDER / "warehouse")
spark = SparkSession.builder.config(map={**catalog.spark_config(), **json.loads(sys.argv[3])}).getOrCreate()
spark.sparkContext.setLogLevel("OFF")

source, feed, people = (ips.iceberg_source(f"shop.{name}") for name in ("orders", "feed", "people"))
orders, kept = {"orders": source}, {"orders": ips.Source(source, deletes="ignore")}
auditor = ips.Consumer(catalog, "auditor", table="shop.cursors")
QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
doubled = F.udf(lambda amount: amount * 2, "int")


@ips.incremental_asset("shop.means", sources=orders, strategy=ips.Auto("incremental"))
def means(orders):
    return orders.groupBy("customer").agg(F.avg("amount").alias("mean"))


@ips.incremental_asset("shop.doubled_means", sources=orders, strategy=ips.Auto("incremental"))
def doubled_means(orders):
    return orders.groupBy("customer").agg(F.avg(doubled("amount")).alias("mean"))


@ips.incremental_asset("shop.lifetime_means", sources=kept)
def lifetime_means(orders):
    return orders.groupBy("customer").agg(F.avg(doubled("amount")).alias("mean"))


@ips.incremental_asset("shop.largest", sources=orders)
def largest(orders):
    return orders.orderBy(F.desc("amount")).limit(1).select("id")


@ips.incremental_asset(
    "shop.totals", sources=orders, strategy=ips.MergeAggregates(["customer"], sum=["total"])
)
def totals(orders):
    return orders.sparkSession.sql((FOLDER / "totals.sql").read_text(), orders=orders)


@ips.incremental_asset("shop.unreadable", sources=orders, strategy=ips.MergeRows(["id"]))
def unreadable(orders):
    orders.isEmpty()
    return orders.select("id", doubled("amount").alias("amount"))


@ips.incremental_asset(
    "shop.small",
    sources=orders,
    audits=[ips.Audit("is_small", expect="amount < 30", on_failure="quarantine")],
)
def small(orders):
    return orders.select("id", "amount")


@ips.incremental_asset(
    "shop.cities",
    sources={"feed": ips.Source(feed, deletes="ignore")},
    strategy=ips.ApplyChanges(["id"], sequence_by="lsn", delete_when="city IS NULL"),
)
def cities(feed):
    return feed


@ips.incremental_asset(
    "shop.active",
    sources=orders,
    strategy=ips.ApplyChanges(["customer"], sequence_by="id", delete_when="total = 40"),
)
def active(orders):
    """The release derives a plan for an aggregated feed, and keeps its deletes in a stage's table."""
    return orders.groupBy("customer", (F.col("id") % 4).alias("id")).agg(F.sum("amount").alias("total"))


def moves(history):
    """Like `active`, but the feed no longer has the delete when today's code first runs."""

    @ips.incremental_asset(
        "shop.all_moves" if history else "shop.last_moves",
        sources={"feed": ips.Source(feed, deletes="ignore")},
        strategy=ips.ApplyChanges(["id"], sequence_by="lsn", delete_when="cities = 0", history=history),
    )
    def counted(feed):
        return feed.groupBy("id", "lsn").agg(F.count("city").alias("cities"))

    return counted


@ips.incremental_asset(
    "shop.named_moves",
    sources={"feed": ips.Source(feed, deletes="ignore")},
    lookups={"people": people},
    strategy=ips.ApplyChanges(["id"], sequence_by="lsn", delete_when="cities = 0"),
)
def named_moves(feed, people):
    """The release stores the lookup's aggregate and not the window. Today's code does the opposite."""
    counted = feed.groupBy("id", "lsn").agg(F.count("city").alias("cities"))
    named = people.groupBy("id").agg(F.max("name").alias("name")).join(counted, "id")
    return named.withColumn("previous", F.lag("lsn").over(Window.partitionBy("id").orderBy("lsn")))


@ips.incremental_asset("shop.mixed", sources=orders, strategy=ips.AppendRows())
def mixed(orders):
    return orders.select("id", F.lit(1).alias("version"))


@ips.incremental_asset("shop.mixed", sources=orders, strategy=ips.AppendRows())
def mixed_after_an_edit(orders):
    return orders.select("id", F.lit(2).alias("version"))


assets = [source, feed, means, doubled_means, lifetime_means, largest, totals, unreadable, small, cities]
assets += [active, moves(history=False), moves(history=True), people, named_moves]
resources = {"ips": ips.IPSIOManager(catalog=catalog)}


def run(*statements, last=mixed_after_an_edit, read=()):
    """Run every asset. Reports the rows of the tables in `read`, or of all the targets if that is `None`."""
    for statement in statements:
        spark.sql(statement.replace("@", "lake.shop."))
    result = dg.materialize([*assets, last], resources=resources, run_config=QUIET)
    events = [event.materialization for event in result.get_asset_materialization_events()]
    modes = {event.asset_key.path[-1]: event.metadata["dagster_ips/mode"].value for event in events}
    rows = {name: spark.table(f"lake.shop.{name}").collect() for name in (modes if read is None else read)}
    if rows:
        rows["quarantined"] = spark.table("lake.shop.small_quarantine").select("id").collect()
    return {"modes": modes, "rows": {name: sorted(found) for name, found in rows.items()}}


seen = {"code": ips.__file__}
if STAGE == "before":
    (FOLDER / "totals.sql").write_text("SELECT customer, sum(amount) total FROM {orders} GROUP BY 1")
    run(
        "CREATE NAMESPACE lake.shop",
        "CREATE TABLE @orders AS FROM VALUES (1, 'ann', 10), (2, 'bob', 20) t(id, customer, amount)",
        "CREATE TABLE @feed AS FROM VALUES (1, 10, 'Oslo'), (2, 10, 'Rome'), (2, 30, NULL) t(id, lsn, city)",
        "CREATE TABLE @people AS FROM VALUES (1, 'ann'), (2, 'bob') t(id, name)",
        last=mixed,
    )
    auditor.capture("shop.orders").commit()
    run("INSERT INTO @orders VALUES (3, 'ann', 40)", "DELETE FROM @feed")
    (FOLDER / "capture.json").write_text(auditor.capture("shop.orders").to_json())
    seen["active"] = spark.sql(
        "SHOW TBLPROPERTIES lake.shop.active ('dagster-ips.cursor.shop/active')"
    ).first()[1]
else:
    with ips.Capture.from_json(catalog, (FOLDER / "capture.json").read_text()) as saved:
        seen["saved"] = [saved.changes.added.collect(), saved.changes.removed.collect()]
    defs = dg.Definitions([*assets, mixed_after_an_edit], resources=resources)
    seen["planned"] = {planned.table.removeprefix("shop."): planned.mode for planned in ips.plan(defs)}
    refreshes = ips.plan(defs, full_refresh=True)
    seen["protected"] = [planned.table for planned in refreshes if planned.mode == "refused"]
    seen["runs"] = [
        run(
            "INSERT INTO @orders VALUES (4, 'bob', 30)",
            "INSERT INTO @feed VALUES (2, 20, 'Bern')",
            "INSERT OVERWRITE @people VALUES (2, 'bob'), (3, 'cy')",
            read=["active", "mixed"],
        ),
        run(
            "DELETE FROM @orders WHERE id = 3",
            "INSERT INTO @feed VALUES (2, 5, 'Bonn'), (3, 40, 'Lima')",
            read=None,
        ),
    ]
(FOLDER / f"{STAGE}.json").write_text(json.dumps(seen, default=str))
