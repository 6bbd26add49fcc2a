"""What it costs to read a large plan and derive its stages, against Spark's own planning of the query."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from statistics import median

from pyspark.sql import DataFrame, functions as F

from benchmarks.meter import Cost, in_turns, measure
from benchmarks.report import Table
from benchmarks.site import Site
from dagster_ips import Auto
from dagster_ips.engine.planning import derive_plan
from dagster_ips.query.read.parsing import parse_query

Function = Callable[[DataFrame], DataFrame]
_WARM_UP_ROUNDS, _ROUNDS = 1, 3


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
    site.spark.sql("CREATE NAMESPACE planning")
    site.spark.sql("CREATE TABLE planning.t USING iceberg AS SELECT id, int(id) AS c FROM range(1000)")
    queries = {
        "`IN` with 20,000 values": _long_list(20_000),
        "`IN` with 100,000 values": _long_list(100_000),
        "30 nested `when`": _nested_when(30, "id"),
        "30 projections with a `when`": _nested_when(30, "c"),
    }
    header = ["Query", "Reading / planning", "Spark's planning, CPU s", "Of that, the function", "Reading"]
    yield Table(header, [[name, *_compare(site, function)] for name, function in queries.items()])


def _compare(site: Site, function: Function) -> list[str]:
    """Spark parses and analyzes the query while the function runs. Reading is all that the library adds."""
    table = site.spark.table("planning.t")
    seconds: dict[str, list[float]] = {"planning": [], "function": [], "reading": []}

    def without_jit_and_gc(cost: Cost) -> float:
        return cost.cpu_seconds - cost.runtime_seconds

    def call(frames: Mapping[str, DataFrame]) -> DataFrame:
        outputs = []
        seconds["function"].append(without_jit_and_gc(measure(lambda: outputs.append(function(frames["t"])))))
        return outputs[0]

    def plan() -> object:
        return function(table)._jdf.queryExecution().executedPlan()

    def read() -> object:
        query = parse_query(site.spark, {"t": table.schema}, call)
        return query.digest, derive_plan(query, Auto()).shape

    for turn in range(_WARM_UP_ROUNDS + _ROUNDS):
        for name, contender in in_turns([("planning", plan), ("reading", read)], turn):
            seconds[name].append(without_jit_and_gc(measure(contender)))
        seconds["reading"][-1] -= seconds["function"][-1]
    planning, calling, reading = (median(each[_WARM_UP_ROUNDS:]) for each in seconds.values())
    return [f"{value:.2f}" for value in (reading / planning, planning, calling, reading)]
