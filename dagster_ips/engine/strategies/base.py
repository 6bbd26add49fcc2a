"""The base class of all strategies."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.inputs.function_input import note_partition_scan
from dagster_ips.query.findings import Findings
from dagster_ips.query.query import Scope
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pushdown_barrier import safe_to_filter

MERGE_ON_READ = {"write.merge.mode": "merge-on-read", "write.delete.granularity": "partition"}

_S = TypeVar("_S", bound="Strategy")


@dataclass(frozen=True)
class Strategy:
    """How a function's result is kept up to date. A subclass's fields are part of the fingerprint."""

    takes_one_source: ClassVar[bool] = False
    recomputes: ClassVar[bool] = False
    """Whether stored rows are replaced with rows computed from the whole source."""
    table_properties: ClassVar[Mapping[str, str]] = {}
    """Defaults for a new target."""
    volatile_columns: ClassVar[frozenset[str]] = frozenset()
    """In lower case, the output's columns that differ in each call. `with_volatile_columns` sets them."""

    def arguments(self) -> dict[str, Any]:
        """The fields that differ from their defaults, so that adding a field changes no fingerprint."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}

    def describe(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.arguments().items())})"

    @property
    def range_column(self) -> str | None:
        """A column whose change range is reported without being asked for."""
        return None

    @property
    def needs_watermark(self) -> bool:
        return False

    @property
    def row_keys(self) -> Sequence[str]:
        """Columns under which the target has one row at most."""
        return ()

    @property
    def state_role(self) -> str | None:
        """What the strategy keeps in a state table, if anything. The table has the target's columns."""
        return None

    @property
    def breaks_ties(self) -> bool:
        """Whether the rows' content can decide which of them the target keeps."""
        return False

    def with_volatile_columns(self: _S, names: Iterable[str]) -> _S:
        """A copy that lets no such column, like the time of loading, decide a tie."""
        told = copy.copy(self)
        object.__setattr__(told, "volatile_columns", frozenset(map(str.lower, names)))
        return told

    def with_own_columns(self, table: str, output: DataFrame) -> DataFrame:
        """The function's output, and any columns that the strategy adds. All other methods get this."""
        return output

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        """Raise `StrategyError` if the output or the sources lack what this strategy needs."""

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        """Whether `increment` gives this query's rows for every history. The output has passed `check`."""
        return Findings(doubts=[f"{type(self).__name__} has no check"])

    def as_query(self, output: DataFrame) -> DataFrame:
        """`finish` as a step of the query, for the derived plan to maintain where the strategy cannot."""
        return output

    def increment(self, batch: Batch) -> Edit:
        """The edit that applies the sources' change to the target. May raise `NeedsFallback`."""
        raise NotImplementedError

    def finish(self, batch: Batch, output: DataFrame) -> DataFrame:
        """What the target holds, given the function's output over the whole sources."""
        return output

    def whole(self, batch: Batch) -> DataFrame:
        """The rows of a full refresh."""
        return self.finish(batch, batch.query({s.name: s.new for s in batch.sources}, Scope.WHOLE))

    def full_refresh(self, batch: Batch) -> Edit:
        return Edit(add=self.whole(batch), is_materialized=False, replaces_all=True)

    def within(self, batch: Batch, expression: str, partitions: Partitions) -> DataFrame:
        """The rows of a full refresh in some partitions. Spark pushes the condition into the scans."""
        result = safe_to_filter(self.whole(batch))
        note_partition_scan(batch, result, expression, partitions)
        return result.where(partitions.condition(result, expression))
