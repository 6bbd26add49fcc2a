"""Work out the edit of one stage's table, by the stage's method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.inputs.function_input import profile_keys
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.engine.strategies.recompute_keys import replace_recomputed
from dagster_ips.engine.strategies.recompute_range import RecomputeRange
from dagster_ips.engine.writers.partial_merge import PartialMerge
from dagster_ips.iceberg.bounds import INTEGERS
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.plan.lineage import below, scanned_columns
from dagster_ips.query.plan.stages import Method, Stage
from dagster_ips.query.read.builder import is_key_type
from dagster_ips.query.read.operators import Scan, has_floats
from dagster_ips.query.replay.change_rules import change_of, is_change_exact
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.reasons import BrokenInvariant, Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, apply_change, replace_keys
from dagster_ips.spark.invariants import REMOVED_ROW_NOT_STORED, ChangedKeys
from dagster_ips.spark.keys import KeySet, key_names, profile, select_keys
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import is_nested

STALE_LOOKUP = "rows changed after a lookup did, so their old results are unknown. Make the lookup a source"
_MAX_KEY_COLUMNS = 8
_DENSE_SHARE = 0.02
"""Where this share of a range's rows changed, their frames reach so many that all of it is replaced."""


@dataclass(frozen=True)
class StageEdit:
    stage: Stage
    evaluation: Evaluation
    batch: Batch
    """Its `target` is the stage's table."""
    names: Sequence[str]
    """The table's columns."""
    conform: Callable[[DataFrame], DataFrame]
    """Casts rows with those columns to the types in which they are stored."""
    may_rewrite: bool
    """Whether computing a row that has not changed would give the stored row again."""
    is_target: bool = False
    state_keys: Mapping[str, tuple[Sequence[int], KeySet]] = field(default_factory=dict)
    """For state tables that this batch edits: the positions of their keys, and the keys that changed."""

    def whole(self) -> DataFrame:
        return self._stored_form(self.evaluation.rows(self.stage.root, Version.NEW))

    def increment(self, has_changed_input: bool) -> Edit:
        stage = self.stage
        if stage.method is Method.FINISH:
            return self.replace_all() if has_changed_input else Edit()
        change = change_of(self.evaluation, stage.input)
        if change is None:
            return Edit()
        if self.batch.has_changed_lookup and change.removed is not None:
            raise NeedsFallback(Cause.LOOKUP_CHANGED, STALE_LOOKUP)
        if stage.method is Method.APPLY:
            return self._apply(change)
        if stage.method is Method.RECOMPUTE or (change.removed is not None and not self._can_subtract):
            return self._recompute(change, stage.keys)
        return self._merge(change) if stage.method is Method.MERGE else self._latest(change)

    @cached_property
    def _can_subtract(self) -> bool:
        """Whether the removed rows, computed now, take away just what they added when they were stored."""
        stage = self.stage
        measures = (stage.root.output[i].id for i in stage.measures)
        return is_change_exact(stage.input) and stage.unrepeatable.isdisjoint(measures)

    def _stored_form(self, rows: DataFrame) -> DataFrame:
        return self.conform(rows.toDF(*self.names))

    def _columns(self, positions: Sequence[int]) -> list[str]:
        return [self.names[i] for i in positions]

    def _restriction(self, keys: KeySet, positions: Sequence[int]) -> Restriction:
        return Restriction([self.stage.root.output[i] for i in positions], keys)

    def _profile(self, materialized_keys: DataFrame, positions: Sequence[int]) -> KeySet:
        tables = [self.batch.target.state, *(source.table for source in self.batch.sources)]
        return profile_keys(self.batch, materialized_keys, self._columns(positions), tables)

    def _key_set(self, keys: DataFrame, positions: Sequence[int]) -> KeySet:
        return self._profile(materialize(keys if self.batch.is_small else keys.distinct()), positions)

    def _rows_of(self, keys: DataFrame) -> DataFrame:
        """The stage's new rows for some of its keys."""
        positions = list(self.stage.keys)
        return self._new_rows(self._restriction(self._key_set(keys, positions), positions))

    def _new_rows(self, wanted: Restriction) -> DataFrame:
        return materialize(self._stored_form(self.evaluation.rows(self.stage.root, Version.NEW, wanted)))

    def _latest(self, change: Delta) -> Edit:
        stage = self.stage
        strategy = MergeRows(self._columns(list(stage.keys)), latest_by=self._columns(stage.latest_by))
        rivals = change.map(lambda rows: self.evaluation.values(stage.input, [rows], stage.columns))
        rivals, columns = rivals.map(self._stored_form), sql.quoted(strategy.keys)
        if rivals.removed is None:
            return strategy.merge(self.batch, rivals, self._rows_of)
        added = materialize(rivals.added)

        def read_again(keys: DataFrame) -> DataFrame:
            keys = keys.select(*key_names(len(columns)))
            rows = self._rows_of(keys)
            ChangedKeys.among(keys, having_rows=select_keys(added, columns)).check(select_keys(rows, columns))
            return rows

        return strategy.merge(self.batch, Delta(added, rivals.removed), read_again, is_materialized=True)

    def _merge(self, change: Delta) -> Edit:
        stage, names, positions = self.stage, self.names, list(self.stage.keys)

        def with_role(*roles: str) -> list[str]:
            return [names[i] for i, measure in stage.measures.items() if measure.role in roles]

        merge = PartialMerge(
            keys=self._columns(positions),
            sum=with_role("sum", "count", "rows"),
            min=with_role("min"),
            max=with_role("max"),
            counts=with_role("count", "rows"),
            row_count=next(iter(with_role("rows")), None),
            value_counts={
                names[i]: names[j]
                for i, total in stage.measures.items()
                for j, count in stage.measures.items()
                if total.role == "sum" and count.counts_values_of(total)
            },
        )
        partials = change.map(lambda rows: self.evaluation.replay_above(stage.root, stage.input, rows))
        return merge.edit(self.batch, partials.map(self._stored_form), lambda keys: self._rows_of(keys.rows))

    def _recompute(self, change: Delta, by: Mapping[int, Expression]) -> Edit:
        """Replace the stored rows of the changed keys. No old value needs to be computed again for that.

        `by` has each key as an expression over the stage's input, under its position in the output.
        """
        stage, positions = self.stage, list(by)
        key_change = change.map(lambda rows: self.evaluation.values(stage.input, [rows], list(by.values())))
        changed = ChangedKeys.of([key_change], is_small=self.batch.is_small)
        keys, columns = self._profile(changed.keys, positions), self._columns(positions)
        if not keys.count:
            return Edit()

        def check(new: DataFrame, stored: DataFrame | None = None) -> None:
            quoted = sql.quoted(columns)
            changed.check(
                select_keys(new, quoted),
                select_keys(stored, quoted) if stored is not None and self.batch.is_exact else None,
                allows_other_keys=bool(stage.frame),
                allows_missing_keys=not (stage.keeps_every_group and is_change_exact(stage.input)),
            )

        wanted = self._restriction(keys, positions)
        if stage.frame:
            return self._recompute_ranges(
                wanted.widened(stage.frame.above, stage.frame.below), columns, check
            )
        new = self._new_rows(wanted)
        return replace_recomputed(self.batch, keys, columns, new, partial(check, new))

    def _recompute_ranges(
        self, wanted: Restriction, columns: Sequence[str], check: Callable[..., None]
    ) -> Edit:
        keys, target, quoted = wanted.keys, self.batch.target, sql.quoted(columns)
        scan, kind = keys.filter_for(target.state, quoted), keys.types[-1]
        is_large = keys.count > self.batch.tuning.small_batch_rows
        if is_large and self.may_rewrite and keys.count >= _DENSE_SHARE * target.rows_within(scan.bounds):
            strategy = RecomputeRange(
                columns[-1], grain=1 if kind in INTEGERS else "day" if kind == "date" else "hour"
            )
            grains, values = strategy.covering(kind, keys.ranges[-1])
            new = self._new_rows(wanted.by_range(values))
            check(new)
            return strategy.replace(self.batch, new, grains)
        new = self._new_rows(wanted)
        old = materialize(wanted.apply(target.located(new).where(scan.where), quoted))
        check(new, old)
        return replace_keys(old, new, keys, quoted, scan.where)

    def _apply(self, change: Delta) -> Edit:
        if change.removed is None:
            if self.is_target and self.stage.is_row_wise:  # As under `AppendRows`.
                rows = self._stored_form(change.added)
                return Edit(add=rows, add_count=self.batch.changed_size, is_materialized=False)
            added = materialize(self._stored_form(change.added))
            count = added.count()
            return Edit(add=added, add_count=count) if count else Edit()
        root, positions = self.stage.root, self._key_positions
        if self.batch.is_partial and not change.removed.isEmpty():
            raise NeedsFallback(Cause.ROWS_REMOVED, "rows were removed from a source")
        if positions and not root.volatile and self._can_subtract and (edit := self._subtract(change)):
            return edit
        repeatable = {
            i: root.output[i] for i in positions if root.output[i].id not in self.stage.unrepeatable
        }
        return self._recompute(change, repeatable) if repeatable else self.replace_all()

    def _subtract(self, change: Delta) -> Edit | None:
        """Apply the change to the stored rows. `None` if it removes a row that is not stored as it is now."""
        change, positions = change.map(self._stored_form), self._key_positions
        if inherited := self._inherited_keys():
            positions, keys = inherited
        else:
            change, quoted = change.materialized(), sql.quoted(self._columns(positions))
            keys = self._key_set(union(select_keys(rows, quoted) for rows in change.sides), positions)
        if not keys.count:
            return Edit()
        columns = self._columns(positions)
        old, scan = self.batch.target.look_up(keys, columns, like=change.added)
        edit = apply_change(materialize(old), change, keys, sql.quoted(columns), scan.where)
        # A write from outside would explain the missing row, and so would a UDF that uses a random salt.
        if edit is None and self.batch.is_exact and self.stage.root.ids.isdisjoint(self.stage.unrepeatable):
            raise BrokenInvariant(REMOVED_ROW_NOT_STORED)
        return edit

    def _inherited_keys(self) -> tuple[list[int], KeySet] | None:
        """The changed keys of a state table whose rows this stage only finishes, and their positions."""
        *_, scan = self.stage.root.walk()
        if not (self.stage.is_row_wise and isinstance(scan, Scan) and scan.table in self.state_keys):
            return None
        (stored, keys), output = self.state_keys[scan.table], self.stage.root.output
        passed_on = {
            column.id: i for i, each in enumerate(output) if (column := below(self.stage.root, scan, each))
        }
        positions = [passed_on[scan.output[i].id] for i in stored if scan.output[i].id in passed_on]
        return (positions, keys) if len(positions) == len(stored) else None

    def replace_all(self) -> Edit:
        new, positions = materialize(self.whole()), self._key_positions
        if not positions:
            return Edit(add=new, replaces_all=True)
        old, columns = materialize(self.batch.target.located(new)), sql.quoted(self._columns(positions))
        keys = profile(union(select_keys(rows, columns) for rows in (old, new)), self.batch.tuning)
        return replace_keys(old, new, keys, columns, "true")

    @cached_property
    def _key_positions(self) -> list[int]:
        """Columns to find stored rows by, where the query has no keys. Those read from a table come first."""
        root = self.stage.root
        usable = {i: c for i, c in enumerate(root.output) if is_key_type(c) and c.id not in root.volatile}
        usable = {i: c for i, c in usable.items() if c.id not in self.stage.unrepeatable} or usable
        plain = [
            i for i, column in usable.items() if not has_floats(column.type) and not is_nested(column.type)
        ]
        scanned = [i for i in plain if scanned_columns(root, usable[i])]
        return (scanned or plain or list(usable))[:_MAX_KEY_COLUMNS]
