"""What an incremental asset is, in plain values."""

from __future__ import annotations

import datetime as dt
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.history import Limits
from dagster_ips.spark.audits import Audit
from dagster_ips.spark.layout import PartitionField
from dagster_ips.strategies.base import Strategy
from dagster_ips.strategies.external_write import ExternalWrite


def check_table_name(table: object) -> str:
    if not isinstance(table, str) or "." not in table or not all(part.strip() for part in table.split(".")):
        raise DefinitionError(f"{table!r} is not a table's name. Write namespace.table, without the catalog.")
    if found := re.search(r"[#?\t\r\n\0]", table):
        raise DefinitionError(
            f"{table!r}: a table's name cannot contain {found[0]!r}, as the name becomes part of its files' "
            "URLs. Choose another name."
        )
    return table


@dataclass(frozen=True)
class SourceDefinition:
    table: str
    columns: Mapping[str, str] = field(default_factory=dict)
    range_columns: Sequence[str] = ()
    start: str | int | dt.datetime = "full"
    deletes: str = "propagate"
    branch: str = "main"
    limits: Limits = field(default_factory=Limits)
    event_time: str | None = None
    pin: bool | Literal["lazy"] = True

    def __post_init__(self) -> None:
        check_table_name(self.table)
        sizes = (self.limits.snapshots, self.limits.files, self.limits.rows)
        problem = None
        if (
            self.start not in ("full", "latest")
            and type(self.start) is not int
            and not isinstance(self.start, dt.datetime)
        ):
            problem = f"start is {self.start!r}. Use 'full', 'latest', a snapshot id or a datetime."
        elif self.deletes not in ("propagate", "ignore"):
            problem = f"deletes is {self.deletes!r}. Use 'propagate' or 'ignore'."
        elif type(self.pin) is not bool and self.pin != "lazy":
            problem = f"pin is {self.pin!r}. Use True, False or 'lazy'."
        elif not all(size is None or (type(size) is int and size > 0) for size in sizes):
            problem = "max_snapshots, max_files and max_rows are sizes. Give a positive integer, or None."
        elif not all(
            isinstance(text, str) and text.strip() for pair in self.columns.items() for text in pair
        ):
            problem = f"columns is {self.columns!r}. Map each target column's name to a SQL expression."
        if problem:
            raise DefinitionError(f"{self.table}: {problem}")

    @property
    def ignores_deletes(self) -> bool:
        return self.deletes == "ignore"


@dataclass(frozen=True)
class Definition:
    """`owner` names the cursor: an asset's key, or a consumer's name."""

    owner: str
    table: str
    sources: Mapping[str, SourceDefinition]
    strategy: Strategy
    lookups: Mapping[str, SourceDefinition] = field(default_factory=dict)
    takes_changes: frozenset[str] = frozenset()
    partition_by: Sequence[str] = ()
    table_properties: Mapping[str, str] = field(default_factory=dict)
    partition_expr: str | None = None
    is_partitioned_by_time: bool = False
    audits: Sequence[Audit] = ()
    fallback: str = "full_refresh"
    code_version: str | None = None
    linger_seconds: float = 0
    is_asset: bool = True

    def __post_init__(self) -> None:
        check_table_name(self.table)
        for text in self.partition_by:
            PartitionField.parse(self.table, text)
        if problem := self._problem():
            raise DefinitionError(f"{self.table}: {problem}")

    def _problem(self) -> str | None:
        strategy, kind = self.strategy, type(self.strategy).__name__
        if not isinstance(strategy, Strategy):
            return f"strategy is {strategy!r}. Give an instance, such as MergeRows(['id'])."
        tables = [source.table for source in (*self.sources.values(), *self.lookups.values())]
        audit_names = [audit.name for audit in self.audits]
        writes = self.audits or self.partition_expr or self.partition_by or self.table_properties
        rules = [
            (not self.sources, "sources is empty. Name at least one."),
            (
                strategy.takes_one_source and len(self.sources) > 1,
                f"{kind} takes exactly one source, as a join would miss changes on the other side. Move the "
                "others to lookups, or use RecomputeKeys on the join key.",
            ),
            (self.table in tables, "it reads its own target. Write to another table."),
            (
                bool(self.sources.keys() & self.lookups.keys()),
                "a source and a lookup have the same name. Rename one.",
            ),
            (
                strategy.recomputes and self.ignores_deletes,
                f"{kind} would replace history with what is left of it, so deletes='ignore' cannot hold. Use "
                "MergeAggregates, MergeRows or AppendRows.",
            ),
            (self.fallback not in ("full_refresh", "fail"), "fallback must be 'full_refresh' or 'fail'."),
            (len(set(audit_names)) < len(audit_names), "two audits have the same name. Rename one."),
            (self.linger_seconds < 0, "linger_seconds is negative. Use 0 not to linger."),
            (
                self.is_external and bool(writes),
                "under ExternalWrite the function does the writing, so audits, partitions, partition_by and "
                "table_properties would do nothing. Remove them.",
            ),
        ]
        return next((message for is_broken, message in rules if is_broken), None)

    @property
    def is_external(self) -> bool:
        return isinstance(self.strategy, ExternalWrite)

    @property
    def ignores_deletes(self) -> bool:
        return any(source.ignores_deletes for source in self.sources.values())

    @property
    def starts_late(self) -> bool:
        return any(source.start != "full" for source in self.sources.values())

    @property
    def is_partial(self) -> bool:
        """The target may hold more than its sources can rebuild."""
        return self.starts_late or self.ignores_deletes

    def fingerprint(self, time_zone: str | None) -> dict[str, str | None]:
        """All that decides the target's rows, apart from the data. Keys are as messages name them."""
        sources = sorted(self.sources.items())
        return {
            "strategy": self.strategy.describe(),
            "sources": ", ".join(
                f"{n}={s.table}@{s.branch}{' ignoring deletes' * s.ignores_deletes}" for n, s in sources
            ),
            "columns": json.dumps(
                {name: dict(s.columns) for name, s in sources if s.columns}, sort_keys=True
            ),
            "code_version": self.code_version,
            "session time zone": None if self.is_external else time_zone,
        }
