"""Map each changed row on its own, and keep one target row for each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, Window, functions as F

from dagster_ips.errors import StrategyError
from dagster_ips.spark import netting, sql
from dagster_ips.spark.edit import Edit, combine, replace_keys
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.strategies import base
from dagster_ips.spark.strategies.base import Strategy, Work
from dagster_ips.spark.types import content, kind_of, type_of

# What becomes of a key that is stored already, was removed, or came more than once.
_KEEP = "keep"  # The stored row wins.
_INSERT = "insert"  # Nothing is stored, and the best new row goes in.
_REPLACE = "replace"  # The best new row wins outright.
_COMPARE = "compare"  # It takes the stored row's content to tell.
_RECOMPUTE = "recompute"  # It takes the source to tell.
_CLASH = "clash"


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
    table_properties: ClassVar[Mapping[str, str]] = base.MERGE_ON_READ

    def __post_init__(self) -> None:
        base.names(self, "keys", self.keys)
        if self.latest_by is not None:
            base.names(self, "latest_by", self.latest_by)

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def check(self, work: Work, output: DataFrame) -> None:
        base.require_columns(work, output, self.keys, "key")
        base.require_columns(work, output, self.latest_by or (), "latest_by column")

    def finish(self, work: Work, output: DataFrame) -> DataFrame:
        if self.latest_by:
            return self._best(output)
        output = netting.materialize(output)
        keys = select_keys(output, base.quoted(self.keys))
        self._refuse(work, keys.groupBy(*keys.columns).count().where("count > 1"))
        return output

    def within(self, work: Work, expression: str, partitions: Partitions) -> DataFrame:
        (source,) = work.inputs
        output = work.call({source.name: source.current})
        where = partitions.condition(expression, kind_of(type_of(output, expression)))
        base.note_partition_scan(work, output, expression, partitions)
        if not self.latest_by or expression.strip("()`").lower() in map(str.lower, self.keys):
            return self.finish(work, output.where(where))
        # A later version of a key may lie in another partition.
        keys = select_keys(output.where(where), base.quoted(self.keys)).distinct()
        return self._best(base.recompute(work, keys, self.keys)).where(where)

    def increment(self, work: Work) -> Edit:
        (source,) = work.inputs
        changed, columns = source.changed, base.quoted(self.keys)
        has_removed = not changed.is_append_only and not changed.removed.isEmpty()
        if not changed.is_append_only and not has_removed and changed.added.isEmpty():
            return Edit()
        new = netting.materialize(work.call({source.name: changed.added}))
        marks = self._marks(new, "new")
        if has_removed and not source.ignores_deletes:
            marks = marks.unionByName(
                netting.materialize(self._marks(work.call({source.name: changed.removed}), "gone"))
            )
        keys = base.profile_keys(work, marks.select(*key_names(len(columns))), self.keys, [work.target])
        if not keys.count:
            return Edit()
        where = base.stored_filter(work, keys, columns).where
        stored = work.stored.where(where)

        # Only keys and versions are read from the target here; most new rows match nothing and are appended.
        verdicts = self._verdicts(work, marks.unionByName(self._marks(keys.keep(stored, columns), "stored")))
        counts = {row[0]: row[1] for row in verdicts.groupBy("verdict").count().collect()}

        def having(*wanted: str) -> KeySet:
            return keys.narrowed(
                verdicts.where(F.col("verdict").isin(*wanted)), sum(counts.get(v, 0) for v in wanted)
            )

        if _CLASH in counts:
            self._refuse(work, having(_CLASH).rows)
        if not counts:
            return Edit(new, keys.count)
        add = having(*counts).discard(new, columns)
        if _INSERT in counts or _REPLACE in counts:
            add = add.unionByName(self._best(having(_INSERT, _REPLACE).keep(new, columns)))
        edit = Edit(add, keys.count)
        if _REPLACE in counts:
            changed_rows = add.unionByName(having(_REPLACE).keep(stored, columns))
            edit = Edit(add, keys.count, where, having(_REPLACE), columns, changed_rows)
        if _COMPARE not in counts and _RECOMPUTE not in counts:
            return edit

        old = netting.materialize(having(_COMPARE, _RECOMPUTE).keep(stored, columns))
        candidates = [
            having(_COMPARE).keep(rows, columns) for rows in ([new, old] if self.latest_by else [new])
        ]
        if _RECOMPUTE in counts:
            candidates.append(base.recompute(work, having(_RECOMPUTE).rows, self.keys))
        winners = netting.union(candidates)
        if self.latest_by or _RECOMPUTE in counts:
            winners = self.finish(work, winners)
        return combine(edit, replace_keys(old, winners, keys, columns, where))

    def _marks(self, rows: DataFrame, side: str) -> DataFrame:
        latest = base.quoted(self.latest_by or ())
        members = ", ".join(f"'f{i}', {name}" for i, name in enumerate(latest))
        version = f"named_struct({members})" if len(latest) > 1 else latest[0] if latest else "0"
        return select_keys(rows, base.quoted(self.keys), f"'{side}' AS side", f"{version} AS version")

    def _verdicts(self, work: Work, marks: DataFrame) -> DataFrame:
        sides = ("new", "gone", "stored")
        sums = [F.expr(f"count_if(side = '{side}') AS n_{side}") for side in sides]
        sums += [F.expr(f"max(IF(side = '{side}', version, NULL)) AS {side}") for side in sides]
        per_key = marks.groupBy(*key_names(len(self.keys))).agg(*sums)

        def beats(a: str, b: str) -> str:
            return f"coalesce({a} > {b}, {a} IS NOT NULL)"

        if self.latest_by:
            cases = [
                (f"n_stored > 0 AND {beats('new', 'stored')}", _REPLACE),
                (f"n_gone > 0 AND NOT {beats('stored', 'gone')}", _RECOMPUTE),
                ("n_stored = 0", _INSERT),
                (f"n_new = 0 OR {beats('stored', 'new')}", _KEEP),
            ]
        else:
            # A partial target holds rows that the source does not, so only the source can show a clash.
            cases = [("n_new > 1", _CLASH), ("n_gone = 0", _RECOMPUTE if work.is_partial else _CLASH)]
        verdict = (
            f"CASE {' '.join(f'WHEN {test} THEN {sql.text(v)}' for test, v in cases)} ELSE '{_COMPARE}' END"
        )
        contested = per_key.where("n_new + n_stored > 1 OR n_gone > 0")
        return netting.materialize(contested.selectExpr(*key_names(len(self.keys)), f"{verdict} AS verdict"))

    def _best(self, rows: DataFrame) -> DataFrame:
        order = [*map(sql.column, self.latest_by or ()), *content(rows.schema)]
        window = Window.partitionBy(*map(sql.column, self.keys)).orderBy(
            *(c.desc_nulls_last() for c in order)
        )
        return (
            rows.withColumn("_ips_rank", F.row_number().over(window)).where("_ips_rank = 1").drop("_ips_rank")
        )

    def _refuse(self, work: Work, keys: DataFrame) -> None:
        if shown := base.show_keys(keys, self.keys):
            raise StrategyError(
                f"{work.table}: more than one live row has the same key, such as {shown}. Say which one wins "
                "with MergeRows(latest_by=...), or remove the duplicates from the source."
            )
