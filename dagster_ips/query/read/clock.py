"""Make the clock an input of a query: put one instant in place of `current_date()` and the like.

The planner then sees constants, which Spark pushes down to the scans as usual. Here a *value* is a whole
expression that depends on the clock and on no column, such as `date_trunc('month', now())`. A row can change
only when a value does.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.jvm.catalyst import Catalyst, Expression, Java
from dagster_ips.query.read.builder import ORDERING
from dagster_ips.query.read.operators import Aggregate, Operator, Union
from dagster_ips.query.read.optimizer import clock_functions
from dagster_ips.query.read.repeatability import definitions_of
from dagster_ips.spark.java import compiled

_MARK = -123_456_789_012_345
"""Tells the instant from the query's own literals. `Trees.java` leaves it out of digests by this number."""


@dataclass(frozen=True)
class QueryClock:
    """How a query reads the clock."""

    micros: int
    load_times: Collection[str] = ()
    """Output columns that keep the time at which their row was written, even if that is only a date."""


@dataclass(frozen=True)
class Instant:
    catalyst: Catalyst
    micros: int

    @cached_property
    def java(self) -> Java:
        """`coalesce(instant, mark)`, which Spark folds to the instant."""
        catalyst, timestamp = self.catalyst, self.catalyst.java_type(T.TimestampType())
        literals = (self._clocks.timestamp(each, timestamp) for each in (self.micros, _MARK))
        return catalyst.expression_class("Coalesce")(catalyst.seq(literals))

    @cached_property
    def rule(self) -> Java:
        """Replaces each function of the clock."""
        catalyst = self.catalyst
        return catalyst.rule({f: catalyst.cast(self.java, f.dataType()) for f in clock_functions(catalyst)})

    def bind(self, rows: DataFrame) -> DataFrame:
        plan = rows._jdf.queryExecution().analyzed()
        return self.catalyst.as_frame(plan.transformAllExpressionsWithSubqueries(self.rule))

    def values_in(self, trees: Java) -> list[Java]:
        """`trees` is a Scala sequence of plans or expressions, which were bound to this instant."""
        return list(self._clocks.values(trees, self.java))

    def is_continuous(self, value: Java) -> bool:
        """Whether the value changes every second, as `now()` does."""
        return bool(self._clocks.isContinuous(value, self.java, self.micros))

    def next_change(self, value: Java) -> int:
        return int(self._clocks.nextChange(value, self.java, self.micros))

    def moved_since(self, earlier: int, trees: Java) -> list[Java]:
        return [v for v in self.values_in(trees) if self._clocks.differs(v, self.java, earlier, self.micros)]

    def value(self, value: Java, micros: int) -> int | str | None:
        """A date, a timestamp, an integer or a string at some instant, in Iceberg's units."""
        found: int | str | None = self._clocks.value(value, self.java, micros)
        return found

    def rebound(self, expression: Java, micros: int) -> Java:
        return expression.transform(self.catalyst.rule({self.java: Instant(self.catalyst, micros).java}))

    @property
    def _clocks(self) -> Java:
        return compiled("Clocks")


def with_instant(
    plan: Java, root: Operator, names: Sequence[str], instant: Instant, load_times: Collection[str]
) -> Java | None:
    """The plan at this instant, or `None` if it uses the clock only for load times, which stay unbound.

    A load time only fills output columns, and either moves all the time or is named in `load_times`.

    Args:
        plan: The optimized plan.
        root: The same plan as operators.
        names: The output's columns.
        instant: The time that replaces the clock.
        load_times: The output columns that earlier batches treated as load times.
    """
    catalyst, kept = (
        root.catalyst,
        {c.id for c, name in zip(root.output, names, strict=True) if name in load_times},
    )

    def is_load_time(column: int, definition: Expression) -> bool:
        if definition.references or not catalyst.contains(definition.java, "CURRENT_LIKE"):
            return False
        if (copies := _copies_of(root, column)) is None:
            return False
        values = instant.values_in(catalyst.seq([definition.java.transform(instant.rule)]))
        return bool(copies & kept) or all(map(instant.is_continuous, values))

    nodes = [node for node in root.walk() if node.name in ("Project", "Aggregate")]
    ids = {i for node in nodes for i, each in definitions_of(node).items() if is_load_time(i, each)}
    bound = plan.transformAllExpressionsWithSubqueries(instant.rule)
    if ids:
        originals = {each.transform(instant.rule): each for each in _with_ids(catalyst, plan, ids)}
        bound = bound.transformAllExpressionsWithSubqueries(catalyst.rule(originals))
    return bound if instant.values_in(catalyst.seq([bound])) else None


def _with_ids(catalyst: Catalyst, plan: Java, ids: Collection[int]) -> Iterable[Java]:
    trees = catalyst.seq([plan])
    yield from (each for each in catalyst.find(trees, "Alias") if each.exprId().id() in ids)
    yield from (e for e in catalyst.find(trees, "aggregate.AggregateExpression") if e.resultId().id() in ids)


def _copies_of(root: Operator, column: int) -> set[int] | None:
    """The ids of the columns computed from this one alone. `None` if the query uses it in any other way."""
    copies = {column}
    for node in root.walk_up():
        if isinstance(node, Union):
            inputs = zip(node.output, *(child.output for child in node.children), strict=True)
            copies |= {output.id for output, *given in inputs if any(each.id in copies for each in given)}
        elif not any(child.ids & copies for child in node.children):
            continue
        elif node.name in ("Project", "Expand") or isinstance(node, Aggregate):
            uses = {
                i: each.references for i, each in definitions_of(node).items() if each.references & copies
            }
            if any(used - copies for used in uses.values()):
                return None
            copies |= uses.keys()
        elif node.name not in ORDERING and node.references & copies:
            return None
    return copies
