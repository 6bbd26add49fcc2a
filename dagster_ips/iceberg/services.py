"""Recognize catalog services that lack an Iceberg feature, by their properties and table locations."""

from __future__ import annotations

from urllib.parse import urlparse

from pyiceberg.catalog import Catalog

from dagster_ips.iceberg.table import TableState


def without_branches(catalog: Catalog) -> str | None:
    """The service's name, if its tables can have no branch or tag."""
    if str(catalog.properties.get("nessie.is-nessie-catalog")).lower() == "true":
        return "Nessie"
    return "Unity Catalog" if "/unity-catalog/iceberg" in str(catalog.properties.get("uri")) else None


def is_in_s3_tables(table: TableState) -> bool:
    """S3 Tables stops expiring the snapshots of a table with a tag or branch, and always purges on drop."""
    return urlparse(table.location).netloc.endswith("--table-s3")
