"""Track the rows of a partial target that its sources have lost, and keep backfills from erasing them."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame, functions as F

from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG, Mode, Plan
from dagster_ips.engine.writers.base import Writer
from dagster_ips.errors import FallbackError
from dagster_ips.spark.delta import WEIGHT, Delta
from dagster_ips.spark.rows import has_rows


def keeps_history(plan: Plan, sources: Sequence[SourceInput]) -> bool | None:
    """Whether, after this batch, a partial target holds rows that its sources cannot reproduce."""
    if not (plan.definition.is_partial and plan.definition.output):
        return None
    ignoring = (source for source in sources if source.span.definition.ignores_deletes)
    return plan.mode is not Mode.FULL and (plan.keeps_history or any(map(loses_rows, ignoring)))


def loses_rows(source: SourceInput) -> bool:
    if source.span.abandoned:
        return True
    return (
        bool(source.changed_size)
        and not source.files.is_append_only
        and has_rows(source.changed_rows.net.removed)
    )


def require_backfill_keeps_history(plan: Plan, writer: Writer) -> None:
    """Raise `FallbackError` if a backfill would replace stored rows with fewer rows from the sources."""
    definition, output, partitions = plan.definition, plan.definition.output, plan.backfill
    if not (plan.keeps_history and output and partitions) or definition.may_discard_history:
        return
    expression = f"({output.partition_expr})"
    new = writer.rows_of_partitions(expression, partitions)
    stored = writer.batch.target.rows(like=new).where(partitions.condition(new, expression))
    totals = (
        Delta(new, stored).weighted().groupBy(F.expr(_period(new, expression)).alias("value")).sum(WEIGHT)
    )
    if shrunk := totals.toDF("value", "rows").where("rows < 0").orderBy("value").take(1):
        raise FallbackError(
            f"{definition.table}: the sources give fewer rows for {output.partition_expr} = {shrunk[0][0]} "
            "than the target has, so the backfill could erase history. Nothing was changed. Backfill only "
            "partitions that the sources still hold in full. With the run tag "
            f"{DISCARD_HISTORY_TAG}={definition.table}, the backfill removes those rows."
        )


def _period(rows: DataFrame, expression: str) -> str:
    """SQL for the unit in which row counts are compared.

    Timestamps are truncated to the hour, as a row's timestamp may change within its partition.
    """
    is_time = rows.selectExpr(expression).schema[0].dataType.typeName().startswith("timestamp")
    return f"date_trunc('hour', {expression})" if is_time else expression
