"""Tables with very many files and snapshots, made without a commit for each."""

from __future__ import annotations

import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import Catalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    write_manifest,
    write_manifest_list,
)
from pyiceberg.schema import Schema
from pyiceberg.serializers import ToOutputFile
from pyiceberg.table import Table
from pyiceberg.table.refs import SnapshotRef
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, NestedField

SCHEMA = Schema(*(NestedField(i, f"c{i}", LongType()) for i in range(1, 9)))
_MAX_LISTS = 101


def append_commits(
    catalog: Catalog, name: str, commits: int, files_each: int, *, with_data: bool = False
) -> Table:
    """Add fast appends to a table, as a streaming writer makes them: each with a manifest of its own.

    Only early snapshots and the last get a manifest list, as all would take quadratic time. A file has
    one row, its number, and exists only `with_data`: a capture reads nothing but metadata.
    """
    table = catalog.load_table(name)
    metadata, head = table.metadata, table.current_snapshot()
    manifests, snapshots = list(head.manifests(table.io)) if head else [], list(metadata.snapshots)
    numbers = range(len(snapshots) + 1, len(snapshots) + commits + 1)
    for number in numbers:
        manifests.append(_manifest(table, number, files_each, with_data))
        parent = snapshots[-1].snapshot_id if snapshots else None
        location = f"{table.location()}/metadata/snap-{number}.avro"
        if number <= _MAX_LISTS or number == numbers[-1]:
            with write_manifest_list(
                2, table.io.new_output(location), number, parent, number, "deflate"
            ) as out:
                out.add_manifests(manifests)
        counts = {"added-data-files": str(files_each), "added-records": str(files_each)}
        fields = {
            "snapshot-id": number,
            "parent-snapshot-id": parent,
            "sequence-number": number,
            "timestamp-ms": int(time.time() * 1000),
            "manifest-list": location,
            "summary": {"operation": "append", **counts},
            "schema-id": 0,
        }
        snapshots.append(Snapshot.model_validate(fields))
    refs = {**metadata.refs, "main": SnapshotRef.model_validate({"snapshot-id": number, "type": "branch"})}
    changes = {
        "snapshots": snapshots,
        "current_snapshot_id": number,
        "last_sequence_number": number,
        "refs": refs,
    }
    location = f"{table.location()}/metadata/{number:05}-{uuid.uuid4()}.metadata.json"
    ToOutputFile.table_metadata(metadata.model_copy(update=changes), table.io.new_output(location))
    catalog.drop_table(name)
    return catalog.register_table(name, location)


def _manifest(table: Table, snapshot: int, files: int, with_data: bool) -> ManifestFile:
    output = table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}-m0.avro")
    ids = SCHEMA.field_ids
    with write_manifest(2, table.spec(), table.schema(), output, snapshot, "deflate") as writer:
        for number in range(snapshot * files, (snapshot + 1) * files):
            path, size = f"{table.location()}/data/{uuid.uuid4()}.parquet", 1 << 20
            if with_data:
                with table.io.new_output(path).create() as stream:
                    pq.write_table(pa.table([[number]] * len(ids), schema=SCHEMA.as_arrow()), stream)
                size = len(table.io.new_input(path))
            file = DataFile.from_args(
                content=DataFileContent.DATA,
                file_path=path,
                file_format=FileFormat.PARQUET,
                partition=Record(),
                record_count=1,
                file_size_in_bytes=size,
                column_sizes=dict.fromkeys(ids, 1 << 17),
                value_counts=dict.fromkeys(ids, 1),
                null_value_counts=dict.fromkeys(ids, 0),
                lower_bounds=dict.fromkeys(ids, number.to_bytes(8, "little")),
                upper_bounds=dict.fromkeys(ids, number.to_bytes(8, "little")),
            )
            writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
    manifest = writer.to_manifest_file()
    manifest.sequence_number = manifest.min_sequence_number = snapshot
    return manifest
