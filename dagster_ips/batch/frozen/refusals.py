"""Refuse a `frozen` condition that cannot work, and a batch that would erase history."""

from __future__ import annotations

from collections.abc import Sequence

from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.frozen.edit_rows import EditRows
from dagster_ips.batch.frozen.periods import by_period, periods_of
from dagster_ips.batch.frozen.region import Region, describe
from dagster_ips.engine.strategies.merge_aggregates import MergeAggregates
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.spark.delta import with_weight


def require_stable_columns(definition: Definition, used: Sequence[str], query: QueryFingerprint) -> None:
    """Raise unless the columns that the condition uses keep their values when a row is computed again."""
    problem, strategy = None, definition.strategy
    if volatile := [name for name in used if name in query.volatile_columns]:
        problem = f"{volatile[0]} has another value each time that a row is computed"
    elif query.by_declaration and isinstance(strategy, MergeAggregates):
        others = [name for name in used if name.lower() not in map(str.lower, strategy.keys)]
        problem = f"{others[0]} is not a key of {strategy.describe()}" if others else None
    if problem:
        raise StrategyError(
            f"{definition.table}: frozen={definition.frozen!r} cannot work, as {problem}. Nothing was "
            "changed. Freeze rows by a column that stays the same, such as the day of the event."
        )


def require_sources_reach_boundary(definition: Definition, rows: EditRows, region: Region) -> None:
    """An adopted table must not lose the rows between its boundary and the sources' oldest row."""
    if definition.may_discard_history or (definition.output and definition.output.existing_rows != "refuse"):
        return
    ((first,),) = rows.added.selectExpr(f"min({region.period()})").collect()
    older = "true" if first is None else f"NOT {region.from_period(first)}"
    erased = by_period(with_weight(rows.stored.where(region.live).where(older), -1), region.period())
    if erased:
        periods = describe(periods_of(erased), region.column, region.type_name)
        raise FallbackError(
            f"{definition.table}: its rows for {periods} are not frozen, and are older than any row that "
            "the sources give, so the first run would erase them. "
            "Nothing was changed. Make frozen cover those rows. With the run tag "
            f"{DISCARD_HISTORY_TAG}={definition.table}, they are removed."
        )


def require_history_kept(
    definition: Definition, erased: ChangeRange, region: Region, action: str, remedy: str
) -> None:
    """Raise if `action` would erase history in any period, unless the run allows that."""
    if not (erased.is_empty or definition.may_discard_history):
        raise FallbackError(
            f"{definition.table}: its sources may have lost rows that the frozen rows of "
            f"{describe(erased, region.column, region.type_name)} reflect, so {action} would erase "
            f"history. Nothing was changed. {remedy}. With the run tag {DISCARD_HISTORY_TAG}="
            f"{definition.table}, those rows are replaced by what the sources now give."
        )
