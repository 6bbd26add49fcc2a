"""Follow an output column down to each scan of a source, to find which source rows decide its rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.periods import Period
from dagster_ips.query.read.operators import Join, Operator, RowWise, Scan, Union, has_floats
from dagster_ips.query.row_independence import follows
from dagster_ips.query.window_reach import Reach, total_reach, window_reach


@dataclass(frozen=True)
class Stop:
    """Where a key cannot be followed into a child."""

    node: Operator
    side: int
    key: Expression
    """Over the operator's output."""


@dataclass(frozen=True)
class Origin:
    """A key at one scan: the expression that gives it there, or else where its trail stops."""

    scan: Scan
    expression: Expression | None = None
    stop: Stop | None = None
    filter: Expression | None = None
    """What the query first asks of the scan's rows. The expression may fail on the others."""
    steps: tuple[tuple[Operator, Reach], ...] = ()
    """The operators from the scan upwards, each with how far it reaches along the key."""

    @property
    def reach(self) -> Reach:
        return total_reach(self.steps) if any(own for _, own in self.steps) else Reach()


def origins(
    node: Operator, key: Expression, sources: Collection[str], grain: Period | None = None
) -> Iterator[Origin]:
    """`grain` is the period in which the key's values are recomputed together, if they are."""
    if isinstance(node, Scan) and node.table in sources:
        yield Origin(node, key)
    for side, child in enumerate(node.children):
        if not follows(child, sources):
            continue
        pushed, reach = _into(node, key, side), None
        if pushed is None and (reach := window_reach(node, key, grain)) is not None:
            pushed = key
        if pushed is None:
            scans = (each for each in child.walk() if isinstance(each, Scan) and each.table in sources)
            yield from (Origin(scan, stop=Stop(node, side, key)) for scan in scans)
            continue
        for origin in origins(child, pushed, sources, grain):
            if node.name == "Filter" and child is origin.scan:
                origin = replace(origin, filter=Expression(node.java.condition()))
            yield replace(origin, steps=(*origin.steps, (node, reach or Reach())))


def _into(node: Operator, key: Expression, side: int) -> Expression | None:
    if not key.references:
        return key
    pushed = node.push_down(key, side)
    if pushed or not isinstance(node, Join) or not (other := node.push_down(key, 1 - side)):
        return pushed
    pairs = [(_unwidened(a), b) for a, b in zip(node.keys[1 - side], node.keys[side], strict=True)]
    for same in _equals(node.children[1 - side], other):
        # An outer join further down may have made an equal column NULL.
        usable = [
            pair for pair, safe in zip(pairs, node.matches_nulls, strict=True) if same is other or not safe
        ]
        if found := next((theirs for ours, theirs in usable if ours.is_same(same)), None):
            return found
        plain = {
            ours.id: theirs
            for ours, theirs in usable
            if ours.id is not None and _are_interchangeable(node, ours, theirs)
        }
        if same.references <= plain.keys():
            return node.catalyst.substitute(same, plain)
    return None


def _are_interchangeable(node: Operator, a: Expression, b: Expression) -> bool:
    """Whether a function gives the same result for equal values of the two. 0.0 equals -0.0."""
    first, second = map(node.catalyst.type_of, (a, b))
    return first.simpleString() == second.simpleString() and not has_floats(first)


def _unwidened(key: Expression) -> Expression:
    """A join key without the cast by which Spark compares an int with a long."""
    is_widened = key.kind == "Cast" and (key.children[0].type_name, key.type_name) == ("integer", "long")
    return key.children[0] if is_widened else key


def _equals(node: Operator, expression: Expression) -> list[Expression]:
    """The expression, and the others that have its value in the operator's rows unless they are NULL."""
    found, pairs = [expression], list(_equalities(node))
    for each in found:
        found += [b for a, b in pairs if a.is_same(each) and not any(map(b.is_same, found))]
    return found


def _equalities(node: Operator) -> Iterator[tuple[Expression, Expression]]:
    if isinstance(node, Union):  # It reuses the ids of its first input for the rows of all.
        return
    if isinstance(node, Join):
        for side in (0, 1) if node.how == "inner" else (node.outer_side,):
            yield from zip(node.keys[side], node.keys[1 - side], strict=True)
    if isinstance(node, RowWise):
        for column in (each for each in node.output if each.id in node.definitions):
            yield from ((column, node.definitions[column.id]), (node.definitions[column.id], column))
    for child in node.children:
        yield from _equalities(child)
