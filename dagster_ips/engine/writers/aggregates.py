"""Combine stored sums, counts, minima and maxima with those of the added and removed rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.writers.base import Writer
from dagster_ips.reasons import BrokenInvariant
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta, with_weight
from dagster_ips.spark.edit import Edit, Removal, combine, replace_keys, without_location
from dagster_ips.spark.invariants import REMOVED_ROW_NOT_STORED, ChangedKeys
from dagster_ips.spark.keys import select_keys
from dagster_ips.spark.local_rows import is_local, sums
from dagster_ips.spark.packing import Packing
from dagster_ips.spark.row_counts import RowCounts
from dagster_ips.spark.rows import MAX_NARROW_COLUMNS, coalesce_if_small, materialize
from dagster_ips.spark.types import is_float

# The `WEIGHT` of a key's stored aggregate, and of the aggregates of its added and removed rows.
_STORED, _ADDED, _REMOVED = 0, 1, -1
# The flags that merging computes for each key. In a wide table they are computed for a few measures at a
# time, and then combined by the SQL function given here.
_FACTS = {
    "_ips_has_removed": "bool_or",
    "_ips_subtracts": "bool_and",
    "_ips_survives": "bool_or",
    "_ips_fits": "bool_and",
    "_ips_is_gone": "bool_or",
    "_ips_differs": "bool_or",
    "_ips_stored": "max",
    "_ips_is_negative": "bool_or",
}
_KEPT_FACTS = (
    "_ips_is_gone",
    "_ips_differs",
    "_ips_stored",
    "_ips_has_removed",
    "_ips_survives",
    "_ips_is_negative",
)
_CONCLUSIONS = (
    "_ips_is_gone OR _ips_fits AND (NOT _ips_has_removed OR _ips_subtracts AND _ips_survives) "
    "AS _ips_is_exact",
    *_KEPT_FACTS,
)


@dataclass(frozen=True, kw_only=True)
class AggregateWriter(Writer):
    """Merges a change into stored aggregates. Count columns let it apply more deletes without recomputing."""

    keys: Sequence[str]
    sum: Sequence[str]
    min: Sequence[str]
    max: Sequence[str]
    counts: Collection[str] = ()
    """The columns of `sum` that are counts, and so never NULL."""
    row_count: str | None = None
    """The `count(*)` column, which reaches 0 when a group's last row is removed."""
    value_counts: Mapping[str, str] = field(default_factory=dict)
    """By sum column, the column that counts its non-NULL inputs. The sum is NULL when that count is 0."""

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def increment(self) -> Edit:
        change = self.query.change(self.keys, is_net=False)
        return self._merge(change) if change else Edit()

    def _merge(self, change: Delta) -> Edit:
        """`change` has the aggregates of the added rows and those of the removed rows."""
        batch = self.batch
        partials, columns = materialize(change.weighted()), sql.quoted(self.keys)
        keys = batch.profile_keys(select_keys(partials, columns), self.keys)
        if not keys.count:
            return Edit()
        located, scan = batch.target.look_up(keys, self.keys, like=partials.drop(WEIGHT))
        located = materialize(located, eager=True)
        stored = without_location(located)
        rows = partials.unionByName(with_weight(stored, _STORED))
        merged = materialize(self._merged(batch, rows, keys.count))
        is_written = "_ips_is_exact AND _ips_differs"
        inexact, written, replaced, found, gone, updated, missing, negative = sums(
            merged if is_local(merged) else coalesce_if_small(merged, keys.count, batch.tuning),
            "NOT _ips_is_exact",
            is_written,
            f"IF({is_written}, _ips_stored, 0)",
            "_ips_stored",
            "_ips_is_gone",
            f"{is_written} AND _ips_stored > 0 AND NOT _ips_is_gone",
            "_ips_has_removed AND _ips_stored = 0",
            "_ips_is_negative",
        )
        if batch.is_exact and missing:
            raise BrokenInvariant(REMOVED_ROW_NOT_STORED)
        if batch.is_exact and negative:
            raise BrokenInvariant("a count fell below zero")

        add = merged.where(f"{is_written} AND NOT _ips_is_gone").selectExpr(*sql.quoted(stored.columns))
        edit = Edit(add=add, add_count=written - gone) if written > gone else Edit()
        if replaced:
            stale = keys.subset(
                select_keys(merged.where(f"{is_written} AND _ips_stored > 0"), columns), replaced
            )
            removed = located if replaced == found else stale.semi_join(located, columns)
            removal = Removal.of(removed, replaced, scan.where, stale, columns)
            changed = Delta(add, without_location(removed)).weighted()
            counts = RowCounts(changed=updated, removed=replaced - updated)
            edit = replace(edit, remove=removal, changed=changed, replaced=counts)
        if inexact:
            groups = merged.where("NOT _ips_is_exact")
            unsure = keys.subset(select_keys(groups, columns), inexact)
            old = unsure.semi_join(located, columns)
            new = self.query.rows_of_keys(batch.few_keys(unsure.rows), self.keys)
            if batch.is_exact:
                surviving = select_keys(groups.where("_ips_survives"), columns)
                ChangedKeys.among(unsure.rows, having_rows=surviving).check(select_keys(new, columns))
            edit = combine(edit, replace_keys(old, new, keys, columns, scan.where))
        return replace(edit, keys=keys)

    def _merged(self, batch: Batch, rows: DataFrame, key_count: int) -> DataFrame:
        """One row for each key: its merged values, and `_ips_is_exact`, false if it needs recomputing."""
        roles = {name.lower(): role for role in ("sum", "min", "max") for name in getattr(self, role)}
        roles |= {name.lower(): "rows" if name == self.row_count else "count" for name in self.counts}
        measures = {
            field.name: _Measure(roles[field.name.lower()], field.dataType)
            for field in rows.schema.fields
            if field.name.lower() in roles
        }
        keys = sql.quoted(self.keys)
        if len(measures) <= MAX_NARROW_COLUMNS:
            rows = coalesce_if_small(rows, key_count, batch.tuning)
            combined = _combined(batch, rows, keys, measures, self.value_counts)
            return combined.selectExpr(*keys, *sql.quoted(measures), *_CONCLUSIONS)
        # Each measure takes several aggregate functions, which is slow for a wide table. So measures of the
        # same role and type are unpivoted into one column, merged, and pivoted back.
        packing = Packing.by_label(measures)
        arrays = {array: measures[names[0]] for array, names in packing.arrays.items()}
        packed = coalesce_if_small(packing.pack(rows, *keys, WEIGHT), key_count * len(measures), batch.tuning)
        cells = packed.selectExpr(
            *keys, WEIGHT, f"posexplode(arrays_zip({', '.join(arrays)})) AS (_ips_index, _ips_cell)"
        ).selectExpr(*keys, WEIGHT, "_ips_index", "_ips_cell.*")
        in_order = f"sort_array(collect_list(struct(_ips_index, {', '.join(arrays)})))"
        gathered = (
            _combined(batch, cells, [*keys, "_ips_index"], arrays, {})
            .groupBy(*keys)
            .agg(
                *(F.expr(f"{in_order}.{array} AS {array}") for array in arrays),
                *(F.expr(f"{function}({fact}) AS {fact}") for fact, function in _FACTS.items()),
            )
            .selectExpr(*keys, *arrays, *_CONCLUSIONS)
        )
        return packing.unpack(gathered, [*self.keys, *measures, "_ips_is_exact", *_KEPT_FACTS])


@dataclass(frozen=True)
class _Measure:
    role: str
    """`sum`, `min`, `max`, `count`, or `rows` for the count of all rows."""
    type: T.DataType


def _combined(
    batch: Batch,
    rows: DataFrame,
    keys: Sequence[str],
    measures: Mapping[str, _Measure],
    value_counts: Mapping[str, str],
) -> DataFrame:
    """For each key, the measures' new values and the `_FACTS`. An all-NULL measure affects no fact."""

    def on(side: int, column: str) -> str:
        return f"max(IF({WEIGHT} = {side}, {column}, NULL))"

    def has(side: int) -> str:
        return f"bool_or({WEIGHT} = {side})"

    can_subtract = batch.can_reproduce_rows and not batch.is_partial
    is_ansi = rows.sparkSession.conf.get("spark.sql.ansi.enabled") == "true"
    values, exact, survives, fits = {}, [has(_STORED), str(can_subtract)], [has(_ADDED)], []

    def is_zero(count: str | None) -> str:
        if count is None or not can_subtract:
            return "false"
        return f"coalesce(sum({sql.quote(count)} * IF({WEIGHT} = {_REMOVED}, -1, 1)) = 0, false)"

    for name, measure in measures.items():
        q, data_type = sql.quote(name), measure.type
        untouched, kept = f"{on(_REMOVED, q)} IS NULL", f"IF({WEIGHT} = {_REMOVED}, NULL, {q})"
        is_null = is_zero(value_counts.get(name))
        if measure.role in ("min", "max"):
            values[q] = f"{measure.role}({kept})"
            is_beaten = f"{values[q]} {'<' if measure.role == 'min' else '>'} {on(_REMOVED, q)}"
            exact.append(sql.any_of([untouched, is_beaten]))
            survives.append(is_beaten)
        elif is_float(data_type) or batch.is_partial:
            values[q] = f"CAST(sum({kept}) AS {sql.type_ddl(data_type)})"
            exact.append(sql.any_of([untouched, is_null]))
        else:
            signed = f"IF({WEIGHT} = {_REMOVED}, {_negated(q, data_type)}, {q})"
            total = values[q] = f"try_cast(try_sum({signed}) AS {sql.type_ddl(data_type)})"
            # On overflow, recompute the group from the source. Without ANSI mode, a stored NULL may be an
            # earlier overflow.
            may_hide_overflow = (
                not is_ansi and isinstance(data_type, T.DecimalType) and data_type.precision == 38
            )
            is_whole = [f"{total} IS NOT NULL OR count({q}) = 0", f"count({signed}) = count({q})"]
            if may_hide_overflow:
                is_whole.append(f"count({q}) IN (0, count(1))")
            fits += is_whole
            # A total of 0 may mean that no value is left, and the sum is NULL. Any other total proves that a
            # row is left.
            if measure.role == "sum" and name not in value_counts:
                exact.append(sql.any_of([untouched, f"{total} != 0", f"{on(_ADDED, q)} IS NOT NULL"]))
            survives.append(sql.all_of([*is_whole, f"{total} != 0"]))
        if name in value_counts:
            values[q] = f"IF({is_null}, NULL, {values[q]})"
    counts = (values[sql.quote(name)] for name, each in measures.items() if each.role in ("count", "rows"))
    row_count = next((name for name, measure in measures.items() if measure.role == "rows"), None)
    same = sql.all_of([has(_STORED), *(f"{value} <=> {on(_STORED, q)}" for q, value in values.items())])
    facts = {
        "_ips_has_removed": has(_REMOVED),
        "_ips_subtracts": f"coalesce({sql.all_of(exact)}, false)",
        "_ips_survives": f"coalesce({sql.any_of(survives)}, false)",
        "_ips_fits": sql.all_of(fits),
        "_ips_is_gone": f"{has(_STORED)} AND {is_zero(row_count)}",
        "_ips_differs": f"NOT {same}",
        "_ips_stored": f"count_if({WEIGHT} = {_STORED})",
        "_ips_is_negative": f"coalesce({sql.any_of(f'{count} < 0' for count in counts)}, false)",
    }
    results = {**{f"_ips_{i}": value for i, value in enumerate(values.values())}, **facts}
    grouped = rows.groupBy(*keys).agg(*(F.expr(f"{value} AS {name}") for name, value in results.items()))
    return grouped.selectExpr(*keys, *(f"_ips_{i} AS {q}" for i, q in enumerate(values)), *facts)


def _negated(value: str, data_type: T.DataType) -> str:
    """SQL for `-value`, or NULL on overflow.

    Spark's own minus overflows on the smallest long, and rounds a decimal to 34 digits.
    """
    if not isinstance(data_type, T.DecimalType):
        return f"try_subtract(0L, {value})"
    if data_type.precision <= 34:
        return f"-{value}"
    digits = f"CAST({value} AS STRING)"
    return (
        f"CAST(IF({value} < 0, substring({digits}, 2), concat('-', {digits})) AS {sql.type_ddl(data_type)})"
    )
