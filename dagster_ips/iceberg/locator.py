"""Learn where a table's metadata is without PyIceberg parsing it, which fails on types such as variant.

It fails on statistics of an unknown kind, too.
"""

from __future__ import annotations

import copy
from typing import Any, NoReturn

from pydantic import ValidationError as ModelError
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import Endpoints, RestCatalog, TableResponse
from pyiceberg.exceptions import ValidationError
from pyiceberg.io import PY_IO_IMPL, FileIO, load_file_io

from dagster_ips.iceberg.table import TableState, read_metadata

UNPARSED = (ValidationError, ModelError)
"""What PyIceberg raises for metadata that it cannot model."""

_MAX_REMEMBERED = 1024
_latest: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}


class _Located(Exception):
    pass


class LocatingIO(FileIO):
    """Stops a catalog at the moment when it opens a metadata file, and reports which one."""

    def new_input(self, location: Any) -> NoReturn:
        raise _Located(location)

    new_output = new_input
    delete = new_input


def load_state(catalog: Catalog, name: str) -> TableState:
    if isinstance(catalog, RestCatalog):
        return _from_service(catalog, name)
    location = _locate(catalog, name)
    # A metadata file never changes, so a quiet table costs one question to the catalog and no read.
    seen, metadata = _latest.get((catalog.name, name), (None, {}))
    if seen != location:
        try:
            metadata = read_metadata(load_file_io(catalog.properties, location), location)
        except FileNotFoundError:
            if _locate(catalog, name) == location:
                raise
            return load_state(catalog, name)  # Later commits have deleted the file meanwhile.
        if len(_latest) >= _MAX_REMEMBERED:
            _latest.clear()
        _latest[catalog.name, name] = location, metadata
    io = load_file_io({**catalog.properties, **(metadata.get("properties") or {})}, location)
    return TableState(name, location, metadata, io)


def _locate(catalog: Catalog, name: str) -> str:
    locator = copy.copy(catalog)
    locator.properties = {**catalog.properties, PY_IO_IMPL: f"{__name__}.{LocatingIO.__name__}"}
    try:
        return locator.load_table(name).metadata_location
    except _Located as located:
        return str(located.args[0])


def _from_service(catalog: RestCatalog, name: str) -> TableState:
    try:
        table = catalog.load_table(name)
        metadata = table.metadata.model_dump(mode="json", by_alias=True, exclude_none=True)
    except UNPARSED:
        # PyIceberg has no public way to its authenticated session.
        path = catalog._split_identifier_for_path(name)
        response = catalog._session.get(catalog.url(Endpoints.load_table, prefixed=True, **path))
        response.raise_for_status()
        body = response.json()
        metadata = body["metadata"]
        parsable = TableResponse.model_validate(
            {**body, "metadata": {**_without_variants(metadata), "statistics": []}}
        )
        table = catalog._response_to_table(catalog.identifier_to_tuple(name), parsable)
    return TableState(name, table.metadata_location, metadata, table.io, table.config)


def _without_variants(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_variants(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_variants(member) for member in value]
    return "binary" if value == "variant" else value
