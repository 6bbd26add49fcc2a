"""The sources and lookups that one batch reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.capture.lookups import lookup_positions
from dagster_ips.batch.capture.reading import SourceInput, TableReader
from dagster_ips.batch.capture.watermarks import positions
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.iceberg.cursor import (
    LookupPosition,
    Position,
    least_watermark,
)
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.calls import Scope

Function = Callable[[Mapping[str, DataFrame | Changes]], object]
"""The user's function, given its sources and lookups by name."""


class Inputs:
    """Finds each source's changed files on construction. Rows are read only when first needed."""

    def __init__(self, reader: TableReader, plan: Plan, earlier: Inputs | None = None) -> None:
        """A full refresh that replaces an incremental attempt reuses that attempt's reads, from `earlier`."""
        self.reader, self.env, self.plan = reader, reader.env, plan
        self.lookup_tables: dict[str, TableState] = {
            name: earlier.lookup_tables[name] if earlier else self.env.load(lookup)
            for name, lookup in plan.definition.lookups.items()
        }
        self.sources: list[SourceInput] = [
            earlier.sources[i].as_full(span, plan.batch_id)
            if earlier
            else SourceInput(
                reader,
                span,
                is_full=plan.mode is Mode.FULL,
                batch_id=plan.batch_id,
                range_columns=plan.definition.range_columns(span.name, span.table.fields),
            )
            for i, span in enumerate(plan.sources)
        ]

    def at_cursor(self) -> Inputs:
        """The sources and lookups at the cursor's snapshots, from which the stored rows were computed."""
        spans = (replace(s, to_snapshot=s.from_snapshot, goal=s.from_snapshot) for s in self.plan.sources)
        past = Inputs(self.reader, replace(self.plan, sources=tuple(spans)))
        recorded = self.plan.cursor.lookups if self.plan.cursor else {}
        for name, table in self.lookup_tables.items():
            if (at := recorded.get(name)) and at.is_readable_in(table):
                past.lookups[name] = self.reader.at(table, at.snapshot)
        return past

    @property
    def tables(self) -> dict[str, TableState]:
        """The sources and the lookups, by name."""
        return {**{source.name: source.table for source in self.sources}, **self.lookup_tables}

    @property
    def has_changed_rows(self) -> bool:
        return any(source.changed_size for source in self.sources)

    @cached_property
    def positions(self) -> dict[str, tuple[Position, Position]]:
        """Each source's position before and after the batch."""
        may_use_spark = self.plan.definition.output is not None
        return {source.name: positions(source, may_use_spark=may_use_spark) for source in self.sources}

    @property
    def watermarks(self) -> tuple[int | None, int | None]:
        before, after = zip(*self.positions.values(), strict=True)
        return least_watermark(before), least_watermark(after)

    @property
    def has_work(self) -> bool:
        """Whether a source's rows or the clock have changed, or the watermark may release held-back rows."""
        needs_watermark = self.plan.definition.strategy.needs_watermark
        if self.has_changed_rows or self.plan.has_clock_moved:
            return True
        return needs_watermark and len(set(self.watermarks)) > 1

    @property
    def has_changed_lookup(self) -> bool:
        return any(lookup.has_changed for lookup in self.lookup_positions.values())

    @cached_property
    def lookup_positions(self) -> dict[str, LookupPosition]:
        return lookup_positions(self.env, self.plan, self.lookup_tables)

    @cached_property
    def lookups(self) -> dict[str, DataFrame]:
        at = self.lookup_positions
        return {name: self.reader.at(table, at[name].snapshot) for name, table in self.lookup_tables.items()}

    def arguments(self, slices: Mapping[str, DataFrame], scope: Scope) -> dict[str, DataFrame | Changes]:
        """The function's table arguments.

        A source that is not in `slices` gets its added rows, read lazily.
        """
        definition = self.plan.definition
        arguments: dict[str, DataFrame | Changes] = {**self.lookups}
        for source in self.sources:
            takes_changes = source.name in definition.takes_changes
            changes = Changes(
                source.whole if takes_changes and scope is Scope.WHOLE else source,
                slices.get(source.name),
                is_empty=scope is Scope.EMPTY,
                are_rows_added=scope is Scope.WHOLE or definition.strategy.takes_one_source,
            )
            arguments[source.name] = changes if takes_changes else changes.rows
        return arguments
