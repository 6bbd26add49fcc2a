"""Read tables at fixed snapshots, through ICDC tables that last as long as one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession

from dagster_ips.batch.environment import Environment
from dagster_ips.batch.pending import SourceSpan
from dagster_ips.errors import IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import icdc
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.capture import ChangeSet, capture, capture_snapshot
from dagster_ips.iceberg.extent import (
    Volume,
    change_ranges,
    cheap_ranges,
    default_range_columns,
    range_fields,
    volume,
)
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase
from dagster_ips.spark import sql
from dagster_ips.spark.changed_rows import ChangedRows, read_snapshot
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.session import refresh


class Reader:
    """Makes ICDC tables, and drops them all when its `with` block ends."""

    def __init__(
        self, env: Environment, owner: str, table: str, properties: Mapping[str, str] | None = None
    ) -> None:
        self.env = env
        self._made: list[tuple[str, icdc.MetadataFiles | None]] = []
        self._owner = owner
        self._table = table
        self._properties = {icdc.OWNER: owner, icdc.RUN_ID: env.run_id or "", **(properties or {})}

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        while self._made:
            name, written = self._made.pop()
            try:
                icdc.drop(self.env.lake, name, written)
            except IPSError as error:
                self.env.log.warning(f"{error} Drop this ICDC table later with `dagster-ips clean`.")

    @property
    def spark(self) -> SparkSession:
        return self.env.sessions.get(self._table)

    def icdc_table(self, change: ChangeSet, name: str, batch_id: str | None = None) -> ICDCTable:
        env = self.env
        stem = env.icdc_prefixes.get(name) or icdc.name_prefix(env.icdc_namespace, self._owner, name)
        properties = {**self._properties, icdc.BATCH_ID: batch_id} if batch_id else self._properties
        with env.stopwatch.timing(Phase.CAPTURE):
            table, written = icdc.create(env.lake, change, stem, properties)
        self._made.append((table.name, written))
        reach(FaultPoint.CAPTURED)
        return table

    def at(self, table: TableState, snapshot: int | None, *more: str) -> DataFrame:
        """A table's rows at a snapshot, with today's schema, and then any `more` expressions."""
        if snapshot is None or table.snapshots[snapshot].schema_id == table.schema_id:
            return self.snapshot(table.name, snapshot, *more)
        whole = self.icdc_table(capture_snapshot(Manifests(table), snapshot), f"whole_{table.name}")
        return self.snapshot(whole.name, whole.main, *more)

    def snapshot(self, table: str, snapshot: int | None, *more: str) -> DataFrame:
        """A table's rows at a snapshot, with the schema that the table had then."""
        spark, name = self.spark, sql.table(self.env.lake.name, table)
        try:
            refresh(spark, self.env.lake.name, table)
            if snapshot is None:
                return spark.table(name).selectExpr("*", *more).limit(0)
            return read_snapshot(spark, name, snapshot, *more)
        except Exception as error:
            if "TABLE_OR_VIEW_NOT_FOUND" not in str(error) or self.env.lake.find(table) is None:
                raise
        raise IPSError(
            f"{table}: PyIceberg sees this table and Spark does not, so they use different catalogs under "
            f"the name {self.env.lake.name!r}. Nothing was written. Start Spark with catalog.spark_config()."
        )


class SourceInput:
    """One source in one batch: its old rows, its new rows and the change. Each is read when first used."""

    def __init__(
        self,
        reader: Reader,
        span: SourceSpan,
        *,
        is_full: bool = False,
        batch_id: str = "",
        range_columns: Sequence[str] = (),
        manifests: Manifests | None = None,
    ) -> None:
        self.reader, self.span, self.is_full, self.batch_id = reader, span, is_full, batch_id
        self.name, self.table, self.columns = span.name, span.table, span.definition.columns
        self.manifests = manifests or Manifests(span.table)
        self._range_columns = range_columns
        self._scans: list[Bounds] = []
        range_fields(span.table, range_columns)  # Raises for a misspelt column before anything is written.
        self.files = reader.env.lake.with_retries(
            span.table.name, lambda: capture(self.manifests, span.from_snapshot, span.to_snapshot)
        )
        self.changed_size = sum(side.rows for side in self.files.sides)

    def as_full(self, span: SourceSpan, batch_id: str) -> SourceInput:
        """The source in a full refresh. No manifest that was read already is read again."""
        return SourceInput(
            self.reader,
            replace(span, from_snapshot=None),
            is_full=True,
            batch_id=batch_id,
            range_columns=self._range_columns,
            manifests=self.manifests,
        )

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
        return self.reader.icdc_table(self.files, self.name, self.batch_id)

    @property
    def icdc_name(self) -> str | None:
        """With the catalog's name; `None` if no ICDC table was needed."""
        return f"{self.reader.env.lake.name}.{self.icdc.name}" if "icdc" in vars(self) else None

    @cached_property
    def changed_rows(self) -> ChangedRows:
        main, env = self.reader.snapshot(self.icdc.name, self.icdc.main), self.reader.env
        files, tuning = self.files.main, env.tuning
        if (
            not self.is_full
            and files.rows <= tuning.small_batch_rows
            and files.files <= tuning.small_batch_files
        ):
            main = main.coalesce(1)  # Spark groups rows with no shuffle if it knows them to be in one task.
        table = sql.table(env.lake.name, self.icdc.name)
        return ChangedRows(main, table, self.icdc, is_one_step=self.files.is_one_step)

    @cached_property
    def old(self) -> DataFrame:
        return self.reader.at(self.table, self.span.from_snapshot)

    @cached_property
    def new(self) -> DataFrame:
        return self.changed_rows.main if self.is_full else self.reader.at(self.table, self.span.to_snapshot)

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
        return self.reader.env.lake.with_retries(
            self.table.name, lambda: change_ranges(self.files, self._range_columns)
        )

    def reported_ranges(self) -> dict[str, ChangeRange]:
        """`ranges` or, if the batch has no range column, those of the columns that best locate the change."""
        if self._range_columns:
            return self.ranges
        names = default_range_columns(self.table, self.span.definition.event_time)
        return self.reader.env.lake.with_retries(self.table.name, lambda: cheap_ranges(self.files, names))

    def note_scan(self, bounds: Bounds) -> None:
        self._scans.append(bounds)

    def volumes(self) -> tuple[Volume, Volume]:
        """(read, whole). A file counts once for the change, and once for each scan that cannot skip it."""
        whole = volume(self.manifests, self.span.to_snapshot)
        if self.is_full:
            return whole, whole
        scanned = (volume(self.manifests, self.span.to_snapshot, bounds) for bounds in self._scans)
        return sum(scanned, self.changed_volume), whole

    @property
    def changed_volume(self) -> Volume:
        return sum((Volume(side.files, side.rows) for side in self.files.sides), Volume())
