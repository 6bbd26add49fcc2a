"""Read only the source rows that some keys or partitions need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.strategies.columns import expression_for, mapping_for
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.query import Scope
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet, profile
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.pruning import bare_name, filter_for
from dagster_ips.spark.rows import materialize
from dagster_ips.spark.types import iceberg_type, type_of


def profile_keys(
    batch: Batch, keys: DataFrame, columns: Sequence[str], tables: Iterable[TableState | None]
) -> KeySet:
    """Columns that partition one of the tables are listed by value, as a range would prune little."""
    by_value = {
        path[0].lower()
        for table in filter(None, tables)
        for path, field in table.fields.items()
        if any(part.get("source-id") == field.id and part["transform"] == "identity" for part in table.spec)
    }
    return profile(
        keys,
        batch.tuning,
        exact=[i for i, name in enumerate(columns) if name.lower() in by_value],
        is_small=batch.is_small,
    )


def changed_outputs(batch: Batch) -> Delta | None:
    """The function's output for the added and the removed rows of its one source, if there are any."""
    (source,) = batch.sources
    removed = source.change.removed
    if removed is not None and removed.isEmpty():
        removed = None
    if removed is None and not source.is_append_only and source.change.added.isEmpty():
        return None
    return Delta(batch.query({}), None if removed is None else batch.query({source.name: removed}))


def recompute(batch: Batch, keys: DataFrame, columns: Sequence[str]) -> DataFrame:
    """The function's output for some keys, from its one whole source.

    The output is restricted, not the input, so that a source column which only shares a key's name does no
    harm. Spark pushes the filter down wherever the function passes the key through.
    """
    (source,) = batch.sources
    wanted = profile(materialize(keys), batch.tuning, is_small=True)
    source.note_scan(wanted.filter_for(source.table, [expression_for(source, c) for c in columns]).bounds)
    declared = wanted.filter_for(source.table, [mapping_for(source.columns, c) for c in columns])
    output = batch.query({source.name: source.new.where(declared.where)}, Scope.WHOLE)
    return wanted.restrict(output, source.table, sql.quoted(columns))[0]


def note_partition_scan(batch: Batch, result: DataFrame, expression: str, partitions: Partitions) -> None:
    """Count in the batch's metadata what a filter on these partitions is expected to read."""
    kind = iceberg_type(type_of(result, expression))
    values = partitions.values(kind)
    for source in batch.sources:
        mapped = expression_for(source, bare_name(expression) or "") or expression[1:-1]
        source.note_scan(
            filter_for(result.sparkSession, source.table, mapped, kind, values).bounds if values else {}
        )
