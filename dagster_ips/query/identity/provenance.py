"""Compare a function's queries over a source's old and new schema, by the source columns that they use.

The two differ where the function takes whatever columns it finds, as with `*` or `df.columns`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from dagster_ips.jvm.catalyst import Expression, expressions_in
from dagster_ips.query.read.operators import Aggregate, GroupedMap, Opaque, Operator, Scan, Union
from dagster_ips.query.read.parsing import ParsedQuery

SourceColumn = tuple[str, str]
"""A source's name, and the name of one of its columns in lower case."""


@dataclass
class _Uses:
    literal_types: Collection[str] = ()
    """Literals of these types are tracked like source columns."""
    columns: dict[int, tuple[SourceColumn, ...]] = field(default_factory=dict)
    """By id, the source columns that a column is computed from, in the order of their first use."""
    conditions: set[SourceColumn] = field(default_factory=set)
    groups: set[SourceColumn] = field(default_factory=set)

    def of(self, expressions: Iterable[Expression]) -> tuple[SourceColumn, ...]:
        leaves = (
            leaf
            for each in expressions
            for leaf in ([each] if each.id is not None else expressions_in(each.java.collectLeaves()))
        )
        return tuple(dict.fromkeys(column for leaf in leaves for column in self._of_leaf(leaf)))

    def _of_leaf(self, leaf: Expression) -> tuple[SourceColumn, ...]:
        if leaf.id is not None:
            return self.columns.get(leaf.id, ())
        is_counted = self.literal_types and leaf.kind == "Literal" and leaf.type_name in self.literal_types
        return (("", leaf.java.toString()),) if is_counted else ()

    def add(self, node: Operator) -> None:
        if isinstance(node, Scan):
            pairs = zip(node.output, node.columns, strict=True)
            self.columns |= {column.id: ((node.table, name.lower()),) for column, name in pairs}
        elif isinstance(node, Union):
            inputs = zip(node.output, *(child.output for child in node.children), strict=True)
            self.columns |= {column.id: self.of(given) for column, *given in inputs}
        elif node.children and not isinstance(node, Opaque | GroupedMap):
            expressions = expressions_in(node.java.expressions())
            named = {e.alias_id: self.of([e]) for e in expressions if e.alias_id is not None}
            rest = self.of(each for each in expressions if each.kind != "Alias")
            if node.name != "Project":
                (self.groups if isinstance(node, Aggregate) else self.conditions).update(rest)
            self.columns |= named


def changed_use(
    before: ParsedQuery,
    now: ParsedQuery,
    added: Collection[SourceColumn],
    literal_types: Collection[str] = (),
) -> str | None:
    """Describe an output column, filter or grouping that uses other source columns than before, if any does.

    Grouping by an `added` column does not count: that column is NULL in all old rows, so it splits no group.
    """
    old, new = _Uses(literal_types), _Uses(literal_types)
    for uses, query in ((old, before), (new, now)):
        for node in query.root.walk_up():
            uses.add(node)
    old_columns = before.columns
    for name, column in now.columns.items():
        if name in old_columns and old.of([old_columns[name]]) != new.of([column]):
            return f"the column {name} is computed from other columns than before"
    if differing := (old.conditions ^ new.conditions) | ((old.groups ^ new.groups) - {*added}):
        return f"the use of {min(differing)[1]} changes which rows the query has"
    return None
