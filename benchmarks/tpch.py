"""The 22 TPC-H queries, unedited, under `Auto`, with every table changing in one batch.

The data comes from `tpchgen-cli`, and the queries from Spark's tests jar, which Maven fetches. This is
derived from the TPC-H benchmark of the Transaction Processing Performance Council, and is no TPC result.
"""

from __future__ import annotations

import inspect
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from zipfile import ZipFile

import dagster as dg
from pyspark.sql import DataFrame

from benchmarks import by_hand
from benchmarks.meter import measure
from benchmarks.report import Table, progress
from benchmarks.site import Site
from dagster_ips import Auto, iceberg_source, incremental_asset

# Each table's key, how rare a changed row is in it, and an update of columns that the queries use.
_TABLES = {
    "region": ("r_regionkey", 5, "r_comment = 'changed'"),
    "nation": ("n_nationkey", 25, "n_regionkey = (n_regionkey + 1) % 5"),
    "supplier": ("s_suppkey", 100, "s_nationkey = (s_nationkey + 1) % 25, s_acctbal = s_acctbal + 1"),
    "customer": ("c_custkey", 200, "c_nationkey = (c_nationkey + 1) % 25, c_acctbal = c_acctbal + 1"),
    "part": ("p_partkey", 200, "p_size = p_size % 50 + 1"),
    "partsupp": ("ps_partkey", 199, "ps_supplycost = ps_supplycost + 1"),
    "orders": ("o_orderkey", 199, "o_orderdate = o_orderdate + 30"),
    "lineitem": ("l_orderkey", 197, "l_quantity = l_quantity + 1, l_discount = 0.06"),
}
_HELD_BACK, _UPDATED, _DELETED = 4, 2, 1
"""The remainders of the keys that each change takes."""


def fetch_queries(site: Site) -> dict[str, str]:
    artifact = f"org.apache.spark:spark-sql_2.13:{site.spark.version}:jar:tests"
    arguments = ["dependency:copy", f"-Dartifact={artifact}", f"-DoutputDirectory={site.folder}"]
    subprocess.run(["mvn", "--batch-mode", "--quiet", *arguments], check=True, cwd=site.folder)
    with ZipFile(next(site.folder.glob("spark-sql*.jar"))) as jar:
        return {f"q{n}": jar.read(f"tpch/q{n}.sql").decode() for n in range(1, 23)}


def over_views(query: str, names: Sequence[str]) -> Callable[..., DataFrame]:
    """A function with these parameters, which the query reads as views."""

    def function(**tables: DataFrame) -> DataFrame:
        for name, rows in tables.items():
            rows.createOrReplaceTempView(name)
        return rows.sparkSession.sql(query)

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _generated(site: Site, table: str) -> DataFrame:
    return site.spark.read.parquet(str(site.folder / "tpch" / f"{table}.parquet"))


def _load(site: Site, scale: float) -> None:
    generator, folder = Path(sys.executable).with_name("tpchgen-cli"), site.folder / "tpch"
    subprocess.run([generator, "parquet", f"--scale-factor={scale}", f"--output-dir={folder}"], check=True)
    for table, (key, rarity, _) in _TABLES.items():
        rows = _generated(site, table).where(f"{key} % {rarity} != {_HELD_BACK}")
        site.create(f"tpch.{table}", rows, None, by_hand.MERGE_ON_READ)


def _change_every_table(site: Site) -> None:
    for table, (key, rarity, update) in _TABLES.items():
        _generated(site, table).where(f"{key} % {rarity} = {_HELD_BACK}").writeTo(f"tpch.{table}").append()
        site.spark.sql(f"UPDATE tpch.{table} SET {update} WHERE {key} % {rarity} = {_UPDATED}")
        site.spark.sql(f"DELETE FROM tpch.{table} WHERE {key} % {rarity} = {_DELETED}")


def _asset(name: str, query: str) -> dg.AssetsDefinition:
    tables = [table for table in _TABLES if re.search(rf"\b{table}\b", query)]
    sources = {table: iceberg_source(f"tpch.{table}") for table in tables}
    decorate = incremental_asset(f"tpch_auto.{name}", sources=sources, strategy=Auto("incremental"))
    return decorate(over_views(query, tables))


def _recompute(site: Site, name: str, query: str) -> None:
    rows = over_views(query, list(_TABLES))(**{table: site.spark.table(f"tpch.{table}") for table in _TABLES})
    site.create(f"tpch_plain.{name}", rows, None)


def tpch(site: Site, scale: float, only: Sequence[str] = ()) -> Iterator[Table]:
    queries = {name: query for name, query in fetch_queries(site).items() if name in only or not only}
    _load(site, scale)
    assets = {name: _asset(name, query) for name, query in queries.items()}
    for name, asset in assets.items():
        site.run(asset, "full")
        progress(f"{name} is built")
    _change_every_table(site)
    rows, ratios = [], []
    for name, asset in assets.items():
        before = site.checksum(f"tpch_auto.{name}")
        batch = measure(partial(site.run, asset)).cpu_seconds
        full = measure(partial(_recompute, site, name, queries[name])).cpu_seconds
        after = site.checksum(f"tpch_auto.{name}")
        if after != site.checksum(f"tpch_plain.{name}"):
            raise AssertionError(f"{name} differs from the plain query's result.")
        ratios.append(batch / full)
        changed = "yes" if after != before else "no"
        rows.append((name, f"{after[0]:,}", changed, f"{batch / full:.2f}", f"{batch:.1f}", f"{full:.1f}"))
        progress(" | ".join(rows[-1]))
    rows.append(("Geometric mean", "", "", f"{geometric_mean(ratios):.2f}", "", ""))
    yield Table(("Incremental and equal", "Rows", "Changed", "CPU ratio", "Batch, s", "Plain query, s"), rows)
