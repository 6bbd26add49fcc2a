"""What a call of the user's function is given, and what it must return."""

from __future__ import annotations

from enum import Enum, auto
from typing import cast

from pyspark.sql import DataFrame, types as T

from dagster_ips.errors import StrategyError


class Scope(Enum):
    """Which rows of the sources a call gets. It decides what a `Changes` parameter shows."""

    CHANGE = auto()
    """The rows that one batch needs."""
    WHOLE = auto()
    """Rows from the whole sources. `Changes` looks as it does in a full refresh."""
    EMPTY = auto()
    """No rows. The call only finds the output's schema."""


def require_frame(table: str, result: object) -> DataFrame:
    if not isinstance(getattr(result, "schema", None), T.StructType):
        kind = type(result)
        package = "" if kind.__module__ == "builtins" else f"{kind.__module__.partition('.')[0]}."
        raise StrategyError(
            f"{table}: the function returned {package}{kind.__name__}, not a Spark DataFrame. "
            "Return one, or use ExternalWrite if it writes by itself."
        )
    return cast(DataFrame, result)
