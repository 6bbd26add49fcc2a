"""Before a first run replaces a table that another program built, check that no row would be lost."""

from __future__ import annotations

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute.computation import Computed
from dagster_ips.batch.decide.decision import Mode, lossy_rebuild
from dagster_ips.batch.definition import Output
from dagster_ips.batch.frozen.region import Region
from dagster_ips.errors import FallbackError
from dagster_ips.spark import sql
from dagster_ips.spark.comparison import compare
from dagster_ips.spark.rows import conform


def require_rows_reproduced(inputs: Inputs, output: Output, computed: Computed) -> None:
    """Under `replace_if_reproduced`, raise if a first full refresh lacks a stored row or column."""
    plan, definition = inputs.plan, inputs.plan.definition
    is_takeover = plan.mode is Mode.FULL and plan.stored.cursor is None and plan.has_stored_rows
    if output.existing_rows != "replace_if_reproduced" or not is_takeover or definition.may_discard_history:
        return
    if loss := _loss(inputs, computed):
        raise FallbackError(
            f"{definition.table}: another program built this table, and {loss}. That may be history which "
            "the sources no longer have, so nothing was changed. To keep it, make frozen= cover those "
            f"rows, or build a new table beside this one. {lossy_rebuild(definition)}"
        )


def _loss(inputs: Inputs, computed: Computed) -> str | None:
    plan, target, change = inputs.plan, inputs.plan.target, computed.target_change
    assert target and change
    if columns := sorted({*change.drop_columns, *change.schema_change.replaced}):
        return f"the query's result lacks or retypes its columns {columns}"
    stored = inputs.reader.snapshot(target, target.head)
    if condition := plan.definition.frozen:  # The edit leaves the frozen rows as they are.
        stored = stored.where(
            Region.of(stored.sparkSession, target.name, condition, plan.clock, stored.schema).live
        )
    rows = stored.limit(0) if computed.edit.add is None else computed.edit.add
    names = set(map(str.lower, stored.columns))
    expected = rows.selectExpr(*sql.quoted(name for name in rows.columns if name.lower() in names))
    ignored = computed.query.volatile_columns if computed.query else ()
    lost = compare(conform(stored, expected.schema), expected, summed=expected.columns, ignored=ignored)
    if not lost.extra_rows:
        return None
    return f"the query's result lacks {lost.extra_rows:,} of its {lost.stored_rows:,} rows" + (
        " that are not frozen" if condition else ""
    )
