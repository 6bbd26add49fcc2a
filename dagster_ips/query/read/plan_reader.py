"""Read an optimized plan as a tree of operators, in a normal form that keeps the change rules simple.

An aggregate groups by columns and gives only its keys and measures; a projection above it does the rest.
A scalar subquery is a join with a one-row input. A scan has only the columns that the query uses.
"""

from __future__ import annotations

from functools import partial

from pyspark.sql import functions as F

from dagster_ips.iceberg.schema import digest
from dagster_ips.jvm.catalyst import Catalyst, Expression, Java, items, references_of
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import Aggregate, Constant, Opaque, Operator, RowWise, Scan
from dagster_ips.query.read.placeholders import Placeholders
from dagster_ips.query.read.subquery_limits import is_unordered_row_number, with_explicit_order
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import can_be_key

_MAX_CONSTANT_ROWS = 10_000


def read_plan(catalyst: Catalyst, plan: Java, placeholders: Placeholders) -> Operator:
    def read(java: Java, used: frozenset[int] | None = None) -> Operator:
        """`used` has the ids of the columns that are needed above, or is `None` for all."""
        name = java.nodeName()
        if name == "Window" and is_unordered_row_number(catalyst, java):
            return read(with_explicit_order(catalyst, java), used)
        given = items(java.children())
        if not given:
            return _leaf(catalyst, java, placeholders, used)
        if name in ("Project", "Aggregate"):
            used = references_of(java)
        else:
            used = used | references_of(java) if name == "Filter" and used is not None else None
        children = [read(child, used) for child in given]
        java = over(java, children)
        node = split_aggregate(java, children[0]) if name == "Aggregate" else with_subqueries(java, children)
        # Spark drops such a projection itself, but only while the table has no other column.
        is_idle = node.only_renames and [c.id for c in node.output] == [c.id for c in node.children[0].output]
        return node.children[0] if is_idle else node

    def over(java: Java, children: list[Operator]) -> Java:
        return java.withNewChildren(catalyst.seq(child.java for child in children))

    def split_aggregate(java: Java, node: Operator) -> Operator:
        for step in catalyst.split_aggregate(java):
            node = with_subqueries(over(step, [node]), [node])
        return node

    def with_subqueries(java: Java, children: list[Operator]) -> Operator:
        subqueries = [Expression(each) for each in catalyst.find(java.expressions(), "SubqueryExpression")]
        if not subqueries:
            return builder.build(catalyst, java, *children)
        output, values = items(java.output()), {}
        side = 1 if java.nodeName() == "Join" and java.joinType().productPrefix() == "RightOuter" else 0
        for subquery in subqueries:
            is_plain = subquery.kind == "ScalarSubquery" and not subquery.children
            if not is_plain or (java.nodeName() == "Join" and java.joinType().productPrefix() == "FullOuter"):
                raise NotIncremental(
                    f"it has a subquery in its {java.nodeName()} that cannot be rewritten as a join"
                )
            value = _one_value(read(subquery.java.plan()))
            children[side], values[subquery.java] = (
                builder.join_all(children[side], value, "cross"),
                value.output[0].java,
            )
        java = java.transformExpressionsUp(catalyst.rule(values))
        node = builder.build(catalyst, over(java, children), *children)
        return node if len(node.output) == len(output) else builder.project(output, node)

    root = read(plan)
    while root.name in builder.ORDERING:  # A table has no order.
        (root,) = root.children
    return root


def _one_value(subquery: Operator) -> Operator:
    """The subquery as exactly one row: NULL for none, and an error for several, as in Spark."""
    catalyst, node = subquery.catalyst, subquery
    while isinstance(node, RowWise) and node.name == "Project":
        (node,) = node.children
    value = subquery.output[0].java
    if not isinstance(node, Aggregate) or node.groups:
        function = catalyst.expression_class
        count = function("aggregate.Count")(catalyst.seq([catalyst.literal(1)]))
        # Unlike `first`, a maximum needs no state table of all the rows. But maps have no order.
        is_ordered = can_be_key(subquery.output[0].type)
        only = function("aggregate.Max")(value) if is_ordered else function("aggregate.First")(value, False)
        measures = [catalyst.alias(f.toAggregateExpression(), "value") for f in (only, count)]
        subquery = builder.aggregate([], measures, subquery)
        rows = catalyst.to_frame(subquery.java, subquery.output)
        error = F.raise_error("More than one row returned by a subquery used as an expression.")
        checked = (
            rows.select(F.when(F.col("c1") > 1, error).otherwise(F.col("c0")))
            ._jdf.queryExecution()
            .analyzed()
        )
        columns = {
            given.id: column
            for given, column in zip(catalyst.output_of(checked.child()), subquery.output, strict=True)
        }
        value = catalyst.substitute(Expression(checked.projectList().head().child()), columns).java
    return builder.project([catalyst.alias(value, "subquery")], subquery)


def _leaf(
    catalyst: Catalyst, java: Java, placeholders: Placeholders, used: frozenset[int] | None
) -> Operator:
    name, output = java.nodeName(), catalyst.output_of(java)
    if name == "LogicalRDD" and (table := placeholders.name_of(java.rdd())):
        output = tuple(column for column in output if used is None or column.id in used)
        return Scan(
            catalyst=catalyst,
            name="Scan",
            java=catalyst.select(output, java),
            output=output,
            text=digest([table, [(column.name.lower(), column.type.simpleString()) for column in output]]),
            table=table,
            columns=tuple(column.name for column in output),
        )
    content: object = None
    outside = partial(Opaque, catalyst=catalyst, name=name, java=java, output=output)
    if name == "Range":
        content = java.start(), java.end(), java.step()
    elif name == "LocalRelation" or (name == "LogicalRDD" and _is_from_driver(java.rdd())):
        rows = catalyst.to_frame(java, output)
        if name == "LogicalRDD":  # Recomputing the RDD might give rows that differ from the digest.
            rows = materialize(rows)
            java = catalyst.to_plan(rows, output)
        texts = rows.selectExpr(*(f"CAST({c} AS STRING)" for c in rows.columns), "to_json(struct(*))")
        content = sorted(map(repr, map(tuple, texts.limit(_MAX_CONSTANT_ROWS + 1).collect())))
        if len(content) > _MAX_CONSTANT_ROWS:
            return outside(why=f"it has over {_MAX_CONSTANT_ROWS:,} inline rows. Put them in a lookup table")
    elif name == "UnionLoopRef":
        return outside(why="it uses WITH RECURSIVE, whose change cannot be derived")
    elif name != "OneRowRelation":
        return outside(
            why=f"it reads {_describe(java)}, which is not one of its arguments, so its changes cannot be "
            "followed. Make it a source or a lookup"
        )
    text = digest([[column.type.simpleString() for column in output], content])
    return Constant(catalyst=catalyst, name="Values", java=java, output=output, text=text)


def _is_from_driver(rdd: Java) -> bool:
    """Whether the rows were given to `createDataFrame` as a list."""
    parents = [dependency.rdd() for dependency in items(rdd.dependencies())]
    return (
        all(map(_is_from_driver, parents))
        if parents
        else rdd.getClass().getSimpleName() == "ParallelCollectionRDD"
    )


def _describe(leaf: Java) -> str:
    if leaf.nodeName() in ("DataSourceV2Relation", "DataSourceV2ScanRelation"):
        return f"the table {leaf.name()}"
    return "an RDD or a checkpoint" if leaf.nodeName() == "LogicalRDD" else f"a {leaf.nodeName()}"
