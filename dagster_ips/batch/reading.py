"""Read tables at fixed snapshots, through ICDC tables that last as long as one batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.batch.environment import Environment
from dagster_ips.batch.plan import Plan, SourcePlan
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import icdc
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.capture import ChangeSet, capture, capture_whole
from dagster_ips.iceberg.extent import Volume, change_ranges, range_fields, volume
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.changed_rows import ChangedRows, read_snapshot
from dagster_ips.spark.session import refresh

_TINY_ROWS, _TINY_FILES = 2000, 8


class Reader:
    """Makes ICDC tables, and drops them all when its `with` block ends."""

    def __init__(
        self, env: Environment, owner: str, table: str, properties: Mapping[str, str] | None = None
    ) -> None:
        self.env = env
        self._made: list[tuple[str, icdc.Written | None]] = []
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

    def icdc_table(self, change: ChangeSet, name: str) -> ICDCTable:
        env = self.env
        stem = env.icdc_stems.get(name) or icdc.name_stem(env.icdc_namespace, self._owner, name)
        table, written = icdc.create(env.lake, change, stem, self._properties)
        self._made.append((table.name, written))
        return table

    def at(self, table: TableState, snapshot: int | None, *more: str) -> DataFrame:
        """A table's rows at a snapshot, with today's schema, and then any `more` expressions."""
        if snapshot is None or table.snapshots[snapshot].schema_id == table.schema_id:
            return self.snapshot(table.name, snapshot, *more)
        whole = self.icdc_table(capture_whole(Manifests(table), snapshot), f"whole_{table.name}")
        return self.snapshot(whole.name, whole.main, *more)

    def schema_of(self, table: TableState) -> T.StructType:
        key = table.uuid, table.schema_digest
        if key not in self.env.schemas:
            self.env.schemas[key] = self.snapshot(table.name, None).schema
        return self.env.schemas[key]

    def snapshot(self, table: str, snapshot: int | None, *more: str) -> DataFrame:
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
    """One source in one batch. Each part is made when it is first used."""

    def __init__(self, reader: Reader, plan: Plan, source: SourcePlan) -> None:
        self.reader = reader
        self.plan = source
        self.name = source.name
        self.table = source.table
        self.columns = source.definition.columns
        self.ignores_deletes = source.definition.ignores_deletes
        self.is_full = plan.mode == "full"
        self.batch_id = plan.batch_id
        self.manifests = Manifests(source.table)
        self._range_columns = plan.range_columns(source)
        range_fields(source.table, self._range_columns)
        self.change = reader.env.lake.with_retries(
            source.table.name, lambda: capture(self.manifests, source.from_snapshot, source.to_snapshot)
        )
        self.changed_size = sum(side.rows for side in self.change.sides)
        self._scans: list[Bounds] = []
        self._batch = plan

    @cached_property
    def whole(self) -> SourceInput:
        """The source as a full refresh to the same snapshot would see it."""
        if self.is_full:
            return self
        whole = SourceInput(self.reader, self._batch.as_full(""), replace(self.plan, from_snapshot=None))
        whole._scans = self._scans
        return whole

    @cached_property
    def icdc(self) -> ICDCTable:
        return self.reader.icdc_table(self.change, self.name)

    @property
    def icdc_name(self) -> str | None:
        """With the catalog's name; `None` if none was needed."""
        return f"{self.reader.env.lake.name}.{self.icdc.name}" if "icdc" in vars(self) else None

    @cached_property
    def changed(self) -> ChangedRows:
        main = self.reader.snapshot(self.icdc.name, self.icdc.main)
        table = sql.table(self.reader.env.lake.name, self.icdc.name)
        is_tiny = (
            not self.is_full and self.change.main.rows <= _TINY_ROWS and self.change.main.files <= _TINY_FILES
        )
        return ChangedRows(main, table, self.icdc, is_one_step=self.change.is_one_step, is_tiny=is_tiny)

    @cached_property
    def current(self) -> DataFrame:
        return self.changed.main if self.is_full else self.reader.at(self.table, self.plan.to_snapshot)

    @cached_property
    def ranges(self) -> dict[str, ChangeRange]:
        return self.reader.env.lake.with_retries(
            self.table.name, lambda: change_ranges(self.change, self._range_columns)
        )

    def note_scan(self, bounds: Bounds) -> None:
        self._scans.append(bounds)

    def volumes(self) -> tuple[Volume, Volume]:
        """(read, whole). A file counts once for the change, and once for each scan that cannot skip it."""
        whole = volume(self.manifests, self.plan.to_snapshot)
        if self.is_full:
            return whole, whole
        change = sum((Volume(side.files, side.rows) for side in self.change.sides), Volume())
        return sum((volume(self.manifests, self.plan.to_snapshot, b) for b in self._scans), change), whole
