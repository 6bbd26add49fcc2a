"""Load a table's metadata as raw JSON: PyIceberg's model fails on variant and on unknown statistics."""

from __future__ import annotations

import copy
import re
import threading
from dataclasses import replace
from typing import Any, NoReturn, cast

from cachetools import LRUCache
from pydantic import ValidationError as ModelError
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.io import PY_IO_IMPL, FileIO, load_file_io

from dagster_ips.iceberg.pyiceberg_internals import load_rest_response, table_from_rest_response
from dagster_ips.iceberg.renewing_io import RenewingIO
from dagster_ips.iceberg.table import TableState, read_metadata

PARSE_ERRORS = (ValidationError, ModelError)
"""What PyIceberg raises for metadata that it cannot model."""

# By catalog and table, the location and content of the last metadata file read.
_cache: LRUCache[tuple[str, str], tuple[str, dict[str, Any]]] = LRUCache(1024)
_cache_lock = threading.Lock()


class _Located(Exception):
    """Carries the location of the metadata file that the catalog was about to open."""


class LocatingIO(FileIO):
    """A FileIO that raises `_Located` in place of opening a file, so that PyIceberg parses nothing."""

    def new_input(self, location: Any) -> NoReturn:
        raise _Located(location)

    new_output = new_input
    delete = new_input


def load_state(catalog: Catalog, name: str) -> TableState:
    if isinstance(catalog, RestCatalog):
        state = _load_from_rest(catalog, name)
        return replace(state, io=renewing(catalog, name, state.io))
    location = _locate(catalog, name)
    # A metadata file never changes, so an unchanged table costs one catalog request and no read.
    with _cache_lock:
        cached_location, metadata = _cache.get((catalog.name, name), (None, {}))
    if cached_location != location:
        try:
            metadata = read_metadata(load_file_io(catalog.properties, location), location)
        except FileNotFoundError:
            if _locate(catalog, name) == location:
                raise
            return load_state(catalog, name)  # Later commits have deleted the file meanwhile.
        with _cache_lock:
            _cache[catalog.name, name] = location, metadata
    io = load_file_io({**catalog.properties, **(metadata.get("properties") or {})}, location)
    return TableState(name, location, metadata, io)


def renewing(catalog: Catalog, name: str, io: FileIO) -> FileIO:
    """Wrap a table's FileIO so that it renews its credentials, if a REST catalog vended them."""
    is_vended = isinstance(catalog, RestCatalog) and any(
        re.match(r"(s3|gcs|adls)\..*(secret|token)", key) and value != catalog.properties.get(key)
        for key, value in io.properties.items()
    )
    return RenewingIO(io, lambda: _load_from_rest(cast(RestCatalog, catalog), name).io) if is_vended else io


def _locate(catalog: Catalog, name: str) -> str:
    locator = copy.copy(catalog)
    locator.properties = {**catalog.properties, PY_IO_IMPL: f"{__name__}.{LocatingIO.__name__}"}
    try:
        return locator.load_table(name).metadata_location
    except _Located as located:
        return str(located.args[0])


def _load_from_rest(catalog: RestCatalog, name: str) -> TableState:
    try:
        table = catalog.load_table(name)
        metadata = table.metadata.model_dump(mode="json", by_alias=True, exclude_none=True)
    except PARSE_ERRORS:
        body = load_rest_response(catalog, name)
        metadata = body["metadata"]
        parsable = {**_without_variants(metadata), "statistics": []}
        table = table_from_rest_response(catalog, name, {**body, "metadata": parsable})
    return TableState(name, table.metadata_location, metadata, table.io, table.config)


def _without_variants(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_variants(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_variants(member) for member in value]
    return "binary" if value == "variant" else value
