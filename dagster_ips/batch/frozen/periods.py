"""Count the rows that a change adds and removes in each period."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.iceberg.ranges import ChangeRange, Interval
from dagster_ips.spark.delta import WEIGHT

_MAX_PERIODS = 10_000


@dataclass(frozen=True)
class PeriodChange:
    span: Interval
    """One period, or all of them if there are too many to list."""
    added: int
    removed: int
    shrinks: bool

    def overlaps(self, periods: ChangeRange) -> bool:
        return periods.overlaps(ChangeRange((self.span,)))


def by_period(weighted: DataFrame, period: str) -> list[PeriodChange]:
    sums = f"sum(greatest({WEIGHT}, 0)) AS added", f"sum(greatest(-{WEIGHT}, 0)) AS removed"
    counts = weighted.groupBy(F.expr(f"{period} AS _ips_period")).agg(*map(F.expr, sums))
    each = "_ips_period", "_ips_period", "added", "removed", "removed > added"
    found = counts.selectExpr(*each).limit(_MAX_PERIODS + 1).collect()
    if len(found) > _MAX_PERIODS:
        totals = (
            f"{how}({value})"
            for how, value in zip(("min", "max", "sum", "sum", "bool_or"), each, strict=True)
        )
        found = counts.selectExpr(*totals).collect()
    return [PeriodChange((first, last), *counted) for first, last, *counted in found]


def periods_of(changes: Iterable[PeriodChange]) -> ChangeRange:
    return ChangeRange(tuple(change.span for change in changes))


def erased_periods(changes: Iterable[PeriodChange], lost: ChangeRange) -> ChangeRange:
    """The periods that would shrink, and the `lost` periods in which any stored row would be replaced."""
    return periods_of(each for each in changes if each.shrinks or (each.removed and each.overlaps(lost)))
