"""Build Catalyst's plans and expressions through py4j, and move between them and DataFrames."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.spark.java import as_frame, classic_class, compiled
from dagster_ips.spark.types import is_collated, with_unique_field_names

Java = Any
"""An object in the JVM."""

_CATALYST = "org.apache.spark.sql.catalyst"


def items(seq: Java) -> list[Java]:
    return [seq.apply(i) for i in range(seq.size())]


def references_of(tree: Java) -> frozenset[int]:
    """The ids of the columns that an expression or a plan node uses."""
    return frozenset(_numbers(compiled("Columns").references(tree)))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split()]


def column_names(count: int, prefix: str = "c") -> list[str]:
    """Names for the columns of a DataFrame that are matched by position."""
    return [f"{prefix}{i}" for i in range(count)]


class Expression:
    """A Catalyst expression. Each property costs a py4j call, so it is cached."""

    def __init__(self, java: Java) -> None:
        self.java = java

    @cached_property
    def kind(self) -> str:
        """The expression's class name, such as `Cast` or `Alias`."""
        return str(self.java.nodeName())

    @cached_property
    def id(self) -> int | None:
        """The attribute's id if the expression is a bare column, and otherwise `None`."""
        return int(self.java.exprId().id()) if self.kind == "AttributeReference" else None

    @cached_property
    def references(self) -> frozenset[int]:
        return references_of(self.java) if self.id is None else frozenset({self.id})

    @cached_property
    def type_name(self) -> str:
        """Such as `long` or `decimal(9,2)`.

        Unlike `Catalyst.type_of`, this works for types that PySpark lacks.
        """
        return str(self.java.dataType().typeName())

    @cached_property
    def children(self) -> list[Expression]:
        return [Expression(child) for child in items(self.java.children())]

    def is_same(self, other: Expression) -> bool:
        if self.id is not None or other.id is not None:
            return self.id == other.id
        return bool(self.java.semanticEquals(other.java))


class Column(Expression):
    """An attribute in an operator's output."""

    id: int

    def __init__(self, attributes: Java, position: int, column_id: int, field: T.StructField) -> None:
        self._attributes, self._position = attributes, position
        self.kind, self.id, self.type = "AttributeReference", column_id, field.dataType
        self.name, self.metadata = field.name, field.metadata

    @cached_property
    def java(self) -> Java:
        """Most columns of a wide query are only passed on, and never need this py4j call."""
        return self._attributes.apply(self._position)

    @cached_property
    def java_id(self) -> Java:
        return self.java.exprId()

    @cached_property
    def type_text(self) -> str:
        return self.type.simpleString()


def _is_plain(column: Column) -> bool:
    return "struct<" not in column.type_text and not is_collated(column.type)


def function_of(measure: Expression) -> Expression:
    """The function in an aggregate's or a window's measure."""
    return Expression(measure.java.aggregateFunction()) if measure.kind == "AggregateExpression" else measure


class Catalyst:
    """Access to Catalyst in one session's JVM."""

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self.session: Java = spark._jsparkSession
        self._classes: dict[str, Java] = {}
        self._python_utils = self.java_class("org.apache.spark.api.python.PythonUtils")
        self._to_seq = self._python_utils.toSeq
        self._option = self.java_class("scala.Option").apply
        self.none, self.nil = self._option(None), self._to_seq([])
        self._new_id = self.expression_class("NamedExpression").newExprId
        self._set_active = classic_class(spark, "SparkSession").setActiveSession

    @staticmethod
    @lru_cache(maxsize=2)
    def of(spark: SparkSession) -> Catalyst:
        return Catalyst(spark)

    def activate(self) -> None:
        """Catalyst reads its settings from the session that is active in the calling thread."""
        self._set_active(self.session)

    def java_class(self, name: str) -> Java:
        if name not in self._classes:
            self._classes[name] = getattr(self.spark._jvm, name)
        return self._classes[name]

    def find(self, trees: Java, class_name: str) -> list[Java]:
        """The expressions of a class in a Scala sequence of plans or expressions."""
        return list(compiled("Trees").find(trees, f"{_CATALYST}.expressions.{class_name}"))

    def find_plans(self, plan: Java, class_name: str) -> list[Java]:
        """The plan's nodes of a class, those in subqueries too."""
        return list(compiled("Trees").find(self.seq([plan]), f"{_CATALYST}.plans.logical.{class_name}"))

    def with_new_seeds(self, plan: Java, random_functions: Sequence[Java]) -> Java:
        """Reseed these functions.

        A value depends on the seed and the row's position, so a reused seed repeats it.
        """
        reseeded = {each: each.withNewSeed(secrets.randbits(62)) for each in random_functions}
        return plan.transformAllExpressionsWithSubqueries(self.rule(reseeded))

    def expression_class(self, name: str) -> Java:
        return self.java_class(f"{_CATALYST}.expressions.{name}")

    def plan_class(self, name: str) -> Java:
        return self.java_class(f"{_CATALYST}.plans.logical.{name}")

    def seq(self, elements: Iterable[Java]) -> Java:
        return self._to_seq(list(elements))

    def option(self, value: Java | None) -> Java:
        return self._option(value)

    def rule(self, replacements: Mapping[Java, Java]) -> Java:
        """A Scala map is a partial function, so Catalyst's `transform` methods take it as a rule."""
        return self._python_utils.toScalaMap(dict(replacements))

    def contains(self, tree: Java, pattern: str) -> bool:
        """Whether a plan or an expression has a node of one of Catalyst's `TreePattern`s."""
        key = f"TreePattern.{pattern}"
        if key not in self._classes:
            self._classes[key] = getattr(self.java_class(f"{_CATALYST}.trees.TreePattern"), pattern)()
        return bool(tree.containsPattern(self._classes[key]))

    def is_volatile(self, expression: Expression) -> bool:
        """Whether the expression is non-deterministic, or reads the clock as `current_date()` does."""
        java = expression.java
        return expression.id is None and (not java.deterministic() or self.contains(java, "CURRENT_LIKE"))

    def literal(self, value: object) -> Java:
        return getattr(self.expression_class("Literal$"), "MODULE$").apply(value)

    def cast(self, expression: Java, data_type: Java) -> Java:
        zone = self.option(self.spark.conf.get("spark.sql.session.timeZone"))
        return self.expression_class("Cast")(expression, data_type, zone)

    def alias(self, expression: Java, name: str, java_id: Java | None = None, metadata: Java = None) -> Java:
        given = self.none if metadata is None else self.option(metadata)
        alias = self.expression_class("Alias")
        return alias(expression, name, java_id or self._new_id(), self.nil, given, self.nil)

    def substitute(self, expression: Expression, by_id: Mapping[int, Expression]) -> Expression:
        """The expression with each of these columns replaced."""
        if expression.id is not None:
            return by_id.get(expression.id, expression)
        if expression.references.isdisjoint(by_id):
            return expression
        leaves = map(Expression, self.find(self.seq([expression.java]), "AttributeReference"))
        replacements = {
            leaf.java: by_id[leaf.id].java for leaf in leaves if leaf.id is not None and leaf.id in by_id
        }
        return Expression(expression.java.transformUp(self.rule(replacements)))

    def project(self, named: Iterable[Java], child: Java) -> Java:
        return self.plan_class("Project")(self.seq(named), child)

    def aggregate(self, groups: Iterable[Java], named: Iterable[Java], child: Java) -> Java:
        hint = [] if self.spark.version.startswith("3.") else [self.none]
        return self.plan_class("Aggregate")(self.seq(groups), self.seq(named), child, *hint)

    def join_all(self, left: Java, right: Java, how: str) -> Java:
        """A join with no condition."""
        join_type = self.java_class(f"{_CATALYST}.plans.JoinType").apply(how)
        return self.plan_class("Join")(left, right, join_type, self.none, self.plan_class("JoinHint").NONE())

    def emptied(self, plan: Java) -> Java:
        return self.plan_class("LocalRelation").fromExternalRows(plan.output(), self.nil)

    def java_type(self, data_type: T.DataType) -> Java:
        return self.java_class("org.apache.spark.sql.types.DataType").fromJson(data_type.json())

    def type_of(self, expression: Expression) -> T.DataType:
        if isinstance(expression, Column):
            return expression.type
        # A collation is in the JSON of a field, and not in that of its type.
        plan = self.project([self.alias(expression.java, "value")], self.plan_class("OneRowRelation")())
        return self.output_of(plan)[0].type

    def output_of(self, plan: Java) -> tuple[Column, ...]:
        fields = T.StructType.fromJson(json.loads(plan.schema().json())).fields
        attributes = plan.output()
        ids = _numbers(compiled("Columns").ids(attributes))
        return tuple(Column(attributes, i, ids[i], field) for i, field in enumerate(fields))

    def aliases_in(self, named: Java) -> dict[int, Expression]:
        """For each alias in a Scala sequence of expressions, its column's id and what it computes."""
        found = _numbers(compiled("Columns").aliases(named))
        return {
            column: Expression(named.apply(i).child())
            for i, column in zip(found[::2], found[1::2], strict=True)
        }

    def to_frame(self, plan: Java, expressions: Sequence[Expression]) -> DataFrame:
        """Evaluate the expressions over the plan, as a DataFrame whose columns are named by `column_names`.

        Collations are removed, so that comparing two of these rows compares their bytes.
        """
        if all(isinstance(each, Column) and _is_plain(each) for each in expressions):
            ids = " ".join(str(each.id) for each in expressions)
            return self.as_frame(compiled("Columns").numbered(plan, ids))
        named = []
        for expression, name in zip(expressions, column_names(len(expressions)), strict=True):
            java = expression.java
            if isinstance(expression, Column) and "struct<" in expression.type.simpleString():
                java = self._with_own_field_names(expression)
            if isinstance(expression, Column) and is_collated(expression.type):
                java = self.cast(java, self._without_collation(java.dataType()))
            named.append(self.alias(java, name))
        return self.as_frame(self.project(named, plan))

    def as_frame(self, plan: Java) -> DataFrame:
        return as_frame(self.spark, plan)

    def to_plan(self, rows: DataFrame, output: Sequence[Column]) -> Java:
        """The rows as a plan with these output attributes, to replace the operator that has them."""
        plan, named = rows._jdf.queryExecution().analyzed(), []
        fields = rows.schema.fields
        if all(
            field.dataType.simpleString() == column.type_text and not column.metadata
            for column, field in zip(output, fields, strict=True)
        ):
            labels = json.dumps([[column.id, column.name] for column in output])
            return compiled("Columns").labelled(plan, labels)
        for column, java, field in zip(output, items(plan.output()), fields, strict=True):
            if field.dataType.simpleString() != column.type.simpleString():
                java = self.cast(java, column.java.dataType().asNullable())
            metadata = column.java.metadata() if column.metadata else None
            named.append(self.alias(java, column.name, column.java_id, metadata))
        return self.project(named, plan)

    def _with_own_field_names(self, column: Column) -> Java:
        """Cast a column by position to its own type, with unique field names that SQL can refer to.

        Spark pushes operators below a union without a cast, so a struct may arrive with other field names.
        """
        unique = with_unique_field_names(column.type)
        java_type = column.java.dataType() if unique == column.type else self.java_type(unique)
        return self.cast(column.java, java_type.asNullable())

    def _without_collation(self, data_type: Java) -> Java:
        utilities = self.java_class("org.apache.spark.sql.util.SchemaUtils")
        return utilities.replaceCollatedStringWithString(data_type)
