"""Find out when the clock next changes a query's result, so that the sensor can tell without a JVM."""

from __future__ import annotations

import re

from pyspark.sql import DataFrame

from dagster_ips.iceberg.cursor import Clock
from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.spark.rows import plan_text

_TIME = r"\b(?:current_timestamp|now|localtimestamp)\((?:Some\([^()]*\))?\)"


def clock_of(query: ParsedQuery) -> Clock | None:
    """When the query's result next changes. `None` if the clock is unused, or only gives load times."""
    if (instant := query.instant) is None:
        return None
    values = instant.values_in(instant.catalyst.seq([query.root.java]))
    standing = [value for value in values if not instant.is_continuous(value)]
    return Clock(
        instant=instant.micros,
        next_change=min(map(instant.next_change, standing), default=instant.micros + 400 * MICROS_PER_DAY),
        is_continuous=len(standing) < len(values),
    )


def clock_from_plan_text(rows: DataFrame, instant: int) -> Clock | None:
    """For a query that cannot be read, as over Spark Connect. Any use of the clock counts as continuous."""
    text = plan_text(rows)
    uses = [r"\bcurrent_date\(", rf"{_TIME}(?! AS |[#:])"]  # With # or a colon, it is a column's name.
    for column in set(re.findall(rf"{_TIME} AS [^#\n]*(#\d+)", text)):  # A load time, if it is only copied.
        uses.append(rf"{column}(?![\d,\]]| AS )|\b(Filter|Join) .*{column}\b")
    if not re.search("|".join(uses), text):
        return None
    return Clock(instant=instant, next_change=instant + MICROS_PER_DAY, is_continuous=True)
