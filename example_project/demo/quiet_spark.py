"""Start a Spark session whose JVM logs to a file rather than to the terminal."""

import os
from pathlib import Path

from pyspark.sql import SparkSession


def start_spark(config: dict[str, str], log: Path) -> SparkSession:
    """The JVM inherits stdout and stderr when it starts, so they point at the log for just that long."""
    terminal = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with log.open("w") as file:
            for descriptor in terminal:
                os.dup2(file.fileno(), descriptor)
        return SparkSession.builder.config(map=dict(config)).getOrCreate()
    finally:
        for descriptor, original in terminal.items():
            os.dup2(original, descriptor)
            os.close(original)
