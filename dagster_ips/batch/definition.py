"""The definition of an incremental asset or a consumer, in plain values: what it reads and writes."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from dagster_ips.arguments import check_table_name, check_upkeep_switch, validate
from dagster_ips.batch.catalogs import CatalogConfig
from dagster_ips.engine.columns import mapping_for
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.fingerprint import Fingerprint, SourceFingerprint
from dagster_ips.iceberg.schema import Fields
from dagster_ips.spark.audits import Audit
from dagster_ips.spark.partition_spec import PartitionField
from dagster_ips.spark.pruning import base_column
from dagster_ips.spark.time_zone import TIME_ZONE

ExistingRows = Literal["refuse", "replace_if_reproduced", "replace"]


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How a source is read. `Source` documents each option, and the YAML attributes are derived from them."""

    columns: Mapping[str, str] = field(default_factory=dict)
    range_columns: Sequence[str] = ()
    start: Literal["full", "latest"] | int | dt.datetime = "full"
    deletes: Literal["propagate", "ignore"] = "propagate"
    rewrites: Literal["refuse", "append"] = "refuse"
    branch: str = "main"
    max_snapshots: PositiveInt | None = None
    max_files: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    event_time: str | None = None
    pin: bool | Literal["lazy"] = True
    align: bool = True

    def options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(SourceOptions)}


@dataclass(frozen=True)
class SourceDefinition(SourceOptions):
    """A source or lookup table, with validated options."""

    table: str
    _: KW_ONLY
    catalog: CatalogConfig | None = None
    """`None` for the catalog that holds the target."""

    def __post_init__(self) -> None:
        table = check_table_name(self.table)
        names = (self.range_columns,) if isinstance(self.range_columns, str) else self.range_columns
        object.__setattr__(self, "range_columns", tuple(names))
        object.__setattr__(self, "columns", dict(self.columns))
        validate(table, SourceOptions, **self.options())
        if not all(text.strip() for pair in self.columns.items() for text in pair):
            raise DefinitionError(
                f"{table}: columns is {self.columns!r}. Map each target column's name to a SQL expression."
            )
        if self.rewrites == "append" and not self.ignores_deletes:
            raise DefinitionError(
                f"{table}: rewrites='append' does nothing without deletes='ignore'. Remove it."
            )
        if self.catalog and self.catalog.read_only:
            if self.pin == "lazy":
                raise DefinitionError(
                    f"{table}: its catalog has read_only=True, so the table cannot be pinned. Remove "
                    "pin='lazy'."
                )
            object.__setattr__(self, "pin", False)

    @property
    def full_name(self) -> str:
        """The table's name, prefixed with its catalog if that is not the target's."""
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
    """Set if an audit has `on_failure="quarantine"`."""
    existing_rows: ExistingRows = "refuse"
    """What the first run does with rows that another program wrote."""
    frozen: str | None = None
    """A SQL condition. The stored rows that meet it stay as they are."""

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
    """The name under which the cursor is stored: an asset's key, or a consumer's name."""
    table: str
    """The table that stores the cursor and, if there is an `output`, the rows."""
    sources: Mapping[str, SourceDefinition]
    _: KW_ONLY
    output: Output | None = None
    """`None` for a consumer and under `ExternalWrite`, where only the cursor is written."""
    lookups: Mapping[str, SourceDefinition] = field(default_factory=dict)
    takes_changes: frozenset[str] = frozenset()
    """The sources that the function takes as `Changes`."""
    fallback: Literal["full_refresh", "fail"] = "full_refresh"
    code_version: str | None = None
    code_digest: str | None = None
    """A digest of the function's code.

    When it changes, the next batch compares the query with the stored one.
    """
    config_digest: str | None = None
    """A digest of the function's config and resources. It is known only in a run."""
    spark_settings: Mapping[str, str] = field(default_factory=dict)
    """The session's settings under which the function and the audits run, as a dbt profile gives them."""
    may_discard_history: bool = False
    """Whether the run allows a full refresh or a backfill to erase rows that the sources no longer have."""
    linger_seconds: NonNegativeFloat = 0
    clock_interval_seconds: PositiveFloat = 3600
    is_asset: bool = True
    previous_owners: tuple[str, ...] = ()
    """The asset's keys before a rename, under which its cursor may still be stored."""

    def __post_init__(self) -> None:
        check_table_name(self.table)
        validate(
            self.table,
            Definition,
            fallback=self.fallback,
            linger_seconds=self.linger_seconds,
            clock_interval_seconds=self.clock_interval_seconds,
        )
        for text in self.output.partition_by if self.output else ():
            PartitionField.parse(self.table, text)
        check_upkeep_switch(self.table, self.output.table_properties if self.output else {})
        if problem := self._strategy_problem() or self._naming_problem():
            raise DefinitionError(f"{self.table}: {problem}")

    def _strategy_problem(self) -> str | None:
        strategy, name = self.strategy, type(self.strategy).__name__
        if not isinstance(strategy, Strategy):
            return f"strategy is {strategy!r}. Give an instance, such as Auto(refresh='incremental')."
        if strategy.takes_one_source and len(self.sources) > 1:
            return (
                f"{name} takes exactly one source, because a join would miss changes to the other table. "
                "Remove the strategy, move the other sources to lookups, or use RecomputeKeys on the join "
                "key."
            )
        if strategy.recomputed_by and self.ignores_deletes:
            return (
                f"{name} recomputes from the rows that the source still has, so it would erase the history "
                "that deletes='ignore' keeps. Use MergeAggregates, MergeRows, ApplyChanges or AppendRows."
            )
        if strategy == Auto(refresh="full") and (self.is_partial or self.fallback == "fail"):
            return (
                f"{strategy.describe()} rebuilds the target in every batch, which start=, deletes='ignore' "
                "and fallback='fail' each forbid. Remove that option, or use Auto()."
            )
        if isinstance(strategy, Auto) and self.takes_changes:
            return (
                f"{sorted(self.takes_changes)} is annotated Changes, but Auto derives the change from the "
                "query. Annotate the parameter as a DataFrame, or declare a strategy."
            )
        return None

    def _naming_problem(self) -> str | None:
        tables_read = [s.table for s in (*self.sources.values(), *self.lookups.values()) if not s.catalog]
        audits = [audit.name for audit in self.output.audits] if self.output else []
        if not self.sources:
            return "sources is empty. Name at least one source."
        if self.table in tables_read:
            return "the asset reads its own target. Write to another table."
        if self.output and self.output.quarantine_table in (self.table, *tables_read):
            return (
                "quarantine_table is the asset's target, or a table that the asset reads. Name another table."
            )
        if len(set(audits)) < len(audits):
            return "two audits have the same name. Rename one."
        return None

    @property
    def owners(self) -> list[str]:
        """Every name under which the cursor may be stored, the current one first."""
        return list(dict.fromkeys([self.owner, *self.previous_owners]))

    @property
    def tables_read(self) -> dict[str, SourceDefinition]:
        """The sources and the lookups, by name."""
        return {**self.sources, **self.lookups}

    @property
    def strategy(self) -> Strategy:
        return self.output.strategy if self.output else ExternalWrite()

    @property
    def frozen(self) -> str | None:
        return self.output.frozen if self.output else None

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

    def range_columns(self, name: str, fields: Fields) -> list[str]:
        """The columns of a source to report ranges for.

        These are the source's `range_columns`, and the column from which the strategy's range column is
        computed.
        """
        source, needed = self.sources[name], self.strategy.range_column
        names = list(source.range_columns)
        if needed:
            mapped = mapping_for(source.columns, needed)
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
            time_zone=self.spark_settings.get(TIME_ZONE, time_zone) if self.output else None,
        )
