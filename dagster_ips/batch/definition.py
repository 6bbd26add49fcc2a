"""What an incremental asset or a consumer is, in plain values: what it follows, and what it writes."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from dagster_ips.arguments import check_table_name, check_upkeep_switch
from dagster_ips.batch.catalogs import CatalogConfig
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.columns import mapping_for
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.fingerprint import Fingerprint, SourceFingerprint
from dagster_ips.iceberg.schema import Fields
from dagster_ips.spark.audits import Audit
from dagster_ips.spark.partition_spec import PartitionField
from dagster_ips.spark.pruning import base_column


def _check(table: str, rules: Mapping[str, object]) -> None:
    """Raise with the first message whose condition holds."""
    for message, is_broken in rules.items():
        if is_broken:
            raise DefinitionError(f"{table}: {message}")


@dataclass(frozen=True)
class SourceDefinition:
    """A followed table, with the options that `Source` documents."""

    table: str
    _: KW_ONLY
    columns: Mapping[str, str] = field(default_factory=dict)
    range_columns: Sequence[str] = ()
    start: str | int | dt.datetime = "full"
    deletes: str = "propagate"
    rewrites: str = "refuse"
    branch: str = "main"
    max_snapshots: int | None = None
    max_files: int | None = None
    max_rows: int | None = None
    event_time: str | None = None
    pin: bool | Literal["lazy"] = True
    catalog: CatalogConfig | None = None
    """`None` for the catalog that holds the target."""

    def __post_init__(self) -> None:
        check_table_name(self.table)
        names = (self.range_columns,) if isinstance(self.range_columns, str) else self.range_columns
        object.__setattr__(self, "range_columns", tuple(names))
        object.__setattr__(self, "columns", dict(self.columns))
        is_point = type(self.start) is int or isinstance(self.start, dt.datetime)
        limits = [size for size in (self.max_snapshots, self.max_files, self.max_rows) if size is not None]
        rules = {
            f"start is {self.start!r}. Use 'full', 'latest', a snapshot id or a datetime.": (
                self.start not in ("full", "latest") and not is_point
            ),
            f"deletes is {self.deletes!r}. Use 'propagate' or 'ignore'.": (
                self.deletes not in ("propagate", "ignore")
            ),
            f"rewrites is {self.rewrites!r}. Use 'refuse' or 'append'.": (
                self.rewrites not in ("refuse", "append")
            ),
            "rewrites='append' does nothing without deletes='ignore'. Remove it.": (
                self.rewrites == "append" and not self.ignores_deletes
            ),
            f"pin is {self.pin!r}. Use True, False or 'lazy'.": type(self.pin) is not bool
            and self.pin != "lazy",
            "its catalog has read_only=True, so it cannot be pinned. Remove pin='lazy'.": (
                self.pin == "lazy" and self.catalog and self.catalog.read_only
            ),
            "max_snapshots, max_files and max_rows are sizes. Give a positive integer, or None.": any(
                type(size) is not int or size < 1 for size in limits
            ),
            f"columns is {self.columns!r}. Map each target column's name to a SQL expression.": not all(
                isinstance(text, str) and text.strip() for pair in self.columns.items() for text in pair
            ),
        }
        _check(self.table, rules)
        if self.catalog and self.catalog.read_only:
            object.__setattr__(self, "pin", False)

    @property
    def full_name(self) -> str:
        """Tells the table from one of the same name in another catalog."""
        return f"{self.catalog.resolved_name()}.{self.table}" if self.catalog else self.table

    @property
    def ignores_deletes(self) -> bool:
        return self.deletes == "ignore"


@dataclass(frozen=True, kw_only=True)
class Output:
    """How the function's result is written to the target."""

    strategy: Strategy
    partition_by: Sequence[str] = ()
    table_properties: Mapping[str, str] = field(default_factory=dict)
    partition_expr: str | None = None
    partition_minutes: int | None = None
    """For time partitions, a number of minutes that divides the start of every window."""
    audits: Sequence[Audit] = ()
    quarantine_table: str | None = None
    """If an audit has `on_failure="quarantine"`."""

    @property
    def row_audits(self) -> list[Audit]:
        """The audits that take failing rows out of the batch."""
        return [audit for audit in self.audits if audit.on_failure]

    @property
    def row_audits_digest(self) -> str | None:
        parts = [(audit.name, (audit.expect or "").strip(), audit.on_failure) for audit in self.row_audits]
        return schema.digest([parts, self.quarantine_table]) if parts else None


@dataclass(frozen=True)
class Definition:
    owner: str
    """Names the cursor: an asset's key, or a consumer's name."""
    table: str
    """Holds the cursor and, with an `output`, the rows."""
    sources: Mapping[str, SourceDefinition]
    _: KW_ONLY
    output: Output | None = None
    """`None` for a consumer and under `ExternalWrite`, where only the cursor is written."""
    lookups: Mapping[str, SourceDefinition] = field(default_factory=dict)
    takes_changes: frozenset[str] = frozenset()
    """The sources that the function takes as `Changes`."""
    fallback: str = "full_refresh"
    code_version: str | None = None
    is_version_from_sql: bool = False
    """The code version is a hash of the SQL, which the user did not choose."""
    code_digest: str | None = None
    """A change to it has the next batch compare the query with the recorded one."""
    config_digest: str | None = None
    """Likewise, for the function's config and resources. Only a run knows it."""
    may_discard_history: bool = False
    """The run says that a full refresh or a backfill may erase what the sources no longer have."""
    linger_seconds: float = 0
    is_asset: bool = True
    previous_owners: tuple[str, ...] = ()
    """The keys that the asset had before, under which its cursor may still be stored."""

    def __post_init__(self) -> None:
        check_table_name(self.table)
        strategy, kind = self.strategy, type(self.strategy).__name__
        if not isinstance(strategy, Strategy):
            raise DefinitionError(
                f"{self.table}: strategy is {strategy!r}. Give an instance, such as MergeRows(['id'])."
            )
        for text in self.output.partition_by if self.output else ():
            PartitionField.parse(self.table, text)
        check_upkeep_switch(self.table, self.output.table_properties if self.output else {})
        tables = [s.table for s in (*self.sources.values(), *self.lookups.values()) if not s.catalog]
        audits = [audit.name for audit in self.output.audits] if self.output else []
        rules = {
            "sources is empty. Name at least one.": not self.sources,
            f"{kind} takes exactly one source, as a join would miss changes on the other side. Move the "
            "others to lookups, or use RecomputeKeys on the join key.": (
                strategy.takes_one_source and len(self.sources) > 1
            ),
            "it reads its own target. Write to another table.": self.table in tables,
            "its quarantine_table is its target, or a table that it reads. Name another.": (
                self.output and self.output.quarantine_table in (self.table, *tables)
            ),
            "a source and a lookup have the same name. Rename one.": self.sources.keys()
            & self.lookups.keys(),
            f"{kind} would replace history with what is left of it, so deletes='ignore' cannot hold. Use "
            "MergeAggregates, MergeRows, ApplyChanges or AppendRows.": strategy.recomputes
            and self.ignores_deletes,
            f"{sorted(self.takes_changes)} is annotated Changes, but Auto works out the change by itself. "
            "Take a DataFrame, or declare a strategy.": isinstance(strategy, Auto) and self.takes_changes,
            "fallback must be 'full_refresh' or 'fail'.": self.fallback not in ("full_refresh", "fail"),
            "two audits have the same name. Rename one.": len(set(audits)) < len(audits),
        }
        _check(self.table, rules)

    @property
    def owners(self) -> list[str]:
        """Every name that the cursor may have, today's first."""
        return list(dict.fromkeys([self.owner, *self.previous_owners]))

    @property
    def strategy(self) -> Strategy:
        return self.output.strategy if self.output else ExternalWrite()

    @property
    def ignores_deletes(self) -> bool:
        return any(source.ignores_deletes for source in self.sources.values())

    @property
    def starts_late(self) -> bool:
        return any(source.start != "full" for source in self.sources.values())

    @property
    def is_partial(self) -> bool:
        """Whether the target may hold more than its sources can rebuild."""
        return self.starts_late or self.ignores_deletes

    def range_columns(self, name: str, fields: Fields, cursor: Cursor | None = None) -> list[str]:
        """A source's columns to report ranges for: those asked for, and the one behind the strategy's."""
        source, needed = self.sources[name], self.strategy.range_column
        names = list(source.range_columns)
        if needed:
            lineage = cursor.verdict.columns.get(name, {}) if cursor and cursor.verdict else {}
            mapped = mapping_for({**source.columns, **lineage}, needed)
            if path := base_column(fields, mapped) if mapped else schema.find(fields, needed):
                names.append(".".join(path))
        return list(dict.fromkeys(names))

    def fingerprint(self, time_zone: str | None) -> Fingerprint:
        return Fingerprint(
            strategy=type(self.strategy).__name__,
            arguments=self.strategy.arguments(),
            sources={
                name: SourceFingerprint(
                    table=s.table, branch=s.branch, ignores_deletes=s.ignores_deletes, columns=dict(s.columns)
                )
                for name, s in sorted(self.sources.items())
            },
            code_version=self.code_version or "",
            time_zone=time_zone if self.output else None,
        )
