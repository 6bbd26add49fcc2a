"""One row through a run in a new process, as each run of a deployment has one."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

import psutil

from benchmarks.report import Table, progress
from benchmarks.site import Site

_RUN = """
import sys

import dagster as dg
from pyspark import SparkContext
from pyspark.sql import functions as F

import dagster_ips as ips

plays = ips.iceberg_source("cold.plays")

def totals(plays):
    return plays.groupBy("account").agg(F.sum("seconds").alias("seconds"))

warehouse, contender = sys.argv[1:]
if contender == "ordinary":
    ins = {"plays": dg.AssetIn(plays.key, input_manager_key="ips")}
    asset = dg.asset(key=["cold", contender], ins=ins, io_manager_key="ips")(totals)
else:
    strategy = ips.Auto(contender)
    asset = ips.incremental_asset(f"cold.{contender}", sources={"plays": plays}, strategy=strategy)(totals)
manager = ips.IPSIOManager(catalog=ips.IcebergCatalog.local(warehouse))
dg.materialize([plays, asset], resources={"ips": manager})
# The JVM ends with its input. Waiting for it adds its CPU time to this process's.
SparkContext._gateway.proc.stdin.close()
SparkContext._gateway.proc.wait()
"""
_CONTENDERS = {
    "cheapest": "`Auto()`",
    "incremental": '`Auto("incremental")`',
    "ordinary": "An ordinary asset",
}


def _children_seconds() -> float:
    times = psutil.Process().cpu_times()
    return float(times.children_user + times.children_system)


def cold_start(site: Site, repeats: int) -> Iterator[Table]:
    site.create("cold.plays", site.spark.range(1000).selectExpr("id % 10 AS account", "id AS seconds"), None)
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in _CONTENDERS}
    for number in range(1 + repeats):
        site.spark.sql("INSERT INTO cold.plays VALUES (1, 1)")
        for name, runs in costs.items():
            cpu, start = _children_seconds(), time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", _RUN, site.warehouse, name], check=True, capture_output=True
            )
            runs.append((_children_seconds() - cpu, time.perf_counter() - start))
        progress(f"round {number + 1}: {[round(runs[-1][0], 1) for runs in costs.values()]} s")
    site.require_equal(*(f"cold.{name}" for name in costs))
    rows = [
        (_CONTENDERS[name], *(f"{median(each):.1f}" for each in zip(*runs[1:], strict=True)))
        for name, runs in costs.items()
    ]
    yield Table(("One new row, in a new process", "CPU s", "Wall s"), rows)
