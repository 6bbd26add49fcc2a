"""Measure how far back and ahead a window looks along a key by which it is ordered."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.periods import Period, shared_period, truncation
from dagster_ips.query.read.operators import Aggregate, Grouped, Operator, RowWise
from dagster_ips.query.read.stability import windows_in
from dagster_ips.spark.time_zone import is_utc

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

    def __bool__(self) -> bool:
        return bool(self.before or self.after)

    def __add__(self, other: Reach) -> Reach:
        """The reach of this window over the result of another."""
        return replace(self | other, before=self.before + other.before, after=self.after + other.after)

    def __or__(self, other: Reach) -> Reach:
        """The reach of two windows that do not use each other's result."""
        return Reach(
            max(self.before, other.before),
            max(self.after, other.after),
            self.is_exact and other.is_exact,
            self.only_ranks or other.only_ranks,
        )


def total_reach(steps: Iterable[tuple[Operator, Reach]]) -> Reach:
    """`steps` has the operators from a scan upwards, each with its own reach."""
    rows = Reach()
    columns: dict[int, Reach] = {}

    def widest(ids: Iterable[int]) -> Reach:
        return reduce(or_, (columns[i] for i in ids if i in columns), rows)

    for node, own in steps:
        if node.name == "Window":
            columns |= dict.fromkeys(node.ids - node.children[0].ids, own + widest(node.references))
        elif isinstance(node, RowWise) and node.name == "Project" and columns:
            columns |= {i: widest(each.references) for i, each in node.definitions.items()}
        else:
            rows = widest(columns)
    return widest(columns)


def is_ordered_window(node: Operator) -> bool:
    return node.name == "Window" and not node.java.orderSpec().isEmpty()


def window_reach(node: Operator, key: Expression, grain: Period | None) -> Reach | None:
    """`None` unless the operator is a window whose order or partition bounds the key's values in a frame.

    Rows in one `grain` are no distance apart.
    """
    if node.name != "Window" or not isinstance(node, Grouped) or not key.references <= node.children[0].ids:
        return None
    key, base = _before_projections(node.children[0], key)
    partition = [_before_projections(node.children[0], each)[0] for each in node.keys[0]]
    time, own = truncation(key)
    shared = shared_period(partition, time)
    if key.type_name == "timestamp" and not is_utc(node.catalyst.spark):
        grain = None  # Grains are in UTC, and the query's periods are local.
    if shared and (shared.lies_within(own) or shared.lies_within(grain)):
        return Reach()
    row = _least_step(partition, base, key)
    reach = _along_order(node, key, time, row) if is_ordered_window(node) else None
    if shared:
        span = shared.longest - (MICROS_PER_DAY if time.type_name == "date" else 1)
        reach = Reach(span, span) if reach is None else reach
        reach = replace(reach, before=min(reach.before, span), after=min(reach.after, span))
    if reach and own and not own.lies_within(grain):
        return replace(reach, before=own.between_starts(reach.before), after=own.between_starts(reach.after))
    return reach


def _along_order(node: Operator, key: Expression, time: Expression, row: int) -> Reach | None:
    """`None` unless the window is ordered by the key, or by the time that the key truncates."""
    first = node.java.orderSpec().head()
    order, unit = _counted(_before_projections(node.children[0], Expression(first.child()))[0])
    if not (order.is_same(key) or order.is_same(time)):
        return None
    windows = windows_in(node.catalyst, node.java)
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


def _least_step(partition: Iterable[Expression], base: Operator, key: Expression) -> int:
    """How far apart two rows of a partition are at least: a day, where an aggregate gives one for each."""
    known = {key.id, *(each.id for each in partition)}
    if isinstance(base, Aggregate) and {column.id for column in base.groups} <= known:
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
