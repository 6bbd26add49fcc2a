"""Stand-ins for the tables of assets that have never run, so that a query which reads one can be planned."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, cast

from pyspark.sql import DataFrame, types as T

from dagster_ips.assets.sql.functions import UNBUILT_COLUMNS
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.definition import SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.icdc import ICDCTable
from dagster_ips.iceberg.table import TableState
from dagster_ips.operations.project import Asset, Project
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.query.calls import require_frame
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.types import iceberg_type, spark_schema


class UnbuiltTable(TableState):
    """The columns that an asset's first run would give its target. No catalog has it."""


class SchemaReader(TableReader):
    """Also reads an `UnbuiltTable`, which has no rows."""

    def snapshot(self, table: TableState | ICDCTable, snapshot: int | None, *more: str) -> DataFrame:
        if isinstance(table, UnbuiltTable):
            return self.spark.createDataFrame([], spark_schema(table.schema))
        return super().snapshot(table, snapshot, *more)


class _NoChanges(Changes):
    """An empty change, for a function that takes its source as `Changes`."""

    def __init__(self, empty: DataFrame) -> None:
        self._empty = empty

    def __getattribute__(self, name: str) -> Any:
        if name in ("rows", "added", "removed"):
            return self._empty
        if not name.startswith("_"):
            raise IPSError(
                f"That table's asset uses Changes.{name}, which only a run can give. Run that asset first."
            )
        return super().__getattribute__(name)


class UnbuiltTables:
    """Finds the tables that assets read. For a missing target, it calls that asset's function once."""

    def __init__(self, project: Project | None) -> None:
        self._project = project
        self._known: dict[str, UnbuiltTable | IPSError] = {}

    def inputs_of(self, env: Environment, asset: Asset) -> dict[str, TableState]:
        return {
            name: env.lake_for(source).find(source.table) or self._stand_in(env, asset, source)
            for name, source in asset.definition.tables_read.items()
        }

    def _stand_in(self, env: Environment, reader: Asset, source: SourceDefinition) -> UnbuiltTable:
        project, name = self._project, reader.definition.table
        missing = f"{name}: it reads {source.table}, which does not exist yet"
        for asset in project.assets if project else ():
            assert project
            if asset.definition.table != source.table or not asset.definition.output:
                continue
            if (own := project.environment(asset)).lake.name != env.lake_for(source).name:
                continue
            if asset.key not in self._known:
                try:
                    tables = self.inputs_of(own, asset)
                    self._known[asset.key] = as_in_a_run(
                        own, asset, None, partial(_target, own, asset, tables)
                    )
                except Exception as error:
                    self._known[asset.key] = IPSError(project.describe(asset, error))
            if isinstance(found := self._known[asset.key], IPSError):
                raise IPSError(f"{missing}, and whose columns are unknown. {found}")
            return found
        if columns := getattr(reader.incremental.function, UNBUILT_COLUMNS, lambda _: None)(source.table):
            return _with_columns(
                env, source.table, env.sessions.get(name).createDataFrame([], columns).schema
            )
        raise IPSError(f"{missing}, so its columns are unknown. Create that table, or run its asset, first.")


def _target(
    env: Environment, asset: Asset, tables: Mapping[str, TableState], given: Mapping[str, Any]
) -> UnbuiltTable:
    definition, name = asset.definition, asset.definition.table
    with env.translating_errors(name), SchemaReader(env, definition.owner, name) as reader:
        empty = {each: reader.snapshot(table, None) for each, table in tables.items()}
        arguments = {
            n: _NoChanges(rows) if n in definition.takes_changes else rows for n, rows in empty.items()
        }
        output = require_frame(name, asset.incremental.bind(given)(arguments))
        columns = definition.strategy.with_own_columns(name, output).schema
    return _with_columns(env, name, columns)


def _with_columns(env: Environment, name: str, columns: T.StructType) -> UnbuiltTable:
    output_fields(name, columns)  # Raises for what Iceberg cannot store.
    metadata = {"schema": _json_type(columns, itertools.count(1))}
    return UnbuiltTable(name, "", metadata, cast(Any, None), catalog=env.lake.name)


def _json_type(spark_type: T.DataType, ids: Iterator[int]) -> Any:
    """The type in which Iceberg stores a Spark type, in Iceberg's JSON form."""

    def part(name: str, member: T.DataType) -> dict[str, Any]:
        return {f"{name}-id": next(ids), name: _json_type(member, ids), f"{name}-required": False}

    if isinstance(spark_type, T.StructType):
        fields = [
            {"id": next(ids), "name": each.name, "type": _json_type(each.dataType, ids), "required": False}
            for each in spark_type.fields
        ]
        return {"type": "struct", "fields": fields}
    if isinstance(spark_type, T.ArrayType):
        return {"type": "list", **part("element", spark_type.elementType)}
    if isinstance(spark_type, T.MapType):
        return {"type": "map", **part("key", spark_type.keyType), **part("value", spark_type.valueType)}
    return iceberg_type(spark_type)
