"""Load a SQL statement from text or a file, and split it into tokens."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.schema import digest

# Not sqlglot's tokenizer: it misreads nested comments such as `/*/* a */ b */` and `/* a /* b */*/`, and
# drops some hints. `SqlText.version` hashes these tokens, so any change to them rebuilds users' tables.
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
    type: str
    text: str
    line: int


@dataclass(frozen=True)
class SqlText:
    """One statement. Comments and the closing semicolon are blanked, so every line keeps its number."""

    origin: str
    tokens: tuple[Token, ...]

    @classmethod
    def of(cls, given: str | Path | SqlText, origin: str) -> SqlText:
        """Parse a `query` argument: SQL, or the path of a file."""
        if isinstance(given, SqlText):
            return given
        if isinstance(given, Path) and given.is_file():
            return cls.parse(_read_text(given), str(given))
        if not isinstance(given, str) or is_file_name(given):
            raise DefinitionError(
                f"{origin} is {given!r}. Give SQL, or the pathlib.Path of a file that exists."
            )
        return cls.parse(given, origin)

    @classmethod
    def load(cls, given: str, folder: Path, origin: str) -> SqlText:
        """Parse `given`, which is SQL or the name of a `.sql` file in `folder`."""
        if not is_file_name(given):
            return cls.parse(given, origin)
        path = _find_file(folder, given.strip())
        return cls.parse(_read_text(path), str(path))

    @classmethod
    def parse(cls, text: str, origin: str) -> SqlText:
        tokens = list(tokenize(re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")), origin))
        while tokens and (tokens[-1].type == "space" or tokens[-1].text == ";"):
            tokens.pop()
        if not tokens:
            raise DefinitionError(f"{origin}: there is no SQL. Write a query.")
        open_parens: list[Token] = []
        for token in tokens:
            if token.text == ";":
                raise sql_error(origin, token.line, "a second statement follows the semicolon. Keep one")
            if token.text == "(":
                open_parens.append(token)
            elif token.text == ")" and not open_parens:
                raise sql_error(origin, token.line, "this ) closes nothing. Remove it")
            elif token.text == ")":
                open_parens.pop()
        if open_parens:
            raise sql_error(origin, open_parens[-1].line, "this ( is never closed. Close it")
        return cls(origin, tuple(tokens))

    @property
    def code(self) -> list[Token]:
        return [token for token in self.tokens if token.type != "space"]

    @property
    def version(self) -> str:
        """A hash that is the same for statements that differ only in layout and comments."""
        return digest([token.text for token in self.code])

    def mentions(self, name: str) -> bool:
        names = (token.text.strip("`") for token in self.tokens if token.type in ("word", "quoted"))
        return name.lower() in map(str.lower, names)

    def __str__(self) -> str:
        return "".join(token.text for token in self.tokens)


def is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text.strip()))


def sql_error(origin: str, line: int, problem: str) -> DefinitionError:
    return DefinitionError(f"{origin}, line {line}: {problem}.")


def _find_file(folder: Path, name: str) -> Path:
    """Find a file, ignoring slash direction and letter case: the name may come from Windows or macOS."""
    path = folder / name.replace("\\", "/")
    if path.is_file():
        return path
    matches = [file for file in path.parent.glob("*") if file.name.lower() == path.name.lower()]
    if len(matches) != 1:
        raise DefinitionError(f"{path}: there is no such file. Name it relative to the folder of defs.yaml.")
    return matches[0]


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    line = 1
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8")
        if "\0" not in text:  # UTF-16 with no byte order mark decodes as UTF-8, with NULs.
            return text
    except UnicodeDecodeError as error:
        line += content.count(b"\n", 0, error.start)
    raise sql_error(str(path), line, "this is not UTF-8. Save the file as UTF-8")


def tokenize(text: str, origin: str) -> Iterator[Token]:
    at, line = 0, 1
    while match := _TOKEN.match(text, at):
        token_type, end = match.lastgroup or "", match.end()
        if token_type == "unclosed":
            raise sql_error(origin, line, f"the quote {match[0]} is never closed. Close it")
        if token_type == "comment":
            end = _end_of_comment(text, at, origin, line)
            token_type = "hint" if text.startswith("/*+", at) else "space"
        found = text[at:end]
        yield Token(token_type, re.sub(r"[^\n]", " ", found) if token_type == "space" else found, line)
        at, line = end, line + found.count("\n")


def _end_of_comment(text: str, start: int, origin: str, line: int) -> int:
    """The offset just past the block comment at `start`. Spark's comments nest."""
    depth = 0
    for mark in re.compile(r"/\*|\*/").finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    raise sql_error(origin, line, "the comment is never closed. End it with */")
