"""Read and write the cursor's record of the frozen periods that have late rows or lost source rows."""

from __future__ import annotations

from collections.abc import Sequence

from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG, Plan
from dagster_ips.batch.frozen.region import Region, describe
from dagster_ips.iceberg.cursor import Frozen
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, Interval

_MAX_STORED_INTERVALS = 50


def lost_periods(recorded: Frozen | None, region: Region) -> ChangeRange:
    """If the periods were recorded for another column, any period of the region may be lost."""
    if not (recorded and recorded.lost):
        return ChangeRange()
    return ChangeRange(recorded.lost) if _has_same_periods(recorded, region) else UNBOUNDED


def late_periods(recorded: Frozen | None, region: Region) -> Sequence[Interval]:
    return recorded.late if recorded and _has_same_periods(recorded, region) else ()


def next_record(condition: str, region: Region, lost: ChangeRange, late: Sequence[Interval]) -> Frozen:
    spans = tuple(dict.fromkeys(late))  # Neighbours are not merged, as a backfill may apply only one.
    if len(spans) > _MAX_STORED_INTERVALS:
        spans = ChangeRange(spans).at_most(_MAX_STORED_INTERVALS).intervals
    return Frozen(
        condition=condition,
        column=region.column,
        column_type=region.type_name,
        lost=lost.at_most(_MAX_STORED_INTERVALS).intervals,
        late=spans,
    )


def late_warning(plan: Plan, frozen: Frozen, count: int | None = None) -> str:
    output = plan.definition.output
    rows = "Late rows" if count is None else f"{count:,} late row{'s' * (count != 1)}"
    remedy = "backfill their partitions" if output and output.partition_expr else "move the boundary back"
    lost = [span for span in frozen.late if ChangeRange(frozen.lost).overlaps(ChangeRange((span,)))]
    late_text, lost_text = (
        describe(ChangeRange(tuple(spans)), frozen.column, frozen.column_type)
        for spans in (frozen.late, lost)
    )
    text = f"{rows} for {late_text} fell among the frozen rows, and changed nothing."
    text += f" To apply late rows, {remedy}."
    if lost:
        text += f" For {lost_text} that may erase history, and needs the run tag {DISCARD_HISTORY_TAG}."
    return text


def _has_same_periods(recorded: Frozen, region: Region) -> bool:
    types = {recorded.column_type, region.type_name}
    return recorded.column == region.column and (len(types) == 1 or types == {"int", "long"})
