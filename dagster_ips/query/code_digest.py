"""A digest of loaded code, by which an edit of an asset's function or of a UDF is noticed."""

from __future__ import annotations

import copyreg
import dataclasses
import datetime as dt
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from enum import IntEnum, auto
from types import CodeType, FunctionType, MethodType, ModuleType

from pyspark import Accumulator, Broadcast

from dagster_ips.iceberg.schema import digest

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode, and so a digest, differs between these."""


class Depth(IntEnum):
    """How much a digest covers. What is left out is more often changing state than a constant."""

    CONSTANTS = auto()
    """Constants, dataclasses and functions, with the helpers and constants that those name."""
    CLOSURES = auto()
    """Also the lists, dicts and sets in a closure."""
    OBJECTS = auto()
    """Also classes and all other objects, as a UDF is sent them."""


def code_digest(value: object, depth: Depth = Depth.CONSTANTS) -> str:
    """The result is the same in every process. Installed libraries count by name alone."""
    return digest(list(_parts(value, {}, depth)))


def _parts(value: object, seen: dict[int, object], depth: Depth) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | Decimal | dt.date | dt.timedelta | None):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(digest(list(_parts(item, dict(seen), depth))) for item in value)
    elif id(value) not in seen:
        seen[id(value)] = value  # Keeps the object alive, so that no later one reuses its id.
        for child in _children(value, depth):
            yield from _parts(child, seen, depth)


def _children(value: object, depth: Depth) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return len(value), *value
    if isinstance(value, dict):
        return len(value), *value.items()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, MethodType):
        return value.__func__, value.__self__ if depth is Depth.OBJECTS else None
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, *_referenced(value, depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind = type(value) if depth is Depth.OBJECTS else type(value).__name__
        return kind, *(getattr(value, f.name, None) for f in dataclasses.fields(value))
    return _state(value) if depth is Depth.OBJECTS else ()


def _state(value: object) -> Iterable[object]:
    """What pickling would keep of an object, and the members of a class that is the user's own."""
    if isinstance(value, ModuleType | Accumulator):
        return ()
    if isinstance(value, Broadcast):
        return [value.value]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        members = {} if _is_installed(value.__module__) else vars(value)
        own = {n: m for n, m in members.items() if not n.startswith("__") or isinstance(m, FunctionType)}
        return value.__qualname__, value.__bases__, own
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # A static method, or a cache.
        return [getattr(value, "__wrapped__", wrapped)]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(2)
    except Exception:  # It is not sent to a worker, but made there by an import.
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]


def _referenced(function: FunctionType, depth: Depth) -> list[object]:
    """What a function takes from its globals, also through a module's name, and from its closure."""
    names = sorted(_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            if depth >= Depth.CLOSURES or not isinstance(cell.cell_contents, list | dict | set):
                values.append(cell.cell_contents)
    modules = [v for v in values if isinstance(v, ModuleType) and not _is_library(v, function)]
    values += [vars(module).get(name) for module in modules for name in names]
    return [getattr(value, "__name__", "") if _is_library(value, function) else value for value in values]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def _is_library(value: object, user: FunctionType) -> bool:
    if not isinstance(value, ModuleType | FunctionType):
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    return _is_installed(module) and module.partition(".")[0] != (user.__module__ or "").partition(".")[0]


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
