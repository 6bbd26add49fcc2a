"""The stored fingerprint: the parts of an asset's definition that decide its target's rows."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

_COLUMN_SETS = ("keys", "sum", "min", "max")


class Stored(BaseModel):
    """Part of a stored format. Unknown fields are ignored, so an optional one can be added later."""

    model_config = ConfigDict(frozen=True, strict=True)


class SourceFingerprint(Stored):
    table: str
    branch: str = "main"
    ignores_deletes: bool = False
    columns: dict[str, str] = Field(default_factory=dict)


class Fingerprint(Stored):
    """A part that is `None` is unknown, and equals anything. Parts added later default to it."""

    strategy: str | None = None
    arguments: dict[str, JsonValue] | None = None
    """The strategy's arguments that differ from their defaults."""
    sources: dict[str, SourceFingerprint] | None = None
    code_version: str | None = None
    """Empty if the asset has none."""
    time_zone: str | None = None

    @field_validator("arguments")
    @classmethod
    def _sort_column_sets(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """The order and letter case of these names change no row."""
        return arguments and {
            name: sorted(map(str.lower, value)) if name in _COLUMN_SETS else value
            for name, value in sorted(arguments.items())
        }

    def differences(self, now: Fingerprint) -> Iterator[tuple[str, str]]:
        """Each part that is known on both sides and differs: its field, and the difference in words."""
        for part in type(self).model_fields:
            values = getattr(self, part), getattr(now, part)
            if None not in values and values[0] != values[1]:
                name = {"arguments": "strategy", "time_zone": "session time zone"}.get(part, part)
                yield part, f"{name} was {self._describe(part)}, and is now {now._describe(part)}"

    def _describe(self, part: str) -> str:
        if part in ("strategy", "arguments"):
            return f"{self.strategy}({', '.join(f'{k}={v!r}' for k, v in (self.arguments or {}).items())})"
        if part == "sources":
            return json.dumps(self.model_dump(exclude_defaults=True)[part], ensure_ascii=False)
        return str(getattr(self, part) or None)


def from_version_1(texts: Mapping[str, Any], tables: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a fingerprint, from the display texts of format version 1 and each source's table."""
    if not texts:  # The cursor was forgotten.
        return {}
    call = ast.parse(texts["strategy"], mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(texts["strategy"])
    # The text is `name=table@branch[ ignoring deletes], ...` by name. Names may hold those characters too.
    sources, rest, columns = {}, f", {texts.get('sources')}", json.loads(texts.get("columns", "{}"))
    for name, table in sorted(tables.items(), reverse=True):
        rest, _, tail = rest.rpartition(f", {name}={table}@")
        branch = tail.removesuffix(" ignoring deletes")
        sources[name] = {
            "table": table,
            "branch": branch,
            "ignores_deletes": branch != tail,
            "columns": columns.get(name, {}),
        }
    return {
        "strategy": ast.unparse(call.func),
        "arguments": {argument.arg: ast.literal_eval(argument.value) for argument in call.keywords},
        "sources": sources if "sources" in texts else None,
        "code_version": texts.get("code_version") or "",
        "time_zone": texts.get("session time zone"),
    }


class QueryFingerprint(Stored):
    """An asset's query, by which an edit is noticed."""

    code: str
    """Joined by colons: the Python version or `SQL`, the digest of the code, and any of its dependencies.

    It is known without a JVM.
    """
    engine: str
    """The versions under which `plan` was made."""
    plan: str | None = None
    """The digest of the query's plan, if that could be read."""
    shape: str | None = None
    """The digest of its stages' operators and columns, without the text of any expression."""
    state_tables: list[str] = Field(default_factory=list)
    """In the order of their stages."""

    stages: list[str] = Field(default_factory=list)
    """For each state table, the digest of its part of the query."""
    state_columns: list[list[str]] = Field(default_factory=list)
    """For each state table, each column's role, a colon, and the digest of its argument."""
    config: str | None = None
    """Joined by colons: digests of the config, of the resources, and of secrets, variables and files."""
    settings: dict[str, str] | None = None
    """Digests of the Spark settings that can change a value. `None` if release 0.2.0 wrote this."""
    schemas: dict[str, int] = Field(default_factory=dict)
    """By source and lookup, the id of the schema over which the query was read."""
    volatile_columns: list[str] = Field(default_factory=list)
    """The output's columns that differ between calls or runs."""
    literals: dict[str, str] | None = None
    """Under a declared strategy, digests of the other literal columns. `plan` leaves all literal ones out."""
    is_accepted: bool = False
    """A reset has accepted the stored rows for whatever query this code gives in the next batch."""

    @property
    def is_self_contained(self) -> bool:
        """Whether the code's digest covers all that the function builds its query from."""
        return self.code.count(":") == 1

    def has_code(self, code: str) -> bool:
        """Release 0.2.0 recorded no digest of the dependencies."""
        return code == self.code or (self.settings is None and code.startswith(f"{self.code}:"))

    def has_other_config(self, config: str | None) -> bool:
        """Only a run knows the config. Release 0.2.0 recorded only the first two digests."""
        if self.config is None or config is None:
            return False
        return any(old != new for old, new in zip(self.config.split(":"), config.split(":"), strict=False))

    def has_literals(self, literals: Mapping[str, str]) -> bool:
        return all(literals.get(name) == value for name, value in (self.literals or {}).items())


class Verdict(Stored):
    """Whether a declared strategy fits the query, and what the query was read from."""

    result: Literal["fits", "cannot fit", "unknown"]
    text: str
    query: QueryFingerprint
    context: str | None = None
    """A digest of all that was read. While that and the plan are the same, the verdict stands."""
    columns: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By source, the keys that lineage gives as a column or as its date. Other SQL may hold a secret."""
    is_derived: bool = False
    """The derived plan maintains the target, in place of the strategy."""
    corrects: bool = False
    """The declaration alone might have given other rows."""
    refuted: list[str] = Field(default_factory=list)
    """The keys, as `source.column`, whose declared value a source row has shown to be wrong."""
    volatile_columns: list[str] = Field(default_factory=list)
    """Those that differ in each call, if the strategy breaks ties by content."""
    depends_on_moment: bool = False
    """Since the last full refresh, the query has changed while the function did not."""
    is_mixed: bool = False
    """Release 0.2.0 found that some stored rows come from an earlier version of the function."""
