"""One user's program, which both the release and today's code run. It imports only public names.

Usage: program.py FOLDER before|after SPARK_SETTINGS. It writes what it saw to FOLDER/<stage>.json.
"""

import json
import sys
from pathlib import Path

import dagster as dg
from dagster.components.testing import create_defs_folder_sandbox
from pyspark.sql import SparkSession, Window, functions as F

import dagster_ips as ips

FOLDER, STAGE = Path(sys.argv[1]), sys.argv[2]
catalog = ips.IcebergCatalog.local(FOLDER / "warehouse")
spark = SparkSession.builder.config(map={**catalog.spark_config(), **json.loads(sys.argv[3])}).getOrCreate()
spark.sparkContext.setLogLevel("OFF")

orders, regions = ips.iceberg_source("shop.orders"), ips.iceberg_source("shop.regions")
exported = []
unpinned = ips.Source(orders, pin=False)
QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}


@ips.landing_asset("shop.clicks", partition_by=["days(ts)"], checkpoint=FOLDER / "checkpoint")
def clicks(spark):
    rows = spark.readStream.schema("id long").json(str(FOLDER / "inbox"))
    return rows.withColumn("ts", F.timestamp_seconds("id"))


@ips.incremental_asset("shop.click_ids", sources={"clicks": clicks}, strategy=ips.AppendRows())
def click_ids(clicks):
    return clicks.select("id")


@ips.incremental_asset(
    "shop.latest", sources={"orders": orders}, strategy=ips.MergeRows(["customer"], latest_by="id")
)
def latest(orders):
    return orders.select("customer", "id")


@ips.incremental_asset(
    "shop.by_region",
    sources={"orders": orders},
    lookups={"regions": regions},
    strategy=ips.MergeAggregates(["region"], sum=["total"], max=["largest"]),
    audits=[ips.Audit("is_positive", expect="total > 0")],
    code_version="1",
)
def by_region(orders, regions):
    totals = F.sum("amount").alias("total"), F.max("amount").alias("largest")
    return orders.join(regions, "customer").groupBy("region").agg(*totals)


@ips.incremental_asset(
    "shop.running",
    sources={"orders": ips.Source(orders, columns={"day": "to_date(ts)"})},
    strategy=ips.RecomputeRange("day", preceding=None),
    partition_by=["day"],
    partitions_def=dg.DailyPartitionsDefinition("2025-01-01", end_date="2025-01-10"),
    partition_expr="day",
)
def running(orders):
    daily = orders.groupBy(F.to_date("ts").alias("day")).agg(F.sum("amount").alias("amount"))
    return daily.select("day", F.sum("amount").over(Window.orderBy("day")).alias("total"))


@ips.incremental_asset("shop.customers", sources={"orders": unpinned}, strategy=ips.AppendRows())
def customers(orders):
    """The release repeats a customer who orders again."""
    return orders.select("customer").distinct()


@ips.incremental_asset("shop.distinct_ids", sources={"orders": unpinned}, strategy=ips.AppendRows())
def distinct_ids(orders):
    """It does not fit either, but its rows are right."""
    return orders.select("id").distinct()


@ips.incremental_asset("shop.exported", sources={"orders": orders}, strategy=ips.ExternalWrite())
def export(orders: ips.Changes):
    exported.append(ids(orders))


YAML = """
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: shop.by_customer
  sources:
    orders: {table: shop.orders, asset: shop/orders}
  strategy: {type: RecomputeKeys, keys: [customer]}
  query: select customer, Count(*) AS orders from orders group by customer
"""
with create_defs_folder_sandbox() as sandbox:
    (sandbox.defs_folder_path / "by_customer").mkdir()
    (sandbox.defs_folder_path / "by_customer" / "defs.yaml").write_text(YAML)
    with sandbox.build_all_defs() as from_yaml:
        assets = [orders, regions, clicks, click_ids, latest, by_region, running, export, *from_yaml.assets]
defs = dg.Definitions(assets, resources={"ips": ips.IPSIOManager(catalog=catalog)})
mailer, auditor = (ips.Consumer(catalog, name, table="shop.cursors") for name in ("mailer", "auditor"))


def ids(changes):
    return [sorted(row.id for row in rows.collect()) for rows in (changes.added, changes.removed)]


def order(id, customer, day, amount):
    values = f"{id}, '{customer}', TIMESTAMP '2025-01-0{day} 12:00:00', {amount}"
    spark.sql(f"INSERT INTO lake.shop.orders VALUES ({values})")


def run_misfits():
    result = dg.materialize([orders, customers, distinct_ids], resources=defs.resources, run_config=QUIET)
    modes = [
        e.materialization.metadata["dagster_ips/mode"].value
        for e in result.get_asset_materialization_events()
    ]
    return modes, sorted(row.customer for row in spark.table("lake.shop.customers").collect())


def run(click):
    """Land one click, and bring every table and consumer up to date."""
    (FOLDER / "inbox" / f"{click}.json").write_text(json.dumps({"id": click}))
    result = dg.materialize(
        assets,
        resources=defs.resources,
        partition_key="2025-01-09",
        tags={"ips/batch": "as from the sensor"},
        run_config=QUIET,
    )
    events = [event.materialization for event in result.get_asset_materialization_events()]
    with mailer.capture("shop.orders") as capture:
        mailed = ids(capture.changes)
    tables = ("orders", "clicks", "click_ids", "latest", "by_region", "running", "by_customer")
    return {
        "modes": {e.asset_key.path[-1]: m.value for e in events if (m := e.metadata.get("dagster_ips/mode"))},
        "verdicts": sorted({v.value for e in events if (v := e.metadata.get("dagster_ips/verdict"))}),
        "rows": {name: spark.table(f"lake.shop.{name}").collect() for name in tables},
        "exported": exported.pop(),
        "mailed": mailed,
    }


seen = {"code": ips.__file__}
if STAGE == "before":
    (FOLDER / "inbox").mkdir()
    spark.sql("CREATE NAMESPACE lake.shop")
    spark.sql("CREATE TABLE lake.shop.orders (id int, customer string, ts timestamp, amount int)")
    spark.sql(
        "CREATE TABLE lake.shop.regions AS FROM VALUES ('ann', 'EU'), ('bob', 'US') t(customer, region)"
    )
    order(1, "ann", 2, 10)
    order(2, "bob", 3, 20)
    auditor.capture("shop.orders").commit()
    first, seen["misfits"] = run(1), [run_misfits()]
    order(3, "ann", 4, 40)
    seen["misfits"].append(run_misfits())
    seen["runs"] = [first, run(2)]
    (FOLDER / "capture.json").write_text(auditor.capture("shop.orders").to_json())
else:
    seen["planned"] = {planned.table: planned.mode for planned in ips.plan(defs)}
    seen["misfits"] = [run_misfits()]
    saved = ips.Capture.from_json(catalog, (FOLDER / "capture.json").read_text())
    seen["saved"] = ids(saved.changes)
    saved.commit()
    seen["runs"], seen["audited"] = [], []
    for click, deleted, added in ((3, 3, (4, "bob", 1, 80)), (4, 2, (5, "ann", 5, 160))):
        spark.sql(f"DELETE FROM lake.shop.orders WHERE id = {deleted}")
        order(*added)
        seen["runs"].append(run(click))
        seen["misfits"].append(run_misfits())
        with auditor.capture("shop.orders") as capture:
            seen["audited"].append(ids(capture.changes))
refs = catalog.load().load_table("shop.orders").refs()
seen["pins"] = {name: ref.snapshot_id for name, ref in refs.items() if name != "main"}
seen["head"] = refs["main"].snapshot_id
seen["icdc_tables"] = catalog.load().list_tables("ips_icdc")
(FOLDER / f"{STAGE}.json").write_text(json.dumps(seen, default=str))
