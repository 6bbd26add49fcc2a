"""The user's function, as a strategy calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import cast

from pyspark.sql import DataFrame, types as T

from dagster_ips.errors import StrategyError
from dagster_ips.query.read.repeatability import with_new_seeds
from dagster_ips.spark.rows import conform


class Scope(Enum):
    """What the slices of a call are taken from, which decides what a `Changes` parameter shows."""

    CHANGE = auto()
    WHOLE = auto()
    """The whole sources. `Changes` is as in a full refresh."""
    EMPTY = auto()
    """No rows. The call only finds the output's schema."""


def require_frame(table: str, result: object) -> DataFrame:
    if not isinstance(getattr(result, "schema", None), T.StructType):
        raise StrategyError(
            f"{table}: the function returned {type(result).__name__}, not a Spark DataFrame. "
            "Return one, or use ExternalWrite if it writes by itself."
        )
    return cast(DataFrame, result)


class Query:
    """Calls the function on slices of its sources. A source with no slice gets its added rows.

    The function may run Spark jobs of its own, so it is not called just to be analysed: `analyze` sees its
    first output. That raises if the output is unfit, and otherwise returns the types to cast outputs to.
    """

    def __init__(
        self,
        table: str,
        function: Callable[[Mapping[str, DataFrame], Scope], object],
        analyze: Callable[[DataFrame], T.StructType],
        *,
        keeps_seeds: bool,
    ) -> None:
        """Only the result that replaces the whole target may use the function's own seeds."""
        self._keeps_seeds = keeps_seeds
        self._table = table
        self._function = function
        self._analyze = analyze
        self._schema: T.StructType | None = None

    def __call__(self, slices: Mapping[str, DataFrame], scope: Scope = Scope.CHANGE) -> DataFrame:
        output = self.conformed(self._function(slices, scope))
        return output if self._keeps_seeds else with_new_seeds(output)

    def conformed(self, result: object) -> DataFrame:
        """An output of the function, however it was computed, in the types in which it is stored."""
        output = require_frame(self._table, result)
        if self._schema is None:
            self._schema = self._analyze(output)
        return conform(output, self._schema)
