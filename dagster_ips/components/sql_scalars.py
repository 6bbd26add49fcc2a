"""Detect SQL that YAML's quoting, comment and line-folding rules would silently change."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import yaml

from dagster_ips.assets.sql.text import SqlText, Token, is_file_name, tokenize
from dagster_ips.errors import DefinitionError

USE_A_BLOCK = "Put the SQL on lines of its own under `|`, which YAML leaves as they are"

_SQL_ATTRIBUTES = re.compile(
    r"query|frozen|partition_expr|partition_by|audits\.(expect|violations)|sources\..+\.columns\..+"
    r"|strategy\.(delete_when|truncate_when|unchanged\..+)"
)
_TAGS_AND_ANCHORS = re.compile(r"(?:[!&]\S*\s+(?:#.*\s+)*)*")
_ESCAPE = re.compile(r"\\(x\w{2}|u\w{4}|U\w{8}|.)", re.DOTALL)
_SAME_IN_SQL = '"nrt \n'
"""The escapes that mean the same in YAML and in a SQL string, and those with which YAML wraps a line."""
_EMPTY_STRING = re.compile(r"(?<![^\s(,=<>|])''(?![^\s),=<>!|])")


def holds_sql(path: Sequence[str | int]) -> bool:
    """Whether an attribute holds SQL. `path` has the keys and list positions below `attributes`."""
    return bool(_SQL_ATTRIBUTES.fullmatch(".".join(part for part in path if isinstance(part, str))))


def misreading(node: yaml.ScalarNode, source: str) -> str | None:
    """If YAML changes this SQL, the cause and the remedy. `source` is the text of the whole file."""
    typed, after = source[node.start_mark.index : node.end_mark.index], source[node.end_mark.index :]
    prefix = _TAGS_AND_ANCHORS.match(typed)
    assert prefix
    if any(word.startswith("!") and word != "!!str" for word in prefix[0].split()):
        return "YAML takes the leading ! for a tag, and drops it. Write NOT"
    typed = typed[prefix.end() :]
    if node.style == "|" or is_file_name(node.value):
        return None
    if node.style is None and (cause := _cut_short(node.value, after)):
        return cause
    if node.style == "'" and "''" in typed[1:-1] and "'" not in _EMPTY_STRING.sub("", typed[1:-1]):
        return f"between single quotes YAML reads '' as one quote, and not as an empty string. {USE_A_BLOCK}"
    if node.style == '"' and (escape := _misread_escape(typed, node.value)):
        return f"between double quotes YAML replaces {escape}, so Spark would not see it. {USE_A_BLOCK}"
    if _code(_with_line_breaks(typed, node.style)) != _code(node.value):
        return (
            "YAML joins these lines into one, so a -- comment would swallow the SQL after it, or a string "
            f"would lose its line break. {USE_A_BLOCK}"
        )
    return None


def split_at_comma(mapping: Mapping[object, object]) -> str | None:
    """The cause and the remedy, if a key is the rest of a value that has a comma, as in `{a: f(x, y)}`."""
    for key, value in mapping.items():
        if value is None and not str(key).isidentifier():
            return (
                f"between {{ }} YAML ends a value at a comma, and takes {str(key)!r} for another key. Put "
                "the value on a line of its own, or in double quotes"
            )
    return None


def _cut_short(value: str, after: str) -> str | None:
    """YAML ends an unquoted value at a comment or, in brackets, at a comma, even inside SQL's quotes."""
    end = re.match(r"[ \t]+#|\s*,", after)
    if not end:
        return None
    try:
        SqlText.parse(value, "")
    except DefinitionError:
        if end[0].endswith("#"):
            return f"YAML takes everything from the # for a comment, which leaves {value!r}. {USE_A_BLOCK}"
        return (
            f"between brackets YAML ends a value at a comma, which leaves {value!r}. Put it in double quotes"
        )
    return None


def _misread_escape(typed: str, value: str) -> str | None:
    has_raw_string = any(token.type == "string" and token.text[0] in "rR" for token in _tokens(value))
    for escape in _ESCAPE.finditer(typed):
        code = escape[1]
        is_not_ascii = len(code) > 1 and int(code[1:], 16) > 127  # YAML writers escape non-ASCII characters.
        if not (is_not_ascii or code in (" \n" if has_raw_string else _SAME_IN_SQL)):
            return escape[0]
    return None


def _with_line_breaks(typed: str, style: str | None) -> str:
    """The value that the scalar would have if YAML kept its line breaks."""
    if style == ">":
        return typed.partition("\n")[2]
    if style is None:
        return typed
    if style == "'":
        return typed[1:-1].replace("''", "'")
    # YAML drops one line break of each run, unless a backslash has escaped that.
    return str(yaml.safe_load(re.sub(r"(?<!\\)\n\s*", r"\n\g<0>", typed)))


def _tokens(text: str) -> list[Token]:
    """The text's tokens, or none if it has an unclosed quote or comment. That error is reported later."""
    try:
        return list(tokenize(text, ""))
    except DefinitionError:
        return []


def _code(text: str) -> list[str]:
    return [token.text for token in _tokens(text) if token.type not in ("space", "hint")]
