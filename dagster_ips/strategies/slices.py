"""Read just the rows that some keys or partitions need, in sources and in the target."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pyspark.sql import DataFrame

from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import netting
from dagster_ips.spark.keys import KeySet, profile
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import Filter, bare_name, filter_for
from dagster_ips.spark.types import kind_of, type_of
from dagster_ips.strategies.columns import expression_for, quoted
from dagster_ips.strategies.inputs import Work

SMALL_BATCH_ROWS = 2000
_NEARLY_ALL = 0.98


def profile_keys(work: Work, keys: DataFrame, columns: Sequence[str], tables: Iterable[TableState]) -> KeySet:
    """Partition columns are listed by value, since a range over them would prune little."""
    by_value = {
        path[0].lower()
        for table in tables
        for path, field in table.fields.items()
        if any(part.get("source-id") == field.id and part["transform"] == "identity" for part in table.spec)
    }
    return profile(
        keys,
        exact=[i for i, name in enumerate(columns) if name.lower() in by_value],
        is_small=sum(source.changed_size for source in work.inputs) <= SMALL_BATCH_ROWS,
    )


def look_up(work: Work, keys: KeySet, columns: Sequence[str]) -> tuple[DataFrame, Filter]:
    """The located rows of some keys, and a filter that covers them.

    Keys in a partition that the target does not have yet, as most of a new day's are, are not looked for.
    """
    names = quoted(columns)
    if keys.count <= SMALL_BATCH_ROWS:
        scan = stored_filter(work, keys, names)
    else:
        keys = keys.among([work.stored_extent(column) for column in columns])
        scan = _selective_filter(work, keys, columns)
    return keys.keep(work.located.where(scan.where), names), scan


def _selective_filter(work: Work, keys: KeySet, columns: Sequence[str]) -> Filter:
    """Without the bounds of random ids. They skip nothing, and have Spark compile its scan for each batch."""
    names: list[str | None] = [*quoted(columns)]
    for i, (column, kind, values) in enumerate(zip(columns, keys.kinds, keys.ranges, strict=True)):
        if kind in ("int", "long") and len(values.intervals) == 1:
            others = [None if j == i else name for j, name in enumerate(names)]
            stored = work.stored_extent(column, stored_filter(work, keys, others).bounds)
            if None not in (stored.lower, stored.upper):
                shared = min(stored.upper, values.upper) - max(stored.lower, values.lower)
                names = others if shared > _NEARLY_ALL * (stored.upper - stored.lower) else names
    return stored_filter(work, keys, names)


def stored_filter(work: Work, keys: KeySet, columns: Sequence[str | None]) -> Filter:
    return keys.filter_for(work.target, columns)


def recompute(work: Work, keys: DataFrame, columns: Sequence[str]) -> DataFrame:
    """The function's output for some keys, from its whole source.

    The output is filtered, not the input, so that a source column which only shares a key's name does no
    harm. Spark pushes the filter down wherever the function passes the key through.
    """
    (source,) = work.inputs
    wanted = profile(netting.materialize(keys), is_small=True)
    mapped = {name.lower() for name in source.columns}
    likely = [expression_for(source, name) for name in columns]
    certain = [e if name.lower() in mapped else None for name, e in zip(columns, likely, strict=True)]
    source.note_scan(wanted.filter_for(source.table, likely).bounds)
    rows = source.current.where(wanted.filter_for(source.table, certain).where)
    output = work.call({source.name: rows}, is_whole=True)
    on_output = wanted.filter_for(source.table, quoted(columns))
    return wanted.keep(output.where(on_output.where), quoted(columns))


def note_partition_scan(work: Work, result: DataFrame, expression: str, partitions: Partitions) -> None:
    kind = kind_of(type_of(result, expression))
    values = partitions.values(kind)
    for source in work.inputs:
        mapped = expression_for(source, bare_name(expression) or "") or expression[1:-1]
        source.note_scan(
            filter_for(result.sparkSession, source.table, mapped, kind, values).bounds if values else {}
        )
