"""Check that the credentials which a REST service vends for an ICDC table can read the source's files.

Spark reads an ICDC table with that table's credentials, wherever the files are.
"""

from __future__ import annotations

import re
from contextlib import suppress

from pyiceberg.io import FileIO

from dagster_ips.errors import CatalogError
from dagster_ips.iceberg.capture import ChangeSet
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState


def check_metadata_access(staged: TableState, source: TableState) -> None:
    """Probe the source's metadata file, before the ICDC table is written."""
    if _properties_differ(staged.io, source.io, r"^(s3|gcs|adls)\."):
        _require_readable(staged.io, source, source.metadata_location)


def check_data_access(lake: Lake, staged: TableState, change: ChangeSet) -> None:
    """Probe one data file, with the credentials that the service vends once the ICDC table exists."""
    if change.sides and _properties_differ(staged.io, change.source.io, "secret|token"):
        side = change.sides[0]
        entries = side.data or change.manifests.entries(side.data_manifests[:1])
        _require_readable(lake.load(staged.name).io, change.source, entries[0].path)


def _properties_differ(a: FileIO, b: FileIO, key_pattern: str) -> bool:
    keys = (key for key in {*a.properties, *b.properties} if re.search(key_pattern, key))
    return any(a.properties.get(key) != b.properties.get(key) for key in keys)


def _require_readable(io: FileIO, source: TableState, location: str) -> None:
    for _ in range(2):
        with suppress(OSError):
            len(io.new_input(location))
            return
        # Access denied has no error type of its own. In an outage this second read fails too, and is retried.
        len(source.io.new_input(location))
    raise CatalogError(
        f"{source.name}: the credentials that the catalog vends for an ICDC table cannot read the source's "
        "files, so nothing was written. Give IcebergCatalog storage credentials that can read the source and "
        "set its property header.X-Iceberg-Access-Delegation to 'client-managed', or read the change as "
        "DataFrames, with no Changes.table and no Spark Connect."
    )
