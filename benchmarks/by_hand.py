"""Netflix's patterns as a careful engineer writes them: literal date bounds, and merge-on-read targets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import DataFrame, functions as F

from benchmarks.site import Site

MERGE_ON_READ = {"write.merge.mode": "merge-on-read"}
_SAME_TOTAL = "t.event_date = s.event_date AND t.account_id = s.account_id"


class Follower:
    """A cursor on a source that only grows, kept in memory."""

    def __init__(self, site: Site, table: str) -> None:
        self._site, self._table = site, table
        self._cursor = site.head(table)

    def advance(self) -> DataFrame:
        start, self._cursor = self._cursor, self._site.head(self._table)
        span = {"start-snapshot-id": str(start), "end-snapshot-id": str(self._cursor)}
        return self._site.spark.read.options(**span).table(self._table)


def days_of(rows: DataFrame) -> str:
    first, last = rows.agg(F.min("event_date"), F.max("event_date")).collect()[0]
    return f"event_date BETWEEN DATE '{first}' AND DATE '{last}'"


@contextmanager
def _as_view(rows: DataFrame) -> Iterator[str]:
    rows.createOrReplaceTempView("change")
    yield "change"
    rows.sparkSession.catalog.dropTempView("change")


def _merge(table: str, rows: DataFrame, on: str, matched: str) -> None:
    with _as_view(rows) as view:
        rows.sparkSession.sql(
            f"MERGE INTO {table} t USING {view} s ON {on} "
            f"WHEN MATCHED {matched} WHEN NOT MATCHED THEN INSERT *"
        )


def merge_latest(table: str, change: DataFrame, days: str) -> None:
    on = f"t.{days} AND t.event_date = s.event_date AND t.event_id = s.event_id"
    _merge(table, change, on, "AND s.received_at > t.received_at THEN UPDATE SET *")


def of_changed_keys(rows: DataFrame, change: DataFrame, days: str) -> DataFrame:
    keys = change.select("event_date", "account_id").distinct()
    return rows.where(days).join(F.broadcast(keys), keys.columns, "left_semi")


def replace_totals(table: str, totals: DataFrame, days: str) -> None:
    _merge(table, totals, f"t.{days} AND {_SAME_TOTAL}", "THEN UPDATE SET *")


def add_totals(table: str, totals: DataFrame, days: str) -> None:
    added = "THEN UPDATE SET plays = t.plays + s.plays, seconds = t.seconds + s.seconds"
    _merge(table, totals, f"t.{days} AND {_SAME_TOTAL}", added)
