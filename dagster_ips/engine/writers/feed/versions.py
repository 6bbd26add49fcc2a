"""Turn each key's events into its versions: the rows of a type 2 slowly changing dimension."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pyspark.sql import Column, DataFrame, functions as F

from dagster_ips.errors import StrategyError
from dagster_ips.spark import sql
from dagster_ips.spark.types import tie_order

VALID_FROM, VALID_TO = "valid_from", "valid_to"
_NEXT, _STORED_END = "_ips_next", "_ips_stored_end"


def _sequence(sequence_by: Sequence[str]) -> str:
    names = sql.quoted(sequence_by)
    return names[0] if len(names) == 1 else f"struct({', '.join(names)})"


def with_validity(table: str, output: DataFrame, sequence_by: Sequence[str]) -> DataFrame:
    """Each event as a version that has no end yet."""
    sequence, given = _sequence(sequence_by), {name.lower() for name in output.columns}
    added = {VALID_FROM: sequence, VALID_TO: f"IF(false, {sequence}, NULL)"}
    if [name.lower() for name in sequence_by] == [VALID_FROM]:
        del added[VALID_FROM]
    if taken := sorted(given & added.keys()):
        raise StrategyError(
            f"{table}: ApplyChanges(history=True) adds the columns {taken}, and the function returns them "
            "too. Rename or drop them in the function."
        )
    return output.selectExpr("*", *(f"{value} AS {name}" for name, value in added.items()))


def versions(
    events: DataFrame,
    keys: Sequence[str],
    is_delete: Column,
    volatile: Collection[str],
    *,
    has_ends: bool = False,
) -> DataFrame:
    """One row for each event other than a delete, valid until the key's next event. Tied events give one row.

    With `has_ends`, the events include stored versions. Their `valid_to` is respected even if the delete that
    set it is unknown, as in an adopted table.
    """
    content, loaded = tie_order(events.drop(VALID_TO).schema, volatile)
    order = [VALID_FROM, *content, *(f"{each} DESC" for each in loaded)]
    window = f"PARTITION BY {', '.join(sql.quoted(keys))} ORDER BY {', '.join(order)}"
    position = sql.struct([VALID_FROM])  # A struct, so that a NULL sequence differs from no next event.
    marks, end = [f"lead({position}) OVER ({window}) AS {_NEXT}"], f"{_NEXT}.f0"
    if has_ends:
        marks.append(f"max({VALID_TO}) OVER ({window} ROWS UNBOUNDED PRECEDING) AS {_STORED_END}")
        end = f"least({end}, IF({_STORED_END} <= {VALID_FROM}, NULL, {_STORED_END}))"
    winners = events.selectExpr("*", *marks).where(f"NOT ({_NEXT} <=> {position})").where(~is_delete)
    return winners.withColumn(VALID_TO, F.expr(end)).drop(_NEXT, _STORED_END)
