"""Count a session's Spark jobs."""

from __future__ import annotations

from pyspark.sql import SparkSession

from dagster_ips.spark.session import is_connect


def job_count(spark: SparkSession) -> int:
    """The jobs that the session's context has started so far. Spark Connect does not tell, and gives 0.

    The public status tracker forgets old jobs, and hears of new ones only after a delay.
    """
    return 0 if is_connect(spark) else int(spark._jsparkSession.sparkContext().dagScheduler().numTotalJobs())
