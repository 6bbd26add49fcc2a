"""Read tables at fixed snapshots, through ICDC tables that last as long as one batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from pyspark.sql import DataFrame, SparkSession

from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import icdc, private_icdc
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.capture import ChangeSet, capture, capture_snapshot
from dagster_ips.iceberg.extent import (
    Volume,
    change_ranges,
    changed_partitions,
    cheap_ranges,
    default_range_columns,
    range_fields,
    volume,
)
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm import java_errors, private_catalog
from dagster_ips.jvm.exact_scans import with_exact_filters
from dagster_ips.phases import Phase
from dagster_ips.spark import sql
from dagster_ips.spark.changed_rows import ChangedRows, read_snapshot
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.rows import conform
from dagster_ips.spark.session import is_connect, refresh
from dagster_ips.spark.types import spark_schema

T = TypeVar("T")


class TableReader:
    """Reads tables at snapshots. Drops the ICDC tables that it created when its `with` block ends."""

    def __init__(
        self,
        env: Environment,
        owner: str,
        table: str,
        properties: Mapping[str, str] | None = None,
        *,
        is_shared: bool = False,
    ) -> None:
        """With `is_shared`, every ICDC table is in the catalog, so that it can outlast this process."""
        self.env = env
        self._shared: list[tuple[str, icdc.MetadataFiles | None]] = []
        self._private: list[ICDCTable] = []
        self._owner = owner
        self._table = table
        self._is_shared = is_shared
        self._properties = {icdc.OWNER: owner, icdc.RUN_ID: env.run_id or "", **(properties or {})}

    def __enter__(self) -> TableReader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._private:
            private_icdc.drop(self._private.pop())
        while self._shared:
            name, written = self._shared.pop()
            try:
                icdc.drop(self.env.lake, name, written)
            except IPSError as error:
                self.env.log.warning(f"{error} Drop this ICDC table later with `dagster-ips clean`.")

    @property
    def spark(self) -> SparkSession:
        return self.env.sessions.get(self._table)

    def shared_table(self, change: ChangeSet, name: str, batch_id: str | None = None) -> ICDCTable:
        """An ICDC table in the catalog, which any engine can read by its name."""
        properties = {**self._properties, icdc.BATCH_ID: batch_id} if batch_id else self._properties
        with self.env.stopwatch.timing(Phase.CAPTURE):
            table, written = icdc.create(self.env.lake, change, self._prefix(name), properties)
        self._shared.append((table.name, written))
        reach(FaultPoint.CAPTURED)
        return table

    def private_table(self, change: ChangeSet, name: str) -> ICDCTable | None:
        """An ICDC table private to the Spark session, or `None` if the session cannot use private tables."""
        source = change.source
        if self._is_shared or is_connect(self.spark):
            return None
        is_local = str(self.spark.sparkContext.master).startswith("local")
        if not is_local and private_icdc.tasks_open_metadata(change):
            return None
        with self.env.stopwatch.timing(Phase.CAPTURE):
            try:
                catalog = private_catalog.attach(self.spark, source, private_icdc.folder())
            except Exception:
                self.snapshot(source, None)  # Raises a clearer error if Spark cannot see the table.
                raise
            if catalog is None:
                return None
            table = self.env.lake_of(source).with_retries(
                source.name, lambda: private_icdc.create(change, catalog, self._prefix(name))
            )
        self._private.append(table)
        reach(FaultPoint.CAPTURED)
        return table

    def read_files(self, change: ChangeSet, name: str, *more: str) -> DataFrame:
        """The rows of a change's main files, in the current schema, plus the SQL expressions in `more`."""
        table = self.private_table(change, name) or self.shared_table(change, name)
        return self.snapshot(table, table.main, *more)

    def at(self, table: TableState, snapshot: int | None, *more: str) -> DataFrame:
        """A table's rows at a snapshot, in the current schema, plus the SQL expressions in `more`."""
        if snapshot is None or table.snapshots[snapshot].schema_id == table.schema_id:
            rows = self.snapshot(table, snapshot, *more)
        else:
            rows = self.read_files(capture_snapshot(Manifests(table), snapshot), f"whole_{table.name}", *more)
        return rows if snapshot is None else with_exact_filters(rows, table)

    def snapshot(self, table: TableState | ICDCTable, snapshot: int | None, *more: str) -> DataFrame:
        """A table's rows at a snapshot, with the schema that the table had then."""
        spark, name = self.spark, sql.table(table.catalog, table.name)
        try:
            refresh(spark, table.catalog, table.name)
            if snapshot is None:
                return spark.sql(f"SELECT {', '.join(['*', *more])} FROM {name} LIMIT 0")
            return read_snapshot(spark, name, snapshot, *more, file_open_bytes=self._file_open_bytes(table))
        except Exception as error:
            if not self._is_only_in_pyiceberg(table, snapshot, error):
                raise
        raise IPSError(
            f"{table.name}: PyIceberg sees this table and Spark does not, so they use different catalogs "
            f"under the name {table.catalog!r}. Nothing was written. Start Spark with catalog.spark_config()."
        )

    def _is_only_in_pyiceberg(
        self, table: TableState | ICDCTable, snapshot: int | None, error: Exception
    ) -> bool:
        """Whether a read failed because Spark finds no table under this name, or another table."""
        lake = self.env.catalogs.lakes.get(table.catalog)
        if lake is None:
            return False
        if java_errors.has_condition(error, "TABLE_OR_VIEW_NOT_FOUND"):
            return lake.find(table.name) is not None
        with suppress(Exception):  # The read's own error then says what is wrong.
            snapshots = self.spark.table(f"{sql.table(table.catalog, table.name)}.snapshots")
            is_unknown = snapshot is not None and snapshots.where(f"snapshot_id = {snapshot:d}").isEmpty()
            return is_unknown and snapshot in lake.load(table.name).snapshots
        return False

    def _file_open_bytes(self, table: TableState | ICDCTable) -> int | None:
        """A lower cost for opening a file, unless the table sets its own.

        By default Iceberg counts 4 MB for each data file and delete file, so small files get too many tasks.
        """
        is_ours_to_set = isinstance(table, TableState) and "read.split.open-file-cost" not in table.properties
        return self.env.tuning.file_open_bytes if is_ours_to_set else None

    def _prefix(self, name: str) -> str:
        return self.env.icdc_prefixes.get(name) or icdc.name_prefix(
            self.env.icdc_namespace, self._owner, name
        )


class SourceInput:
    """One source in one batch: its old rows, its new rows and the change. Each is read when first used."""

    def __init__(
        self,
        reader: TableReader,
        span: SourceSpan,
        *,
        is_full: bool = False,
        batch_id: str = "",
        range_columns: Sequence[str] = (),
        manifests: Manifests | None = None,
        files: ChangeSet | None = None,
    ) -> None:
        """`files` is the span's change, if that was captured already."""
        self.reader, self.span, self.is_full, self.batch_id = reader, span, is_full, batch_id
        self.name, self.table, self.columns = span.name, span.table, span.definition.columns
        self.manifests = manifests or Manifests(span.table)
        self._range_columns = range_columns
        self._scans: list[Bounds] = []
        range_fields(span.table, range_columns)  # Raises for a misspelt column before anything is written.
        self.files = files or self.with_retries(
            lambda: capture(self.manifests, span.from_snapshot, span.to_snapshot)
        )
        self.changed_size = sum(side.rows for side in self.files.sides)

    def with_retries(self, call: Callable[[], T]) -> T:
        """Make a call that reads the source's metadata files."""
        return self.reader.env.lake_of(self.table).with_retries(self.table.name, call)

    def as_full(self, span: SourceSpan, batch_id: str) -> SourceInput:
        """The same source for a full refresh, reusing the manifests that were already read."""
        return SourceInput(
            self.reader,
            replace(span, from_snapshot=None),
            is_full=True,
            batch_id=batch_id,
            range_columns=self._range_columns,
            manifests=self.manifests,
        )

    def between(self, start_exclusive: int | None, end_inclusive: int | None) -> SourceInput:
        """The same source with the change between two other snapshots."""
        span = replace(self.span, from_snapshot=start_exclusive, to_snapshot=end_inclusive)
        if span == self.span:
            return self
        return SourceInput(self.reader, span, batch_id=self.batch_id, manifests=self.manifests)

    def with_files(self, files: ChangeSet, *, changed: str, unchanged: str) -> SourceInput:
        """The same source with only a part of its change, which lies in the rows that meet `changed`.

        `unchanged` is SQL for all other rows. Their new version stands for their old one too.
        """
        part = copy(self)
        part.old = self.old.where(changed).unionByName(self.new.where(unchanged))
        part.files, part.changed_size = files, sum(side.rows for side in files.sides)
        for name in ("icdc", "_readable", "changed_rows", "ranges"):
            vars(part).pop(name, None)
        return part

    @cached_property
    def whole(self) -> SourceInput:
        """The source as a full refresh to the same snapshot would see it."""
        if self.is_full:
            return self
        whole = self.as_full(self.span, self.batch_id)
        whole._scans = self._scans
        return whole

    @cached_property
    def icdc(self) -> ICDCTable:
        """The ICDC table in the catalog, which is created on first use."""
        return self.reader.shared_table(self.files, self.name, self.batch_id)

    @cached_property
    def _readable(self) -> ICDCTable:
        return self.reader.private_table(self.files, self.name) or self.icdc

    @property
    def icdc_name(self) -> str | None:
        """The ICDC table's name with its catalog, or `None` if no ICDC table was needed."""
        table = vars(self).get("icdc") or vars(self).get("_readable")
        return f"{table.catalog}.{table.name}" if table else None

    @cached_property
    def changed_rows(self) -> ChangedRows:
        readable, files, tuning = self._readable, self.files.main, self.reader.env.tuning
        main = self.reader.snapshot(readable, readable.main)
        if (
            not self.is_full
            and files.rows <= tuning.small_batch_rows
            and files.files <= tuning.small_batch_files
        ):
            main = main.coalesce(1)  # Spark needs no shuffle to group a single partition.
        return ChangedRows(main, readable, self.files, partial(with_exact_filters, table=self.table))

    @cached_property
    def old(self) -> DataFrame:
        return self.reader.at(self.table, self.span.from_snapshot)

    def in_schema(self, schema: Mapping[str, Any]) -> DataFrame:
        """The old rows with the columns of an earlier schema, which is in Iceberg's JSON form."""
        return conform(self.reader.snapshot(self.table, self.span.from_snapshot), spark_schema(schema))

    @cached_property
    def new(self) -> DataFrame:
        return self.reader.at(self.table, self.span.to_snapshot)

    @property
    def change(self) -> Delta:
        net = self.changed_rows.net
        return Delta(net.added) if self.span.definition.ignores_deletes else net

    @property
    def unnetted_change(self) -> Delta:
        return self.change if self.span.definition.ignores_deletes else self.changed_rows.unnetted

    @property
    def rewritten_files(self) -> Delta | None:
        return self.changed_rows.raw if self.files.is_one_step and self.changed_rows.needs_netting else None

    @property
    def is_append_only(self) -> bool:
        return self.changed_rows.is_append_only

    @cached_property
    def ranges(self) -> dict[str, ChangeRange]:
        return self.with_retries(lambda: change_ranges(self.files, self._range_columns))

    def reported_ranges(self) -> dict[str, ChangeRange]:
        """The ranges to report: those of the range columns, or else of the source's default range columns."""
        if self._range_columns:
            return self.ranges
        names = default_range_columns(self.table, self.span.definition.event_time)
        return self.with_retries(lambda: cheap_ranges(self.files, names))

    def changed_partitions(self, field: Field) -> list[ChangeRange] | None:
        if self.span.definition.ignores_deletes and not self.files.is_append_only:
            return None
        return self.with_retries(lambda: changed_partitions(self.files, field))

    def note_scan(self, bounds: Bounds) -> None:
        self._scans.append(bounds)

    def volumes(self) -> tuple[Volume, Volume]:
        """The volume that the batch read, and the volume of the whole source.

        A file counts once if it is in the change, and once for each scan that cannot skip it.
        """
        whole = volume(self.manifests, self.span.to_snapshot)
        if self.is_full:
            return whole, whole
        scanned = (volume(self.manifests, self.span.to_snapshot, bounds) for bounds in self._scans)
        return sum(scanned, self.changed_volume if self.has_read_change else Volume()), whole

    @property
    def has_read_change(self) -> bool:
        """Whether the changed files were read. They are not if metadata alone showed what to scan."""
        return self.is_full or self.icdc_name is not None or not self._scans

    @property
    def changed_volume(self) -> Volume:
        return sum((Volume(side.files, side.rows) for side in self.files.sides), Volume())
