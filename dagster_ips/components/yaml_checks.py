"""Reject what a YAML parser silently drops or misreads: duplicate keys, blank values and octal numbers."""

from __future__ import annotations

import re
import warnings
from functools import lru_cache
from pathlib import Path

import yaml

from dagster_ips.errors import DefinitionError


@lru_cache(maxsize=16)  # Every component in a file calls this.
def check_yaml(file: Path, content: bytes) -> None:
    for document in yaml.compose_all(content, yaml.SafeLoader):
        fields = document.value if isinstance(document, yaml.MappingNode) else []
        if any(key.value == "type" and str(kind.value).startswith("dagster_ips.") for key, kind in fields):
            _check(file, document, "")


def _check(file: Path, node: yaml.Node, path: str) -> None:
    where = f"{file}:{node.start_mark.line + 1}: {path.removeprefix('.attributes.')}"
    if isinstance(node, yaml.MappingNode):
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            first = seen.setdefault(str(key.value), value)
            if first is not value and key.value != "<<" and yaml.serialize(first) != yaml.serialize(value):
                raise DefinitionError(
                    f"{file}:{key.start_mark.line + 1}: {key.value} is given twice, and YAML would drop the "
                    "first. Keep one, or put --- between two components."
                )
            _check(file, value, f"{path}.{key.value}")
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check(file, item, path)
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
