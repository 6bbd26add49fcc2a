"""Describe a snapshot that is made without Spark."""

from __future__ import annotations

import random
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from dagster_ips.iceberg.metadata_file import Update, next_timestamp_ms
from dagster_ips.iceberg.table import TableState

_TOTALS = ("records", "files-size", "data-files", "delete-files", "position-deletes", "equality-deletes")


def new_manifest_list(table: TableState) -> str:
    return f"{table.metadata_folder}/snap-{uuid.uuid4()}.avro"


def next_sequence_number(table: TableState) -> int:
    last = int(table.metadata.get("last-sequence-number", 0))
    return last + 1 if table.format_version > 1 else last


def empty_row_lineage(table: TableState) -> dict[str, int]:
    """The fields that format version 3 requires of a snapshot that assigns no row ids."""
    return {"first-row-id": table.metadata.get("next-row-id", 0), "added-rows": 0}


@dataclass(frozen=True)
class NewSnapshot:
    """Builds a snapshot that adds only delete files or a cursor."""

    table: TableState
    parent: int | None
    id: int = field(default_factory=lambda: random.SystemRandom().getrandbits(63))

    def summary(self, operation: str, added: Mapping[str, int]) -> dict[str, str]:
        """The snapshot's summary. A total that the parent's summary lacks stays unknown."""
        before = {f"total-{name}": "0" for name in _TOTALS}
        if self.parent is not None:
            before = dict(self.table.snapshots[self.parent].summary)
        totals = {
            key: str(int(before[key]) + added.get(name, 0))
            for name in _TOTALS
            if (key := f"total-{name}") in before
        }
        return {"operation": operation, **{f"added-{name}": str(n) for name, n in added.items()}, **totals}

    def update(self, current: TableState, manifest_list: str, summary: Mapping[str, str]) -> Update:
        fields = {
            "snapshot-id": self.id,
            "parent-snapshot-id": self.parent,
            "sequence-number": next_sequence_number(current) or None,
            "timestamp-ms": next_timestamp_ms(current),
            "manifest-list": manifest_list,
            "schema-id": current.schema_id,
            "summary": dict(summary),
        }
        if current.format_version >= 3:
            fields |= empty_row_lineage(current)
        return {"action": "add-snapshot", "snapshot": {k: v for k, v in fields.items() if v is not None}}
