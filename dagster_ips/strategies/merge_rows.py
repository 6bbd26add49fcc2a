"""Map each changed row on its own, and keep one target row for each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.bounds import Bounds, can_prune
from dagster_ips.spark import netting, sql
from dagster_ips.spark.edit import Edit, Removal, combine, plain, replace_keys
from dagster_ips.spark.keys import key_names, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name
from dagster_ips.spark.types import content_order, kind_of, type_of
from dagster_ips.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.strategies.columns import (
    names,
    quoted,
    require_columns,
    show_keys,
)
from dagster_ips.strategies.inputs import Batch, Work
from dagster_ips.strategies.key_resolver import (
    CLASH,
    COMPARE,
    GONE,
    INSERT,
    NEW,
    RECOMPUTE,
    REPLACE,
    STORED,
    UPDATE,
    KeyActions,
    KeyResolver,
)
from dagster_ips.strategies.slices import (
    look_up,
    note_partition_scan,
    profile_keys,
    recompute,
)

# Below this many stored rows, reading their versions costs less than the job that could spare it.
LARGE_TARGET_ROWS = 500_000


@dataclass(frozen=True)
class MergeRows(Strategy):
    """For a function that maps each row of one source on its own, with one target row for each key.

    Args:
        keys: Columns of the function's output. NULL equals NULL.
        latest_by: A column or a list. The greatest wins whatever the arrival order, NULL loses, and ties go
            by row content. Without it, two live rows for a key are an error.
    """

    keys: Sequence[str]
    _: KW_ONLY
    latest_by: str | Sequence[str] | None = None

    takes_one_source: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        names(self, "keys", self.keys)
        if self.latest_by is not None:
            names(self, "latest_by", self.latest_by)

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def check(self, work: Batch, output: DataFrame) -> None:
        require_columns(work, output, self.keys, "key")
        require_columns(work, output, self.latest_by or (), "latest_by column")

    def finish(self, work: Batch, output: DataFrame) -> DataFrame:
        if self.latest_by:
            return self._best(output)
        output = netting.materialize(output)
        keys = select_keys(output, quoted(self.keys))
        self._refuse(work, keys.groupBy(*keys.columns).count().where("count > 1"))
        return output

    def within(self, work: Work, expression: str, partitions: Partitions) -> DataFrame:
        (source,) = work.inputs
        output = work.call({source.name: source.current}, is_whole=True)
        where = partitions.condition(expression, kind_of(type_of(output, expression)))
        note_partition_scan(work, output, expression, partitions)
        if not self.latest_by or (bare_name(expression) or "").lower() in map(str.lower, self.keys):
            return self.finish(work, output.where(where))
        # A later version of a key may lie in another partition.
        keys = select_keys(output.where(where), quoted(self.keys)).distinct()
        return self._best(recompute(work, keys, self.keys)).where(where)

    def increment(self, work: Work) -> Edit:
        (source,) = work.inputs
        changed, columns = source.changed, quoted(self.keys)
        has_removed = not changed.is_append_only and not changed.removed.isEmpty()
        if not changed.is_append_only and not has_removed and changed.added.isEmpty():
            return Edit()
        new = netting.materialize(work.call({source.name: changed.added}))
        contest = KeyResolver(self.keys, self.latest_by or (), work.is_partial, work.has_changed_lookup)
        marks = contest.marks(new, NEW)
        if has_removed and not source.ignores_deletes:
            gone = contest.marks(work.call({source.name: changed.removed}), GONE)
            marks = marks.unionByName(netting.materialize(gone))
        keys = profile_keys(work, marks.select(*key_names(len(columns))), self.keys, [work.target])
        if not keys.count:
            return Edit()

        # Only keys and versions are read from the target here; most new rows match nothing and are appended.
        stored, scan = look_up(work, keys, self.keys)
        is_outdated = not has_removed and self._is_all_newer(work, new, scan.bounds)
        matches = netting.materialize(contest.marks(stored, STORED, is_outdated=is_outdated), now=True)
        if keys.is_distinct and not has_removed and matches.isEmpty():
            return Edit(new, keys.count)
        verdicts = contest.decide(keys, marks.unionByName(plain(matches)))
        if verdicts.any(CLASH):
            self._refuse(work, verdicts.having(CLASH).rows)

        edit = self._outright(verdicts, new, matches, plain(stored), scan.where)
        if not verdicts.any(COMPARE, RECOMPUTE):
            return edit
        old = verdicts.having(COMPARE, RECOMPUTE).keep(work.located.where(scan.where), columns)
        old = netting.materialize(old)
        rivals = [new, plain(old)] if self.latest_by else [new]
        candidates = [verdicts.having(COMPARE).keep(rows, columns) for rows in rivals]
        if verdicts.any(RECOMPUTE):
            candidates.append(recompute(work, verdicts.having(RECOMPUTE).rows, self.keys))
        winners = netting.union(candidates)
        if self.latest_by or verdicts.any(RECOMPUTE):
            winners = self.finish(work, winners)
        return combine(edit, replace_keys(old, winners, keys, columns, scan.where))

    def _is_all_newer(self, work: Work, new: DataFrame, within: Bounds) -> bool:
        """Whether the target's statistics prove that each new row beats any stored one."""
        if not self.latest_by or work.target.total(work.target.head, "total-records") < LARGE_TARGET_ROWS:
            return False
        name = sql.quote(self.latest_by[0])
        kind = kind_of(type_of(new, name))
        newest = work.stored_extent(self.latest_by[0], within).upper if can_prune(kind) else None
        if (bound := sql.literal(newest, kind)) is None:
            return False
        return new.where(f"{name} IS NULL OR {name} <= {bound}").isEmpty()

    def _outright(
        self, verdicts: KeyActions, new: DataFrame, matches: DataFrame, stored: DataFrame, where: str
    ) -> Edit:
        """The edit for the keys whose versions decide."""
        columns, add = quoted(self.keys), new
        if held_back := verdicts.counts.keys() - {UPDATE}:
            add = verdicts.having(*held_back).discard(new, columns)
        if verdicts.any(INSERT, REPLACE):
            add = add.unionByName(self._best(verdicts.having(INSERT, REPLACE).keep(new, columns)))
        beaten = verdicts.stored_rows(UPDATE, REPLACE)
        if not beaten:
            return Edit(add, verdicts.keys.count)
        stale = verdicts.having(UPDATE, REPLACE)
        located = matches if beaten == verdicts.stored_rows(*verdicts.counts) else stale.keep_keys(matches)
        removal = Removal.of(located, beaten, where, stale, columns)
        return Edit(add, verdicts.keys.count, removal, add.unionByName(stale.keep(stored, columns)))

    def _best(self, rows: DataFrame) -> DataFrame:
        order = [*quoted(self.latest_by or ()), *content_order(rows.schema)]
        window = f"PARTITION BY {', '.join(quoted(self.keys))} ORDER BY {' DESC, '.join(order)} DESC"
        ranked = rows.selectExpr("*", f"row_number() OVER ({window}) AS _ips_rank")
        return ranked.where("_ips_rank = 1").drop("_ips_rank")

    def _refuse(self, work: Batch, keys: DataFrame) -> None:
        if shown := show_keys(keys, self.keys):
            raise StrategyError(
                f"{work.table}: more than one live row has the same key, such as {shown}. Say which one wins "
                "with MergeRows(latest_by=...), or remove the duplicates from the source."
            )
