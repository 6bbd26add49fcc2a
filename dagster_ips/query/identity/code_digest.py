"""A digest of loaded code, which detects an edit of an asset's function or of a UDF.

Bytecode is hashed, and not source: a UDF arrives unpickled and a notebook's function has no file, and a file
on disk may be newer than the code that is running. Cursors store these digests, so any change to what is
hashed makes every asset look edited.
"""

from __future__ import annotations

import copyreg
import dataclasses
import datetime as dt
import functools
import importlib
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from enum import Enum, IntEnum, auto
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from pyspark import Accumulator, Broadcast

from dagster_ips.iceberg.schema import digest
from dagster_ips.query.identity import libraries, outside_inputs
from dagster_ips.query.identity.libraries import FRAMEWORKS, is_installed, package_of

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Bytecode, and so a digest, differs between these."""

_CONSTANTS = str | bytes | int | float | Decimal | dt.date | dt.timedelta | None
_PURE_PACKAGES = {"pyspark", "collections", "decimal", "functools", "itertools", "math", "operator", "re"}
_DATA_PACKAGES = {"collections", "datetime", "numpy", "pandas", "re", "types", "uuid"}
# Builtins and SparkSession members through which a function can read data from outside its code.
_OUTSIDE_NAMES = {"open", "eval", "exec", "globals", "__import__", "conf", "read", "table", "catalog"}


class Depth(IntEnum):
    """How much a digest covers. Each level includes the ones before it."""

    CONSTANTS = auto()
    """Constants, dataclasses and functions, with the helpers and constants that those name."""
    CLOSURES = auto()
    """Also the lists, dicts and sets in a closure."""
    DEPENDENCIES = auto()
    """Also the user's classes, imports in a body, library versions, environment variables and files."""
    OBJECTS = auto()
    """Also the state of every object, as it is pickled with a UDF."""


def code_digest(value: object, depth: Depth = Depth.CONSTANTS) -> str:
    """A digest of a function or any other value, which is the same in every process."""
    walk = _Walk(depth)
    return digest([*walk.parts(value, {}), *walk.outside.digests()])


def outside_digests(function: object) -> list[str]:
    """Digests of the current content of the environment variables and files that the function reads."""
    walk = _Walk(Depth.DEPENDENCIES)
    list(walk.parts(function, {}))
    return walk.outside.digests()


def function_digest(function: object, *, takes_config: bool) -> str:
    """`<Python version>:<digest of the code>`, followed by `:<digest of its dependencies>` if it has any.

    Pass `takes_config` if the function has parameters other than its tables.
    """
    walk = _Walk(Depth.CLOSURES)
    code = f"{PYTHON_VERSION}:{digest(list(walk.parts(function, {})))}"
    if walk.is_incomplete or takes_config:
        return f"{code}:{code_digest(function, Depth.DEPENDENCIES)}"
    return code


@dataclasses.dataclass
class _Walk:
    depth: Depth
    is_incomplete: bool = False
    """The code uses something that can change while the digest stays the same."""
    own_package: str | None = None
    """The package of the first function or class visited. It counts as user code, even in `site-packages`."""
    outside: outside_inputs.OutsideInputs = dataclasses.field(default_factory=outside_inputs.OutsideInputs)
    _versions: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def parts(self, value: object, seen: dict[int, object]) -> Iterator[str]:
        unread = [value]  # Not by recursion, as a project's helpers can nest deeply.
        while unread:
            value = unread.pop()
            if isinstance(value, _CONSTANTS):
                yield repr(value)
            elif isinstance(value, set | frozenset):
                yield from sorted(digest(list(self.parts(item, dict(seen)))) for item in value)
            elif id(value) not in seen:
                seen[id(value)] = value  # Keeps the object alive, so that no later one reuses its id.
                try:
                    unread += reversed(list(self._children(value)))
                except Exception:  # Some objects raise when inspected, as Dagster's records do.
                    self.is_incomplete = True
                    yield type(value).__qualname__

    def _children(self, value: object) -> Iterable[object]:
        is_deep = self.depth >= Depth.DEPENDENCIES
        if isinstance(value, tuple | list):
            return len(value), *value
        if isinstance(value, dict):
            return len(value), *value.items()
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType):
            return self._function_in_depth(value) if is_deep else self._function(value)
        self.is_incomplete = True
        if isinstance(value, MethodType):
            return value.__func__, value.__self__ if is_deep else None
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            class_identity = type(value) if is_deep else type(value).__name__
            return class_identity, *(getattr(value, f.name, None) for f in dataclasses.fields(value))
        return self._object(value) if is_deep else ()

    def _function(self, function: FunctionType) -> list[object]:
        """The code, and what it takes from its closure and its globals, also through a module's name."""
        names = _names(function)
        values = [function.__globals__.get(name) for name in names]
        values += (v for v in _closure(function) if self.depth >= Depth.CLOSURES or not _is_mutable(v))
        modules = [v for v in values if isinstance(v, ModuleType) and not _library_of(v, function)]
        values += [vars(module).get(name) for module in modules for name in names]
        used = {_library_of(value, function) for value in values} - {None}
        if (
            used - _PURE_PACKAGES
            or _OUTSIDE_NAMES.intersection(names)
            or any(outside_inputs.imports(function))
        ):
            self.is_incomplete = True
        named = (getattr(v, "__name__", "") if _library_of(v, function) else v for v in values)
        return [function.__code__, function.__defaults__, function.__kwdefaults__, *named]

    def _function_in_depth(self, function: FunctionType) -> list[object]:
        # A decorator's wrapper has the `__module__` of the function in it, and globals of its own.
        module = function.__globals__.get("__name__") or function.__module__
        if self._is_library(module):
            wrapped = [v for v in _closure(function) if isinstance(v, FunctionType) or _is_udf(v)]
            held = _closure(function) if self.depth is Depth.OBJECTS else wrapped
            return [function.__name__, self._version(module), *held]
        names = _names(function)
        values = [function.__globals__[name] for name in names if name in function.__globals__]
        values += [*_closure(function), *self._imported(function)]
        expanded = set()
        # The list grows with the members of each module, as for `package.module.helper`.
        for value in values:
            if (
                isinstance(value, ModuleType)
                and value not in expanded
                and not self._is_library(value.__name__)
            ):
                expanded.add(value)
                values += [vars(value)[name] for name in names if name in vars(value)]
        self.outside.add(function, names, values)
        # Type hints name the library in which a pandas or Arrow UDF gets its values.
        hints = [hint for hint in function.__annotations__.values() if isinstance(hint, type)]
        return [
            *(function.__code__, function.__defaults__, function.__kwdefaults__, *values),
            *(self._version(hint.__module__) for hint in hints if self._is_library(hint.__module__)),
        ]

    def _imported(self, function: FunctionType) -> Iterator[object]:
        """The user's modules that the body imports, and the version of each library that it imports."""
        for name, members in outside_inputs.imports(function):
            if self._is_library(name):
                yield self._version(name)
                continue
            with suppress(Exception):  # The module may exist on the workers alone.
                importlib.__import__(name, fromlist=members)
                yield from (sys.modules[name], sys.modules[package_of(name)])

    def _object(self, value: object) -> Iterable[object]:
        """The members of the user's own class, the version of a library's, and an instance's state."""
        if isinstance(value, ModuleType):
            return [self._version(value.__name__)] if self._is_library(value.__name__) else ()
        if isinstance(value, Accumulator):
            return ()
        if isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
            return [type(value)]  # A generator has another state in each process.
        if isinstance(value, Broadcast):
            return [value.value] if self.depth is Depth.OBJECTS else ()
        if _is_udf(value):
            return [vars(value).get("func")]
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if isinstance(value, BuiltinFunctionType):
            owner = value.__self__ if self.depth is Depth.OBJECTS else None
            return [value.__name__, self._version(value.__module__), owner]
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return value.__qualname__, self._version(value.__module__)
            members = vars(value).items()
            own = {n: m for n, m in members if not n.startswith("__") or isinstance(m, FunctionType)}
            return value.__qualname__, value.__bases__, own
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # A static method, or a cache.
            return [getattr(value, "__wrapped__", wrapped)]
        is_data = isinstance(value, Enum) or package_of(type(value).__module__) in _DATA_PACKAGES
        if is_data or self.depth is Depth.OBJECTS:
            return _pickled_state(value)
        # The state of a library's object, such as a logger or a client, differs between processes.
        is_own = not self._is_library(type(value).__module__)
        return type(value), getattr(value, "__dict__", None) if is_own else None

    def _is_library(self, module: str | None) -> bool:
        package = package_of(module)
        if package in FRAMEWORKS or package in sys.stdlib_module_names:
            return True
        if self.own_package is None:
            self.own_package = package
        return package != self.own_package and is_installed(module or "")

    def _version(self, module: str | None) -> str | None:
        package = package_of(module)
        if not module or package in FRAMEWORKS or package in sys.stdlib_module_names:
            return None
        if package not in self._versions:
            self._versions[package] = libraries.installed_version(package)
        return self._versions[package] or outside_inputs.file_digest(Path(libraries.file_of(module)))


def _pickled_state(value: object) -> Iterable[object]:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(2)
    except Exception:  # The object cannot be pickled, so a worker must create it by an import.
        return [type(value)]
    if isinstance(reduced, str):
        return [type(value), reduced]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])]


def _names(function: FunctionType) -> list[str]:
    return sorted({name for code in outside_inputs.code_objects(function.__code__) for name in code.co_names})


def _closure(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return values


def _is_udf(value: object) -> bool:
    """Spark Connect has a class of its own under the same name."""
    return type(value).__name__ == "UserDefinedFunction"


def _is_mutable(value: object) -> bool:
    return isinstance(value, list | dict | set)


def _library_of(value: object, user: FunctionType) -> str | None:
    """The package of a module or function, if it is installed and is not that of `user`."""
    if not isinstance(value, ModuleType | FunctionType):
        return None
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    is_library = package_of(module) in sys.stdlib_module_names or (
        module in sys.modules and is_installed(module)
    )
    return package_of(module) if is_library and package_of(module) != package_of(user.__module__) else None
