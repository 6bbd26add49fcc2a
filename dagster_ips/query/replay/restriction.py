"""A filter on an operator's rows by a set of keys, which moves down the plan until it reaches the scans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession

from dagster_ips.iceberg.ranges import ChangeRange, map_bounds
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import Grouped, Join, Operator
from dagster_ips.spark import sql
from dagster_ips.spark.keys import KeySet
from dagster_ips.spark.pruning import NO_FILTER, ColumnExpression, Filter, column_filter
from dagster_ips.spark.tuning import Tuning

_INTEGERS = ("byte", "short", "integer", "long")


@dataclass(frozen=True)
class Restriction:
    """A filter that keeps the rows in which the expressions equal one of the keys."""

    expressions: Sequence[Expression]
    keys: KeySet
    ends_with_range: bool = False
    """Whether the last expression need only lie in its key column's range, and not equal a key."""

    def widened(self, below: int, above: int) -> Restriction:
        """Match the last expression by range, extended by `below` and `above` for a window's frame."""
        *others, last = self.keys.ranges
        wide = map_bounds(last, lambda a: a - below, lambda b: b + above).at_most(sql.MAX_INTERVALS)
        return Restriction(self.expressions, replace(self.keys, ranges=(*others, wide)), ends_with_range=True)

    @classmethod
    def to_range(
        cls, expression: Expression, type_name: str, values: ChangeRange, spark: SparkSession, tuning: Tuning
    ) -> Restriction:
        """The rows in which one expression lies in a range. The `KeySet` only carries that range."""
        keys = KeySet(spark.range(0), 1, (type_name,), (values,), groups=(), width=0, tuning=tuning)
        return cls([expression], keys, ends_with_range=True)

    def only(self, expressions: Mapping[int, Expression]) -> Restriction | None:
        """A restriction on only some key columns.

        `expressions` maps each one's position to its new expression.
        """
        if not expressions:
            return None
        has_range = self.ends_with_range and len(self.expressions) - 1 in expressions
        return Restriction(list(expressions.values()), self.keys.columns(list(expressions)), has_range)

    def push_down(self, node: Operator, child: int) -> tuple[Restriction | None, bool]:
        """The restriction for a child, and whether it is exact, so that no filter is needed above it."""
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
        """The restriction moved to the join's other side by the join keys, unless it is less selective."""
        pairs = list(zip(join.keys[side], join.keys[1 - side], strict=True))
        same = {i: other for i, e in enumerate(self.expressions) for key, other in pairs if key.is_same(e)}
        return self.only(same) if len(same) >= min(len(pairs), len(self.expressions)) else None

    def apply(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """Filter the rows. `columns` has the SQL for each of the expressions."""
        if not self.ends_with_range:
            return self.keys.semi_join(rows, columns)
        rows = rows.where(sql.exactly_within(columns[-1], self.keys.types[-1], self.keys.ranges[-1]))
        exact = range(len(columns) - 1)
        return self.keys.columns(exact).semi_join(rows, columns[:-1]) if exact else rows

    def scan_filter(self, table: TableState | None, names: Mapping[int, str]) -> Filter:
        """A predicate that lets Iceberg skip files. `names` has the table's columns by id."""
        if table is None:
            return NO_FILTER
        spark, filters = self.keys.rows.sparkSession, []
        for key in zip(self.expressions, self.keys.types, self.keys.ranges, strict=True):
            expression, type_name, values = _as_time(*key)
            # Only bare columns: a filter on a function skips nothing, and could fail on rows the query drops.
            column = column_expression(expression, names)
            if column and (found := column_filter(spark, table, column, type_name, values)):
                filters.append(found)
        return Filter.all_of(filters) if filters else NO_FILTER


def _as_time(
    expression: Expression, type_name: str, values: ChangeRange
) -> tuple[Expression, str, ChangeRange]:
    """Rewrite a range of `unix_date(d)` or `CAST(ts AS LONG)` as a range of `d` or `ts`.

    The DataFrame API orders a window's range frame by such a number. Any other key is returned unchanged.
    """
    if expression.kind == "UnixDate":
        return expression.children[0], "date", values
    is_cast_to_long = expression.kind == "Cast" and expression.type_name == "long"
    if is_cast_to_long and expression.children[0].type_name == "timestamp":
        in_micros = map_bounds(values, lambda a: a * 10**6, lambda b: (b + 1) * 10**6)
        return expression.children[0], "timestamptz", in_micros
    return expression, type_name, values


def column_expression(expression: Expression, names: Mapping[int, str]) -> ColumnExpression | None:
    """The expression as a column, or a function of one, by which Iceberg can skip files."""
    if expression.id is not None:
        return ColumnExpression((names[expression.id],), sql.quote(names[expression.id]))
    kind, arguments = expression.kind, expression.children
    if kind == "GetStructField" and (inner := column_expression(arguments[0], names)):
        path = (*inner.path, arguments[0].java.dataType().apply(expression.java.ordinal()).name())
        is_plain = all(name.isascii() and name.isidentifier() for name in path)
        return ColumnExpression(path, ".".join(path) if is_plain else sql.quote(*path))
    if kind == "Cast" and (inner := column_expression(arguments[0], names)):
        given, wanted = arguments[0].type_name, expression.type_name
        if given in _INTEGERS and wanted == "long":
            return inner
        return inner.as_date() if wanted == "date" and given.startswith("timestamp") else None
    if kind not in ("Year", "TruncDate", "TruncTimestamp"):
        return None
    time = arguments[-1 if kind == "TruncTimestamp" else 0]
    if time.kind == "Cast" and time.children[0].type_name in ("date", "timestamp", "timestamp_ntz"):
        (time,) = time.children  # Spark's implicit cast, which pruning allows for.
    if time.id is None or (column := column_expression(time, names)) is None:
        return None
    if kind == "Year":
        return column.year()
    unit = arguments[0 if kind == "TruncTimestamp" else -1]
    if unit.kind != "Literal":
        return None
    truncate = column.date_trunc if kind == "TruncTimestamp" else column.trunc
    return truncate(unit.java.toString())
