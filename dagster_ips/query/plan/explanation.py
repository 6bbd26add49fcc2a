"""Describe a derived plan in words that a user can act on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from dagster_ips.iceberg.bounds import can_prune
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.lineage import scanned_columns
from dagster_ips.query.plan.partials import ONE_GROUP
from dagster_ips.query.plan.stages import Method, Stage
from dagster_ips.query.read.builder import LIMITS, ORDERING
from dagster_ips.query.read.display import shown
from dagster_ips.query.read.operators import (
    Aggregate,
    FullJoin,
    Grouped,
    GroupedMap,
    Join,
    Operator,
    Scan,
    Union,
)
from dagster_ips.spark import sql
from dagster_ips.spark.pruning import ColumnExpression
from dagster_ips.spark.types import has_floats

_JOINS = {"exists": "Subquery", "single": "Scalar subquery"}
_ROW_WISE = {"Filter": "Filter", "Generate": "Explode", "Expand": "Grouping sets, sliding windows or unpivot"}


def explanation(
    plan: DerivedPlan,
    tables: Mapping[str, TableState],
    states: Mapping[str, str],
    lookups: Collection[str],
    declared: str | None,
    measured_advice: Sequence[str],
    small_table_rows: int,
) -> str:
    """`states` has the table of each state stage, and `declared` describes any declared strategy.

    Advice is given only if a table has more than `small_table_rows`, and `measured_advice` comes first.
    """
    names = {**{name: table.name for name, table in tables.items()}, **states}
    lines: list[str] = []
    advice = list(measured_advice)
    for stage in plan.stages:
        is_target = stage is plan.target
        columns = (
            plan.output.columns
            if is_target
            else [_shown(stage, [column]) or "none" for column in stage.root.output]
        )
        lines.append("Target" if is_target else f"State table {states[stage.name]}, for {stage.purpose}")
        lines.append(f"  {_method(stage, columns, declared)}")
        lines += (f"    {line}" for line in _tree(stage.root, stage, names, lookups))
        advice += _advice(stage)
    lines += ["Reads of unchanged rows", *(f"  {line}" for line in _reads(plan, tables) or ["None"])]
    if not declared and (equivalent := _equivalent_strategy(plan, lookups)):
        lines.append(f"Where the query cannot be read, as over Spark Connect, declare {equivalent}.")
    if advice and any(t.total(t.head, "total-records") > small_table_rows for t in tables.values()):
        lines += ["To make it cheaper", *(f"  {line}" for line in dict.fromkeys(advice))]
    return "\n".join(lines)


def _reads(plan: DerivedPlan, tables: Mapping[str, TableState]) -> list[str]:
    """For each table whose unchanged rows may be read, the columns by which those reads skip files."""
    filters: dict[str, dict[str | None, None]] = {}
    for name, filtered in (read for stage in plan.stages for read in _keyed_reads(stage)):
        if table := tables.get(name):
            field = filtered and table.fields.get(filtered.path)
            column = ".".join(filtered.path) if filtered and field and can_prune(field.type) else None
            filters.setdefault(table.name, {})[column] = None
    lines = []
    for name, columns in filters.items():
        named = ", ".join(filter(None, columns))
        line = f"{name} by {named}: skips files, where their bounds allow"
        lines.append(line if named else f"{name}: scans the whole table, as no key can skip its files")
    return lines


def _method(stage: Stage, columns: Sequence[str], declared: str | None) -> str:
    if stage.method is Method.DECLARED:
        return f"{declared} applies the query's change."
    keys = ", ".join(columns[i] for i in stage.keys)
    if stage.method is Method.MERGE:
        return f"Keys: {keys}. The aggregate of the change is combined with the stored one."
    if stage.method is Method.LATEST:
        return f"Keys: {keys}. A new row replaces the stored one if it is later."
    if stage.method is Method.RECOMPUTE:
        return f"Keys: {keys}. The changed {'ranges' if stage.frame else 'groups'} are recomputed."
    if stage.method is Method.FINISH:
        return "Computed again from state when that changes. Only rows that differ are written."
    return "The rows of the query's change are added and removed."


def _shown(stage: Stage, expressions: Sequence[Expression]) -> str:
    texts = (shown([each], stage.root) for each in expressions)
    return ", ".join(text for text in texts if text != ONE_GROUP)


def _tree(node: Operator, stage: Stage, names: Mapping[str, str], lookups: Collection[str]) -> Iterator[str]:
    line = _line(node, stage, names, lookups)
    if line:
        yield line
    for child in node.children:
        yield from (("  " if line else "") + below for below in _tree(child, stage, names, lookups))


def _line(node: Operator, stage: Stage, names: Mapping[str, str], lookups: Collection[str]) -> str | None:
    if isinstance(node, Scan):
        what = "a lookup, whose changes are not followed" if node.table in lookups else "its change"
        return f"{names[node.table]}: {what}"
    if isinstance(node, Join):
        title = _JOINS.get(node.how, f"{node.how.title()} join")
        if not node.keys[0]:
            return f"{title} with no equal keys: a changed row is joined to the whole other side"
        return f"{title} on {_shown(stage, node.keys[0])}: changed rows are joined to their matches"
    if isinstance(node, Grouped) and node.name != "LocalLimit":
        titles = {FullJoin: "Full join", GroupedMap: "Grouped UDF", Aggregate: "Aggregate"}
        title = titles.get(type(node), "Limit" if node.name in LIMITS else "Window")
        if node.has_one_group:
            return f"{title} over all rows: computed again from state"
        is_merged = stage.method is Method.MERGE and node.children[0] is stage.input
        how = "the changed ranges, with their margins" if node.frame else "the changed groups"
        if stage.method is Method.LATEST and node.children[0] is stage.input:
            how = "a key is read again only if it loses its latest row"
        by = _shown(stage, node.keys[0])
        by = f" by {by}" if by else " of all rows"
        by += f", ordered by {_shown(stage, [node.frame.order])}" if node.frame else ""
        return f"{title}{by}: {'partial results of the change' if is_merged else how}"
    if isinstance(node, Union):
        return "Union: the changes of its inputs"
    if node.name in ("Project", "LocalLimit", *ORDERING):
        return None
    return f"{_ROW_WISE[node.name]}: applied to the change" if node.children else "Constant rows"


def _keyed_reads(stage: Stage) -> Iterator[tuple[str, ColumnExpression | None]]:
    """Each table whose unchanged rows may be read, with the column that filters the read, or `None`."""
    for node in stage.root.walk():
        if isinstance(node, Join | Grouped):
            order = [node.frame.order] if isinstance(node, Grouped) and node.frame else []
            for child, keys in zip(node.children, node.keys, strict=True):
                found = [read for key in (*keys, *order) for read in scanned_columns(child, key)]
                is_merged = stage.method is Method.MERGE and child is stage.input
                if not is_merged or _may_recompute(stage):
                    yield from found or ((table, None) for table in sorted(child.tables))


def _may_recompute(stage: Stage) -> bool:
    """Whether a merge may have to recompute a group that lost rows."""
    roles = {measure.role for measure in stage.measures.values()}
    return "rows" not in roles or bool(roles & {"min", "max"}) or _sums_floats(stage)


def _sums_floats(stage: Stage) -> bool:
    return any(m.role == "sum" and has_floats(stage.root.output[i].type) for i, m in stage.measures.items())


def _advice(stage: Stage) -> Iterator[str]:
    roles = {measure.role for measure in stage.measures.values()}
    if _sums_floats(stage):
        yield "Sum decimals instead of floats, so that a group that loses a row need not be recomputed."
    if stage.method is Method.MERGE and "rows" not in roles:
        yield "Add count(*) to the output, so that a group that loses rows is seldom recomputed."
    for node in stage.root.walk():
        if (
            isinstance(node, Join)
            and not node.keys[0]
            and node.how == "inner"
            and not any(child.is_from_state for child in node.children)
        ):
            yield "A join with no equal keys reads one side whole when the other changes. Try to add a key."
        if isinstance(node, Grouped) and node.name == "Window" and node.has_one_group:
            yield "A window with no partition is computed again over all rows. Partition it if you can."


def _equivalent_strategy(plan: DerivedPlan, lookups: Collection[str]) -> str | None:
    """A declared strategy that maintains the query too, for sessions where `Auto` cannot read it."""
    stage, columns = plan.target, plan.output.columns
    scans = [node for node in stage.root.walk() if isinstance(node, Scan) and node.table not in lookups]
    if plan.states or stage.frame or len({scan.table for scan in scans}) < len(scans):
        return None
    is_row_wise = len(scans) == 1 and not any(
        isinstance(node, Grouped | Union) or (isinstance(node, Join) and not _is_lookup_join(node, lookups))
        for node in stage.input.walk()
    )
    keys = [columns[i] for i in stage.keys]
    if is_row_wise and stage.method is Method.APPLY:
        return "AppendRows(), while no rows are removed"
    if is_row_wise and stage.method is Method.LATEST:
        latest_by = [columns[i] for i in stage.latest_by]
        return f"MergeRows({keys}, latest_by={latest_by}), for the function without its window"
    if is_row_wise and stage.method is Method.MERGE:
        roles = {"sum": ("sum", "count", "rows"), "min": ("min",), "max": ("max",)}
        listed = {
            r: [columns[i] for i, m in stage.measures.items() if m.role in merged]
            for r, merged in roles.items()
        }
        return f"MergeAggregates({', '.join([str(keys), *(f'{r}={c}' for r, c in listed.items() if c)])})"
    passed_on = [
        name
        for name, column in zip(columns, stage.root.output, strict=True)
        if {(scan.table, sql.quote(name)) for scan in scans}
        <= {(table, each.sql) for table, each in scanned_columns(stage.root, column)}
    ]
    return f"RecomputeKeys({passed_on})" if passed_on and scans else None


def _is_lookup_join(join: Join, lookups: Collection[str]) -> bool:
    sides = (0, 1) if join.how == "inner" else (1 - join.outer_side,)
    return any(join.children[side].tables <= set(lookups) for side in sides)
