"""A real `spark-submit` through Pipes, and a real signal to a run that is waiting for Spark."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg
import psutil
import pyarrow as pa
import pyspark
import pytest

from dagster_ips import IcebergCatalog
from tests.integration.servers.process import ENVIRONMENT
from tests.integration.servers.spark import SMALL_SESSION, standalone_cluster
from tests.without_java import CHECKOUT, examples

SPARK_HOME = Path(pyspark.__file__).parent
PATIENCE_SECONDS = 400


class Project:
    """`two_stages.py` as `my_project`, with the manual's driver script."""

    def __init__(self, folder):
        self.folder, self.catalog = folder, IcebergCatalog.local(folder / "warehouse")
        self.tables = self.catalog.load()
        self.tables.create_namespace("raw")
        (folder / "my_project.py").write_text("from tests.integration.two_stages import defs\n")
        (folder / "driver.py").write_text(examples("pipes.md")[0])
        (folder / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
        self.instance = dg.DagsterInstance.from_config(str(folder))

    def land(self, *ids):
        rows = pa.table({"id": ids, "kind": [id % 2 for id in ids]})
        self.tables.create_table_if_not_exists("raw.src", rows.schema).append(rows)

    @contextmanager
    def running(self, selection, master=None, **variables):
        """A run in a process of its own. With a master, its step calls `spark-submit` and has no Java."""
        settings = self.catalog.spark_config()
        submit = master and [
            *("env", "-u", "JAVA_HOME", str(SPARK_HOME / "bin" / "spark-submit"), f"--master={master}"),
            *(f"--conf={key}={settings[key]}" for key in ("spark.jars.packages", "spark.jars.ivySettings")),
            *(f"--conf={key}={value}" for key, value in {**SMALL_SESSION, "spark.cores.max": 1}.items()),
            "driver.py",
        ]
        environment = {
            **os.environ,
            **ENVIRONMENT,
            **({"JAVA_HOME": os.devnull} if master else {}),
            "DAGSTER_HOME": str(self.folder),
            "PYTHONPATH": str(CHECKOUT),
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_HOME": str(SPARK_HOME),
            "STAGES_FOLDER": str(self.folder),
            "STAGES_SPARK": json.dumps({} if master else {**SMALL_SESSION, "spark.master": "local[1]"}),
            "STAGES_SUBMIT": json.dumps(submit),
            **variables,
        }
        command = [sys.executable, "-m", "dagster", "asset", "materialize", "-m", "my_project"]
        child = subprocess.Popen(
            [*command, "--select", selection], cwd=self.folder, env=environment, start_new_session=True
        )
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def materialize(self, master):
        """What the run launched, and what it materialized."""
        with self.running("mart/one,mart/two", master) as child:
            assert child.wait(PATIENCE_SECONDS) == 0
        entries = self.instance.all_logs(self.instance.get_runs()[0].run_id)
        events = [entry.asset_materialization for entry in entries if entry.asset_materialization]
        facts = [(e.metadata["dagster_ips/mode"], e.metadata["dagster_ips/rows/rows_read"]) for e in events]
        launches = [entry.user_message for entry in entries if entry.user_message.startswith("Launching")]
        return launches, [(mode.value, rows.value) for mode, rows in facts]

    def totals(self):
        return {
            row["kind"]: row["total"]
            for row in self.tables.load_table("mart.two").scan().to_arrow().to_pylist()
        }


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    with made.instance:
        yield made


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


BOTH = "Launching a driver for mart.one, mart.two."


def test_one_driver_on_a_cluster_takes_a_change_through_both_stages(project, tmp_path):
    project.land(1, 2, 3)
    assert project.materialize("local[1]") == ([BOTH], [("full", 3), ("full", 3)])
    project.land(5)
    with standalone_cluster(tmp_path / "cluster") as master:
        assert project.materialize(master) == ([BOTH], [("incremental", 1), ("incremental", 1)])
    assert list((tmp_path / "cluster").glob("worker-*/app-*")) and project.totals() == {0: 2, 1: 9}
    assert project.materialize(master) == ([], [("noop", 0), ("noop", 0)])


@pytest.mark.matrix
def test_a_driver_that_is_killed_in_the_second_stage_loses_nothing(project, tmp_path):
    project.land(1, 2, 3)
    (tmp_path / "kill").touch()
    with standalone_cluster(tmp_path / "cluster") as master:
        launches, batches = project.materialize(master)
    assert launches == [BOTH, "Launching a driver for mart.two."]
    assert batches == [("full", 3), ("full", 3)] and project.totals() == {0: 2, 1: 4}


def has_launched_java(child):
    with suppress(psutil.Error):
        commands = [each.cmdline() for each in psutil.Process(child.pid).children()]
        return any(
            "org.apache.spark.deploy.SparkSubmit" in each and each[0].endswith("java") for each in commands
        )


@pytest.mark.parametrize(
    ("master", "moment"),
    [(None, "start"), (None, "job"), pytest.param("local[1]", "job", marks=pytest.mark.matrix)],
)
def test_terminate_ends_the_run_and_all_its_processes_and_nothing_is_published(project, master, moment):
    def is_time():
        return has_launched_java(child) if moment == "start" else (project.folder / "in_spark").exists()

    project.land(1)
    with project.running("mart/one,mart/other", master, STAGES_ARE_SLOW="1") as child:
        wait_until(lambda: is_time() or child.poll() is not None)
        processes = psutil.Process(child.pid).children(recursive=True)
        # As Dagster's default run launcher does it.
        (run,) = project.instance.get_runs()
        project.instance.report_run_canceling(run)
        child.send_signal(signal.SIGINT)
        # The UDF alone would take longer than this.
        child.wait(PATIENCE_SECONDS)
        wait_until(lambda: all(map(has_ended, processes)))
    assert project.instance.get_run_by_id(run.run_id).status is dg.DagsterRunStatus.CANCELED
    started = project.instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_START)
    assert [entry.step_key for entry in started] == ["mart__one"]
    names = project.tables.list_tables("mart") if project.tables.namespace_exists("mart") else []
    assert [name for name in names if project.tables.load_table(name).current_snapshot()] == []
