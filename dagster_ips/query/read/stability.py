"""Tell which aggregates and windows give the same result whatever the order of their rows."""

from __future__ import annotations

from collections.abc import Iterable

from dagster_ips.iceberg.ranges import MICROS_PER_DAY
from dagster_ips.jvm.catalyst import Catalyst, Column, Expression, Java, function_of, items
from dagster_ips.query.read.operators import Frame, Operator, RowWise
from dagster_ips.spark.time_zone import is_utc
from dagster_ips.spark.types import has_floats, iceberg_type, is_collated

_EXACT_AGGREGATES = {"Count", "Min", "Max", "Sum", "BitAndAgg", "BitOrAgg", "BitXorAgg", "Percentile"}
_RANKS = {"Rank", "DenseRank", "PercentRank", "CumeDist"}


def aggregate_instability(measure: Expression) -> str | None:
    """The aggregate function's name, or `None` if its result is known not to depend on row order."""
    function = function_of(measure)
    types = [argument.type for argument in function.children]
    is_exact = not any(has_floats(each) or is_collated(each) for each in types)
    # Spark sums a decimal's average as decimals, and any other as doubles.
    is_decimal_average = function.kind == "Average" and iceberg_type(types[0]).startswith("decimal")
    if function.kind == "Count" or is_decimal_average or (function.kind in _EXACT_AGGREGATES and is_exact):
        return None
    return function.function_name


def window_instability(window: Expression) -> str | None:
    function, frame = window.children[0], window.java.windowSpec().frameSpecification()
    if function.kind in _RANKS:
        return None
    # A ROWS frame can end among tied rows, whose order is arbitrary.
    if function.kind != "AggregateExpression" or not (_is_range(frame) or frame.isUnbounded()):
        return function_of(function).function_name
    return aggregate_instability(function)


def windows_in(catalyst: Catalyst, node: Java) -> list[Expression]:
    return [Expression(each) for each in catalyst.find(node.windowExpressions(), "WindowExpression")]


def bounded_frame(
    catalyst: Catalyst, node: Java, windows: Iterable[Expression], columns: Iterable[Column]
) -> Frame | None:
    """How far a Window's frames reach, if each is a range with two finite ends."""
    orders = items(node.orderSpec())
    order_id = Expression(orders[0].child()).id if len(orders) == 1 else None
    order = next((column for column in columns if column.id == order_id), None)
    if order is None:
        return None
    offsets = [0]
    for window in windows:
        frame = window.java.windowSpec().frameSpecification()
        if not _is_range(frame):
            return None
        for end in (frame.lower(), frame.upper()):
            offset = _offset(Expression(end), iceberg_type(order.type))
            if offset is None:
                return None
            offsets.append(offset if orders[0].isAscending() else -offset)
    # Daylight saving time makes a calendar day longer or shorter than 24 hours.
    slack = MICROS_PER_DAY if iceberg_type(order.type) == "timestamptz" and not is_utc(catalyst.spark) else 0
    return Frame(order, below=slack - min(offsets), above=slack + max(offsets))


def by_time(frame: Frame | None, below: Operator) -> Frame | None:
    """Convert a frame over a number of days or seconds into a frame over the date or timestamp itself.

    The DataFrame API's `rangeBetween` takes only numbers, so users order by `unix_date` or a cast.
    """
    count = below.definitions.get(frame.order.id) if frame and isinstance(below, RowWise) else None
    if frame is None or count is None or count.kind not in ("UnixDate", "Cast"):
        return frame
    time = next((column for column in below.output if column.id == count.children[0].id), None)
    if time and count.kind == "UnixDate":
        return Frame(time, frame.below, frame.above)
    if time and (iceberg_type(time.type), iceberg_type(frame.order.type)) == ("timestamptz", "long"):
        return Frame(time, (frame.below + 1) * 10**6, (frame.above + 1) * 10**6)
    return frame


def _is_range(frame: Java) -> bool:
    return bool(frame.frameType().sql() == "RANGE")


def _offset(end: Expression, order_type: str) -> int | None:
    if end.kind.startswith("CurrentRow"):
        return 0 if order_type in ("int", "long", "date", "timestamp", "timestamptz") else None
    if end.kind != "Literal" or type(value := end.java.value()) is not int:
        return None
    unit = str(end.java.dataType().getClass().getSimpleName())
    if unit == "DayTimeIntervalType":
        if order_type == "date":
            return value // MICROS_PER_DAY if value % MICROS_PER_DAY == 0 else None
        return value if order_type in ("timestamp", "timestamptz") else None
    is_integer = unit in ("ByteType$", "ShortType$", "IntegerType$", "LongType$")
    return value if is_integer and order_type in ("int", "long", "date") else None
