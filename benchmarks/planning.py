"""What it costs to read a large plan and derive its stages, against Spark's own planning of the query."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import median

from pyspark.sql import DataFrame, functions as F

from benchmarks.meter import in_turns, measure
from benchmarks.report import Table
from benchmarks.site import Site
from dagster_ips.query.parsing import parse_query
from dagster_ips.query.plan import derive_plan

Function = Callable[[DataFrame], DataFrame]
_WARM_UP_ROUNDS, _ROUNDS = 2, 5


def _long_list(size: int) -> Function:
    condition = f"id IN ({', '.join(str(3 * i) for i in range(size))})"
    return lambda rows: rows.where(condition)


def _nested_when(depth: int, tested: str) -> Function:
    """If `tested` is the column that is replaced, Spark keeps a projection for each level."""

    def function(rows: DataFrame) -> DataFrame:
        for i in range(depth):
            rows = rows.withColumn("c", F.when(F.col(tested) == i, i + 2).otherwise(F.col("c")))
        return rows

    return function


def planning_cost(site: Site) -> Iterator[Table]:
    """Each contender calls the function once, as a run does."""
    site.spark.sql("CREATE NAMESPACE planning")
    site.spark.sql("CREATE TABLE planning.t USING iceberg AS SELECT id, int(id) AS c FROM range(1000)")
    queries = {
        "`IN` with 20,000 values": _long_list(20_000),
        "`IN` with 100,000 values": _long_list(100_000),
        "30 nested `when`": _nested_when(30, "id"),
        "30 projections with a `when`": _nested_when(30, "c"),
    }
    header = ["Query", "Ratio", "Spark plans it, CPU s", "The library reads it, CPU s"]
    yield Table(header, [[name, *_compare(site, function)] for name, function in queries.items()])


def _compare(site: Site, function: Function) -> list[str]:
    table = site.spark.table("planning.t")

    def plan() -> object:
        return function(table)._jdf.queryExecution().executedPlan()

    def read() -> object:
        query = parse_query(site.spark, {"t": table.schema}, lambda frames: function(frames["t"]))
        return query.digest, derive_plan(query).shape

    seconds: dict[Callable[[], object], list[float]] = {plan: [], read: []}
    for turn in range(_WARM_UP_ROUNDS + _ROUNDS):
        for contender in in_turns(list(seconds), turn):
            cost = measure(contender)
            seconds[contender].append(cost.cpu_seconds - cost.runtime_seconds)
    planned, was_read = (median(each[_WARM_UP_ROUNDS:]) for each in seconds.values())
    return [f"{was_read / planned:.2f}", f"{planned:.2f}", f"{was_read:.2f}"]
