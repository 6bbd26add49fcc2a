"""A Spark session for a process of its own, which spends as little as it can on anything but queries."""

import logging
import os
import sys
from functools import cache

from py4j.java_gateway import JVMView

from tests.lake import QUICK_JVM, start_spark

# Spark records a stack trace for each plan and RDD.
_JVM = "-Xms2g -Xmn700m -XX:MaxJavaStackTraceDepth=24"
_SETTINGS = {
    "spark.master": "local[1]",
    "spark.driver.memory": "3g",
    "spark.broadcast.blockSize": "64k",
    "spark.broadcast.checksum": "false",
    "spark.shuffle.checksum.enabled": "false",
    "spark.cleaner.periodicGC.interval": "3min",
}


def start_session(catalog, *, is_long):
    """Only a long run repays the optimizing compiler."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    compiler = "-XX:+UseSerialGC -XX:ReservedCodeCacheSize=512m" if is_long else QUICK_JVM
    spark = start_spark(catalog, **_SETTINGS, **{"spark.driver.extraJavaOptions": f"{_JVM} {compiler}"})
    # Iceberg serializes Hadoop's thousand default settings for each scan, and needs none of them.
    spark.sparkContext._jsc.hadoopConfiguration().clear()
    # PySpark looks a class up for each call, and a miss searches every jar.
    JVMView.__getattr__ = cache(JVMView.__getattr__)
    # It logs the stack of each expression that Spark refuses.
    logging.disable(logging.ERROR)
    return spark
