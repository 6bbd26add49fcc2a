"""Find the rows by which a table differs from what it should hold."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Window, functions as F, types as T

from dagster_ips.spark import sql
from dagster_ips.spark.delta import ADDED_COPIES, WEIGHT, Delta, WeightedDelta
from dagster_ips.spark.rows import Sample, materialize, sample
from dagster_ips.spark.types import comparable, has_floats

# A floating-point sum depends on the order of its terms, by about this relative error.
_RELATIVE_ERROR = {"double": 1e-12, "float": 1e-6}
_VALUES, _REST, _NUMBERS, _RANK, _IS_CLOSE = (
    f"_ips_{name}" for name in ("values", "rest", "numbers", "rank", "close")
)


@dataclass(frozen=True)
class Difference:
    """How two multisets of rows differ. A row that is stored twice and expected once is one extra row."""

    expected_rows: int
    stored_rows: int
    missing_rows: int
    extra_rows: int
    missing_sample: Sample = ()
    extra_sample: Sample = ()
    missing_columns: tuple[str, ...] = ()
    """Columns that the function returns and the target lacks. Rows are compared without them."""
    extra_columns: tuple[str, ...] = ()
    """Columns that the asset has published, and that the function does not return now."""

    @property
    def exists(self) -> bool:
        return bool(self.missing_rows or self.extra_rows or self.missing_columns or self.extra_columns)


def compare(
    stored: DataFrame,
    expected: DataFrame,
    *,
    summed: Collection[str],
    ignored: Collection[str] = (),
    tolerance: float = 0,
    samples: int = 0,
) -> Difference:
    """Compare two multisets of rows. Values must be equal, except for floats in the columns `summed`.

    Those floats may differ in their last digits, or by `tolerance`. The tolerance is relative, and absolute
    for values below 1.
    """
    columns = sql.quoted(name for name in expected.columns if name not in ignored) or ["'a row' AS row"]
    both = Delta(added=expected, removed=stored).map(lambda side: side.selectExpr(*columns))
    rows = materialize(both.consolidated(sorts_maps=True))
    sums = (ADDED_COPIES, f"greatest({WEIGHT}, 0)", f"greatest(-{WEIGHT}, 0)")
    expected_rows, missing_rows, extra_rows = rows.selectExpr(
        *(f"coalesce(sum({s}), 0)" for s in sums)
    ).collect()[0]
    stored_rows = expected_rows - missing_rows + extra_rows
    missing, extra = WeightedDelta.from_consolidated(rows).sides
    inexact = [f.name for f in missing.schema.fields if f.name in summed and has_floats(f.dataType)]
    if missing_rows and extra_rows and inexact:
        missing, extra = _without_near_pairs(missing, extra, inexact, tolerance)
        pairs = missing_rows - missing.count()
        missing_rows, extra_rows = missing_rows - pairs, extra_rows - pairs
    return Difference(
        expected_rows,
        stored_rows,
        missing_rows,
        extra_rows,
        sample(missing, samples) if missing_rows and samples else (),
        sample(extra, samples) if extra_rows and samples else (),
    )


def _without_near_pairs(
    missing: DataFrame, extra: DataFrame, inexact: list[str], tolerance: float
) -> tuple[DataFrame, DataFrame]:
    """Remove the pairs of a missing and an extra row that differ only by floating-point error.

    Rows that are equal in their other values are sorted by their floats, and paired by rank. Rounding the
    floats instead would separate close values on either side of a boundary.
    """
    fields = missing.schema.fields
    rows = Delta(added=missing, removed=extra).weighted()
    values = {
        f.name: F.expr(comparable(sql.quote(f.name), f.dataType)).alias(f"f{i}") for i, f in enumerate(fields)
    }
    rows = rows.withColumn(_VALUES, F.struct(*(values[name] for name in inexact)))
    data_type = rows.schema[_VALUES].dataType
    exact = [value for name, value in values.items() if name not in inexact]
    rows = rows.withColumn(_REST, F.struct(*exact, _blanked(F.col(_VALUES), data_type).alias("shape")))
    rows = rows.withColumn(_NUMBERS, _numbers(F.col(_VALUES), data_type))
    rows = rows.withColumn(_RANK, F.row_number().over(Window.partitionBy(_REST, WEIGHT).orderBy(_NUMBERS)))
    pair = Window.partitionBy(_REST, _RANK)
    rows = rows.select(
        *(sql.column(f.name) for f in fields),
        WEIGHT,
        F.collect_list(_NUMBERS).over(pair).alias(_NUMBERS),
    )
    near = F.zip_with(F.get(_NUMBERS, 0), F.get(_NUMBERS, 1), lambda a, b: _is_near(a, b, tolerance))
    rows = rows.withColumn(_IS_CLOSE, F.coalesce(F.forall(near, lambda is_near: is_near), F.lit(False)))
    left = materialize(rows.where(~F.col(_IS_CLOSE)).drop(_NUMBERS, _IS_CLOSE))
    return left.where(f"{WEIGHT} > 0").drop(WEIGHT), left.where(f"{WEIGHT} < 0").drop(WEIGHT)


def _is_near(a: Column, b: Column, tolerance: float) -> Column:
    x, y = a["value"], b["value"]
    gap, size = F.abs(x - y), F.least(F.abs(x), F.abs(y))
    is_tolerated = (gap < math.inf) & (gap <= tolerance * F.greatest(size, F.lit(1)))
    return x.eqNullSafe(y) | (gap < a["error"] * size) | is_tolerated


def _blanked(value: Column, data_type: T.DataType) -> Column:
    """The result of `comparable`, with each float replaced by whether it is NULL."""
    if isinstance(data_type, T.StructType):
        members = (_blanked(value[f.name], f.dataType).alias(f.name) for f in data_type.fields)
        return F.when(value.isNotNull(), F.struct(*members))
    if isinstance(data_type, T.ArrayType):
        element_type = data_type.elementType
        return F.transform(value, lambda element: _blanked(element, element_type))
    return value.isNull() if data_type.typeName() in _RELATIVE_ERROR else value


def _numbers(value: Column, data_type: T.DataType) -> Column:
    """The floats in a result of `comparable` as one array, each with its allowed relative error."""
    if isinstance(data_type, T.StructType):
        return F.concat(
            *(_numbers(value[f.name], f.dataType) for f in data_type.fields if has_floats(f.dataType))
        )
    if isinstance(data_type, T.ArrayType):
        element_type = data_type.elementType
        inner = F.flatten(F.transform(value, lambda element: _numbers(element, element_type)))
        return F.coalesce(inner, F.array().cast("array<struct<value:double,error:double>>"))
    error = F.lit(_RELATIVE_ERROR[data_type.typeName()])
    return F.array(F.struct(value.cast("double").alias("value"), error.alias("error")))
