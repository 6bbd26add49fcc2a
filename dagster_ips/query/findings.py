"""What checking a declared strategy against its query finds, and the words for it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dagster_ips.jvm.catalyst import Expression, function_of
from dagster_ips.query.read.builder import LIMITS
from dagster_ips.query.read.operators import Aggregate, FullJoin, Grouped, Join, Operator, RowWise
from dagster_ips.spark.pruning import UNITS

_STRING = re.compile(r"'(?:[^'\\]|\\.)*'")
_QUALIFIER = re.compile(r"_pyspark_\w+\.")
"""The view by which PySpark passes a DataFrame to SQL."""
_ROW_WISE = {"Generate": "explode", "Expand": "rollup, cube or sliding window", "Project": "projection"}


@dataclass(frozen=True)
class KeyLineage:
    """How the query computes a key from one source, where the declaration does not say just that."""

    source: str
    column: str
    sql: str
    can_skip_files: bool
    declared: str | None
    """What the declaration would use: the mapping, or the source's column of that name."""
    mismatch: str | None = None
    """If `declared` reads less, the condition on a source row under which it is wrong."""


@dataclass
class Findings:
    """Each text speaks of the query as "it"."""

    misfits: list[str] = field(default_factory=list)
    """Why the strategy gives wrong rows for some history."""
    doubts: list[str] = field(default_factory=list)
    """What only the data, or code that cannot be read, decides."""
    lineage: list[KeyLineage] = field(default_factory=list)

    def __add__(self, other: Findings) -> Findings:
        return Findings(
            self.misfits + other.misfits, self.doubts + other.doubts, self.lineage + other.lineage
        )


def without_strings(text: str) -> str:
    """SQL for a message. A string in a query may be a secret, such as a salt."""
    text = _QUALIFIER.sub("", text)
    return _STRING.sub(lambda found: found[0] if found[0][1:-1].lower() in UNITS else "'...'", text)[:100]


def shown(expressions: Iterable[Expression], root: Operator) -> str:
    """A column that Spark has named for itself is shown as the expression behind it."""

    def text(expression: Expression) -> str:
        if expression.id is None:
            return without_strings(expression.java.sql())
        name = str(expression.java.name())
        for node in root.walk() if name.startswith("_") else ():
            if isinstance(node, RowWise) and expression.id in node.definitions:
                return text(node.definitions[expression.id])
        return name

    return ", ".join(map(text, expressions))


def label(node: Operator) -> str:
    """An operator in a user's words, such as `window by account`."""
    if node.name in LIMITS:
        return "limit"
    if isinstance(node, Join | FullJoin):
        how, keys = node.how if isinstance(node, Join) else "full", shown(node.keys[0], node)
        kind = "subquery" if how in ("exists", "single") else f"{how} join"
        return f"{kind} on {keys}" if keys else f"{kind} with no equal keys"
    if not isinstance(node, Grouped):
        return _ROW_WISE.get(node.name, node.name.lower())
    kind = "window" if node.name == "Window" else "grouped UDF"
    if isinstance(node, Aggregate):
        functions = {function_of(measure).kind for measure in node.measures}
        kind = "distinct or dropDuplicates" if functions <= {"First"} else "aggregate"
    keys = shown(node.groups if isinstance(node, Aggregate) else node.keys[0], node)
    keys = keys.replace(", spark_grouping_id", " with a rollup")
    return f"{kind} by {keys}" if keys else f"{kind} over all rows"
