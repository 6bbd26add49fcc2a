"""The periods of the calendar to which an expression truncates a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from dagster_ips.iceberg.ranges import MICROS_PER_DAY, MICROS_PER_HOUR
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.spark.pruning import UNITS

_DAYS = {"day": (1, 1), "week": (7, 7), "month": (28, 31), "quarter": (90, 92), "year": (365, 366)}
_NESTED = ["hour", "day", "month", "quarter", "year"]
_FORMATS = {"yyyy-MM-dd": "day", "yyyyMMdd": "day", "yyyy-MM": "month", "yyyyMM": "month"}


@dataclass(frozen=True)
class Period:
    name: str

    @property
    def shortest(self) -> int:
        """In microseconds."""
        return MICROS_PER_HOUR if self.name == "hour" else _DAYS[self.name][0] * MICROS_PER_DAY

    @property
    def longest(self) -> int:
        return MICROS_PER_HOUR if self.name == "hour" else _DAYS[self.name][1] * MICROS_PER_DAY

    def lies_within(self, other: Period | None) -> bool:
        """Whether each of these periods lies in one of the others. A week straddles months."""
        if other is None or "week" in (self.name, other.name):
            return other is not None and self.name in ("hour", "day", other.name)
        return _NESTED.index(self.name) <= _NESTED.index(other.name)

    def between_starts(self, distance: float) -> float:
        """How far apart the starts of the periods can be in which two times at this distance lie."""
        return distance if distance == math.inf else math.ceil(distance / self.shortest) * self.longest


def truncation(expression: Expression) -> tuple[Expression, Period | None]:
    """The time in an expression, and the period whose start the expression gives, if it is no more."""
    kind, children = expression.kind, expression.children
    if kind == "Cast" and {expression.type_name, children[0].type_name} <= {
        "date",
        "timestamp",
        "timestamp_ntz",
    }:
        time, period = truncation(children[0])
        is_day = expression.type_name == "date" and (period is None or period.name == "hour")
        return time, Period("day") if is_day else period
    if kind in ("TruncDate", "TruncTimestamp"):
        given, unit = children if kind == "TruncDate" else children[::-1]
        time, inner = truncation(given)
        name = UNITS.get(str(unit.java.toString()).lower()) if unit.kind == "Literal" else None
        if name and (inner is None or inner.lies_within(Period(name))):
            return time, Period(name)
    return expression, None


def shared_period(keys: Iterable[Expression], time: Expression) -> Period | None:
    """The shortest period of a time that rows with equal keys must share."""
    names, fields = [], set()
    for key in keys:
        base, period = truncation(key)
        if period and base.is_same(time):
            names.append(period.name)
        elif key.children and truncation(key.children[0])[0].is_same(time):
            fields.add(key.kind)
            if key.kind == "DateFormatClass" and (name := _FORMATS.get(key.children[1].java.toString())):
                names.append(name)
    if "Year" in fields:
        names.append("month" if "Month" in fields else "quarter" if "Quarter" in fields else "year")
    return min(map(Period, names), key=lambda period: period.longest, default=None)
