"""A process with Spark's Kafka connector, which sends events to a topic and lands it."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
from pyspark.sql import SparkSession, functions as F

from dagster_ips import IcebergCatalog, IPSError, landing_asset
from tests.integration.servers.kafka import SPARK_PACKAGE
from tests.lake import Lake, start_spark

NAMESPACE, TOPIC, PASSWORD = "streams", "events", "not-for-the-log"
LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule"


def catalog_in(folder):
    local = IcebergCatalog.local(folder / "warehouse")
    jars = {"spark.jars.packages": SPARK_PACKAGE}
    return IcebergCatalog(name=local.name, properties=local.properties, spark_properties=jars)


def send(spark, broker, ids):
    rows = spark.range(ids.start, ids.stop).select(F.col("id").cast("string").alias("value"))
    rows.withColumn("key", F.col("value")).write.format("kafka").options(
        **{"kafka.bootstrap.servers": broker, "topic": TOPIC}
    ).save()


def events(folder, broker, login=None, **options):
    @landing_asset(
        f"{NAMESPACE}.raw", partition_by=["hours(ts)"], checkpoint=folder / "checkpoint", **options
    )
    def landed(spark):
        source = {"kafka.bootstrap.servers": broker, "subscribe": TOPIC, "startingOffsets": "earliest"}
        messages = spark.readStream.format("kafka").options(**source, **(login or {})).load()
        ids = messages.select(F.col("value").cast("string").cast("long").alias("id"))
        return ids.withColumn("ts", F.timestamp_seconds(F.col("id") % 5 * 3600))

    return landed


def hang_between_the_two_commits(folder, broker):
    catalog = catalog_in(folder)
    spark = start_spark(catalog)

    def second_batch():
        while not (folder / "checkpoint/commits/0").exists():
            time.sleep(0.05)
        # Spark reads this file before it writes it, and opening a pipe blocks.
        os.mkfifo(folder / "checkpoint/commits/1")
        send(spark, broker, range(100, 200))

    send(spark, broker, range(100))
    threading.Thread(target=second_batch, daemon=True).start()
    Lake(spark, catalog, NAMESPACE).run(events(folder, broker, run_seconds=600, trigger_seconds=0.5))


def resume_over_spark_connect(folder, broker, remote):
    spark = SparkSession.builder.remote(remote).getOrCreate()
    lake = Lake(spark, catalog_in(folder), NAMESPACE)
    send(spark, broker, range(200, 300))
    drained = lake.run(events(folder, broker))["rows_landed"]
    send(spark, broker, range(300, 310))
    kept_on = lake.run(events(folder, broker, run_seconds=0.1))
    assert kept_on.events[0].metadata["dagster_ips/rows_landed"].value == 10

    unquoted = {
        "kafka.security.protocol": "SASL_PLAINTEXT",
        "kafka.sasl.mechanism": "PLAIN",
        "kafka.sasl.jaas.config": f"{LOGIN} required {PASSWORD};",
    }
    with pytest.raises(IPSError) as caught:
        lake.run(events(folder, broker, unquoted))
    logs = [entry for run in lake.instance.get_run_ids() for entry in lake.instance.all_logs(run)]
    assert PASSWORD not in f"{caught.value} {logs}"
    print(caught.value, drained)


if __name__ == "__main__":
    folder, broker, *remote = sys.argv[1:]
    (resume_over_spark_connect if remote else hang_between_the_two_commits)(Path(folder), broker, *remote)
