"""A digest of what a query computes. Ids, aliases, letter case and unused columns are no part of it."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator, Sequence

from dagster_ips.iceberg.schema import digest
from dagster_ips.query.catalyst import Catalyst, Column, Expression, Java, items
from dagster_ips.query.code_digest import code_digest
from dagster_ips.query.operators import Operator

_BOUND_COLUMN = re.compile(r"input\[(\d+), .*?, (?:true|false)\]")
_NAME_WITH_ID = re.compile(r"\w*#(\d+)L?")
_SEED = re.compile(r"-?\d{10,}")
_ADDRESS = re.compile(r"(org\.apache\.[\w.$]+)@[0-9a-f]+")


def query_digest(root: Operator) -> str:
    return digest([root.text, *map(query_digest, root.children)])


def expressions_text(catalyst: Catalyst, node: Java, inputs: Sequence[Column]) -> list[object]:
    """Each of a plan node's expressions, with the columns of its inputs by position."""
    positions = {column.id: i for i, column in reversed(list(enumerate(inputs)))}
    attributes = None
    texts: list[object] = []
    for expression in map(Expression, items(node.expressions())):
        while expression.kind == "Alias":
            (expression,) = expression.children
        if expression.id is not None:
            texts.append(positions.get(expression.id))
            continue
        attributes = attributes or node.allAttributes()
        bound = catalyst.expression_class("BindReferences").bindReference(expression.java, attributes, True)
        # Only `sql` tells a string from a number, and only `toString` shows which column is meant.
        shown, text = _without_ids(bound.toString()).lower(), _without_addresses(bound.sql())
        if not bound.deterministic():  # A random function gets a new seed in each plan.
            shown, text = (_SEED.sub("", each) for each in (shown, text))
        texts.append([shown, text, *_python_code(catalyst, expression)])
    return texts


def _without_addresses(text: str) -> str:
    return _ADDRESS.sub(r"\1", _BOUND_COLUMN.sub(r"input[\1]", text))


def _without_ids(text: str) -> str:
    """The variables of lambda functions, and the results of UDFs, are numbered as they come."""
    seen: dict[str, int] = {}
    return _NAME_WITH_ID.sub(
        lambda match: f"#{seen.setdefault(match[1], len(seen))}", _without_addresses(text)
    )


def _python_code(catalyst: Catalyst, expression: Expression) -> Iterator[str]:
    """The digest of each Python UDF. Its pickled bytes would not do, as they hold line numbers."""
    if not catalyst.contains(expression.java, "PYTHON_UDF"):
        return
    if expression.kind in ("PythonUDF", "PythonUDAF"):
        command = (
            expression.java.func().command().toArray(catalyst.java_class("scala.reflect.ClassTag").Byte())
        )
        yield code_digest(pickle.loads(command), with_closed_over_state=True)
    for child in expression.children:
        yield from _python_code(catalyst, child)
