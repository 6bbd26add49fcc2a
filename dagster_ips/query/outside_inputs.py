"""Find what a Python function takes from outside its arguments, globals and closure."""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType

from dagster_ips.spark.config.settings import SECRET_NAMES

_READS = re.compile(r"open|read_\w+|load\w*")
_WRITES = re.compile(r"write\w*|dump\w*|touch|print")
_MAX_HASHED_BYTES = 16 * 2**20


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, lambda and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def imports(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """For each import statement in the body: the module's absolute name, and the names after `import`."""
    for code in code_objects(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = "." * level.argval + step.argval
                with suppress(ImportError):
                    name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                yield name, members.argval or ()


def variables_and_files(
    function: FunctionType, names: Collection[str], values: Iterable[object]
) -> list[str]:
    """The environment variables and the local files that the function reads, and names in a constant.

    `names` are those in its code, and `values` are what it takes from its globals and closure.
    """
    constants = (each for code in code_objects(function.__code__) for each in code.co_consts)
    given = (*constants, *values, *(function.__defaults__ or ()))
    texts = sorted({str(each) for each in given if isinstance(each, str | PurePath)})
    found = []
    if "environ" in names or "getenv" in names:
        found += [os.environ[t] for t in texts if t in os.environ and not re.search(SECRET_NAMES, t)]
    if any(map(_READS.fullmatch, names)) and not any(map(_WRITES.fullmatch, names)):
        folder = Path(function.__globals__.get("__file__") or "").parent
        found += filter(None, (file_digest(Path(text)) or file_digest(folder / text) for text in texts))
    return found


def file_digest(path: Path) -> str | None:
    """A hash of the content or, for a large file, its size and time. `None` unless it is a readable file."""
    with suppress(OSError, ValueError):
        if path.is_file():
            facts = path.stat()
            if facts.st_size > _MAX_HASHED_BYTES:
                return f"{facts.st_size} {facts.st_mtime_ns}"
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
