"""Run a streaming DataFrame into an Iceberg table."""

from __future__ import annotations

import atexit
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import DataFrame, SparkSession, functions as F
from pyspark.sql.streaming.query import StreamingQuery

from dagster_ips.landing.definition import Landing
from dagster_ips.landing.epochs import RUN, LastLandedEpoch
from dagster_ips.spark.overrides import overriding_briefly

_WATCH_SECONDS = 0.1


class Stream:
    """A running query. A thread polls it, so that cancelling the run never interrupts a call to Spark."""

    def __init__(self, query: StreamingQuery, run_seconds: float | None) -> None:
        self.id = str(query.id)
        self.failure: Exception | None = None
        self._query = query
        self._deadline = time.monotonic() + (run_seconds or math.inf)
        self._has_ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for the query to end, and return whether it has."""
        return self._has_ended.wait(seconds)

    def _watch(self) -> None:
        try:
            while self._query.isActive and time.monotonic() < self._deadline:
                time.sleep(_WATCH_SECONDS)
            # Let the current batch finish, or a batch that takes longer than run_seconds would never land.
            last = self._last_batch()
            while self._query.isActive and self._last_batch() == last and not self._is_idle():
                time.sleep(_WATCH_SECONDS)
            self._query.stop()
            self.failure = self._query.exception()
        except Exception as error:
            self.failure = error
        finally:
            self._has_ended.set()

    def _last_batch(self) -> object:
        progress = self._query.lastProgress
        return progress and progress["timestamp"]

    def _is_idle(self) -> bool:
        status = self._query.status
        return not status["isTriggerActive"] and status["message"].startswith("Waiting")


@contextmanager
def stream_into(
    spark: SparkSession, rows: DataFrame, name: str, landing: Landing, properties: Mapping[str, str], run: str
) -> Iterator[Stream]:
    """Land what is available, or keep landing for `run_seconds`. The query never outlives the block."""
    query_name = f"dagster_ips_{run}"
    options = {
        "checkpointLocation": landing.checkpoint,
        f"snapshot-property.{RUN}": run,
        # Each partition goes to one task, which sorts its rows and so has one file open at a time.
        "distribution-mode": properties.get("write.distribution-mode", "hash"),
        "fanout-enabled": properties.get("write.spark.fanout.enabled", "false"),
    }
    # Unlike a batch write, a streaming one neither casts columns nor matches them by name.
    writer = rows.to(spark.table(name).schema).writeStream.format("iceberg").outputMode("append")
    if landing.run_seconds is None:
        writer = writer.trigger(availableNow=True)
    else:
        writer = writer.trigger(processingTime=f"{round(landing.trigger_seconds * 1000)} milliseconds")

    def stop() -> None:
        # Find the query by name, because a cancellation can come before `toTable` has returned it.
        for query in spark.streams.active:
            if query is not None and query.name == query_name:
                query.stop()

    # If the process exits while this generator is suspended, a Spark Connect server would keep the query
    # running.
    atexit.register(stop)
    try:
        yield Stream(writer.options(**options).queryName(query_name).toTable(name), landing.run_seconds)
    finally:
        atexit.unregister(stop)
        stop()


def commit_marker(spark: SparkSession, name: str, landed: LastLandedEpoch) -> None:
    """Commit an empty marker snapshot with Spark, for a table that PyIceberg cannot write. Needs Spark 4."""
    # Session settings are used, because Spark lower-cases the keys of write options.
    settings = {f"spark.sql.iceberg.snapshot-property.{key}": value for key, value in landed.marker.items()}
    with overriding_briefly(spark, settings):
        spark.table(name).where(F.lit(False)).writeTo(name).append()
