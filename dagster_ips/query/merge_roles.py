"""Work out how each column of a query combines across batches: by sum, minimum or maximum, or not at all."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from dagster_ips.jvm.catalyst import Column, Expression, function_of
from dagster_ips.query.findings import Findings, label, shown
from dagster_ips.query.plan.lineage import below
from dagster_ips.query.read.builder import ORDERING
from dagster_ips.query.read.operators import Aggregate, Operator, RowWise, Union
from dagster_ips.query.row_independence import combines_rows, follows, needs_other_rows

_ROLES = {"Sum": "sum", "Count": "sum", "Min": "min", "Max": "max"}
_ROLES |= dict.fromkeys(("First", "Last", "AnyValue"), "any")
_LOSSY = {
    "Lower",
    "Upper",
    "Substring",
    "StringTrim",
    "TruncDate",
    "TruncTimestamp",
    "Year",
    "Month",
    "Round",
}


@dataclass(frozen=True)
class Partial:
    """A column that holds an aggregate's result."""

    role: str | None
    """`sum`, `min`, `max`, `any` for an arbitrary value of the group, or `None` if it does not combine."""
    text: str
    is_certain: bool = True


Partials = Mapping[int, Partial]


def partial_results(node: Operator, sources: Collection[str], findings: Findings) -> Partials | None:
    """By column id. `None` if no aggregate lies between the sources and this operator."""
    inputs = [partial_results(child, sources, findings) for child in node.children]
    found = {column: each for partials in inputs for column, each in (partials or {}).items()}
    if isinstance(node, Aggregate) and follows(node, sources):
        if any(column.id in found for column in node.groups):
            findings.misfits.append(f"its {label(node)} groups by the result of another aggregate")
        if any("spark.sessionWindow" in column.metadata for column in node.groups):
            findings.misfits.append("its sessions merge as rows arrive")
        pairs = zip(node.output[len(node.groups) :], node.measures, strict=True)
        return {column.id: _of_measure(measure, inputs[0]) for column, measure in pairs}
    if combines_rows(node, sources):
        findings.misfits.append(needs_other_rows(node))
    if all(partials is None for partials in inputs):
        return None
    if isinstance(node, Union):
        return {
            column.id: replace(found[given.id], is_certain=False)
            for child in node.children
            for column, given in zip(node.output, child.output, strict=True)
            if given.id in found
        }
    if isinstance(node, RowWise) and node.name == "Project":
        found |= {i: p for i, each in node.definitions.items() if (p := _computed(each, found))}
    elif node.name not in ORDERING and (used := node.references & found.keys()):
        findings.misfits.append(
            f"its {label(node)} uses a batch's own {found[min(used)].text}, not the total"
        )
    return {column: each for column, each in found.items() if column in node.ids}


def _of_measure(measure: Expression, inner: Partials | None) -> Partial:
    function = function_of(measure)
    role, text = _ROLES.get(function.kind), str(function.java.prettyName())
    if function.kind == "PivotFirst":  # An array of the inner aggregate's results, one for each value.
        pivoted = _computed(function.children[1], inner or {}) or Partial(None, "value")
        return replace(pivoted, text=f"pivoted {pivoted.text}")
    if role == "sum" and measure.java.isDistinct():
        return Partial(None, f"distinct {text}")
    if inner is None or role is None:
        return Partial(role, text, role != "any")
    argument = _computed(function.children[0], inner)
    if argument is None:  # A group that two batches have is counted twice.
        return Partial(None, f"{text} over groups or distinct rows") if role == "sum" else Partial(role, text)
    return (
        argument
        if argument.role == role and function.kind != "Count"
        else Partial(None, f"{text} of a {argument.text}")
    )


def _computed(expression: Expression, partials: Partials) -> Partial | None:
    """`None` if the expression uses no partial result."""
    if expression.id is not None:
        return partials.get(expression.id)
    if expression.references.isdisjoint(partials):
        return None
    kind, children = expression.kind, expression.children
    used = {i: found for i, child in enumerate(children) if (found := _computed(child, partials))}
    first, *others = used.values()
    role = first.role
    if role is None or (kind == "GetArrayItem" and first.text.startswith("pivoted")):
        return first
    name = {"Divide": "ratio", "Subtract": "difference"}.get(kind, f"{expression.java.prettyName()}")
    fails, may_hold = Partial(None, f"{name} of {first.text}"), replace(first, is_certain=False)
    if any(other.role != role for other in others):
        return fails
    if (
        kind == "Cast"
        and expression.type_name == "string"
        and not children[0].type_name.startswith(("date", "time"))
    ):
        return fails  # Text sorts unlike numbers.
    if role != "sum":
        return may_hold if not others or kind in ("Greatest", "Least") else fails
    if kind == "Cast":
        wanted = expression.type_name
        if children[0].type_name == "long" or wanted == "double":
            return first
        return may_hold if wanted.startswith(("decimal", "float")) else fails
    if kind == "UnaryMinus" or (kind == "Coalesce" and not others and _is_zero(children[-1])):
        return first
    is_scaled = list(used) == [0] if kind == "Divide" else kind == "Multiply" and not others
    return may_hold if is_scaled or (kind in ("Add", "Subtract") and others) else fails


def _is_zero(expression: Expression) -> bool:
    return expression.kind == "Literal" and not str(expression.java.toString()).strip("0.")


def judge_groups(
    root: Operator, sources: Collection[str], keys: Sequence[Column], others: Sequence[Column]
) -> Findings:
    """Whether the keys tell the groups of the topmost aggregate apart. `others` are no measures either."""
    node = next(each for each in root.walk() if isinstance(each, Aggregate) and follows(each, sources))
    by, beside = ([e for column in given if (e := below(root, node, column))] for given in (keys, others))
    findings, (child,) = Findings(), node.children
    definitions = child.definitions if isinstance(child, RowWise) else {}
    for group in node.groups:
        uses = [key for key in by if group.id in key.references]
        if any(key.id is not None for key in uses) or (uses and "spark.timeWindow" in group.metadata):
            continue
        is_implied = group.name == "spark_grouping_id" or (
            group.id in definitions and definitions[group.id].references <= {key.id for key in by}
        )
        name = "the level of its rollup" if group.name == "spark_grouping_id" else shown([group], node)
        is_kept = any(key.kind not in _LOSSY for key in uses) or any(group.id in e.references for e in beside)
        if is_implied or is_kept:
            findings.doubts.append(
                f"only the data can tell whether two of its groups by {name} have the same keys"
            )
        else:
            findings.misfits.append(f"it groups by {name}, which the keys do not tell apart")
    return findings
