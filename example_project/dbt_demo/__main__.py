"""Run the demo: `make demo-dbt`, or `python -m example_project.dbt_demo [folder]`."""

import io
import json
import os
import shutil
import sys
import warnings
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
from dagster_dbt import DbtProject
from dbt.cli.main import dbtRunner
from pyspark.sql import SparkSession

from dagster_ips.dbt import load_dbt_models
from example_project.dbt_demo.definitions import build_definitions
from example_project.demo.quiet_spark import start_spark
from example_project.demo.sensor_loop import run_until_idle
from example_project.settings import STATE_DIR, local_catalog

TABLES = ("orders", "customers", "revenue", "calendar", "orders_per_day")

FIRST_LOAD = [
    "CREATE NAMESPACE raw",
    """CREATE TABLE raw.customers USING iceberg AS
       SELECT id, concat('c', id, '@example.com') AS email, array('DE', 'FR', 'US')[int(id % 3)] AS country
       FROM range(100)""",
    """CREATE TABLE raw.orders USING iceberg PARTITIONED BY (order_date) AS
       SELECT id, id % 100 AS customer_id, DATE '2026-01-01' + int(id % 20) AS order_date,
              IF(id % 7 = 0, 'open', 'paid') AS status, 100 + id AS cents
       FROM range(2000)""",
]
CHANGES = {
    "An order arrives 18 days late, one is corrected, one is deleted, and a customer moves": [
        "INSERT INTO raw.orders VALUES (5000, 1, DATE '2026-01-02', 'paid', 999)",
        "UPDATE raw.orders SET cents = 1 WHERE id = 3",
        "DELETE FROM raw.orders WHERE id = 4",
        "UPDATE raw.customers SET country = 'US' WHERE id = 3",
    ],
    "The customers gain a column, which a macro picks up, and an order extends the calendar": [
        "ALTER TABLE raw.customers ADD COLUMN tier STRING",
        "INSERT INTO raw.customers VALUES (100, 'new@example.com', 'JP', 'gold')",
        "INSERT INTO raw.orders VALUES (5001, 100, DATE '2026-01-25', 'paid', 500)",
    ],
}


@dataclass
class Demo:
    spark: SparkSession
    project: DbtProject
    defs: dg.Definitions
    instance: dg.DagsterInstance

    def run_sensor(self) -> None:
        for result in run_until_idle(self.defs, self.instance):
            for event in result.get_asset_materialization_events():
                report = event.step_materialization_data.materialization
                mode, reason = (report.metadata[f"dagster_ips/{name}"].value for name in ("mode", "reason"))
                print(f"  {report.asset_key.to_user_string():<16}{mode!s:<13}{reason!s}")
            for check in result.get_asset_check_evaluations():
                print(f"  check {check.check_name}: {'passed' if check.passed else check.severity.value}")

    def run_calendar_in_dbt(self) -> None:
        """What a schedule would do for the model that stays with dbt."""
        with redirect_stdout(io.StringIO()):
            self.defs.resolve_implicit_global_asset_job_def().execute_in_process(
                instance=self.instance,
                asset_selection=[dg.AssetKey("calendar")],
                run_config={"loggers": {"console": {"config": {"log_level": "ERROR"}}}},
            )
        print("  calendar        rebuilt by dagster-dbt")

    def equals_dbt(self) -> bool:
        dbt(self.project, "run", "--full-refresh", "--target", "reference")
        are_equal = True
        for name in TABLES:
            ours, theirs = (self.spark.table(f"{schema}.{name}") for schema in ("shop", "reference"))
            is_equal = ours.dtypes == theirs.dtypes and Counter(ours.collect()) == Counter(theirs.collect())
            verdict = "equals" if is_equal else "DIFFERS from"
            print(f"  {name:<16}{ours.count():>5,} rows  {verdict} dbt's full refresh")
            are_equal &= is_equal
        return are_equal


def dbt(project: DbtProject, *arguments: str) -> None:
    """Run dbt in this process, where it shares the Spark session."""
    folders = ["--project-dir", str(project.project_dir), "--profiles-dir", str(project.profiles_dir)]
    if not (result := dbtRunner().invoke([*arguments, *folders, "--quiet"])).success:
        sys.exit(f"dbt {' '.join(arguments)} failed. {result.exception or ''}")
    SparkSession.active().conf.unset("spark.sql.ansi.enabled")  # dbt-spark switches it off.


def main(folder: Path) -> int:
    warnings.simplefilter("ignore")
    catalog = local_catalog(folder / "warehouse")
    settings = {
        **catalog.spark_config(),
        "spark.sql.defaultCatalog": catalog.name,
        "spark.sql.catalogImplementation": "in-memory",
    }
    os.environ["SHOP_SPARK_CONFIG"] = json.dumps(settings)
    project = DbtProject(shutil.copytree(Path(__file__).with_name("shop"), folder / "shop"))
    print(f"Starting Spark, which downloads jars once. Log: {os.path.relpath(folder / 'spark.log')}")
    spark = start_spark(settings, folder / "spark.log")
    for statement in FIRST_LOAD:
        spark.sql(statement)

    print("\ndbt builds the project, as it did before")
    dbt(project, "seed")
    dbt(project, "seed", "--target", "reference")
    dbt(project, "run")
    models = load_dbt_models(project)
    print("\ndagster-ips takes over the tables")
    for model, why in models.left_to_dbt.items():
        print(f"  {model} stays with dbt: {why}")
    with dg.DagsterInstance.ephemeral() as instance:
        demo = Demo(spark, project, build_definitions(project, models, catalog), instance)
        demo.run_sensor()
        results = []
        for number, (title, statements) in enumerate(CHANGES.items(), start=1):
            print(f"\n{title}")
            for statement in statements:
                spark.sql(statement)
            demo.run_sensor()
            if number == len(CHANGES):
                demo.run_calendar_in_dbt()
                demo.run_sensor()
            results.append(demo.equals_dbt())
    return 0 if all(results) else 1


if __name__ == "__main__":
    if not sys.argv[1:]:
        shutil.rmtree(STATE_DIR / "dbt", ignore_errors=True)
    sys.exit(main(Path(sys.argv[1]).resolve() if sys.argv[1:] else STATE_DIR / "dbt"))
