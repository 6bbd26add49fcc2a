"""Find the environment variables and local files that a Python function reads."""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib.util
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import CodeType, FunctionType

from dagster_ips.spark.config.settings import SECRET_NAMES

_READS = re.compile(r"read\w*|load\w*|fromfile|genfromtxt")
_WRITES_ITS_PATH = re.compile(r"write_text|write_bytes|touch")
_WRITES_ITS_ARGUMENT = re.compile(r"to_(csv|json|parquet|pickle)|save\w*|\w*FileHandler")
_WRITE_MODE = re.compile(r"[wax][bt+]{0,2}")
_PER_RUN_VARIABLES = re.compile(r"HOSTNAME|COMPUTERNAME|DAGSTER_RUN_\w+")
_MAX_NAMES = 100
_MAX_FOLDER_DEPTH = 3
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


@dataclass
class OutsideInputs:
    """The environment variables and local files that a group of functions reads, and names in a constant.

    The functions are considered together, since one may hold the name and another read it, as in
    `get_rates("rates.json")`.
    """

    _texts: set[str] = field(default_factory=set)
    _written: set[str] = field(default_factory=set)
    _modules: set[Path] = field(default_factory=set)
    _reads_variables: bool = False
    _reads_files: bool = False

    def add(self, function: FunctionType, names: Collection[str], values: Iterable[object]) -> None:
        """Record one function. `names` are the names in its code, and `values` its globals and closure."""
        codes = list(code_objects(function.__code__))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for value in (*(each for code in codes for each in code.co_consts), *values, *defaults):
            members = value if isinstance(value, tuple) and len(value) <= _MAX_NAMES else (value,)
            self._texts.update(str(each) for each in members if isinstance(each, str | PurePath))
        self._modules.add(Path(function.__globals__.get("__file__") or "none"))
        self._reads_variables |= "environ" in names or "getenv" in names
        variables = dict(function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        for code in codes:
            self._note_uses_of_files(code, variables)

    def _note_uses_of_files(self, code: CodeType, variables: Mapping[str, object]) -> None:
        """Record whether the code reads files, and which it writes.

        A written file, such as a log, is not an input.
        """
        last, is_written = "", False
        depth = None  # The stack's depth while the arguments of `open` are loaded.
        for step in dis.get_instructions(code):
            name = step.argval if isinstance(step.argval, str) and step.opname != "LOAD_CONST" else ""
            value = variables.get(name) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None
            value = step.argval if step.opname == "LOAD_CONST" else value
            depth = 0 if name == "open" else depth
            is_mode = depth is not None and isinstance(value, str) and _WRITE_MODE.fullmatch(value)
            if is_mode or _WRITES_ITS_PATH.fullmatch(name):
                self._written.add(last)
                depth = None
            elif isinstance(value, str | PurePath):
                last = str(value)
                self._written.update([last] if is_written else ())
                is_written = False
            is_written |= bool(_WRITES_ITS_ARGUMENT.fullmatch(name))
            self._reads_files |= bool(_READS.fullmatch(name))
            if depth is not None:
                depth += dis.stack_effect(step.opcode, step.arg, jump=False)
                if step.opname.startswith("CALL") and depth <= 1:
                    self._reads_files, depth, last = True, None, ""

    def digests(self) -> list[str]:
        names = sorted(self._texts & os.environ.keys()) if self._reads_variables else []
        found = [
            secret_digest(os.environ[name]) if re.search(SECRET_NAMES, name) else os.environ[name]
            for name in names
            if not _PER_RUN_VARIABLES.fullmatch(name)
        ]
        return (
            found + sorted({*filter(None, map(file_digest, self._paths()))}) if self._reads_files else found
        )

    def _paths(self) -> set[Path]:
        """Every path that the string constants form, from the working directory or a module's folder."""
        texts = {text for text in self._texts - self._written if re.fullmatch(r"[^\n\0]{1,1024}", text)}
        suffixes = [text for text in texts if re.fullmatch(r"\.\w+", text)]
        names = {*texts, *(text + suffix for text in texts for suffix in suffixes)}
        names |= {text[1:] for text in texts if text.startswith("/")}  # As in f"{folder}/rates.json".
        folders = {Path(), *(folder for module in self._modules for folder in list(module.parents)[:2])}
        for _ in range(_MAX_FOLDER_DEPTH):
            folders |= {
                folder / name
                for folder in folders
                for name in names
                if name.strip("./") and os.path.isdir(folder / name)
            }
        paths = {folder / name for folder in folders for name in names}
        paths |= {module.with_suffix(suffix) for module in self._modules for suffix in suffixes}
        return paths - self._modules


@functools.cache
def secret_digest(secret: str) -> str:
    """A 16-bit, slow hash. It detects nearly every rotation of a secret, and is too short to identify one."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"dagster-ips", 100_000, 2).hex()


def file_digest(path: Path) -> str | None:
    """A hash of the content or, for a large file, its size and time. `None` unless it is a readable file."""
    with suppress(OSError, ValueError):
        if path.is_file():
            facts = path.stat()
            if facts.st_size > _MAX_HASHED_BYTES:
                return f"{facts.st_size} {facts.st_mtime_ns}"
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
