"""Latency when Dagster's daemon launches a run for each commit. The daemon also loads this module."""

from __future__ import annotations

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

import dagster as dg
import pyspark

from benchmarks.latency import Chain, summary
from benchmarks.report import Table, progress
from benchmarks.site import SPARK, Site
from dagster_ips import IcebergCatalog, IPSIOManager, build_ips_sensor, iceberg_source

_CHECKOUT = Path(__file__).parents[1]
_TICK_SECONDS = 5


@dg.definitions
def defs() -> dg.Definitions:
    local, remote = IcebergCatalog.local(os.environ["BENCH_WAREHOUSE"]), os.environ["BENCH_REMOTE"]
    spark = {"spark.remote": remote} if remote else SPARK
    catalog = IcebergCatalog(
        name=local.name, properties=local.properties, spark_properties=spark, jars=[] if remote else None
    )
    chain = Chain(catalog, os.environ["BENCH_NAMESPACE"], 3)
    return dg.Definitions(
        [iceberg_source(chain.tables[0]), *chain.assets()],
        sensors=[
            build_ips_sensor(
                minimum_interval_seconds=_TICK_SECONDS, default_status=dg.DefaultSensorStatus.RUNNING
            )
        ],
        resources={"ips": IPSIOManager(catalog=catalog)},
        executor=dg.in_process_executor,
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


def sensor_latency(site: Site, commits: int) -> Iterator[Table]:
    rows, pauses = [], random.Random(0)
    for number, title in enumerate(("A new JVM for each run", "Spark Connect")):
        chain, home = Chain(site.catalog, f"sensed_{number}", 3), site.folder / f"dagster_{number}"
        home.mkdir()
        (home / "dagster.yaml").write_text((_CHECKOUT / "example_project" / "dagster.yaml").read_text())
        chain.send()
        with ExitStack() as servers:
            environment = {
                "DAGSTER_HOME": str(home),
                "BENCH_WAREHOUSE": str(site.warehouse),
                "BENCH_NAMESPACE": f"sensed_{number}",
                "BENCH_REMOTE": servers.enter_context(_connect_server(site)) if number else "",
            }
            daemon: list[str | Path] = [
                Path(sys.executable).with_name("dagster-daemon"),
                "run",
                "-m",
                __name__,
            ]
            servers.enter_context(_server(daemon, home / "daemon.log", **environment))
            chain.arrival()
            first, last = [], []
            for _ in range(commits):
                time.sleep(pauses.uniform(1, 1 + _TICK_SECONDS))
                sent = chain.send()
                first.append((chain.arrival(1) - sent) / 1000)
                last.append((chain.arrival() - sent) / 1000)
                progress(f"{title}: {first[-1]:.1f} s, {last[-1]:.1f} s")
        rows.append((title, *summary(first), *summary(last)))
    yield Table(
        ("Seconds, by the sensor", "One stage, median", "95th", "Chain of three, median", "95th"), rows
    )
