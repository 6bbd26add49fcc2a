"""Read a source's change from its ICDC table."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession, Window, functions as F

from dagster_ips.iceberg.capture import ChangeSet
from dagster_ips.iceberg.deleted_positions import Positions, newly_deleted
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT, Delta, WeightedDelta
from dagster_ips.spark.edit import FILE, POSITION, without_location
from dagster_ips.spark.pushdown_barrier import without_pushdown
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
    """The rows of an ICDC table whose main branch is `main`."""

    def __init__(
        self, main: DataFrame, icdc: ICDCTable, files: ChangeSet, prepare: Callable[[DataFrame], DataFrame]
    ) -> None:
        """`files` is the change that the table holds.

        `prepare` is applied to each read of the table, before any filter can be pushed down to it.
        """
        self.main = prepare(main)
        self._prepare = prepare
        self._table = sql.table(icdc.catalog, icdc.name)
        self._pairs, self._files = icdc.pairs, files
        self.needs_netting = files.has_copied_rows
        self.is_append_only = files.is_append_only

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
        found = [self._sides_of(pair) for pair in range(len(self._pairs))]
        sides = ([rows for each in found if (rows := each[i]) is not None] for i in (0, 1))
        return Delta(*(self._prepare(union(side)) if side else self.main.limit(0) for side in sides))

    def _sides_of(self, pair: int) -> list[DataFrame | None]:
        """The added and the removed rows. They are not materialized, so only columns in use are decoded."""
        spark, (before, after, same_files) = self.main.sparkSession, self._pairs[pair]
        if not same_files:
            return [None if at is None else read_snapshot(spark, self._table, at) for at in (after, before)]
        # The files are the same, so only their deleted rows are read, and no live row is shuffled.
        was_deleted, is_deleted = (None if at is None else self._deleted(at) for at in (before, after))
        if was_deleted is not None and is_deleted is not None:
            if (positions := newly_deleted(self._files.source, self._files.pairs[pair])) is not None:
                was_deleted, is_deleted = None, _at_positions(is_deleted, positions)
            else:
                was_deleted, is_deleted = _without_shared(was_deleted, is_deleted)
        return [None if rows is None else without_location(rows) for rows in (was_deleted, is_deleted)]

    def _deleted(self, snapshot: int) -> DataFrame:
        return self.main.sparkSession.sql(
            f"SELECT *, _file AS {FILE}, _pos AS {POSITION} "
            f"FROM {self._table} VERSION AS OF {snapshot:d} WHERE _deleted"
        )


def _without_shared(first: DataFrame, second: DataFrame) -> list[DataFrame]:
    """Each of the two without the rows whose file and position the other has too."""
    # A shared row's weights add up to 0, which puts the row on neither side.
    total = F.sum(WEIGHT).over(Window.partitionBy(FILE, POSITION))
    return WeightedDelta(Delta(first, second).weighted().withColumn(WEIGHT, total)).sides


def _at_positions(rows: DataFrame, positions: Positions) -> DataFrame:
    """The positions reach Spark as one JSON text, since a literal for each would be slow to analyze."""
    text = json.dumps({path: list(each) for path, each in positions.items()}, separators=(",", ":"))
    by_file = F.explode(F.from_json(F.lit(text), "map<string, array<bigint>>")).alias(FILE, POSITION)
    wanted = rows.sparkSession.range(1, numPartitions=1).select(by_file)
    wanted = wanted.selectExpr(FILE, f"explode({POSITION}) AS {POSITION}")
    # Below the join, the query's filters would see rows that were deleted earlier, and might fail on them.
    return without_pushdown(rows.join(wanted.hint("broadcast"), [FILE, POSITION], "left_semi"))
