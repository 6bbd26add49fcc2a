"""Keep one row for each key: the latest, if the rows have a version."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.engine.columns import (
    show_keys,
)
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.key_resolver import (
    COMPARE,
    DUPLICATE,
    INSERT,
    MISSING,
    RECOMPUTE,
    REPLACE,
    UPDATE,
    KeyActions,
    KeyResolver,
)
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.bounds import Bounds, can_prune
from dagster_ips.query.replay.expression_cost import is_cheap_to_repeat
from dagster_ips.reasons import BrokenInvariant
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta, with_weight
from dagster_ips.spark.edit import Edit, Removal, combine, overwrite, replace_keys, without_location
from dagster_ips.spark.invariants import REMOVED_ROW_NOT_STORED
from dagster_ips.spark.keys import key_names, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name
from dagster_ips.spark.pushdown_barrier import safe_to_filter, without_pushdown
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import iceberg_type, tie_order, type_of


def latest_rows(
    rows: DataFrame, keys: Sequence[str], latest_by: Sequence[str], volatile: Collection[str]
) -> DataFrame:
    """The winning row of each key. Ties go by the rows' content, apart from the `volatile` columns."""
    window = _ranking(rows, keys, latest_by, volatile)
    return (
        rows.selectExpr("*", f"row_number() OVER ({window}) AS _ips_rank")
        .where("_ips_rank = 1")
        .drop("_ips_rank")
    )


def _ranking(
    rows: DataFrame, keys: Sequence[str], latest_by: Sequence[str], volatile: Collection[str]
) -> str:
    """A window over each key's rows, with the winner first."""
    content, load_times = tie_order(rows.schema, volatile)
    # Of a row that was sent twice, the one that was loaded first stays.
    order = [*(f"{each} DESC" for each in (*sql.quoted(latest_by), *content)), *load_times]
    return f"PARTITION BY {', '.join(sql.quoted(keys))} ORDER BY {', '.join(order)}"


@dataclass(frozen=True)
class LatestWriter(Writer):
    keys: Sequence[str]
    latest_by: Sequence[str]
    """If it is empty, two live rows for one key are an error."""

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def finish(self, output: DataFrame) -> DataFrame:
        if self.latest_by:
            return self._latest(output)
        output = materialize(output)
        self._refuse_duplicates(self._repeated_keys(output))
        return output

    def rows_of_partitions(self, expression: str, partitions: Partitions) -> DataFrame:
        output = safe_to_filter(self.query.all_rows())
        where = partitions.condition(output, expression)
        self._note_partition_scan(output, expression, partitions)
        if not self.latest_by or (bare_name(expression) or "").lower() in map(str.lower, self.keys):
            return self.finish(output.where(where))
        # A later version of a key may lie in another partition.
        keys = select_keys(output.where(where), sql.quoted(self.keys)).distinct()
        return self._latest(self._rows_of(keys)).where(where)

    def increment(self) -> Edit:
        change = self.query.change(self.keys)
        return self.merge(change) if change else Edit()

    def _latest(self, rows: DataFrame) -> DataFrame:
        return latest_rows(rows, self.keys, self.latest_by, self.batch.volatile_columns)

    def _rows_of(self, keys: DataFrame) -> DataFrame:
        return self.query.rows_of_keys(self.batch.few_keys(keys), self.keys)

    def merge(
        self,
        change: Delta,
        *,
        read_again: Callable[[DataFrame], DataFrame] | None = None,
        is_materialized: bool = False,
        inspect: Callable[[DataFrame], None] = lambda _: None,
    ) -> Edit:
        """Let the changed rows compete with the stored row of their key.

        Args:
            change: The added and removed candidates.
            read_again: Gives all the live candidates of some keys. By default it asks the query.
            is_materialized: Whether the added rows are cheap to read again.
            inspect: Called with the rows of the keys that several rows may win.
        """
        columns, removed = sql.quoted(self.keys), change.removed
        new = change.added if is_materialized else self._repeatable(change.added)
        if removed is None and self.latest_by and self._replaces_much(new):
            inspect(new.unionByName(self.batch.target.rows(like=new)))
            return self._overwrite(new, self.batch.target.rows(like=new))
        resolver = KeyResolver(
            self.keys,
            self.latest_by,
            self.batch.is_partial,
            self.batch.can_reproduce_rows,
            self.batch.is_exact,
        )
        versions = resolver.versions(new, weight=1)
        if removed is not None:
            versions = versions.unionByName(materialize(resolver.versions(removed, weight=-1)))
        keys = self.batch.profile_keys(versions.select(*key_names(len(columns))), self.keys)
        if not keys.count:
            return Edit()

        # Only keys and versions are read from the target here; most new rows match nothing and are appended.
        stored, scan = self.batch.target.look_up(keys, self.keys, like=new)
        is_outdated = removed is None and self._is_all_newer(new, scan.bounds)
        matches = materialize(resolver.versions(stored, weight=0, is_outdated=is_outdated), eager=True)
        if keys.is_distinct and removed is None and matches.isEmpty():
            return Edit(add=new, add_count=keys.count)
        actions = resolver.resolve(keys, versions.unionByName(without_location(matches)))
        if actions.any(MISSING):
            raise BrokenInvariant(REMOVED_ROW_NOT_STORED)
        if actions.any(DUPLICATE):
            self._refuse_duplicates(actions.having(DUPLICATE).rows)

        if actions.any(INSERT, REPLACE):
            inspect(actions.having(INSERT, REPLACE).semi_join(new, columns))
        edit = self._edit_for_resolved_keys(actions, new, matches, without_location(stored), scan.where)
        if not actions.any(COMPARE, RECOMPUTE):
            return edit
        located = self.batch.target.located(like=new).where(scan.where)
        old = materialize(actions.having(COMPARE, RECOMPUTE).semi_join(located, columns))
        tied = [new, without_location(old)] if self.latest_by else [new]
        candidates = [actions.having(COMPARE).semi_join(rows, columns) for rows in tied]
        if actions.any(RECOMPUTE):
            candidates.append((read_again or self._rows_of)(actions.having(RECOMPUTE).rows))
        winners = union(candidates)
        if self.latest_by or actions.any(RECOMPUTE):
            winners = materialize(winners)
            # Sorting wide rows is expensive even if they are few.
            if not self._repeated_keys(winners).isEmpty():
                inspect(winners)
                winners = self.finish(winners)
        return combine(edit, replace_keys(old, winners, keys, columns, scan.where))

    def _repeatable(self, rows: DataFrame) -> DataFrame:
        """The rows, for several jobs. A plain scan is not checkpointed, as most jobs read few columns."""
        is_large = self.batch.changed_size > self.batch.tuning.max_checkpoint_rows
        if is_large and is_cheap_to_repeat(rows, [*self.keys, *self.latest_by]):
            # Iceberg's statistics would answer some of our filters wrongly, such as one on a UUID.
            return without_pushdown(rows)
        return materialize(rows)

    def _replaces_much(self, new: DataFrame) -> bool:
        """Estimates, with no shuffle, how many rows would lose to another of their key."""
        if not self.batch.target.is_worth_overwriting(self.batch.changed_size, new, self.batch.tuning):
            return False
        key = f"xxhash64({', '.join(sql.quoted(self.keys))}) AS key"
        keys = union(rows.selectExpr(key) for rows in (new, self.batch.target.rows(like=new)))
        (losers,) = keys.selectExpr("count(1) - approx_count_distinct(key, 0.02)").collect()[0]
        return self.batch.target.is_worth_overwriting(losers, new, self.batch.tuning)

    def _overwrite(self, new: DataFrame, stored: DataFrame) -> Edit:
        """Choose all the winners in one sort. A key with no new row keeps every stored row."""
        window = _ranking(new, self.keys, self.latest_by, self.batch.volatile_columns)
        whole = f"{window} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
        marks = f"row_number() OVER ({window}) AS _ips_rank", f"max({WEIGHT}) OVER ({whole}) AS _ips_has_new"
        rows = union(map(with_weight, (new, stored), (1, 0))).selectExpr("*", *marks)
        columns = sql.quoted(new.columns)
        return overwrite(
            rows.where("_ips_rank = 1 OR _ips_has_new = 0").selectExpr(*columns),
            changed=rows.where("_ips_has_new = 1").selectExpr(*columns),
        )

    def _is_all_newer(self, new: DataFrame, within: Bounds) -> bool:
        """Whether the target's statistics prove that each new row is later than any stored one."""
        if not self.latest_by or self.batch.target.row_count < self.batch.tuning.large_target_rows:
            return False
        name = sql.quote(self.latest_by[0])
        type_name = iceberg_type(type_of(new, name))
        newest = self.batch.target.extent(self.latest_by[0], within).upper if can_prune(type_name) else None
        if (bound := sql.literal(newest, type_name)) is None:
            return False
        return new.where(f"{name} IS NULL OR {name} <= {bound}").isEmpty()

    def _edit_for_resolved_keys(
        self, actions: KeyActions, new: DataFrame, matches: DataFrame, stored: DataFrame, where: str
    ) -> Edit:
        """The edit for the keys that their versions alone decide."""
        columns, add = sql.quoted(self.keys), new
        if held_back := actions.counts.keys() - {UPDATE}:
            add = actions.having(*held_back).anti_join(new, columns)
        if actions.any(INSERT, REPLACE):
            add = add.unionByName(self._latest(actions.having(INSERT, REPLACE).semi_join(new, columns)))
        replaced = actions.stored_rows(UPDATE, REPLACE)
        if not replaced:
            return Edit(add=add, add_count=actions.keys.count)
        stale = actions.having(UPDATE, REPLACE)
        if replaced < actions.stored_rows(*actions.counts):
            renamed = {name: f"{name}_stored" for name in key_names(len(columns))}
            matches = stale.semi_join(matches.withColumnsRenamed(renamed), list(renamed.values()))
        return Edit(
            add=add,
            add_count=actions.keys.count,
            remove=Removal.of(matches, replaced, where, stale, columns),
            changed=Delta(add, stale.semi_join(stored, columns)).weighted(),
            replaced=RowCounts(changed=stale.count, removed=replaced - stale.count),
        )

    def _repeated_keys(self, rows: DataFrame) -> DataFrame:
        keys = select_keys(rows, sql.quoted(self.keys))
        return keys.groupBy(*keys.columns).count().where("count > 1")

    def _refuse_duplicates(self, keys: DataFrame) -> None:
        if shown := show_keys(keys, self.keys):
            raise StrategyError(
                f"{self.batch.table}: more than one live row has the same key, such as {shown}. Say which "
                "one wins with MergeRows(latest_by=...), or remove the duplicates from the source."
            )
