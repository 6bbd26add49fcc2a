"""The example project's definitions on an empty warehouse, in the shared Spark session."""

from pathlib import Path
from uuid import uuid4

import dagster as dg
from pyspark.sql import SparkSession

from dagster_ips import IcebergCatalog
from example_project.definitions import build_definitions
from example_project.demo.report import RunReport, report_runs
from example_project.demo.sensor_loop import run_until_idle


class ExampleLake:
    def __init__(self, spark: SparkSession, folder: Path) -> None:
        # The example's table names are fixed, and Spark keeps a catalog for the life of the session.
        catalog = IcebergCatalog.local(folder, name=f"example_{uuid4().hex}")
        for key, value in catalog.spark_config().items():
            if key.startswith("spark.sql.catalog."):
                spark.conf.set(key, value)
        self.tables = catalog.load()
        self._defs = build_definitions(catalog)
        self._instance = dg.DagsterInstance.ephemeral()

    def catch_up(self) -> dict[str, RunReport]:
        """Run all that the sensor asks for. The pipeline whose source was never landed stays idle."""
        return {run.asset: run for run in report_runs(run_until_idle(self._defs, self._instance))}

    def rows(self, table: str, *columns: str) -> list[tuple[object, ...]]:
        rows = self.tables.load_table(table).scan(selected_fields=columns).to_arrow()
        return sorted(zip(*(rows[column].to_pylist() for column in columns), strict=True))
