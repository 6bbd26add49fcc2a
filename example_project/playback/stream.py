"""Playback events through Kafka: send them to a topic, and land that topic in raw.playback."""

from datetime import timedelta

import dagster as dg
from pyiceberg.catalog import Catalog
from pyspark.sql import DataFrame, SparkSession, functions as F

from dagster_ips import landing_asset
from example_project.playback.feed import FIRST_DAY, PlaybackBatch, PlaybackFeed, create_test_accounts
from example_project.settings import Kafka

TOPIC = "playback"
SENT_DAYS = "example.sent-days"
EVENT = (
    "event_id long, account_id long, title_id long, seconds long, event_ts timestamp, received_at timestamp"
)


def playback_from(kafka: Kafka) -> dg.AssetsDefinition:
    """It takes the place of the outside table, under the same key, so the later stages do not change."""

    @landing_asset(
        "raw.playback", partition_by=["days(event_ts)"], checkpoint=kafka.checkpoint, group_name="playback"
    )
    def playback(spark: SparkSession) -> DataFrame:
        """Playback events from Kafka, each under the day on which it happened."""
        options = {
            "kafka.bootstrap.servers": kafka.servers,
            "subscribe": TOPIC,
            "startingOffsets": "earliest",
        }
        messages = spark.readStream.format("kafka").options(**options).load()
        return messages.select(F.from_json(F.col("value").cast("string"), EVENT).alias("e")).select("e.*")

    return playback


def days_sent(catalog: Catalog) -> int:
    return (
        int(catalog.load_namespace_properties("raw").get(SENT_DAYS, 0))
        if catalog.namespace_exists("raw")
        else 0
    )


def send(spark: SparkSession, kafka: Kafka, catalog: Catalog, feed: PlaybackFeed, days: int) -> PlaybackBatch:
    """Send the next days of arrivals to the topic, as JSON."""
    create_test_accounts(catalog)
    first = days_sent(catalog)
    events = [event for day in range(first, first + days) for event in feed.arrivals(day)]
    messages = spark.createDataFrame(events, EVENT).select(F.to_json(F.struct("*")).alias("value"))
    messages.write.format("kafka").option("kafka.bootstrap.servers", kafka.servers).option(
        "topic", TOPIC
    ).save()
    catalog.update_namespace_properties("raw", updates={SENT_DAYS: str(first + days)})
    return PlaybackBatch(FIRST_DAY + timedelta(days=first + days - 1), events)
