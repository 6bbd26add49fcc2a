"""Get the rows of a derived plan's stage by replaying the query's own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, reduce

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.grains import Grains, collect_grains
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.query.plan.lineage import key_origins
from dagster_ips.query.plan.stages import Stage
from dagster_ips.query.read.operators import Scan
from dagster_ips.query.replay.change_rules import change_of
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet, key_names
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import iceberg_type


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

    @cached_property
    def has_unknown_removals(self) -> bool:
        """Whether rows are removed after a lookup has changed, so that their stored values are unknown."""
        if not self.batch.has_changed_lookup:
            return False
        # A removed source row may no longer find its lookup row, and so be missing from the input's change.
        scans = (node for node in self.stage.root.walk() if isinstance(node, Scan))
        changes = (self.evaluation.tables[scan.table].change(scan.columns) for scan in scans)
        return any(map(_removes_rows, changes)) or _removes_rows(self.input_change)

    def require_keys_without_lookups(self, columns: Sequence[str], *, needs_all: bool) -> list[str]:
        """The columns whose changed values can be found with no lookup. Raises `NeedsFallback` if too few."""
        root, found = self.stage.root, []
        for name, position in zip(columns, self.positions(columns), strict=True):
            origins = key_origins(root, [root.output[position]], self.lookups)
            if all(node.tables.isdisjoint(self.lookups) for node, _ in origins):
                found.append(name)
        if not found or (needs_all and len(found) < len(columns)):
            raise NeedsFallback(
                Cause.LOOKUP_CHANGED,
                "rows were removed after a lookup changed, and the keys that they were stored under may have "
                "come from that lookup. To avoid this, make the lookup a source",
            )
        return found

    def change(self, keys: Sequence[str] = (), *, is_net: bool = True) -> Delta | None:
        if not self.has_unknown_removals:
            return self.input_change and self.input_change.map(self.stored_form)
        self.require_keys_without_lookups(keys, needs_all=True)
        change = self.input_change
        added = self.stored_form(change.added if change else self.evaluation.no_rows(self.stage.root))
        # In a partial target an added row never displaces another, and the sources may lack its key's rows.
        changes = self._key_changes(keys)
        stale = [
            rows for each in changes for rows in (each.sides[1:] if self.batch.is_partial else each.sides)
        ]
        if not stale:
            return Delta(added)
        given = dict(zip(map(str.lower, keys), key_names(len(keys)), strict=True))
        columns = (
            F.expr(given.get(field.name.lower(), "NULL")).cast(field.dataType).alias(field.name)
            for field in added.schema.fields
        )
        return Delta(added, reduce(DataFrame.union, stale).select(*columns))

    def _key_changes(self, columns: Sequence[str]) -> list[Delta]:
        """The keys of the added and the removed rows, at each operator where the keys originate."""
        root, found = self.stage.root, []
        keys = [root.output[i] for i in self.positions(columns)]
        for node, expressions in key_origins(root, keys, self.lookups):
            if change := change_of(self.evaluation, node):
                found.append(
                    Delta(*(self.evaluation.values(node, [rows], expressions) for rows in change.sides))
                )
        return found

    def changed_keys(self, columns: Sequence[str]) -> DataFrame | None:
        if self.has_unknown_removals:
            self.require_keys_without_lookups(columns, needs_all=True)
        sides = [rows for change in self._key_changes(columns) for rows in change.sides]
        return reduce(DataFrame.union, sides) if sides else None

    def range_type(self, grains: Grains) -> str:
        (position,) = self.positions([grains.column])
        return iceberg_type(self.stage.root.output[position].type)

    def changed_grains(self, grains: Grains) -> ChangeRange:
        if (values := self.changed_keys([grains.column])) is None:
            return ChangeRange()
        index = grains.index(values.columns[0], self.range_type(grains))
        return collect_grains(values.selectExpr(f"{index} AS g"), self.batch.tuning.max_grains)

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
