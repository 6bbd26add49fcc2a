"""Latency when Dagster's daemon launches a run for each commit. The daemon also loads this module."""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from socket import socket
from statistics import mean

import dagster as dg
import pyspark

from benchmarks.latency import Chain
from benchmarks.report import Table, progress
from benchmarks.site import SPARK, Site
from dagster_ips import IcebergCatalog, IPSIOManager, build_ips_sensor, iceberg_source

_CHECKOUT = Path(__file__).parents[1]
_TICK_SECONDS = 5
"""How often Dagster's daemon looks at its sensors."""


def _chains(catalog: IcebergCatalog, namespace: str) -> list[Chain]:
    return [Chain(catalog, f"{namespace}_{stages}", stages) for stages in (1, 3)]


@dg.definitions
def defs() -> dg.Definitions:
    local, remote = IcebergCatalog.local(os.environ["BENCH_WAREHOUSE"]), os.environ["BENCH_REMOTE"]
    spark = {"spark.remote": remote} if remote else SPARK
    catalog = IcebergCatalog(
        name=local.name, properties=local.properties, spark_properties=spark, jars=[] if remote else None
    )
    chains = _chains(catalog, os.environ["BENCH_NAMESPACE"])
    return dg.Definitions(
        [
            *(iceberg_source(chain.tables[0]) for chain in chains),
            *(a for chain in chains for a in chain.assets()),
        ],
        sensors=[
            build_ips_sensor(
                linger_seconds=10, minimum_interval_seconds=1, default_status=dg.DefaultSensorStatus.RUNNING
            )
        ],
        resources={"ips": IPSIOManager(catalog=catalog)},
    )


@contextmanager
def _server(command: Sequence[str | Path], log: Path, **environment: str) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=_CHECKOUT,
            env={**os.environ, **environment},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def _connect_server(site: Site) -> Iterator[str]:
    with socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    binding = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    home = Path(pyspark.__file__).parent
    command: list[str | Path] = [
        home / "bin" / "spark-submit",
        *(
            f"--conf={key}={value}"
            for key, value in {**site.catalog.spark_config(), **SPARK, **binding}.items()
        ),
        "--class=org.apache.spark.sql.connect.service.SparkConnectServer",
        "spark-internal",
    ]
    # The client retries until the server answers.
    with _server(command, site.folder / "connect.log", SPARK_HOME=str(home)):
        yield f"sc://127.0.0.1:{port}"


def _script_trip(site: Site, chain: Chain, remote: str) -> float:
    """The script starts the moment that the commit is made, and is told which rows are new."""
    source, target = (f"{site.catalog.name}.{table}" for table in chain.tables)
    settings = {"spark.remote": remote} if remote else {**site.catalog.spark_config(), **SPARK}
    first_id, script = chain.rows_sent, Path(__file__).with_name("bare_script.py")
    sent = chain.send()
    subprocess.run(
        [sys.executable, "-I", str(script), json.dumps(settings), source, target, str(first_id)],
        check=True,
        capture_output=True,
    )
    return (chain.arrival() - sent) / 1000


def _wait_until_idle(home: Path) -> None:
    with dg.DagsterInstance.from_config(str(home)) as instance:
        while not all(run.is_finished for run in instance.get_runs(limit=5)):
            time.sleep(0.5)


def sensor_latency(site: Site, commits: int) -> Iterator[Table]:
    """The three contenders take turns, each while the daemon runs and nothing else does."""
    rows, pauses = [], random.Random(0)
    for number, title in enumerate(("A new JVM for each run", "Spark Connect")):
        home, namespace = site.folder / f"dagster_{number}", f"sensed_{number}"
        home.mkdir()
        (home / "dagster.yaml").write_text((_CHECKOUT / "example_project" / "dagster.yaml").read_text())
        chains, bare = _chains(site.catalog, namespace), Chain(site.catalog, f"{namespace}_bare", 1)
        bare.create_tables()
        for chain in chains:
            chain.send()
        with ExitStack() as servers:
            remote = servers.enter_context(_connect_server(site)) if number else ""
            environment = {
                "DAGSTER_HOME": str(home),
                "BENCH_WAREHOUSE": str(site.warehouse),
                "BENCH_NAMESPACE": namespace,
                "BENCH_REMOTE": remote,
            }
            daemon: list[str | Path] = [
                Path(sys.executable).with_name("dagster-daemon"),
                "run",
                "-m",
                __name__,
            ]
            servers.enter_context(_server(daemon, home / "daemon.log", **environment))
            for chain in chains:
                chain.arrival()
            trips: list[list[float]] = [[], [], []]
            script, one, three = trips
            for _ in range(commits):
                for chain, seconds in zip(chains, (one, three), strict=True):
                    _wait_until_idle(home)
                    time.sleep(pauses.uniform(2, 2 + _TICK_SECONDS))
                    seconds.append(chain.trip(poll_seconds=2))  # The script has no polls beside it.
                _wait_until_idle(home)
                script.append(_script_trip(site, bare, remote))
                progress(f"{title}: {', '.join(f'{each[-1]:.1f} s' for each in trips)}")
        bare_s, one_s, three_s = map(mean, trips)
        rows.append(
            (
                title,
                f"{one_s / bare_s:.2f}",
                f"{three_s / one_s:.2f}",
                *(f"{mean(each):.1f}" for each in trips),
            )
        )
    header = (
        "By the sensor",
        "One stage / script",
        "Three / one",
        "Script, s",
        "One stage, s",
        "Three stages, s",
    )
    yield Table(header, rows)
