"""Find the values that may come out differently when they are computed again from the same row.

Spark's `deterministic` flag is not enough. Every UDF has the flag unless its author clears it, and so does
`aes_encrypt`, which uses a random initialization vector.
"""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable, Set

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Catalyst, Expression, Java
from dagster_ips.query.read.operators import Aggregate, FullJoin, Join, Operator, RowWise, Union
from dagster_ips.spark.java import compiled
from dagster_ips.spark.session import is_connect

_Test = Callable[[Catalyst, Java], bool]
"""A predicate on a plan, an expression, or a Scala sequence of expressions."""


def is_unrepeatable(catalyst: Catalyst, expression: Expression) -> bool:
    """Whether the expression calls a UDF, or `aes_encrypt` with a random initialization vector."""
    return expression.id is None and _is_unrepeatable(catalyst, expression.java)


def has_unrepeatable_function(root: Operator) -> bool:
    return _is_unrepeatable(root.catalyst, root.java)


def unrepeatable_columns(root: Operator) -> frozenset[int]:
    """The ids of the columns, at any depth, that come from a UDF or from randomized encryption."""
    return _columns_from(root, _is_unrepeatable)


def encrypted_columns(root: Operator) -> frozenset[int]:
    """The ids of the columns that come from randomized encryption, and so are known to differ each time."""
    return _columns_from(root, _encrypts_at_random)


def drawn_columns(root: Operator) -> frozenset[int]:
    """The ids of the operator's columns that are known to be random. The current time does not count."""
    drawn = root.ids & encrypted_columns(root)
    if root.volatile:
        drawn |= root.volatile & _columns_from(root, _is_nondeterministic)
    return drawn


def gives_same_rows_again(node: Operator) -> bool:
    """Whether the operator's change may be netted, as no column comes from a random value or a UDF.

    A removed row is computed again, and might otherwise cancel an added row that the stored one differs from.
    """
    return not drawn_columns(node) and node.ids.isdisjoint(unrepeatable_columns(node))


def repeats_rows(node: Operator, child: int) -> bool:
    """Whether one row of the child can give several of the operator's rows."""
    if isinstance(node, Join):
        return node.how in ("inner", "left", "right") or child != node.outer_side
    return isinstance(node, FullJoin) or node.name in ("Generate", "Expand")


def is_change_exact(node: Operator, lookups: Set[str] = frozenset()) -> bool:
    """Whether the operator's change holds only rows that were really added and removed.

    When both sides of a join change, its unchanged rows are found by subtracting the removed rows from the
    old rows. Rows with a non-deterministic value do not cancel, so the change then only shows which keys to
    recompute. A side that reads only `lookups` never changes.
    """
    outer_sides = [
        each.children[each.outer_side]
        for each in node.walk()
        if isinstance(each, Join) and all(child.tables - lookups for child in each.children)
    ]
    unrepeatable = unrepeatable_columns(node) if outer_sides else frozenset()
    return not any(side.volatile or side.ids & unrepeatable for side in outer_sides)


def shares_a_seed(root: Operator) -> bool:
    """Whether two operators use one seed, as when a DataFrame with `uuid()` is used twice.

    Spark then gives both the same values, but only while they see the same rows in the same order.
    """
    if root.java.deterministic():
        return False
    seeds = Counter(
        seed
        for node in root.walk()
        if node.children
        for seed in {
            each.seedExpression().toString()
            for each in root.catalyst.find(node.java.expressions(), "ExpressionWithRandomSeed")
        }
    )
    return any(uses > 1 for uses in seeds.values())


def with_new_seeds(rows: DataFrame) -> DataFrame:
    """The rows with new seeds for their random functions. `rand(42)` would repeat itself in each batch."""
    if is_connect(rows.sparkSession):
        return rows
    catalyst, plan = Catalyst.of(rows.sparkSession), rows._jdf.queryExecution().analyzed()
    functions = [] if plan.deterministic() else catalyst.find(plan, "ExpressionWithRandomSeed")
    samples = catalyst.find_plans(plan, "Sample")
    if not (functions or samples):
        return rows
    shift = secrets.randbits(62)  # The parts of a `randomSplit` share a seed, and so stay disjoint.
    resampled = {
        each: each.copy(
            each.lowerBound(), each.upperBound(), each.withReplacement(), each.seed() ^ shift, each.child()
        )
        for each in samples
    }
    plan = plan.transformDownWithSubqueries(catalyst.rule(resampled))
    return catalyst.as_frame(catalyst.with_new_seeds(plan, functions))


def _is_nondeterministic(_: Catalyst, trees: Java) -> bool:
    return not compiled("Trees").isDeterministic(trees)


def _is_unrepeatable(catalyst: Catalyst, trees: Java) -> bool:
    return bool(catalyst.find(trees, "UserDefinedExpression")) or _encrypts_at_random(catalyst, trees)


def _encrypts_at_random(catalyst: Catalyst, trees: Java) -> bool:
    """Whether `aes_encrypt` is called with no initialization vector, in a mode other than ECB."""
    for call in catalyst.find(trees, "objects.StaticInvoke"):
        if call.functionName() == "aesEncrypt":
            mode, vector = (Expression(call.arguments().apply(i)) for i in (2, 4))
            is_ecb = mode.kind == "Literal" and mode.java.toString().upper() == "ECB"
            if not is_ecb and vector.kind == "Literal" and not vector.java.value():
                return True
    return False


def _columns_from(root: Operator, test: _Test) -> frozenset[int]:
    """The ids of the columns that are computed from an expression that passes the test.

    A state table's columns are left out: their values are stored, and never computed again.
    """
    catalyst = root.catalyst
    if not test(catalyst, root.java):
        return frozenset()
    found: set[int] = set()
    for node in root.walk_up():
        if isinstance(node, Union):
            inputs = zip(node.output, *(child.output for child in node.children), strict=True)
            found |= {column.id for column, *given in inputs if any(each.id in found for each in given)}
        elif node.children:
            definitions = definitions_of(node)
            for column in node.ids.difference(*(child.ids for child in node.children)):
                own = definitions.get(column)
                used = own.references if own else node.references
                if used & found or test(catalyst, own.java if own else node.java.expressions()):
                    found.add(column)
    return frozenset(found)


def definitions_of(node: Operator) -> dict[int, Expression]:
    if isinstance(node, Aggregate):
        return {c.id: each for c, each in zip(node.output[len(node.groups) :], node.measures, strict=True)}
    return dict(node.definitions) if isinstance(node, RowWise) else {}
