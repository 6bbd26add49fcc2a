"""A scratch warehouse with a Spark session and a Dagster instance, which all contenders share."""

from __future__ import annotations

import gc
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import dagster as dg
from pyspark.sql import DataFrame, SparkSession, functions as F

from dagster_ips import IcebergCatalog, IPSIOManager, iceberg_source
from dagster_ips.spark import jvm_options

T = TypeVar("T")

QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
SPARK = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


@dataclass(frozen=True)
class Site:
    folder: Path
    catalog: IcebergCatalog
    instance: dg.DagsterInstance
    driver_memory: str

    @cached_property
    def spark(self) -> SparkSession:
        settings: dict[str, Any] = {
            **self.catalog.spark_config(),
            **SPARK,
            "spark.driver.memory": self.driver_memory,
        }
        settings["spark.sql.defaultCatalog"] = self.catalog.name
        with jvm_options.for_short_runs():  # As when a run starts the JVM.
            session = SparkSession.builder.config(map=settings).getOrCreate()
        session.sparkContext.setLogLevel("ERROR")
        return session

    @property
    def warehouse(self) -> Path:
        return self.folder / "warehouse"

    @property
    def resources(self) -> dict[str, IPSIOManager]:
        return {"ips": IPSIOManager(catalog=self.catalog)}

    def heap_bytes(self) -> int:
        """What the driver's heap holds after a garbage collection."""
        java: Any = self.spark.sparkContext._jvm
        # Spark frees a checkpoint or a broadcast only once a collection has found it unused.
        for _ in range(2):
            gc.collect()
            java.System.gc()
            time.sleep(1)
        runtime = java.Runtime.getRuntime()
        return int(runtime.totalMemory() - runtime.freeMemory())

    def head(self, table: str) -> int:
        tables = self.catalog.load()
        try:
            return tables.load_table(table).metadata.current_snapshot_id or 0
        finally:
            tables.close()

    def create(
        self, table: str, rows: DataFrame, partition: str | None, properties: Mapping[str, str] | None = None
    ) -> None:
        self.spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {table.rpartition('.')[0]}")
        writer = rows.writeTo(table)
        for key, value in (properties or {}).items():
            writer = writer.tableProperty(key, value)
        (writer.partitionedBy(F.col(partition)) if partition else writer).createOrReplace()

    def run(self, asset: dg.AssetsDefinition, mode: str | None = "incremental") -> str:
        """One Dagster run, and its mode. A benchmark of a full refresh would measure the wrong thing."""
        sources = [iceberg_source(".".join(key.path)) for key in asset.dependency_keys]
        result = dg.materialize(
            [*sources, asset], resources=self.resources, instance=self.instance, run_config=QUIET
        )
        metadata = result.get_asset_materialization_events()[-1].materialization.metadata
        found = str(metadata["dagster_ips/mode"].value) if "dagster_ips/mode" in metadata else "by hand"
        if mode and found != mode:
            raise AssertionError(
                f"{asset.key}: the run was not {mode}: {metadata['dagster_ips/reason'].value}"
            )
        return found

    def run_all(self, assets: Sequence[dg.AssetsDefinition]) -> list[str]:
        """One Dagster run of all the assets, and the modes of the incremental ones."""
        keys = {key for asset in assets for key in asset.dependency_keys} - {asset.key for asset in assets}
        sources = [iceberg_source(".".join(key.path)) for key in keys]
        result = dg.materialize(
            [*sources, *assets], resources=self.resources, instance=self.instance, run_config=QUIET
        )
        reports = (event.materialization.metadata for event in result.get_asset_materialization_events())
        return [str(each["dagster_ips/mode"].value) for each in reports if "dagster_ips/mode" in each]

    def checksum(self, table: str, where: str = "true") -> tuple[Any, ...]:
        """The count of the rows, and the sum of a hash of each."""
        rows = self.spark.table(table).where(where)
        hashed = F.xxhash64(*(f"`{name}`" for name in sorted(rows.columns))).cast("decimal(38,0)")
        return tuple(rows.agg(F.count("*"), F.sum(hashed)).collect()[0])

    def require_equal(self, *tables: str, where: str = "true") -> None:
        found = {table: self.checksum(table, where) for table in tables}
        if len(set(found.values())) > 1 or not found[tables[0]][0]:
            raise AssertionError(f"The results differ, or are empty: {found}")


@contextmanager
def scratch_site(driver_memory: str = "8g") -> Iterator[Site]:
    warnings.simplefilter("ignore", dg.BetaWarning)
    with (
        tempfile.TemporaryDirectory(prefix="ips-bench-") as folder,
        dg.DagsterInstance.ephemeral() as instance,
    ):
        yield Site(Path(folder), IcebergCatalog.local(Path(folder, "warehouse")), instance, driver_memory)


def in_own_jvm(work: Callable[..., T], *arguments: object, driver_memory: str) -> T:
    """Call `work` with a new site and the arguments, in a new process, as a JVM's memory is fixed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_site, work, arguments, driver_memory).result()


def _with_site(work: Callable[..., T], arguments: Sequence[object], driver_memory: str) -> T:
    with scratch_site(driver_memory) as site:
        return work(site, *arguments)
