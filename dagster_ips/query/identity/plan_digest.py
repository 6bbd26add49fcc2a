"""A digest of what a query computes, ignoring attribute ids, aliases, letter case and unused columns."""

from __future__ import annotations

import io
import pickle
from pathlib import Path
from typing import Any

from dagster_ips.iceberg.schema import digest
from dagster_ips.jvm.catalyst import Catalyst, Java
from dagster_ips.query.identity.code_digest import Depth, code_digest
from dagster_ips.query.read.operators import Operator
from dagster_ips.spark.java import compiled


def query_digest(root: Operator) -> str:
    below = list(map(query_digest, root.children))
    return below[0] if root.only_renames else digest([root.text, *below])


def jvm_functions(root: Operator) -> list[Java]:
    """The functions of Scala and Java UDFs, such as Spark ML's. A digest covers only their names."""
    return [udf.function() for udf in root.catalyst.find(root.java, "ScalaUDF")]


def expressions_text(catalyst: Catalyst, node: Java) -> list[object]:
    """The digest of each of a plan node's expressions, or the position of the input that it passes on."""
    expressions = node.expressions()
    lines = compiled("Trees").digests(expressions, node.allAttributes().attrs()).splitlines()
    texts: list[object] = [int(line) if line.isdigit() else line for line in lines]
    udfs = catalyst.find(expressions, "PythonFuncExpression")
    return [*texts, *(_python_code(catalyst, udf.func()) for udf in udfs)]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Only a worker can load a broadcast variable by its id."""
        is_broadcast = module.startswith("pyspark.") and name == "_from_id"
        return (lambda _: "broadcast") if is_broadcast else super().find_class(module, name)


def _python_code(catalyst: Catalyst, function: Java) -> str:
    """The digest of a UDF. Its pickled bytes hold line numbers, so they change when unrelated code moves."""
    command = function.command().toArray(catalyst.java_class("scala.reflect.ClassTag").Byte())
    broadcasts = (pickle.loads(Path(each.value().path()).read_bytes()) for each in function.broadcastVars())
    parts = [_Unpickler(io.BytesIO(command)).load(), *broadcasts]
    return digest(sorted(code_digest(part, Depth.OBJECTS) for part in parts))
