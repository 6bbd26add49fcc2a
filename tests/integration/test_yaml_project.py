"""The components in a project that Dagster's own scaffolding makes, outside this checkout."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import dagster as dg
import pytest

from dagster_ips import IcebergCatalog
from example_project.demo.report import report_runs
from example_project.demo.sensor_loop import run_until_idle
from example_project.playback.feed import PlaybackFeed
from tests.example_lake import ExampleLake
from tests.integration.servers.process import ENVIRONMENT, HOST, SMALL_JVM, Process, free_port
from tests.without_java import CHECKOUT, examples

BIN = Path(sys.executable).parent
FEED = PlaybackFeed(events_per_day=200, accounts=20)


class Project:
    def __init__(self, folder, name):
        (folder / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
        self.root = folder / name
        self.defs = self.root / "src" / name / "defs"
        self.environment = {
            **ENVIRONMENT,
            "DAGSTER_HOME": str(folder),
            "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.root / "src"),
            "JAVA_TOOL_OPTIONS": " ".join([os.environ.get("JAVA_TOOL_OPTIONS", ""), *SMALL_JVM]),
        }
        self.run("create-dagster", "project", name, "--no-uv-sync", cwd=folder)

    def run(self, *command, cwd=None, status=0):
        environment = {**os.environ, **self.environment}
        done = subprocess.run(command, cwd=cwd or self.root, env=environment, capture_output=True, text=True)
        assert done.returncode == status, (done.stdout + done.stderr)[-6000:]
        return done.stdout


def asset_keys(port):
    query = json.dumps({"query": "{assetNodes {assetKey {path}}}"}).encode()
    request = urllib.request.Request(
        f"http://{HOST}:{port}/graphql", query, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return sorted(
            "/".join(node["assetKey"]["path"]) for node in json.load(response)["data"]["assetNodes"]
        )


@pytest.mark.matrix
def test_dg_lists_scaffolds_checks_and_serves_the_components(tmp_path):
    project, port = Project(tmp_path, "started"), free_port()
    listed = project.run("dg", "list", "components", "--json")
    for kind in ("IPS", "IcebergSource", "IncrementalAsset"):
        assert f"dagster_ips.components.{kind}Component" in listed
    for command in examples("yaml.md", "sh")[0].splitlines():
        # `dg dev` loads all that `dg check defs` would.
        if command not in ("dg check defs", "dg dev"):
            project.run(*command.split())
    with Process(
        [BIN / "dg", "dev", "--host", HOST, "--port", str(port), "--no-check-yaml"],
        log=project.root / "dev.log",
        ready=lambda: asset_keys(port),
        environment=project.environment,
    ):
        assert asset_keys(port) == ["analytics/clean_events", "raw/events"]

    file = project.defs / "clean_events" / "defs.yaml"
    file.write_text(file.read_text().replace("# strategy: {type: MergeRows", "strategy: {type: AppendRow"))
    report = project.run("dg", "check", "yaml", status=1)
    assert "clean_events/defs.yaml" in report
    assert "'AppendRow' is not one of" in report


def test_the_yaml_pipeline_gives_the_same_tables_as_the_python_one(spark, tmp_path, monkeypatch):
    project = Project(tmp_path, "viewing")
    shutil.copytree(CHECKOUT / "example_project" / "playback_yaml", project.defs, dirs_exist_ok=True)
    # The tests' Spark session has another catalog under the default name.
    settings = project.defs / "ips" / "defs.yaml"
    settings.write_text(settings.read_text().replace("local:", "name: viewing\n    local:"))
    monkeypatch.syspath_prepend(project.root / "src")
    defs, instance = (
        dg.load_from_defs_folder(path_within_project=project.defs),
        dg.DagsterInstance.ephemeral(),
    )
    tables = IcebergCatalog.local(project.root / "warehouse", name="viewing").load()
    for days, mode in ((8, "full"), (2, "incremental")):
        batch = FEED.land(tables, days=days)
        assert [run.mode for run in report_runs(run_until_idle(defs, instance))] == [mode] * 3
    assert any(event.event_ts.day <= 8 for event in batch.events)

    in_python = ExampleLake(spark, tmp_path / "python")
    FEED.land(in_python.tables, days=10)
    in_python.catch_up()
    for name in ("playback_daily", "playback_daily_agg", "playback_rolling_7d"):
        ours, theirs = (
            c.load_table(f"analytics.{name}").scan().to_polars() for c in (tables, in_python.tables)
        )
        assert ours.height > 100
        assert ours.schema == theirs.schema
        assert sorted(ours.rows()) == sorted(theirs.rows())
