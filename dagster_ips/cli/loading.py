"""Load definitions from a module, a file or a workspace, in this process."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import dagster as dg
import yaml

from dagster_ips.assets.dagster_internals import LazyDefinitions
from dagster_ips.errors import IPSError
from dagster_ips.operations.project import error_text

Loaded = dg.Definitions | dg.RepositoryDefinition

MODULE, FILE, AUTOLOAD, SERVER = "python_module", "python_file", "autoload_defs_module", "grpc_server"
_NAME_FIELDS = {
    MODULE: "module_name",
    "python_package": "package_name",
    FILE: "relative_path",
    AUTOLOAD: "module_name",
}
_OTHER_FIELDS = ("attribute", "working_directory", "location_name", "executable_path")


@dataclass(frozen=True)
class CodeLocation:
    kind: str
    """The entry's key in workspace.yaml, such as `python_module`."""
    name: str
    directory: Path
    attribute: str | None = None


def read_workspace(path: Path) -> list[CodeLocation]:
    try:
        entries = yaml.safe_load(path.read_text())["load_from"]
        return [_parse_entry(path.resolve().parent, *item) for entry in entries for item in entry.items()]
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise IPSError(
            f"{path}: this cannot be read as a workspace ({type(error).__name__}: {error_text(error)}). It "
            f"needs load_from, with entries of the kinds {', '.join(_NAME_FIELDS)}."
        ) from None


def _parse_entry(folder: Path, kind: str, entry: Any) -> CodeLocation:
    if kind == SERVER:
        return CodeLocation(kind, str(entry.get("location_name") or entry.get("host") or kind), folder)
    given = {_NAME_FIELDS[kind]: entry} if isinstance(entry, str) else entry
    if unknown := given.keys() - {_NAME_FIELDS[kind], *_OTHER_FIELDS}:
        raise TypeError(f"{kind} has no field {sorted(unknown)}")
    fields = {key: os.environ[v["env"]] if isinstance(v, Mapping) else v for key, v in given.items()}
    name = fields[_NAME_FIELDS[kind]]
    directory = folder / (fields.get("working_directory") or "")
    return CodeLocation(
        kind, str(folder / name) if kind == FILE else name, directory, fields.get("attribute")
    )


def load(location: CodeLocation) -> list[Loaded]:
    # The directory stays on the path: an asset's function may import more when `verify` calls it.
    if (directory := str(location.directory.resolve())) not in sys.path:
        sys.path.insert(0, directory)
    try:
        with _imported(location) as module:
            found: list[Loaded] = (
                [dg.load_defs(module)]
                if location.kind == AUTOLOAD
                else _find_definitions(module, location.attribute)
            )
            for defs in found:
                if isinstance(defs, dg.Definitions):
                    defs.get_repository_def()
            return found
    except Exception as error:
        if "No components found in YAML file" in str(error):  # Dagster does not say which file.
            empty = ", ".join(str(file) for file in location.directory.rglob("defs.yaml") if _is_empty(file))
            raise IPSError(
                f"{location.name}: {empty or 'a defs.yaml'} has no component. Fill it in, or delete it."
            ) from error
        cause, where = error, location.name
        # Dagster draws the whole tree of components, which would leave no room for the cause.
        if type(error).__name__ == "ComponentTreeException" and isinstance(error.__cause__, Exception):
            cause, where = error.__cause__, f"{where}: {str(error).splitlines()[0].rstrip(':')}"
        raise IPSError(
            f"{where}: its definitions did not load ({type(cause).__name__}: {error_text(cause)}). "
            "Run this command in the Python environment, and with the variables, that Dagster uses."
        ) from error


def _is_empty(file: Path) -> bool:
    try:
        return not any(yaml.compose_all(file.read_bytes()))
    except yaml.YAMLError:
        return False


@contextmanager
def _imported(location: CodeLocation) -> Iterator[ModuleType]:
    if location.kind != FILE:
        yield importlib.import_module(location.name)
        return
    # Two locations' files often share a name. Once the module is out of sys.modules, its functions are
    # pickled by value, so Spark's workers need not import it.
    spec = importlib.util.spec_from_file_location(f"definitions_{uuid.uuid4().hex}", location.name)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        yield module
    finally:
        del sys.modules[spec.name]


def _find_definitions(module: ModuleType, attribute: str | None) -> list[Loaded]:
    """Find a module's definitions, in Dagster's own order of preference."""
    candidates = [getattr(module, attribute)] if attribute else vars(module).values()
    values = list({id(value): value for value in candidates}.values())
    for kind in (LazyDefinitions, dg.Definitions, dg.RepositoryDefinition):
        found: list[Any] = [value for value in values if isinstance(value, kind)]
        if len(found) > 1 and kind is not dg.RepositoryDefinition:
            raise LookupError("it has several Definitions; choose one with --attribute")
        if found:
            return [value() if kind is LazyDefinitions else value for value in found]
    if attribute and callable(values[0]) and isinstance(defs := values[0](), Loaded):
        return [defs]
    raise LookupError("it has no Definitions, and no function under @dg.definitions")
