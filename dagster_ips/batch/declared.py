"""Act on a declared strategy's verdict in one batch, where that takes a look at the rows."""

from __future__ import annotations

from dataclasses import replace

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.edits import FunctionChange, declared_digest, find_change
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compile.stored_rows import StoredRows
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.verdict import Judgement, judge
from dagster_ips.errors import StrategyError
from dagster_ips.jvm import java_errors
from dagster_ips.query.findings import KeyLineage
from dagster_ips.reasons import Cause, NeedsFallback


def judge_batch(inputs: Inputs, queries: QueryReader) -> Judgement:
    """The verdict. The batch's sources get the keys that lineage gives."""
    plan, target = inputs.plan, inputs.plan.target
    judgement = judge(
        queries,
        is_full=plan.mode is Mode.FULL,
        target_rows=target.total(target.head, "total-records") if target else 0,
        is_refuted=lambda key: _is_refuted(inputs, key),
    )
    if judgement.is_refusal:
        raise StrategyError(f"{plan.definition.table}: {judgement.verdict.text} Nothing was written.")
    if judgement.is_new and judgement.verdict.result == "unknown":
        inputs.env.log.info(f"{plan.definition.table}: {judgement.verdict.text}")
    for source in inputs.sources:
        source.columns = {**source.span.definition.columns, **judgement.columns.get(source.name, {})}
    change = None if plan.mode is Mode.FULL else _function_change(queries, judgement)
    if (
        change
        and not judgement.derivation
        and (change.is_momentary or _differs_in_each_call(queries, judgement))
    ):
        judgement = replace(
            judgement, verdict=judgement.verdict.model_copy(update={"depends_on_moment": True})
        )
    return replace(judgement, change=change)


def _differs_in_each_call(queries: QueryReader, judgement: Judgement) -> bool:
    plan = judgement.verdict.query.plan
    return plan is not None and declared_digest(queries.again) not in (None, plan)


def _is_refuted(inputs: Inputs, key: KeyLineage) -> bool:
    """A declared key that skips files is kept for as long as each source row agrees with the query's."""
    source = next(each for each in inputs.sources if each.name == key.source)
    recorded = inputs.plan.cursor.verdict if inputs.plan.cursor else None
    is_same_code = recorded and recorded.query.has_code(inputs.plan.definition.code_digest or "")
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


def _function_change(queries: QueryReader, judgement: Judgement) -> FunctionChange | None:
    cursor, derivation = queries.cursor, judgement.derivation
    if cursor is None or not judgement.is_new:
        return None
    if derivation and cursor.query:
        return derivation.change
    if cursor.verdict is None:
        return FunctionChange("the release that wrote the target recorded nothing of its function")
    if cursor.is_mixed:
        return FunctionChange("the function was edited under an earlier release, which rebuilt nothing")
    recorded = cursor.verdict.query

    def follows_schema() -> bool:
        return declared_digest(queries.as_recorded(recorded.schemas)) == recorded.plan

    return find_change(queries, recorded, judgement.verdict.query, follows_schema)


def require_right_rows(stored: StoredRows, judgement: Judgement) -> None:
    """Raise `NeedsFallback` if the stored rows are wrong for a reason that the verdict brings to light."""
    cursor, verdict = stored.inputs.plan.cursor, judgement.verdict
    if cursor is None or stored.inputs.plan.definition.is_partial:
        return
    is_first = verdict.corrects and not (cursor.verdict and cursor.verdict.corrects)
    is_newly_derived = verdict.is_derived and cursor.query is None
    if (is_newly_derived or (is_first and stored.has_one_result)) and stored.differ:
        text = f"the stored rows are wrong, as they were kept by the declaration alone. {verdict.text}"
        raise NeedsFallback(Cause.WRONG_FROM_MISFIT, text.removesuffix("."))
