"""Read the rows that a target held when the batch began."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.iceberg import position_deletes, ranges, schema
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.extent import file_extent, partition_extent, volume
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.edit import FILE, POSITION, without_location
from dagster_ips.spark.keys import KeySet
from dagster_ips.spark.pruning import Filter
from dagster_ips.spark.rows import conform, union
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.tuning import Tuning

_NEARLY_ALL = 0.98
_OVERWRITE_SHARE = 0.25


@dataclass(frozen=True)
class Target:
    """A read-only view of the target. The table may not exist yet, or may lack some of the output's columns.

    Rows are cast to the schema of `like`, an output of the query, so they can be read before any DDL runs.
    """

    lake: Lake
    table: TableState | None
    read: Callable[..., DataFrame]
    """Takes a table, a snapshot and any further expressions to select."""
    rejected: Sequence[TableState] = ()
    """Tables of rows that are kept out of the target, such as quarantined rows and deleted keys.

    Their rows are read as rows of the target, but have NULL in `FILE` and `POSITION`.
    """
    unwritten: DataFrame | None = None
    """If `table` is `None`, computed rows to read in place of stored rows."""

    @property
    def row_count(self) -> int:
        return self.table.total(self.table.head, "total-records") if self.table else 0

    def rows_within(self, bounds: Bounds) -> int:
        """The number of rows in the files that a filter cannot skip."""
        table, manifests = self.table, self._manifests
        if table is None or manifests is None:
            return 0
        return self.lake.with_retries(table.name, lambda: volume(manifests, table.head, bounds)).rows

    def is_worth_overwriting(self, replaced: int, like: DataFrame, tuning: Tuning) -> bool:
        """Whether overwriting the table is cheaper than finding and removing `replaced` rows.

        False if another writer has added a column, as an overwrite would erase its values.
        """
        if self.table is None or replaced <= tuning.max_position_deletes:
            return False
        stored, written = (
            {*map(str.lower, each)} for each in (schema.columns(self.table.fields), like.columns)
        )
        return replaced >= _OVERWRITE_SHARE * self.row_count and stored <= written

    def rows(self, like: DataFrame) -> DataFrame:
        return without_location(self.located(like))

    def located(self, like: DataFrame) -> DataFrame:
        """The rows with `FILE` and `POSITION`, if the table's rows can be deleted by position."""
        if self._rows is None:
            return like.limit(0)
        fields = stored_schema(like.schema, {}).fields
        location = [field for field in self._rows.schema.fields if field.name in (FILE, POSITION)]
        columns = T.StructType([*fields, *(T.StructField(each.name, each.dataType) for each in location)])
        return union(conform(rows, columns) for rows in (self._rows, *self._rejected_rows))

    def look_up(self, keys: KeySet, columns: Sequence[str], like: DataFrame) -> tuple[DataFrame, Filter]:
        """The stored rows of the given keys, with their file positions, and a filter that covers those rows.

        Keys outside the target's existing partitions, such as those of a new day, are not searched for.
        """
        prune_by = None
        if keys.count > keys.tuning.small_batch_rows:
            keys = keys.within([self.extent(column) for column in columns])
            prune_by = self._selective_columns(keys, columns)
        return keys.restrict(self.located(like), self.table, sql.quoted(columns), prune_by)

    def extent(self, column: str, within: Bounds | None = None) -> ChangeRange:
        """A range that covers the column's stored values.

        It comes from partition values or, if `within` is given, from the bounds of the files that match it.
        """
        path = self.table and schema.find(self.table.fields, column)
        if not (self.table and self._manifests and path):
            return UNBOUNDED
        where = self._manifests, self.table.head, self.table.fields[path]
        own = self.lake.with_retries(
            self.table.name,
            lambda: partition_extent(*where) if within is None else file_extent(*where, within),
        )
        others = (Target(self.lake, table, self.read).extent(column, {}) for table in self.rejected)
        return ranges.union([own, *others])

    @cached_property
    def _rejected_rows(self) -> list[DataFrame]:
        return [
            self.read(table, table.head)
            for table in self.rejected
            if table.total(table.head, "total-records")
        ]

    @cached_property
    def _manifests(self) -> Manifests | None:
        return Manifests(self.table) if self.table else None

    @cached_property
    def _rows(self) -> DataFrame | None:
        if self.table is None or self.table.head is None:
            return self.unwritten
        location = f"_file AS {FILE}", f"_pos AS {POSITION}"
        can_locate = position_deletes.can_write(self.lake, self.table)
        return self.read(self.table, self.table.head, *(location if can_locate else ()))

    def _selective_columns(self, keys: KeySet, columns: Sequence[str]) -> list[str | None]:
        """The key columns that are worth filtering on, with `None` in place of the others.

        Random ids span nearly the whole stored range. A filter on them skips no file, and its literals make
        Spark compile a new scan for each batch.
        """
        names: list[str | None] = [*sql.quoted(columns)]
        for i, (column, type_name, values) in enumerate(zip(columns, keys.types, keys.ranges, strict=True)):
            if type_name in ("int", "long") and len(values.intervals) == 1:
                others = [None if j == i else name for j, name in enumerate(names)]
                stored = self.extent(column, keys.filter_for(self.table, others).bounds)
                if None not in (stored.lower, stored.upper):
                    overlap = min(stored.upper, values.upper) - max(stored.lower, values.lower)
                    names = others if overlap > _NEARLY_ALL * (stored.upper - stored.lower) else names
        return names
