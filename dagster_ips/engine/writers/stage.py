"""Write the table of one stage of a derived plan, by the stage's method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, partial

from pyspark.sql import DataFrame

from dagster_ips.engine.grains import Grains
from dagster_ips.engine.inputs.replayed_input import ReplayedInput, unknown_keys
from dagster_ips.engine.writers.aggregates import AggregateWriter
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.joins import JoinWriter
from dagster_ips.engine.writers.keys import KeysWriter, replace_recomputed
from dagster_ips.engine.writers.latest import LatestWriter
from dagster_ips.engine.writers.ranges import RangeWriter
from dagster_ips.iceberg.bounds import INTEGERS
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.plan.lineage import below, scanned_columns
from dagster_ips.query.plan.partials import value_counts
from dagster_ips.query.plan.stages import Method, Stage
from dagster_ips.query.read.builder import is_key_type
from dagster_ips.query.read.operators import Join, RowWise, Scan
from dagster_ips.query.read.repeatability import is_change_exact
from dagster_ips.query.replay.affected_rows import JoinChain
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.reasons import BrokenInvariant, Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, apply_change, replace_keys
from dagster_ips.spark.invariants import REMOVED_ROW_NOT_STORED, ChangedKeys
from dagster_ips.spark.keys import KeySet, key_names, profile, select_keys
from dagster_ips.spark.local_rows import is_local, sums
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.rows import has_rows, materialize, union
from dagster_ips.spark.types import has_floats, iceberg_type, is_nested

_MAX_KEY_COLUMNS = 8
_DENSE_SHARE = 0.02
"""Once this share of a range's rows has changed, their frames reach so far that all of it is replaced."""


@dataclass(frozen=True)
class StageWriter(Writer):
    query: ReplayedInput
    may_rewrite: bool
    """Whether computing a row that has not changed would give the stored row again."""
    changed_tables: Set[str]
    """Those of the stage's sources and state tables that the batch changes."""
    is_first_batch: bool = False
    is_target: bool = False
    state_keys: Mapping[str, tuple[Sequence[int], KeySet]] = field(default_factory=dict)
    """For state tables that this batch edits: the positions of their keys, and the keys that changed."""

    @property
    def stage(self) -> Stage:
        return self.query.stage

    @property
    def row_keys(self) -> Sequence[str]:
        return self._columns(self.stage.keys) if self.stage.method in (Method.MERGE, Method.LATEST) else ()

    def rows_of_partitions(self, expression: str, partitions: Partitions) -> DataFrame:
        if self.stage.frame and self.query.plain_result:
            return self._range_writer().rows_of_partitions(expression, partitions)
        return super().rows_of_partitions(expression, partitions)

    def increment(self) -> Edit:
        stage = self.stage
        if stage.method is Method.FINISH:
            is_due = self.is_first_batch or self.changed_tables
            return self.replace_all(self.query.rows()) if is_due else Edit()
        if self.query.has_unknown_removals:
            return self._with_unknown_removals()
        if edit := self._by_affected_keys():
            return edit
        if (change := self.query.input_change) is None:
            return Edit()
        if stage.method is Method.APPLY:
            return self._apply(change)
        # A partial target never subtracts, and there a key that only gains rows must keep its history.
        can_combine = change.only_adds or self._can_subtract or self.batch.is_partial
        if stage.method is Method.RECOMPUTE or not can_combine:
            return self._recompute(change, stage.keys)
        return self._merge() if stage.method is Method.MERGE else self._latest()

    def _by_affected_keys(self) -> Edit | None:
        if self.stage.method is not Method.APPLY or not self.may_rewrite:
            return None
        chain = JoinChain.below(self.stage.root, self.query.evaluation)
        return JoinWriter(self.batch, self.query, chain).increment(self.changed_tables) if chain else None

    def _with_unknown_removals(self) -> Edit:
        """The removed rows cannot be computed as they were stored, so their keys are recomputed."""
        stage = self.stage
        positions = stage.keys or self._key_positions
        columns = self._columns(i for i in positions if stage.root.output[i].id not in stage.unrepeatable)
        keys = self.query.reproducible_keys(columns)
        if self.row_keys and keys == self.row_keys:
            return self._merge() if stage.method is Method.MERGE else self._latest()
        if not keys or self.batch.is_partial:  # The sources may lack the other rows that share such a column.
            raise unknown_keys(self.batch)
        return KeysWriter(self.batch, self.query, keys).increment()

    @cached_property
    def _can_subtract(self) -> bool:
        """Whether the removed rows, computed now, take away just what they added when they were stored."""
        stage = self.stage
        measures = (stage.root.output[i].id for i in stage.measures)
        return is_change_exact(stage.input) and (stage.unrepeatable | stage.root.volatile).isdisjoint(
            measures
        )

    def _columns(self, positions: Iterable[int]) -> list[str]:
        return [self.query.names[i] for i in positions]

    def _key_set(self, keys: DataFrame, columns: Sequence[str]) -> KeySet:
        keys = materialize(keys if self.batch.is_small or is_local(keys) else keys.distinct())
        return self.batch.profile_keys(keys, columns, reads_sources=True)

    def _latest(self) -> Edit:
        stage, query, names = self.stage, self.query, self.row_keys
        writer = LatestWriter(self.batch, query, names, self._columns(stage.latest_by))
        candidates, columns = query.change(names), sql.quoted(names)
        if candidates is None:
            return Edit()
        if candidates.removed is None:
            return writer.merge(candidates)
        added = materialize(candidates.added)

        def read_again(keys: DataFrame) -> DataFrame:
            keys = keys.select(*key_names(len(columns)))
            rows = query.rows_of_keys(self._key_set(keys, names), names)
            ChangedKeys.among(keys, having_rows=select_keys(added, columns)).check(select_keys(rows, columns))
            return rows

        return writer.merge(Delta(added, candidates.removed), read_again=read_again, is_materialized=True)

    def _merge(self) -> Edit:
        stage, query, names = self.stage, self.query, self.query.names

        def with_role(*roles: str) -> list[str]:
            return [names[i] for i, measure in stage.measures.items() if measure.role in roles]

        writer = AggregateWriter(
            self.batch,
            query,
            keys=self.row_keys,
            sum=with_role("sum", "count", "rows"),
            min=with_role("min"),
            max=with_role("max"),
            counts=with_role("count", "rows"),
            row_count=next(iter(with_role("rows")), None),
            value_counts={names[i]: names[j] for i, j in value_counts(stage.measures).items()},
        )
        return writer.increment()

    def _recompute(self, change: Delta, by: Mapping[int, Expression]) -> Edit:
        """Replace the stored rows of the changed keys. No old value needs to be computed again for that.

        `by` has each key as an expression over the stage's input, under its position in the output.
        """
        stage, columns = self.stage, self._columns(by)
        key_change = change.map(
            lambda rows: self.query.evaluation.values(stage.input, [rows], list(by.values()))
        )
        changed = ChangedKeys.of([key_change], is_small=self.batch.is_small)
        keys = self.batch.profile_keys(changed.keys, columns, reads_sources=True)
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

        if stage.frame:
            wanted = self.query.restriction(keys, columns).widened(stage.frame.above, stage.frame.below)
            return self._recompute_ranges(wanted, columns, check)
        new = self.query.rows_of_keys(keys, columns)
        return replace_recomputed(self.batch, keys, columns, new, partial(check, new))

    def _recompute_ranges(
        self, wanted: Restriction, columns: Sequence[str], check: Callable[..., None]
    ) -> Edit:
        keys, target, quoted = wanted.keys, self.batch.target, sql.quoted(columns)
        scan = keys.filter_for(target.table, quoted)
        is_large = keys.count > self.batch.tuning.small_batch_rows
        if is_large and self.may_rewrite and keys.count >= _DENSE_SHARE * target.rows_within(scan.bounds):
            writer = self._range_writer()
            due = writer.grains.covering(keys.types[-1], keys.ranges[-1])
            new = materialize(self.query.rows_of_grains(writer.grains, due))
            check(new)
            return writer.replace(new, due)
        new = materialize(self.query.rows(wanted))
        old = materialize(wanted.apply(target.located(new).where(scan.where), quoted))
        check(new, old)
        return replace_keys(old, new, keys, quoted, scan.where)

    def _range_writer(self) -> RangeWriter:
        """For a stage with a window frame, whose last key is the window's order."""
        *_, position = self.stage.keys
        type_name = iceberg_type(self.stage.root.output[position].type)
        size = 1 if type_name in INTEGERS else "day" if type_name == "date" else "hour"
        return RangeWriter(self.batch, self.query, Grains(self.query.names[position], size))

    def _apply(self, change: Delta) -> Edit:
        if change.only_adds:
            if self.is_target and self._maps_each_row:  # The write is then the batch's only job.
                rows = self.query.stored_form(change.added)
                return Edit(add=rows, add_count=self.batch.changed_size, is_materialized=False)
            added = materialize(self.query.stored_form(change.added))
            (count,) = sums(added, "1")
            return Edit(add=added, add_count=count) if count else Edit()
        root, positions = self.stage.root, self._key_positions
        if self.batch.is_partial and has_rows(change.removed):
            raise NeedsFallback(Cause.ROWS_REMOVED, "rows were removed from a source")
        if positions and not root.volatile and self._can_subtract and (edit := self._subtract(change)):
            return edit
        repeatable = {
            i: root.output[i] for i in positions if root.output[i].id not in self.stage.unrepeatable
        }
        return self._recompute(change, repeatable) if repeatable else self.replace_all(self.query.rows())

    @property
    def _maps_each_row(self) -> bool:
        """Whether the stage reads one table row by row, and at most joins lookups to it."""
        lookups = self.query.lookups
        changing = [node for node in self.stage.root.walk() if node.tables - lookups]
        scans = sum(isinstance(node, Scan) for node in changing)
        return scans == 1 and all(isinstance(node, RowWise | Scan | Join) for node in changing)

    def _subtract(self, change: Delta) -> Edit | None:
        """Apply the change to the stored rows. `None` if it removes a row that is not stored as it is now."""
        change, positions = self.query.change_as_output(change), self._key_positions
        if inherited := self._inherited_keys():
            positions, keys = inherited
        else:
            change, quoted = change.materialized(), sql.quoted(self._columns(positions))
            keys = self._key_set(
                union(select_keys(rows, quoted) for rows in change.all_rows), self._columns(positions)
            )
        if not keys.count:
            return Edit()
        columns = self._columns(positions)
        old, scan = self.batch.target.look_up(keys, columns, like=change.all_rows[0])
        edit = apply_change(materialize(old), change, keys, sql.quoted(columns), scan.where)
        # A write from outside would explain the missing row, and so would a UDF that uses a random salt.
        if edit is None and self.batch.is_exact and self.stage.root.ids.isdisjoint(self.stage.unrepeatable):
            raise BrokenInvariant(REMOVED_ROW_NOT_STORED)
        return edit

    def _inherited_keys(self) -> tuple[list[int], KeySet] | None:
        """The changed keys of a state table whose rows this stage only finishes, and their positions."""
        *_, scan = self.stage.root.walk()
        if not (self.stage.root.is_row_wise and isinstance(scan, Scan) and scan.table in self.state_keys):
            return None
        (stored, keys), output = self.state_keys[scan.table], self.stage.root.output
        passed_on = {
            column.id: i for i, each in enumerate(output) if (column := below(self.stage.root, scan, each))
        }
        positions = [passed_on[scan.output[i].id] for i in stored if scan.output[i].id in passed_on]
        return (positions, keys) if len(positions) == len(stored) else None

    def replace_all(self, rows: DataFrame) -> Edit:
        """Make the table hold these rows, and write only those that differ from the stored ones."""
        new, positions = materialize(rows), self._key_positions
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
