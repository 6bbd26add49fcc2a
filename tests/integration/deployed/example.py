"""The example project on Kafka, a cluster, a REST catalog and S3, told where they are by its environment.

It starts its own Spark, so it is not collected with the other tests here: `make demo-servers` runs it.
"""

import importlib
import json
import sys

import dagster as dg
import yaml
from pyspark.sql import SparkSession

from example_project.demo.recompute import compare_targets
from example_project.demo.report import report_runs
from example_project.demo.sensor_loop import run_until_idle
from example_project.flights.feed import land_flights
from example_project.land import deliver
from example_project.playback.feed import PlaybackFeed
from example_project.settings import catalog_from_environment
from example_project.subscriptions.feed import SubscriptionFeed
from tests.integration.servers.rest import WAREHOUSE
from tests.integration.servers.spark import SMALL_SESSION, standalone_cluster
from tests.lake import QUIET


def test_every_target_of_the_example_follows_its_sources(kafka, rest, s3, tmp_path, monkeypatch):
    config = {"catalog": {"prod": {"uri": rest.uri, "warehouse": WAREHOUSE, **s3.properties()}}}
    (tmp_path / ".pyiceberg.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("EXAMPLE_CATALOG", "prod")
    monkeypatch.setenv("EXAMPLE_KAFKA", kafka.bootstrap_servers)
    monkeypatch.setenv("EXAMPLE_CHECKPOINT", str(tmp_path / "checkpoint"))

    with standalone_cluster(tmp_path) as master, dg.DagsterInstance.ephemeral() as instance:
        monkeypatch.setenv("EXAMPLE_SPARK_CONFIG", json.dumps({**SMALL_SESSION, "spark.master": master}))
        defs = importlib.import_module("example_project.definitions").defs
        tables = catalog_from_environment().load()
        for days, flight_days, mode in ((3, 30, "full"), (1, 1, "incremental")):
            sent = deliver(PlaybackFeed(events_per_day=1000), tables, days)
            print(sent, land_flights(tables, flight_days), SubscriptionFeed().land(tables, days), sep="\n")
            landing = defs.resolve_job_def(defs.resolve_schedule_def("land_playback").job_name)
            (event,) = landing.execute_in_process(QUIET, instance).get_asset_materialization_events()
            assert event.materialization.metadata["dagster_ips/rows_landed"].value == len(sent.events)
            runs = list(report_runs(run_until_idle(defs, instance)))
            assert [run.mode for run in runs] == [mode] * 8, runs

        spark = SparkSession.active()
        assert spark.conf.get("spark.master") == master
        for target in compare_targets(spark, "prod"):
            print(f"{target.table}: {target.rows:,} rows, {target.differing_rows} differ from a recompute")
            assert target.rows > 0
            assert target.differing_rows == 0
        spark.stop()
