"""Find the few rows that differ between two large sets of rows, without shuffling them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta
from dagster_ips.spark.local_rows import sums
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import is_float, is_negative_zero, is_nested

_BUCKETS = 1 << 16
_HALF = 32


@dataclass(frozen=True)
class DifferingBuckets:
    change: Delta
    """The rows of those buckets, which still have to be netted."""
    rows: int
    """About how many rows that is."""
    changed_rows: int
    """About how many of them will be left after netting, or 0 if that is unknown."""


def where_checksums_differ(change: Delta, rows: int) -> DifferingBuckets | None:
    """Leave out the buckets of the change's `rows` that are equal on both sides. `None` if all of them are.

    Rows go into buckets by 16 bits of a hash, and a bucket's checksum is the sum of another 64-bit hash.
    """
    content = _content(change.added)
    if content is None:
        return DifferingBuckets(change, rows, 0)
    bucket, checksum = f"xxhash64(1, {content}) & {_BUCKETS - 1}", f"xxhash64(2, {content})"
    hashed = change.map(lambda side: side.selectExpr(f"{bucket} AS _ips_bucket", f"{checksum} AS h"))
    # The halves are summed apart, as a sum of whole hashes would overflow.
    halves = f"shiftright(h, {_HALF})", f"(h & {(1 << _HALF) - 1}L)"
    differs = " OR ".join(f"sum({half} * {WEIGHT}) != 0" for half in halves)
    compared = hashed.weighted().groupBy("_ips_bucket").agg(F.expr(f"{differs} AS differs"))
    buckets = materialize(compared.where("differs").select("_ips_bucket"))
    (count,) = sums(buckets, "1")
    if not count:
        return None
    if count == _BUCKETS:
        return DifferingBuckets(change, rows, rows)
    differing = -_BUCKETS * math.log(1 - count / _BUCKETS)  # So many rows are expected to hit these buckets.
    test = F.expr(f"({bucket}) = _ips_bucket")
    kept = change.map(lambda side: side.join(buckets.hint("broadcast"), test, "left_semi"))
    return DifferingBuckets(kept, rows * count // _BUCKETS, round(differing))


def _content(rows: DataFrame) -> str | None:
    """Arguments for `xxhash64` that differ for any two different rows, or `None` if a type rules that out.

    The hash skips NULLs, takes -0.0 for 0.0, and ignores where one element of a nested value ends.
    """
    arguments = []
    for field in rows.schema.fields:
        name = sql.quote(field.name)
        if is_nested(field.dataType) or field.dataType.typeName() == "variant":
            return None
        arguments += [
            name,
            f"{name} IS NULL",
            *([is_negative_zero(name)] if is_float(field.dataType) else []),
        ]
    return ", ".join(arguments) or None
