"""Read SQL as people save it, and know its code from its strings and comments."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.schema import digest

_TOKEN = re.compile(
    r"""(?P<space>\s+|--[^\n]*)
      | (?P<comment>/\*)
      | (?P<string>[rR]'[^']*'|[rR]"[^"]*"|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<quoted>`(?:[^`]|``)*`)
      | (?P<unclosed>['"`])
      | (?P<parameter>(?<![\w:`)\]]):[^\W\d]\w*)
      | (?P<word>\w+)
      | (?P<symbol>.)""",
    re.VERBOSE | re.DOTALL,
)
_FILE_NAME = re.compile(
    r"(?!(select|with|from|table|insert|merge|update|delete)\s)[^\n]*\.sql", re.IGNORECASE
)


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    line: int


@dataclass(frozen=True)
class SqlText:
    """One statement. Comments and the closing semicolon are blanked, so every line keeps its number."""

    origin: str
    tokens: tuple[Token, ...]

    @classmethod
    def load(cls, given: str, folder: Path, origin: str) -> SqlText:
        """`given` is SQL, or the name of a `.sql` file in `folder`."""
        if not _FILE_NAME.fullmatch(given.strip()):
            return cls.parse(given, origin)
        path = _locate(folder, given.strip())
        return cls.parse(_decode(path), str(path))

    @classmethod
    def parse(cls, text: str, origin: str) -> SqlText:
        tokens = list(_scan(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")), origin))
        while tokens and (tokens[-1].kind == "space" or tokens[-1].text == ";"):
            tokens.pop()
        if not tokens:
            raise DefinitionError(f"{origin}: there is no SQL in it. Write a query.")
        opened: list[Token] = []
        for token in tokens:
            if token.text == ";":
                raise _mistake(origin, token.line, "a second statement follows the semicolon. Keep one")
            if token.text == "(":
                opened.append(token)
            elif token.text == ")" and not opened:
                raise _mistake(origin, token.line, "this ) closes nothing. Remove it")
            elif token.text == ")":
                opened.pop()
        if opened:
            raise _mistake(origin, opened[-1].line, "this ( is never closed. Close it")
        return cls(origin, tuple(tokens))

    @property
    def code(self) -> list[Token]:
        return [token for token in self.tokens if token.kind != "space"]

    @property
    def version(self) -> str:
        """The same for statements that differ only in layout and comments."""
        return digest([token.text for token in self.code])

    def mentions(self, name: str) -> bool:
        names = (token.text.strip("`") for token in self.tokens if token.kind in ("word", "quoted"))
        return name.lower() in map(str.lower, names)

    def mistake(self, token: Token, problem: str) -> DefinitionError:
        return _mistake(self.origin, token.line, problem)

    def __str__(self) -> str:
        return "".join(token.text for token in self.tokens)


def _mistake(origin: str, line: int, problem: str) -> DefinitionError:
    return DefinitionError(f"{origin}, line {line}: {problem}.")


def _locate(folder: Path, name: str) -> Path:
    """A name written on Windows or macOS may differ from the file's in its slashes and letter case."""
    path = folder / name.replace("\\", "/")
    if path.is_file():
        return path
    alike = [file for file in path.parent.glob("*") if file.name.lower() == path.name.lower()]
    if len(alike) != 1:
        raise DefinitionError(f"{path}: there is no such file. Name it relative to the folder of defs.yaml.")
    return alike[0]


def _decode(path: Path) -> str:
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _mistake(str(path), line, "this is not UTF-8. Save the file as UTF-8") from None
    if "\0" in text:
        raise _mistake(str(path), 1, "this is not UTF-8. Save the file as UTF-8")
    return text


def _scan(text: str, origin: str) -> Iterator[Token]:
    at, line = 0, 1
    while match := _TOKEN.match(text, at):
        kind, end = match.lastgroup or "", match.end()
        if kind == "unclosed":
            raise _mistake(origin, line, f"the quote {match[0]} is never closed. Close it")
        if kind == "comment":
            end = _end_of_comment(text, at, origin, line)
            kind = "hint" if text.startswith("/*+", at) else "space"
        found = text[at:end]
        yield Token(kind, re.sub(r"[^\n]", " ", found) if kind == "space" else found, line)
        at, line = end, line + found.count("\n")


def _end_of_comment(text: str, start: int, origin: str, line: int) -> int:
    """Spark's comments nest."""
    depth = 0
    for mark in re.compile(r"/\*|\*/").finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    raise _mistake(origin, line, "the comment is never closed. End it with */")
