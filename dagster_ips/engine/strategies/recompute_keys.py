"""Recompute the keys that changed, from all their rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.inputs.function_input import profile_keys
from dagster_ips.engine.key_fit import KeyFit
from dagster_ips.engine.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.engine.strategies.columns import (
    require_columns,
    require_same_type,
    required_expression,
    show_keys,
    store_names,
)
from dagster_ips.errors import StrategyError
from dagster_ips.query.findings import Findings, label
from dagster_ips.query.read.operators import FullJoin, Join, Union
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.row_independence import (
    combining_operators,
    follows,
)
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, overwrite, replace_keys, without_location
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.rows import materialize, union

_KEY = "_ips_key"


@dataclass(frozen=True)
class RecomputeKeys(Strategy):
    """For a function that computes each key's output from that key's input: group by, window, join.

    Args:
        keys: Target columns. Where the query cannot be read, each source has them or maps them in
            `Source(columns=)`.

    Raises:
        DefinitionError: If `keys` is empty or repeats a column.
        StrategyError: In a run, if the output or a source lacks a key column, if its type differs between
            them, or if the function returns keys that it was not given.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.audience",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.RecomputeKeys(["day"]),
        )
        def audience(plays: DataFrame) -> DataFrame:
            return plays.groupBy("day").agg(F.count_distinct("account").alias("accounts"))
        ```
    """

    keys: Sequence[str]

    recomputes: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        store_names(self, "keys")

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")
        for key in self.keys:
            require_same_type(table, sources, output, key)

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        found = sum((KeyFit(query, sources, key).for_recomputing() for key in self.keys), Findings())
        names = [source.name for source in sources]
        for node in combining_operators(query.root, names):
            if isinstance(node, Union | Join | FullJoin) and not all(
                follows(c, names) for c in node.children
            ):
                found.misfits.append(f"its {label(node)} gives rows for keys that have no source row")
        return found

    def increment(self, batch: Batch) -> Edit:
        expressions = {s.name: [required_expression(s, key) for key in self.keys] for s in batch.sources}
        changed = union(_changed_keys(batch, s, expressions[s.name]) for s in batch.sources if s.changed_size)
        keys = profile_keys(
            batch, materialize(changed.distinct()), self.keys, (s.table for s in batch.sources)
        )
        if not keys.count:
            return Edit()
        slices = {}
        for source in batch.sources:
            slices[source.name], scan = keys.restrict(source.new, source.table, expressions[source.name])
            source.note_scan(scan.bounds)
        output, columns = materialize(batch.query(slices)), sql.quoted(self.keys)
        if stray := show_keys(select_keys(keys.anti_join(output, columns), columns), self.keys):
            raise StrategyError(
                f"{batch.table}: the function returned keys that it was not given, such as {stray}. Under "
                "RecomputeKeys it must keep the keys of its input; if it derives one, say how in "
                "Source(columns=)."
            )
        return replace_recomputed(batch, keys, self.keys, output)


def _changed_keys(batch: Batch, source: Input, expressions: Sequence[str]) -> DataFrame:
    """Netting rewritten files shuffles every row. Where keys are large, a checksum for each spares that."""

    def keys_of(change: Delta) -> DataFrame:
        return union(select_keys(rows, expressions) for rows in change.sides)

    files = None if batch.is_small else source.rewritten_files
    if files is None:
        return keys_of(source.unnetted_change)
    some_keys = select_keys(files.added, expressions).limit(batch.tuning.small_batch_rows).distinct()
    if not 0 < some_keys.count() <= batch.tuning.max_literal_keys:
        return keys_of(source.unnetted_change)
    key = sql.struct(expressions)
    sums = materialize(files.checksums(key))
    differing, alike = (
        sums.where(test).select(F.col("g").alias(_KEY)) for test in ("differs", "NOT differs")
    )
    certain = differing.select(f"{_KEY}.*").toDF(*key_names(len(expressions)))
    if alike.isEmpty():
        return certain
    rest = files.map(lambda rows: rows.join(alike, F.expr(f"{key} <=> {_KEY}"), "left_semi"))
    return certain.unionByName(keys_of(rest.net()))


def replace_recomputed(
    batch: Batch,
    keys: KeySet,
    names: Sequence[str],
    output: DataFrame,
    check: Callable[[DataFrame | None], None] = lambda _: None,
) -> Edit:
    """Put the materialized output in place of the stored rows of these keys.

    `check` is called with those stored rows, or with `None` if reading them again would be expensive.
    """
    (old, scan), columns = batch.target.look_up(keys, names, like=output), sql.quoted(names)
    if _replaces_much(batch, old, output):
        check(None)
        kept = keys.anti_join(batch.target.rows(like=output), columns)
        return overwrite(output.unionByName(kept), changed=output.unionByName(without_location(old)))
    old = materialize(old)
    check(old)
    return replace_keys(old, output, keys, columns, scan.where)


def _replaces_much(batch: Batch, old: DataFrame, output: DataFrame) -> bool:
    """Counting `old` scans the target, so cheaper numbers must first show that it may be large."""

    def is_much(rows: int) -> bool:
        return batch.target.is_worth_overwriting(rows, output, batch.tuning)

    return (
        is_much(batch.target.row_count)
        and is_much(output.count() + batch.changed_size)
        and is_much(old.count())
    )
