"""Find the commits that rewrote a source, and record in the cursor that the target was rewritten too.

A rewrite is a commit that writes a table's existing rows again, such as an overwrite or a full refresh.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from dagster_ips.batch import downstream
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.iceberg import cursor_lookup, history, schema
from dagster_ips.iceberg.table import Snapshot, TableState
from dagster_ips.iceberg.time_travel import visible_snapshots
from dagster_ips.reasons import Cause
from dagster_ips.spark.rows import has_rows

# A full refresh with one of these causes gives the same rows as an incremental batch would have.
_SAME_AS_INCREMENTAL = (Cause.FULL_IS_CHEAPER, Cause.ROWS_REMOVED)


@dataclass(frozen=True)
class Commit:
    """A commit to a source that may have written old rows again."""

    start_exclusive: int | None
    end_inclusive: int
    is_rewrite: bool
    """False for an upstream asset's ordinary batch, which only gave rows new values in `volatile_columns`."""
    volatile_columns: Collection[str] = ()
    may_only_delete: bool = False
    """The commit reduced the row count, so it may be only a copy-on-write DELETE."""


def last_rewrite(plan: Plan, sources: Sequence[SourceInput]) -> str | None:
    """The cursor's `last_rewrite` after this batch. A source's rewrite counts as a rewrite of the target."""
    is_rebuild = plan.mode is Mode.FULL and plan.reason.cause not in _SAME_AS_INCREMENTAL
    follows_rewrite = any(
        last_rewrite_at(s.table, s.position.snapshot) != last_rewrite_at(s.table, s.to_snapshot)
        for s in plan.sources
        if s.position and not s.lost_position and s.position.snapshot not in (None, s.to_snapshot)
    )
    has_head = plan.definition.output and plan.target and plan.target.head is not None
    if (
        plan.target
        and has_head
        and (is_rebuild or plan.backfill or follows_rewrite or any(_is_rewritten(plan, s) for s in sources))
    ):
        return schema.digest([plan.batch_id, plan.target.head])
    return plan.stored.cursor.last_rewrite if plan.stored.cursor else None


def _is_rewritten(plan: Plan, source: SourceInput) -> bool:
    """Whether the batch includes a rewrite of a source whose deletes reach the target."""
    span = source.span
    if span.position is None or span.lost_position or span.definition.ignores_deletes:
        return False
    span = replace(span, from_snapshot=span.position.snapshot)
    for commit in suspect_commits(span):
        ends = commit.start_exclusive, commit.end_inclusive
        # Mistaking a lone DELETE for a rewrite is harmless: it adds no row that could count twice.
        is_alone = ends == (span.from_snapshot, span.to_snapshot)
        if commit.is_rewrite and (
            is_alone or not commit.may_only_delete or _may_add_rows(plan, source.between(*ends))
        ):
            return True
    return False


def _may_add_rows(plan: Plan, commit: SourceInput) -> bool:
    """Tell a copy-on-write DELETE from a rewrite, by comparing all columns of the old and the new files.

    For large files that costs several full refreshes. It is then done only for a downstream asset that
    ignores deletes, which would refuse the batch if the DELETE were taken for a rewrite.
    """
    env = commit.reader.env
    is_large = commit.changed_size > env.tuning.large_target_rows
    if is_large and not downstream.are_deletes_ignored(env, plan.definition.table):
        return True
    return has_rows(commit.changed_rows.net.added)


def last_rewrite_at(table: TableState, snapshot: int | None) -> str | None:
    """The `last_rewrite` in the cursor that an upstream asset had published by this snapshot."""
    upstream = cursor_lookup.upstream_cursor(table, snapshot)
    return upstream.last_rewrite if upstream else None


def suspect_commits(span: SourceSpan) -> Iterator[Commit]:
    """The span's commits that may have written old rows again."""
    table, start = span.table, span.from_snapshot
    steps: list[Snapshot] = []
    for snapshot in table.ancestors(span.to_snapshot):
        if snapshot.id == start:
            break
        steps.insert(0, snapshot)
    only_appends = not span.abandoned and all(step.operation == "append" and step.parent for step in steps)
    if only_appends and last_rewrite_at(table, start) == last_rewrite_at(table, span.to_snapshot):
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
) -> Commit | None:
    """The commit, if it may have written old rows again.

    `parts` are the commit's snapshots, and `start` is the last unexpired snapshot before them.
    """
    first, last = parts[0], parts[-1]
    upstream = cursor_lookup.upstream_cursor(table, last.id)
    if upstream and upstream.layout and cursor_lookup.is_stored_in(last):
        volatile = upstream.query.volatile_columns if upstream.query else []
        is_rewrite = upstream.last_rewrite != last_rewrite_at(table, start)
        has_copies = volatile and any(map(history.removes_rows, parts))
        return Commit(start, last.id, is_rewrite, volatile) if is_rewrite or has_copies else None
    # Iceberg records a copy-on-write UPDATE just as it records an overwrite.
    written = [part for part in parts if part.operation != history.COMPACTION]
    swaps_files = all(
        any(part.count(f"{how}-data-files") for part in written) for how in ("added", "deleted")
    )
    is_replaced = first.parent is None and first.count("added-records") == first.count("total-records")
    is_picked_again = first.count("source-snapshot-id") in counted
    if is_replaced or is_picked_again or (swaps_files and first.parent == start):
        growth = sum(part.count("added-records") - part.count("deleted-records") for part in written)
        return Commit(start, last.id, is_rewrite=True, may_only_delete=growth < 0 and not is_replaced)
    return None
