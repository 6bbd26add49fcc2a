"""Protect a partial target: never count a source row twice, and never erase history unless asked to.

A rewrite is a commit that writes a source's existing rows again, such as an overwrite or a full refresh.
Under `deletes="ignore"` the old copies stay in the target, so the new copies would be counted a second time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame, Window, functions as F

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG, Mode, Plan, lossy_rebuild
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.engine.writers.base import Writer
from dagster_ips.errors import FallbackError
from dagster_ips.iceberg import cursor as cursors, history, schema
from dagster_ips.iceberg.table import Snapshot, TableState
from dagster_ips.iceberg.time_travel import visible_snapshots
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method
from dagster_ips.query.read.operators import Scan
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import Cause, NotIncremental
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import comparable

# A full refresh with one of these causes gives the same rows as an incremental batch would have.
_SAME_AS_INCREMENTAL = (Cause.FULL_IS_CHEAPER, Cause.ROWS_REMOVED)


@dataclass(frozen=True)
class _Commit:
    """A commit to a source that may have written old rows again."""

    start_exclusive: int | None
    end_inclusive: int
    is_rewrite: bool
    """False for an upstream asset's ordinary batch, which only gave rows new values in `volatile_columns`."""
    volatile_columns: Collection[str] = ()
    may_only_delete: bool = False
    """The commit reduced the row count, so it may be only a copy-on-write DELETE."""


def keeps_history(plan: Plan, sources: Sequence[SourceInput]) -> bool | None:
    """Whether, after this batch, a partial target holds rows that its sources cannot reproduce."""
    if not (plan.definition.is_partial and plan.definition.output):
        return None
    ignoring = (source for source in sources if source.span.definition.ignores_deletes)
    return plan.mode is not Mode.FULL and (plan.keeps_history or any(map(_loses_rows, ignoring)))


def _loses_rows(source: SourceInput) -> bool:
    if source.span.abandoned:
        return True
    return (
        bool(source.changed_size)
        and not source.files.is_append_only
        and _has_rows(source.changed_rows.net.removed)
    )


def last_rewrite(plan: Plan, sources: Sequence[SourceInput]) -> str | None:
    """The cursor's `last_rewrite` after this batch. A source's rewrite counts as a rewrite of the target."""
    is_rebuild = plan.mode is Mode.FULL and plan.reason.cause not in _SAME_AS_INCREMENTAL
    follows_rewrite = any(
        _last_rewrite_at(s.table, s.position.snapshot) != _last_rewrite_at(s.table, s.to_snapshot)
        for s in plan.sources
        if s.position and not s.lost_position and s.position.snapshot not in (None, s.to_snapshot)
    )
    has_head = plan.definition.output and plan.target and plan.target.head is not None
    if (
        plan.target
        and has_head
        and (is_rebuild or plan.backfill or follows_rewrite or any(map(_is_rewritten, sources)))
    ):
        return schema.digest([plan.batch_id, plan.target.head])
    return plan.stored.cursor.last_rewrite if plan.stored.cursor else None


def _is_rewritten(source: SourceInput) -> bool:
    """Whether the batch includes a rewrite of a source whose deletes reach the target."""
    span = source.span
    if span.position is None or span.lost_position or span.definition.ignores_deletes:
        return False
    span = replace(span, from_snapshot=span.position.snapshot)
    for commit in _commits(span):
        ends = commit.start_exclusive, commit.end_inclusive
        # Mistaking a lone DELETE for a rewrite is harmless: it adds no row that could count twice.
        is_alone = ends == (span.from_snapshot, span.to_snapshot)
        if commit.is_rewrite and (
            is_alone
            or not commit.may_only_delete
            or _has_rows(_between(source, *ends).changed_rows.net.added)
        ):
            return True
    return False


def _last_rewrite_at(table: TableState, snapshot: int | None) -> str | None:
    upstream = cursors.upstream_cursor(table, snapshot)
    return upstream.last_rewrite if upstream else None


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
            rolled_back = _between(source, span.from_snapshot, span.position.snapshot)
            if rolled_back.changed_size:
                _take_out(source, Delta(rolled_back.changed_rows.net.added))
        if span.definition.rewrites == "append" or _is_idempotent(plan.definition.strategy, derived):
            continue
        unread = _unread_columns(source, query)
        for commit in _commits(span):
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


def _cancel_or_refuse(plan: Plan, source: SourceInput, commit: _Commit, unread: Sequence[str]) -> None:
    part = _between(source, commit.start_exclusive, commit.end_inclusive)
    if not (part.changed_size and _has_rows(source.changed_rows.net.added)):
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
    if commit.is_rewrite and _has_rows(added) and (plan.keeps_history or _loses_rows(source)):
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


def _commits(span: SourceSpan) -> Iterator[_Commit]:
    table, start = span.table, span.from_snapshot
    steps: list[Snapshot] = []
    for snapshot in table.ancestors(span.to_snapshot):
        if snapshot.id == start:
            break
        steps.insert(0, snapshot)
    only_appends = not span.abandoned and all(step.operation == "append" and step.parent for step in steps)
    if only_appends and _last_rewrite_at(table, start) == _last_rewrite_at(table, span.to_snapshot):
        return
    heads = visible_snapshots(table, is_main=span.definition.branch == "main")
    counted, parts = history.lineages(table, span.abandoned), []
    for step in steps:
        parts.append(step)
        if step.id not in heads and step is not steps[-1]:
            continue
        if start is not None and (commit := _classify(table, start, parts, counted)):
            yield commit
        start, parts = step.id, []


def _classify(
    table: TableState, start: int, parts: Sequence[Snapshot], counted: Collection[int]
) -> _Commit | None:
    """The commit, if it may have written old rows again.

    `parts` are the commit's snapshots, and `start` is the last unexpired snapshot before them.
    """
    first, last = parts[0], parts[-1]
    upstream = cursors.upstream_cursor(table, last.id)
    if upstream and upstream.layout and any(key.startswith(cursors.PREFIX) for key in last.summary):
        volatile = upstream.query.volatile_columns if upstream.query else []
        is_rewrite = upstream.last_rewrite != _last_rewrite_at(table, start)
        has_copies = volatile and any(map(history.removes_rows, parts))
        return _Commit(start, last.id, is_rewrite, volatile) if is_rewrite or has_copies else None
    # Iceberg records a copy-on-write UPDATE just as it records an overwrite.
    written = [part for part in parts if part.operation != history.COMPACTION]
    swaps_files = all(
        any(part.count(f"{how}-data-files") for part in written) for how in ("added", "deleted")
    )
    is_replaced = first.parent is None and first.count("added-records") == first.count("total-records")
    is_picked_again = first.count("source-snapshot-id") in counted
    if is_replaced or is_picked_again or (swaps_files and first.parent == start):
        growth = sum(part.count("added-records") - part.count("deleted-records") for part in written)
        return _Commit(start, last.id, is_rewrite=True, may_only_delete=growth < 0 and not is_replaced)
    return None


def _between(source: SourceInput, start: int | None, end: int | None) -> SourceInput:
    if (start, end) == (source.span.from_snapshot, source.span.to_snapshot):
        return source
    span = replace(source.span, from_snapshot=start, to_snapshot=end)
    return SourceInput(source.reader, span, batch_id=source.batch_id, manifests=source.manifests)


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
    return [] if _has_rows(copies.where("_ips_copies > 1")) else updated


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


def _has_rows(rows: DataFrame | None) -> bool:
    return rows is not None and not rows.isEmpty()


def require_backfill_keeps_history(plan: Plan, writer: Writer) -> None:
    """Raise `FallbackError` if a backfill would replace stored rows with fewer rows from the sources."""
    definition, output, partitions = plan.definition, plan.definition.output, plan.backfill
    if not (plan.keeps_history and output and partitions) or definition.may_discard_history:
        return
    expression = f"({output.partition_expr})"
    new = writer.rows_of_partitions(expression, partitions)
    stored = writer.batch.target.rows(like=new).where(partitions.condition(new, expression))
    totals = (
        Delta(new, stored).weighted().groupBy(F.expr(_period(new, expression)).alias("value")).sum(WEIGHT)
    )
    if shrunk := totals.toDF("value", "rows").where("rows < 0").orderBy("value").take(1):
        raise FallbackError(
            f"{definition.table}: the sources give fewer rows for {output.partition_expr} = {shrunk[0][0]} "
            "than the target has, so the backfill could erase history. Nothing was changed. Backfill only "
            "partitions that the sources still hold in full. With the run tag "
            f"{DISCARD_HISTORY_TAG}={definition.table}, the backfill removes those rows."
        )


def _period(rows: DataFrame, expression: str) -> str:
    """SQL for the unit in which row counts are compared.

    Timestamps are truncated to the hour, as a row's timestamp may change within its partition.
    """
    is_time = rows.selectExpr(expression).schema[0].dataType.typeName().startswith("timestamp")
    return f"date_trunc('hour', {expression})" if is_time else expression
