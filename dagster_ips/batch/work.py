"""One attempt at one batch: call the function, and shape the target for its output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.changes import Changes
from dagster_ips.batch.lookups import lookup_positions
from dagster_ips.batch.plan import Plan
from dagster_ips.batch.reading import Reader, SourceInput
from dagster_ips.batch.watermarks import positions
from dagster_ips.errors import ConflictError, IPSError, StrategyError
from dagster_ips.iceberg import position_deletes, schema
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.commits import final_schema
from dagster_ips.iceberg.cursor import Cursor, Layout, LookupPosition, Position, least_watermark
from dagster_ips.iceberg.extent import file_extent, partition_extent
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import layout, sql
from dagster_ips.spark.edit import FILE, LOCATION, POSITION, plain
from dagster_ips.spark.layout import NEXT, PartitionField
from dagster_ips.spark.types import type_of
from dagster_ips.strategies.base import NeedsFallback

Function = Callable[[Mapping[str, DataFrame | Changes]], object]
"""The user's function, given its sources and lookups by name."""


class Computation:
    """Calls the function on a batch's inputs. It writes nothing."""

    def __init__(self, reader: Reader, plan: Plan, function: Function) -> None:
        self.reader = reader
        self.env = reader.env
        self.plan = plan
        self.definition = plan.definition
        self.table = plan.definition.table
        self.is_partial = plan.definition.is_partial
        self.inputs = [SourceInput(reader, plan, source) for source in plan.sources]
        self._function = function

    @cached_property
    def _positions(self) -> dict[str, tuple[Position, Position]]:
        return {s.name: positions(s, may_use_spark=not self.definition.is_external) for s in self.inputs}

    @property
    def watermarks(self) -> tuple[int | None, int | None]:
        before, after = zip(*self._positions.values(), strict=True)
        return least_watermark(before), least_watermark(after)

    @cached_property
    def _lookup_tables(self) -> dict[str, TableState]:
        tables = {name: self.env.lake.load(lookup.table) for name, lookup in self.definition.lookups.items()}
        self.env.lookups.update(tables)
        return tables

    @cached_property
    def _lookup_positions(self) -> dict[str, LookupPosition]:
        return lookup_positions(self.env.lake, self.plan, self._lookup_tables)

    @property
    def has_changed_lookup(self) -> bool:
        return any(position.has_changed for position in self._lookup_positions.values())

    @cached_property
    def _lookups(self) -> dict[str, DataFrame]:
        return {
            name: self.reader.at(table, self._lookup_positions[name].snapshot)
            for name, table in self._lookup_tables.items()
        }

    def invoke(
        self, slices: Mapping[str, DataFrame], *, is_probe: bool = False, is_whole: bool = False
    ) -> object:
        """Call the function. A source with no slice gets its added rows, which only then need Spark."""
        arguments: dict[str, DataFrame | Changes] = {}
        for source in self.inputs:
            rows = slices.get(source.name)
            if source.name not in self.definition.takes_changes:
                arguments[source.name] = Changes(source, rows, is_probe=is_probe).rows
                continue
            is_other_slice = self.definition.strategy.takes_one_source and rows is not source.changed.added
            arguments[source.name] = Changes(
                source.whole if is_whole else source,
                rows,
                is_probe=is_probe,
                are_rows_added=is_whole or is_other_slice,
            )
        return self._function({**arguments, **self._lookups})

    def output(
        self, slices: Mapping[str, DataFrame], *, is_probe: bool = False, is_whole: bool = False
    ) -> DataFrame:
        result = self.invoke(slices, is_probe=is_probe, is_whole=is_whole)
        if not isinstance(getattr(result, "schema", None), T.StructType):
            raise StrategyError(
                f"{self.table}: the function returned {type(result).__name__}, not a Spark DataFrame. "
                "Return one, or use ExternalWrite if it writes by itself."
            )
        return result  # type: ignore[return-value]

    def cursor(self, target_uuid: str, base: int | None, shape: Layout | None) -> Cursor:
        previous = self.plan.cursor.definition.get("session time zone") if self.plan.cursor else None
        return Cursor(
            target_uuid=target_uuid,
            base=base,
            sources={name: after for name, (_, after) in self._positions.items()},
            definition=self.definition.fingerprint(self.env.sessions.time_zone() or previous),
            lookups=self._lookup_positions,
            layout=shape,
            is_partial=self.is_partial,
            is_asset=self.definition.is_asset,
            run_id=self.env.run_id,
        )


class BatchWork(Computation):
    """The first call of the function shows the output's schema, and the target is prepared for it then."""

    def __init__(self, reader: Reader, plan: Plan, function: Function) -> None:
        super().__init__(reader, plan, function)
        self.base = plan.target.head if plan.target else None
        self.layout = plan.cursor.layout if plan.cursor else None
        self.stored_as: dict[str, str] = {}
        self.drop_columns: list[str] = []
        self.output_schema: T.StructType | None = None
        self._target = plan.target

    @property
    def target(self) -> TableState:
        assert self._target is not None
        return self._target

    @cached_property
    def stored(self) -> DataFrame:
        return plain(self.located)

    @cached_property
    def located(self) -> DataFrame:
        if not position_deletes.can_write(self.env.lake, self.target):
            return self.as_output(self.reader.at(self.target, self.base))
        return self.as_output(self.reader.at(self.target, self.base, *LOCATION), None, FILE, POSITION)

    def stored_extent(self, column: str, within: Bounds | None = None) -> ChangeRange:
        fields = self.target.fields
        where = self._manifests, self.base, fields[schema.find(fields, column) or ()]
        return self.env.lake.with_retries(
            self.table, lambda: partition_extent(*where) if within is None else file_extent(*where, within)
        )

    @cached_property
    def _manifests(self) -> Manifests:
        return Manifests(self.target)

    def as_output(self, rows: DataFrame, renamed: Mapping[str, str] | None = None, *more: str) -> DataFrame:
        """The function's columns of the target's rows."""
        assert self.output_schema is not None
        names = [*self.output_schema.names, *more]
        if rows.columns == names and not renamed:
            return rows
        return rows.selectExpr(*(f"{sql.quote((renamed or {}).get(n, n))} AS {sql.quote(n)}" for n in names))

    def call(
        self, slices: Mapping[str, DataFrame], *, is_probe: bool = False, is_whole: bool = False
    ) -> DataFrame:
        output = self.output(slices, is_probe=is_probe, is_whole=is_whole)
        if self.output_schema is None:
            self._check(output)
            self._prepare(output.schema)
        assert self.output_schema is not None
        if output.schema.simpleString() == self.output_schema.simpleString():
            return output
        return output.to(self.output_schema)

    def probe(self) -> None:
        self.call({source.name: source.current.limit(0) for source in self.inputs}, is_probe=True)

    def _check(self, output: DataFrame) -> None:
        definition = self.definition
        fields = layout.output_fields(self.table, output.schema)
        definition.strategy.check(self, output)
        for source in self.inputs:
            for expression in source.columns.values():
                type_of(source.current, expression)
        if definition.partition_expr:
            type_of(output, definition.partition_expr)
        for text in definition.partition_by:
            PartitionField.parse(self.table, text).ddl(self.table, fields)
        if definition.strategy.needs_watermark:
            for name, (_, after) in self._positions.items():
                if not after.has_watermark and after.snapshot is not None:
                    raise StrategyError(
                        f"{after.table}: complete_only waits for a watermark, and the source {name!r} has "
                        "none. Give it, or the sources of the asset that fills it, Source(event_time=...)."
                    )
        recorded = self.plan.owned_fields()
        is_as_before = self.layout and self.layout.output_digest == layout.output_digest(fields)
        if self.plan.mode != "full" and recorded and not is_as_before:
            evolutions = [source.evolution for source in self.plan.sources]
            if difference := layout.unexplained(output.schema, recorded, evolutions):
                raise NeedsFallback(f"the output {difference}")

    def _prepare(self, output: T.StructType) -> None:
        definition, spark, lake = self.definition, self.reader.spark, self.env.lake
        fields = layout.output_fields(self.table, output)
        wanted = [PartitionField.parse(self.table, text) for text in definition.partition_by]
        if self._target is None:
            properties = {**definition.strategy.table_properties, **definition.table_properties}
            self._target = layout.create(spark, lake, self.table, output, wanted, properties)
            if self._target.head is not None:
                raise ConflictError(f"{self.table}: another run filled it first. Run again.")
        target = self._target
        clauses, self.stored_as = layout.column_changes(target, output)
        if self.stored_as and self.plan.mode != "full":
            raise NeedsFallback(f"the output retyped the target's column {next(iter(self.stored_as))}")
        given = {name.lower() for name in output.names}
        others = [name for name in schema.columns(target.fields) if name.lower() not in given]
        self.drop_columns = self._lost(others) if self.plan.mode == "full" else []
        recorded = [
            PartitionField.parse(self.table, text)
            for text in (self.layout.partition_by if self.layout else ())
        ]
        self._keep_partition_columns(target, wanted, recorded)
        clauses += layout.partition_changes(target, fields, wanted, recorded)
        clauses += layout.property_changes(target, definition.table_properties)
        name = sql.table(lake.name, self.table)
        for clause in clauses:
            spark.catalog.refreshTable(name)
            try:
                spark.sql(f"ALTER TABLE {name} {clause}")
            except Exception:
                now = lake.load(self.table)
                if (now.schema_id, now.spec) != (target.schema_id, target.spec):
                    raise ConflictError(f"{self.table}: another run altered it first. Run again.") from None
                raise
        if clauses:
            target = self._target = lake.load(self.table)

        types = {field.name.lower(): field.dataType for field in self.reader.schema_of(target).fields}
        self.output_schema = T.StructType(
            [T.StructField(name, types[self.stored_as.get(name, name).lower()]) for name in output.names]
        )
        final = schema.flatten(final_schema(target, self.drop_columns, self.renames))
        self.layout = Layout(
            schema_digest=schema.schema_digest(final),
            output_digest=layout.output_digest(fields),
            foreign_columns=tuple(name for name in others if name not in (*self.drop_columns, *self.renames)),
            partition_by=tuple(definition.partition_by),
        )

    @property
    def renames(self) -> dict[str, str]:
        return {stored: name for name, stored in self.stored_as.items()}

    def _lost(self, others: list[str]) -> list[str]:
        """The columns that go when a full refresh is published. Those that others added stay."""
        owned = self.plan.owned_fields()
        foreign = self.layout.foreign_columns if self.layout else ()
        lost = [
            name
            for name in others
            if name not in self.renames
            and (name.startswith(NEXT) or ((name,) in owned if owned else name not in foreign))
        ]
        replaced = {name.lower() for name in self.stored_as}
        return lost + [name for name in schema.columns(self.target.fields) if name.lower() in replaced]

    def _keep_partition_columns(
        self, target: TableState, wanted: list[PartitionField], recorded: list[PartitionField]
    ) -> None:
        going = {field.id: path[0] for path, field in target.fields.items() if path[0] in self.drop_columns}
        released = {part.column.lower() for part in recorded} - {part.column.lower() for part in wanted}
        for part in target.spec:
            name = going.get(part["source-id"])
            if name and name.lower() not in released:
                raise IPSError(
                    f"{self.table}: the output lost or retyped {name!r}, which the table is partitioned by. "
                    "Drop that partition field, or the table, and run again."
                )
