"""Find the rows of a join's largest input that a batch affects, from the key columns alone.

Each row of a chain of joins comes from one row of the input at its bottom, the *base*, such as the facts of a
mart. A base row's output can change only if the row itself changes, or if one of its join keys is in the
change of that join's other side. So the query need only run once, for those rows, whereas the change rules
join the other inputs again for each side that has changed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Expression, column_names
from dagster_ips.query.read.operators import Join, Operator, RowWise, Scan
from dagster_ips.query.replay.change_rules import change_of
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.expression_cost import is_expensive
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.spark.rows import union

_Step = tuple[Operator, int]
"""An operator, and the position of its child on the way to the base."""


@dataclass(frozen=True)
class JoinChain:
    """The joins and row-wise operators from a stage's root down to its base."""

    evaluation: Evaluation
    steps: Sequence[_Step]

    @classmethod
    def below(cls, root: Operator, evaluation: Evaluation) -> JoinChain | None:
        """`None` if the root is not a join, apart from row-wise operators above it."""
        steps: list[_Step] = []
        node = root
        while isinstance(node, Join | RowWise):
            side = node.outer_side if isinstance(node, Join) else 0
            if isinstance(node, Join) and node.how == "inner":
                side = max((0, 1), key=[evaluation.size(child) for child in node.children].__getitem__)
            steps.append((node, side))
            node = node.children[side]
        while steps and isinstance(steps[-1][0], RowWise):
            steps.pop()
        return cls(evaluation, steps) if steps else None

    @property
    def base(self) -> Operator:
        node, side = self.steps[-1]
        return node.children[side]

    @property
    def joins(self) -> Iterator[tuple[int, Join, int]]:
        """Each join with its position among the steps, and the position of its side that has the base."""
        return ((i, node, side) for i, (node, side) in enumerate(self.steps) if isinstance(node, Join))

    def over_base(self, expression: Expression, start: int = 0) -> Expression | None:
        """An expression over the output of the step at `start`, as one over the base's columns."""
        pushed: Expression | None = expression
        for node, side in self.steps[start:]:
            pushed = pushed and node.push_down(pushed, side)
        return pushed

    def affected_keys(self, keys: Sequence[Expression]) -> list[DataFrame] | None:
        """These expressions over each affected row of the base, or `None` if any row may be affected."""
        evaluation, restrictions = self.evaluation, []
        for i, join, side in self.joins:
            if changed := self._changed_rows(join.children[1 - side]):
                wanted = self._pushed_to_base(evaluation.matching_rows(join, side, changed), i + 1)
                if wanted is None:
                    return None
                if wanted.keys.count:
                    restrictions.append(wanted)
        affected = self._changed_rows(self.base)
        if restrictions:
            affected.append(self._rows_in_any(restrictions))
        return [evaluation.values(self.base, [rows], keys) for rows in affected]

    def _changed_rows(self, node: Operator) -> list[DataFrame]:
        """At least the operator's added and removed rows. Spark decodes only the columns that are used."""
        *_, scan = node.walk()
        if not (node.is_row_wise and isinstance(scan, Scan)):
            change = change_of(self.evaluation, node)
            return change.sides if change else []
        change = self.evaluation.tables[scan.table].unnetted_change(scan.columns)
        names = column_names(len(scan.columns))
        return [
            self.evaluation.replay_above(node, scan, rows.toDF(*names))
            for rows in (change.sides if change else ())
        ]

    def _pushed_to_base(self, wanted: Restriction | None, start: int) -> Restriction | None:
        """A restriction on the base that covers the wanted rows of the step at `start`.

        Only the new version of each other table is read. If a base row matched a key only before the batch,
        then one of the joined rows in between has changed, and that change marks the base row anyway.
        """
        for node, side in self.steps[start:]:
            if wanted is None or not wanted.keys.count:
                break
            own, _ = wanted.push_down(node, side)
            other = wanted.push_down(node, 1 - side)[0] if isinstance(node, Join) else None
            if (
                isinstance(node, Join)
                and other
                and len(other.expressions) > len(own.expressions if own else ())
            ):
                matches = self.evaluation.rows(node.children[1 - side], Version.NEW, other)
                own = self.evaluation.matching_rows(node, side, [matches]) or own
            wanted = own
        return wanted

    def _rows_in_any(self, restrictions: Sequence[Restriction]) -> DataFrame:
        """The base's rows that any of the restrictions keeps, from a single scan if that is cheaper."""
        evaluation, base = self.evaluation, self.base
        read = sum(evaluation.rows_scanned(base, wanted) for wanted in restrictions)
        is_cheap = base.is_row_wise and not is_expensive(base.catalyst, Expression(base.java))
        if read <= evaluation.size(base) or not is_cheap:
            return union(evaluation.rows(base, Version.NEW, wanted) for wanted in restrictions)
        expressions = [*base.output, *(each for wanted in restrictions for each in wanted.expressions)]
        rows = base.catalyst.to_frame(evaluation.plan(base, Version.NEW, None), expressions)
        own, rest = rows.columns[: len(base.output)], iter(rows.columns[len(base.output) :])
        tables, tests = {}, []
        for i, wanted in enumerate(restrictions):
            tables[f"keys_{i}"] = wanted.keys.with_join_hint
            matches = wanted.keys.equals([next(rest) for _ in wanted.expressions])
            tests.append(f"EXISTS (SELECT 1 FROM {{keys_{i}}} WHERE {matches})")
        query = f"SELECT {', '.join(own)} FROM {{rows}} WHERE {' OR '.join(tests)}"
        return rows.sparkSession.sql(query, None, rows=rows, **tables)
