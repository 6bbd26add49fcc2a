"""Map each changed row on its own, and keep one target row for each key."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.changed_lookups import passed_through_keys, with_stored_keys
from dagster_ips.engine.inputs.function_input import (
    changed_outputs,
    note_partition_scan,
    profile_keys,
    recompute,
)
from dagster_ips.engine.key_fit import KeyFit
from dagster_ips.engine.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.engine.strategies.columns import (
    require_columns,
    show_keys,
    store_names,
)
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
from dagster_ips.query.findings import Findings
from dagster_ips.query.query import Scope
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.replay.expression_cost import is_cheap_to_repeat
from dagster_ips.query.row_independence import combining_operators, judge_ahead_of_latest, needs_other_rows
from dagster_ips.reasons import BrokenInvariant
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta, with_weight
from dagster_ips.spark.edit import Edit, Removal, combine, overwrite, replace_keys, without_location
from dagster_ips.spark.invariants import REMOVED_ROW_NOT_STORED
from dagster_ips.spark.keys import key_names, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import iceberg_type, tie_order, type_of


@dataclass(frozen=True)
class MergeRows(Strategy):
    """For a function that maps each row of one source on its own, with one target row for each key.

    Args:
        keys: Columns of the function's output. NULL equals NULL.
        latest_by: A column or a list. The greatest wins whatever the arrival order, NULL loses, and ties go
            by row content. Without it, two live rows for a key are an error.

    Raises:
        DefinitionError: If `keys` or `latest_by` is empty or repeats a column.
        StrategyError: In a run, if the output lacks one of these columns, or if two live rows have the
            same key and there is no `latest_by`.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.last_play",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.MergeRows(["account"], latest_by="day"),
        )
        def last_play(plays: DataFrame) -> DataFrame:
            return plays.select("account", "day", "seconds")
        ```
    """

    keys: Sequence[str]
    _: KW_ONLY
    latest_by: str | Sequence[str] | None = None

    takes_one_source: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        store_names(self, "keys")
        if self.latest_by is not None:
            store_names(self, "latest_by")

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    @property
    def breaks_ties(self) -> bool:
        return bool(self.latest_by)

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")
        require_columns(table, output, self.latest_by or (), "latest_by column")

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        found = sum((KeyFit(query, sources, key).for_skipping_files() for key in self.keys), Findings())
        found += passed_through_keys(query, sources, self.keys)
        keys, order = (
            [query.columns[n.lower()] for n in names] for names in (self.keys, self.latest_by or ())
        )
        for node in combining_operators(query.root, [source.name for source in sources]):
            if order:
                found += judge_ahead_of_latest(query.root, node, keys, order)
            else:
                found.misfits.append(needs_other_rows(node))
        return found

    def as_query(self, output: DataFrame) -> DataFrame:
        return self.latest(output) if self.latest_by else output

    def finish(self, batch: Batch, output: DataFrame) -> DataFrame:
        if self.latest_by:
            return self.latest(output)
        output = materialize(output)
        self._refuse_duplicates(batch, self._repeated_keys(output))
        return output

    def within(self, batch: Batch, expression: str, partitions: Partitions) -> DataFrame:
        output = batch.query({source.name: source.new for source in batch.sources}, Scope.WHOLE)
        where = partitions.condition(output, expression)
        note_partition_scan(batch, output, expression, partitions)
        if not self.latest_by or (bare_name(expression) or "").lower() in map(str.lower, self.keys):
            return self.finish(batch, output.where(where))
        # A later version of a key may lie in another partition.
        keys = select_keys(output.where(where), sql.quoted(self.keys)).distinct()
        return self.latest(recompute(batch, keys, self.keys)).where(where)

    def increment(self, batch: Batch) -> Edit:
        if (outputs := changed_outputs(batch)) is None:
            return Edit()
        outputs = with_stored_keys(batch, outputs, self.keys)
        return self.merge(batch, outputs, lambda keys: recompute(batch, keys, self.keys))

    def merge(
        self,
        batch: Batch,
        change: Delta,
        read_again: Callable[[DataFrame], DataFrame],
        *,
        is_materialized: bool = False,
        inspect: Callable[[DataFrame], None] = lambda _: None,
    ) -> Edit:
        """`change` is that of the rows that compete. `read_again` gives the live ones of some keys.

        `inspect` is called with the rows of the keys that several rows may win.
        """
        columns, removed = sql.quoted(self.keys), change.removed
        new = change.added if is_materialized else self._repeatable(batch, change.added)
        if removed is None and self.latest_by and self._replaces_much(batch, new):
            inspect(new.unionByName(batch.target.rows(like=new)))
            return self._overwrite(new, batch.target.rows(like=new))
        resolver = KeyResolver(
            self.keys, self.latest_by or (), batch.is_partial, batch.has_changed_lookup, batch.is_exact
        )
        versions = resolver.versions(new, weight=1)
        if removed is not None:
            versions = versions.unionByName(materialize(resolver.versions(removed, weight=-1)))
        keys = profile_keys(batch, versions.select(*key_names(len(columns))), self.keys, [batch.target.state])
        if not keys.count:
            return Edit()

        # Only keys and versions are read from the target here; most new rows match nothing and are appended.
        stored, scan = batch.target.look_up(keys, self.keys, like=new)
        is_outdated = removed is None and self._is_all_newer(batch, new, scan.bounds)
        matches = materialize(resolver.versions(stored, weight=0, is_outdated=is_outdated), eager=True)
        if keys.is_distinct and removed is None and matches.isEmpty():
            return Edit(add=new, add_count=keys.count)
        actions = resolver.resolve(keys, versions.unionByName(without_location(matches)))
        if actions.any(MISSING):
            raise BrokenInvariant(REMOVED_ROW_NOT_STORED)
        if actions.any(DUPLICATE):
            self._refuse_duplicates(batch, actions.having(DUPLICATE).rows)

        if actions.any(INSERT, REPLACE):
            inspect(actions.having(INSERT, REPLACE).semi_join(new, columns))
        edit = self._edit_for_resolved_keys(actions, new, matches, without_location(stored), scan.where)
        if not actions.any(COMPARE, RECOMPUTE):
            return edit
        located = batch.target.located(like=new).where(scan.where)
        old = materialize(actions.having(COMPARE, RECOMPUTE).semi_join(located, columns))
        tied = [new, without_location(old)] if self.latest_by else [new]
        candidates = [actions.having(COMPARE).semi_join(rows, columns) for rows in tied]
        if actions.any(RECOMPUTE):
            candidates.append(read_again(actions.having(RECOMPUTE).rows))
        winners = union(candidates)
        if self.latest_by or actions.any(RECOMPUTE):
            winners = materialize(winners)
            if not self._repeated_keys(winners).isEmpty():  # Sorting wide rows is dear even if they are few.
                inspect(winners)
                winners = self.finish(batch, winners)
        return combine(edit, replace_keys(old, winners, keys, columns, scan.where))

    def _repeatable(self, batch: Batch, rows: DataFrame) -> DataFrame:
        """The rows, for several jobs. All but the write need only keys and versions, as a scan gives."""
        is_large = batch.changed_size > batch.tuning.max_checkpoint_rows
        if is_large and is_cheap_to_repeat(rows, [*self.keys, *(self.latest_by or ())]):
            # Iceberg's statistics would answer some of our filters wrongly, such as one on a UUID.
            return without_pushdown(rows)
        return materialize(rows)

    def _replaces_much(self, batch: Batch, new: DataFrame) -> bool:
        """Estimates, with no shuffle, how many rows would lose to another of their key."""
        if not batch.target.is_worth_overwriting(batch.changed_size, new, batch.tuning):
            return False
        key = f"xxhash64({', '.join(sql.quoted(self.keys))}) AS key"
        keys = union(rows.selectExpr(key) for rows in (new, batch.target.rows(like=new)))
        (losers,) = keys.selectExpr("count(1) - approx_count_distinct(key, 0.02)").collect()[0]
        return batch.target.is_worth_overwriting(losers, new, batch.tuning)

    def _overwrite(self, new: DataFrame, stored: DataFrame) -> Edit:
        """Choose all the winners in one sort. A key with no new row keeps every stored row."""
        window = self._window(new)
        whole = f"{window} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
        marks = f"row_number() OVER ({window}) AS _ips_rank", f"max({WEIGHT}) OVER ({whole}) AS _ips_has_new"
        rows = union(map(with_weight, (new, stored), (1, 0))).selectExpr("*", *marks)
        columns = sql.quoted(new.columns)
        return overwrite(
            rows.where("_ips_rank = 1 OR _ips_has_new = 0").selectExpr(*columns),
            changed=rows.where("_ips_has_new = 1").selectExpr(*columns),
        )

    def _is_all_newer(self, batch: Batch, new: DataFrame, within: Bounds) -> bool:
        """Whether the target's statistics prove that each new row is later than any stored one."""
        if not self.latest_by or batch.target.row_count < batch.tuning.large_target_rows:
            return False
        name = sql.quote(self.latest_by[0])
        kind = iceberg_type(type_of(new, name))
        newest = batch.target.extent(self.latest_by[0], within).upper if can_prune(kind) else None
        if (bound := sql.literal(newest, kind)) is None:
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
            add = add.unionByName(self.latest(actions.having(INSERT, REPLACE).semi_join(new, columns)))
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

    def latest(self, rows: DataFrame) -> DataFrame:
        """The winning row of each key."""
        ranked = rows.selectExpr("*", f"row_number() OVER ({self._window(rows)}) AS _ips_rank")
        return ranked.where("_ips_rank = 1").drop("_ips_rank")

    def _window(self, rows: DataFrame) -> str:
        """Each key's rows, with the winner first."""
        content, volatile = tie_order(rows.schema, self.volatile_columns)
        # Of a row that was sent twice, the one that was loaded first stays.
        order = [*(f"{each} DESC" for each in (*sql.quoted(self.latest_by or ()), *content)), *volatile]
        return f"PARTITION BY {', '.join(sql.quoted(self.keys))} ORDER BY {', '.join(order)}"

    def _repeated_keys(self, rows: DataFrame) -> DataFrame:
        keys = select_keys(rows, sql.quoted(self.keys))
        return keys.groupBy(*keys.columns).count().where("count > 1")

    def _refuse_duplicates(self, batch: Batch, keys: DataFrame) -> None:
        if shown := show_keys(keys, self.keys):
            raise StrategyError(
                f"{batch.table}: more than one live row has the same key, such as {shown}. Say which one "
                "wins with MergeRows(latest_by=...), or remove the duplicates from the source."
            )
