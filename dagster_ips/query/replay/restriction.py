"""A filter on an operator's rows by a set of keys, which moves down the plan until it reaches the scans."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame

from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import Grouped, Join, Operator
from dagster_ips.spark import sql
from dagster_ips.spark.keys import KeySet
from dagster_ips.spark.pruning import NO_FILTER, Filter, filter_for

_INTEGERS = ("byte", "short", "integer", "long")
_PLAIN_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+", re.ASCII)


@dataclass(frozen=True)
class Restriction:
    """The rows in which the expressions give one of the keys."""

    expressions: Sequence[Expression]
    keys: KeySet
    ends_with_range: bool = False
    """The last expression need only lie in the range of its column of `keys`."""

    def widened(self, below: int, above: int) -> Restriction:
        """With the last expression as a range that reaches this much further."""
        *others, last = self.keys.ranges
        spans = tuple(
            (None if a is None else a - below, None if b is None else b + above) for a, b in last.intervals
        )
        wide = ChangeRange(spans, last.has_nulls).at_most(sql.MAX_INTERVALS)
        return Restriction(self.expressions, replace(self.keys, ranges=(*others, wide)), ends_with_range=True)

    def by_range(self, values: ChangeRange) -> Restriction:
        """By a range of the last expression alone."""
        keys = replace(self.keys.columns([len(self.expressions) - 1]), ranges=(values,))
        return Restriction(self.expressions[-1:], keys, ends_with_range=True)

    def only(self, expressions: Mapping[int, Expression]) -> Restriction | None:
        """By some of the keys' columns alone, each with a new expression."""
        if not expressions:
            return None
        has_range = self.ends_with_range and len(self.expressions) - 1 in expressions
        return Restriction(list(expressions.values()), self.keys.columns(list(expressions)), has_range)

    def push_down(self, node: Operator, child: int) -> tuple[Restriction | None, bool]:
        """The restriction on a child, and whether that leaves nothing to filter above the operator."""
        pushed = {i: e for i, each in enumerate(self.expressions) if (e := node.push_down(each, child))}
        last = len(self.expressions) - 1
        frame = node.frame if isinstance(node, Grouped) else None
        if (
            frame
            and self.ends_with_range
            and last not in pushed
            and self.expressions[last].id == frame.order.id
        ):
            both = self.only({**pushed, last: frame.order})
            return both and both.widened(frame.below, frame.above), False
        if isinstance(node, Join) and node.how in ("left", "right") and child != node.outer_side:
            # A row that the join fills with NULLs cannot have one of these keys.
            ids, ranges = node.children[child].ids, self.keys.ranges
            return self.only(
                {i: e for i, e in enumerate(self.expressions) if e.id in ids and not ranges[i].has_nulls}
            ), False
        return self.only(pushed), len(pushed) == len(self.expressions)

    def across(self, join: Join, side: int) -> Restriction | None:
        """The same keys on a join's other side, if they narrow it as well as this side's rows would."""
        pairs = list(zip(join.keys[side], join.keys[1 - side], strict=True))
        same = {i: other for i, e in enumerate(self.expressions) for key, other in pairs if key.is_same(e)}
        return self.only(same) if len(same) >= min(len(pairs), len(self.expressions)) else None

    def apply(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """`columns` has the SQL that gives each expression's value in these rows."""
        if not self.ends_with_range:
            return self.keys.semi_join(rows, columns)
        rows = rows.where(sql.exactly_within(columns[-1], self.keys.types[-1], self.keys.ranges[-1]))
        exact = range(len(columns) - 1)
        return self.keys.columns(exact).semi_join(rows, columns[:-1]) if exact else rows

    def scan_filter(self, table: TableState | None, names: Mapping[int, str]) -> Filter:
        """A predicate that lets Iceberg skip files. `names` has the table's columns by id."""
        filters = []
        for expression, kind, values in zip(self.expressions, self.keys.types, self.keys.ranges, strict=True):
            if (in_time := _as_time(expression, values)) is not None:
                expression, kind, values = in_time
            if table and (text := pruning_text(expression, names)):
                filters.append(filter_for(self.keys.rows.sparkSession, table, text, kind, values))
        # One with no bounds skips nothing, and could fail on rows that the query filters out.
        return Filter.all_of(each for each in filters if each.bounds) if filters else NO_FILTER


def _as_time(expression: Expression, values: ChangeRange) -> tuple[Expression, str, ChangeRange] | None:
    """A count of days or seconds, by which a DataFrame's range frame is ordered, as a range of its time."""
    if expression.kind == "UnixDate":
        return expression.children[0], "date", values
    if expression.kind == "Cast" and (expression.children[0].type_name, expression.type_name) == (
        "timestamp",
        "long",
    ):
        spans = (
            (None if a is None else a * 10**6, None if b is None else (b + 1) * 10**6)
            for a, b in values.intervals
        )
        return expression.children[0], "timestamptz", ChangeRange(tuple(spans), values.has_nulls)
    return None


def pruning_text(expression: Expression, names: Mapping[int, str]) -> str | None:
    """SQL for a column, or for one of the functions of a column that `filter_for` can turn into bounds."""
    if expression.id is not None:
        return sql.quote(names[expression.id])
    kind, arguments = expression.kind, expression.children
    if kind == "GetStructField":
        inner = pruning_text(arguments[0], names)
        name = arguments[0].java.dataType().apply(expression.java.ordinal()).name()
        path = f"{(inner or '').strip('`')}.{name}"
        is_plain = arguments[0].id is None or "." not in names[arguments[0].id]
        return path if is_plain and "." not in name and _PLAIN_PATH.fullmatch(path) else None
    if kind == "Cast":
        given, wanted = arguments[0].type_name, expression.type_name
        inner = pruning_text(arguments[0], names)
        if given in _INTEGERS and wanted == "long":
            return inner
        return (
            f"CAST({inner} AS DATE)" if inner and wanted == "date" and given.startswith("timestamp") else None
        )
    if kind not in ("Year", "TruncDate", "TruncTimestamp"):
        return None
    time = arguments[-1 if kind == "TruncTimestamp" else 0]
    if time.kind == "Cast" and time.children[0].type_name in ("date", "timestamp", "timestamp_ntz"):
        (time,) = time.children  # Spark added it, and would add it again.
    unit = arguments[0 if kind == "TruncTimestamp" else -1]
    if time.id is None or (kind != "Year" and unit.kind != "Literal"):
        return None
    column = sql.quote(names[time.id])
    if kind == "Year":
        return f"year({column})"
    text = sql.text(unit.java.toString())
    return f"date_trunc({text}, {column})" if kind == "TruncTimestamp" else f"trunc({column}, {text})"
