"""Write position deletes for a few rows with no Spark job: a MERGE would scan for the rows again."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.locations import load_location_provider
from pyiceberg.typedef import Record

from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.iceberg.deletes import ONLY_LIVE_ROWS
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.manifests import (
    DATA,
    DELETES,
    POSITION_DELETE_PATH,
    Entry,
    Manifests,
    avro_codec,
    in_parallel,
    live_files,
    write_list,
)
from dagster_ips.iceberg.new_snapshot import NewSnapshot
from dagster_ips.iceberg.pyiceberg_internals import DeleteManifestWriter
from dagster_ips.iceberg.table import TableState, write_bytes

MERGE_ON_READ = {"write.merge.mode": "merge-on-read", "write.delete.granularity": "partition"}
"""The default properties of a new target or state table, which let a batch delete its rows by position."""
_MAX_FILES_TO_SEARCH = 20_000
_SCHEMA = pa.schema(
    pa.field(name, data_type, nullable=False, metadata={"PARQUET:field_id": str(field_id)})
    for name, data_type, field_id in (
        ("file_path", pa.string(), POSITION_DELETE_PATH),
        ("pos", pa.int64(), POSITION_DELETE_PATH - 1),
    )
)
# Partition values of other types, such as decimals and UUIDs, would have to be encoded again.
_PLAIN_TYPES = frozenset({"int", "long", "date", "timestamp", "timestamptz", "string", "boolean"})


def _parquet_codec(table: TableState) -> str:
    for_data = table.properties.get("write.parquet.compression-codec", "gzip")
    codec = table.properties.get("write.delete.parquet.compression-codec", for_data).lower()
    return "none" if codec == "uncompressed" else codec


def can_write(lake: Lake, table: TableState) -> bool:
    """Whether this module writes the same delete files as Spark would, given the table's properties."""
    properties, types = table.properties, {field.id: field.type for field in table.fields.values()}
    file_format = properties.get("write.delete.format.default", properties.get("write.format.default"))
    return (
        table.format_version == 2
        and lake.can_commit(table)
        and properties.get("write.merge.mode") == "merge-on-read"
        and properties.get("write.delete.granularity") == "partition"
        and (file_format or "parquet").lower() == "parquet"
        and _parquet_codec(table) in ("zstd", "gzip", "snappy", "none")
        and not any(key.startswith(("encryption.", "write.location-provider.")) for key in properties)
        and not any(path[0].lower() in ("_file", "_pos") for path in table.fields)
        and all(
            types.get(part["source-id"]) in _PLAIN_TYPES or part["transform"].startswith("bucket")
            for part in table.spec
        )
        # PyIceberg takes a dropped partition field of a required column to be required, and refuses its NULL.
        and not any(part["transform"] == "void" for part in table.spec)
    )


def stage(
    lake: Lake, table: TableState, base: int, branch: str, positions: Mapping[str, Sequence[int]]
) -> int | None:
    """Create a staging branch whose first snapshot deletes `positions`.

    `positions` maps a data file's path to row positions, all of which must be live at `base`. Returns the new
    snapshot. Returns `None`, with nothing written, if a file is expensive to find or has an old partition
    spec.
    """
    manifests = Manifests(table)
    files = lake.with_retries(table.name, lambda: _find_entries(manifests, base, positions.keys()))
    if files is None:
        return None
    groups: dict[object, list[Entry]] = defaultdict(list)
    for entry in sorted(files, key=lambda entry: entry.path):
        groups[entry.scope].append(entry)
    snapshot = NewSnapshot(table, base)

    def write() -> tuple[list[DataFile], ManifestFile]:
        written = list(in_parallel(lambda group: _write_file(table, group, positions), list(groups.values())))
        return written, _write_manifest(table, snapshot.id, written)

    written, manifest = lake.with_retries(table.name, write)
    kept = [*manifests.of(base, DATA).values(), *manifests.of(base, DELETES).values()]

    def write_manifest_list(location: str, sequence_number: int) -> None:
        manifest.sequence_number = manifest.min_sequence_number = sequence_number
        write_list(table.io, location, [manifest, *kept], table.format_version, avro_codec(table))

    added = {
        "delete-files": len(written),
        "position-deletes": sum(file.record_count for file in written),
        "files-size": sum(file.file_size_in_bytes for file in written),
    }
    summary = {
        **snapshot.summary("delete", added),
        "added-position-delete-files": str(len(written)),
        **ONLY_LIVE_ROWS,
    }
    CatalogCommitter(lake).start_branch(table, branch, snapshot, summary, write_manifest_list)
    return snapshot.id


def _find_entries(manifests: Manifests, snapshot: int, paths: Collection[str]) -> list[Entry] | None:
    """Find the entries of data files, searching the newest manifests first: most changes are recent."""
    spec_id = manifests.table.spec_id
    candidates = [m for m in manifests.of(snapshot, DATA).values() if m.partition_spec_id == spec_id]
    candidates.sort(key=lambda manifest: manifest.sequence_number, reverse=True)
    found: dict[str, Entry] = {}
    max_manifests = sum(files <= _MAX_FILES_TO_SEARCH for files in accumulate(map(live_files, candidates)))
    for start in range(0, max_manifests, 16):
        chunk = candidates[start : min(start + 16, max_manifests)]
        found |= {entry.path: entry for entry in manifests.entries(chunk) if entry.path in paths}
        if len(found) == len(paths):
            return list(found.values())
    return None


def _write_file(
    table: TableState, files: Sequence[Entry], positions: Mapping[str, Sequence[int]]
) -> DataFile:
    """One delete file for one partition, sorted by path and position as the spec demands."""
    paths = [file.path for file in files for _ in positions[file.path]]
    rows = [position for file in files for position in sorted(positions[file.path])]
    buffer = pa.BufferOutputStream()
    pq.write_table(
        pa.table([paths, rows], schema=_SCHEMA), buffer, compression=_parquet_codec(table), store_schema=False
    )
    content = buffer.getvalue().to_pybytes()
    locations = load_location_provider(table.location, dict(table.properties))
    location = locations.new_data_location(f"{uuid.uuid4()}-deletes.parquet")
    write_bytes(table.io, location, content)
    return DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=location,
        file_format=FileFormat.PARQUET,
        partition=Record(*files[0].partition),
        record_count=len(rows),
        file_size_in_bytes=len(content),
        lower_bounds={POSITION_DELETE_PATH: paths[0].encode()},
        upper_bounds={POSITION_DELETE_PATH: paths[-1].encode()},
    )


def _write_manifest(table: TableState, snapshot: int, files: Sequence[DataFile]) -> ManifestFile:
    spec = PartitionSpec.model_validate({"spec-id": table.spec_id, "fields": table.spec})
    schema = Schema.model_validate(table.schema)
    output = table.io.new_output(f"{table.metadata_folder}/{uuid.uuid4()}-m0.avro")
    with DeleteManifestWriter(spec, schema, output, snapshot, avro_codec(table)) as writer:
        for file in files:
            writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
    return writer.to_manifest_file()
