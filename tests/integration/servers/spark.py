"""A Spark Connect server and a standalone cluster, from the installed PySpark."""

import json
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyspark

from tests.integration.servers.process import HOST, SMALL_JVM, Process, accepts, free_port, http_get

WORKERS = 2

SMALL_SESSION = {
    "spark.driver.host": HOST,
    "spark.driver.bindAddress": HOST,
    "spark.driver.extraJavaOptions": " ".join(SMALL_JVM),
    "spark.executor.extraJavaOptions": " ".join(SMALL_JVM),
    "spark.executor.memory": "768m",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "2",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}

_HOME = Path(pyspark.__file__).parent
_ENVIRONMENT = {"SPARK_HOME": str(_HOME), "PYSPARK_PYTHON": sys.executable}


@contextmanager
def connect_server(folder: Path, settings: Mapping[str, str]) -> Iterator[str]:
    """Yields the address for `spark.remote`."""
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port()
    settings = {
        "spark.master": "local[2]",
        **SMALL_SESSION,
        **settings,
        "spark.connect.grpc.binding.address": HOST,
        "spark.connect.grpc.binding.port": str(port),
    }
    command = [
        _HOME / "bin" / "spark-submit",
        *(f"--conf={key}={value}" for key, value in settings.items()),
        "--class=org.apache.spark.sql.connect.service.SparkConnectServer",
        "spark-internal",
    ]
    with Process(command, log=folder / "connect.log", ready=lambda: accepts(port), environment=_ENVIRONMENT):
        yield f"sc://{HOST}:{port}"


@contextmanager
def standalone_cluster(folder: Path) -> Iterator[str]:
    """Yields the address for `spark.master`, once both workers have joined."""
    folder.mkdir(parents=True, exist_ok=True)
    port, status_port = free_port(), free_port()
    master = f"spark://{HOST}:{port}"
    environment = {
        **_ENVIRONMENT,
        "SPARK_DAEMON_MEMORY": "256m",
        "SPARK_DAEMON_JAVA_OPTS": " ".join([*SMALL_JVM, "-Dspark.master.rest.enabled=false"]),
    }

    def daemon(name: str, arguments: list[str], workers: int) -> Process:
        status = f"http://{HOST}:{status_port}/json/"
        return Process(
            [_HOME / "bin" / "spark-class", *arguments],
            log=folder / f"{name}.log",
            ready=lambda: json.loads(http_get(status))["aliveworkers"] == workers,
            environment=environment,
            stop_signal=signal.SIGKILL,
        )

    with ExitStack() as stack:
        listen = ["--host", HOST, "--port", str(port), "--webui-port", str(status_port)]
        stack.enter_context(daemon("master", ["org.apache.spark.deploy.master.Master", *listen], 0))
        for number in range(1, WORKERS + 1):
            listen = ["--host", HOST, "--webui-port", str(free_port())]
            resources = ["--cores", "1", "--memory", "1g", "--work-dir", str(folder / f"worker-{number}")]
            worker = ["org.apache.spark.deploy.worker.Worker", *listen, *resources, master]
            stack.enter_context(daemon(f"worker-{number}", worker, number))
        yield master
