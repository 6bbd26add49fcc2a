"""Read manifests, keeping each entry's bytes, and write copies that hold a subset of the entries."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any, TypeVar, cast

from cachetools import LRUCache, cached, cachedmethod
from pyiceberg.avro.codecs import AvroCompressionCodec
from pyiceberg.avro.decoder import new_decoder
from pyiceberg.avro.encoder import BinaryEncoder
from pyiceberg.avro.file import META_SCHEMA, AvroFile, AvroFileHeader, AvroOutputFile
from pyiceberg.avro.reader import Reader
from pyiceberg.avro.resolver import construct_reader, resolve_reader
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    MANIFEST_ENTRY_SCHEMAS,
    MANIFEST_LIST_FILE_SCHEMAS,
    DataFile,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    PartitionFieldSummary,
)

from dagster_ips.errors import IPSError
from dagster_ips.iceberg import pyiceberg_internals as internals
from dagster_ips.iceberg.table import TableState, read_bytes, write_bytes

A = TypeVar("A")
B = TypeVar("B")

DATA, DELETES = 0, 1
_EQUALITY_DELETES = 2
POSITION_DELETE_PATH = 2147483546
_THREADS = 16
_MAX_CACHED_ENTRIES, _MAX_CACHED_MANIFESTS = 50_000, 512
_COUNTS = [
    f"{status}_{unit}_count" for unit in ("files", "rows") for status in ("added", "existing", "deleted")
]
_ENTRIES_PER_BLOCK = 1000
_AVRO_CODECS: dict[str, AvroCompressionCodec] = {
    "uncompressed": "null",
    "snappy": "snappy",
    "zstd": "zstandard",
}
_HEADER = construct_reader(META_SCHEMA, {-1: AvroFileHeader})


def in_parallel(function: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """An ordered `map` on a thread pool, to hide an object store's latency.

    Unlike PyIceberg's shared executor, this limits read-ahead, which bounds memory. After an error it also
    waits for the running calls, so that none writes a file once the caller has cleaned up.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(min(_THREADS, len(items))) as pool:
        for start in range(0, len(items), 4 * _THREADS):
            yield from pool.map(function, items[start : start + 4 * _THREADS])


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A live file's manifest entry. Statistics are decoded on demand, which takes ten times the memory."""

    manifest: ManifestFile
    position: int
    is_added: bool
    sequence_number: int
    path: str
    offset: int | None
    partition: tuple[Any, ...]
    rows: int
    is_equality_delete: bool
    only_target: str | None
    """For a delete file, the only data file that it applies to, if that is known."""
    row_id_offset: int | None
    """If the file inherits its row ids, their offset from the manifest's first row id."""
    raw: bytes
    reader: Reader

    @property
    def key(self) -> tuple[str, int | None, int]:
        # One Puffin file holds many deletion vectors, and a path can be added again later.
        return self.path, self.offset, self.sequence_number

    @property
    def scope(self) -> tuple[int, str]:
        # The partition, as a key. `repr` makes a NaN partition value equal to itself.
        return self.manifest.partition_spec_id, repr(self.partition)

    def decode(self) -> DataFile:
        file: DataFile = self.reader.read(new_decoder(self.raw)).data_file
        return file


@dataclass(frozen=True)
class _Decoded:
    header_bytes: bytes
    header: AvroFileHeader
    entries: tuple[Entry, ...]


def live_files(manifest: ManifestFile) -> int:
    return (manifest.added_files_count or 0) + (manifest.existing_files_count or 0)


def live_rows(manifest: ManifestFile) -> int:
    return (manifest.added_rows_count or 0) + (manifest.existing_rows_count or 0)


@lru_cache(maxsize=32)
def _entry_reader(avro_schema: str) -> Reader:
    schema = AvroFileHeader(b"", {"avro.schema": avro_schema}, b"").get_schema()
    return resolve_reader(schema, MANIFEST_ENTRY_SCHEMAS[3], {-1: ManifestEntry, 2: DataFile})


def _open(raw: bytes) -> tuple[bytes, AvroFileHeader, Iterator[tuple[ManifestEntry, bytes]]]:
    """A manifest's header, as bytes and decoded, and its live entries with their bytes."""
    decoder = new_decoder(raw)
    header = _HEADER.read(decoder)

    def entries() -> Iterator[tuple[ManifestEntry, bytes]]:
        reader, codec = _entry_reader(header.meta["avro.schema"]), _codec(header)
        while decoder.tell() < len(raw):
            count, block = decoder.read_int(), decoder.read_bytes()
            decoder.read(len(header.sync))
            block = codec.decompress(block) if codec else block
            records = new_decoder(block)
            for _ in range(count):
                start = records.tell()
                entry = reader.read(records)
                if entry.status != ManifestEntryStatus.DELETED:
                    yield entry, block[start : records.tell()]

    return raw[: decoder.tell()], header, entries()


def _codec(header: AvroFileHeader) -> Any:
    # Avro's default is no compression; PyIceberg's is gzip.
    return header.compression_codec() if "avro.codec" in header.meta else None


def partition_of(file: DataFile) -> tuple[Any, ...]:
    return tuple(file.partition[i] for i in range(len(file.partition)))


def _only_target(file: DataFile) -> str | None:
    if referenced := file[internals.FILE_REFERENCED_DATA_FILE]:
        return str(referenced)
    lower, upper = ((b or {}).get(POSITION_DELETE_PATH) for b in (file.lower_bounds, file.upper_bounds))
    return lower.decode() if lower is not None and lower == upper else None


def _cache_key(_reader: object, manifest: ManifestFile) -> tuple[str, int]:
    return manifest.manifest_path, manifest.sequence_number


def _cache_weight(decoded: _Decoded) -> float:
    """The entry count, with a floor that also bounds the number of cached manifests."""
    return max(len(decoded.entries), _MAX_CACHED_ENTRIES / _MAX_CACHED_MANIFESTS)


@cached(LRUCache(_MAX_CACHED_ENTRIES, _cache_weight), key=_cache_key, lock=threading.Lock())
def _decode(io: FileIO, manifest: ManifestFile) -> _Decoded:
    header_bytes, header, records = _open(read_bytes(io, manifest.manifest_path))
    reader, entries = _entry_reader(header.meta["avro.schema"]), []
    inheriting_rows = 0
    for position, (record, raw) in enumerate(records):
        file, sequence_number = record.data_file, record.sequence_number
        inherits_row_ids = file[internals.FILE_FIRST_ROW_ID] is None
        entries.append(
            Entry(
                manifest=manifest,
                position=position,
                is_added=record.status == ManifestEntryStatus.ADDED,
                sequence_number=manifest.sequence_number if sequence_number is None else sequence_number,
                path=file.file_path,
                offset=file[internals.FILE_CONTENT_OFFSET],
                partition=partition_of(file),
                rows=file.record_count,
                is_equality_delete=file.content == _EQUALITY_DELETES,
                only_target=_only_target(file) if manifest.content == DELETES else None,
                row_id_offset=inheriting_rows if inherits_row_ids else None,
                raw=raw,
                reader=reader,
            )
        )
        inheriting_rows += file.record_count if inherits_row_ids else 0
    return _Decoded(header_bytes, header, tuple(entries))


class Manifests:
    """A reader of one table's manifests, which decodes each at most once."""

    def __init__(self, table: TableState) -> None:
        self.table = table
        self._lists: dict[object, list[ManifestFile]] = {}
        self._decoded: dict[tuple[str, int], _Decoded] = {}

    def of(self, snapshot: int | None, content: int) -> dict[str, ManifestFile]:
        """A snapshot's manifests that hold a live file, by path."""
        if snapshot is None:
            return {}
        return {m.manifest_path: m for m in self._read_list(snapshot) if m.content == content}

    @cachedmethod(lambda self: self._lists)
    def _read_list(self, snapshot: int) -> list[ManifestFile]:
        location = self.table.snapshots[snapshot].manifest_list
        if location is None:
            raise IPSError(
                f"{self.table.name}: snapshot {snapshot} has no manifest list, as it was written before "
                "Iceberg 0.7. Run Spark's rewrite_manifests procedure on the table."
            )
        return [row for row in map(self._with_counts, read_list(self.table.io, location)) if live_files(row)]

    def _with_counts(self, manifest: ManifestFile) -> ManifestFile:
        """Fill in the file and row counts, which format version 1 may leave out."""
        if all(getattr(manifest, name) is not None for name in _COUNTS):
            return manifest
        return _list_row(manifest, self.entries([manifest]))

    @cachedmethod(lambda self: self._decoded, key=_cache_key)
    def _read(self, manifest: ManifestFile) -> _Decoded:
        return _decode(self.table.io, manifest)

    def entries(self, manifests: Iterable[ManifestFile]) -> list[Entry]:
        return [entry for decoded in in_parallel(self._read, list(manifests)) for entry in decoded.entries]

    def stream(self, manifests: Sequence[ManifestFile]) -> Iterator[tuple[int, DataFile]]:
        """Yield the spec id and file of each live entry, with no caching."""
        contents = in_parallel(lambda m: read_bytes(self.table.io, m.manifest_path), manifests)
        for manifest, raw in zip(manifests, contents, strict=True):
            for record, _ in _open(raw)[2]:
                yield manifest.partition_spec_id, record.data_file

    def copy(
        self, manifest: ManifestFile, keep: Sequence[Entry] | None, io: FileIO, folder: str
    ) -> ManifestFile:
        """Copy a manifest with only the entries in `keep`, or with all of them if that is `None`.

        The entries' bytes are spliced, because re-encoding them with PyIceberg loses fields.
        """
        path = f"{folder}/{uuid.uuid4().hex}-m.avro"
        if keep is None:
            content = read_bytes(self.table.io, manifest.manifest_path)
            write_bytes(io, path, content)
            return internals.replace_fields(manifest, manifest_path=path, manifest_length=len(content))
        decoded, buffer = self._read(manifest), BytesIO()
        encoder, codec = BinaryEncoder(cast(Any, buffer)), _codec(decoded.header)
        encoder.write(decoded.header_bytes)
        ordered = sorted(keep, key=lambda entry: entry.position)
        for start in range(0, len(ordered), _ENTRIES_PER_BLOCK):
            chunk = ordered[start : start + _ENTRIES_PER_BLOCK]
            block = b"".join(entry.raw for entry in chunk)
            encoder.write_int(len(chunk))
            encoder.write_bytes(codec.compress(block)[0] if codec else block)
            encoder.write(decoded.header.sync)
        write_bytes(io, path, buffer.getvalue())
        return _list_row(manifest, ordered, manifest_path=path, manifest_length=buffer.tell())


def split_by_row_ids(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Group entries of one manifest so that a copy of each group gives its rows their original ids.

    Format version 3 numbers rows by their place in the manifest, so a gap needs a new manifest.
    """
    groups: list[list[Entry]] = [[]]
    next_offset = None
    for entry in sorted(entries, key=lambda entry: entry.position):
        if entry.row_id_offset is not None and entry.manifest[internals.MANIFEST_FIRST_ROW_ID] is not None:
            if next_offset not in (None, entry.row_id_offset):
                groups.append([])
            next_offset = entry.row_id_offset + entry.rows
        groups[-1].append(entry)
    return groups


def _list_row(manifest: ManifestFile, entries: Sequence[Entry], **changes: object) -> ManifestFile:
    """The manifest-list row for these entries, which are in order and have no gap in their row ids."""
    first_row_id = manifest[internals.MANIFEST_FIRST_ROW_ID]
    if first_row_id is not None:
        first_row_id += next((e.row_id_offset for e in entries if e.row_id_offset is not None), 0)
    added = [entry.rows for entry in entries if entry.is_added]
    existing = [entry.rows for entry in entries if not entry.is_added]
    counts = dict(zip(_COUNTS, (len(added), len(existing), 0, sum(added), sum(existing), 0), strict=True))
    return internals.replace_fields(manifest, first_row_id=first_row_id, **counts, **changes)


def read_list(io: FileIO, location: str) -> list[ManifestFile]:
    types: dict[int, Any] = {-1: ManifestFile, 508: PartitionFieldSummary}
    with AvroFile[ManifestFile](io.new_input(location), MANIFEST_LIST_FILE_SCHEMAS[3], types) as rows:
        return list(rows)


def avro_codec(table: TableState) -> AvroCompressionCodec:
    """The codec that the table's properties ask for in its manifests."""
    return _AVRO_CODECS.get(table.properties.get("write.manifest.compression-codec", "").lower(), "deflate")


def write_list(
    io: FileIO, location: str, rows: list[ManifestFile], format_version: int, codec: str = "deflate"
) -> None:
    metadata = {"format-version": str(format_version), "avro.codec": codec}
    output, schema = io.new_output(location), MANIFEST_LIST_FILE_SCHEMAS[format_version]
    with AvroOutputFile[ManifestFile](output, schema, "manifest_file", metadata=metadata) as out:
        if rows:
            out.write_block(rows)
