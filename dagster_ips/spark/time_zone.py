"""The session's time zone, by the JVM's own rules: Python's copy of the zone database may differ."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from cachetools import cached
from pyspark.sql import SparkSession

from dagster_ips.iceberg.ranges import MICROS_PER_HOUR
from dagster_ips.spark.overrides import also_excluding, overriding

TIME_ZONE = "spark.sql.session.timeZone"
UTC_NAMES = frozenset({"UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00", "UCT", "Zulu", "Universal"})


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


def exact_date_filters(spark: SparkSession) -> AbstractContextManager[None]:
    """Keep Spark from rewriting a filter on `to_date(ts)` as one range of `ts`, where that loses rows."""
    loses_rows = not is_utc(spark) and _has_split_days(spark)
    return overriding(spark, also_excluding(spark, "UnwrapCastInBinaryComparison") if loses_rows else {})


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
