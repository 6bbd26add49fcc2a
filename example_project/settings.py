"""Where the example's tables live and how Spark runs, as the environment says."""

import json
import os
from pathlib import Path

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
    if name := os.environ.get("EXAMPLE_CATALOG"):
        return IcebergCatalog(name=name, spark_properties=_spark_settings(overrides))
    return local_catalog(os.environ.get("EXAMPLE_WAREHOUSE", STATE_DIR / "warehouse"), overrides)


def _spark_settings(overrides: dict[str, str]) -> dict[str, str]:
    is_local = overrides.get("spark.master", "local").startswith("local")
    return {**SMALL_SPARK, **(LOOPBACK_SPARK if is_local else {}), **overrides}
