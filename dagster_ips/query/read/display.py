"""Show a query's expressions in messages and explanations, in the user's own names and with no secret."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.read.operators import Operator, RowWise
from dagster_ips.spark.pruning import UNITS

_STRING = re.compile(r"'(?:[^'\\]|\\.)*'")
_INSTANT = re.compile(r"coalesce\(TIMESTAMP '[^']*', TIMESTAMP '1966-[^']*'\)")
"""What `query/read/clock.py` puts in place of the clock."""
_QUALIFIER = re.compile(r"_pyspark_\w+\.")
"""The view by which PySpark passes a DataFrame to SQL."""


def without_strings(text: str) -> str:
    """SQL for a message. A string in a query may be a secret, such as a salt."""
    text = _INSTANT.sub("now()", _QUALIFIER.sub("", text)).replace("CAST(now() AS TIMESTAMP)", "now()")
    text = text.replace("CAST(now() AS DATE)", "current_date()")
    return _STRING.sub(lambda found: found[0] if found[0][1:-1].lower() in UNITS else "'...'", text)[:100]


def shown(expressions: Iterable[Expression], root: Operator) -> str:
    """The expressions as text. A column with a name that Spark generated is shown as its definition."""

    def text(expression: Expression) -> str:
        if expression.id is None:
            return without_strings(expression.java.sql())
        name = str(expression.java.name())
        for node in root.walk() if name.startswith("_") else ():
            if isinstance(node, RowWise) and expression.id in node.definitions:
                return text(node.definitions[expression.id])
        return name

    return ", ".join(map(text, expressions))
