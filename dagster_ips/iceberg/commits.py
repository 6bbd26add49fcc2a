"""Commit refs, cursors and staged snapshots through the catalog, with no JVM."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pyiceberg.schema import Schema
from pyiceberg.types import NestedField, StringType

from dagster_ips.errors import CatalogError, CommitUnknownError, ConflictError, IPSError
from dagster_ips.iceberg import retries
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.manifests import avro_codec, write_list
from dagster_ips.iceberg.metadata_file import Update, has_ordered_timestamps
from dagster_ips.iceberg.new_snapshot import NewSnapshot, new_manifest_list, next_sequence_number
from dagster_ips.iceberg.refs import staging_branches
from dagster_ips.iceberg.table import MAIN, TableState, read_bytes, write_bytes

# Java counts a ref's age from its snapshot's time, so a table's own limit could expire a new ref.
REF_AGE_DAYS = 36_500


@dataclass(frozen=True)
class Publication:
    """A staged snapshot to publish on top of `cursor.base`, with the cursor, ref and column changes."""

    owner: str
    cursor: Cursor
    branch: str
    snapshot: int
    drop_branches: Collection[str]
    drop_columns: Collection[str]
    rename_columns: Mapping[str, str]
    properties: Mapping[str, str] | None = None
    """Further table properties to set."""


class Committer(Protocol):
    """Changes a table's refs.

    `CatalogCommitter` needs no JVM, and `SparkCommitter` covers the other tables.
    """

    def create_ref(self, table: TableState, name: str, ref_type: str, snapshot: int) -> None: ...

    def drop_refs(self, table: TableState, names: Collection[str]) -> None: ...

    def update_tags(self, table: TableState, add: Mapping[str, int], drop: Collection[str]) -> None: ...

    def publish(self, table: TableState, publication: Publication) -> None:
        """Move `main` from the cursor's base to the staged snapshot, or raise `ConflictError`."""

    def commit_cursor_only(
        self,
        table: TableState,
        owner: str,
        cursor: Cursor,
        drop_branches: Collection[str],
        properties: Mapping[str, str] | None = None,
    ) -> int:
        """Publish a cursor with no change of data. Returns the new snapshot."""


def is_published(table: TableState, snapshot: int) -> bool:
    return any(ancestor.id == snapshot for ancestor in table.ancestors(table.head))


def require_head_unchanged(table: TableState, cursor: Cursor) -> None:
    if table.uuid != cursor.target_uuid or table.head != cursor.base:
        raise ConflictError(
            f"{table.name}: another writer committed while the batch was staged, so nothing was published. "
            "Run again."
        )


def final_schema(table: TableState, drop: Collection[str], rename: Mapping[str, str]) -> dict[str, Any]:
    kept = [field for field in table.schema["fields"] if field["name"] not in drop]
    identifiers = table.schema.get("identifier-field-ids", ())
    return {
        "type": "struct",
        "schema-id": max(schema["schema-id"] for schema in table.schemas) + 1,
        "identifier-field-ids": [field["id"] for field in kept if field["id"] in identifiers],
        "fields": [{**field, "name": rename.get(field["name"], field["name"])} for field in kept],
    }


def _without_fields_after(json_type: Any, last_id: int) -> Any:
    """A type in Iceberg's JSON form, without the fields that have a later id."""
    if not isinstance(json_type, dict):
        return json_type
    if "fields" in json_type:
        kept = (field for field in json_type["fields"] if field["id"] <= last_id)
        return {
            **json_type,
            "fields": [{**f, "type": _without_fields_after(f["type"], last_id)} for f in kept],
        }
    return {key: _without_fields_after(member, last_id) for key, member in json_type.items()}


def create_empty(lake: Lake, name: str) -> TableState:
    """Create a table that only stores cursors. Iceberg requires at least one column."""
    lake.ensure_namespace(name)
    schema = Schema(NestedField(1, "unused", StringType()))
    lake.with_retries(name, lambda: lake.catalog.create_table_if_not_exists(name, schema))
    return lake.load(name)


def _set_ref(name: str, ref_type: str, snapshot: int) -> Update:
    ref = {"type": ref_type, "snapshot-id": snapshot, "max-ref-age-ms": REF_AGE_DAYS * 86_400_000}
    return {"action": "set-snapshot-ref", "ref-name": name, **ref}


def _drop_refs(table: TableState, names: Collection[str]) -> list[Update]:
    return [{"action": "remove-snapshot-ref", "ref-name": name} for name in names if name in table.refs]


Commit = tuple[Sequence[Update], Sequence[Update]]
"""Requirements and updates, in the REST protocol's form."""


@dataclass(frozen=True)
class CatalogCommitter:
    """A `Committer` that sends its commits straight to the catalog."""

    lake: Lake

    def create_ref(self, table: TableState, name: str, ref_type: str, snapshot: int) -> None:
        update = _set_ref(name, ref_type, snapshot)
        self._commit(table, lambda _: ([], [update]), lambda latest: latest.refs.get(name) == snapshot)

    def drop_refs(self, table: TableState, names: Collection[str]) -> None:
        self.update_tags(table, {}, names)

    def update_tags(self, table: TableState, add: Mapping[str, int], drop: Collection[str]) -> None:
        """Add tags and drop refs in one commit."""

        def updates(latest: TableState) -> list[Update]:
            missing = [_set_ref(name, "tag", at) for name, at in add.items() if latest.refs.get(name) != at]
            return [*missing, *_drop_refs(latest, drop)]

        self._commit(table, lambda latest: ([], updates(latest)), lambda latest: not updates(latest))

    def publish(self, table: TableState, publication: Publication) -> None:
        p, schema_id = publication, table.schema_id
        branches = [p.branch, *p.drop_branches]
        schema_updates: list[Update] = []
        if p.drop_columns:
            schema = final_schema(table, p.drop_columns, p.rename_columns)
            schema_updates = [
                {"action": "add-schema", "schema": schema},
                {"action": "set-current-schema", "schema-id": -1},
            ]

        def build(latest: TableState) -> Commit:
            if latest.schema_id != schema_id or p.snapshot not in latest.snapshots:
                raise ConflictError(
                    f"{latest.name}: the table was altered while the batch was staged. Run again."
                )
            requirements, updates = _move_main(latest, p.owner, p.cursor, p.snapshot, branches, p.properties)
            same_schema = {"type": "assert-current-schema-id", "current-schema-id": schema_id}
            return [*requirements, same_schema], [*updates, *schema_updates]

        self._commit(table, build, lambda latest: is_published(latest, p.snapshot))

    def commit_cursor_only(
        self,
        table: TableState,
        owner: str,
        cursor: Cursor,
        drop_branches: Collection[str],
        properties: Mapping[str, str] | None = None,
    ) -> int:
        require_head_unchanged(table, cursor)
        snapshot = NewSnapshot(table, cursor.base)
        location = self._copy_manifest_list(table)
        summary = {**snapshot.summary("append", {}), **cursor.summary(owner)}

        def build(latest: TableState) -> Commit:
            if cursor.layout and latest.schema_id != table.schema_id:
                raise ConflictError(f"{latest.name}: the table was altered during the batch. Run again.")
            requirements, updates = _move_main(latest, owner, cursor, snapshot.id, drop_branches, properties)
            return requirements, [snapshot.update(latest, location, summary), *updates]

        self._commit(table, build, lambda latest: is_published(latest, snapshot.id))
        return snapshot.id

    def remove_added_columns(self, table: TableState, before: TableState) -> None:
        """Remove the columns and fields that `table` has gained, unless anything may have written to them."""
        schema = _without_fields_after(table.schema, before.metadata["last-column-id"])
        updates: list[Update] = [{"action": "set-current-schema", "schema-id": before.schema_id}]
        if schema["fields"] != before.schema["fields"]:  # A column that was widened cannot be narrowed again.
            schema = {**schema, "schema-id": max(each["schema-id"] for each in table.schemas) + 1}
            updates = [
                {"action": "add-schema", "schema": schema},
                {"action": "set-current-schema", "schema-id": -1},
            ]
        requirements: list[Update] = [
            {"type": "assert-ref-snapshot-id", "ref": MAIN, "snapshot-id": before.head},
            {"type": "assert-current-schema-id", "current-schema-id": table.schema_id},
        ]

        def must_keep_columns(latest: TableState) -> bool:
            ours = {branch.name for branch in staging_branches(latest)}
            return (
                schema["fields"] == table.schema["fields"]
                or (latest.uuid, latest.schema_id) != (before.uuid, table.schema_id)
                or (latest.specs, latest.metadata.get("sort-orders"))
                != (before.specs, before.metadata.get("sort-orders"))
                or any(before.refs.get(name) != at for name, at in latest.refs.items() if name not in ours)
            )

        self._commit(self.lake.load(table.name), lambda _: (requirements, updates), must_keep_columns)

    def append_empty(self, table: TableState, summary: Mapping[str, str]) -> None:
        """Commit a snapshot with this summary and no rows, on top of whatever `main` holds."""
        snapshot_id = NewSnapshot(table, None).id

        def build(latest: TableState) -> Commit:
            snapshot = NewSnapshot(latest, latest.head, snapshot_id)
            merged = {**snapshot.summary("append", {}), **summary}
            requirement, update = _set_main(latest, snapshot_id)
            return [requirement], [snapshot.update(latest, self._copy_manifest_list(latest), merged), update]

        self._commit(table, build, lambda latest: snapshot_id in latest.snapshots)

    def repair_timestamps(self, table: TableState) -> bool:
        """Put the logs' timestamps in order with an empty commit. Returns whether any was out of order."""
        self._commit(table, lambda _: ([], []), has_ordered_timestamps)
        return not has_ordered_timestamps(table)

    def _copy_manifest_list(self, table: TableState) -> str:
        """Copy the head's manifest list. A shared list would be deleted when the head expires."""
        location = new_manifest_list(table)
        inherited = None if table.head is None else table.snapshots[table.head].manifest_list

        def write() -> None:
            if inherited:
                write_bytes(table.io, location, read_bytes(table.io, inherited))
            else:
                write_list(table.io, location, [], table.format_version, avro_codec(table))

        self.lake.with_retries(table.name, write)
        return location

    def start_branch(
        self,
        table: TableState,
        name: str,
        snapshot: NewSnapshot,
        summary: Mapping[str, str],
        write_manifest_list: Callable[[str, int], None],
    ) -> None:
        """Create a branch at a new snapshot. A retry rewrites the manifest list for its sequence number."""

        def build(latest: TableState) -> Commit:
            if latest.head != snapshot.parent or latest.format_version != table.format_version:
                raise ConflictError(f"{latest.name}: another writer committed first. Run again.")
            location = new_manifest_list(latest)
            self.lake.with_retries(
                latest.name, lambda: write_manifest_list(location, next_sequence_number(latest))
            )
            return [], [snapshot.update(latest, location, summary), _set_ref(name, "branch", snapshot.id)]

        self._commit(table, build, lambda latest: snapshot.id in latest.snapshots)

    def _commit(
        self, table: TableState, build: Callable[[TableState], Commit], is_done: Callable[[TableState], bool]
    ) -> None:
        """Commit. After an unrelated commit or an unknown outcome, reload the table and retry."""
        has_uuid = "table-uuid" in table.metadata
        same_table = [{"type": "assert-table-uuid", "uuid": table.uuid}] if has_uuid else []
        # A service applies the updates to its own latest state, so the first attempt needs no load.
        is_current = self.lake.is_rest
        failure: IPSError | None = None

        def reload() -> TableState:
            nonlocal failure
            try:
                return self.lake.load(table.name)
            except IPSError as error:
                last, failure = failure, None  # The load used up its retries, so the commit is not resent.
                raise last or error from None

        def send() -> None:
            nonlocal table, is_current, failure
            table = table if is_current else reload()
            is_current, failure = False, None
            if not is_done(table):
                requirements, updates = build(table)
                try:
                    self.lake.commit(table, [*same_table, *requirements], updates)
                except (ConflictError, CommitUnknownError, CatalogError) as error:
                    failure = error
                    raise

        def should_retry(error: BaseException) -> bool:
            if error is failure and isinstance(error, CatalogError):
                # Some catalogs report a lost race as a bad request or a general failure.
                return reload().metadata_location != table.metadata_location
            return error is failure

        try:
            retries.for_commit(should_retry, table)(send)
        except (ConflictError, CommitUnknownError) as error:
            if error is not failure or not is_done(reload()):
                raise


def _move_main(
    table: TableState,
    owner: str,
    cursor: Cursor,
    snapshot: int,
    drop: Collection[str],
    properties: Mapping[str, str] | None,
) -> Commit:
    """The commit that compares and swaps `main`, stores the cursor, and drops the branches in `drop`."""
    require_head_unchanged(table, cursor)
    requirement, update = _set_main(table, snapshot)
    copy = {
        "action": "set-properties",
        "updates": {**(properties or {}), **cursor.copy_for_properties(owner, snapshot)},
    }
    replaced = cursor.replaced_properties(table)
    removals = [{"action": "remove-properties", "removals": replaced}] if replaced else []
    return [requirement], [update, copy, *removals, *_drop_refs(table, drop)]


def _set_main(table: TableState, snapshot: int) -> tuple[Update, Update]:
    """The requirement that `main` has not moved, and the update that moves it and keeps its retention."""
    main = {**(table.metadata.get("refs") or {}).get(MAIN, {}), "type": "branch", "snapshot-id": snapshot}
    return (
        {"type": "assert-ref-snapshot-id", "ref": MAIN, "snapshot-id": table.head},
        {"action": "set-snapshot-ref", "ref-name": MAIN, **main},
    )
