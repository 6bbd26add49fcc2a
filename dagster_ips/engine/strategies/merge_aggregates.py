"""Aggregate the changed rows alone, and combine the result with the stored one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.changed_lookups import passed_through_keys, with_stored_keys
from dagster_ips.engine.inputs.function_input import changed_outputs, recompute
from dagster_ips.engine.key_fit import KeyFit
from dagster_ips.engine.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.engine.strategies.columns import (
    require_columns,
    store_names,
)
from dagster_ips.engine.writers.partial_merge import PartialMerge
from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.query.findings import Findings
from dagster_ips.query.merge_roles import Partial, judge_groups, partial_results
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.types import iceberg_type


@dataclass(frozen=True)
class MergeAggregates(Strategy):
    """For a group by over one source whose other columns are all sums, counts, minima or maxima.

    Args:
        keys: The columns grouped by.
        sum: Output columns that are sums or counts.
        min: Output columns that are minima.
        max: Output columns that are maxima.

    Raises:
        DefinitionError: If `keys` is empty, or a column is named twice.
        StrategyError: In a run, if the output lacks a named column or has one that is not named, or if a
            column under `sum` is not a number.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.totals",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.MergeAggregates(["account"], sum=["seconds"], max=["last_day"]),
        )
        def totals(plays: DataFrame) -> DataFrame:
            return plays.groupBy("account").agg(
                F.sum("seconds").alias("seconds"), F.max("day").alias("last_day")
            )
        ```
    """

    keys: Sequence[str]
    _: KW_ONLY
    sum: Sequence[str] = ()
    min: Sequence[str] = ()
    max: Sequence[str] = ()

    takes_one_source: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        store_names(self, "keys")
        for argument in ("sum", "min", "max"):
            store_names(self, argument, may_be_empty=True)
        if len({name.lower() for name in self._columns}) < len(self._columns):
            raise DefinitionError(
                f"MergeAggregates: {self._columns} names a column twice. Give each one role."
            )

    @property
    def _columns(self) -> list[str]:
        return [*self.keys, *self.sum, *self.min, *self.max]

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        require_columns(table, output, self._columns, "column")
        kinds = _kinds(output)
        others = [name for name in kinds if name not in map(str.lower, self._columns)]
        others += [
            n for n in self.sum if not kinds[n.lower()].startswith(("int", "long", "dec", "float", "double"))
        ]
        if others:
            raise StrategyError(
                f"{table}: MergeAggregates cannot combine the columns {others}. List sums and counts "
                "under sum, minima under min and maxima under max. Anything else, such as an average or a "
                "distinct count, needs RecomputeKeys."
            )

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        found, names, columns = Findings(), [source.name for source in sources], query.columns
        partials = partial_results(query.root, names, found)
        if partials is None:
            return found + Findings(misfits=["it has no group by"])
        for role in ("keys", "sum", "min", "max"):
            for name in getattr(self, role):
                found += _judge_column(name, role, partials.get(columns[name.lower()].id))
        keys = [columns[key.lower()] for key in self.keys]
        found += judge_groups(query.root, names, keys, [c for c in columns.values() if c.id not in partials])
        found += passed_through_keys(query, sources, self.keys)
        return sum((KeyFit(query, sources, key).for_skipping_files() for key in self.keys), found)

    def increment(self, batch: Batch) -> Edit:
        (source,) = batch.sources
        if not batch.has_changed_lookup:
            partials = source.unnetted_change.map(lambda rows: batch.query({source.name: rows}))
        elif change := changed_outputs(batch):
            partials = with_stored_keys(batch, change, self.keys)
        else:
            return Edit()
        merge = PartialMerge(keys=self.keys, sum=self.sum, min=self.min, max=self.max)
        return merge.edit(batch, partials, lambda unsure: recompute(batch, unsure.rows, self.keys))


def _judge_column(name: str, role: str, partial: Partial | None) -> Findings:
    """`partial` is `None` for a column that is the same in every batch that has its group."""
    if partial is None:
        return Findings(
            misfits=[f"its column {name} is under sum, and is no sum or count"] if role == "sum" else []
        )
    if partial.role != role and (partial.role != "any" or role in ("keys", "sum")):
        return Findings(misfits=[f"its column {name} ({partial.text}) cannot be combined under {role}"])
    return Findings(
        doubts=[] if partial.is_certain else [f"only the data can tell whether {name} combines by {role}"]
    )


def _kinds(rows: DataFrame) -> dict[str, str]:
    return {field.name.lower(): iceberg_type(field.dataType) for field in rows.schema.fields}
