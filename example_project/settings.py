"""Where the example's tables live and how Spark runs, as the environment says."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pyspark

from dagster_ips import IcebergCatalog

STATE_DIR = Path(__file__).resolve().parent.parent / ".example"

# Sized for a laptop and a few hundred thousand rows.
SMALL_SPARK = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "2",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
LOOPBACK_SPARK = {"spark.driver.bindAddress": "127.0.0.1", "spark.driver.host": "127.0.0.1"}


@dataclass(frozen=True)
class Kafka:
    """The broker that carries playback events, and where the landing asset keeps its place in them."""

    servers: str
    checkpoint: str


def kafka_from_environment() -> Kafka | None:
    """The broker that EXAMPLE_KAFKA names. Without one, events are written straight to raw.playback."""
    servers = os.environ.get("EXAMPLE_KAFKA")
    checkpoint = os.environ.get("EXAMPLE_CHECKPOINT", str(STATE_DIR / "checkpoint"))
    return Kafka(servers, checkpoint) if servers else None


def local_catalog(warehouse: str | Path, spark_overrides: dict[str, str] | None = None) -> IcebergCatalog:
    """A catalog in a folder."""
    local = IcebergCatalog.local(warehouse)
    spark = _spark_settings(spark_overrides or {})
    return IcebergCatalog(name=local.name, properties=local.properties, spark_properties=spark)


def catalog_from_environment() -> IcebergCatalog:
    """The catalog that PyIceberg's config knows as EXAMPLE_CATALOG, or else one in EXAMPLE_WAREHOUSE.

    EXAMPLE_SPARK_CONFIG is a JSON object of further Spark settings.
    """
    overrides = json.loads(os.environ.get("EXAMPLE_SPARK_CONFIG", "{}"))
    if kafka_from_environment():
        scala = "2.12" if pyspark.__version__.startswith("3.") else "2.13"
        connector = f"org.apache.spark:spark-sql-kafka-0-10_{scala}:{pyspark.__version__}"
        packages = [connector, overrides.get("spark.jars.packages")]
        overrides["spark.jars.packages"] = ",".join(filter(None, packages))
    if name := os.environ.get("EXAMPLE_CATALOG"):
        return IcebergCatalog(name=name, spark_properties=_spark_settings(overrides))
    return local_catalog(os.environ.get("EXAMPLE_WAREHOUSE", STATE_DIR / "warehouse"), overrides)


def _spark_settings(overrides: dict[str, str]) -> dict[str, str]:
    is_local = overrides.get("spark.master", "local").startswith("local")
    return {**SMALL_SPARK, **(LOOPBACK_SPARK if is_local else {}), **overrides}
