"""Store a state or quarantine table in its target's location, with the same encryption and ACLs.

Such a table can hold more than the target shows, such as an email address that the query hashes.
"""

from __future__ import annotations

from collections.abc import Collection
from urllib.parse import urlparse

from dagster_ips.iceberg import services
from dagster_ips.iceberg.renewing_io import RenewingIO
from dagster_ips.iceberg.table import TableState

FOLDER = "_ips_state"
"""Iceberg's `remove_orphan_files` skips a folder whose name starts with an underscore."""
DATA_PATH, METADATA_PATH = "write.data.path", "write.metadata.path"
_INHERITED = (
    "encryption.",
    "s3.acl",
    "s3.server-side-encryption",
    "s3.sse",
    "s3.write.",
    "write.location-provider.",
    "write.metadata.metrics.default",
    "write.object-storage.",
)
_COLUMN_METRICS = "write.metadata.metrics.column."


def has_assigned_location(table: TableState) -> bool:
    """Whether a catalog service chose the location, as it does for each of its tables."""
    return services.is_in_s3_tables(table) or table.location.endswith(table.uuid)


def has_own_location(table: TableState) -> bool:
    """Whether the table lies somewhere other than where a catalog puts it, in its namespace's folder."""
    namespace, name = table.name.lower().split(".")[-2:]
    parent, _, folder = table.location.lower().rpartition("/")
    is_default = parent.endswith((f"/{namespace}", f"/{namespace}.db")) and folder.partition("-")[0] == name
    return not (is_default or has_assigned_location(table))


def _is_same(first: str, second: str | None) -> bool:
    """Spark stores a location in its own spelling, such as `file:/a` for `file:///a`."""
    return urlparse(first)[1:] == urlparse(second or "")[1:]


def _can_use_paths(target: TableState) -> bool:
    """Whether `write.data.path` and its like are usable.

    Vended credentials may only cover the table's location.
    """
    return not (isinstance(target.io, RenewingIO) or services.is_in_s3_tables(target))


def location(target: TableState, folder: str) -> str | None:
    """The location for a new table, or `None` if the catalog chooses it."""
    if has_assigned_location(target):
        return None
    # Prefer the namespace's folder to the target's own: other engines' orphan removal would delete files
    # inside the target's location, whatever the folder is called.
    root = target.location if has_own_location(target) else target.location.rpartition("/")[0]
    if not _can_use_paths(target):
        root = target.properties.get(DATA_PATH, root)
    return f"{root.rstrip('/')}/{FOLDER}/{folder}"


def properties(
    target: TableState, folder: str, columns: Collection[str], existing: TableState | None
) -> dict[str, str]:
    """The properties that a table with these columns takes from its target."""
    found = {
        key: value
        for key, value in target.properties.items()
        if key.startswith(_INHERITED) or key in (_COLUMN_METRICS + column for column in columns)
    }
    if existing:  # Iceberg sets a table's key only when it creates the table.
        found = {key: value for key, value in found.items() if not key.startswith("encryption.")}
    elif "encryption.key-id" in found:
        found["format-version"] = str(target.format_version)
    if _can_use_paths(target):
        wanted = location(target, folder)
        is_elsewhere = existing and has_own_location(target) and not _is_same(existing.location, wanted)
        for key, default in ((DATA_PATH, "data"), (METADATA_PATH, "metadata")):
            if key in target.properties:
                found[key] = f"{target.properties[key].rstrip('/')}/{FOLDER}/{folder}"
            elif is_elsewhere:
                found[key] = f"{wanted}/{default}"
    return found
