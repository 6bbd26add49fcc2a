"""The example project under `dagster dev`, with a warehouse and an instance of its own."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import dagster as dg
import polars as pl

from dagster_ips import IcebergCatalog
from tests.integration.servers.process import HOST, SMALL_JVM, Process, free_port, http_get

CHECKOUT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class ExampleDeployment:
    url: str
    warehouse: Path
    instance: dg.DagsterInstance
    server: Process
    failed_on_purpose: set[str] = field(default_factory=set)

    def land(self, *arguments: str) -> None:
        """Run the command behind `make events`."""
        subprocess.run(
            [sys.executable, "-m", "example_project.land", *arguments],
            cwd=CHECKOUT,
            env={**os.environ, "EXAMPLE_CATALOG": "", "EXAMPLE_WAREHOUSE": str(self.warehouse)},
            check=True,
        )

    def read(self, table: str) -> pl.DataFrame:
        return IcebergCatalog.local(self.warehouse).load().load_table(table).scan().to_polars()

    def materializations(self, table: str) -> list[dg.EventLogRecord]:
        """Newest first."""
        return list(self.instance.fetch_materializations(dg.AssetKey(table.split(".")), limit=1000).records)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for the condition to hold with no run in flight. A failed run fails the test at once."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            runs = self.instance.get_runs()
            for run in runs:
                assert not run.is_failure or run.run_id in self.failed_on_purpose, self._errors(run)
            if all(run.is_finished for run in runs) and condition():
                return
            time.sleep(2)
        raise TimeoutError(f"Still waiting after {PATIENCE_SECONDS} s. See the log beside {self.warehouse}.")

    def wait_for_event(self, kind: str, earlier_runs: Collection[str], table: str) -> str:
        """The id of the first new run in which this table's step logs such an event."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for run_id in set(self.instance.get_run_ids()).difference(earlier_runs):
                events = self.instance.all_logs(run_id, of_type=dg.DagsterEventType[kind])
                if any(event.step_key == table.replace(".", "__") for event in events):
                    return run_id
            time.sleep(0.3)
        raise TimeoutError(f"No {kind} for {table} after {PATIENCE_SECONDS} s.")

    def _errors(self, run: dg.DagsterRun) -> str:
        failures = {dg.DagsterEventType[name] for name in ("STEP_FAILURE", "RUN_FAILURE", "ENGINE_EVENT")}
        events = self.instance.all_logs(run.run_id, of_type=failures)
        return "\n".join(
            f"{event.message} {event.get_dagster_event().event_specific_data}" for event in events
        )


@contextmanager
def deploy_example(folder: Path, *, playback_days: int, flight_days: int) -> Iterator[ExampleDeployment]:
    """Land some history, then start the webserver and the daemon on workspace.yaml."""
    shutil.copy(CHECKOUT / "example_project" / "dagster.yaml", folder)
    port, warehouse = free_port(), folder / "warehouse"
    dagster, workspace = Path(sys.executable).with_name("dagster"), CHECKOUT / "workspace.yaml"
    server = Process(
        [dagster, "dev", "--workspace", workspace, "--host", HOST, "--port", str(port)],
        log=folder / "dagster.log",
        ready=lambda: http_get(f"http://{HOST}:{port}/server_info"),
        environment={
            "DAGSTER_HOME": str(folder),
            # On a busy machine, starting a run can take longer than the default of 60 s.
            "DAGSTER_GRPC_TIMEOUT_SECONDS": str(PATIENCE_SECONDS),
            "EXAMPLE_CATALOG": "",
            "EXAMPLE_WAREHOUSE": str(warehouse),
            "JAVA_TOOL_OPTIONS": " ".join([os.environ.get("JAVA_TOOL_OPTIONS", ""), *SMALL_JVM]),
        },
    )
    with dg.DagsterInstance.from_config(str(folder)) as instance:
        deployment = ExampleDeployment(f"http://{HOST}:{port}", warehouse, instance, server)
        deployment.land("playback", "--days", str(playback_days))
        deployment.land("flights", "--days", str(flight_days))
        with server:
            yield deployment
