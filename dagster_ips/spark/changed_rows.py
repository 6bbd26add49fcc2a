"""The rows that a change added and removed, read from its ICDC table."""

from __future__ import annotations

from functools import cached_property

from pyspark.sql import DataFrame, SparkSession, Window, functions as F

from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.spark import netting


def read_snapshot(spark: SparkSession, table: str, snapshot: int, *more: str) -> DataFrame:
    """`table` is quoted. The rows have that snapshot's schema, which may not be today's."""
    return spark.sql(f"SELECT {', '.join(['*', *more])} FROM {table} VERSION AS OF {snapshot:d}")


class ChangedRows:
    def __init__(
        self, main: DataFrame, table: str, icdc: ICDCTable, *, is_one_step: bool, is_tiny: bool
    ) -> None:
        # Rows that are in one task by Spark's own account are grouped with no shuffle.
        self.main = main.coalesce(1) if is_tiny else main
        self._spark = main.sparkSession
        self._table = table
        self._icdc = icdc
        self._is_one_step = is_one_step
        self.is_append_only = all(before is None and not same for before, _, same in icdc.pairs)

    @cached_property
    def added(self) -> DataFrame:
        return self.main if self.is_append_only else netting.surplus(self._net)

    @cached_property
    def removed(self) -> DataFrame:
        return self.main.limit(0) if self.is_append_only else netting.shortfall(self._net)

    @cached_property
    def rough(self) -> tuple[DataFrame, DataFrame | None]:
        """(added, removed), where a row that was deleted and written again may be on both sides.

        Every added row is live at the end, and every removed row was live at the start. That spares a
        shuffle of all the new rows where only delete files removed any.
        """
        if self.is_append_only:
            return self.main, None
        if not self._is_one_step or any(b is not None and not same for b, _, same in self._icdc.pairs):
            return self.added, self.removed
        before, after = self._sides()
        return netting.union(after), netting.union(before)

    @cached_property
    def _net(self) -> DataFrame:
        tallied = netting.tally(*self._sides())
        return netting.materialize(tallied.where(f"{netting.OLD} != {netting.NEW}"))

    def _sides(self) -> tuple[list[DataFrame], list[DataFrame]]:
        sides: tuple[list[DataFrame], list[DataFrame]] = [], []
        for before, after, same_files in self._icdc.pairs:
            if same_files:
                # Not materialized, so that only the columns in use are decoded.
                flips = self._flips(before, after)
                sides[0].append(flips.where("_ips_is_gone").drop("_ips_is_gone"))
                sides[1].append(flips.where("NOT _ips_is_gone").drop("_ips_is_gone"))
                continue
            for side, snapshot in zip(sides, (before, after), strict=True):
                if snapshot is not None:
                    side.append(read_snapshot(self._spark, self._table, snapshot))
        return sides

    def _flips(self, before: int | None, after: int | None) -> DataFrame:
        """Rows of the same files that are deleted on one side only. No live row is shuffled."""
        deleted = [
            self._spark.sql(
                f"SELECT *, _file AS _ips_file, _pos AS _ips_pos, {is_gone} AS _ips_is_gone "
                f"FROM {self._table} VERSION AS OF {snapshot:d} WHERE _deleted"
            )
            for snapshot, is_gone in ((before, "false"), (after, "true"))
            if snapshot is not None
        ]
        if len(deleted) == 1:
            return deleted[0].drop("_ips_file", "_ips_pos")
        sides = F.count(F.lit(1)).over(Window.partitionBy("_ips_file", "_ips_pos"))
        once = netting.union(deleted).withColumn("_ips_sides", sides).where("_ips_sides = 1")
        return once.drop("_ips_file", "_ips_pos", "_ips_sides")
