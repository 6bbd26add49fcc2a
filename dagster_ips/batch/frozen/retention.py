"""Find the periods in which a source has lost rows, without reading files that hold only frozen periods."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.frozen.region import Region
from dagster_ips.engine.grains import widened
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import INTEGERS, file_range
from dagster_ips.iceberg.capture import FileSet
from dagster_ips.iceberg.extent import stored_ranges
from dagster_ips.iceberg.manifests import Entry
from dagster_ips.iceberg.ranges import ChangeRange, union
from dagster_ips.iceberg.schema import Field
from dagster_ips.query.plan.lineage import source_column, window_frames
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import sql
from dagster_ips.spark.pruning import ColumnExpression


@dataclass(frozen=True)
class Reach:
    """Which periods of the target a source's row can affect."""

    column: ColumnExpression
    """The source's expression for the region's column."""
    before: int
    after: int
    """How many periods a window's frame adds on each side."""

    @classmethod
    def of(cls, query: ParsedQuery | NotIncremental, source: str, region: Region) -> Reach | None:
        """`None` unless every scan of the source gives the region's column in the same way."""
        key = query.columns.get((region.column or "").lower()) if isinstance(query, ParsedQuery) else None
        if isinstance(query, NotIncremental) or key is None:
            return None
        column = source_column(query.root, key, source, crosses_frames=True)
        if column is None or query.digest is None:
            return None
        frames = [frame for frame in window_frames(query.root) if frame.order.type == key.type]
        before, after = sum(frame.above for frame in frames), sum(frame.below for frame in frames)
        return cls(column, -(-before // region.period_size), -(-after // region.period_size))

    def affected(self, periods: ChangeRange) -> ChangeRange:
        return widened(periods, self.before, self.after) if self.before or self.after else periods


def without_frozen_files(
    source: SourceInput, reach: Reach, region: Region
) -> tuple[SourceInput, ChangeRange]:
    """Drop from the change the deleted files that affect only frozen rows. Also returns their periods.

    A file stays in the change if its range overlaps that of another file that stays, because an added file
    may hold its rows again. So only whole ranges are dropped, and the source counts as unchanged in them.
    """
    table, files = source.table, source.files
    path = schema.find(table.fields, reach.column.path[0]) if len(reach.column.path) == 1 else None
    if files.is_append_only or not (
        region.is_prefix and path and table.fields[path].type in {*INTEGERS, "string"}
    ):
        return source, ChangeRange()
    field = table.fields[path]
    ranges = {
        entry: file_range(table, entry.manifest.partition_spec_id, entry.decode(), field)
        for pair in files.pairs
        for entry in pair.before.data
    }
    added_files = [pair.after for pair in files.pairs if not pair.same_files]
    added = source.with_retries(lambda: stored_ranges(source.manifests, added_files, [field]))[field]
    bounded = {
        entry: values
        for entry, values in ranges.items()
        if None not in (values.lower, values.upper) and not (values.has_nulls or values.overlaps(added))
    }
    spans = _frozen_periods(source.reader.spark, bounded, path[0], field, reach, region)
    # A delete file names some rows of a data file, and only reading them would show their periods.
    partly_deleted = {entry for pair in files.pairs if pair.same_files for entry in pair.before.data}
    spans = {e: span for e, span in spans.items() if e not in partly_deleted or span[0] == span[1]}
    staying = union([added, *(values for entry, values in ranges.items() if entry not in spans)])
    intervals = union(ranges[entry] for entry in spans).at_most(sql.MAX_INTERVALS).intervals
    unchanged = ChangeRange(tuple(each for each in intervals if not staying.overlaps(ChangeRange((each,)))))
    skipped = {entry.path: span for entry, span in spans.items() if unchanged.overlaps(ranges[entry])}
    if not skipped:
        return source, ChangeRange()

    def pruned(side: FileSet) -> FileSet:
        return replace(side, data=tuple(entry for entry in side.data if entry.path not in skipped))

    pairs = (replace(pair, before=pruned(pair.before), after=pruned(pair.after)) for pair in files.pairs)
    files = replace(files, pairs=tuple(pair for pair in pairs if pair.before.files or pair.after.files))
    column = sql.quote(*path)
    within = sql.exactly_within(column, field.type, unchanged)
    rest = source.with_files(files, unchanged=within, changed=f"NOT {within} OR {column} IS NULL")
    return rest, reach.affected(ChangeRange(tuple(skipped.values())))


def _frozen_periods(
    spark: SparkSession,
    ranges: Mapping[Entry, ChangeRange],
    name: str,
    field: Field,
    reach: Reach,
    region: Region,
) -> dict[Entry, tuple[Any, Any]]:
    """The first and last period of each file that affects only frozen rows."""
    ends = {end for values in ranges.values() for end in (values.lower, values.upper)}
    periods = _evaluated(spark, region.period(reach.column.sql), name, field.type, ends)
    spans = {
        e: (periods[r.lower], periods[r.upper])
        for e, r in ranges.items()
        if {r.lower, r.upper} <= periods.keys()
    }

    def last_affected(period: Any) -> Any:
        return period if isinstance(period, str) else (period + reach.after + 1) * region.period_size - 1

    lasts = {last_affected(last) for _, last in spans.values()}
    is_frozen = _evaluated(spark, region.frozen, region.column or "", region.type_name, lasts)
    return {entry: span for entry, span in spans.items() if is_frozen.get(last_affected(span[1]))}


def _evaluated(
    spark: SparkSession, expression: str, column: str, type_name: str, values: Collection[Any]
) -> dict[Any, Any]:
    """The expression for each value of a column, which is in Iceberg's units."""
    given = [value for value in values if sql.literal(value, type_name)]
    if not given:
        return {}
    rows = ", ".join(f"({i}, {sql.literal(value, type_name)})" for i, value in enumerate(given))
    found = spark.sql(f"SELECT _ips_i, {expression} FROM VALUES {rows} AS t(_ips_i, {sql.quote(column)})")
    return {given[i]: result for i, result in found.collect()}
