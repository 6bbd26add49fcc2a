"""Derive the plan of an asset's query, and compare it with the one that built the target."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pyspark.sql import types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.edits import FunctionChange, find_change, fingerprint
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.decision import Mode, lossy_rebuild
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.plan.derived_plan import DerivedPlan, derive_plan
from dagster_ips.query.plan.explanation import explanation
from dagster_ips.query.plan.history_needs import needs_old_rows
from dagster_ips.query.plan.stages import Stage
from dagster_ips.query.read.operators import GroupedMap
from dagster_ips.query.read.volatility import volatile_columns
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental
from dagster_ips.spark import session
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.types import spark_schema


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
    change: FunctionChange | None = None
    """How the query differs from the derived plan that the cursor records."""
    lacks_state: bool = False
    """The stored rows can stay, but the cursor's state tables do not fit the plan's stages."""

    @property
    def state_tables(self) -> dict[str, str]:
        """The table of each state stage."""
        stages = (stage.name for stage in self.plan.states) if self.plan else ()
        return dict(zip(stages, self.fingerprint.state_tables, strict=True))

    def require_usable(self, inputs: Inputs) -> None:
        """Raise `NeedsFallback` unless this batch can build on the stored rows, or needs none of them."""
        plan, target = inputs.plan, inputs.plan.target
        is_first = plan.cursor is None and plan.mode is not Mode.FULL
        is_adopted = is_first and target and target.total(target.head, "total-records")
        if refusal := self.refusal(plan.definition, is_adopted=bool(is_adopted)):
            raise StrategyError(refusal)
        if plan.mode is Mode.FULL:
            return
        if self.lacks_state and plan.definition.is_partial:
            raise FallbackError(
                f"{plan.definition.table}: the query now needs other state tables, which the sources cannot "
                "fill with the rows that the target has. Nothing was changed. Undo the edit, or write the "
                f"new query to a new table. {lossy_rebuild(plan.definition)}"
            )
        has_new_schema = any(source.has_new_schema for source in plan.sources)
        if self.plan is None and (inputs.has_changed_rows or plan.backfill or has_new_schema):
            raise NeedsFallback(Cause.QUERY_NOT_INCREMENTAL, self.failure)

    def need_of_old_rows(self, definition: Definition, *, has_rows_without_state: bool) -> str | None:
        """Why a partial target cannot be maintained by this plan, if it cannot."""
        cause = needs_old_rows(self.plan, definition.sources.keys()) if self.plan else self.failure
        if not cause and self.plan and self.plan.states and has_rows_without_state:
            return "the query's state tables would lack the rows that the target has already"
        return cause

    def refusal(self, definition: Definition, *, is_adopted: bool) -> str | None:
        """The error with which a run refuses this plan for a partial target, if it does."""
        has_rows_without_state = definition.starts_late and is_adopted
        cause = definition.is_partial and self.need_of_old_rows(
            definition, has_rows_without_state=has_rows_without_state
        )
        if not cause:
            return None
        return (
            f"{definition.table}: with start= or deletes='ignore' the sources cannot rebuild the target, but "
            f"{cause}. Nothing was written. Land the source whole in a table of its own and read that, or "
            "make the other tables lookups."
        )


def derive(queries: QueryReader) -> Derivation:
    """The plan for what the target holds: the function's result, as any declared strategy finishes it."""
    definition, recorded = queries.definition, queries.cursor.query if queries.cursor else None
    try:
        if isinstance(queries.now, NotIncremental):
            raise queries.now
        query = queries.now.then(definition.strategy.as_query)
        plan = derive_plan(query)
    except NotIncremental as failure:
        why, now = queries.redacted(failure.reason.text), fingerprint(queries)
        if session.is_connect(queries.reader.spark):
            why += ". Run `dagster-ips explain` on a local session, and declare the strategy that it names"
        change = find_change(queries, recorded, now, lambda: False) if recorded else None
        text = f"Each batch is a full refresh: {why}."
        return Derivation(now, text, failure=why, error=failure.__cause__, change=change)
    now = fingerprint(queries, query.digest).model_copy(
        update={
            "shape": plan.shape,
            "state_tables": [
                state_tables.table_name(queries.reader.env, definition, s.name) for s in plan.states
            ],
            "stages": [stage.name for stage in plan.states],
            "state_columns": [_column_roles(stage) for stage in plan.states],
            "volatile_columns": volatile_columns(query.root, query.output.columns),
        }
    )
    found = _since(queries, recorded, now, plan) if recorded else Derivation(now, "", plan)
    return replace(
        found, text=explanation(plan, queries.tables, found.state_tables, definition.lookups.keys())
    )


def _since(
    queries: QueryReader, recorded: QueryFingerprint, now: QueryFingerprint, plan: DerivedPlan
) -> Derivation:
    """Compare with the recorded plan, whose state tables are kept wherever they still fit."""
    is_partial, states = queries.definition.is_partial, queries.cursor.states if queries.cursor else {}
    names = recorded.state_tables or [name for name, at in states.items() if not at.role]
    before = _before_schema_change(queries, recorded, now)
    change = find_change(queries, recorded, now, lambda: before is not None)
    is_comparable = (recorded.engine, recorded.settings) == (now.engine, now.settings)
    is_edited = change.is_certain if change else recorded.is_accepted and is_comparable and not before
    if len(names) != len(plan.states):
        fits = False
    elif recorded.stages == now.stages:
        fits = True
    elif before:
        fits = before.state_columns == plan.state_columns
    elif is_partial:  # An edit applies to later batches, so it goes on with the stored partial results.
        fits = _have_same_roles(recorded, now) and all(
            _has_columns(queries, *each) for each in zip(names, plan.states, strict=True)
        )
    else:  # An upgrade may give the same stages other digests.
        fits = recorded.shape in (None, now.shape) and not is_edited
    return Derivation(
        now.model_copy(update={"state_tables": names}) if fits else now,
        "",
        plan,
        follows_schema=before is not None,
        change=change,
        lacks_state=bool(plan.states) and not fits and (is_partial or not is_edited),
    )


def _before_schema_change(
    queries: QueryReader, recorded: QueryFingerprint, now: QueryFingerprint
) -> DerivedPlan | None:
    """The recorded plan, if today's differs from it only by a schema change that alters no old row."""
    if recorded.plan in (None, now.plan) or (queries.old_schemas and not queries.is_proved_unaltered):
        return None
    lookups = queries.cursor.lookups if queries.cursor else {}
    if any(
        at.schema_digest != queries.tables[n].schema_digest
        for n, at in lookups.items()
        if n in queries.tables
    ):
        return None
    if (query := queries.as_recorded(recorded.schemas)) is None:
        return None
    try:
        query = query.then(queries.definition.strategy.as_query)
        plan = derive_plan(query)
    except NotIncremental:
        return None
    sees_new_columns = queries.old_schemas and any(isinstance(node, GroupedMap) for node in plan.root.walk())
    return plan if query.digest == recorded.plan and not sees_new_columns else None


def _column_roles(stage: Stage) -> list[str]:
    """For each column of a state table: how it is combined, a colon, and a digest of its input's names."""
    names = {column.id: column.name.lower() for column in stage.input.output}
    roles = []
    for i, column in enumerate(stage.root.output):
        if measure := stage.measures.get(i):
            used = sorted(names.get(each, "") for each in measure.argument.references)
            roles.append(f"{measure.role}:{digest(used)[:8]}")
        else:
            roles.append(f"{'key' if i in stage.keys else 'value'}:{digest(column.name.lower())[:8]}")
    return roles


def _have_same_roles(recorded: QueryFingerprint, now: QueryFingerprint) -> bool:
    """False if a column is now combined in another way, or holds what another column held."""
    for old, new in zip(recorded.state_columns, now.state_columns, strict=False):
        for was, role in zip(old, new, strict=False):
            if was != role and (role in old or was.partition(":")[0] != role.partition(":")[0]):
                return False
    return True


def _has_columns(queries: QueryReader, name: str, stage: Stage) -> bool:
    """True also for a table that is lost, which the batch then reports."""
    table = queries.reader.env.lake.find(name)
    wanted = T.StructType([T.StructField(f"c{i}", column.type) for i, column in enumerate(stage.root.output)])
    return (
        table is None or spark_schema(table.schema).simpleString() == stored_schema(wanted, {}).simpleString()
    )
