"""Build Catalyst's plans and expressions through py4j, and move between them and DataFrames."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.spark.java import as_frame, classic_class, compiled
from dagster_ips.spark.types import is_collated, with_unique_field_names

Java = Any
"""An object in the JVM."""

_CATALYST = "org.apache.spark.sql.catalyst"


def items(seq: Java) -> list[Java]:
    return [seq.apply(i) for i in range(seq.size())]


def references_of(node: Java) -> frozenset[int]:
    """The ids of the columns that a plan node uses."""
    return frozenset(_numbers(compiled("Columns").references(node)))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split()]


def column_names(count: int, prefix: str = "c") -> list[str]:
    """Names for the columns of a DataFrame that are matched by position."""
    return [f"{prefix}{i}" for i in range(count)]


class _Facts(NamedTuple):
    """What `Columns.describe` tells of an expression."""

    kind: str
    function_name: str
    named_id: int | None
    references: str
    type_name: str
    schema: str | None
    """The result of `Columns.schemaOf`. It is left out for a nested type, whose JSON can be large."""
    is_volatile: bool
    is_distinct: bool
    children: list[list[Any]] | None
    """The facts of each child, or `None` if the children lie too deep to be included."""


class Expression:
    """A Catalyst expression. One py4j call gives its properties, and those of a few levels below it."""

    def __init__(self, java: Java) -> None:
        self.java = java

    @cached_property
    def _facts(self) -> _Facts:
        return _Facts(*json.loads(compiled("Columns").describe(self.java))[0])

    @cached_property
    def kind(self) -> str:
        """The expression's class name, such as `Cast` or `Alias`."""
        return self._facts.kind

    @property
    def function_name(self) -> str:
        """The name in SQL, such as `try_sum`."""
        return self._facts.function_name

    @cached_property
    def id(self) -> int | None:
        """The attribute's id if the expression is a bare column, and otherwise `None`."""
        return self._facts.named_id if self.kind == "AttributeReference" else None

    @property
    def alias_id(self) -> int | None:
        """The id of the column that an alias defines. `None` for any other expression."""
        return self._facts.named_id if self.kind == "Alias" else None

    @cached_property
    def references(self) -> frozenset[int]:
        return frozenset(_numbers(self._facts.references) if self.id is None else [self.id])

    @cached_property
    def type(self) -> T.DataType:
        return _only_type(self._facts.schema or compiled("Columns").schemaOf(self.java))

    @property
    def type_name(self) -> str:
        """Such as `long` or `decimal(9,2)`. Unlike `type`, this works for types that PySpark lacks."""
        return self._facts.type_name

    @property
    def is_volatile(self) -> bool:
        """Whether the expression is non-deterministic, or reads the clock as `current_date()` does."""
        return self.id is None and self._facts.is_volatile

    @property
    def is_distinct(self) -> bool:
        """Whether the expression is an aggregate over `DISTINCT` values."""
        return self._facts.is_distinct

    @cached_property
    def children(self) -> list[Expression]:
        if self._facts.children is None:
            return expressions_in(self.java.children())
        return [_Described(partial(self._child, i), facts) for i, facts in enumerate(self._facts.children)]

    def _child(self, position: int) -> Java:
        return self.java.children().apply(position)

    def is_same(self, other: Expression) -> bool:
        if self.id is not None or other.id is not None:
            return self.id == other.id
        return bool(self.java.semanticEquals(other.java))


class _Described(Expression):
    """An expression that was described with others. Its JVM object is fetched only if it is needed."""

    def __init__(self, fetch: Callable[[], Java], facts: list[Any]) -> None:
        self._fetch, self._facts = fetch, _Facts(*facts)

    @cached_property
    def java(self) -> Java:
        return self._fetch()


def expressions_in(seq: Java) -> list[Expression]:
    """The expressions of a Scala sequence, with one py4j call for all of them."""
    described = json.loads(compiled("Columns").describe(seq))
    return [_Described(partial(seq.apply, i), facts) for i, facts in enumerate(described)]


@lru_cache(maxsize=64)
def _only_type(schema: str) -> T.DataType:
    return T.StructType.fromJson(json.loads(schema)).fields[0].dataType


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


def function_of(measure: Expression) -> Expression:
    """The function in an aggregate's or a window's measure."""
    return measure.children[0] if measure.kind == "AggregateExpression" else measure


def filter_of(measure: Expression) -> Expression | None:
    """The condition in an aggregate's `FILTER` clause."""
    return measure.children[1] if measure.kind == "AggregateExpression" and measure.children[1:] else None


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
        """The expressions of a class in a plan, an expression, or a Scala sequence of them."""
        return list(compiled("Trees").find(trees, f"{_CATALYST}.expressions.{class_name}") or ())

    def find_plans(self, plan: Java, class_name: str) -> list[Java]:
        """The plan's nodes of a class, those in subqueries too."""
        return list(compiled("Trees").find(plan, f"{_CATALYST}.plans.logical.{class_name}") or ())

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
        given = list(elements)
        return self._to_seq(given) if given else self.nil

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

    def literal(self, value: object) -> Java:
        return getattr(self.expression_class("Literal$"), "MODULE$").apply(value)

    def cast(self, expression: Java, data_type: Java) -> Java:
        zone = self.option(self.spark.conf.get("spark.sql.session.timeZone"))
        return self.expression_class("Cast")(expression, data_type, zone)

    def alias(self, expression: Java, name: str, java_id: Java | None = None) -> Java:
        alias = self.expression_class("Alias")
        return alias(expression, name, java_id or self._new_id(), self.nil, self.none, self.nil)

    def substitute(self, expression: Expression, by_id: Mapping[int, Expression]) -> Expression:
        """The expression with each of these columns replaced."""
        if expression.id is not None:
            return by_id.get(expression.id, expression)
        if expression.references.isdisjoint(by_id):
            return expression
        leaves = map(Expression, self.find(expression.java, "AttributeReference"))
        replacements = {
            leaf.java: by_id[leaf.id].java for leaf in leaves if leaf.id is not None and leaf.id in by_id
        }
        return Expression(expression.java.transformUp(self.rule(replacements)))

    def project(self, named: Iterable[Java], child: Java) -> Java:
        return self.plan_class("Project")(self.seq(named), child)

    def select(self, columns: Iterable[Column], child: Java) -> Java:
        return compiled("Columns").selected(child, " ".join(str(column.id) for column in columns))

    def split_aggregate(self, node: Java) -> list[Java]:
        """From the lowest up: any projection of computed keys, the bare aggregate, and a last projection."""
        return items(compiled("Columns").splitAggregate(node))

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

    def output_of(self, plan: Java) -> tuple[Column, ...]:
        fields = T.StructType.fromJson(json.loads(plan.schema().json())).fields
        attributes = plan.output()
        ids = _numbers(compiled("Columns").ids(attributes))
        return tuple(Column(attributes, i, ids[i], field) for i, field in enumerate(fields))

    def to_frame(self, plan: Java, expressions: Sequence[Expression]) -> DataFrame:
        """Evaluate the expressions over the plan, as a DataFrame whose columns are named by `column_names`.

        Collations are removed, so that comparing two of these rows compares their bytes.
        """
        ids, computed = [], []
        for each in expressions:
            value = self._in_comparable_form(each) if isinstance(each, Column) else each.java
            ids.append(str(each.id) if value is None else "-")
            if value is not None:
                computed.append(value)
        return self.as_frame(compiled("Columns").numbered(plan, " ".join(ids), self.seq(computed)))

    def as_frame(self, plan: Java) -> DataFrame:
        return as_frame(self.spark, plan)

    def to_plan(self, rows: DataFrame, output: Sequence[Column]) -> Java:
        """The rows as a plan with these output attributes, to replace the operator that has them."""
        plan, labels, casts = rows._jdf.queryExecution().analyzed(), [], []
        for i, (column, field) in enumerate(zip(output, rows.schema.fields, strict=True)):
            if is_cast := field.dataType.simpleString() != column.type_text:
                casts.append(self.cast(plan.output().apply(i), column.java.dataType().asNullable()))
            metadata = json.dumps(column.metadata) if column.metadata else None
            labels.append([column.id, column.name, metadata, is_cast])
        return compiled("Columns").labelled(plan, json.dumps(labels), self.seq(casts))

    def _in_comparable_form(self, column: Column) -> Java | None:
        """The column without collations and with its own field names, or `None` if it needs no cast."""
        java = self._with_own_field_names(column) if "struct<" in column.type_text else None
        if is_collated(column.type):
            java = java or column.java
            java = self.cast(java, self._without_collation(java.dataType()))
        return java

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
