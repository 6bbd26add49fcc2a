"""Cut a query into stages, each of which keeps one table up to date: the state tables, then the target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile

from dagster_ips.jvm.catalyst import Expression, column_names
from dagster_ips.query.identity.plan_digest import jvm_functions, query_digest
from dagster_ips.query.plan.partials import Measure, measures_of, split
from dagster_ips.query.plan.ranking import descending_row_number, keeps_only_first
from dagster_ips.query.read import builder
from dagster_ips.query.read.operators import (
    STATE_PREFIX,
    Aggregate,
    Frame,
    Grouped,
    Join,
    Operator,
    RowWise,
    Scan,
    Union,
)
from dagster_ips.query.read.repeatability import (
    drawn_columns,
    is_change_exact,
    is_unrepeatable,
    repeats_rows,
    unrepeatable_columns,
)
from dagster_ips.reasons import NeverIncremental, NotIncremental
from dagster_ips.spark.types import is_storable, parts, storable_form

_KEEPING_GROUPS = ("Project", "Aggregate", "Window", "Expand", *builder.ORDERING)


class Method(Enum):
    APPLY = auto()
    """Add and remove the rows of the query's own change."""
    MERGE = auto()
    """Combine the aggregate of the change with the stored one."""
    LATEST = auto()
    """Keep the latest of each key's changed rows and its stored row."""
    RECOMPUTE = auto()
    """Recompute the groups that changed."""
    FINISH = auto()
    """Run the whole stage again. It reads only state tables."""
    DECLARED = auto()
    """Pass the query's change to the declared strategy's writer, which transforms it further."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    root: Operator
    method: Method
    input: Operator
    """The operator whose change the method starts from. Only unary operators lie between it and the root."""
    keys: Mapping[int, Expression] = field(default_factory=dict)
    """By position in the output, each key as an expression over `input`."""
    measures: Mapping[int, Measure] = field(default_factory=dict)
    """By position in the output."""
    frame: Frame | None = None
    """A window's range frame. The last key is then the window's order column, and is recomputed in ranges."""
    latest_by: Sequence[int] = ()
    """Under `LATEST`, the positions of the columns that decide which row is the latest."""
    columns: Sequence[Expression] = ()
    """Under `LATEST`, each output column as an expression over `input`."""
    purpose: str = ""
    """Why a state table is needed."""

    @property
    def name(self) -> str:
        return STATE_PREFIX + query_digest(self.root)

    @cached_property
    def unrepeatable(self) -> frozenset[int]:
        """The ids of the columns that may get other values when they are computed again."""
        return unrepeatable_columns(self.root)

    @property
    def keeps_every_group(self) -> bool:
        """Whether each key that the input has is a key of the output too."""
        above_input = takewhile(lambda node: node is not self.input, self.root.walk())
        return all(node.name in _KEEPING_GROUPS for node in above_input)


def cut_into_stages(
    root: Operator, *, has_own_writer: bool = False, lookups: Set[str] = frozenset()
) -> list[Stage]:
    """The stages in dependency order. The last one writes the target.

    Args:
        root: The query.
        has_own_writer: Whether a declared strategy writes the target, from the query's exact change.
        lookups: Tables that never change in a batch. What is computed from them alone is not stored.
    """
    states: dict[str, Stage] = {}

    def store(node: Operator, purpose: str) -> Operator:
        """Make the operator's rows a state table, and return the scan that stands for it."""
        if any(storable_form(column.type) != column.type for column in node.output):
            return _through_storable_form(node, lambda encoded: store(encoded, purpose))
        types = [
            data_type for c in node.output for data_type in (c.type, *(member for _, member in parts(c.type)))
        ]
        if unfit := [data_type.simpleString() for data_type in types if not is_storable(data_type)]:
            raise NeverIncremental(f"{purpose} needs a state table, and Iceberg cannot store a {unfit[0]}")
        if not node.output:
            node = builder.project([node.catalyst.alias(node.catalyst.literal(True), "row")], node)
            return builder.project([], store(node, purpose))
        stage = replace(plan_stage(node), purpose=purpose)
        same = states.setdefault(stage.name, stage)
        if same is not stage and jvm_functions(same.root) != jvm_functions(stage.root):
            raise NotIncremental(
                "two of its state tables differ only in Scala UDFs, which cannot be compared"
            )
        columns = tuple(column_names(len(node.output)))
        return Scan(
            catalyst=node.catalyst,
            name="Scan",
            java=node.java,
            output=node.output,
            text=stage.name,
            table=stage.name,
            columns=columns,
        )

    def plan_stage(node: Operator) -> Stage:
        top = node.below_row_wise
        measures = measures_of(top)
        if measures is not None and (stage := _merging(node, top, measures)):
            return _with_input(stage, exact(stage.input))
        if not measures and (stage := _latest(node, top) or _recomputing(node)):
            return _with_input(stage, exact(stage.input))
        if not measures and isinstance(top, Grouped) and top.has_one_group:
            node = _replace_below(node, top, over_stored_inputs(top))
            return Stage(root=node, method=Method.FINISH, input=node)
        method, node = Method.FINISH if _is_one_row(node) else Method.APPLY, exact(node)
        return Stage(root=node, method=method, input=node)

    def exact(node: Operator) -> Operator:
        """Add state tables where needed, so that the operator's change can be derived exactly."""
        if node.tables and node.tables <= lookups:
            return node
        top = node
        while top.name == "Filter":  # Only the rows that pass need storing.
            (top,) = top.children
        measures = measures_of(top)
        if measures and top is node and isinstance(node, Aggregate):
            return split(node, lambda partial: store(partial, "an aggregate's partial results"))
        if not measures and (instability := _instability(top)):
            return store(node, f"the result of {instability}, which may differ if it is computed again")
        if isinstance(node, Grouped) and node.has_one_group:
            return over_stored_inputs(node)
        children = list(map(exact, node.children))
        for i, child in enumerate(children):
            if repeats_rows(node, i) and drawn_columns(child):
                children[i] = store(node.children[i], "random values, which several rows may share")
        return replace(node, children=tuple(children))

    def over_stored_inputs(node: Operator) -> Operator:
        """Make an operator that needs all its input rows, such as a limit, read them from state tables."""
        children = []
        for child in node.children:
            if _keeps_order(child):
                child = over_stored_inputs(child)
            elif not _reads_only_states(prepared := exact(child)):
                child = store(child, f"the input of {_label(node)}")
            else:
                child = prepared
            children.append(child)
        return replace(node, children=tuple(children))

    if has_own_writer:
        rows = exact(root)
        if not is_change_exact(rows, lookups):
            rows = store(root, "the result of a join on values that differ each time that they are computed")
        target = Stage(root=rows, method=Method.DECLARED, input=rows)
    else:
        target = plan_stage(root)
    needed, stages = set(target.root.tables), [target]
    for name, stage in reversed(states.items()):
        if name in needed:
            needed |= stage.root.tables
            stages.insert(0, stage)
    return stages


def _through_storable_form(node: Operator, store: Callable[[Operator], Operator]) -> Operator:
    """The operator's rows from a state table, which holds each column in its `storable_form`."""
    catalyst, encoded, decoded = node.catalyst, [], []
    for column in node.output:
        data_type = storable_form(column.type)
        if data_type == column.type:
            encoded.append(column.java)
            decoded.append(column.java)
        else:
            stored = catalyst.alias(
                catalyst.cast(column.java, catalyst.java_type(data_type).asNullable()), column.name
            )
            value = catalyst.cast(stored.toAttribute(), column.java.dataType().asNullable())
            encoded.append(stored)
            decoded.append(catalyst.alias(value, column.name, column.java_id))
    return builder.project(decoded, store(builder.project(encoded, node)))


def _instability(node: Operator) -> str | None:
    """The name of what is non-deterministic in the operator, including a limit below it, or `None`."""
    if not isinstance(node, Grouped):
        return None
    return node.instability or ("limit" if node.has_one_group and _is_over_limit(node) else None)


def _is_over_limit(node: Operator) -> bool:
    """Whether `over_stored_inputs` leaves a limit between the operator and the state tables."""
    return any(_keeps_order(c) and (c.name in builder.LIMITS or _is_over_limit(c)) for c in node.children)


def _label(node: Operator) -> str:
    if node.name in (*builder.LIMITS, *builder.ORDERING, "Project", "Filter"):
        return "a limit or an ordered step"
    return {"Window": "a window with no partition", "Aggregate": "an aggregate with no keys"}.get(
        node.name, "a step with no keys"
    )


def _is_one_row(node: Operator) -> bool:
    """Whether the operator only projects and joins aggregates with no keys."""
    top = node.below_row_wise
    return (
        all(map(_is_one_row, top.children))
        if isinstance(top, Join)
        else isinstance(top, Aggregate) and not top.groups
    )


def _keeps_order(node: Operator) -> bool:
    """Whether a sort or a limit gives these rows an order, which a table would lose."""
    while isinstance(node, RowWise) and node.name not in builder.ORDERING:
        (node,) = node.children
    return node.name in (*builder.ORDERING, *builder.LIMITS)


def _reads_only_states(node: Operator) -> bool:
    is_cheap = all(isinstance(each, RowWise | Scan | Union) or not each.children for each in node.walk())
    return is_cheap and node.is_from_state


def _replace_below(root: Operator, old: Operator, new: Operator) -> Operator:
    return new if root is old else replace(root, children=(_replace_below(root.children[0], old, new),))


def _with_input(stage: Stage, new: Operator) -> Stage:
    return replace(stage, root=_replace_below(stage.root, stage.input, new), input=new)


def _push(node: Operator, expressions: Mapping[int, Expression]) -> dict[int, Expression]:
    pushed = {i: node.push_down(expression, 0) for i, expression in expressions.items()}
    return {i: expression for i, expression in pushed.items() if expression is not None}


def _merging(root: Operator, top: Operator, measures: Mapping[int, Measure]) -> Stage | None:
    """A `MERGE` stage, if the output is exactly an aggregate's keys and mergeable measures."""
    assert isinstance(top, Aggregate)
    node, columns = root, dict(enumerate[Expression](root.output))
    while node is not top:
        if node.name != "Project":
            return None
        node, columns = node.children[0], _push(node, columns)
    ids = {i: column.id for i, column in columns.items() if column.id is not None}
    keys = {i: columns[i] for i, column in ids.items() if column not in measures}
    used = {i: measures[column] for i, column in ids.items() if column in measures}
    if len(ids) < len(root.output) or any(measure.role == "average" for measure in used.values()):
        return None
    if not keys or {key.id for key in keys.values()} != {column.id for column in top.groups}:
        return None
    return Stage(root=root, method=Method.MERGE, input=top.children[0], keys=keys, measures=used)


def _latest(root: Operator, top: Operator) -> Stage | None:
    """A `LATEST` stage, if the query only selects columns of each key's first row in descending order."""
    ranking = descending_row_number(top)
    if ranking is None or root.volatile:
        return None
    (number, order), (child,), one = ranking, top.children, Expression(top.catalyst.literal(1))
    node, columns, is_filtered = root, dict(enumerate[Expression](root.output)), False
    while node is not top:
        if node.name == "Filter" and keeps_only_first(Expression(node.java.condition()), number):
            is_filtered = True
        elif node.name != "Project":
            return None
        node, columns = node.children[0], _push(node, columns)
    positions = {column.id: i for i, column in columns.items()}
    assert isinstance(top, Grouped)
    keys = [key.id for key in top.keys[0]]
    if not is_filtered or None in positions or len(columns) < len(root.output):
        return None
    if not {*keys, *order} <= positions.keys() or not set(keys).isdisjoint(order):
        return None
    return Stage(
        root=root,
        method=Method.LATEST,
        input=child,
        keys={positions[key]: columns[positions[key]] for key in keys},
        latest_by=[positions[column] for column in order],
        columns=[one if column.id == number else column for column in columns.values()],
    )


def _recomputing(root: Operator) -> Stage | None:
    """A `RECOMPUTE` stage, keyed by the output columns that are constant within each of the top groups."""
    node, stage = root, None
    keys: dict[int, Expression] = {i: c for i, c in enumerate(root.output) if builder.is_key_type(c)}
    while len(node.children) == 1:
        pushed = _push(node, keys)
        if stage and (len(pushed) < len(keys) or measures_of(node)):
            break
        if isinstance(node, Grouped):
            # A non-deterministic key could not find its stored row again.
            pushed = {
                i: key
                for i, key in pushed.items()
                if key.references and not is_unrepeatable(node.catalyst, key)
            }
            order = [i for i, key in keys.items() if node.frame and key.id == node.frame.order.id]
            if not stage and node.frame:
                if not order:
                    return None
                pushed = {**{i: k for i, k in pushed.items() if i != order[0]}, order[0]: node.frame.order}
                return Stage(
                    root=root, method=Method.RECOMPUTE, input=node.children[0], keys=pushed, frame=node.frame
                )
            if not pushed:
                break
            stage = Stage(root=root, method=Method.RECOMPUTE, input=node.children[0], keys=pushed)
        node, keys = node.children[0], pushed
    return stage
