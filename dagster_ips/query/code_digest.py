"""A digest of loaded code, by which the sensor sees that a failing asset was edited."""

from __future__ import annotations

import dataclasses
import datetime as dt
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from types import CodeType, FunctionType, MethodType, ModuleType

from dagster_ips.iceberg.schema import digest

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode, and so a digest, differs between these."""


def code_digest(value: object, *, with_closed_over_state: bool = False) -> str:
    """Covers constants, dataclasses and functions, with the helpers and constants that those name.

    The result is the same in every process. Other objects and installed libraries are left out. So are the
    lists, dicts and sets in a closure unless they are asked for, as they are more often state than constants.
    """
    return digest(list(_parts(value, {}, with_closed_over_state)))


def _parts(value: object, seen: dict[int, object], with_state: bool) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | Decimal | dt.date | dt.timedelta | None):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(part for item in value for part in _parts(item, seen, with_state))
    elif id(value) not in seen:
        seen[id(value)] = value  # Keeps the object alive, so that no later one reuses its id.
        for child in _children(value, with_state):
            yield from _parts(child, seen, with_state)


def _children(value: object, with_state: bool) -> Iterable[object]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, *_referenced(value, with_state)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, *(getattr(value, f.name, None) for f in dataclasses.fields(value))
    return ()


def _referenced(function: FunctionType, with_state: bool) -> list[object]:
    """What a function takes from its globals, also through a module's name, and from its closure."""
    names = sorted(_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            if with_state or not isinstance(cell.cell_contents, list | dict | set):
                values.append(cell.cell_contents)
    modules = [v for v in values if isinstance(v, ModuleType) and not _is_library(v, function)]
    values += [vars(module).get(name) for module in modules for name in names]
    return [value for value in values if not _is_library(value, function)]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def _is_library(value: object, user: FunctionType) -> bool:
    if not isinstance(value, ModuleType | FunctionType):
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or "-packages" in file
    return is_installed and package != (user.__module__ or "").partition(".")[0]
