"""Check that the credentials which a service vends for an ICDC table open its source's files."""

from __future__ import annotations

from contextlib import suppress

from pyiceberg.io import FileIO

from dagster_ips.errors import CatalogError
from dagster_ips.iceberg.table import TableState

_STORAGE = ("s3.", "gcs.", "adls.")


def require_reach(icdc: TableState, source: TableState) -> None:
    """Spark reads an ICDC table with that table's credentials, wherever the files lie."""
    if _credentials(icdc.io) == _credentials(source.io):
        return
    for _ in range(2):
        with suppress(OSError):
            len(icdc.io.new_input(source.metadata_location))
            return
        # A denial has no error type of its own. In an outage the source's credentials fail too.
        len(source.io.new_input(source.metadata_location))
    raise CatalogError(
        f"{source.name}: the credentials that the catalog vends for an ICDC table do not open the "
        "source's files, which that table points at. Give IcebergCatalog storage credentials that can "
        "read the source, and set its property header.X-Iceberg-Access-Delegation to 'none'."
    )


def _credentials(io: FileIO) -> dict[str, str]:
    return {key: value for key, value in io.properties.items() if key.startswith(_STORAGE)}
