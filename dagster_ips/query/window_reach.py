"""Measure how far back and ahead a window looks along a key by which it is ordered."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.query.catalyst import Expression, items
from dagster_ips.query.operators import Aggregate, Grouped, Operator, RowWise
from dagster_ips.query.stability import windows_in

_SECOND = 10**6
_COUNTS_OF_TIME = {
    **dict.fromkeys(("UnixDate", "DateDiff"), MICROS_PER_DAY),
    **dict.fromkeys(("UnixSeconds", "UnixTimestamp", "ToUnixTimestamp"), _SECOND),
    "UnixMillis": 1000,
    "UnixMicros": 1,
}
_OF_WHOLE_PARTITION = {"PercentRank", "CumeDist", "NTile"}
_RANKS = {"RowNumber", "Rank", "DenseRank"}


@dataclass(frozen=True)
class Reach:
    """In microseconds, or in the key's own units if that is an integer."""

    before: float = 0
    after: float = 0
    is_exact: bool = True
    """Otherwise it is the least that the data may need, as for a frame of rows."""
    only_ranks: bool = False

    def __add__(self, other: Reach | None) -> Reach:
        """The reach of this window over the result of another."""
        if other is None:
            return self
        return Reach(
            self.before + other.before,
            self.after + other.after,
            self.is_exact and other.is_exact,
            self.only_ranks or other.only_ranks,
        )


def is_ordered_window(node: Operator) -> bool:
    return node.name == "Window" and not node.java.orderSpec().isEmpty()


def window_reach(node: Operator, key: Expression) -> Reach | None:
    """`None` unless the operator is a window that is ordered by the key, or by the time that it truncates."""
    if not is_ordered_window(node) or not key.references <= node.children[0].ids:
        return None
    first = node.java.orderSpec().head()
    order, base = _before_projections(node.children[0], Expression(first.child()))
    key, _ = _before_projections(node.children[0], key)
    order, unit = _counted(order)
    if not (order.is_same(key) or order.is_same(_untruncated(key))):
        return None
    row = _least_step(node, base, key)
    windows = [w for each in items(node.java.windowExpressions()) for w in windows_in(Expression(each))]
    ends: list[tuple[float, bool]] = [(0, True)]
    for window in windows:
        frame = window.java.windowSpec().frameSpecification()
        if window.children[0].kind in _OF_WHOLE_PARTITION:
            ends += [(-math.inf, True), (math.inf, True)]
        is_range = frame.frameType().sql() == "RANGE"
        ends += (
            _offset(Expression(end), unit, None if is_range else row)
            for end in (frame.lower(), frame.upper())
        )
    offsets = [offset if first.isAscending() else -offset for offset, _ in ends]
    only_ranks = all(window.children[0].kind in _RANKS for window in windows)
    return Reach(-min(offsets), max(offsets), all(is_exact for _, is_exact in ends), only_ranks)


def _before_projections(node: Operator, expression: Expression) -> tuple[Expression, Operator]:
    """The expression over the first operator on the way down that is no projection, filter or window."""
    while node.name in ("Project", "Filter", "Window"):
        if isinstance(node, RowWise):
            expression = node.catalyst.substitute(expression, node.definitions)
        (node,) = node.children
    return expression, node


def _counted(order: Expression) -> tuple[Expression, int]:
    """What an order counts, and the size of 1 in its frames. A DataFrame's frames need a number."""
    unit = MICROS_PER_DAY if order.type_name == "date" else 1
    while order.children and not any(other.references for other in order.children[1:]):
        kinds = order.children[0].type_name, order.type_name
        if order.kind in _COUNTS_OF_TIME:
            unit = _COUNTS_OF_TIME[order.kind]
        elif order.kind == "Cast" and kinds[0] == "timestamp" and kinds[1] in ("integer", "long"):
            unit = _SECOND
        elif order.kind != "Cast" or kinds not in (("date", "timestamp"), ("integer", "long")):
            break
        order = order.children[0]
    return order, unit


def _untruncated(key: Expression) -> Expression:
    if key.kind == "TruncTimestamp":
        return key.children[-1]
    is_date_of = key.kind == "Cast" and key.type_name == "date"
    return _untruncated(key.children[0]) if is_date_of or key.kind == "TruncDate" else key


def _least_step(window: Operator, base: Operator, key: Expression) -> int:
    """How far apart two rows of a partition are at least: a day, where an aggregate gives one for each."""
    assert isinstance(window, Grouped)
    partition = {_before_projections(window.children[0], each)[0].id for each in window.keys[0]}
    if isinstance(base, Aggregate) and {column.id for column in base.groups} <= {*partition, key.id}:
        return MICROS_PER_DAY if key.type_name == "date" else 1
    return 0


def _offset(end: Expression, unit: int, row: int | None) -> tuple[float, bool]:
    """A frame's end, and whether that is exact. `row` is the least step, for a frame of rows."""
    if end.kind.startswith(("CurrentRow", "Unbounded")):
        return (0 if "Current" in end.kind else -math.inf if "Preceding" in end.kind else math.inf), True
    value = end.java.eval(None)
    if type(value) is not int:
        return (-1 if str(value).lstrip().startswith("-") else 1), False
    if row is not None:
        return value * row or math.copysign(bool(value), value), not value
    kind = str(end.java.dataType().getClass().getSimpleName())
    if kind == "YearMonthIntervalType":
        return value * 28 * MICROS_PER_DAY, False
    return value * (1 if kind == "DayTimeIntervalType" else unit), True
