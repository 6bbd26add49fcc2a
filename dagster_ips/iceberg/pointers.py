"""Swap the metadata pointer in a SQL, Hive or Glue catalog, and leave the rest of the entry as it is.

PyIceberg's own commits rebuild a Hive or Glue entry, which loses comments, the SerDe and more.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import CommitFailedException

from dagster_ips.iceberg.pyiceberg_internals import update_glue_entry, update_hive_entry
from dagster_ips.iceberg.table import TableState

Swap = Callable[[Any, TableState, TableState], None]
"""Moves the catalog's pointer from the old metadata file to the new, or raises `CommitFailedException`."""

_POINTER = "metadata_location"
_HIVE_LOCK_SETTINGS = ("engine.hive.lock-enabled", "iceberg.engine.hive.lock-enabled")
_HIVE_MAX_PARAMETER = 32_672
_HIVE_TOTALS = {"numFiles": "total-data-files", "numRows": "total-records", "totalSize": "total-files-size"}
_GLUE_WRITABLE_FIELDS = frozenset(
    "Name Description Owner LastAccessTime LastAnalyzedTime Retention StorageDescriptor PartitionKeys "  # noqa: SIM905
    "ViewOriginalText ViewExpandedText TableType Parameters TargetTable".split()
)


def find_swap(catalog: Catalog, table: TableState, *, changes_schema: bool = False) -> Swap | None:
    """The swap function for this catalog and table, or `None` if only Java can commit safely."""
    # Matched by name, as importing a catalog's class needs its optional packages.
    classes = {each.__name__ for each in type(catalog).__mro__}
    if "SqlCatalog" in classes:
        return _swap_sql
    if changes_schema:  # Hive and Glue keep a copy of the columns.
        return None
    if "GlueCatalog" in classes:
        # A writer that relies on a lock table does not check the entry's version.
        return None if "lock-impl" in catalog.properties else _swap_glue
    settings = {**catalog.properties, **table.properties}
    has_locks = all(str(settings.get(key, "true")).lower() == "true" for key in _HIVE_LOCK_SETTINGS)
    return _swap_hive if "HiveCatalog" in classes and has_locks else None


def _swap_sql(catalog: Any, old: TableState, new: TableState) -> None:
    from pyiceberg.catalog.sql import IcebergTables as Row
    from sqlalchemy import update

    namespace, _, name = old.name.rpartition(".")
    statement = (
        update(Row)
        .where(Row.catalog_name == catalog.name, Row.table_namespace == namespace, Row.table_name == name)
        .where(Row.metadata_location == old.metadata_location)
        .values(metadata_location=new.metadata_location, previous_metadata_location=old.metadata_location)
    )
    with catalog.engine.begin() as connection:
        if connection.execute(statement).rowcount != 1:
            raise CommitFailedException("the metadata location has changed")


def _with_new_pointer(parameters: Mapping[str, str], old: TableState, new: TableState) -> dict[str, str]:
    if parameters.get(_POINTER) != old.metadata_location:
        raise CommitFailedException("the metadata location has changed")
    return {**parameters, _POINTER: new.metadata_location, f"previous_{_POINTER}": old.metadata_location}


def _swap_glue(catalog: Any, old: TableState, new: TableState) -> None:
    def table_input(entry: dict[str, Any]) -> dict[str, Any]:
        writable = {key: value for key, value in entry.items() if key in _GLUE_WRITABLE_FIELDS}
        return {**writable, "Parameters": _with_new_pointer(entry["Parameters"], old, new)}

    update_glue_entry(catalog, old.name, table_input)


def _swap_hive(catalog: Any, old: TableState, new: TableState) -> None:
    # The expected location guards against a writer that turned locks off in its own Hadoop configuration.
    context = {
        "DO_NOT_UPDATE_STATS": "true",
        "expected_parameter_key": _POINTER,
        "expected_parameter_value": old.metadata_location,
    }
    changed = _hive_parameters(old, new)
    update_hive_entry(catalog, old.name, lambda given: _with_new_pointer(given, old, new) | changed, context)


def _hive_parameters(old: TableState, new: TableState) -> dict[str, str]:
    """The changed parameters among those that Java copies into a Hive entry, such as the row count."""
    changed = {key: value for key, value in new.properties.items() if old.properties.get(key) != value}
    if len(new.snapshots) != len(old.snapshots):
        changed["snapshot-count"] = str(len(new.snapshots))
    if new.head is not None and new.head != old.head:
        head = new.snapshots[new.head]
        fields = {key: value for key, value in head.summary.items() if key != "operation"}
        summary = json.dumps(fields, separators=(",", ":"))
        changed |= {key: head.summary[total] for key, total in _HIVE_TOTALS.items() if total in head.summary}
        changed |= {
            "current-snapshot-id": str(head.id),
            "current-snapshot-timestamp-ms": str(head.timestamp_ms),
            "current-snapshot-summary": summary if len(summary) <= _HIVE_MAX_PARAMETER else "{}",
        }
    return changed
