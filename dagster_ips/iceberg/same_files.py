"""Detect an overwrite whose files are identical to those that it replaces, and need not be published."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from hashlib import sha256

from dagster_ips.iceberg.manifests import DATA, Entry, Manifests, in_parallel
from dagster_ips.iceberg.table import TableState, read_bytes

_MAX_BYTES = 16 << 20
"""The driver reads both versions of the files."""
_TOTALS = ("total-records", "total-data-files", "total-files-size", "total-delete-files")


def has_same_files(table: TableState, before: int, after: int) -> bool:
    """Whether the two snapshots have small data files with the same bytes, in the same partitions."""
    old, new = ([table.total(snapshot, key) for key in _TOTALS] for snapshot in (before, after))
    if old != new or old[-1] or not 0 < table.total(after, "total-files-size") <= _MAX_BYTES:
        return False
    manifests = Manifests(table)

    def content(entry: Entry) -> object:
        return entry.scope, sha256(read_bytes(table.io, entry.path)).digest()

    def contents(snapshot: int) -> Counter[object]:
        return Counter(in_parallel(content, manifests.entries(list(manifests.of(snapshot, DATA).values()))))

    with suppress(OSError):  # A full refresh is how a target with lost files is repaired.
        return contents(before) == contents(after)
    return False
