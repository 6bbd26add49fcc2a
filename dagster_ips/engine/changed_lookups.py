"""What a batch may still do once a lookup has changed, when a source row may no longer join as it did."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.strategies.columns import expression_for, mapping_for
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.findings import Findings, KeyLineage
from dagster_ips.query.key_origins import Origin, origins
from dagster_ips.query.read.operators import Union
from dagster_ips.query.read.parsing import ParsedQuery, unreadable_on_error
from dagster_ips.query.row_independence import follows
from dagster_ips.query.sql_form import sql_for
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental
from dagster_ips.spark import session
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.pruning import bare_name
from dagster_ips.spark.types import type_of


def passed_through_keys(query: ParsedQuery, sources: Sequence[MappedSource], keys: Sequence[str]) -> Findings:
    """In a query that reads a lookup, the lineage of each key that is the source's column of the same name.

    `KeyFit` leaves that lineage out, but a batch needs it as proof that the key does not come from a lookup.
    """
    (source,), found = sources, Findings()
    for key in keys if query.root.tables - {source.name} else ():
        traced = _traced_to_sources(query, query.columns[key.lower()], [source.name])
        if len(traced) == 1 and traced[0].expression and not mapping_for(source.columns, key):
            text, can_skip_files = sql_for(traced[0].scan, traced[0].expression)
            if text and can_skip_files and text == expression_for(source, key):
                found.lineage.append(KeyLineage(source.name, key, text, can_skip_files, declared=None))
    return found


def with_stored_keys(batch: Batch, change: Delta, keys: Sequence[str]) -> Delta:
    """The change of the function's output, with the removed rows under the keys that they were stored under.

    After a lookup has changed, the function may filter a removed row out, or give it another key. So its key
    is computed from the source row alone. The other columns are then NULL, and the key must be recomputed.
    """
    (source,) = batch.sources
    if not batch.has_changed_lookup or change.removed is None or source.change.removed is None:
        return change
    expressions = {key.lower(): mapping_for(source.columns, key) for key in keys}
    if unknown := [key for key in keys if not expressions[key.lower()]]:
        raise NeedsFallback(
            Cause.LOOKUP_CHANGED,
            f"rows were removed from {source.table.name} after a lookup changed, and the key {unknown[0]} "
            "that they were stored under may have come from that lookup",
        )
    columns = (
        F.expr(expressions.get(field.name.lower()) or "NULL").cast(field.dataType).alias(field.name)
        for field in change.added.schema.fields
    )
    return Delta(change.added, source.change.removed.select(*columns))


def require_fixed_partitions(batch: Batch, query: ParsedQuery | NotIncremental, expression: str) -> None:
    """Raise `NeedsFallback` if a changed lookup may have moved rows from one partition to another.

    A backfill of one of those two partitions would lose the rows, or leave them in both.
    """
    if batch.has_changed_lookup and not _comes_from_sources(batch.sources, query, expression):
        raise NeedsFallback(
            Cause.LOOKUP_CHANGED,
            f"a lookup has changed and may decide {expression}, so rows may have moved into or out of the "
            "partitions of this backfill",
        )


def _comes_from_sources(sources: Sequence[Input], query: ParsedQuery | NotIncremental, value: str) -> bool:
    if isinstance(query, NotIncremental):
        return any(_is_computable(source, value) for source in sources)

    def only_value(rows: DataFrame) -> DataFrame:
        return rows.selectExpr(f"({value}) AS _ips_partition")

    try:
        with unreadable_on_error():
            narrowed = query.then(only_value)
            return bool(_traced_to_sources(narrowed, narrowed.root.output[0], [s.name for s in sources]))
    except NotIncremental:
        return False


def _is_computable(source: Input, value: str) -> bool:
    """Where the query cannot be read, a mapping or a source column of the same name is trusted."""
    try:
        type_of(source.new, expression_for(source, bare_name(value) or "") or value)
    except Exception as error:
        if not session.is_from_spark(error):
            raise
        return False
    return True


def _traced_to_sources(query: ParsedQuery, column: Expression, sources: Sequence[str]) -> list[Origin]:
    """The scans whose rows give the column's value by themselves. None, if a lookup may have a say."""
    found = list(origins(query.root, column, sources))
    traced = [origin for origin in found if origin.expression]
    branches = [child for node in query.root.walk() if isinstance(node, Union) for child in node.children]
    # One side of a join decides the value for both, but each branch of a union has its own.
    if branches and (len(traced) < len(found) or not all(follows(each, sources) for each in branches)):
        return []
    return traced
