"""The base class of all strategies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch, BatchSource
from dagster_ips.engine.columns import require_same_type
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.writers.base import Writer


@dataclass(frozen=True)
class Strategy:
    """What the target is beyond the function's result, and how to maintain it if its query cannot be read.

    A subclass's name and fields are part of the stored fingerprint.
    """

    takes_one_source: ClassVar[bool] = False

    def arguments(self) -> dict[str, Any]:
        """The fields that differ from their defaults, so that adding a field changes no fingerprint."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}

    def describe(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.arguments().items())})"

    @property
    def recomputed_by(self) -> Sequence[str]:
        """The columns by which stored rows are replaced with rows from the whole sources, if they are."""
        return ()

    @property
    def range_column(self) -> str | None:
        """A column whose change range is reported without being asked for."""
        return None

    @property
    def needs_watermark(self) -> bool:
        return False

    @property
    def state_role(self) -> str | None:
        """What the strategy keeps in a state table, if anything. The table has the target's columns."""
        return None

    def with_own_columns(self, table: str, output: DataFrame) -> DataFrame:
        """The function's output, and any columns that the strategy adds. The engine sees only this."""
        return output

    def check(self, table: str, output: DataFrame) -> None:
        """Raise `StrategyError` if the output lacks what this strategy needs."""

    def check_sources(self, table: str, sources: Sequence[BatchSource], output: DataFrame) -> None:
        """Raise `StrategyError` if the sources cannot be sliced as this strategy declares."""
        for column in self.recomputed_by:
            require_same_type(table, sources, output, column)

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        """The writer of this kind of target."""
        return Writer(batch, query)
