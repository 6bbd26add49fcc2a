"""Aggregate the changed rows alone, and combine the result with the stored one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, with_weight
from dagster_ips.spark.edit import Edit, Removal, combine, replace_keys, without_location
from dagster_ips.spark.keys import select_keys
from dagster_ips.spark.packing import Packing
from dagster_ips.spark.rows import MAX_NARROW_COLUMNS, coalesce_if_small, materialize
from dagster_ips.spark.types import is_float, kind_of
from dagster_ips.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.strategies.batch import Batch, Input
from dagster_ips.strategies.columns import (
    require_columns,
    store_names,
)
from dagster_ips.strategies.slices import profile_keys, recompute

# Weights.
_STORED, _ADDED, _REMOVED = 0, 1, -1
# What combining shows about some of a key's measures, and the function that extends it to all of them.
_FACTS = {
    "_ips_has_removed": "bool_or",
    "_ips_subtracts": "bool_and",
    "_ips_survives": "bool_or",
    "_ips_fits": "bool_and",
    "_ips_differs": "bool_or",
    "_ips_stored": "max",
}
_VERDICTS = (
    "_ips_fits AND (NOT _ips_has_removed OR _ips_subtracts AND _ips_survives) AS _ips_is_exact",
    "_ips_differs",
    "_ips_stored",
)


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

    def increment(self, batch: Batch) -> Edit:
        (source,) = batch.sources
        change = source.unnetted_change.map(lambda rows: batch.query({source.name: rows}))
        partials, columns = materialize(change.weighted()), sql.quoted(self.keys)
        keys = profile_keys(batch, select_keys(partials, columns), self.keys, [batch.target.state])
        if not keys.count:
            return Edit()
        located, scan = batch.target.look_up(keys, self.keys, like=partials.drop(WEIGHT))
        located = materialize(located, eager=True)
        stored = without_location(located)
        rows = partials.unionByName(with_weight(stored, _STORED))
        merged = materialize(self._merged(batch, rows, keys.count))
        is_written = "_ips_is_exact AND _ips_differs"
        sums = (
            "count_if(NOT _ips_is_exact)",
            f"count_if({is_written})",
            f"sum(IF({is_written}, _ips_stored, 0))",
            "sum(_ips_stored)",
        )
        totals = coalesce_if_small(merged, keys.count, batch.tuning).selectExpr(*sums)
        inexact, written, replaced, found = totals.collect()[0]

        add = merged.where(is_written).selectExpr(*sql.quoted(stored.columns))
        edit = Edit(add=add, add_count=written) if written else Edit()
        if replaced:
            stale = keys.subset(
                select_keys(merged.where(f"{is_written} AND _ips_stored > 0"), columns), replaced
            )
            removed = located if replaced == found else stale.semi_join(located, columns)
            removal = Removal.of(removed, replaced, scan.where, stale, columns)
            edit = replace(edit, remove=removal, changed=add.unionByName(without_location(removed)))
        if not inexact:
            return edit
        unsure = keys.subset(select_keys(merged.where("NOT _ips_is_exact"), columns), inexact)
        fresh = recompute(batch, unsure.rows, self.keys)
        return combine(
            edit, replace_keys(unsure.semi_join(located, columns), fresh, keys, columns, scan.where)
        )

    def _merged(self, batch: Batch, rows: DataFrame, key_count: int) -> DataFrame:
        """One row for each key: its new values, and whether combining gave them for certain."""
        roles = {name.lower(): role for role in ("sum", "min", "max") for name in getattr(self, role)}
        measures = {
            field.name: _Measure(roles[field.name.lower()], field.dataType)
            for field in rows.schema.fields
            if field.name.lower() in roles
        }
        keys = sql.quoted(self.keys)
        if len(measures) <= MAX_NARROW_COLUMNS:
            combined = _combined(batch, coalesce_if_small(rows, key_count, batch.tuning), keys, measures)
            return combined.selectExpr(*keys, *sql.quoted(measures), *_VERDICTS)
        # Each measure takes several aggregates. So like measures become rows of one column, and then go back.
        packing = Packing.by_label(measures)
        arrays = {array: measures[names[0]] for array, names in packing.arrays.items()}
        packed = coalesce_if_small(packing.pack(rows, *keys, WEIGHT), key_count * len(measures), batch.tuning)
        cells = packed.selectExpr(
            *keys, WEIGHT, f"posexplode(arrays_zip({', '.join(arrays)})) AS (_ips_index, _ips_cell)"
        ).selectExpr(*keys, WEIGHT, "_ips_index", "_ips_cell.*")
        in_order = f"sort_array(collect_list(struct(_ips_index, {', '.join(arrays)})))"
        gathered = (
            _combined(batch, cells, [*keys, "_ips_index"], arrays)
            .groupBy(*keys)
            .agg(
                *(F.expr(f"{in_order}.{array} AS {array}") for array in arrays),
                *(F.expr(f"{function}({fact}) AS {fact}") for fact, function in _FACTS.items()),
            )
            .selectExpr(*keys, *arrays, *_VERDICTS)
        )
        return packing.unpack(
            gathered, [*self.keys, *measures, "_ips_is_exact", "_ips_differs", "_ips_stored"]
        )


@dataclass(frozen=True)
class _Measure:
    role: str
    """`sum`, `min` or `max`."""
    kind: T.DataType


def _combined(
    batch: Batch, rows: DataFrame, keys: Sequence[str], measures: Mapping[str, _Measure]
) -> DataFrame:
    """For each key, the measures' new values and the `_FACTS`, which a measure of NULLs does not affect."""

    def on(side: int, column: str) -> str:
        return f"max(IF({WEIGHT} = {side}, {column}, NULL))"

    def has(side: int) -> str:
        return f"bool_or({WEIGHT} = {side})"

    can_subtract = not (batch.is_partial or batch.has_changed_lookup)
    is_ansi = rows.sparkSession.conf.get("spark.sql.ansi.enabled") == "true"
    values, exact, survives, fits = {}, [has(_STORED), str(can_subtract)], [has(_ADDED)], []
    for name, measure in measures.items():
        q, kind = sql.quote(name), measure.kind
        untouched, kept = f"{on(_REMOVED, q)} IS NULL", f"IF({WEIGHT} = {_REMOVED}, NULL, {q})"
        if measure.role != "sum":
            values[q] = f"{measure.role}({kept})"
            is_beaten = f"{values[q]} {'<' if measure.role == 'min' else '>'} {on(_REMOVED, q)}"
            exact.append(sql.any_of([untouched, is_beaten]))
            survives.append(is_beaten)
        elif is_float(kind) or batch.is_partial:
            values[q] = f"CAST(sum({kept}) AS {sql.type_ddl(kind)})"
            exact.append(untouched)
        else:
            signed = f"IF({WEIGHT} = {_REMOVED}, {_negated(q, kind)}, {q})"
            total = values[q] = f"try_cast(try_sum({signed}) AS {sql.type_ddl(kind)})"
            # The source decides what an overflow gives. Without ANSI, an earlier one has left a NULL.
            may_hide_overflow = not is_ansi and isinstance(kind, T.DecimalType) and kind.precision == 38
            fits += [f"{total} IS NOT NULL OR count({q}) = 0", f"count({signed}) = count({q})"]
            if may_hide_overflow:
                fits.append(f"count({q}) IN (0, count(1))")
            # A total of 0 may be what is left of nothing, which is NULL. Any other total proves a row.
            exact.append(sql.any_of([untouched, f"{total} != 0", f"{on(_ADDED, q)} IS NOT NULL"]))
            survives.append(f"{total} != 0")
    same = sql.all_of([has(_STORED), *(f"{value} <=> {on(_STORED, q)}" for q, value in values.items())])
    facts = {
        "_ips_has_removed": has(_REMOVED),
        "_ips_subtracts": f"coalesce({sql.all_of(exact)}, false)",
        "_ips_survives": f"coalesce({sql.any_of(survives)}, false)",
        "_ips_fits": sql.all_of(fits),
        "_ips_differs": f"NOT {same}",
        "_ips_stored": f"count_if({WEIGHT} = {_STORED})",
    }
    results = {**{f"_ips_{i}": value for i, value in enumerate(values.values())}, **facts}
    grouped = rows.groupBy(*keys).agg(*(F.expr(f"{value} AS {name}") for name, value in results.items()))
    return grouped.selectExpr(*keys, *(f"_ips_{i} AS {q}" for i, q in enumerate(values)), *facts)


def _negated(value: str, kind: T.DataType) -> str:
    """Exact, or NULL. Spark's minus overflows on the least long, and rounds a decimal to 34 digits."""
    if not isinstance(kind, T.DecimalType):
        return f"try_subtract(0L, {value})"
    if kind.precision <= 34:
        return f"-{value}"
    digits = f"CAST({value} AS STRING)"
    return f"CAST(IF({value} < 0, substring({digits}, 2), concat('-', {digits})) AS {sql.type_ddl(kind)})"


def _kinds(rows: DataFrame) -> dict[str, str]:
    return {field.name.lower(): kind_of(field.dataType) for field in rows.schema.fields}
