"""Name the state table for each of an edit's side edits: a strategy's own events, and rejected rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pyspark.sql import types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute import row_audits
from dagster_ips.batch.definition import Output
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import StateEdit
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.schema_change import QUARANTINE_COLUMNS
from dagster_ips.spark.types import spark_schema


def side_table_edits(
    inputs: Inputs, output: Output, edit: Edit, columns: T.StructType | None, tables: Mapping[str, TableState]
) -> Iterator[StateEdit]:
    """An edit of each side table that the definition needs, whether or not the batch changes that table.

    `columns` are the target's, or `None` if the function was not called. `tables` are the cursor's, by role.
    """
    for role in filter(None, [output.strategy.state_role, *row_audits.roles(output)]):
        side, table = edit.side_edits.get(role, Edit()), tables.get(role)
        if columns is None:
            if table:
                yield StateEdit(table.name, spark_schema(table.schema), side, table, role)
        elif table:
            yield StateEdit(table.name, _columns_for(role, columns), side, table, role)
        else:
            own = _columns_for(role, columns)
            name = state_tables.name_for_role(inputs.env, inputs.plan.definition, role, own)
            yield StateEdit(name, own, replace(side, replaces_all=True), None, role)


def _columns_for(role: str, columns: T.StructType) -> T.StructType:
    labels = QUARANTINE_COLUMNS if role in row_audits.ROLES else ()
    return T.StructType([*(T.StructField(name, T.StringType()) for name in labels), *columns.fields])
