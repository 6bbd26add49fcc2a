"""Check that the credentials which a service vends for an ICDC table open its source's files."""

from __future__ import annotations

from pyiceberg.io import FileIO

from dagster_ips.errors import CatalogError
from dagster_ips.iceberg.table import TableState

_STORAGE = ("s3.", "gcs.", "adls.")
_DENIALS = (
    "ACCESS_DENIED",
    "AccessDenied",
    "PERMISSION_DENIED",
    "AuthorizationPermissionMismatch",
    "Forbidden",
)


def require_reach(icdc: TableState, source: TableState) -> None:
    """Spark reads an ICDC table with that table's credentials, wherever the files lie."""
    if _credentials(icdc.io) == _credentials(source.io):
        return
    try:
        len(icdc.io.new_input(source.metadata_location))
    except OSError as error:
        if not isinstance(error, PermissionError) and not any(denial in str(error) for denial in _DENIALS):
            raise
        raise CatalogError(
            f"{source.name}: the credentials that the catalog vends for an ICDC table do not open the "
            "source's files, which that table points at. Give IcebergCatalog storage credentials that can "
            "read the source, and set its property header.X-Iceberg-Access-Delegation to 'none'."
        ) from None


def _credentials(io: FileIO) -> dict[str, str]:
    return {key: value for key, value in io.properties.items() if key.startswith(_STORAGE)}
