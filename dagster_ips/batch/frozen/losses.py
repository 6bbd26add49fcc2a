"""Tell the periods in which a source has lost rows from those in which rows were only corrected."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.decide import clock
from dagster_ips.batch.decide.origins import origins_of
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.frozen.periods import PeriodChange, by_period, periods_of
from dagster_ips.batch.frozen.region import Region
from dagster_ips.batch.frozen.retention import Reach, without_frozen_files
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor_lookup, history
from dagster_ips.iceberg.cursor import Frozen
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, MICROS_PER_HOUR, UNBOUNDED, ChangeRange
from dagster_ips.iceberg.table import MAIN, TableState
from dagster_ips.iceberg.time_travel import visible_snapshots
from dagster_ips.spark import sql
from dagster_ips.spark.delta import differing

_MAX_COMMITS_READ = 10


def gains_and_losses(
    source: SourceInput, reach: Reach | None, region: Region
) -> tuple[ChangeRange, ChangeRange]:
    """The periods that the change may add rows to, and those in which the source may have lost rows."""
    if not source.changed_size:
        return ChangeRange(), ChangeRange()
    span = source.span
    commits = _shrinking_commits(span.table, span.definition.branch, span.from_snapshot, span.to_snapshot)
    if reach is None:
        return UNBOUNDED, UNBOUNDED if commits != [] or _has_upstream_shrunk(source) else ChangeRange()
    changes = _changes(source, reach, region)
    lost = [each for each in changes if each.shrinks]
    # A period with as many added rows as removed ones may only have been corrected. But late rows can make up
    # for deleted ones in the count, and an upstream aggregate shows a delete as an update.
    if replaced := [each for each in changes if each.removed and not each.shrinks]:
        if commits is not None and len(commits) <= _MAX_COMMITS_READ and not _has_upstream_shrunk(source):
            deleted = _deleted_by(commits, source, reach, region)
            if may_have_retention(source):
                rows = source.reader.at(span.table, span.to_snapshot)
                rows = rows.selectExpr(f"{reach.column.sql} AS {sql.quote(region.column or '')}")
                deleted |= oldest_replaced(replaced, rows, periods_of(c for c in changes if c.added), region)
            replaced = [each for each in replaced if each.overlaps(deleted)]
        lost += replaced
    gains = periods_of(each for each in changes if each.added)
    return reach.affected(gains), reach.affected(periods_of(lost))


def oldest_replaced(
    replaced: Sequence[PeriodChange], rows: DataFrame, ignored: ChangeRange, region: Region
) -> ChangeRange:
    """The oldest replaced period, if `rows` has no older row outside `ignored`. Otherwise an empty range.

    That period counts as lost, because retention deletes the oldest rows. If one commit both deletes and adds
    rows there, row counts cannot tell retention from a correction.
    """
    spans = [each.span for each in replaced if region.from_period(each.span[0]) != "true"]
    if not spans:
        return ChangeRange()
    first = min(spans)
    within = sql.exactly_within(
        region.period(), "string" if region.type_name == "string" else "long", ignored
    )
    older = rows.where(f"NOT {region.from_period(first[0])} AND NOT {within}")
    return ChangeRange((first,)) if older.isEmpty() else ChangeRange()


def may_have_retention(source: SourceInput) -> bool:
    """Whether retention may have removed rows from the source, or from a table upstream of it.

    That is so if an external table had rows removed, or if an asset's query follows the clock.
    """
    for table, _, before, after in _moves(source):
        if table is None or (after is not None and after not in table.snapshots):
            return True
        if cursor := cursor_lookup.upstream_cursor(table, after):
            if cursor.clock and cursor.clock.next_change is not None:
                return True
        elif not history.keeps_all_rows(table, before, after):
            return True
    return False


def after_reset(recorded: Frozen, sources: Sequence[SourceSpan]) -> Frozen:
    """Mark every period up to now as lost, if the reset skips commits that may have removed rows."""
    if all(
        s.position and not s.lost_position and history.keeps_all_rows(s.table, s.position.snapshot, s.goal)
        for s in sources
    ):
        return recorded
    sizes = {"date": MICROS_PER_DAY, "timestamp": MICROS_PER_HOUR, "timestamptz": MICROS_PER_HOUR}
    last = clock.now() // size if (size := sizes.get(recorded.column_type)) else None
    return recorded.model_copy(update={"lost": ChangeRange((*recorded.lost, (None, last))).intervals})


def _changes(source: SourceInput, reach: Reach, region: Region) -> list[PeriodChange]:
    return by_period(differing(source.changed_rows.raw.consolidated()), region.period(reach.column.sql))


def _deleted_by(
    commits: Sequence[tuple[int | None, int]], source: SourceInput, reach: Reach, region: Region
) -> ChangeRange:
    """The periods that one of these commits, taken by itself, left with fewer rows."""
    deleted = ChangeRange()
    for before, after in commits:
        span = replace(source.span, from_snapshot=before, to_snapshot=after)
        commit = SourceInput(source.reader, span, manifests=source.manifests)
        commit, unread = without_frozen_files(commit, reach, region)
        changes = _changes(commit, reach, region) if commit.changed_size else ()
        deleted |= unread | periods_of(each for each in changes if each.shrinks)
    return deleted


def _shrinking_commits(
    table: TableState, branch: str, start: int | None, end: int | None
) -> list[tuple[int | None, int]] | None:
    """The snapshots before and after each commit that may have left fewer rows. `None` across a gap."""
    steps = history.between(table, start, end)
    if steps is None or not any(map(history.removes_rows, steps)):
        return None if steps is None else []
    heads = visible_snapshots(table, is_main=branch == MAIN)
    ends = [step.id for step in steps if step.id in heads or step.id == end]
    counts = [0 if at is None else table.row_count(at) for at in (start, *ends)]
    return [
        (before, after)
        for before, after, (old, new) in zip([start, *ends], ends, pairwise(counts), strict=False)
        if (old is None or new is None or new < old) and not history.keeps_all_rows(table, before, after)
    ]


def _has_upstream_shrunk(source: SourceInput) -> bool:
    """Whether the source is an asset's target, and a table that it comes from may have lost rows."""
    return any(
        table is None
        or (table.uuid != source.table.uuid and _shrinking_commits(table, branch, old, new) != [])
        for table, branch, old, new in _moves(source)
    )


def _moves(source: SourceInput) -> Iterator[tuple[TableState | None, str, int | None, int | None]]:
    """The table, branch and two snapshots of each origin that the change moves, the source included.

    The table is `None` if it cannot be loaded.
    """
    span, lakes = source.span, source.reader.env.catalogs.lakes
    old, new = (
        origins_of(span.table, span.definition.branch, at) for at in (span.from_snapshot, span.to_snapshot)
    )
    for before, after in {(old[key], each) for key, each in new.items() if key in old}:
        if before.snapshot == after.snapshot:
            continue
        catalog, _, name = after.table.partition(".")
        table = span.table if after.uuid == span.table.uuid else None
        with suppress(IPSError):
            table = table or (lakes[catalog].find(name) if catalog in lakes else None)
        yield table, after.branch, before.snapshot, after.snapshot
