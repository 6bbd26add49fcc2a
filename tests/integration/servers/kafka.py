"""A Kafka broker that is its own controller."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyspark

from tests.integration.servers.install import maven_jars, run
from tests.integration.servers.process import HOST, SMALL_JVM, Process, free_port

_BROKER = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")
_SCALA = "2.12" if pyspark.__version__.startswith("3.") else "2.13"

SPARK_PACKAGE = f"org.apache.spark:spark-sql-kafka-0-10_{_SCALA}:{pyspark.__version__}"
"""Add this to `spark.jars.packages` to read and write topics."""


@dataclass(frozen=True)
class Kafka:
    bootstrap_servers: str
    process: Process


@contextmanager
def kafka_broker(folder: Path) -> Iterator[Kafka]:
    """A topic is made, with two partitions, when it is first written to."""
    folder.mkdir(parents=True, exist_ok=True)
    broker, controller = f"{HOST}:{free_port()}", f"{HOST}:{free_port()}"
    settings = {
        "node.id": 1,
        "process.roles": "broker,controller",
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://{broker},CONTROLLER://{controller}",
        "log.dirs": folder / "topics",
        "num.partitions": 2,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "log.cleaner.dedupe.buffer.size": 2**21,
    }
    config = folder / "server.properties"
    config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    classpath = os.pathsep.join(map(str, maven_jars("kafka", _BROKER)))
    java = ("java", *SMALL_JVM, "-Xmx512m", "-cp", classpath)
    run(
        *java,
        "kafka.tools.StorageTool",
        "format",
        "--cluster-id",
        "ZGFnc3Rlci1pcHMtdGVzdA",
        "--config",
        config,
    )

    log = folder / "kafka.log"
    with Process(
        [*java, "kafka.Kafka", config],
        log=log,
        ready=lambda: "Kafka Server started" in log.read_text(),
        stop_signal=signal.SIGKILL,
    ) as process:
        yield Kafka(broker, process)
