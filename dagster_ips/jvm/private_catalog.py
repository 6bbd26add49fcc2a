"""Add a catalog for private ICDC tables to a Spark session. They are read with the source's credentials."""

from __future__ import annotations

from pathlib import Path

from pyspark.sql import SparkSession

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Java
from dagster_ips.spark import sql

_HADOOP_IO = "org.apache.iceberg.hadoop.HadoopFileIO"
_RESOLVING_IO = "org.apache.iceberg.io.ResolvingFileIO"
# For each FileIO that a source may have, one that opens the same locations and also the local disk.
_FILE_IOS = {
    _HADOOP_IO: _HADOOP_IO,
    _RESOLVING_IO: _RESOLVING_IO,
    "org.apache.iceberg.aws.s3.S3FileIO": _RESOLVING_IO,
    "org.apache.iceberg.azure.adlsv2.ADLSFileIO": _RESOLVING_IO,
    "org.apache.iceberg.gcp.gcs.GCSFileIO": _RESOLVING_IO,
}
_CATALOG_ONLY_PROPERTIES = (
    "catalog-impl",
    "lock-impl",
    "metrics-reporter-impl",
    "default-namespace",
    "encryption.",
)


def attach(spark: SparkSession, source: TableState, folder: Path) -> str | None:
    """Define the private catalog and return its name, or `None` if the source has a custom FileIO.

    Spark loads the source here, to get the credentials that its catalog currently vends. They are passed
    straight to the private catalog, and never stored in the session's settings.
    """
    jvm: Java = spark._jvm
    table = jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(
        spark._jsparkSession, sql.table(source.catalog, source.name)
    )
    if "table-uuid" in source.metadata and table.uuid().toString() != source.uuid.lower():
        raise IPSError(
            f"{source.name}: PyIceberg and Spark see two different tables. Nothing was written. If the "
            "table was just recreated, run again. Otherwise the two use different catalogs under the name "
            f"{source.catalog!r}: start Spark with catalog.spark_config()."
        )
    io = table.io()
    if (file_io := _FILE_IOS.get(io.getClass().getName())) is None:
        return None
    properties = {} if file_io == _HADOOP_IO else {**io.properties(), **_vended(io, source)}
    is_shared_by_tables = file_io == _HADOOP_IO
    name = f"ips_private_{digest([source.catalog, is_shared_by_tables or source.name])[:12]}"
    if spark.conf.get(f"spark.sql.catalog.{name}", None) is None:
        _define(spark, name, source.catalog, folder)
    elif is_shared_by_tables:
        return name
    options = {
        key: value for key, value in properties.items() if not key.startswith(_CATALOG_ONLY_PROPERTIES)
    }
    options |= {**_settings(folder), "io-impl": file_io}
    # Spark builds a catalog once and ignores later settings, so new credentials initialize it again.
    catalog = spark._jsparkSession.sessionState().catalogManager().catalog(name)
    catalog.initialize(name, jvm.org.apache.spark.sql.util.CaseInsensitiveStringMap(options))
    return name


def _settings(folder: Path) -> dict[str, str]:
    return {"type": "hadoop", "warehouse": f"file://{folder}", "cache-enabled": "false"}


def _define(spark: SparkSession, name: str, source_catalog: str, folder: Path) -> None:
    theirs, ours = f"spark.sql.catalog.{source_catalog}.", f"spark.sql.catalog.{name}"
    jvm: Java = spark._jvm
    session = jvm.scala.collection.JavaConverters.mapAsJavaMap(spark._jsparkSession.conf().getAll())
    hadoop = {key.removeprefix(theirs): session[key] for key in session if key.startswith(f"{theirs}hadoop.")}
    for key, value in {**hadoop, **_settings(folder)}.items():
        spark.conf.set(f"{ours}.{key}", value)
    spark.conf.set(ours, "org.apache.iceberg.spark.SparkCatalog")


def _vended(io: Java, source: TableState) -> dict[str, str]:
    """The credentials for the source's data files, if the service gives them by a location's prefix."""
    if "credentials" not in dir(io):
        return {}
    data = source.properties.get("write.data.path", f"{source.location}/data") + "/"
    matching = [each for each in io.credentials() if data.startswith(each.prefix())]
    return dict(max(matching, key=lambda each: len(each.prefix())).config()) if matching else {}
