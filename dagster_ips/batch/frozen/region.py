"""The rows of a target that a `frozen` condition covers at one instant."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.bounds import INTEGERS, TEMPORAL
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.ranges import MICROS_PER_HOUR, ChangeRange, map_bounds, to_python
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.identity.plan_digest import query_digest
from dagster_ips.query.read.operators import Operator, Scan
from dagster_ips.query.read.parsing import parse_query
from dagster_ips.query.replay.restriction import column_expression
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import session, sql
from dagster_ips.spark.rows import no_rows
from dagster_ips.spark.types import iceberg_type

# Strings and comments come first, so that nothing inside them is taken for a name.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|--.*|/\*[\s\S]*?\*/"""
    r"|`(?P<quoted>(?:[^`]|``)*)`|(?P<dot>\.\s*)?(?P<word>\w+)(?P<call>\s*\(\s*\))?"
)
_CLOCK_FUNCTIONS = {
    **dict.fromkeys(("current_date", "current_date()", "curdate()"), "CAST({} AS DATE)"),
    **dict.fromkeys(("current_timestamp", "current_timestamp()", "now()"), "{}"),
    "localtimestamp()": "CAST({} AS TIMESTAMP_NTZ)",
    "unix_timestamp()": "unix_seconds({})",
}
_BOUNDED_SIDE = {"LessThan": 0, "LessThanOrEqual": 0, "GreaterThan": 1, "GreaterThanOrEqual": 1}
_NULL_PERIOD = -(2**62)


@dataclass(frozen=True)
class Region:
    """The frozen rows as SQL, and the *period* by which a batch counts them.

    A row's period is its value in the condition's first date or time column, or else in its first integer or
    string column. For a timestamp it is the hour.
    """

    frozen: str
    """SQL that holds for the frozen rows. It does not read the clock."""
    column: str | None
    """The column that gives a row's period. With none, all rows are one period."""
    type_name: str
    is_prefix: bool
    """Whether exactly the rows up to some value of the column are frozen."""
    digest: str
    """A digest of the condition with the clock filled in. For `current_date()` it changes once a day."""

    @classmethod
    def of(
        cls, spark: SparkSession, table: str, condition: str, instant: int, schema: T.StructType
    ) -> Region:
        """Raises `StrategyError` unless the condition is a deterministic test of these columns."""
        frozen, rows = at_instant(condition, instant), no_rows(spark, schema)
        problem = _problem(rows, frozen)
        root = None if problem else _parsed(spark, frozen, schema)
        if root and not (root.java.deterministic() and (root.is_row_wise or not root.children)):
            problem = "it uses random values or a subquery"
        if problem:
            raise StrategyError(
                f"{table}: frozen={condition!r} is not a condition on the columns {schema.names}, as "
                f"{problem}. Nothing was changed. Correct the condition."
            )
        types = {name: iceberg_type(schema[name].dataType) for name in columns_in(condition, rows)}
        usable = [
            name for wanted in (TEMPORAL, {*INTEGERS, "string"}) for name in types if types[name] in wanted
        ]
        column = usable[0] if usable else None
        type_name, is_prefix = types[column] if column else "int", bool(column and root and _is_prefix(root))
        return cls(frozen, column, type_name, is_prefix, query_digest(root) if root else frozen)

    @classmethod
    def at_cursor(cls, table: str, cursor: Cursor | None, stored: DataFrame) -> Region | None:
        """The region as the cursor's batch applied it."""
        if not (cursor and cursor.frozen and cursor.clock):
            return None
        return cls.of(
            stored.sparkSession, table, cursor.frozen.condition, cursor.clock.instant, stored.schema
        )

    @property
    def live(self) -> str:
        """SQL that holds for all other rows, also where the condition is NULL."""
        if self.is_prefix and self.column:  # In this form Iceberg can skip the frozen files.
            return f"(NOT {self.frozen} OR {sql.quote(self.column)} IS NULL)"
        return f"(NOT coalesce({self.frozen}, false))"

    @property
    def period_size(self) -> int:
        return MICROS_PER_HOUR if self.type_name.startswith("timestamp") else 1

    def period(self, value: str | None = None) -> str:
        """SQL for the period of a value of the column's type, by default of the column itself."""
        if self.column is None:
            return "0"
        stored = sql.stored_value(value or sql.quote(self.column), self.type_name)
        if self.type_name == "string":
            return f"coalesce({stored}, '')"
        return f"coalesce({sql.floor_divide(stored, self.period_size)}, {_NULL_PERIOD}L)"

    def from_period(self, period: Any) -> str:
        """SQL that holds for this period and later ones."""
        if self.column is None or period in ("", _NULL_PERIOD):
            return "true"
        first = period if self.type_name == "string" else period * self.period_size
        return f"({sql.quote(self.column)} >= {sql.literal(first, self.type_name)})"


def describe(periods: ChangeRange, column: str | None, type_name: str) -> str:
    """Such as `day = 2026-01-03 to 2026-01-05`."""

    def value(period: Any) -> Any:
        if period == _NULL_PERIOD:
            return None
        return to_python(period * MICROS_PER_HOUR if type_name.startswith("timestamp") else period, type_name)

    return f"{column} = {map_bounds(periods, value, value)}" if column else "the frozen region"


def at_instant(condition: str, instant: int) -> str:
    """The condition in parentheses, with constants for the clock, so that all of a batch's jobs agree."""

    def replaced(token: re.Match[str]) -> str:
        name = "" if token["dot"] else (token["word"] or "").lower() + "()" * bool(token["call"])
        return (
            _CLOCK_FUNCTIONS[name].format(sql.literal(instant, "timestamptz"))
            if name in _CLOCK_FUNCTIONS
            else token[0]
        )

    return f"({_TOKEN.sub(replaced, condition)}\n)"


def columns_in(condition: str, rows: DataFrame) -> Sequence[str]:
    """The columns that the condition uses, in its order. A word such as `day` may be a unit instead."""
    names = {name.lower(): name for name in rows.columns}
    words = ((t["quoted"] or "").replace("``", "`") or t["word"] or "" for t in _TOKEN.finditer(condition))
    candidates = dict.fromkeys(names[word.lower()] for word in words if word.lower() in names)
    if len(candidates) == 1:
        return list(candidates)
    return [name for name in candidates if _problem(rows.drop(name), f"({condition}\n)")]


def _problem(rows: DataFrame, condition: str) -> str | None:
    try:
        # Unlike a filter, a projection cannot use a column that was dropped before it.
        data_type = rows.selectExpr(condition).schema[0].dataType
    except Exception as error:
        if not session.is_from_spark(error):
            raise
        return f"Spark rejects it ({session.explain(error)})"
    return None if data_type == T.BooleanType() else f"its type is {data_type.simpleString()}"


def _parsed(spark: SparkSession, condition: str, schema: T.StructType) -> Operator | None:
    try:
        return parse_query(spark, {"target": schema}, lambda t: t["target"].where(condition).select()).root
    except NotIncremental:
        return None


def _is_prefix(root: Operator) -> bool:
    filters = [node for node in root.walk() if node.name == "Filter"]
    if len(filters) != 1 or not isinstance(scan := filters[0].children[0], Scan):
        return False
    test = Expression(filters[0].java.condition())
    if (side := _BOUNDED_SIDE.get(test.kind)) is None or test.children[1 - side].kind != "Literal":
        return False
    bounded = column_expression(test.children[side], scan.names)
    return bounded is not None and len(bounded.path) == 1
