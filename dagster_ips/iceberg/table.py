"""A table's metadata at one moment, kept as raw JSON so that any format version and type loads."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from pyiceberg.io import FileIO
from pyiceberg.utils.properties import property_as_int

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import Field, Path, flatten, schema_digest

MAIN = "main"


def read_bytes(io: FileIO, location: str) -> bytes:
    with io.new_input(location).open() as stream:
        return stream.read()


def write_bytes(io: FileIO, location: str, content: bytes) -> None:
    # Every name is new, so checking first that the file is absent would only cost a request.
    with io.new_output(location).create(overwrite=True) as stream:
        stream.write(content)


def read_metadata(io: FileIO, location: str) -> dict[str, Any]:
    raw = read_bytes(io, location)
    metadata: dict[str, Any] = json.loads(gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw)
    return metadata


@dataclass(frozen=True)
class Snapshot:
    id: int
    parent: int | None
    sequence_number: int
    timestamp_ms: int
    manifest_list: str | None
    schema_id: int | None
    summary: Mapping[str, str]

    @property
    def operation(self) -> str | None:
        return self.summary.get("operation")

    def count(self, key: str) -> int:
        """A count from the summary, or 0 if the writer left it out."""
        return int(self.summary.get(key) or 0)


def index_snapshots(metadata: Mapping[str, Any]) -> dict[int, Snapshot]:
    return {
        raw["snapshot-id"]: Snapshot(
            id=raw["snapshot-id"],
            parent=raw.get("parent-snapshot-id"),
            sequence_number=raw.get("sequence-number") or 0,
            timestamp_ms=raw["timestamp-ms"],
            manifest_list=raw.get("manifest-list"),
            schema_id=raw.get("schema-id"),
            summary=raw.get("summary") or {},
        )
        for raw in metadata.get("snapshots") or ()
    }


@dataclass(frozen=True, eq=False)
class TableState:
    """A table as it was at one moment. `name` is `namespace.table`."""

    name: str
    metadata_location: str
    metadata: Mapping[str, Any] = field(repr=False)
    io: FileIO = field(repr=False)
    config: Mapping[str, str] = field(default_factory=dict, repr=False)
    catalog: str = ""
    """The name of the catalog that the table was loaded from."""

    @property
    def uuid(self) -> str:
        return str(self.metadata.get("table-uuid") or self.location)

    @property
    def location(self) -> str:
        return str(self.metadata["location"]).rstrip("/")

    @property
    def metadata_folder(self) -> str:
        return self.properties.get("write.metadata.path", f"{self.location}/metadata").rstrip("/")

    @property
    def format_version(self) -> int:
        return int(self.metadata["format-version"])

    @property
    def properties(self) -> Mapping[str, str]:
        return self.metadata.get("properties") or {}

    @property
    def is_encrypted(self) -> bool:
        """Whether the table uses Iceberg's own encryption, which PyIceberg cannot read."""
        return "encryption.key-id" in self.properties

    def require_unencrypted(self) -> None:
        if self.is_encrypted:
            raise IPSError(
                f"{self.name}: the table uses Iceberg's own encryption, so its manifests cannot be read to "
                "find what changed. Nothing was written. Use the table as a lookup, or use a copy that "
                "relies on the storage's encryption as the source."
            )

    def is_enabled(self, key: str, *, default: bool = False) -> bool:
        """The value of a boolean property. As in Java, any text other than `true` is false."""
        return self.properties.get(key, str(default)).lower() == "true"

    def int_property(self, key: str, default: int) -> int:
        try:
            return cast(int, property_as_int(dict(self.properties), key, default))
        except ValueError:
            raise IPSError(
                f"{self.name}: the table property {key} is {self.properties[key]!r}. Set it to an integer."
            ) from None

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        return index_snapshots(self.metadata)

    @cached_property
    def refs(self) -> dict[str, int]:
        refs = {name: ref["snapshot-id"] for name, ref in (self.metadata.get("refs") or {}).items()}
        if (current := self.metadata.get("current-snapshot-id")) not in (None, -1):
            refs[MAIN] = current
        return refs

    @property
    def head(self) -> int | None:
        return self.refs.get(MAIN)

    def with_head(self, snapshot: int) -> TableState:
        """The table as if it were rolled back to this snapshot."""
        return replace(self, metadata={**self.metadata, "current-snapshot-id": snapshot})

    def branch_head(self, branch: str) -> int | None:
        if branch != MAIN and branch not in self.refs:
            raise IPSError(
                f"{self.name}: there is no branch {branch!r}. Create it, or correct Source(branch=...)."
            )
        return self.refs.get(branch)

    @property
    def snapshot_log(self) -> list[dict[str, Any]]:
        """When each snapshot became the head of `main`, oldest first."""
        return self.metadata.get("snapshot-log") or []

    @property
    def metadata_log(self) -> list[dict[str, Any]]:
        """The earlier metadata files, oldest first."""
        return self.metadata.get("metadata-log") or []

    def ancestors(self, snapshot: int | None) -> Iterator[Snapshot]:
        """The lineage from `snapshot` back to the first snapshot, or to a gap that expiry left."""
        while snapshot is not None and (found := self.snapshots.get(snapshot)):
            yield found
            snapshot = found.parent

    def row_count(self, snapshot: int | None) -> int | None:
        """The row count from the snapshot's summary.

        `None` if it is missing, or there are equality deletes.
        """
        summary = self.snapshots[snapshot].summary if snapshot in self.snapshots else {}
        if "total-records" not in summary or summary.get("total-equality-deletes", "0") != "0":
            return None
        return max(0, int(summary["total-records"]) - int(summary.get("total-position-deletes", 0)))

    @property
    def may_have_files(self) -> bool:
        """False only if the head's summary shows that it has no data file."""
        return self.head is not None and self.snapshots[self.head].summary.get("total-data-files") != "0"

    def total(self, snapshot: int | None, key: str) -> int:
        return 0 if snapshot is None else self.snapshots[snapshot].count(key)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return self.metadata.get("schemas") or [{"schema-id": 0, **self.metadata["schema"]}]

    @property
    def schema_id(self) -> int:
        return int(self.metadata.get("current-schema-id", self.schemas[0]["schema-id"]))

    @cached_property
    def schema(self) -> dict[str, Any]:
        return next(schema for schema in self.schemas if schema["schema-id"] == self.schema_id)

    @cached_property
    def fields(self) -> dict[Path, Field]:
        return flatten(self.schema)

    @cached_property
    def schema_digest(self) -> str:
        return schema_digest(self.fields)

    def fields_for_digest(self, digest: str) -> dict[Path, Field] | None:
        """The fields of the schema with this digest, or `None` if the metadata no longer has that schema."""
        found = self.schema_for(digest)
        return self.fields if found is self.schema else flatten(found) if found else None

    def schema_for(self, digest: str, schema_id: int | None = None) -> dict[str, Any] | None:
        """The schema with this digest. If several differ only in column order, prefer `schema_id`."""
        if digest == self.schema_digest and schema_id in (None, self.schema_id):
            return self.schema
        past = sorted(self.schemas, key=lambda each: (each["schema-id"] != schema_id, -each["schema-id"]))
        return next((schema for schema in past if schema_digest(flatten(schema)) == digest), None)

    @cached_property
    def specs(self) -> dict[int, list[dict[str, Any]]]:
        """The fields of each partition spec."""
        specs = self.metadata.get("partition-specs")
        if not specs:
            return {0: self.metadata.get("partition-spec") or []}
        return {spec["spec-id"]: spec["fields"] for spec in specs}

    @property
    def spec_id(self) -> int:
        return int(self.metadata.get("default-spec-id", 0))

    @property
    def spec(self) -> list[dict[str, Any]]:
        return self.specs[self.spec_id]

    def is_unpartitioned(self, spec_id: int) -> bool:
        return all(field["transform"] == "void" for field in self.specs[spec_id])
