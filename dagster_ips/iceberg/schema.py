"""A table's columns by path and field id, for comparing one schema with another."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Path = tuple[str, ...]
_DECIMAL = re.compile(r"decimal\((\d+),(\d+)\)")


@dataclass(frozen=True)
class Field:
    """A column or a nested field. `type` is the Iceberg type's name, or `struct`, `list` or `map`."""

    id: int
    type: str
    has_default: bool = False


Fields = Mapping[Path, Field]


def flatten(schema: Mapping[str, Any]) -> dict[Path, Field]:
    """Every field of a schema in Iceberg's JSON form, nested ones included."""
    return dict(_children((), schema))


def _children(path: Path, json_type: Mapping[str, Any]) -> Iterator[tuple[Path, Field]]:
    if "fields" in json_type:
        members = [(f["name"], f["id"], f["type"], f.get("initial-default")) for f in json_type["fields"]]
    else:
        parts = ("element",) if json_type["type"] == "list" else ("key", "value")
        members = [(part, json_type[f"{part}-id"], json_type[part], None) for part in parts]
    for name, field_id, member, default in members:
        is_leaf = isinstance(member, str)
        type_name = member.replace(" ", "") if is_leaf else member["type"]
        yield (*path, name), Field(field_id, type_name, default is not None)
        if not is_leaf:
            yield from _children((*path, name), member)


def digest(value: object) -> str:
    """A short, stable hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def schema_digest(fields: Fields) -> str:
    """A hash of a schema's paths, ids and types, whatever their order."""
    return digest(sorted((path, field.id, field.type) for path, field in fields.items()))


def widens(old: str, new: str) -> bool:
    """Whether Iceberg can promote `old` to `new` in place."""
    before, after = _DECIMAL.fullmatch(old), _DECIMAL.fullmatch(new)
    if before and after:
        return before[2] == after[2] and int(before[1]) < int(after[1])
    return (old, new) in {("int", "long"), ("float", "double")}


def find(fields: Fields, name: str) -> Path | None:
    """Resolve a name as Spark does: a column in any letter case, else a dotted path."""
    if (name,) in fields:
        return (name,)
    for wanted in ((name.lower(),), tuple(name.lower().split("."))):
        for path in fields:
            if lowered(path) == wanted:
                return path
    return None


def lowered(path: Path) -> Path:
    return tuple(part.lower() for part in path)


def columns(fields: Fields) -> list[str]:
    return [path[0] for path in fields if len(path) == 1]


@dataclass(frozen=True)
class Evolution:
    """How a source's schema differs from the schema recorded in its cursor."""

    added: Mapping[Path, str]
    widened: frozenset[Path]
    redefined: tuple[Path, ...]
    """Columns whose values changed for rows already processed, as when one is dropped and added again."""


def evolution(old: Fields, new: Fields) -> Evolution:
    old_ids = {field.id for field in old.values()}
    added, widened, redefined = {}, set(), []
    known = {lowered(path): field for path, field in old.items()}
    for path, field in new.items():
        before = known.get(lowered(path))
        if before is None:
            if field.has_default and field.id not in old_ids:
                redefined.append(path)
            elif field.id not in old_ids:
                added[lowered(path)] = field.type
        elif before.id == field.id and widens(before.type, field.type):
            widened.add(lowered(path))
        elif (before.id, before.type) != (field.id, field.type):
            redefined.append(path)
    return Evolution(added, frozenset(widened), tuple(redefined))
