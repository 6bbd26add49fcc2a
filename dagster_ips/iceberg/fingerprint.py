"""The stored fingerprint: the parts of an asset's definition that decide its target's rows."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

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


class QueryFingerprint(Stored):
    """An asset's function and query, by which an edit is noticed, and how the target is maintained."""

    code: str
    """Joined by colons: the Python version or `SQL`, the digest of the code, and any of its dependencies.

    It is known without a JVM.
    """
    engine: str
    """The versions under which `plan` was made. Empty if no batch has read the query."""
    plan: str | None = None
    """The digest of the query's plan, if that could be read."""
    config: str | None = None
    """Joined by colons: digests of the config, of the resources, and of secrets, variables and files."""
    settings: dict[str, str] | None = None
    """Digests of the Spark settings that can change a value, and Spark's minor version."""
    schemas: dict[str, int] = Field(default_factory=dict)
    """By source and lookup, the id of the schema over which the query was read."""
    volatile_columns: list[str] = Field(default_factory=list)
    """The output's columns that differ between calls or runs."""
    literals: dict[str, str] | None = None
    """Under a declared strategy, a digest of each literal column that is not volatile.

    `plan` then leaves out all literal columns.
    """
    is_accepted: bool = False
    """A reset has accepted the stored rows for whatever query this code gives in the next batch."""
    may_use_clock: bool = False
    """No batch has checked yet whether the query follows the clock."""

    shape: str | None = None
    """The digest of the derived plan's operators and columns, without the text of any expression."""
    state_tables: list[str] = Field(default_factory=list)
    """The names of the plan's state tables, in the order of their stages."""
    stages: list[str] = Field(default_factory=list)
    """For each state table, the digest of its part of the query."""
    state_columns: list[list[str]] = Field(default_factory=list)
    """For each state table, each column's role, a colon, and the digest of its argument."""
    skips_state: bool = False
    """The plan has state tables, and none is kept because full refreshes cost less."""
    lacks_own_state: bool = False
    """The strategy's own state table is missing, so the next batch computes it from the query's result."""

    by_declaration: bool = False
    """The declared strategy maintained the target, by calling the function on slices of the sources."""
    doubt: str | None = None
    """Why the library cannot vouch for the rows that the declaration gave."""
    depends_on_moment: bool = False
    """Since the last full refresh, the query has changed while the function did not."""
    keeps_stored_rows: bool = False
    """No state table is built before the next full refresh, as that would replace rows kept on purpose."""
    has_earlier_rows: bool = False
    """A reset kept rows that an earlier version of the query wrote, and some may still be stored."""

    @property
    def is_self_contained(self) -> bool:
        """Whether the code's digest covers all that the function builds its query from."""
        return self.code.count(":") == 1

    @property
    def is_complete(self) -> bool:
        """Whether a batch has recorded every part. Otherwise only the recorded parts can be compared."""
        return self.settings is not None

    def without_state(self) -> QueryFingerprint:
        cleared: dict[str, Any] = {"state_tables": [], "stages": [], "state_columns": []}
        return self.model_copy(update={**cleared, "skips_state": True})

    def has_code(self, code: str) -> bool:
        """Whether today's digest of the code agrees with every part that is recorded."""
        if self.is_complete:
            return code == self.code
        return not self.code or f"{code}:".startswith(f"{self.code}:")

    def has_other_config(self, config: str | None) -> bool:
        """Whether a part of the config's digest differs from the recorded part.

        A part that either side lacks is ignored. Outside a run, `config` is `None`.
        """
        if self.config is None or config is None:
            return False
        return any(old != new for old, new in zip(self.config.split(":"), config.split(":"), strict=False))

    def has_literals(self, literals: Mapping[str, str]) -> bool:
        return all(literals.get(name) == value for name, value in (self.literals or {}).items())
