"""Turn a move of the clock into a change that the derived plan can apply.

A filter of a source by the clock becomes a table of its own, whose change also has the rows that enter and
leave. A stage that uses a moved value in any other way is recomputed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, ChangeRange, map_bounds
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Expression, Java
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.read.clock import Instant
from dagster_ips.query.read.operators import Operator, Scan
from dagster_ips.query.replay.evaluation import Table, Version
from dagster_ips.query.replay.restriction import column_expression
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.pruning import NO_FILTER, Filter, column_filter
from dagster_ips.spark.types import iceberg_type

# When a comparison's bound moves, the result flips for the values between the old and the new bound. For each
# comparison, 1 means that the lower or the upper of those bounds is itself excluded.
_MARGINS = {
    "GreaterThanOrEqual": (0, 1),
    "LessThan": (0, 1),
    "GreaterThan": (1, 0),
    "LessThanOrEqual": (1, 0),
    "EqualTo": (0, 0),
    "EqualNullSafe": (0, 0),
}


@dataclass(frozen=True)
class ClockFilter:
    """A filter right above a scan, whose condition has a value that has moved."""

    scan: Scan
    condition: Java
    instant: Instant
    before: int

    def apply(self, rows: DataFrame, version: Version, *, unless: Version | None = None) -> DataFrame:
        """The rows that pass at the old or the new instant, `unless` they also pass at another."""
        scan, catalyst, new = self.scan, self.scan.catalyst, self.scan.catalyst.expression_class
        plan = catalyst.to_plan(rows.selectExpr(*sql.quoted(scan.columns)), scan.output)
        plan = catalyst.plan_class("Filter")(self._conditions[version], plan)
        if unless:
            fails = new("Not")(new("EqualNullSafe")(self._conditions[unless], catalyst.literal(True)))
            plan = catalyst.plan_class("Filter")(fails, plan)
        return catalyst.to_frame(plan, scan.output).toDF(*scan.columns)

    @cached_property
    def _conditions(self) -> dict[Version, Java]:
        return {Version.NEW: self.condition, Version.OLD: self.instant.rebound(self.condition, self.before)}

    def crossing(self, table: TableState | None) -> list[Filter]:
        """Filters that together cover the rows which start or stop passing, and let Iceberg skip files."""
        found = [self._flipped(test, table) for test in self._moved_tests(Expression(self.condition))]
        filters = [each for each in found if each]
        return filters if len(filters) == len(found) else [NO_FILTER]

    def _moved_tests(self, condition: Expression) -> Iterator[Expression]:
        if self.instant.moved_since(self.before, self.scan.catalyst.seq([condition.java])):
            if condition.kind in ("And", "Or", "Not") and condition.references:
                for child in condition.children:
                    yield from self._moved_tests(child)
            else:
                yield condition

    def _flipped(self, test: Expression, table: TableState | None) -> Filter | None:
        """Covers the rows for which a comparison of a column with the clock has another result now."""
        if table is None or test.kind not in _MARGINS:
            return None
        (column, bound), margins = test.children, _MARGINS[test.kind]
        if bound.references:
            column, bound, margins = bound, column, margins[::-1]
        shift: Any = 0
        if column.kind == "DateDiff" and bound.kind == "Literal" and not column.children[0].references:
            shift, (bound, column), margins = bound.java.value(), column.children, margins[::-1]
        if bound.references or not bound.java.foldable() or shift is None:
            return None
        ends: list[Any] = [self.instant.value(bound.java, at) for at in (self.before, self.instant.micros)]
        if None in ends:
            return None
        first, last = sorted(ends)
        if not isinstance(first, str):
            first, last = first - shift + margins[0], last - shift - margins[1]
        values = ChangeRange(((first, first), (last, last)) if margins == (0, 0) else ((first, last),))
        if column.kind == "Cast" and (column.children[0].type_name, column.type_name) == (
            "date",
            "timestamp",
        ):
            (column,) = column.children  # A date's midnight is within a day of its midnight in UTC.
            values = map_bounds(values, lambda a: a // MICROS_PER_DAY, lambda b: b // MICROS_PER_DAY + 1)
        catalyst, stored = self.scan.catalyst, column_expression(column, self.scan.names)
        type_name = iceberg_type(column.type)
        return column_filter(catalyst.spark, table, stored, type_name, values) if stored else None


@dataclass(frozen=True)
class FilteredTable:
    """The rows of a source that pass a `ClockFilter`: at the old instant, and then at the new."""

    source: Table
    filter: ClockFilter

    @property
    def state(self) -> TableState | None:
        return self.source.state

    @property
    def size(self) -> int:
        return self.source.size

    def is_small(self, *, is_largest: bool) -> bool:
        return self.source.is_small(is_largest=is_largest)

    def rows_within(self, bounds: Bounds) -> int:
        return self.source.rows_within(bounds)

    def read(self, version: Version, bounds: Bounds) -> DataFrame:
        return self.filter.apply(self.source.read(version, bounds), version)

    def change(self, columns: Sequence[str]) -> Delta | None:
        return self._change and self._change.map(lambda rows: rows.selectExpr(*sql.quoted(columns)))

    def unnetted_change(self, columns: Sequence[str]) -> Delta | None:
        return self.change(columns)

    @cached_property
    def crossing(self) -> list[Filter]:
        return self.filter.crossing(self.state)

    @cached_property
    def _change(self) -> Delta | None:
        """First the clock moves over the old rows, and then the source changes at the new instant."""
        apply, (old, *_) = self.filter.apply, [self.source.read(Version.OLD, f.bounds) for f in self.crossing]
        old = old.where(sql.any_of(each.where for each in self.crossing))
        added, removed = (
            apply(old, Version.NEW, unless=Version.OLD),
            apply(old, Version.OLD, unless=Version.NEW),
        )
        if change := self.source.change(self.filter.scan.columns):
            added = added.union(apply(change.added, Version.NEW))
            if change.removed is not None:
                removed = removed.union(apply(change.removed, Version.NEW))
        return Delta(added, removed).net_or_none()[0]


@dataclass(frozen=True)
class MovedClock:
    """A plan for one batch, in which each `ClockFilter` is a scan of its own table."""

    plan: DerivedPlan
    filters: dict[str, ClockFilter] = field(default_factory=dict)
    """By the name under which the plan scans each."""
    recomputed: set[str] = field(default_factory=set)
    """The names of the stages that must be computed whole."""

    @classmethod
    def of(cls, plan: DerivedPlan, instant: Instant, before: int, sources: Set[str]) -> MovedClock:
        filters: dict[str, ClockFilter] = {}

        def has_moved(node: Operator) -> bool:
            return bool(node.children and instant.moved_since(before, node.java.expressions()))

        def rewritten(node: Operator, done: dict[Operator, Operator]) -> Operator:
            """Each operator keeps its text, and so each stage its name."""
            scan = node.children[0] if node.name == "Filter" else None
            if isinstance(scan, Scan) and scan.table in sources and scan.output and has_moved(node):
                name = f"{scan.table} filter {len(filters)}"
                filters[name] = ClockFilter(scan, node.java.condition(), instant, before)
                java = node.catalyst.plan_class("Filter")(node.catalyst.literal(True), scan.java)
                done[node] = replace(node, java=java, children=(replace(scan, table=name),))
            else:
                done[node] = replace(node, children=tuple(rewritten(child, done) for child in node.children))
            return done[node]

        if not instant.moved_since(before, plan.root.catalyst.seq([plan.root.java])):
            return cls(plan)
        stages, recomputed = [], set()
        for stage in plan.stages:
            done: dict[Operator, Operator] = {}
            root = rewritten(stage.root, done)
            if any(map(has_moved, root.walk())):
                recomputed.add(stage.name)
                stages.append(stage)
            else:
                stages.append(replace(stage, root=root, input=done[stage.input]))
        scanned = {name for stage in stages for name in stage.root.tables}
        return cls(
            replace(plan, stages=stages), {n: f for n, f in filters.items() if n in scanned}, recomputed
        )
