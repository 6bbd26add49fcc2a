"""Access to the catalog, with retries for short outages and with secrets redacted from errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar, cast
from urllib.parse import urlparse

import requests
from pydantic import TypeAdapter
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table
from pyiceberg.table.update import TableRequirement, TableUpdate

from dagster_ips import fault_points
from dagster_ips.errors import (
    CatalogError,
    CatalogTimeoutError,
    CommitUnknownError,
    ConflictError,
    IPSError,
    MissingTableError,
)
from dagster_ips.iceberg import metadata_file, pointers, retries, services
from dagster_ips.iceberg.locator import PARSE_ERRORS, load_state
from dagster_ips.iceberg.metadata_file import Update
from dagster_ips.iceberg.table import MAIN, TableState

T = TypeVar("T")

_MISSING = (iceberg.NoSuchTableError, iceberg.NoSuchNamespaceError)
_REQUIREMENTS = TypeAdapter(tuple[TableRequirement, ...])
_UPDATES = TypeAdapter(tuple[TableUpdate, ...])


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _remedy(refusal: Exception, updates: Sequence[Update]) -> str:
    is_denied = isinstance(refusal, iceberg.ForbiddenError | iceberg.UnauthorizedError)
    if is_denied or all(update.get("ref-name", MAIN) == MAIN for update in updates):
        return "Check its permissions."
    return "Check that it supports branches and tags, with `dagster-ips doctor`, and its permissions."


class Lake:
    """A catalog client that connects on first use. Every call to the catalog goes through this class."""

    def __init__(
        self,
        name: str,
        connect: Callable[[], Catalog],
        *,
        secrets: Sequence[str] = (),
        retry_timeout_seconds: float = 30,
        is_read_only: bool = False,
    ) -> None:
        self.name = name
        self.secrets = secrets
        self.is_read_only = is_read_only
        self.schemes: set[str] = set()
        """The URL schemes, such as `s3`, of the tables that have been loaded."""
        self._connect = connect
        self._retry_timeout_seconds = retry_timeout_seconds
        self._catalog: Catalog | None = None

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._catalog = self._connect()
        return self._catalog

    def close(self) -> None:
        if self._catalog is not None:
            self._catalog.close()
            self._catalog = None

    def describe(self, error: BaseException) -> str:
        """The type and first line of an error, with secrets redacted."""
        lines = redact(str(error), self.secrets).strip().splitlines() or [""]
        return f"{type(error).__name__}: {lines[0][:400]}"

    def with_retries(self, table: str, call: Callable[[], T]) -> T:
        """Make an idempotent call, and retry with backoff while the catalog or its storage is down."""
        try:
            return retries.for_outage(self._retry_timeout_seconds)(call)
        except (IPSError, *retries.PROGRAMMING_ERRORS):
            raise
        except _MISSING:
            raise MissingTableError(
                f"{table}: no such table in catalog {self.name!r}. Create it, or correct the name; "
                "names are namespace.table, without the catalog. A SQL catalog shows only the tables that "
                "were created under its own name."
            ) from None
        except requests.Timeout:
            raise CatalogTimeoutError(
                f"{table}: catalog {self.name!r} did not answer in time. Check that it is up. If it is only "
                "slow, raise its property rest.client.socket-timeout-ms."
            ) from None
        except Exception as error:
            raise CatalogError(
                f"{table}: catalog {self.name!r} or its storage failed ({self.describe(error)}). "
                "Check that both are up, and the catalog's properties and permissions; then run again."
            ) from None

    def load(self, table: str) -> TableState:
        state = self.with_retries(table, lambda: load_state(self.catalog, table))
        self.schemes.add(urlparse(state.location).scheme)
        return replace(state, catalog=self.name)

    def find(self, table: str) -> TableState | None:
        try:
            return self.load(table)
        except MissingTableError:
            return None

    def require_writable(self, table: str) -> None:
        if self.is_read_only:
            raise CatalogError(
                f"{table}: catalog {self.name!r} has read_only=True, so nothing was written. Write to "
                "another catalog, and pass this catalog as Source(catalog=...)."
            )

    def require_branches(self, table: str) -> None:
        if service := services.without_branches(self.catalog):
            raise CatalogError(
                f"{table}: a batch is staged on a branch of its target, and tables in {service} have no "
                "branches. Nothing was written. Put the targets in another catalog, and pass this catalog "
                "as Source(catalog=...)."
            )

    def require_no_catalog_prefix(self, table: str) -> None:
        """Raise if creating the table would turn the catalog's name into a namespace."""
        first, _, rest = table.partition(".")
        if first == self.name and "." in rest and not self.has_namespace(first):
            raise CatalogError(
                f"{table}: the name starts with the catalog's. Nothing was written. Write {rest}, or create "
                f"the namespace {first} if you mean a nested namespace."
            )

    def has_namespace(self, namespace: str) -> bool:
        return self.with_retries(namespace, lambda: self.catalog.namespace_exists(namespace))

    def ensure_namespace(self, table: str) -> None:
        """Create the namespace that `table` lies in."""
        self.require_writable(table)
        parts = tuple(table.split(".")[:-1])

        def create() -> None:
            if not self.catalog.namespace_exists(parts):
                for depth in range(1, len(parts) + 1):
                    self.catalog.create_namespace_if_not_exists(parts[:depth])

        self.with_retries(table, create)

    def drop_namespace_if_empty(self, namespace: str) -> None:
        if self.has_namespace(namespace) and not self.tables(namespace):
            self.with_retries(namespace, lambda: self.catalog.drop_namespace(namespace))

    def purge(self, table: str) -> None:
        """Drop a table and delete every file that it lists.

        For an ICDC table those are the source's files.
        """
        self.require_writable(table)
        self.with_retries(table, lambda: self.catalog.purge_table(table))

    def tables(self, namespace: str) -> list[str]:
        with suppress(MissingTableError):
            identifiers = self.with_retries(namespace, lambda: self.catalog.list_tables(namespace))
            return [".".join(identifier) for identifier in identifiers]
        return []

    def all_tables(self, under: tuple[str, ...] = ()) -> Iterator[str]:
        for namespace in self.with_retries(self.name, lambda: self.catalog.list_namespaces(under)):
            if len(namespace) > len(under):
                yield from self.tables(".".join(namespace))
                yield from self.all_tables(namespace)

    @property
    def is_rest(self) -> bool:
        return isinstance(self.catalog, RestCatalog)

    @property
    def is_sql(self) -> bool:
        return isinstance(self.catalog, SqlCatalog)

    def can_commit(self, table: TableState, *, changes_schema: bool = False) -> bool:
        """Whether a commit to this table needs no JVM."""
        if self.is_rest:
            return True
        swap = pointers.find_swap(self.catalog, table, changes_schema=changes_schema)
        return swap is not None and table.format_version <= 3 and not table.is_encrypted

    def commit(self, table: TableState, requirements: Sequence[Update], updates: Sequence[Update]) -> None:
        """Send one commit, with no retry. PyIceberg's `Transaction` would retry without the requirements.

        A REST service checks the requirements. In other catalogs the commit fails if the table has changed at
        all since `table` was loaded.
        """
        self.require_writable(table.name)
        try:
            fault_points.reach(fault_points.FaultPoint.COMMIT_PREPARED)
            if self.is_rest or not table.metadata_location:
                name, location = Catalog.identifier_to_tuple(table.name), table.metadata_location
                handle = Table(name, cast(Any, None), location, table.io, self.catalog, dict(table.config))
                self.catalog.commit_table(
                    handle, _REQUIREMENTS.validate_python(requirements), _UPDATES.validate_python(updates)
                )
            else:
                self._swap_metadata(table, updates)
            fault_points.reach(fault_points.FaultPoint.COMMIT_APPLIED)
        except (IPSError, *retries.PROGRAMMING_ERRORS):
            raise
        except iceberg.CommitFailedException as error:
            raise ConflictError(f"{table.name}: another commit came first ({error}). Run again.") from None
        except Exception as error:
            cause = self.describe(error)
            if not retries.is_transient(error) and not isinstance(error, PARSE_ERRORS):
                raise CatalogError(
                    f"{table.name}: the catalog refused a commit ({cause}). {_remedy(error, updates)}"
                ) from None
            raise CommitUnknownError(
                f"{table.name}: the catalog did not confirm a commit ({cause}). The commit is atomic, so it "
                "is safe to run again when the catalog is up."
            ) from None

    def _swap_metadata(self, table: TableState, updates: Sequence[Update]) -> None:
        swap = pointers.find_swap(self.catalog, table)
        if swap is None:
            raise CatalogError(
                f"{table.name}: only Spark can commit to this table safely in catalog {self.name!r}. Use a "
                "SQL or REST catalog, Hive with locks, or Glue without a lock table."
            )
        metadata = metadata_file.apply_updates(table, updates)
        location = metadata_file.write(table, metadata)
        try:
            swap(self.catalog, table, replace(table, metadata_location=location, metadata=metadata))
        except Exception as error:
            if retries.is_transient(error) or isinstance(error, PARSE_ERRORS):
                raise  # The commit may still succeed, so its metadata file must stay.
            # A client that resends a request can be refused because the first attempt succeeded.
            with suppress(Exception):
                latest = load_state(self.catalog, table.name)
                if location not in {latest.metadata_location, *metadata_file.logged_files(latest.metadata)}:
                    table.io.delete(location)
            raise
        metadata_file.delete_unlogged(table, metadata)
