"""Count a session's Spark jobs, and the time of their tasks."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession

from dagster_ips.spark.java import compiled
from dagster_ips.spark.session import is_connect


def job_count(spark: SparkSession) -> int:
    """The jobs that the session's context has started so far. Spark Connect does not tell, and gives 0.

    The public status tracker forgets old jobs, and hears of new ones only after a delay.
    """
    return 0 if is_connect(spark) else int(spark._jsparkSession.sparkContext().dagScheduler().numTotalJobs())


def task_seconds(spark: SparkSession, *, only_cpu: bool) -> float:
    """A running total of the time that the context's tasks took. Spark Connect does not tell, and gives 0.

    With `only_cpu`, other work on the machine does not add to it, and neither does a Python worker.
    """
    return 0 if is_connect(spark) else float(_task_times(spark.sparkContext).seconds(only_cpu))


@lru_cache(maxsize=1)
def _task_times(context: SparkContext) -> Any:
    listener = compiled("TaskTimes")
    context._jsc.sc().addSparkListener(listener)
    return listener
