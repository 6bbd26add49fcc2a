"""Reject what a YAML parser silently drops or misreads: duplicate keys, blanks, octal numbers and SQL."""

from __future__ import annotations

import re
import warnings
from functools import lru_cache
from pathlib import Path

import yaml

from dagster_ips.components.sql_scalars import holds_sql, misreading
from dagster_ips.errors import DefinitionError


def check_yaml(file: Path, line: int) -> None:
    """Check the document that starts on this line."""
    source = file.read_text(encoding="utf-8")
    if document := _documents(source).get(line):
        _check(file, source, document, "")


@lru_cache(maxsize=16)  # Every component in a file asks for them.
def _documents(source: str) -> dict[int, yaml.Node]:
    return {each.start_mark.line + 1: each for each in yaml.compose_all(source, yaml.SafeLoader)}


def _check(file: Path, source: str, node: yaml.Node, path: str) -> None:
    attribute = path.removeprefix(".attributes.")
    where = f"{file}:{node.start_mark.line + 1}: {attribute}"
    if isinstance(node, yaml.ScalarNode) and holds_sql([attribute]) and (cause := misreading(node, source)):
        raise DefinitionError(f"{where}: {cause}.")
    if isinstance(node, yaml.MappingNode):
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            first = seen.setdefault(str(key.value), value)
            if first is not value and key.value != "<<" and yaml.serialize(first) != yaml.serialize(value):
                raise DefinitionError(
                    f"{file}:{key.start_mark.line + 1}: {key.value} is given twice, and YAML would drop the "
                    "first. Keep one, or put --- between two components."
                )
            _check(file, source, value, path if key.value == "<<" else f"{path}.{key.value}")
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check(file, source, item, path)
    elif not node.value.strip():
        if path.endswith(".strategy.preceding"):
            raise DefinitionError(f"{where} is blank. Give a number of grains, or null for a running total.")
        if not re.search(r"\.(\w*properties|\w*tags|metadata)\.", path):
            warnings.warn(
                f"{where} is blank, so its default applies. Fill it in, or remove it.", stacklevel=1
            )
    elif node.tag.endswith(":int") and re.fullmatch(r"[-+]?(0+[1-7][0-7]+|\d+(:\d+)+)", node.value):
        raise DefinitionError(
            f"{where} is {node.value}, which YAML reads in base 8 or 60. Quote it, or write a plain number."
        )
