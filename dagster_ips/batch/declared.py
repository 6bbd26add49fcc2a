"""Act on a declared strategy's verdict in one batch, where that takes a look at the rows."""

from __future__ import annotations

from dataclasses import replace

from dagster_ips.batch.decision import Mode, differs_only_in_case
from dagster_ips.batch.edits import is_edited
from dagster_ips.batch.inputs import Inputs
from dagster_ips.batch.query_reader import QueryReader
from dagster_ips.batch.verdict import Judgement, judge
from dagster_ips.errors import StrategyError
from dagster_ips.query import java_errors
from dagster_ips.query.findings import KeyLineage
from dagster_ips.query.query import Scope
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark.comparison import compare
from dagster_ips.strategies.batch import Batch


def judge_batch(inputs: Inputs, queries: QueryReader) -> Judgement:
    """The verdict. The batch's sources get the keys that lineage gives."""
    plan, target = inputs.plan, inputs.plan.target
    judgement = judge(
        queries,
        is_full=plan.mode is Mode.FULL,
        target_rows=target.total(target.head, "total-records") if target else 0,
        is_refuted=lambda key: _is_refuted(inputs, key),
    )
    if judgement.is_new and judgement.verdict.result == "unknown":
        inputs.env.log.info(f"{plan.definition.table}: {judgement.verdict.text}")
    for source in inputs.sources:
        source.columns = {**source.span.definition.columns, **judgement.columns.get(source.name, {})}
    return judgement


def _is_refuted(inputs: Inputs, key: KeyLineage) -> bool:
    """A declared key that skips files is kept for as long as each source row agrees with the query's."""
    source = next(each for each in inputs.sources if each.name == key.source)
    recorded = inputs.plan.cursor.verdict if inputs.plan.cursor else None
    is_same_code = recorded and recorded.query.code == inputs.plan.definition.code_digest
    if source.is_full or not (recorded and recorded.corrects and is_same_code):
        source.note_scan({})
        sides = [source.new] if source.is_full else [source.new, source.old]
    else:
        sides = [source.unnetted_change.added] if source.changed_size else []
    try:
        return not all(rows.where(key.mismatch or "false").isEmpty() for rows in sides)
    except Exception as error:
        if java_errors.is_from_data(error):  # On a row that the query drops, or else the batch fails too.
            return False
        raise


def require_right_rows(inputs: Inputs, queries: QueryReader, judgement: Judgement, batch: Batch) -> None:
    """Raise `NeedsFallback` if the stored rows are wrong for a reason that the verdict brings to light."""
    definition, cursor, verdict = inputs.plan.definition, inputs.plan.cursor, judgement.verdict
    if inputs.plan.mode is Mode.FULL or cursor is None or definition.is_partial:
        return
    if cursor.verdict and differs_only_in_case(definition, cursor) and is_edited(cursor.verdict, queries):
        raise NeedsFallback(Cause.DEFINITION_CHANGED, "the query changed")
    is_first = verdict.corrects and not (cursor.verdict and cursor.verdict.corrects)
    is_newly_derived = verdict.is_derived and cursor.query is None
    if (is_first or is_newly_derived) and _differs_at_cursor(inputs, queries, batch):
        text = f"the stored rows are wrong, as they were kept by the declaration alone. {verdict.text}"
        raise NeedsFallback(Cause.WRONG_FROM_MISFIT, text.removesuffix("."))


def _differs_at_cursor(inputs: Inputs, queries: QueryReader, batch: Batch) -> bool:
    """Costs a read of the whole sources, once. A target that is right is then not written again."""
    for source in inputs.sources:
        source.note_scan({})
    output = batch.query({source.name: source.old for source in inputs.sources}, Scope.WHOLE)
    ignored = queries.volatile_columns(output)
    try:
        at_cursor = replace(batch, watermarks=(batch.watermarks[0],) * 2)
        expected = inputs.plan.definition.strategy.with_volatile_columns(ignored).finish(at_cursor, output)
    except StrategyError:  # It has several rows for a key, and the target cannot.
        return True
    return compare(
        batch.target.rows(like=expected), expected, summed=expected.columns, ignored=ignored
    ).exists
