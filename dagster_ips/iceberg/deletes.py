"""Which delete files can apply to which data files, by the scope rules of Iceberg's spec."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import cachedmethod
from pyiceberg.manifest import FileFormat, ManifestFile

from dagster_ips.iceberg.bounds import can_prune, file_range, may_hold_partition
from dagster_ips.iceberg.history import between
from dagster_ips.iceberg.manifests import Entry, in_parallel
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState, read_bytes

_MAX_FILES_TO_OPEN, _MAX_POSITIONS_TO_READ = 200, 1_000_000

ONLY_LIVE_ROWS = {"dagster-ips.deletes-only-live-rows": "true"}
"""The summary entry that marks a snapshot whose delete files name only rows that were live."""


def are_exact(table: TableState, start: int | None, end: int | None, deletes: Sequence[Entry]) -> bool:
    """Whether these delete files, all added between the two snapshots, name only rows that were live."""
    steps = between(table, start, end) or []
    marked = {step.sequence_number for step in steps if ONLY_LIVE_ROWS.items() <= step.summary.items()}
    others = {step.operation for step in steps if step.sequence_number not in marked}
    return others <= {"append"} and all(delete.sequence_number in marked for delete in deletes)


class DeleteIndex:
    """Delete files, indexed by the data file, partition or whole table that each can apply to."""

    def __init__(self, table: TableState, deletes: Sequence[Entry], *, read_paths: bool = False) -> None:
        """With `read_paths`, small position delete files are opened to learn which data files they name."""
        self._table = table
        self._fields = {field.id: field for field in table.fields.values() if can_prune(field.type)}
        self._global: list[Entry] = []
        self._scoped: dict[object, list[Entry]] = defaultdict(list)
        self._partitions = {d.scope: d.partition for d in deletes}
        self._key_ranges: dict[object, dict[Field, ChangeRange]] = {}
        named = _read_data_paths(table, deletes) if read_paths else {}
        for delete in deletes:
            if delete.is_equality_delete and table.is_unpartitioned(delete.manifest.partition_spec_id):
                self._global.append(delete)
            else:
                targets: Sequence[object] = named.get(delete, ())
                for target in targets or [delete.only_target or delete.scope]:
                    self._scoped[target].append(delete)

    def may_apply_to(self, manifest: ManifestFile) -> bool:
        """Whether any delete file may apply to a file in this data manifest."""
        return bool(self._global) or any(
            spec_id != manifest.partition_spec_id or may_hold_partition(manifest, partition)
            for (spec_id, _), partition in self._partitions.items()
        )

    def applying_to(self, data: Entry) -> Iterator[Entry]:
        file = None
        for delete in (*self._global, *self._scoped.get(data.scope, ()), *self._scoped.get(data.path, ())):
            if not delete.is_equality_delete:
                if delete.sequence_number >= data.sequence_number:
                    yield delete
            elif delete.sequence_number > data.sequence_number:
                file = file or data.decode()
                spec_id = data.manifest.partition_spec_id
                if all(
                    deleted.overlaps(file_range(self._table, spec_id, file, field))
                    for field, deleted in self._deleted_keys(delete).items()
                ):
                    yield delete

    @cachedmethod(lambda self: self._key_ranges)
    def _deleted_keys(self, delete: Entry) -> dict[Field, ChangeRange]:
        file, spec_id = delete.decode(), delete.manifest.partition_spec_id
        fields = [self._fields[i] for i in file.equality_ids or () if i in self._fields]
        return {field: file_range(self._table, spec_id, file, field) for field in fields}


def _read_data_paths(table: TableState, deletes: Sequence[Entry]) -> dict[Entry, list[str]]:
    """Read the data paths of each position delete file that names several, as statistics cannot tell."""
    shared = [d for d in deletes if not d.is_equality_delete and d.only_target is None]
    read = read_position_deletes(table, shared, ["file_path"])
    return {delete: rows["file_path"].unique().to_pylist() for delete, rows in read.items()}


def read_position_deletes(
    table: TableState, deletes: Sequence[Entry], columns: list[str]
) -> dict[Entry, pa.Table]:
    """These columns of each plain Parquet file that this process can open. Reads none if they are large."""
    if len(deletes) > _MAX_FILES_TO_OPEN or sum(d.rows for d in deletes) > _MAX_POSITIONS_TO_READ:
        return {}

    def read(delete: Entry) -> pa.Table | None:
        file = delete.decode()
        if file.file_format != FileFormat.PARQUET or file.key_metadata:
            return None
        # This read is only an optimization, and Spark may have access to data files that this process lacks.
        with suppress(OSError, pa.ArrowException):
            content = pa.BufferReader(read_bytes(table.io, delete.path))
            rows = pq.ParquetFile(content, read_dictionary=["file_path"]).read(columns)
            return rows if rows.column_names == columns else None
        return None

    found = zip(deletes, in_parallel(read, deletes), strict=True)
    return {delete: rows for delete, rows in found if rows is not None}
