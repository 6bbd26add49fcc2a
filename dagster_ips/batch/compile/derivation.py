"""Choose how an asset's target is maintained, and compare its query with the one that built the target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from pyspark.sql import types as T

from dagster_ips.batch import migrations
from dagster_ips.batch.compile.edits import FunctionChange, find_change, fingerprint
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.frozen.planning import builds_on_frozen_rows, with_filter_on_top
from dagster_ips.batch.state import state_tables
from dagster_ips.engine.planning import TargetRows, derive_plan
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.explanation import explanation
from dagster_ips.query.plan.history_needs import needs_old_rows
from dagster_ips.query.plan.stages import Stage
from dagster_ips.query.read.literals import with_stamps
from dagster_ips.query.read.operators import GroupedMap
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.reasons import NeverIncremental, NotIncremental
from dagster_ips.spark import session
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.types import spark_schema


@dataclass(frozen=True)
class Derivation:
    """How the target is maintained: by a derived plan, by its trusted strategy, or by full refreshes."""

    fingerprint: QueryFingerprint
    """The query's fingerprint, to store in the next cursor."""
    plan: DerivedPlan | None = None
    failure: NotIncremental | None = None
    """Why there is no plan."""
    change: FunctionChange | None = None
    """How the function differs from the one that wrote the stored rows, if it may."""
    lacks_state: bool = False
    """The stored rows can stay, but the cursor's state tables do not fit the plan's stages."""
    lacks_own_state: bool = False
    """The strategy's own state table is missing, and the plan can compute it."""
    new_state_tables: Set[str] = frozenset()
    """State tables that the cursor lacks, and that the batch computes from the other state tables."""
    refusal: str | None = None
    """The error for a partial target that cannot be maintained."""

    @property
    def is_trusted(self) -> bool:
        return self.fingerprint.by_declaration

    @property
    def state_tables(self) -> dict[str, str]:
        """The table of each state stage."""
        return dict(zip(self.fingerprint.stages, self.fingerprint.state_tables, strict=True))

    def explain(self, queries: QueryReader, advice: Sequence[str] = ()) -> str:
        """What `dagster-ips explain` prints. `advice` comes from the scans of a batch."""
        definition = queries.definition
        declared = definition.strategy.describe() if queries.is_declared else None
        if self.plan:
            lookups, small = definition.lookups.keys(), queries.reader.env.tuning.small_table_rows
            return explanation(self.plan, queries.tables, self.state_tables, lookups, declared, advice, small)
        if self.is_trusted:
            return f"{declared} calls the function on parts of the sources."
        return f"Each batch is a full refresh: {self.why_full(queries)}."

    def why_full(self, queries: QueryReader) -> str:
        text = queries.redacted(str(self.failure))
        if session.is_connect(queries.reader.spark):
            text += ". Run `dagster-ips explain` on a local session, and declare the strategy that it names"
        return text


def derive(
    queries: QueryReader,
    *,
    is_full: bool = False,
    is_exact: bool = True,
    is_adopted: bool = False,
    differs_by_design: Callable[[], bool] = lambda: False,
) -> Derivation:
    """Derive a plan wherever the query can be read. Only otherwise is a declared strategy trusted.

    Args:
        queries: Reads the query.
        is_full: Whether the batch replaces all the stored rows.
        is_exact: Whether the stored rows are known to be what the function gives with today's lookups.
        is_adopted: Whether the target has rows, and no cursor yet.
        differs_by_design: Tells whether the stored rows may differ from the function's result on purpose.
    """
    definition, now = queries.definition, fingerprint(queries)
    recorded = None if is_full else queries.recorded
    must_stay = definition.is_partial or bool(recorded and recorded.keeps_stored_rows)
    rows = TargetRows.EXACT if is_exact or is_full else TargetRows.MAY_DIFFER
    found = _derive(queries, now, TargetRows.MUST_STAY if must_stay else rows)
    if recorded and queries.is_declared:
        depends_on_moment = recorded.depends_on_moment or _depends_on_moment(queries, found)
        if depends_on_moment and definition.strategy.recomputed_by and not must_stay:
            found = _derive(queries, now, TargetRows.MAY_DIFFER)
        # New state tables are computed from the sources, and the target is then made to agree with them.
        if found.plan and found.fingerprint.state_tables not in ([], recorded.state_tables):
            must_stay = bool(
                must_stay or recorded.is_accepted or found.plan.root.volatile or differs_by_design()
            )
            if must_stay:
                found = _without_new_state(queries, now, recorded) or found
        lasting = {
            "keeps_stored_rows": must_stay and not definition.is_partial,
            "depends_on_moment": depends_on_moment,
        }
        found = replace(found, fingerprint=found.fingerprint.model_copy(update=lasting))
    if recorded and not (is_exact or definition.is_partial) and _has_earlier_rows(recorded, now):
        found = replace(found, fingerprint=found.fingerprint.model_copy(update={"has_earlier_rows": True}))
    if definition.is_partial and (cause := _need_of_old_rows(queries, found, is_adopted=is_adopted)):
        if recorded and recorded.by_declaration and (found.plan or _is_same_code(recorded, now)):
            return _without_plan(
                queries, now, NotIncremental(f"the sources cannot rebuild the target, and {cause}")
            )
        return replace(found, refusal=_refusal(queries, cause))
    return found


def _has_earlier_rows(recorded: QueryFingerprint, now: QueryFingerprint) -> bool:
    is_same_query = now.plan is not None and now.plan == recorded.plan
    return recorded.has_earlier_rows or (recorded.is_accepted and not is_same_query)


def _without_new_state(
    queries: QueryReader, now: QueryFingerprint, recorded: QueryFingerprint
) -> Derivation | None:
    """A way to maintain the target that builds no state table, if there is a safe one."""
    if (
        queries.definition.strategy.recomputed_by
        and (found := _derive(queries, now, TargetRows.MUST_STAY)).plan
    ):
        return found
    if not recorded.by_declaration:
        return None
    why = "the derived plan needs state tables, which only a full refresh can add to this target"
    return _without_plan(queries, now, NotIncremental(why))


def _is_same_code(recorded: QueryFingerprint, now: QueryFingerprint) -> bool:
    return bool(recorded.engine) and recorded.has_code(now.code) and not recorded.is_accepted


def _derive(queries: QueryReader, now: QueryFingerprint, rows: TargetRows) -> Derivation:
    def plan_of(query: ParsedQuery, lookups: Set[str] = queries.definition.lookups.keys()) -> DerivedPlan:
        definition = queries.definition
        definition.strategy.check(definition.table, query.output)
        stamps = [query.columns[n.lower()].id for n in now.volatile_columns if n.lower() in query.columns]
        query = replace(query, root=with_stamps(query.root, stamps))
        plan = derive_plan(query, definition.strategy, lookups, rows)
        if definition.frozen and builds_on_frozen_rows(plan, definition.frozen):
            plan = derive_plan(with_filter_on_top(query), definition.strategy, lookups, rows)
        return plan

    query = queries.now
    try:
        if isinstance(query, NotIncremental):
            raise query
        plan = queries.plans[rows] = queries.plans.get(rows) or plan_of(query)
    except NotIncremental as failure:
        if _was_always_rebuilt(queries, now):
            return _without_plan(queries, now, NeverIncremental(failure.why))
        return _without_plan(queries, now, failure)
    env = queries.reader.env
    stages = {
        "shape": plan.shape,
        "state_tables": [
            state_tables.table_name(env, queries.definition, stage.name) for stage in plan.states
        ],
        "stages": [stage.name for stage in plan.states],
        "state_columns": [_column_roles(stage) for stage in plan.states],
    }
    now, recorded = now.model_copy(update=stages), queries.recorded
    if recorded is None:
        return Derivation(now, plan)
    before = _before_schema_change(queries, recorded, now, plan_of)
    stored = {}
    if queries.definition.is_partial:
        stored = migrations.unrecorded_stages(recorded, lambda: plan_of(query, frozenset()))
    return _since(queries, recorded, now, plan, before, stored)


def _was_always_rebuilt(queries: QueryReader, now: QueryFingerprint) -> bool:
    """Whether an earlier batch found that the same declaration cannot be trusted with the same function."""
    recorded, cursor = queries.recorded, queries.cursor
    if not (queries.is_declared and recorded and cursor) or recorded.by_declaration or recorded.shape:
        return False
    return _is_same_code(recorded, now) and not any(
        cursor.definition.differences(queries.definition.fingerprint(None))
    )


def _without_plan(queries: QueryReader, now: QueryFingerprint, failure: NotIncremental) -> Derivation:
    recorded, change = queries.recorded, None
    if queries.is_declared and not isinstance(failure, NeverIncremental):
        doubt = queries.redacted(failure.why.partition(". ")[0])
        now = now.model_copy(update={"by_declaration": True, "doubt": doubt})
    if recorded:
        change = find_change(queries, recorded, now, lambda: _declaration_follows_schema(queries, recorded))
    loses_state = bool(recorded and recorded.state_tables and now.by_declaration)
    return Derivation(now, failure=failure, change=change, lacks_state=loses_state)


def _declaration_follows_schema(queries: QueryReader, recorded: QueryFingerprint) -> bool:
    """Whether, under a declared strategy, the query's digest changed only because a schema changed."""
    return queries.is_declared and queries.digest(queries.as_recorded(recorded.schemas)) == recorded.plan


def _depends_on_moment(queries: QueryReader, found: Derivation) -> bool:
    if not found.change:
        return False
    plan = found.fingerprint.plan
    return found.change.is_momentary or (
        plan is not None and queries.digest(queries.again) not in (None, plan)
    )


def _need_of_old_rows(queries: QueryReader, found: Derivation, *, is_adopted: bool) -> str | None:
    """Why a partial target cannot be maintained in this way, if it cannot."""
    definition = queries.definition
    if found.plan is None:
        return None if found.is_trusted else found.why_full(queries)
    if definition.strategy.recomputed_by:  # It declares that the sources still hold the changed keys whole.
        return None
    if cause := needs_old_rows(found.plan, definition.sources.keys()):
        return cause
    if found.plan.states and is_adopted:
        return "the query's state tables would lack the rows that the target has already"
    return None


def _refusal(queries: QueryReader, cause: str) -> str:
    definition = queries.definition
    remedies = ["Keep all the source's rows in a table of their own and read that"]
    if len(definition.sources) > 1:
        remedies.append("make the other tables lookups")
    if not (definition.ignores_deletes or definition.strategy.recomputed_by):
        remedies.append("declare RecomputeKeys or RecomputeRange")
    text = (
        f"{definition.table}: with start= or deletes='ignore' the sources cannot rebuild the target, but "
        f"{cause}. Nothing was written. {', or '.join(remedies)}."
    )
    if queries.is_declared and definition.strategy.takes_one_source:
        text += " To have the strategy trusted, take the source as Changes and use its `added` rows."
    return text


def _since(
    queries: QueryReader,
    recorded: QueryFingerprint,
    now: QueryFingerprint,
    plan: DerivedPlan,
    before: DerivedPlan | None,
    stored: Mapping[str, str],
) -> Derivation:
    """Compare with the recorded plan, whose state tables are kept wherever they still fit.

    `stored` has those tables by stage, if the same query may have been cut into other stages.
    """
    is_partial, names = queries.definition.is_partial, recorded.state_tables
    change = find_change(
        queries, recorded, now, lambda: before is not None or _declaration_follows_schema(queries, recorded)
    )
    if recorded.doubt and not (change or recorded.is_accepted):
        change = FunctionChange("the declared strategy was trusted so far")
    is_comparable = (recorded.engine, recorded.settings) == (now.engine, now.settings)
    is_edited = change.is_certain if change else recorded.is_accepted and is_comparable and not before
    if stored and _can_fill_states(queries, plan, stored):
        fits = True
        names = [stored.get(stage, new) for stage, new in zip(now.stages, now.state_tables, strict=True)]
    elif len(names) != len(plan.states):
        fits = False
    elif recorded.stages == now.stages:
        fits = True
    elif before:
        fits = before.state_columns == plan.state_columns
    elif is_partial:  # An edit applies to later batches, so it goes on with the stored partial results.
        fits = _have_same_roles(recorded, now) and all(
            _has_columns(queries, *each) for each in zip(names, plan.states, strict=True)
        )
    else:  # An upgrade or a stamp may give the same stages other digests.
        fits = recorded.shape in (None, now.shape) and not is_edited
    lacks_state = bool(plan.states) and not fits and (is_partial or recorded.skips_state or not is_edited)
    if recorded.lacks_own_state:  # The stages' tables stay only if they give the query's whole result.
        lacks_state = not (fits and plan.target.root.tables.isdisjoint(queries.definition.sources))
    return Derivation(
        now.model_copy(update={"state_tables": names}) if fits else now,
        plan,
        change=change,
        lacks_state=lacks_state,
        lacks_own_state=recorded.lacks_own_state,
        new_state_tables={*names} - {*recorded.state_tables},
    )


def _can_fill_states(queries: QueryReader, plan: DerivedPlan, stored: Mapping[str, str]) -> bool:
    """Whether each state stage has a stored table that fits, or else reads no source."""
    return all(
        _has_columns(queries, stored[stage.name], stage)
        if stage.name in stored
        else stage.root.tables.isdisjoint(queries.definition.sources)
        for stage in plan.states
    )


def _before_schema_change(
    queries: QueryReader,
    recorded: QueryFingerprint,
    now: QueryFingerprint,
    plan_of: Callable[[ParsedQuery], DerivedPlan],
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
    query = queries.as_recorded(recorded.schemas)
    if query is None or queries.digest(query) != recorded.plan:
        return None
    try:
        plan = plan_of(query)
    except NotIncremental:
        return None
    sees_new_columns = queries.old_schemas and any(isinstance(node, GroupedMap) for node in plan.root.walk())
    return None if sees_new_columns else plan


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
    """Whether the state table has the stage's columns. True for a lost table, which is reported later."""
    table = queries.reader.env.lake.find(name)
    wanted = T.StructType([T.StructField(f"c{i}", column.type) for i, column in enumerate(stage.root.output)])
    return (
        table is None or spark_schema(table.schema).simpleString() == stored_schema(wanted, {}).simpleString()
    )
