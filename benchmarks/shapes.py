"""Tables whose cost could be a product of two sizes: a batch against a full refresh, on a 1 GB driver."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import DataFrame

from benchmarks.meter import Cost, measure
from benchmarks.report import Table, progress
from benchmarks.site import Site, in_own_jvm
from dagster_ips import (
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    iceberg_source,
    incremental_asset,
)
from dagster_ips.engine.strategies.base import Strategy

_VALUES = [f"c{i}" for i in range(1000)]
_DOUBLES = ["id", *(f"CAST(id + {i} AS DOUBLE) AS {name}" for i, name in enumerate(_VALUES))]
_LONGS = ["id % 100 AS k", "id", *(f"id + {i} AS {name}" for i, name in enumerate(_VALUES))]
_WIDE_KEY = "concat(repeat(md5(string(id)), 31), id) AS k"


def _same(rows: DataFrame) -> DataFrame:
    return rows


def _ranked(rows: DataFrame) -> DataFrame:
    return rows.selectExpr("k", "id", "rank() OVER (PARTITION BY k ORDER BY v, id) AS place")


def _summed(rows: DataFrame) -> DataFrame:
    sums = ", ".join(f"sum({name}) AS {name}" for name in _VALUES)
    return rows.sparkSession.sql(f"SELECT k, {sums} FROM {{rows}} GROUP BY k", rows=rows)


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    columns: Sequence[str]
    """The source's columns, from `id` in a range."""
    strategy: Strategy
    change: str
    """A statement on `{source}`, which has `{rows}` rows."""
    function: Callable[[DataFrame], DataFrame] = _same
    table_properties: Mapping[str, str] = field(default_factory=dict)


_DELETE_ONE = "DELETE FROM {source} WHERE id = 7"
SHAPES = [
    Shape(
        "One key, 50 of its rows updated: `RecomputeKeys`",
        260_000,
        ["1 AS k", "id", "id AS v"],
        RecomputeKeys(["k"]),
        "UPDATE {source} SET v = -1 WHERE id < 50",
    ),
    Shape(
        "Every rank of a key shifts, version 3: `RecomputeKeys`",
        4000,
        ["1 AS k", "id", "id AS v"],
        RecomputeKeys(["k"]),
        "INSERT INTO {source} VALUES (1, -1, -1)",
        _ranked,
        {"format-version": "3"},
    ),
    Shape(
        "1,000 doubles, a row deleted: `MergeRows`",
        200,
        _DOUBLES,
        MergeRows(["id"], latest_by="c0"),
        _DELETE_ONE,
    ),
    Shape("The same: `RecomputeKeys`", 200, _DOUBLES, RecomputeKeys(["id"]), _DELETE_ONE),
    Shape("The same: `RecomputeRange`", 200, _DOUBLES, RecomputeRange("id", grain=10), _DELETE_ONE),
    Shape(
        "1,000 sums, a row deleted: `MergeAggregates`",
        200,
        _LONGS,
        MergeAggregates(["k"], sum=_VALUES),
        _DELETE_ONE,
        _summed,
    ),
    Shape(
        "Keys of 1 KB, each sent again: `MergeRows`",
        300_000,
        [_WIDE_KEY, "0 AS v"],
        MergeRows(["k"], latest_by="v"),
        f"INSERT INTO {{source}} SELECT {_WIDE_KEY}, 1 FROM range({{rows}})",
    ),
]


def _race(site: Site, shape: Shape, name: str, rows: int) -> tuple[Cost, Cost]:
    """The cost of the batch, and of a full refresh of a second table from the same source."""
    source, ours, whole = (f"shapes.{name}_{part}" for part in ("source", "batch", "full"))
    site.create(source, site.spark.range(rows).selectExpr(*shape.columns), None)
    batch, full = (
        incremental_asset(
            table,
            sources={"rows": iceberg_source(source)},
            strategy=shape.strategy,
            table_properties=shape.table_properties,
        )(shape.function)
        for table in (ours, whole)
    )
    site.run(batch, "full")
    site.spark.sql(shape.change.format(source=source, rows=rows))
    costs = measure(lambda: site.run(batch)), measure(lambda: site.run(full, "full"))
    site.require_equal(ours, whole)
    return costs


def _measure(site: Site, shapes: Sequence[Shape], scales: Sequence[int]) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = []
    for number, shape in enumerate(shapes):
        _race(site, shape, f"warm_up_{number}", 100)
        for scale in scales:
            batch, full = _race(site, shape, f"s{number}_{scale}", shape.rows * scale)
            share = batch.wall_seconds / (2 * full.wall_seconds + 5)
            seconds = batch.wall_seconds, full.wall_seconds, batch.cpu_seconds, full.cpu_seconds
            found.append(
                (shape.name, f"{shape.rows * scale:,}", f"{share:.2f}", *(f"{s:.1f}" for s in seconds))
            )
            progress(" | ".join(found[-1]))
    return found


def shape_cost() -> Iterator[Table]:
    rows = in_own_jvm(_measure, SHAPES, (1, 10), driver_memory="1g")
    seconds = "Batch, wall s", "Full refresh, wall s", "Batch, CPU s", "Full refresh, CPU s"
    yield Table(("Shape", "Rows", "Share of twice a refresh plus 5 s", *seconds), rows)
