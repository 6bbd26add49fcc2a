"""Maintain a chain of joins by running it once for the affected keys, and replacing their stored rows."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.inputs.replayed_input import ReplayedInput
from dagster_ips.engine.writers.keys import replace_recomputed
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.builder import is_key_type
from dagster_ips.query.read.operators import Scan
from dagster_ips.query.replay.affected_rows import JoinChain
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta, differing
from dagster_ips.spark.edit import FILE, POSITION, Edit, Removal, without_location
from dagster_ips.spark.invariants import ChangedKeys
from dagster_ips.spark.keys import KeySet, select_keys
from dagster_ips.spark.local_rows import sums
from dagster_ips.spark.row_counts import RowCounts, count_rows
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import has_floats, is_nested

_MAX_KEY_COLUMNS = 3
_NAME_OF_ID = re.compile(r"(id|key|number|_no|_sk)$", re.IGNORECASE)
_MAX_COMPARED_COLUMNS = 8


@dataclass(frozen=True)
class JoinWriter:
    """Only for a target that equals its deterministic query, as it recomputes unchanged rows."""

    batch: Batch
    query: ReplayedInput
    chain: JoinChain

    def increment(self, changed_tables: Set[str]) -> Edit | None:
        """`None` where the change rules should be used.

        They are cheaper if only the base has changed, as they need not read its unchanged rows. They are also
        cheaper for appends to the two sides of one inner join, which replace no stored row.
        """
        sides = [(join, join.children[1 - side]) for _, join, side in self.chain.joins]
        changed_joins = [join for join, other in sides if not other.tables.isdisjoint(changed_tables)]
        if not changed_joins or ([join.how for join in changed_joins] == ["inner"] and self._only_appends()):
            return None
        if not all(join.keys[0] for join in changed_joins) or not (by := self._keys()):
            return None
        affected = self.chain.affected_keys(list(by.values()))
        if not affected:
            return None if affected is None else Edit()
        columns = [self.query.names[i] for i in by]
        changed = ChangedKeys.of(map(Delta, affected), is_small=True)
        keys = self.batch.profile_keys(changed.keys, columns, reads_sources=True)
        if not keys.count:
            return Edit()
        self.query.evaluation.count_replaced(keys.count, self.chain.base)
        new = self.query.rows_of_keys(keys, columns)
        changed.check(select_keys(new, sql.quoted(columns)), allows_missing_keys=True)
        is_large = self.batch.target.row_count > self.batch.tuning.max_compared_rows
        if is_large and len(new.columns) > _MAX_COMPARED_COLUMNS and not self.batch.target.rejected:
            return self._replace_unread(keys, columns, new)
        return replace_recomputed(self.batch, keys, columns, new, lambda _: None)

    def _only_appends(self) -> bool:
        tables, scans = self.query.evaluation.tables, self.query.stage.root.walk()
        changes = (tables[s.table].unnetted_change(s.columns) for s in scans if isinstance(s, Scan))
        return all(change is None or change.removed is None for change in changes)

    def _keys(self) -> dict[int, Expression]:
        """By position in the output, columns of the base that are likely to tell its rows apart.

        Any of the base's columns would give the right rows. The fewer rows share a key, the fewer are
        computed. A column that joins a large table comes first, as the keys then filter that table too.
        """
        stage, chain = self.query.stage, self.chain
        joined: dict[int | None, int] = {}
        for i, join, side in chain.joins:
            for key in filter(None, (chain.over_base(each, i + 1) for each in join.keys[side])):
                size = chain.evaluation.size(join.children[1 - side])
                joined[key.id] = max(size, joined.get(key.id, 0))
        usable = {
            i: pushed
            for i, column in enumerate(stage.root.output)
            if is_key_type(column) and not (has_floats(column.type) or is_nested(column.type))
            if column.id not in stage.unrepeatable
            and (pushed := chain.over_base(column))
            and pushed.id is not None
        }
        ids = [i for i in usable if _NAME_OF_ID.search(self.query.names[i]) and usable[i].id not in joined]
        by_size = sorted((i for i in usable if usable[i].id in joined), key=lambda i: -joined[usable[i].id])
        ranked = dict.fromkeys([*by_size[:1], *ids[:1], *by_size, *ids, *usable])
        return {i: usable[i] for i in list(ranked)[:_MAX_KEY_COLUMNS]}

    def _replace_unread(self, keys: KeySet, columns: Sequence[str], new: DataFrame) -> Edit:
        """Replace the keys' rows without comparing them, which would decode every column of the table."""
        (old, scan), quoted = self.batch.target.look_up(keys, columns, like=new), sql.quoted(columns)
        located = materialize(
            old.selectExpr(*quoted, *(name for name in (FILE, POSITION) if name in old.columns))
        )
        by_key = Delta(new.selectExpr(*quoted), located.selectExpr(*quoted)).weighted()
        added, removed = sums(by_key, f"{WEIGHT} > 0", f"{WEIGHT} < 0")
        if not removed:
            return Edit(add=new, add_count=added) if added else Edit()
        paired = count_rows(by_key, quoted).changed
        return Edit(
            add=new if added else None,
            add_count=added,
            remove=Removal.of(located, removed, scan.where, keys, quoted),
            changed=differing(Delta(new, without_location(old)).consolidated()),
            replaced=RowCounts(changed=paired, removed=removed - paired),
        )
