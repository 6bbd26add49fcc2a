"""The stored format of a cursor, which records how far an asset or a consumer has read its sources."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import Field

from dagster_ips.errors import CursorError
from dagster_ips.iceberg.fingerprint import Fingerprint, QueryFingerprint, Stored
from dagster_ips.iceberg.migrations import migrate
from dagster_ips.iceberg.schema import flatten
from dagster_ips.iceberg.table import TableState

VERSION = 3
PREFIX = "dagster-ips.cursor."
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, SyntaxError)
"""What reading JSON of the wrong shape can raise."""


class Position(Stored):
    """How far one source has been read."""

    table: str
    uuid: str
    snapshot: int | None
    schema_digest: str
    schema_id: int | None = None
    """Unlike the digest, the schema id also identifies the order of the columns."""
    accepted_schema_id: int | None = None
    """A newer source schema that `reset` has accepted, and that the target has yet to follow."""
    event_time: str | None = None
    greatest_event_time: int | None = None
    has_watermark: bool = False
    watermark: int | None = None
    """Microseconds. `None` with `has_watermark` means that no event time has been seen yet."""
    abandoned: tuple[int, ...] = ()
    """Under `deletes="ignore"`, former cursor snapshots that were rolled back.

    The target keeps their rows.
    """

    def schema_in(self, table: TableState) -> dict[str, Any] | None:
        """The schema with which the source was read, or `None` if it has expired."""
        return table.schema_for(self.schema_digest, self.schema_id)

    def has_schema_of(self, table: TableState) -> bool:
        """Whether the source still has the same fields, in the same order."""
        seen = self.schema_in(table) if self.schema_digest == table.schema_digest else None
        return seen is not None and (seen is table.schema or list(flatten(seen)) == list(table.fields))


class Origin(NamedTuple):
    """A snapshot that a target reflects: of one of its sources, or of a table further upstream."""

    table: str
    """The table's name, as `catalog.namespace.table`."""
    uuid: str
    branch: str
    snapshot: int | None
    committed_ms: int | None
    """`None` if an incremental asset published the snapshot."""


class LookupPosition(Stored):
    """A lookup as the last batch read it."""

    uuid: str
    snapshot: int | None
    schema_digest: str
    has_changed: bool = False
    """The lookup has changed since the last full refresh, so stored rows may reflect its older rows."""

    def is_readable_in(self, table: TableState) -> bool:
        """False if the lookup was recreated, or its snapshot has expired."""
        return self.uuid == table.uuid and self.snapshot in (None, *table.snapshots)


class StatePosition(Stored):
    """The snapshot of a state table from which the target's rows come."""

    uuid: str
    snapshot: int
    schema_digest: str
    role: str | None = None
    """What the table holds, such as `quarantine`. `None` for a stage of the derived plan."""


def least(marks: Sequence[int | None]) -> int | None:
    """The minimum watermark, or `None` if any source has not seen an event time yet."""
    return None if not marks or None in marks else min(mark for mark in marks if mark is not None)


def least_watermark(positions: Iterable[Position]) -> int | None:
    return least([position.watermark for position in positions if position.has_watermark])


class Layout(Stored):
    """The target's columns and partitioning when the batch was published."""

    schema_digest: str
    output_digest: str
    foreign_columns: tuple[str, ...]
    partition_by: tuple[str, ...]


class Clock(Stored):
    """The one instant at which a batch read the clock. All times are in microseconds."""

    instant: int
    next_change: int | None = None
    """When an expression such as `current_date()` next changes. `None` if the query has none."""
    is_continuous: bool = False
    """The query also uses a value such as `now()`, which changes continuously. `next_change` ignores it."""


Periods = tuple[tuple[int | str | None, int | str | None], ...]
"""Inclusive intervals of a column's values, in Iceberg's units, but in hours for a timestamp."""


class Frozen(Stored):
    """The asset's `frozen` condition, and the frozen periods in which the target and its sources differ."""

    condition: str
    column: str | None = None
    column_type: str = "int"
    lost: Periods = ()
    """The periods whose frozen rows were computed from source rows that have since been deleted."""
    late: Periods = ()
    """The periods for which the sources have rows that arrived after the period was frozen."""


class Cursor(Stored):
    """The progress of one asset or named consumer. `reset --forget` stores a cursor with no sources."""

    version: int = VERSION
    target_uuid: str
    base: int | None
    """The target's head before the batch.

    A batch may commit two snapshots, one that removes rows and one that adds rows and holds the cursor. The
    first of those lies between `base` and the cursor's snapshot, and is called half a batch.
    """
    sources: dict[str, Position]
    definition: Fingerprint
    origins: tuple[Origin, ...] | None = None
    """The upstream snapshots that the rows come from. A downstream asset combines only inputs that agree."""
    lookups: dict[str, LookupPosition] = Field(default_factory=dict)
    query: QueryFingerprint | None = None
    """`None` where the library writes no rows: for a consumer, and under `ExternalWrite`."""
    states: dict[str, StatePosition] = Field(default_factory=dict)
    """By the state table's name."""
    clock: Clock | None = None
    """When the batch read the clock. `None` if neither the query nor `frozen` uses the clock."""
    frozen: Frozen | None = None
    row_audits: str | None = None
    """A digest of the audits that have taken rows out of the target."""
    layout: Layout | None = None
    is_partial: bool = False
    """The target may hold more than its sources can rebuild."""
    is_exact: bool = False
    """The target is known to equal the function's result: there was no adoption, reset or outside write."""
    keeps_history: bool | None = None
    """Whether a partial target does hold rows that its sources have lost.

    If `None`, this is worked out from the sources' snapshots.
    """
    last_rewrite: str | None = None
    """Changes with each batch that computed old rows again, as after an edit or in a backfill."""
    is_asset: bool = True
    run_id: str | None = None
    previous_owners: tuple[str, ...] = ()
    """The asset's former keys. Publishing removes their cursors from the table's properties."""

    @property
    def watermark(self) -> int | None:
        return least_watermark(self.sources.values())

    def replaced_properties(self, table: TableState) -> list[str]:
        return [key for name in self.previous_owners if (key := PREFIX + name) in table.properties]

    def summary(self, owner: str) -> dict[str, str]:
        return {PREFIX + owner: self._json()}

    def copy_for_properties(self, owner: str, snapshot: int) -> dict[str, str]:
        return {PREFIX + owner: self._json(at=snapshot)}

    def _json(self, **more: int) -> str:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"version": VERSION, **fields, **more}, separators=(",", ":"))


def parse(table: str, owner: str, text: str) -> Cursor:
    with suppress(*MALFORMED):
        fields = migrate(json.loads(text))
        if fields["version"] == VERSION:
            return Cursor.model_validate_json(json.dumps(fields))
        if fields["version"] > VERSION:
            raise CursorError(
                f"{table}: the cursor of {owner} has format version {fields['version']}, and this release "
                f"reads up to {VERSION}. Upgrade dagster-ips."
            )
    raise CursorError(
        f"{table}: the cursor of {owner} is corrupt. Roll the table back to a good snapshot, or forget the "
        f"cursor with `dagster-ips reset {owner} --forget` and rebuild.",
        is_corrupt=True,
    )
