"""Plan the schema change that makes a target match the function's output. Needs no JVM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import types as T

from dagster_ips.batch.capture.output_columns import unexplained_change
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.decide.outside_changes import owned_fields
from dagster_ips.batch.definition import Output
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.commits import final_schema
from dagster_ips.iceberg.cursor import Layout
from dagster_ips.iceberg.position_deletes import MERGE_ON_READ
from dagster_ips.iceberg.table import TableState
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.partition_spec import PartitionField
from dagster_ips.spark.schema_change import (
    REPLACEMENT_PREFIX,
    SchemaChange,
    output_fields,
    plan_schema_change,
)


@dataclass(frozen=True)
class TargetChange:
    """The DDL that comes before staging, and the columns that the publishing commit drops and renames."""

    schema_change: SchemaChange
    output_digest: str
    partition_by: tuple[str, ...]
    drop_columns: Sequence[str] = ()

    @property
    def rename_columns(self) -> dict[str, str]:
        return {replacement: name for name, replacement in self.schema_change.replaced.items()}

    def layout(self, target: TableState) -> Layout:
        """What the cursor records, given the target after the DDL."""
        final = schema.flatten(final_schema(target, self.drop_columns, self.rename_columns))
        given = {name.lower() for name in self.schema_change.output.names}
        return Layout(
            schema_digest=schema.schema_digest(final),
            output_digest=self.output_digest,
            foreign_columns=tuple(name for name in schema.columns(final) if name.lower() not in given),
            partition_by=self.partition_by,
        )


def plan_target_change(
    plan: Plan, output: Output, columns: T.StructType, *, is_unaltered: bool = False
) -> TargetChange | Reason:
    """The DDL, or why an incremental batch would leave the stored rows with the wrong columns."""
    table, layout = plan.definition.table, plan.layout
    allows_delete_files = output.table_properties.get("format-version") != "1"
    defaults = MERGE_ON_READ if plan.target is None and allows_delete_files else {}
    change = plan_schema_change(
        table,
        plan.target,
        columns,
        partition_by=output.partition_by,
        former_partition_by=layout.partition_by if layout else (),
        properties={**defaults, **output.table_properties},
    )
    fields = output_fields(table, columns)
    digest = schema.digest(sorted((schema.lowered(path), field.type) for path, field in fields.items()))
    if plan.mode is Mode.FULL and output.frozen and plan.has_stored_rows:
        if change.replaced:
            raise IPSError(
                f"{table}: the output has another type for the column {next(iter(change.replaced))}, so the "
                "frozen rows would lose their values in it. Nothing was changed. Cast the column to its "
                "stored type, or give it a new name."
            )
        # A column that the output has lost stays, with the values of the frozen rows.
        return TargetChange(change, digest, tuple(output.partition_by))
    if plan.mode is Mode.FULL:
        return TargetChange(change, digest, tuple(output.partition_by), _dropped(plan, output, change))
    owned = owned_fields(plan.target, plan.layout)
    difference = None
    if layout and owned and layout.output_digest != digest:
        evolutions = [source.evolution for source in plan.sources]
        difference = unexplained_change(columns, owned, evolutions, is_unaltered=is_unaltered)
    if change.replaced and not difference:
        difference = f"retyped the target's column {next(iter(change.replaced))}"
    if difference:
        return Reason(Cause.OUTPUT_CHANGED, f"the output {difference}")
    return TargetChange(change, digest, tuple(output.partition_by))


def _dropped(plan: Plan, output: Output, change: SchemaChange) -> list[str]:
    """The columns to drop when a full refresh is published. Columns that other writers added are kept."""
    target, layout, owned = plan.target, plan.layout, owned_fields(plan.target, plan.layout)
    if target is None:
        return []
    written = {change.replaced.get(name, name).lower() for name in change.output.names}
    replaced = {name.lower() for name in change.replaced}

    def is_ours(name: str) -> bool:
        if name.startswith(REPLACEMENT_PREFIX) or name.lower() in replaced:
            return True
        return (name,) in owned if owned else not (layout and name in layout.foreign_columns)

    dropped = [
        name for name in schema.columns(target.fields) if name.lower() not in written and is_ours(name)
    ]
    former, wanted = (
        {PartitionField.parse(target.name, text).column.lower() for text in texts}
        for texts in (layout.partition_by if layout else (), output.partition_by)
    )
    partitioned = {part["source-id"] for part in target.spec}
    for path, field in target.fields.items():
        if field.id in partitioned and path[0] in dropped and path[0].lower() not in former - wanted:
            raise IPSError(
                f"{target.name}: the output lost or retyped {path[0]!r}, which the table is partitioned by. "
                "Drop that partition field, or the table, and run again."
            )
    return dropped
