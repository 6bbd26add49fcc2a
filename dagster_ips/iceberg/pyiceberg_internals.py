"""Every use of a private part of PyIceberg, with its reason. Check this module before raising the pin."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import Endpoints, RestCatalog, TableResponse
from pyiceberg.exceptions import CommitFailedException, WaitingForLockException
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    MANIFEST_LIST_FILE_SCHEMAS,
    ManifestContent,
    ManifestFile,
    ManifestWriterV2,
)
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from requests import Session

# PyIceberg reads the fields of format version 3, but its records have no attributes for them.
_FILE_FIELDS = [field.name for field in DATA_FILE_TYPE[3].fields]
_MANIFEST_FIELDS = [field.name for field in MANIFEST_LIST_FILE_SCHEMAS[3].fields]
FILE_FIRST_ROW_ID = _FILE_FIELDS.index("first_row_id")
FILE_REFERENCED_DATA_FILE = _FILE_FIELDS.index("referenced_data_file")
FILE_CONTENT_OFFSET = _FILE_FIELDS.index("content_offset")
MANIFEST_FIRST_ROW_ID = _MANIFEST_FIELDS.index("first_row_id")

# Well within the minute that Dagster gives a sensor's tick.
_REST_TIMEOUT_MS = 15_000


def replace_fields(manifest: ManifestFile, **changes: object) -> ManifestFile:
    """Copy a manifest-list row with some fields changed. Most fields have no setter."""
    return ManifestFile(*(changes.get(name, manifest[i]) for i, name in enumerate(_MANIFEST_FIELDS)))


class DeleteManifestWriter(ManifestWriterV2):
    """Writes a manifest of delete files. PyIceberg's own writers label every manifest as data."""

    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


class RestCatalogWithTimeouts(RestCatalog):
    """A REST catalog whose requests time out. PyIceberg has no timeout, and its HTTP session is private.

    The timeouts are set with the same properties as in Iceberg's Java client.
    """

    def __init__(self, name: str, **properties: str) -> None:
        super().__init__(name, **properties)
        # The service can impose the mode `refs`, in which all but the newest snapshots would look expired.
        self.properties.pop("snapshot-loading-mode", None)

    def _config_headers(self, session: Session) -> None:
        """PyIceberg calls this before a new session's first request, which may be the request for a token."""
        super()._config_headers(session)
        connect, read = (
            int(self.properties.get(f"rest.client.{phase}-timeout-ms", _REST_TIMEOUT_MS)) / 1000
            for phase in ("connection", "socket")
        )
        session.request = partial(session.request, timeout=(connect, read))  # type: ignore[method-assign]


def stage_table(catalog: Catalog, name: str, schema: Schema) -> Table:
    """Stage a table's creation. PyIceberg's public transaction hides the table's FileIO and credentials."""
    return catalog.create_table_transaction(name, schema)._table


def load_rest_response(catalog: RestCatalog, name: str) -> Any:
    """The JSON of a load-table response. PyIceberg's authenticated HTTP session is private."""
    path = catalog._split_identifier_for_path(name)
    response = catalog._session.get(catalog.url(Endpoints.load_table, prefixed=True, **path))
    response.raise_for_status()
    return response.json()


def table_from_rest_response(catalog: RestCatalog, name: str, body: Mapping[str, Any]) -> Table:
    """The table in a load-table response. No public call builds a FileIO from the vended credentials."""
    return catalog._response_to_table(catalog.identifier_to_tuple(name), TableResponse.model_validate(body))


def update_glue_entry(catalog: Any, table: str, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replace a Glue entry with `edit(entry)`, if its version is current. `commit_table` rebuilds it."""
    database, name = catalog.identifier_to_database_and_table(table)
    entry = catalog._get_glue_table(database, name)
    catalog._update_glue_table(database, name, edit(entry), entry["VersionId"])


def update_hive_entry(
    catalog: Any, table: str, edit: Callable[[dict[str, str]], dict[str, str]], context: Mapping[str, str]
) -> None:
    """Lock a Hive entry and set its parameters to `edit(parameters)`. `commit_table` would rebuild it."""
    from hive_metastore.ttypes import EnvironmentContext, LockState, UnlockRequest  # type: ignore[import-untyped]

    database, name = catalog.identifier_to_database_and_table(table)
    with catalog._client as client:
        lock = client.lock(catalog._create_lock_request(database, name))
        try:
            if lock.state != LockState.ACQUIRED:
                catalog._wait_for_lock(database, name, lock.lockid, client)
            entry = catalog._get_hive_table(client, database, name)
            entry.parameters = edit(entry.parameters)
            client.alter_table_with_environment_context(
                dbname=database, tbl_name=name, new_tbl=entry, environment_context=EnvironmentContext(context)
            )
        except WaitingForLockException as error:
            raise CommitFailedException("another writer holds the table's lock") from error
        finally:
            client.unlock(UnlockRequest(lockid=lock.lockid))
