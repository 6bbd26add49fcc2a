"""Find when a changed lookup rules out a backfill, or makes a state table stale."""

from __future__ import annotations

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.derivation import Derivation
from dagster_ips.engine.batch import BatchSource
from dagster_ips.engine.columns import expression_for
from dagster_ips.query.plan.lineage import is_independent_of
from dagster_ips.query.read.parsing import ParsedQuery, unreadable_on_error
from dagster_ips.reasons import Cause, NotIncremental, Reason
from dagster_ips.spark import session
from dagster_ips.spark.pruning import bare_name
from dagster_ips.spark.types import type_of


def lookup_obstacle(
    inputs: Inputs, derivation: Derivation, query: ParsedQuery | NotIncremental
) -> Reason | None:
    """Why the batch needs the fallback for a lookup that has changed, if it does."""
    if not inputs.has_changed_lookup:
        return None
    definition, backfill = inputs.plan.definition, inputs.plan.backfill
    states = derivation.plan.states if derivation.plan else []
    expression = (definition.output and definition.output.partition_expr) or ""
    if backfill and not _comes_from_sources(inputs, query, expression):
        # A backfill of one of the two partitions would lose the moved rows, or leave them in both.
        text = (
            f"a lookup has changed and may decide {expression}, so rows may have moved into or out of the "
            "partitions of this backfill"
        )
    elif backfill and states:
        text = "a lookup has changed, so the state tables are stale"
    elif inputs.has_work and any(
        s.root.tables and s.root.tables <= definition.lookups.keys() for s in states
    ):
        text = "a lookup has changed, and a state table holds its rows"
    else:
        return None
    return Reason(Cause.LOOKUP_CHANGED, text)


def _comes_from_sources(inputs: Inputs, query: ParsedQuery | NotIncremental, value: str) -> bool:
    if isinstance(query, NotIncremental):
        return any(_is_computable(source, value) for source in inputs.sources)

    def only_value(rows: DataFrame) -> DataFrame:
        return rows.selectExpr(f"({value}) AS _ips_partition")

    try:
        with unreadable_on_error():
            root = query.then(only_value).root
            return is_independent_of(root, root.output[0], inputs.lookup_tables.keys())
    except NotIncremental:
        return False


def _is_computable(source: BatchSource, value: str) -> bool:
    """Whether the value can be computed from the source's columns, directly or by `Source(columns=)`.

    This stands in for lineage where the query cannot be read.
    """
    try:
        type_of(source.new, expression_for(source, bare_name(value) or "") or value)
    except Exception as error:
        if not session.is_from_spark(error):
            raise
        return False
    return True
