"""Write a table's next metadata file as Iceberg's Java library would.

Updates are in the REST protocol's form, and are applied to the raw JSON. PyIceberg's model would drop or
refuse what it does not know, and stamps a commit with the local clock even if that puts it before the last.
"""

from __future__ import annotations

import gzip
import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from dagster_ips.errors import CatalogError
from dagster_ips.iceberg.table import MAIN, TableState, write_bytes

Update = Mapping[str, Any]

# Java refuses to load metadata whose timestamps go back by more than this.
_MAX_SKEW_MS = 60_000


def _log_timestamps(table: TableState) -> list[list[int]]:
    """The timestamps of the snapshot log and of the metadata log, each followed by the last commit's."""
    logs, last = (table.snapshot_log, table.metadata_log), table.metadata["last-updated-ms"]
    return [[*(entry["timestamp-ms"] for entry in log), last] for log in logs]


def next_timestamp_ms(table: TableState) -> int:
    """The current time or, if another writer's clock is ahead, the moment after its commit."""
    latest = max(0, *map(max, _log_timestamps(table)))
    return max(int(time.time() * 1000), int(latest) + 1)


def has_ordered_timestamps(table: TableState) -> bool:
    """Whether the timestamps pass the checks that Java makes when it loads a table."""
    return all(b >= a - _MAX_SKEW_MS for times in _log_timestamps(table) for a, b in pairwise(times))


def apply_updates(table: TableState, updates: Sequence[Update]) -> dict[str, Any]:
    """The metadata after a commit. Fields that the updates do not name are copied unchanged."""
    now = next_timestamp_ms(table)
    new = {**table.metadata, "last-updated-ms": now}
    # Metadata from before branches existed has no refs.
    main = {} if table.head is None else {MAIN: {"snapshot-id": table.head, "type": "branch"}}
    refs = new["refs"] = {**main, **(new.get("refs") or {})}
    added: dict[int, int] = {}

    def append(key: str, entry: Mapping[str, Any]) -> None:
        new[key] = [*(new.get(key) or ()), entry]

    for update in updates:
        match update["action"]:
            case "add-snapshot":
                snapshot = update["snapshot"]
                append("snapshots", snapshot)
                added[snapshot["snapshot-id"]] = snapshot["timestamp-ms"]
                if table.format_version > 1:
                    new["last-sequence-number"] = snapshot["sequence-number"]
            case "set-snapshot-ref":
                name, snapshot = update["ref-name"], update["snapshot-id"]
                if snapshot not in added and snapshot not in table.snapshots:
                    raise CatalogError(f"{table.name}: snapshot {snapshot} has expired. Run again.")
                refs[name] = {k: v for k, v in update.items() if k not in ("action", "ref-name")}
                if name == MAIN:
                    new["current-snapshot-id"] = snapshot
                    logged_at = added.get(snapshot, now)
                    append("snapshot-log", {"timestamp-ms": logged_at, "snapshot-id": snapshot})
            case "remove-snapshot-ref":
                refs.pop(update["ref-name"], None)
            case "set-properties":
                new["properties"] = {**(new.get("properties") or {}), **update["updates"]}
            case "remove-properties":
                kept = (new.get("properties") or {}).items()
                new["properties"] = {key: value for key, value in kept if key not in update["removals"]}
            case "add-schema":
                append("schemas", update["schema"])
            case "set-current-schema":
                by_id = {each["schema-id"]: each for each in new["schemas"]}
                schema = by_id.get(update["schema-id"], new["schemas"][-1])
                new["current-schema-id"] = schema["schema-id"]
                if "schema" in new:
                    new["schema"] = schema
            case action:
                raise NotImplementedError(action)
    previous = {"timestamp-ms": table.metadata["last-updated-ms"], "metadata-file": table.metadata_location}
    append("metadata-log", previous)
    keep = max(1, table.int_property("write.metadata.previous-versions-max", 100))
    new["metadata-log"] = new["metadata-log"][-keep:]
    return new | {log: _in_order(new[log]) for log in ("snapshot-log", "metadata-log") if new.get(log)}


def _in_order(log: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Move forward each timestamp that Java would reject as too early. A valid log is unchanged."""
    ordered = [log[0]]
    for entry in log[1:]:
        floor = ordered[-1]["timestamp-ms"]
        is_refused = entry["timestamp-ms"] < floor - _MAX_SKEW_MS
        ordered.append({**entry, "timestamp-ms": floor} if is_refused else entry)
    return ordered


def write(table: TableState, metadata: Mapping[str, Any]) -> str:
    """Write the file that follows the table's current one, and return its location."""
    version = re.match(r"(\d+)-", table.metadata_location.rpartition("/")[2])
    is_gzip = table.properties.get("write.metadata.compression-codec", "").lower() == "gzip"
    name = f"{int(version[1]) + 1 if version else 0:05d}-{uuid.uuid4()}{'.gz' if is_gzip else ''}"
    location = f"{table.metadata_folder}/{name}.metadata.json"
    content = json.dumps(metadata, separators=(",", ":")).encode()
    write_bytes(table.io, location, gzip.compress(content, compresslevel=6) if is_gzip else content)
    return location


def logged_files(metadata: Mapping[str, Any]) -> set[str]:
    return {entry["metadata-file"] for entry in metadata.get("metadata-log") or ()}


def delete_unlogged(before: TableState, after: Mapping[str, Any]) -> None:
    """Delete the files that a commit pushed out of the metadata log, if the table asks for that."""
    if before.is_enabled("write.metadata.delete-after-commit.enabled"):
        for location in logged_files(before.metadata) - logged_files(after):
            with suppress(Exception):  # The commit has succeeded, and must not be reported as failed.
                before.io.delete(location)
