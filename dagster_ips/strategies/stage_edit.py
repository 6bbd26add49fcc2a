"""Work out the edit of one stage's table, by the stage's method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pyspark.sql import DataFrame

from dagster_ips.iceberg.bounds import INTEGERS
from dagster_ips.query.builder import is_key_type
from dagster_ips.query.change_rules import change_of
from dagster_ips.query.evaluation import Evaluation, Version
from dagster_ips.query.lineage import below, scanned_columns
from dagster_ips.query.operators import Scan, has_floats
from dagster_ips.query.restriction import Restriction
from dagster_ips.query.stages import Method, Stage
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, apply_change, replace_keys
from dagster_ips.spark.keys import KeySet, profile, select_keys
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import is_nested
from dagster_ips.strategies.batch import Batch
from dagster_ips.strategies.merge_rows import MergeRows
from dagster_ips.strategies.partial_merge import PartialMerge
from dagster_ips.strategies.recompute_keys import replace_recomputed
from dagster_ips.strategies.recompute_range import RecomputeRange
from dagster_ips.strategies.slices import profile_keys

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
        if stage.method is Method.MERGE:
            return self._merge(change)
        if stage.method is Method.LATEST:
            return self._latest(change)
        if stage.method is Method.RECOMPUTE:
            keys = self.evaluation.values(stage.input, change.sides, list(stage.keys.values()))
            return self._recompute(keys, list(stage.keys))
        return self._apply(change)

    def _stored_form(self, rows: DataFrame) -> DataFrame:
        return self.conform(rows.toDF(*self.names))

    def _columns(self, positions: Sequence[int]) -> list[str]:
        return [self.names[i] for i in positions]

    def _restriction(self, keys: KeySet, positions: Sequence[int]) -> Restriction:
        return Restriction([self.stage.root.output[i] for i in positions], keys)

    def _profile(self, keys: DataFrame, positions: Sequence[int]) -> KeySet:
        tables = [self.batch.target.state, *(source.table for source in self.batch.sources)]
        return profile_keys(
            self.batch,
            materialize(keys if self.batch.is_small else keys.distinct()),
            self._columns(positions),
            tables,
        )

    def _rows_of(self, keys: DataFrame) -> DataFrame:
        """The stage's new rows for some of its keys."""
        positions = list(self.stage.keys)
        return self._new_rows(self._restriction(self._profile(keys, positions), positions))

    def _new_rows(self, wanted: Restriction) -> DataFrame:
        return materialize(self._stored_form(self.evaluation.rows(self.stage.root, Version.NEW, wanted)))

    def _latest(self, change: Delta) -> Edit:
        stage = self.stage
        strategy = MergeRows(self._columns(list(stage.keys)), latest_by=self._columns(stage.latest_by))
        rivals = change.map(lambda rows: self.evaluation.values(stage.input, [rows], stage.columns))
        return strategy.merge(self.batch, rivals.map(self._stored_form), self._rows_of)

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

    def _recompute(self, changed: DataFrame, positions: Sequence[int]) -> Edit:
        """Replace the stored rows of these keys. Nothing here needs an old value to be computed again."""
        keys, frame = self._profile(changed, positions), self.stage.frame
        if not keys.count:
            return Edit()
        wanted, columns = self._restriction(keys, positions), self._columns(positions)
        if frame:
            return self._recompute_ranges(wanted.widened(frame.above, frame.below), columns)
        return replace_recomputed(self.batch, keys, columns, self._new_rows(wanted))

    def _recompute_ranges(self, wanted: Restriction, columns: Sequence[str]) -> Edit:
        keys, target, quoted = wanted.keys, self.batch.target, sql.quoted(columns)
        scan, kind = keys.filter_for(target.state, quoted), keys.kinds[-1]
        is_large = keys.count > self.batch.tuning.small_batch_rows
        if is_large and keys.count >= _DENSE_SHARE * target.rows_within(scan.bounds):
            strategy = RecomputeRange(
                columns[-1], grain=1 if kind in INTEGERS else "day" if kind == "date" else "hour"
            )
            grains, values = strategy.covering(kind, keys.ranges[-1])
            return strategy.replace(self.batch, self._new_rows(wanted.by_range(values)), grains)
        new = self._new_rows(wanted)
        old = wanted.apply(target.located(new).where(scan.where), quoted)
        return replace_keys(materialize(old), new, keys, quoted, scan.where)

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
        if not positions:
            return self.replace_all()
        if root.volatile:
            changed = self.evaluation.values(root, change.sides, [root.output[i] for i in positions])
            return self._recompute(changed, positions)
        change = change.map(self._stored_form)
        if inherited := self._inherited_keys():
            positions, keys = inherited
        else:
            change, quoted = change.materialized(), sql.quoted(self._columns(positions))
            keys = self._profile(union(select_keys(rows, quoted) for rows in change.sides), positions)
        if not keys.count:
            return Edit()
        columns = self._columns(positions)
        old, scan = self.batch.target.look_up(keys, columns, like=change.added)
        edit = apply_change(materialize(old), change, keys, sql.quoted(columns), scan.where)
        # A removed row may not be stored as it was computed now, as when the table was written from outside.
        return edit or self._recompute(keys.rows, positions)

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
        plain = [
            i for i, column in usable.items() if not has_floats(column.type) and not is_nested(column.type)
        ]
        scanned = [i for i in plain if scanned_columns(root, usable[i])]
        return (scanned or plain or list(usable))[:_MAX_KEY_COLUMNS]
