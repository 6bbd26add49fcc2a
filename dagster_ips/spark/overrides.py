"""Change settings of the user's Spark session for the length of a block."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import SparkSession

EXCLUDED_RULES = "spark.sql.optimizer.excludedRules"
NO_CONSTRAINTS = {"spark.sql.constraintPropagation.enabled": "false"}
WHOLE_PLAN_TEXT = {"spark.sql.debug.maxToStringFields": str(2**31 - 1)}
"""By default, Spark prints only the first 25 expressions of an operator."""

SETTINGS_LOCK = threading.RLock()
"""Held while settings are changed for one call, or recorded. Runs in different threads can share a session,
and one would otherwise take the other's temporary setting for the user's, and record or restore it."""


@contextmanager
def overriding(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    before = {key: spark.conf.get(key, None) for key in settings}
    try:
        for key, value in settings.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, old in before.items():
            if old is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, old)


@contextmanager
def overriding_briefly(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """`overriding` for a block that runs none of the user's code, and so can hold `SETTINGS_LOCK`."""
    with SETTINGS_LOCK, overriding(spark, settings):
        yield


def also_excluding(spark: SparkSession, *rules: str) -> dict[str, str]:
    """The setting that excludes these optimizer rules, along with those that the session excludes."""
    names = (f"org.apache.spark.sql.catalyst.optimizer.{rule}" for rule in rules)
    return {EXCLUDED_RULES: ",".join(filter(None, [spark.conf.get(EXCLUDED_RULES, None), *names]))}
