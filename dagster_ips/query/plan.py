"""Derive the incremental plan from the user's function. This is the way into the package."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.catalyst import Catalyst
from dagster_ips.query.code_digest import PYTHON_VERSION
from dagster_ips.query.operators import GroupedMap, Operator, Scan
from dagster_ips.query.optimizer import optimize, planning_settings
from dagster_ips.query.placeholders import Placeholders
from dagster_ips.query.plan_digest import query_digest
from dagster_ips.query.plan_reader import read_plan
from dagster_ips.query.stages import Stage, cut_into_stages
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import session

_DIGEST_VERSION = 1
"""Raise it with any change that gives the same query another digest."""


@dataclass(frozen=True)
class DerivedPlan:
    root: Operator
    """The query as it was written, before any state table."""
    stages: list[Stage]
    output: DataFrame
    """The function's result on placeholders. It has a schema, and cannot be run."""

    @property
    def states(self) -> list[Stage]:
        return self.stages[:-1]

    @property
    def target(self) -> Stage:
        return self.stages[-1]

    @property
    def digest(self) -> str:
        return digest([query_digest(self.root), [name.lower() for name in self.output.columns]])

    @property
    def shape(self) -> str:
        """Unlike `digest`, it stays the same when Spark prints an expression in a new way."""
        order = {stage.name: i for i, stage in enumerate(self.states)}

        def of(node: Operator) -> object:
            read = order.get(node.table, node.text) if isinstance(node, Scan) else None
            return [node.name, read, [c.type.simpleString() for c in node.output], *map(of, node.children)]

        return digest([[stage.method.name, of(stage.root)] for stage in self.stages])

    @property
    def must_replay(self) -> bool:
        """Whether a full refresh must go through the stages, for later batches to find the same rows."""
        return bool(self.states) or any(isinstance(node, GroupedMap) for node in self.root.walk())


def engine(spark: SparkSession) -> str:
    """What else than the query can change its digest."""
    return f"Spark {spark.version}, Python {PYTHON_VERSION}, digest {_DIGEST_VERSION}"


def derive_plan(
    spark: SparkSession,
    schemas: Mapping[str, T.StructType],
    function: Callable[[Mapping[str, DataFrame]], DataFrame],
) -> DerivedPlan:
    """Call the function once, on placeholders with these schemas. No table is read.

    Raises:
        NotIncremental: If no plan can be proved right. The function is then to be run on the whole tables.
    """
    if session.is_connect(spark):
        raise NotIncremental(
            "Spark Connect does not show its plan. Run `dagster-ips explain` on a local session, and declare "
            "the strategy that it names"
        )
    catalyst = Catalyst.of(spark)
    placeholders = Placeholders(catalyst, schemas)
    try:
        output = function(placeholders.frames)
        if not placeholders.were_run:
            with planning_settings(catalyst):
                root = read_plan(catalyst, optimize(catalyst, output), placeholders)
                return DerivedPlan(root, cut_into_stages(root), output)
    except NotIncremental:
        raise
    except Exception as error:
        if not placeholders.were_run:
            if isinstance(error, IPSError):
                raise
            raise NotIncremental(
                f"it could not be planned without its data ({session.explain(error)})"
            ) from error
    raise NotIncremental(
        "the function runs an action on its input, such as collect, count, checkpoint or a pivot without "
        "values, so its plan depends on the data. Use a join or a subquery instead"
    )
