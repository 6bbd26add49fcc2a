"""Repair a table that Spark refuses to load because its metadata timestamps go back in time."""

from __future__ import annotations

from contextlib import closing

from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.iceberg.lake import Lake


def repair_timestamps(catalog: IcebergCatalog, table: str) -> bool:
    """Commit a copy of the table's metadata with its timestamps in order. No snapshot or file changes.

    Args:
        catalog: The SQL, Hive or Glue catalog that holds the table.
        table: `namespace.table`.

    Returns:
        Whether the table needed the repair.

    Raises:
        CatalogError: The catalog is down, or only Spark can commit to the table.

    Example:
        ```python
        import dagster_ips as ips

        if ips.repair_timestamps(ips.IcebergCatalog.local("warehouse"), "raw.plays"):
            print("Spark can load the table again.")
        ```
    """
    with closing(Lake(catalog.resolved_name(), catalog.load, secrets=catalog.secrets())) as lake:
        return CatalogCommitter(lake).repair_timestamps(lake.load(table))
