"""Create and drop ICDC (incremental change data capture) tables, which point at a source's own data files."""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlparse

from pyiceberg import exceptions as iceberg
from pyiceberg.io import FileIO
from pyiceberg.manifest import ManifestFile
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField

from dagster_ips.errors import CatalogError, IPSError
from dagster_ips.iceberg import retries, services, unregistered
from dagster_ips.iceberg.access import check_data_access, check_metadata_access
from dagster_ips.iceberg.capture import ChangeSet, FileSet, Pair
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.locator import PARSE_ERRORS, renewing
from dagster_ips.iceberg.manifests import (
    DATA,
    DELETES,
    Entry,
    Manifests,
    in_parallel,
    read_list,
    split_by_row_ids,
    write_list,
)
from dagster_ips.iceberg.metadata_file import logged_files
from dagster_ips.iceberg.new_snapshot import empty_row_lineage
from dagster_ips.iceberg.own_files import drop_with_files
from dagster_ips.iceberg.pyiceberg_internals import replace_fields, stage_table
from dagster_ips.iceberg.table import MAIN, TableState, write_bytes

SOURCE = "dagster-ips.source"
OWNER = "dagster-ips.owner"
RUN_ID = "dagster-ips.run-id"
BATCH_ID = "dagster-ips.batch-id"
CREATED_MS = "dagster-ips.created-ms"
SAVED = "dagster-ips.saved"
TO_SNAPSHOT = "dagster-ips.to-snapshot"
CURSOR_TABLE = "dagster-ips.cursor-table"
CURSOR_SNAPSHOT = "dagster-ips.cursor-snapshot"

_REGISTER_REFUSED = (NotImplementedError, iceberg.RESTError)
_STAGE_REFUSED = (NotImplementedError, iceberg.ForbiddenError, iceberg.BadRequestError)
_COPIED_FIELDS = (
    "last-column-id",
    "last-partition-id",
    "sort-orders",
    "default-sort-order-id",
    "next-row-id",
)


@dataclass(frozen=True)
class ICDCTable:
    """An ICDC table's name, and a snapshot id for the before and after side of each `Pair` of its change."""

    name: str
    main: int
    pairs: tuple[tuple[int | None, int | None, bool], ...]
    """(before, after, same files). A side that need not be read is `None`."""
    catalog: str = ""

    @classmethod
    def of(cls, catalog: str, name: str, change: ChangeSet, metadata: Mapping[str, Any]) -> ICDCTable:
        refs = {ref: value["snapshot-id"] for ref, value in metadata["refs"].items()}
        pairs = []
        for i, pair in enumerate(change.pairs):
            before = refs[f"before_{i}"] if pair.must_read(pair.before) else None
            after = refs[f"after_{i}"] if pair.must_read(pair.after) else None
            pairs.append((before, after, pair.same_files))
        return cls(name, refs[MAIN], tuple(pairs), catalog)


@dataclass(frozen=True)
class MetadataFiles:
    """The metadata files of a registered table, kept so that a drop need not read them."""

    io: FileIO
    location: str
    files: tuple[str, ...]


def name_prefix(namespace: str, owner: str, source: str) -> str:
    return f"{namespace}.{re.sub(r'[^a-z0-9]+', '_', f'{owner}_{source}'.lower())[-80:].strip('_')}"


def create(
    lake: Lake, change: ChangeSet, prefix: str, properties: Mapping[str, str]
) -> tuple[ICDCTable, MetadataFiles | None]:
    """Register the change as a new table. No data file is read, copied or moved."""
    return lake.with_retries(change.source.name, lambda: _create(lake, change, prefix, properties))


def _create(
    lake: Lake, change: ChangeSet, prefix: str, properties: Mapping[str, str]
) -> tuple[ICDCTable, MetadataFiles | None]:
    source, name = change.source, f"{prefix}_{uuid.uuid4().hex[:12]}"
    staged = _stage(lake, name, source)
    written: list[str] = []
    try:
        metadata = write_snapshots(change, staged, properties, {}, written)
        location = f"{staged.location}/metadata/00000-{uuid.uuid4()}.metadata.json"
        written.append(location)
        # Lakekeeper keeps the staged table, and refuses a second one with its UUID.
        write_bytes(staged.io, location, json.dumps({**metadata, "table-uuid": str(uuid.uuid4())}).encode())
        is_registered = _register(lake, name, location)
        if not is_registered:
            _delete_metadata(staged.io, staged.location, written)
            written.clear()
            metadata = write_snapshots(change, staged, properties, unregistered.spec_ids(source), written)
            unregistered.create(lake, staged, source, metadata)
        check_data_access(lake, staged, change)
    except BaseException:
        with suppress(Exception):
            lake.catalog.drop_table(name)
        with suppress(Exception):
            _delete_metadata(staged.io, staged.location, written)
        raise
    # Without register, the catalog wrote a metadata file of its own, so the list of files is incomplete.
    io = renewing(lake.catalog, name, staged.io)
    files = MetadataFiles(io, staged.location, tuple(written)) if is_registered else None
    return ICDCTable.of(lake.name, name, change, metadata), files


def _stage(lake: Lake, name: str, source: TableState) -> TableState:
    """Let the catalog choose the location, and vend credentials for it, without making a table yet."""
    placeholder = Schema(NestedField(1, "placeholder", LongType()))
    try:
        try:
            staged = stage_table(lake.catalog, name, placeholder)
        except (iceberg.NoSuchNamespaceError, iceberg.RESTError) as error:
            namespace = name.rpartition(".")[0]
            if isinstance(error, iceberg.RESTError) and lake.catalog.namespace_exists(namespace):
                raise
            lake.ensure_namespace(name)
            staged = stage_table(lake.catalog, name, placeholder)
    except (*_STAGE_REFUSED, CatalogError) as error:
        raise _cannot_share(lake, name, source, lake.describe(error)) from None
    metadata = {"location": staged.location(), "table-uuid": str(staged.metadata.table_uuid)}
    state = TableState(name, "", metadata, staged.io, staged.config)
    if services.is_in_s3_tables(state):
        raise _cannot_share(lake, name, source, "S3 Tables would delete the source's files along with it")
    if f"{state.location}/".startswith(f"{source.location}/"):
        raise IPSError(
            f"{source.name}: the ICDC table would be inside this source's location, where "
            "remove_orphan_files would delete it. Give IPSIOManager an icdc_namespace whose location is "
            "elsewhere."
        )
    check_metadata_access(state, source)
    return state


def _cannot_share(lake: Lake, name: str, source: TableState, cause: str) -> CatalogError:
    return CatalogError(
        f"{source.name}: catalog {lake.name!r} cannot hold a shared ICDC table in {name.rpartition('.')[0]} "
        f"({cause}). No cursor has moved. Read the change as DataFrames, without Changes.table or Spark "
        "Connect, which needs no shared table. Or grant the right to create tables in that namespace, in a "
        "catalog that supports staged table creation."
    )


def _register(lake: Lake, name: str, location: str, *, is_retry: bool = False) -> bool:
    """Register a metadata file as a table. Returns False if the service does not allow that."""
    try:
        lake.catalog.register_table(name, location)
    except PARSE_ERRORS:
        lake.load(name)  # The table was registered, and PyIceberg then failed to parse its schema.
    except iceberg.NoSuchNamespaceError:
        if is_retry:
            raise
        lake.ensure_namespace(name)
        return _register(lake, name, location, is_retry=True)
    except _REGISTER_REFUSED as error:
        if retries.is_transient(error):
            raise
        # Staging may not check the namespace, and PyIceberg has no error type for a missing one here.
        if is_retry or lake.catalog.namespace_exists(name.rpartition(".")[0]):
            return False
        lake.ensure_namespace(name)
        return _register(lake, name, location, is_retry=True)
    return True


def write_snapshots(
    change: ChangeSet,
    staged: TableState,
    properties: Mapping[str, str],
    spec_ids: Mapping[int, int],
    written: list[str],
) -> dict[str, Any]:
    """Write a snapshot's manifests for each side of the change, and return the table's metadata.

    Not create_table(source.schema()): that renumbers field ids, and the files would read as other columns.
    """
    source, now = change.source, int(time.time() * 1000)
    version = max(source.format_version, 2)
    sequence_number = source.metadata.get("last-sequence-number", 0) + 1
    sides = {MAIN: change.main}
    for i, pair in enumerate(change.pairs):
        sides |= {f"before_{i}": pair.before, f"after_{i}": pair.after}
    snapshots: dict[int, dict[str, Any]] = {}
    refs = {}
    for ref, side in sides.items():
        identity = id(side) if side.files else 0
        if identity not in snapshots:
            rows = _copy_manifests(change, side, staged, written)
            if spec_ids:
                rows = [replace_fields(r, partition_spec_id=spec_ids[r.partition_spec_id]) for r in rows]
            written.append(manifest_list := f"{staged.location}/metadata/snap-{uuid.uuid4().hex}.avro")
            write_list(staged.io, manifest_list, rows, version)
            totals = {"records": side.rows, "data-files": side.files, "delete-files": side.delete_files}
            snapshots[identity] = {
                "snapshot-id": len(snapshots) + 1,
                "sequence-number": sequence_number,
                "timestamp-ms": now,
                "manifest-list": manifest_list,
                "schema-id": source.schema_id,
                "summary": {"operation": "append", **{f"total-{k}": str(n) for k, n in totals.items()}},
            }
            if version >= 3:
                snapshots[identity] |= empty_row_lineage(source)
        ref_type = "branch" if ref == MAIN else "tag"
        refs[ref] = {"snapshot-id": snapshots[identity]["snapshot-id"], "type": ref_type}
    main = refs[MAIN]["snapshot-id"]
    if sum(ref["snapshot-id"] == main for ref in refs.values()) == 1:
        # A service could compact and expire an untagged snapshot, which would delete the source's files.
        refs["main_snapshot"] = {"snapshot-id": main, "type": "tag"}
    return {
        "last-partition-id": 999,
        "sort-orders": [{"order-id": 0, "fields": []}],
        "default-sort-order-id": 0,
        **{key: source.metadata[key] for key in _COPIED_FIELDS if key in source.metadata},
        "format-version": version,
        "table-uuid": staged.uuid,
        "location": staged.location,
        "schemas": source.schemas,
        "current-schema-id": source.schema_id,
        "partition-specs": [{"spec-id": i, "fields": fields} for i, fields in source.specs.items()],
        "default-spec-id": source.spec_id,
        "last-sequence-number": sequence_number,
        "last-updated-ms": now,
        "properties": {**_properties(change, now), **properties},
        "snapshots": list(snapshots.values()),
        "refs": refs,
        "current-snapshot-id": main,
        "snapshot-log": [{"snapshot-id": main, "timestamp-ms": now}],
    }


def _properties(change: ChangeSet, now: int) -> dict[str, str]:
    read_properties = {
        key: value
        for key, value in change.source.properties.items()
        if key == "schema.name-mapping.default" or key.startswith("read.")
    }
    return {
        **read_properties,
        # Spark then refuses PURGE, expiry and orphan removal, each of which would delete the source's files.
        "gc.enabled": "false",
        SOURCE: change.source.name,
        CREATED_MS: str(now),
        "dagster-ips.from-snapshot": str(change.from_snapshot or ""),
        TO_SNAPSHOT: str(change.to_snapshot or ""),
        "dagster-ips.append-only": str(change.is_append_only).lower(),
        "dagster-ips.pairs": str(len(change.pairs)),
    }


def _copy_manifests(
    change: ChangeSet, side: FileSet, staged: TableState, written: list[str]
) -> list[ManifestFile]:
    """Copy a side's manifests. Java's purge deletes a table's manifests even if `gc.enabled` is false."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in (*side.data, *side.deletes):
        groups[entry.manifest.manifest_path].append(entry)

    def copy(job: tuple[ManifestFile, list[Entry] | None]) -> ManifestFile:
        row = change.manifests.copy(*job, staged.io, f"{staged.location}/metadata")
        written.append(row.manifest_path)
        return row

    jobs: list[tuple[ManifestFile, list[Entry] | None]] = [(manifest, None) for manifest in side.whole]
    jobs += [(part[0].manifest, part) for entries in groups.values() for part in split_by_row_ids(entries)]
    return list(in_parallel(copy, jobs))


def read_change(table: TableState, icdc: ICDCTable, start: int | None, end: int | None) -> ChangeSet:
    """The change that an ICDC table holds, from its own manifests. `start` and `end` are the source's."""
    manifests = Manifests(table)

    def side(ref: str, same_files: bool = False) -> FileSet:
        data, deletes = (
            tuple(manifests.of(table.refs[ref], content).values()) for content in (DATA, DELETES)
        )
        if same_files:  # Their deleted rows are found file by file.
            return FileSet(data=tuple(manifests.entries(data)), deletes=tuple(manifests.entries(deletes)))
        return FileSet(whole=data, deletes=tuple(manifests.entries(deletes)))

    pairs = tuple(
        Pair(side(f"before_{i}", same_files), side(f"after_{i}", same_files), same_files)
        for i, (_, _, same_files) in enumerate(icdc.pairs)
    )
    return ChangeSet(manifests, start, end, pairs, side(MAIN), is_one_step=len(pairs) <= 1)


def has_all_files(change: ChangeSet) -> bool:
    """Whether every file of the change is known to exist. The source's snapshot expiry may delete some."""
    sides = (change.main, *change.sides)
    entries = (
        e for side in sides for e in (*side.data, *side.deletes, *change.manifests.entries(side.whole))
    )
    paths = list({entry.path for entry in entries})
    with suppress(OSError):
        return all(in_parallel(lambda path: change.source.io.new_input(path).exists(), paths))
    return False


def is_icdc(table: TableState) -> bool:
    return SOURCE in table.properties and table.properties.get("gc.enabled") == "false"


def drop(lake: Lake, name: str, written: MetadataFiles | None = None) -> None:
    """Drop the table and delete its own metadata. Never a purge: that deletes the source's data files."""
    if found := written or _list_metadata_files(lake, name):
        lists = {path for path in found.files if path.rpartition("/")[2].startswith("snap-")}
        metadata_files = {path for path in found.files if path.endswith((".json", ".json.gz"))}
        manifests = set(found.files) - lists - metadata_files
        delete = partial(_delete_metadata, found.io, found.location)
        drop_with_files(lake, name, [manifests, lists], metadata_files, delete)


def _list_metadata_files(lake: Lake, name: str) -> MetadataFiles | None:
    table = lake.find(name)
    if table is None:
        return None
    if not is_icdc(table):
        raise IPSError(f"{name}: this is not an ICDC table, so it was not dropped. Check the name.")
    files = [table.metadata_location, *logged_files(table.metadata)]
    for snapshot in table.snapshots.values():
        with suppress(FileNotFoundError):
            files += [row.manifest_path for row in read_list(table.io, snapshot.manifest_list or "")]
            files.append(snapshot.manifest_list or "")
    return MetadataFiles(table.io, table.location, tuple(files))


def _delete_metadata(io: FileIO, location: str, files: Collection[str]) -> None:
    def delete(path: str) -> None:
        with suppress(FileNotFoundError):
            io.delete(path)

    list(in_parallel(delete, [path for path in files if path.startswith(f"{location}/metadata/")]))
    if (url := urlparse(location)).scheme in ("", "file"):
        with suppress(OSError):
            os.rmdir(f"{url.path}/metadata")
            os.rmdir(url.path)
