"""Read a source's change from its ICDC table."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession, Window, functions as F

from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.spark.delta import WEIGHT, Delta
from dagster_ips.spark.rows import union


def read_snapshot(
    spark: SparkSession, table: str, snapshot: int, *more: str, file_open_bytes: int | None = None
) -> DataFrame:
    """Read a snapshot of `table`, a quoted name.

    The rows have that snapshot's schema, not the current one.
    """
    relation = f"{table} VERSION AS OF {snapshot:d}"
    if file_open_bytes is not None and not spark.version.startswith("3."):  # Spark 3 has no such clause.
        relation += f" WITH ('file-open-cost' = '{file_open_bytes:d}')"
    return spark.sql(f"SELECT {', '.join(['*', *more])} FROM {relation}")


class ChangedRows:
    """The rows of an ICDC table, whose quoted name is `table` and whose main branch is `main`."""

    def __init__(
        self,
        main: DataFrame,
        table: str,
        icdc: ICDCTable,
        *,
        needs_netting: bool,
        prepare: Callable[[DataFrame], DataFrame] = lambda rows: rows,
    ) -> None:
        """Pass `needs_netting` if the files may hold rows that were rewritten, or added and removed again.

        `prepare` is applied to each read of the table, before any filter can be pushed down to it.
        """
        self.main = prepare(main)
        self._prepare = prepare
        self._table = table
        self._pairs = icdc.pairs
        self.needs_netting = needs_netting
        self.is_append_only = all(before is None and not same_files for before, _, same_files in icdc.pairs)

    @cached_property
    def net(self) -> Delta:
        """Exactly the rows added and removed."""
        return Delta(self.main) if self.is_append_only else self.raw.net()

    @cached_property
    def unnetted(self) -> Delta:
        """Like `net`, but a row that was deleted and written again may be on both sides.

        Every added row is live at the end, and every removed row was live at the start. This saves a
        shuffle of all the new rows where only delete files removed any.
        """
        return self.net if self.is_append_only or self.needs_netting else self.raw

    @cached_property
    def raw(self) -> Delta:
        """All the rows of the changed files, each on the side that its file is on."""
        spark, added, removed = self.main.sparkSession, [], []
        for before, after, same_files in self._pairs:
            if same_files:
                # Not materialized, so that only the columns in use are decoded.
                flipped = self._deleted_on_one_side(before, after)
                added.append(flipped.where(f"{WEIGHT} > 0").drop(WEIGHT))
                removed.append(flipped.where(f"{WEIGHT} < 0").drop(WEIGHT))
                continue
            for side, snapshot in ((removed, before), (added, after)):
                if snapshot is not None:
                    side.append(read_snapshot(spark, self._table, snapshot))
        return Delta(
            *(self._prepare(union(side)) if side else self.main.limit(0) for side in (added, removed))
        )

    def _deleted_on_one_side(self, before: int | None, after: int | None) -> DataFrame:
        """The weighted rows by which two snapshots of the same files differ. No live row is shuffled."""
        deleted = [
            self.main.sparkSession.sql(
                f"SELECT *, _file AS _ips_file, _pos AS _ips_pos, {weight} AS {WEIGHT} "
                f"FROM {self._table} VERSION AS OF {snapshot:d} WHERE _deleted"
            )
            for snapshot, weight in ((before, 1), (after, -1))
            if snapshot is not None
        ]
        if len(deleted) == 1:
            return deleted[0].drop("_ips_file", "_ips_pos")
        total = F.sum(WEIGHT).over(Window.partitionBy("_ips_file", "_ips_pos"))
        once = union(deleted).withColumn("_ips_total", total).where("_ips_total != 0")
        return once.drop("_ips_file", "_ips_pos", "_ips_total")
