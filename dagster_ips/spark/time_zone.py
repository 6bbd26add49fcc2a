"""The session's time zone, by the JVM's own rules: Python's copy of the zone database may differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cachetools import cached
from pyspark.sql import SparkSession

from dagster_ips.iceberg.ranges import MICROS_PER_HOUR

TIME_ZONE = "spark.sql.session.timeZone"
UTC_NAMES = frozenset({"UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00", "UCT", "Zulu", "Universal"})
EXCLUDED_RULES = "spark.sql.optimizer.excludedRules"
_UNWRAP_CAST = "org.apache.spark.sql.catalyst.optimizer.UnwrapCastInBinaryComparison"


def is_utc(spark: SparkSession) -> bool:
    return spark.conf.get(TIME_ZONE) in UTC_NAMES


def utc_offsets(spark: SparkSession, moments: Iterable[int]) -> dict[int, tuple[int, int]]:
    """For each moment, the zone's min and max UTC offset within two days of it. All in microseconds."""
    wanted = set(moments)
    if not wanted or is_utc(spark):
        return dict.fromkeys(wanted, (0, 0))
    near = f"(moment + hour * {MICROS_PER_HOUR}L)"
    offset = f"unix_micros(from_utc_timestamp(timestamp_micros({near}), current_timezone())) - {near}"
    values = ", ".join(f"({moment:d}L)" for moment in wanted)
    found = spark.sql(
        f"SELECT moment, transform(sequence(-48, 48, 6), hour -> {offset}) FROM VALUES {values} AS t(moment)"
    )
    return {moment: (min(offsets), max(offsets)) for moment, offsets in found.collect()}


@contextmanager
def exact_date_filters(spark: SparkSession) -> Iterator[None]:
    """Keep Spark from rewriting a filter on `to_date(ts)` as one range of `ts`, where that loses rows."""
    excluded = spark.conf.get(EXCLUDED_RULES, None)
    if is_utc(spark) or not _has_split_days(spark):
        yield
        return
    spark.conf.set(EXCLUDED_RULES, ",".join(filter(None, [excluded, _UNWRAP_CAST])))
    try:
        yield
    finally:
        if excluded:
            spark.conf.set(EXCLUDED_RULES, excluded)
        else:
            spark.conf.unset(EXCLUDED_RULES)


@cached({}, key=lambda spark: spark.conf.get(TIME_ZONE))
def _has_split_days(spark: SparkSession) -> bool:
    """Whether the zone's clocks ever went back across midnight, from 1840 to 2040.

    A date is then two intervals.
    """

    def midnight(days_later: int) -> str:
        return f"unix_micros(CAST(date_from_unix_date(CAST(id AS INT) + {days_later}) AS TIMESTAMP_LTZ))"

    before_second_midnight = f"timestamp_micros({midnight(2)} - {48 * MICROS_PER_HOUR + 1}L)"
    went_back = f"{midnight(2)} - {midnight(0)} > {48 * MICROS_PER_HOUR}L"
    days = spark.range(-47_500, 25_600, numPartitions=1)
    return not days.where(f"{went_back} AND unix_date(to_date({before_second_midnight})) < id").isEmpty()
