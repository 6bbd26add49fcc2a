"""A query as a tree of operators, each of which knows how to push a filter down to its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pyspark.sql import functions as F

from dagster_ips.jvm.catalyst import Catalyst, Column, Expression, Java, references_of
from dagster_ips.spark.java import compiled
from dagster_ips.spark.types import content_order, has_floats

Keys = tuple[Expression, ...]
STATE_PREFIX = "state "
"""The prefix of a state table's name in a query. The space keeps it from matching a parameter's name."""
_MAX_PUSHED_NODES = 200


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    catalyst: Catalyst
    name: str
    """Catalyst's name for the node."""
    java: Java
    output: tuple[Column, ...]
    children: tuple[Operator, ...] = ()
    text: str = ""
    """What the operator computes, with columns by position. The query's digest is made from this."""
    only_renames: bool = False
    """Whether the operator only passes on all its child's columns, in order."""

    @cached_property
    def ids(self) -> frozenset[int]:
        return frozenset(column.id for column in self.output)

    @cached_property
    def references(self) -> frozenset[int]:
        """The ids of the columns that the operator's own expressions use."""
        return references_of(self.java)

    def walk(self) -> Iterator[Operator]:
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_up(self) -> Iterator[Operator]:
        """Like `walk`, with each operator after its children."""
        for child in self.children:
            yield from child.walk_up()
        yield self

    @cached_property
    def tables(self) -> frozenset[str]:
        """The names of the tables that the operator and its descendants read."""
        return frozenset(node.table for node in self.walk() if isinstance(node, Scan))

    @property
    def is_from_state(self) -> bool:
        """Whether the operator reads no source and no lookup, but at most state tables."""
        return all(name.startswith(STATE_PREFIX) for name in self.tables)

    @property
    def is_row_wise(self) -> bool:
        """Whether each output row comes from one row of one table."""
        return all(isinstance(node, RowWise | Scan) for node in self.walk())

    @property
    def below_row_wise(self) -> Operator:
        """The first operator from here downwards that is not `RowWise`."""
        return self.children[0].below_row_wise if isinstance(self, RowWise) else self

    @cached_property
    def volatile(self) -> frozenset[int]:
        """The ids of the output columns that depend on the clock or on random values."""
        return self.ids & frozenset().union(*(child.volatile for child in self.children))

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        """The same expression over a child's columns, if a filter on it may be applied to the child."""
        return None

    def replay(self, inputs: Sequence[Java]) -> Java:
        """The operator over other inputs, which have the attributes of its children."""
        return self.java.withNewChildren(self.catalyst.seq(inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Operator):
    """Some columns of a source, a lookup or a state table."""

    table: str
    columns: tuple[str, ...]

    @property
    def names(self) -> dict[int, str]:
        """By id, each column's name in the table."""
        return {column.id: name for column, name in zip(self.output, self.columns, strict=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Operator):
    """Rows that are written in the query."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(Operator):
    """An operator that is not known here, or a table that is not one of the function's arguments."""

    why: str
    """The reason, for a message. The text refers to the query as "it"."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RowWise(Operator):
    """Gives each input row's output from that row alone: a filter, a projection, an explode."""

    definitions: Mapping[int, Expression] = field(default_factory=dict)
    """By column id, the expression that computes the column from an input row."""
    stamps: frozenset[int] = frozenset()
    """The ids of the literals that have another value in each run, such as the run's id."""

    @cached_property
    def volatile(self) -> frozenset[int]:
        below = self.children[0].volatile
        return (self.ids & (below | self.stamps)) | {
            column
            for column, expression in self.definitions.items()
            if expression.is_volatile or expression.references & below
        }

    @cached_property
    def _random_functions(self) -> list[Java]:
        return self.catalyst.find(self.java.expressions(), "ExpressionWithRandomSeed")

    @cached_property
    def _pushable(self) -> frozenset[int]:
        return self.children[0].ids.union(self.definitions) - self.volatile

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        if not expression.references <= self._pushable:
            return None
        pushed = self.catalyst.substitute(expression, self.definitions)
        if expression.id is not None or pushed is expression:
            return pushed
        # A chain of projections that each use a column twice would double the expression at every step.
        size = compiled("Trees").size(pushed.java, _MAX_PUSHED_NODES)
        return pushed if size < _MAX_PUSHED_NODES else None

    def replay(self, inputs: Sequence[Java]) -> Java:
        plan = super().replay(inputs)
        if self.volatile and self._random_functions:
            return self.catalyst.with_new_seeds(plan, self._random_functions)
        return plan


@dataclass(frozen=True, eq=False, kw_only=True)
class Union(Operator):
    @cached_property
    def volatile(self) -> frozenset[int]:
        return frozenset(
            column.id
            for child in self.children
            for column, given in zip(self.output, child.output, strict=True)
            if given.id in child.volatile
        )

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        """A union matches the fields of structs by position, so a child may have other names for them."""
        replacements: dict[int, Expression] = {}
        for column, given in zip(self.output, self.children[child].output, strict=True):
            replacements[column.id] = given
            if column.id in expression.references and column.type.simpleString() != given.type.simpleString():
                renamed = self.catalyst.cast(given.java, column.java.dataType().asNullable())
                replacements[column.id] = Expression(renamed)
        return self.catalyst.substitute(expression, replacements)


@dataclass(frozen=True, eq=False, kw_only=True)
class Join(Operator):
    """Any join but a full outer one."""

    how: str
    """`inner`, `left`, `right`, `semi`, `anti`, `exists`, or `single` for a correlated scalar subquery."""
    keys: tuple[Keys, Keys]
    """For each side, the expressions that must equal the other's."""
    matches_nulls: tuple[bool, ...]
    """For each key, whether it is compared with `<=>`."""

    @property
    def outer_side(self) -> int:
        """The side whose rows can be joined one at a time, each against the whole other side."""
        return 1 if self.how == "right" else 0

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        is_preserved = self.how == "inner" or child == self.outer_side
        return expression if is_preserved and expression.references <= self.children[child].ids else None


@dataclass(frozen=True)
class Frame:
    """How far a window's range frames extend below and above a row, in Iceberg's units for `order`."""

    order: Column
    below: int
    above: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Operator):
    """Gives each group's output from that group's rows: an aggregate, a window, a full join, a limit."""

    keys: tuple[Keys, ...]
    """For each child, expressions that are constant within a group. With none, all rows are one group."""
    instability: str | None = None
    """The name of a function in the operator whose result depends on row order, such as `row_number`."""
    frame: Frame | None = None

    @property
    def has_one_group(self) -> bool:
        return not self.keys[0] and not self.frame

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        keys = {key.id: key for key in self.keys[child] if isinstance(key, Column) and key.id in self.ids}
        if not keys or not expression.references <= keys.keys():
            return None
        # A group holds both 0.0 and -0.0, which a function of the key could tell apart.
        if expression.id is None and any(has_floats(keys[used].type) for used in expression.references):
            return None
        return expression


@dataclass(frozen=True, eq=False, kw_only=True)
class Aggregate(Grouped):
    """The output is the grouping columns, and then one column for each measure."""

    measures: tuple[Expression, ...]

    @property
    def groups(self) -> tuple[Column, ...]:
        return self.output[: len(self.output) - len(self.measures)]

    @cached_property
    def volatile(self) -> frozenset[int]:
        below = self.children[0].volatile
        return (self.ids & below) | {
            column.id
            for column, measure in zip(self.output[len(self.groups) :], self.measures, strict=True)
            if measure.is_volatile or measure.references & below
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class FullJoin(Grouped):
    def push_down(self, expression: Expression, child: int) -> Expression | None:
        """Only a joined key, `coalesce(left.k, right.k)`, has the value of both sides."""
        if expression.kind != "Coalesce" or len(expression.children) != 2:
            return None
        first, second = expression.children
        for pair in zip(self.keys[0], self.keys[1], strict=True):
            if any(first.is_same(a) and second.is_same(b) for a, b in (pair, pair[::-1])):
                return pair[child]
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedMap(Grouped):
    """`applyInPandas` and similar. The UDF may return any keys, so no filter can be pushed below it."""

    def push_down(self, expression: Expression, child: int) -> Expression | None:
        return None

    def replay(self, inputs: Sequence[Java]) -> Java:
        """Each group's rows come sorted, so that the function gives the same result on the same rows."""
        sorted_inputs = []
        for child, plan, keys in zip(self.children, inputs, self.keys, strict=True):
            rows = self.catalyst.to_frame(plan, child.output)
            names = rows.columns[: len(keys)]  # Spark puts the keys first.
            rows = rows.repartition(*names) if names else rows.repartition(1)
            rows = rows.sortWithinPartitions(*names, *map(F.expr, content_order(rows.schema)))
            sorted_inputs.append(self.catalyst.to_plan(rows, child.output))
        return super().replay(sorted_inputs)
