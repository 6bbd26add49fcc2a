"""Two stages, for a step and a driver in processes of their own. The environment says where and how."""

import json
import os
import signal
import time
from pathlib import Path

import dagster as dg
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.fault_points import FaultPoint, inject

FOLDER = Path(os.environ["STAGES_FOLDER"])
SUBMIT = json.loads(os.environ["STAGES_SUBMIT"])


def slowly(value):
    (FOLDER / "in_spark").touch()
    time.sleep(600)
    return value


def copy(rows):
    return rows


def slow_copy(rows):
    return rows.withColumn("id", F.udf(slowly, "long")("id"))


source = ips.iceberg_source("raw.src")
one = ips.incremental_asset("mart.one", sources={"rows": source}, strategy=ips.Auto(refresh="incremental"))(
    slow_copy if os.environ.get("STAGES_ARE_SLOW") else copy
)
other = ips.incremental_asset("mart.other", sources={"rows": source})(copy)


@ips.incremental_asset(
    "mart.two",
    sources={"rows": one},
    strategy=ips.Auto(refresh="incremental"),
    audits=[ips.Audit("is_positive", expect="total > 0")],
)
def two(rows):
    return rows.groupBy("kind").agg(F.sum("id").alias("total"))


local = ips.IcebergCatalog.local(FOLDER / "warehouse")
catalog = ips.IcebergCatalog(
    name=local.name, properties=local.properties, spark_properties=json.loads(os.environ["STAGES_SPARK"])
)
driver = ips.PipesDriver(dg.PipesSubprocessClient(), command=SUBMIT) if SUBMIT else None
defs = dg.Definitions(
    [source, one, two, other],
    resources={"ips": ips.IPSIOManager(catalog=catalog, driver=driver)},
    executor=dg.in_process_executor,
)


def kill_once_in_the_second_stage():
    if (FOLDER / "kill").exists() and catalog.load().table_exists("mart.two"):
        (FOLDER / "kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


killing = inject(FaultPoint.STAGED, kill_once_in_the_second_stage)
killing.__enter__()
