"""Get the rows of a derived plan's stage by replaying the query's own operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.grains import Grains, collect_grains, widened
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.query.plan.lineage import KeyOrigin, key_origins
from dagster_ips.query.plan.stages import Method, Stage
from dagster_ips.query.read.operators import Operator, Scan
from dagster_ips.query.replay import weighted
from dagster_ips.query.replay.change_rules import change_of
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark.delta import WEIGHT, Delta, WeightedDelta
from dagster_ips.spark.keys import KeySet, key_names
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import conform, materialize, union
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.types import iceberg_type

_READING_BOTH_SIDES = (Method.APPLY, Method.MERGE)
"""The methods that read the added and the removed rows together."""


def unknown_keys(batch: Batch) -> NeedsFallback:
    """The error for removed rows whose stored output cannot be found."""
    if batch.has_changed_lookup:
        text = (
            "rows were removed after a lookup changed, and the keys that they were stored under may have "
            "come from that lookup. To avoid this, make the lookup a source"
        )
        return NeedsFallback(Cause.LOOKUP_CHANGED, text)
    text = (
        "rows were removed after a reset accepted an edit, and no output column shows which stored rows the "
        "earlier query made from them"
    )
    return NeedsFallback(Cause.ROWS_REMOVED, text)


@dataclass(frozen=True)
class ReplayedInput:
    """A `QueryInput` that is right for any query from which a plan can be derived."""

    batch: Batch
    """Its `target` is the stage's table."""
    stage: Stage
    evaluation: Evaluation
    names: Sequence[str]
    """The columns of the stage's table."""
    conform: Callable[[DataFrame], DataFrame]
    """Casts rows with those columns to the types in which they are stored."""
    lookups: Set[str]
    plain_result: Callable[[], DataFrame] | None = None
    """Gives all rows by calling the function itself, where a replay would give nothing more."""

    def stored_form(self, rows: DataFrame) -> DataFrame:
        return self.conform(rows.toDF(*self.names))

    def positions(self, columns: Sequence[str]) -> list[int]:
        names = [name.lower() for name in self.names]
        return [names.index(name.lower()) for name in columns]

    def restriction(self, keys: KeySet, columns: Sequence[str]) -> Restriction:
        return Restriction([self.stage.root.output[i] for i in self.positions(columns)], keys)

    def rows(self, wanted: Restriction | None = None) -> DataFrame:
        return self.stored_form(self.evaluation.rows(self.stage.root, Version.NEW, wanted))

    def all_rows(self) -> DataFrame:
        return self.plain_result() if self.plain_result else self.rows()

    def rows_of_keys(self, keys: KeySet, columns: Sequence[str]) -> DataFrame:
        return materialize(self.rows(self.restriction(keys, columns)))

    @cached_property
    def input_change(self) -> Delta | None:
        """The change of the operator from which the stage's method starts."""
        return change_of(self.evaluation, self.stage.input)

    def _may_have_given_other_rows(self, node: Operator) -> bool:
        """Whether an edit or a changed lookup may have altered which rows the operator gives."""
        if self.batch.has_changed_lookup and not node.tables.isdisjoint(self.lookups):
            return True
        keeps_every_row = all(isinstance(each, Scan) or each.name == "Project" for each in node.walk())
        return self.batch.has_earlier_rows and not keeps_every_row

    def _has_unknown_removals(self, node: Operator, change: Callable[[], Delta | None]) -> bool:
        """Whether such an operator loses rows, so that their stored values are unknown."""
        if not self._may_have_given_other_rows(node):
            return False
        # A removed source row may no longer pass a filter or a join, and so be missing from the change.
        scans = (each for each in node.walk() if isinstance(each, Scan))
        changes = (self.evaluation.tables[scan.table].change(scan.columns) for scan in scans)
        return any(map(_removes_rows, changes)) or _removes_rows(change())

    @cached_property
    def has_unknown_removals(self) -> bool:
        return self._has_unknown_removals(self.stage.input, lambda: self.input_change)

    def reproducible_keys(self, columns: Sequence[str]) -> list[str]:
        """Those of the columns whose changed values can be found in spite of an edit or a changed lookup."""
        return [
            name
            for name in columns
            if not any(self._may_have_given_other_rows(origin.node) for origin in self._origins([name]))
        ]

    def _origins(self, columns: Sequence[str], *, crosses_frames: bool = False) -> Iterator[KeyOrigin]:
        root = self.stage.root
        return key_origins(
            root,
            [root.output[i] for i in self.positions(columns)],
            self.lookups,
            crosses_frames=crosses_frames,
            crosses_filters=self.batch.has_earlier_rows,
        )

    def _as_output(self, rows: DataFrame) -> DataFrame:
        """What rows of the stage's input contribute: their aggregates, or candidates for the latest row."""
        stage = self.stage
        if stage.method is Method.LATEST:
            rows = self.evaluation.values(stage.input, [rows], stage.columns)
        elif stage.input is not stage.root:
            rows = self.evaluation.replay_above(stage.root, stage.input, rows)
        return self.stored_form(rows)

    def change_as_output(self, change: Delta) -> Delta:
        """What a change of the stage's input contributes to the stage's table."""
        root, below = self.stage.root, self.stage.input
        is_one_plan = self.stage.method in _READING_BOTH_SIDES and self.evaluation.takes_one_plan(change)
        if not (is_one_plan and weighted.can_replay_above(root, below)):
            return change.map(self._as_output)
        if root is not below:
            change = weighted.replay_above(root, below, change)
        rows = change.renamed(self.names).weighted()
        columns = stored_schema(self.conform(rows.drop(WEIGHT)).schema, {})
        return WeightedDelta(conform(rows, columns.add(WEIGHT, T.IntegerType())))

    def change(self, keys: Sequence[str] = (), *, is_net: bool = True) -> Delta | None:
        if not self.has_unknown_removals:
            return self.input_change and self.change_as_output(self.input_change)
        changes = [change for _, change in self._key_changes(keys)]
        change = self.input_change
        added = self._as_output(change.added if change else self.evaluation.no_rows(self.stage.input))
        # In a partial target an added row displaces no other, and the sources may lack its key's old rows.
        first = 1 if self.batch.is_partial else 0
        if not (stale := [rows for each in changes for rows in each.sides[first:]]):
            return Delta(added)
        given = dict(zip(map(str.lower, keys), key_names(len(keys)), strict=True))
        columns = (
            F.expr(given.get(field.name.lower(), "NULL")).cast(field.dataType).alias(field.name)
            for field in added.schema.fields
        )
        return Delta(added, reduce(DataFrame.union, stale).select(*columns))

    def _key_changes(
        self, columns: Sequence[str], *, crosses_frames: bool = False
    ) -> Iterator[tuple[KeyOrigin, Delta]]:
        """The keys of the added and the removed rows, at each operator where the keys originate."""
        evaluation = self.evaluation
        for origin in self._origins(columns, crosses_frames=crosses_frames):
            derive_change = cache(partial(change_of, evaluation, origin.node))
            if self._has_unknown_removals(origin.node, derive_change):
                raise unknown_keys(self.batch)
            if change := derive_change():
                yield (
                    origin,
                    Delta(*(evaluation.values(origin.node, [rows], origin.keys) for rows in change.sides)),
                )

    def changed_keys(self, columns: Sequence[str]) -> DataFrame | None:
        sides = [rows for _, change in self._key_changes(columns) for rows in change.sides]
        return reduce(DataFrame.union, sides) if sides else None

    def range_type(self, grains: Grains) -> str:
        (position,) = self.positions([grains.column])
        return iceberg_type(self.stage.root.output[position].type)

    def changed_grains(self, grains: Grains) -> ChangeRange:
        type_name, affected = self.range_type(grains), ChangeRange()
        for origin, change in self._key_changes([grains.column], crosses_frames=True):
            index = f"{grains.index(change.added.columns[0], type_name)} AS g"
            indexes = union(rows.selectExpr(index) for rows in change.sides)
            values = grains.values(type_name, collect_grains(indexes, self.batch.tuning.max_grains))
            for frame in origin.frames:
                values = widened(values, frame.above, frame.below)
            affected |= grains.covering(type_name, values)
        return affected

    def rows_of_grains(self, grains: Grains, wanted: ChangeRange, *, is_backfill: bool = False) -> DataFrame:
        type_name, root = self.range_type(grains), self.stage.root
        column = root.output[self.positions([grains.column])[0]]
        within = Restriction.to_range(
            column, type_name, grains.values(type_name, wanted), root.catalyst.spark, self.batch.tuning
        )
        rows = self.rows(within)
        # A range whose end has no literal is left open by the restriction.
        return without_pushdown(rows).where(grains.condition_on(rows, wanted))


def _removes_rows(change: Delta | None) -> bool:
    return change is not None and change.removed is not None
