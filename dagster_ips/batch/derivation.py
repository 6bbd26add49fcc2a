"""Derive the plan of an asset's query, and compare it with the one that built the target."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dagster_ips.batch import state_tables
from dagster_ips.batch.decision import Mode
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.inputs import Inputs
from dagster_ips.batch.query_reader import QueryReader
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.query.explanation import explanation
from dagster_ips.query.history_needs import needs_old_rows
from dagster_ips.query.operators import GroupedMap
from dagster_ips.query.parsing import engine
from dagster_ips.query.plan import DerivedPlan, derive_plan
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental
from dagster_ips.spark import session


@dataclass(frozen=True)
class Derivation:
    """What reading the query gave: a plan, or why there is none."""

    fingerprint: QueryFingerprint
    text: str
    """What `explain` prints."""
    plan: DerivedPlan | None = None
    failure: str = ""
    error: BaseException | None = None
    """What the function raised on placeholders, if that is the failure."""
    follows_schema: bool = False
    """The query has a new digest only for a schema change, which alters no old row."""

    @property
    def state_tables(self) -> dict[str, str]:
        """The table of each state stage."""
        stages = (stage.name for stage in self.plan.states) if self.plan else ()
        return dict(zip(stages, self.fingerprint.state_tables, strict=True))

    def require_usable(self, inputs: Inputs) -> None:
        """Raise `NeedsFallback` unless this batch can build on the stored rows, or needs none of them."""
        plan, recorded = inputs.plan, inputs.plan.cursor and inputs.plan.cursor.query
        if plan.definition.is_partial:
            self._require_no_old_rows(inputs)
        if plan.mode is Mode.FULL:
            return
        is_changed = recorded and recorded.differs_from(self.fingerprint) and not self.follows_schema
        if recorded and is_changed and not plan.definition.is_partial:
            raise NeedsFallback(Cause.DEFINITION_CHANGED, self._change_since(recorded, inputs))
        has_new_schema = any(source.has_new_schema for source in plan.sources)
        if self.plan is None and (inputs.has_changed_rows or plan.backfill or has_new_schema):
            raise NeedsFallback(Cause.QUERY_NOT_INCREMENTAL, self.failure)

    def _change_since(self, recorded: QueryFingerprint, inputs: Inputs) -> str:
        if recorded.code != self.fingerprint.code:
            return "the query changed"
        if any(source.has_new_schema for source in inputs.plan.sources):
            return "the query changed with a source's schema"
        return (
            "the query changed though its code did not. It holds a value that differs between runs, such as "
            "config, a setting or datetime.now(). For the time of loading, use current_timestamp()"
        )

    def need_of_old_rows(self, definition: Definition, *, has_rows_without_state: bool) -> str | None:
        """Why a partial target cannot be maintained by this plan, if it cannot."""
        cause = needs_old_rows(self.plan, definition.sources.keys()) if self.plan else self.failure
        if not cause and self.plan and self.plan.states and has_rows_without_state:
            return "the query's state tables would lack the rows that the target has already"
        return cause

    def _require_no_old_rows(self, inputs: Inputs) -> None:
        definition, target = inputs.plan.definition, inputs.plan.target
        is_first = inputs.plan.cursor is None and inputs.plan.mode is not Mode.FULL
        is_adopted = is_first and target and target.total(target.head, "total-records")
        if cause := self.need_of_old_rows(
            definition, has_rows_without_state=bool(definition.starts_late and is_adopted)
        ):
            raise StrategyError(
                f"{definition.table}: with start= or deletes='ignore' the sources cannot rebuild the target, "
                f"but {cause}. Nothing was written. Land the source whole in a table of its own and read "
                "that, or make the other tables lookups."
            )


def derive(queries: QueryReader) -> Derivation:
    """The plan for what the target holds: the function's result, as any declared strategy finishes it."""
    env, definition, cursor = queries.reader.env, queries.definition, queries.cursor
    fingerprint = QueryFingerprint(code=definition.code_digest or "", engine=engine(queries.reader.spark))
    try:
        if isinstance(queries.now, NotIncremental):
            raise queries.now
        query = queries.now.then(definition.strategy.as_query)
        plan = derive_plan(query)
    except NotIncremental as failure:
        why = queries.redacted(failure.reason.text)
        if session.is_connect(queries.reader.spark):
            why += ". Run `dagster-ips explain` on a local session, and declare the strategy that it names"
        return Derivation(
            fingerprint, f"Each batch is a full refresh: {why}.", failure=why, error=failure.__cause__
        )
    fingerprint = fingerprint.model_copy(update={"plan": query.digest, "shape": plan.shape})
    recorded = cursor.query if cursor else None
    before = _before_schema_change(queries, recorded, fingerprint) if recorded else None
    # An upgrade or a wider column may give the same stages other digests. They keep their tables.
    if recorded and (
        before.state_columns == plan.state_columns
        if before
        else recorded.shape == fingerprint.shape and not recorded.differs_from(fingerprint)
    ):
        names = recorded.state_tables
    else:
        names = [state_tables.table_name(env, definition, stage.name) for stage in plan.states]
    fingerprint = fingerprint.model_copy(update={"state_tables": names})
    found = Derivation(fingerprint, "", plan, follows_schema=before is not None)
    return replace(
        found, text=explanation(plan, queries.tables, found.state_tables, definition.lookups.keys())
    )


def _before_schema_change(
    queries: QueryReader, recorded: QueryFingerprint, now: QueryFingerprint
) -> DerivedPlan | None:
    """The recorded plan, if today's differs from it only by a schema change that alters no old row."""
    if recorded.plan in (None, now.plan) or not (queries.before and queries.is_proved_unaltered):
        return None
    try:
        query = queries.before.then(queries.definition.strategy.as_query)
        plan = derive_plan(query)
    except NotIncremental:
        return None
    is_edited = recorded.differs_from(now.model_copy(update={"plan": query.digest}))
    sees_all_columns = any(isinstance(node, GroupedMap) for node in plan.root.walk())
    return None if is_edited or sees_all_columns or len(plan.states) != len(recorded.state_tables) else plan
