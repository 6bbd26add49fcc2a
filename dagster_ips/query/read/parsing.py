"""Read the user's function as a tree of operators. This module is the package's entry point."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.jvm.catalyst import Catalyst, Column
from dagster_ips.query.identity.code_digest import PYTHON_VERSION
from dagster_ips.query.identity.plan_digest import jvm_functions, query_digest
from dagster_ips.query.read.clock import Instant, QueryClock, with_instant
from dagster_ips.query.read.operators import Opaque, Operator
from dagster_ips.query.read.optimizer import optimize, planning_settings
from dagster_ips.query.read.placeholders import Placeholders
from dagster_ips.query.read.plan_reader import read_plan
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import session

_DIGEST_VERSION = 2
"""Increment this with any change that gives the same query another digest."""


@dataclass(frozen=True)
class ParsedQuery:
    """A query as it was written. It may have operators that no incremental plan can maintain."""

    root: Operator
    output: DataFrame
    """The function's result on placeholders. It has a schema, and cannot be run."""
    placeholders: Placeholders
    clock: QueryClock | None = None
    instant: Instant | None = None
    """What stands for the clock in the operators, if they use it for more than load times."""

    @property
    def digest(self) -> str | None:
        """The query's digest, or `None` if an edit could go unnoticed in an opaque operator or a JVM UDF."""
        if any(isinstance(node, Opaque) for node in self.root.walk()) or jvm_functions(self.root):
            return None
        return digest([query_digest(self.root), [name.lower() for name in self.output.columns]])

    @property
    def columns(self) -> dict[str, Column]:
        """The root's columns, by their names in lower case."""
        return dict(zip(map(str.lower, self.output.columns), self.root.output, strict=True))

    def then(self, step: Callable[[DataFrame], DataFrame]) -> ParsedQuery:
        """The query with a further step. The user's function is not called again."""
        output = step(self.output)
        return self if output is self.output else _parse(output, self.placeholders, self.clock)


def engine(spark: SparkSession) -> str:
    """The versions that can change a query's digest even though the query is the same."""
    return f"Spark {spark.version}, Python {PYTHON_VERSION}, digest {_DIGEST_VERSION}"


@contextmanager
def unreadable_on_error() -> Iterator[None]:
    """Turn a failure to read a query into `NotIncremental`, as the query may still run unchanged."""
    try:
        yield
    except (NotIncremental, IPSError):
        raise
    except Exception as error:
        raise NotIncremental(
            f"it could not be planned without its data ({session.explain(error)})"
        ) from error


def parse_query(
    spark: SparkSession,
    schemas: Mapping[str, T.StructType],
    function: Callable[[Mapping[str, DataFrame]], DataFrame],
    clock: QueryClock | None = None,
) -> ParsedQuery:
    """Call the function once, on placeholders with these schemas. No table is read.

    With no `clock`, functions such as `current_date()` stay in the operators, where they count as volatile.

    Raises:
        NotIncremental: If the query cannot be read.
    """
    if session.is_connect(spark):
        raise NotIncremental("Spark Connect does not show its plan")
    placeholders = Placeholders(Catalyst.of(spark), schemas)
    try:
        with unreadable_on_error(), placeholders.leaving_no_view():
            output = function(placeholders.frames)
        if not placeholders.were_run:
            return _parse(output, placeholders, clock)
    except (NotIncremental, IPSError):
        if not placeholders.were_run:
            raise
    raise NotIncremental(
        "the function runs an action on its input, such as collect, count, rdd, checkpoint or a pivot "
        "without values, so its plan depends on the data. Use a join or a subquery instead"
    )


def parse_frame(rows: DataFrame, clock: QueryClock | None = None) -> ParsedQuery:
    """A query over real tables, each of which is opaque. Raises `NotIncremental` if it cannot be read."""
    return parse_query(rows.sparkSession, {}, lambda _: rows, clock)


def _parse(output: DataFrame, placeholders: Placeholders, clock: QueryClock | None) -> ParsedQuery:
    catalyst = placeholders.catalyst
    with unreadable_on_error(), planning_settings(catalyst):
        plan = optimize(catalyst, output)
        root = read_plan(catalyst, plan, placeholders)
        if clock and catalyst.contains(plan, "CURRENT_LIKE"):
            instant = Instant(catalyst, clock.micros)
            if bound := with_instant(plan, root, output.columns, instant, clock.load_times):
                return ParsedQuery(
                    read_plan(catalyst, bound, placeholders), output, placeholders, clock, instant
                )
        return ParsedQuery(root, output, placeholders, clock)
