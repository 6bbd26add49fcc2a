"""A digest of what a query computes. Ids, aliases, letter case and unused columns are no part of it."""

from __future__ import annotations

import io
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagster_ips.iceberg.schema import digest
from dagster_ips.query.catalyst import Catalyst, Column, Expression, Java, items
from dagster_ips.query.code_digest import Depth, code_digest
from dagster_ips.query.operators import Operator

_ADDRESS = re.compile(r"@[0-9a-f]{5,}\b|\$\$Lambda[\w$/]*")
_SEED = re.compile(r"-?\d{10,}")
# By class, the fields that do not decide a value.
_IGNORED = {
    "Alias": ("name", "exprId", "qualifier", "nonInheritableMetadataKeys", "explicitMetadata"),
    "AggregateExpression": ("resultId",),
    "AttributeReference": ("name", "nullable", "metadata", "qualifier"),
    "BoundReference": ("dataType", "nullable"),
    "GetArrayStructFields": ("field",),
    "GetStructField": ("name",),
    "NamedLambdaVariable": ("name", "nullable", "value"),
    "PythonUDAF": ("name", "func", "resultId"),
    "PythonUDF": ("name", "func", "resultId"),
}


def query_digest(root: Operator) -> str:
    below = list(map(query_digest, root.children))
    return below[0] if root.only_renames else digest([root.text, *below])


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
        text = json.dumps(_tree(catalyst, bound, enumerate(json.loads(bound.toJSON())), {}))
        # A random function gets a new seed in each plan.
        texts.append(text if bound.deterministic() else _SEED.sub("", text))
    return texts


def _tree(catalyst: Catalyst, root: Java, nodes: Iterator[tuple[int, Any]], ids: dict[int, int]) -> list[Any]:
    """The next expression of Catalyst's JSON, which lists the nodes in preorder, with all their arguments.

    An expression's SQL or text would not do: they leave out such arguments as IGNORE NULLS.
    """
    number, fields = next(nodes)
    kind, count = fields.pop("class").rpartition(".")[2], fields.pop("num-children")
    fields = {name: value for name, value in fields.items() if name not in _IGNORED.get(kind, ())}
    if kind == "Literal" and (fields["dataType"] == "binary" or not isinstance(fields["dataType"], str)):
        fields["value"] = _ADDRESS.sub("", root.apply(number).sql())
    elif kind in ("PythonUDF", "PythonUDAF"):
        fields["code"] = _python_code(catalyst, root.apply(number).func())
    elif "exprId" in fields:  # The variables of lambda functions are numbered as they come.
        fields["exprId"] = ids.setdefault(fields["exprId"]["id"], len(ids))
    for name in [name for name, value in fields.items() if value is None and kind != "Literal"]:
        with suppress(Exception):  # The JSON has no maps and no enumerations. A private field stays unknown.
            fields[name] = _ADDRESS.sub("", str(getattr(root.apply(number), name)()))
    children = [_tree(catalyst, root, nodes, ids) for _ in range(count)]
    if kind == "In":  # A list that is made from a Python set has another order in each process.
        children[1:] = sorted(children[1:], key=repr)
    return [kind, fields, *children]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Only a worker can load a broadcast variable by its id."""
        is_broadcast = module.startswith("pyspark.") and name == "_from_id"
        return (lambda _: "broadcast") if is_broadcast else super().find_class(module, name)


def _python_code(catalyst: Catalyst, function: Java) -> str:
    """The digest of a UDF. Its pickled bytes would not do, as they hold line numbers."""
    command = function.command().toArray(catalyst.java_class("scala.reflect.ClassTag").Byte())
    broadcasts = (pickle.loads(Path(each.value().path()).read_bytes()) for each in function.broadcastVars())
    parts = [_Unpickler(io.BytesIO(command)).load(), *broadcasts]
    return digest(sorted(code_digest(part, Depth.OBJECTS) for part in parts))
