"""Read a Structured Streaming checkpoint through Spark, as only Spark may have access to its storage."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from dagster_ips.jvm import java_errors
from dagster_ips.landing.epochs import NO_EPOCH


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's query id and epochs. The defaults describe a missing checkpoint."""

    query: str | None = None
    planned: int = NO_EPOCH
    """The last epoch in the offset log. After a restart Spark replays this epoch, unless it was committed."""
    committed: int = NO_EPOCH


def read_checkpoint(spark: SparkSession, location: str) -> Checkpoint:
    try:
        files = _read(spark, location, "{metadata,offsets,commits}").inputFiles()
    except AnalysisException as error:
        if not java_errors.has_condition(error, "PATH_NOT_FOUND"):
            raise
        return Checkpoint()
    logs = {(m[1], int(m[2])) for file in files if (m := re.search(r"/(offsets|commits)/(\d+)$", file))}
    planned = max((epoch for log, epoch in logs if log == "offsets"), default=NO_EPOCH)
    committed = planned if ("commits", planned) in logs else max(planned - 1, NO_EPOCH)
    query = None
    if any(file.endswith("/metadata") for file in files):
        with suppress(ValueError, LookupError, TypeError):
            query = str(json.loads(_read(spark, location, "{metadata}").collect()[0][0])["id"])
    return Checkpoint(query, planned, committed)


def _read(spark: SparkSession, location: str, pattern: str) -> DataFrame:
    glob = re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", location) + f"/{pattern}"
    # The path is given twice. With a single path, Spark looks for a file sink's log in it, and prints a stack
    # trace if the path is a glob.
    return spark.read.text([glob, glob], recursiveFileLookup=True)
