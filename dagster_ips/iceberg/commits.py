"""The commits that a batch needs, made through PyIceberg with no JVM."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pyiceberg.schema import Schema
from pyiceberg.table import update as change
from pyiceberg.types import NestedField, StringType

from dagster_ips.errors import CommitUnknownError, ConflictError
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.manifests import write_list
from dagster_ips.iceberg.new_snapshot import NewSnapshot, new_manifest_list, next_sequence_number
from dagster_ips.iceberg.table import MAIN, TableState, read_bytes, write_bytes

# Java counts a ref's age from its snapshot's time, so a table's own limit could expire a new ref.
REF_AGE_DAYS = 36_500
_TRIES = 10


@dataclass(frozen=True)
class Publication:
    """A staged snapshot, and all that changes with it. It must go on top of `cursor.base`."""

    owner: str
    cursor: Cursor
    branch: str
    snapshot: int
    drop_branches: Collection[str]
    drop_columns: Collection[str]
    rename_columns: Mapping[str, str]


class Committer(Protocol):
    """Changes a table's refs. Spark provides another, for tables that PyIceberg cannot write."""

    def create_ref(self, table: TableState, name: str, kind: str, snapshot: int) -> None: ...

    def drop_refs(self, table: TableState, names: Collection[str]) -> None: ...

    def publish(self, table: TableState, publication: Publication) -> None:
        """Move `main` from the cursor's base to the staged snapshot, or raise `ConflictError`."""

    def seal(self, table: TableState, owner: str, cursor: Cursor, drop_branches: Collection[str]) -> int:
        """Publish a cursor with no change of data. Returns the new snapshot."""


def has_landed(table: TableState, snapshot: int) -> bool:
    return any(ancestor.id == snapshot for ancestor in table.ancestors(table.head))


def require_unmoved(table: TableState, cursor: Cursor) -> None:
    if table.uuid != cursor.target_uuid or table.head != cursor.base:
        raise ConflictError(
            f"{table.name}: another writer committed while the batch was staged, so nothing was published. "
            "Run again."
        )


def final_schema(table: TableState, drop: Collection[str], rename: Mapping[str, str]) -> dict[str, Any]:
    kept = [field for field in table.schema["fields"] if field["name"] not in drop]
    return {
        "type": "struct",
        "schema-id": max(schema["schema-id"] for schema in table.schemas) + 1,
        "identifier-field-ids": [
            f["id"] for f in kept if f["id"] in table.schema.get("identifier-field-ids", ())
        ],
        "fields": [{**field, "name": rename.get(field["name"], field["name"])} for field in kept],
    }


def create_empty(lake: Lake, name: str) -> TableState:
    """A table that only keeps cursors. Iceberg wants at least one column."""
    lake.ensure_namespace(name)
    schema = Schema(NestedField(1, "unused", StringType()))
    lake.ask(name, lambda: lake.catalog.create_table_if_not_exists(name, schema))
    return lake.load(name)


def _set_ref(name: str, kind: str, snapshot: int, **retention: Any) -> change.TableUpdate:
    fields = {"ref-name": name, "type": kind, "snapshot-id": snapshot, **retention}
    return change.SetSnapshotRefUpdate.model_validate(fields)


def _lasting_ref(name: str, kind: str, snapshot: int) -> change.TableUpdate:
    return _set_ref(name, kind, snapshot, max_ref_age_ms=REF_AGE_DAYS * 86_400_000)


def _drop_refs(table: TableState, names: Collection[str]) -> list[change.TableUpdate]:
    return [change.RemoveSnapshotRefUpdate.model_validate({"ref-name": n}) for n in names if n in table.refs]


Commit = tuple[Sequence[change.TableRequirement], Sequence[change.TableUpdate]]


@dataclass(frozen=True)
class CatalogCommitter:
    lake: Lake

    def create_ref(self, table: TableState, name: str, kind: str, snapshot: int) -> None:
        update = _lasting_ref(name, kind, snapshot)
        self._commit(table, lambda _: ([], [update]), lambda now: now.refs.get(name) == snapshot)

    def drop_refs(self, table: TableState, names: Collection[str]) -> None:
        self._commit(table, lambda now: ([], _drop_refs(now, names)), lambda now: not _drop_refs(now, names))

    def publish(self, table: TableState, publication: Publication) -> None:
        p, schema_id = publication, table.schema_id
        reshape: list[change.TableUpdate] = []
        if p.drop_columns:
            schema = Schema.model_validate(final_schema(table, p.drop_columns, p.rename_columns))
            reshape = [change.AddSchemaUpdate(schema=schema), change.SetCurrentSchemaUpdate()]

        def build(now: TableState) -> Commit:
            if now.schema_id != schema_id or p.snapshot not in now.snapshots:
                raise ConflictError(f"{now.name}: it was altered while the batch was staged. Run again.")
            requirements, updates = _move_main(
                now, p.owner, p.cursor, p.snapshot, [p.branch, *p.drop_branches]
            )
            same_schema = change.AssertCurrentSchemaId.model_validate({"current-schema-id": schema_id})
            return [*requirements, same_schema], [*updates, *reshape]

        self._commit(table, build, lambda now: has_landed(now, p.snapshot))

    def seal(self, table: TableState, owner: str, cursor: Cursor, drop_branches: Collection[str]) -> int:
        require_unmoved(table, cursor)
        snapshot, location = NewSnapshot(table, cursor.base), new_manifest_list(table)
        inherited = None if cursor.base is None else table.snapshots[cursor.base].manifest_list

        def write() -> None:
            # A copy, as expiring the parent deletes its list.
            if inherited:
                write_bytes(table.io, location, read_bytes(table.io, inherited))
            else:
                write_list(table.io, location, [], table.format_version)

        self.lake.ask(table.name, write)
        summary = {**snapshot.summary("append", {}), **cursor.summary(owner)}

        def build(now: TableState) -> Commit:
            requirements, updates = _move_main(now, owner, cursor, snapshot.id, drop_branches)
            return requirements, [snapshot.update(now, location, summary), *updates]

        self._commit(table, build, lambda now: has_landed(now, snapshot.id))
        return snapshot.id

    def start_branch(
        self,
        table: TableState,
        name: str,
        snapshot: NewSnapshot,
        summary: Mapping[str, str],
        write_manifest_list: Callable[[str, int], None],
    ) -> None:
        """The list holds the snapshot's sequence number, so each try writes its own."""

        def build(now: TableState) -> Commit:
            if now.head != snapshot.parent or now.format_version != table.format_version:
                raise ConflictError(f"{now.name}: another writer committed first. Run again.")
            location = new_manifest_list(now)
            self.lake.ask(now.name, lambda: write_manifest_list(location, next_sequence_number(now)))
            return [], [snapshot.update(now, location, summary), _lasting_ref(name, "branch", snapshot.id)]

        self._commit(table, build, lambda now: snapshot.id in now.snapshots)

    def _commit(
        self, table: TableState, build: Callable[[TableState], Commit], is_done: Callable[[TableState], bool]
    ) -> None:
        """Commit, and after an unrelated commit or an unknown outcome, look again and resend."""
        same_table = (
            [change.AssertTableUUID.model_validate({"uuid": table.uuid})]
            if "table-uuid" in table.metadata
            else []
        )
        for attempt in range(1, _TRIES + 1):
            if is_done(table):
                return
            requirements, updates = build(table)
            try:
                self.lake.commit(table, [*same_table, *requirements], updates)
            except Exception as error:
                failure = error
                time.sleep(random.uniform(0, 0.02 * 1.7**attempt))
                before, table = table, self._reload(table, error)
                is_final = not isinstance(error, ConflictError | CommitUnknownError)
                if is_final and table.metadata_location == before.metadata_location:
                    raise
            else:
                return
        if not is_done(table):
            raise failure

    def _reload(self, table: TableState, failure: Exception) -> TableState:
        try:
            return self.lake.load(table.name)
        except Exception:
            raise failure from None


def _move_main(table: TableState, owner: str, cursor: Cursor, snapshot: int, drop: Collection[str]) -> Commit:
    """The compare-and-swap."""
    require_unmoved(table, cursor)
    main = (table.metadata.get("refs") or {}).get(MAIN, {})
    retention = {key: value for key, value in main.items() if key not in ("snapshot-id", "type")}
    return (
        [change.AssertRefSnapshotId.model_validate({"ref": MAIN, "snapshot-id": cursor.base})],
        [
            _set_ref(MAIN, "branch", snapshot, **retention),
            change.SetPropertiesUpdate(updates=cursor.copy_for_properties(owner, snapshot)),
            *_drop_refs(table, drop),
        ],
    )
