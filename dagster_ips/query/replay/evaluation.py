"""Compute an operator's rows before or after a batch, reading only the rows that the given keys need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Expression, Java
from dagster_ips.query.read.builder import conjuncts
from dagster_ips.query.read.operators import Constant, Join, Operator, RowWise, Scan
from dagster_ips.query.replay.expression_cost import is_cheap, is_expensive
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta, WeightedDelta
from dagster_ips.spark.keys import KeySet, key_names, profile
from dagster_ips.spark.local_rows import is_local
from dagster_ips.spark.pushdown_barrier import computed_here, without_pushdown
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.tuning import Tuning


class Version(Enum):
    OLD = auto()
    NEW = auto()


class Table(Protocol):
    """A table that the query scans in one batch: a source, a lookup or a state table."""

    @property
    def state(self) -> TableState | None: ...

    @property
    def size(self) -> int:
        """The table's row count, from metadata."""

    def is_small(self, *, is_largest: bool) -> bool:
        """Whether reading the whole table costs less than a Spark job to find the keys that are needed."""

    def read(self, version: Version, bounds: Bounds) -> DataFrame:
        """All the table's rows. The caller applies `bounds`, which are passed only to count what is read."""

    def change(self, columns: Sequence[str]) -> Delta | None:
        """The change in these columns, or `None` if there is none.

        Each added row is among the new rows, and each removed row among the old ones.
        """

    def unnetted_change(self, columns: Sequence[str]) -> Delta | None:
        """Like `change`, but a row may be on both sides if that lets Spark decode only the columns in use."""

    def rows_within(self, bounds: Bounds) -> int:
        """The number of rows in the files that a filter cannot skip."""


class Evaluation:
    """Replays operators on one batch's tables. In each DataFrame, column i is the operator's column i."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        tuning: Tuning,
        on_replacing: Callable[[float], None],
        *,
        is_small_batch: bool,
        accepts_removed_rows: bool,
    ) -> None:
        """`on_replacing` hears what share of the result a change reaches, and may raise `NeedsFallback`.

        `accepts_removed_rows` is false if the query or a lookup has changed since rows were stored. The
        query's expressions might then fail on a removed row.
        """
        self._accepts_removed_rows = accepts_removed_rows
        self._on_replacing = on_replacing
        self.tables = tables
        self.tuning = tuning
        self.is_small_batch = is_small_batch

    def takes_one_plan(self, change: Delta) -> bool:
        """Whether operators should run on the change's added and removed rows together."""
        return self._accepts_removed_rows and isinstance(change, WeightedDelta)

    def rows(self, node: Operator, version: Version, wanted: Restriction | None = None) -> DataFrame:
        return node.catalyst.to_frame(self.plan(node, version, wanted), node.output)

    def no_rows(self, node: Operator) -> DataFrame:
        return node.catalyst.to_frame(node.catalyst.emptied(node.java), node.output)

    def replay(self, node: Operator, inputs: Sequence[DataFrame | Java]) -> DataFrame:
        """Run the operator on other inputs, each a DataFrame or a result of `plan`."""
        plans = [
            node.catalyst.to_plan(given, child.output) if isinstance(given, DataFrame) else given
            for child, given in zip(node.children, inputs, strict=True)
        ]
        return node.catalyst.to_frame(node.replay(plans), node.output)

    def replay_above(self, root: Operator, below: Operator, rows: DataFrame) -> DataFrame:
        """Run the unary operators above `below`, up to `root`, with `rows` as the output of `below`."""

        def plan(node: Operator) -> Java:
            if node is below:
                return node.catalyst.to_plan(rows, node.output)
            return node.replay([plan(node.children[0])])

        return root.catalyst.to_frame(plan(root), root.output)

    def values(
        self, node: Operator, sides: Iterable[DataFrame], expressions: Sequence[Expression]
    ) -> DataFrame:
        """The expressions over some of the operator's rows, under the names that a `KeySet` has."""
        rows, names = union(sides), key_names(len(expressions))
        positions = {column.id: name for column, name in zip(node.output, rows.columns, strict=True)}
        if all(each.id is not None for each in expressions):
            return rows.selectExpr(
                *(f"{positions[e.id or 0]} AS {n}" for e, n in zip(expressions, names, strict=True))
            )
        return node.catalyst.to_frame(node.catalyst.to_plan(rows, node.output), expressions).toDF(*names)

    def filtered(self, node: Operator, rows: DataFrame, wanted: Restriction | None) -> DataFrame:
        """The wanted ones among some of the operator's rows."""
        plan = self._filter(node, node.catalyst.to_plan(rows, node.output), wanted)
        return node.catalyst.to_frame(plan, node.output)

    def key_set(self, keys: DataFrame) -> KeySet:
        """Materialize and profile the keys in one job, as they are used several times."""
        return self.profile(materialize(keys if self.is_small_batch or is_local(keys) else keys.distinct()))

    def profile(self, materialized_keys: DataFrame) -> KeySet:
        return profile(materialized_keys, self.tuning, is_small=self.is_small_batch)

    def matching_rows(
        self, join: Join, side: int, others: Iterable[DataFrame], *, also: Restriction | None = None
    ) -> Restriction | None:
        """The rows of one side of a join that can match these rows of its other side.

        `also` gives further keys of the join.
        """
        if not join.keys[side]:
            return None
        keys = self.values(join.children[1 - side], others, join.keys[1 - side])
        keys = without_pushdown(keys)  # A key expression may raise on rows that a filter below it drops.
        strict = (name for name, matches in zip(keys.columns, join.matches_nulls, strict=True) if not matches)
        keys = keys.where(sql.all_of(f"{name} IS NOT NULL" for name in strict))
        return Restriction(join.keys[side], self.key_set(keys.union(also.keys.rows) if also else keys))

    def is_worth_narrowing(self, join: Join, side: int) -> bool:
        child = join.children[side]
        has_join = any(isinstance(node, Join) and len(node.tables) > 1 for node in child.walk())
        most, tables = max(t.size for t in self.tables.values()), (self.tables[name] for name in child.tables)
        return bool(join.keys[side]) and (
            has_join or not all(t.is_small(is_largest=t.size == most) for t in tables)
        )

    def plan(self, node: Operator, version: Version, wanted: Restriction | None) -> Java:
        """A plan of exactly the wanted rows, with the operator's own attributes."""
        if wanted and not wanted.keys.count:
            return node.catalyst.emptied(node.java)
        if isinstance(node, Scan):
            return self._scan(node, version, wanted)
        if isinstance(node, Constant):
            return self._filter(node, node.java, wanted)
        pushed = [wanted.push_down(node, i) if wanted else (None, True) for i in range(len(node.children))]
        if isinstance(node, Join) and (sides := [i for i in (0, 1) if pushed[i][0]]):
            side = max(sides, key=lambda i: (pushed[i][1], self.size(node.children[i])))
            plan, is_exact = self._join(node, version, side, pushed[side][0]), pushed[side][1]
        else:
            inputs = [
                self.plan(c, version, below) for c, (below, _) in zip(node.children, pushed, strict=True)
            ]
            if node.name == "Filter" and pushed[0][0]:
                inputs = [_restricted_first(node, inputs[0])]
            plan, is_exact = node.replay(inputs), all(is_exact for _, is_exact in pushed)
        return plan if is_exact else self._filter(node, plan, wanted)

    def size(self, node: Operator) -> int:
        """The rows of the tables that the operator reads."""
        return sum(self.tables[name].size for name in node.tables)

    def count_replaced(self, rows: int, node: Operator) -> None:
        """Report that this many of the operator's rows are about to be computed again."""
        self._on_replacing(rows / max(self.size(node), 1))

    def rows_scanned(self, node: Operator, wanted: Restriction | None) -> int:
        """How many rows a row-wise operator's scan decodes for the wanted rows. For any other, all rows."""
        while isinstance(node, RowWise):
            node, wanted = node.children[0], wanted and wanted.push_down(node, 0)[0]
        if not (wanted and isinstance(node, Scan)):
            return self.size(node)
        table = self.tables[node.table]
        return table.rows_within(wanted.scan_filter(table.state, node.names).bounds)

    def _join(self, join: Join, version: Version, side: int, wanted: Restriction | None) -> Java:
        """Read the filtered side first, and then only the matching rows of the other side."""
        catalyst, child = join.catalyst, join.children[side]
        first, matching = self.plan(child, version, wanted), wanted and wanted.across(join, side)
        if not matching and self.is_worth_narrowing(join, 1 - side):
            rows = materialize(catalyst.to_frame(first, child.output))
            first, matching = catalyst.to_plan(rows, child.output), self.matching_rows(join, 1 - side, [rows])
        other = self.plan(join.children[1 - side], version, matching)
        return join.replay([other, first] if side else [first, other])

    def _scan(self, node: Scan, version: Version, wanted: Restriction | None) -> Java:
        table, names = self.tables[node.table], node.names
        if wanted is None:
            rows = table.read(version, {})
        else:
            scan = wanted.scan_filter(table.state, names)
            rows = table.read(version, scan.bounds).where(scan.where)
            if all(each.id is not None for each in wanted.expressions):
                columns = sql.quoted(names[each.id or 0] for each in wanted.expressions)
                rows, wanted = wanted.apply(rows, columns), None
        plan = node.catalyst.to_plan(rows.selectExpr(*sql.quoted(node.columns)), node.output)
        return self._filter(node, plan, wanted)

    def _filter(self, node: Operator, plan: Java, wanted: Restriction | None) -> Java:
        if wanted is None:
            return plan
        rows, count = node.catalyst.to_frame(plan, [*node.output, *wanted.expressions]), len(node.output)
        keys = rows.columns[count:]
        if isinstance(node, RowWise):  # Spark would push the filter down, inlining ever larger expressions.
            rows = computed_here(rows, keys)
        return node.catalyst.to_plan(wanted.apply(rows, keys).drop(*keys), node.output)


def _restricted_first(node: Operator, restricted: Java) -> Java:
    """A filter's input, behind a pushdown barrier if the filter's condition is expensive.

    Spark would otherwise test the condition on all rows, before the join that restricts them to the keys.
    """
    catalyst, condition = node.catalyst, Expression(node.java.condition())
    if not is_expensive(catalyst, condition):
        return restricted
    for term in filter(is_cheap, conjuncts(condition)):  # These still reach the scan, and skip files.
        restricted = catalyst.plan_class("Filter")(term.java, restricted)
    columns = node.children[0].output
    return catalyst.to_plan(without_pushdown(catalyst.to_frame(restricted, columns)), columns)
