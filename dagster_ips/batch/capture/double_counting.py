"""Never count a source row twice.

Under `deletes="ignore"` a removed row stays in the target. If a rewrite or a reload brings that row back,
the new copy would be counted a second time.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyspark.sql import Window, functions as F

from dagster_ips.batch.capture.kept_history import loses_rows
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.capture.rewrites import Commit, suspect_commits
from dagster_ips.batch.decide.decision import Plan, lossy_rebuild
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.errors import FallbackError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method
from dagster_ips.query.read.operators import Scan
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta
from dagster_ips.spark.rows import has_rows, materialize
from dagster_ips.spark.types import comparable


def count_rows_once(
    plan: Plan,
    sources: Sequence[SourceInput],
    derived: DerivedPlan | None,
    query: ParsedQuery | NotIncremental,
) -> None:
    """Under `deletes="ignore"`, remove from each source's change the rows that the target already reflects.

    Raises:
        FallbackError: If a rewrite adds rows that may be either new, or new versions of counted rows.
    """
    for source in sources:
        span = source.span
        if source.is_full or not (span.definition.ignores_deletes and source.changed_size):
            continue
        # Rows that were rolled back and then loaded again are already in the target.
        if span.position and span.position.snapshot != span.from_snapshot:
            rolled_back = source.between(span.from_snapshot, span.position.snapshot)
            if rolled_back.changed_size:
                _take_out(source, Delta(rolled_back.changed_rows.net.added))
        if span.definition.rewrites == "append" or _is_idempotent(plan.definition.strategy, derived):
            continue
        unread = _unread_columns(source, query)
        for commit in suspect_commits(span):
            _cancel_or_refuse(plan, source, commit, unread)
        _cancel_reload_with_filled_columns(source, unread)


def _unread_columns(source: SourceInput, query: ParsedQuery | NotIncremental) -> list[str]:
    if isinstance(query, NotIncremental) or query.digest is None:
        return []
    scans = (node for node in query.root.walk() if isinstance(node, Scan) and node.table == source.name)
    read = {name.lower() for scan in scans for name in scan.columns}
    return [name for name in schema.columns(source.table.fields) if name.lower() not in read]


def _cancel_reload_with_filled_columns(source: SourceInput, unread: Collection[str]) -> None:
    """Cancel rows that one batch deletes and inserts again, even if the new copies fill in a column.

    The column must be NULL in all the deleted rows, and be either newly added or unused by the query.
    """
    table, start = source.table, source.span.from_snapshot
    if start is not None and not source.files.is_append_only:
        before = [each for each in table.schemas if each["schema-id"] == table.snapshots[start].schema_id]
        candidates = {*_added_since(table, before), *unread}
        if names := _empty_columns(source.changed_rows.net, sorted(candidates)):
            _take_out(source, _pair_up(source.changed_rows.net, names)[0])


def _cancel_or_refuse(plan: Plan, source: SourceInput, commit: Commit, unread: Sequence[str]) -> None:
    part = source.between(commit.start_exclusive, commit.end_inclusive)
    if not (part.changed_size and has_rows(source.changed_rows.net.added)):
        return
    change = part.changed_rows.net
    ignored = {*commit.volatile_columns}
    if commit.is_rewrite:
        ignored.update(_empty_columns(change, _added_since(source.table, source.table.schemas)))
        ignored.update(_updated_columns(change, unread))
    added = change.added
    if ignored and change.removed is not None:
        copies, rest = _pair_up(change, ignored)
        _take_out(source, copies)
        added = rest.added
    if commit.is_rewrite and has_rows(added) and (plan.keeps_history or loses_rows(source)):
        definition, end = plan.definition, commit.end_inclusive
        raise FallbackError(
            f"{definition.table}: snapshot {end} rewrote rows of {source.table.name}, so the rows that it "
            "adds may be new versions of rows that the target already reflects. With deletes='ignore' "
            "they would count twice, so nothing was changed. "
            "If they are all old rows, skip the changes up to that snapshot with "
            f"`dagster-ips reset {definition.owner} --to {source.name}={end}`. If they are all new, give the "
            f"source rewrites='append'. {lossy_rebuild(definition)}"
        )


def _is_idempotent(strategy: Strategy, derived: DerivedPlan | None) -> bool:
    """Whether a row that arrives twice has the same effect as one that arrives once."""
    if derived is None:
        return isinstance(strategy, MergeRows | ApplyChanges)
    return all(
        stage.method in (Method.LATEST, Method.DECLARED)
        or (stage.method is Method.MERGE and {m.role for m in stage.measures.values()} <= {"min", "max"})
        for stage in derived.stages
        if not stage.root.is_from_state
    )


def _added_since(table: TableState, earlier: Sequence[Mapping[str, Any]]) -> list[str]:
    """The columns that one of the earlier schemas lacks."""
    known = [{field["id"] for field in each["fields"]} for each in earlier]
    return [f["name"] for f in table.schema["fields"] if any(f["id"] not in ids for ids in known)]


def _empty_columns(change: Delta, names: Sequence[str]) -> list[str]:
    """The columns among `names` that are NULL in every removed row."""
    if not names or change.removed is None:
        return []
    counts = change.removed.selectExpr(*(f"count({name})" for name in sql.quoted(names))).collect()[0]
    return [name for name, count in zip(names, counts, strict=True) if not count]


def _updated_columns(change: Delta, unread: Sequence[str]) -> list[str]:
    """The unread columns whose values changed, provided that the other columns identify each removed row.

    Otherwise the added rows may be new rows with new ids, which only look the same to the query.
    """
    if not unread or change.removed is None:
        return []
    values = {f.name: comparable(sql.quote(f.name), f.dataType) for f in change.added.schema.fields}
    sums = (f"sum(decimal(hash({values[name]})) * {WEIGHT})" for name in unread)
    balances = change.weighted().selectExpr(*sums).collect()[0]
    updated = [name for name, balance in zip(unread, balances, strict=True) if balance]
    others = [F.expr(value) for name, value in values.items() if name not in updated]
    if not (updated and others):
        return []
    copies = change.removed.groupBy(*others).agg(F.count("*").alias("_ips_copies"))
    return [] if has_rows(copies.where("_ips_copies > 1")) else updated


def _pair_up(change: Delta, ignored: Collection[str]) -> tuple[Delta, Delta]:
    """Split a change into pairs of added and removed rows that differ only in `ignored`, and the rest."""
    fields = [field for field in change.added.schema.fields if field.name not in ignored]
    keys = [F.expr(comparable(sql.quote(field.name), field.dataType)) for field in fields]
    copy = F.row_number().over(Window.partitionBy(*keys, WEIGHT).orderBy(WEIGHT))
    rows = change.weighted().withColumn("_ips_copy", copy)
    balance = F.sum(WEIGHT).over(Window.partitionBy(*keys, "_ips_copy"))
    rows = materialize(rows.withColumn("_ips_balance", balance).drop("_ips_copy"))
    paired, rest = (
        Delta(
            *(
                rows.where(f"_ips_balance {test} 0 AND {WEIGHT} = {sign}").drop("_ips_balance", WEIGHT)
                for sign in (1, -1)
            )
        )
        for test in ("=", "!=")
    )
    return paired, rest


def _take_out(source: SourceInput, rows: Delta) -> None:
    """Remove these rows from each side of the source's change."""
    net = source.changed_rows.net
    sides = [Delta(side, unwanted).net().added for side, unwanted in zip(net.sides, rows.sides, strict=False)]
    source.changed_rows.net = Delta(*sides, *net.sides[len(sides) :])
