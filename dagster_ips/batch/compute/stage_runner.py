"""Analyse a batch under a derived plan: work out the edit of each of its stages. Nothing is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compute.query_tables import EditedTable, SourceTable, UnchangedTable, rows_to_net
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.state import state_tables
from dagster_ips.batch.state.state_tables import StateEdit
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.cost import COMPUTE, Estimate
from dagster_ips.engine.strategies.auto import Auto, WholeQuery
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.stage import STALE_LOOKUP, StageEdit
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.lake import redact
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm import java_errors
from dagster_ips.jvm.catalyst import column_names
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.plan.stages import Method, Stage
from dagster_ips.query.read.repeatability import has_unrepeatable_function
from dagster_ips.query.replay.evaluation import Evaluation, Table
from dagster_ips.reasons import BrokenInvariant, Cause, NeedsFallback, Reason
from dagster_ips.spark import session
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.keys import KeySet
from dagster_ips.spark.rows import conform, materialize
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.target import Target

_BUGS = (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class _Derived(WholeQuery):
    """One batch's stages, as the strategy that a full refresh, a backfill or an increment asks for rows."""

    stages: StageRunner
    keys: Sequence[str]

    @property
    def row_keys(self) -> Sequence[str]:
        return self.keys

    def increment(self, batch: Batch) -> Edit:
        return self.stages.increment()

    def whole(self, batch: Batch) -> DataFrame:
        replayed = self.stages.whole()
        return super().whole(batch) if replayed is None else replayed


class StageRunner:
    """Runs the stages of a derived plan, in order. A later stage sees the edits of the earlier ones."""

    def __init__(
        self,
        inputs: Inputs,
        batch: Batch,
        plan: DerivedPlan,
        names: Mapping[str, str],
        *,
        rebuilds_state: bool = False,
    ) -> None:
        """`names` has the table of each state stage. `rebuilds_state` has those computed from the sources."""
        self._rebuilds_state = rebuilds_state
        self._inputs, self._batch, self._plan = inputs, batch, plan
        self._definition, self._cursor = inputs.plan.definition, inputs.plan.cursor
        self._names = names
        self.state_edits: list[StateEdit] = []
        self._state_keys: dict[str, tuple[Sequence[int], KeySet]] = {}
        self.estimate_text: str | None = None
        self._changed = {source.name for source in inputs.sources if source.changed_size}

    @cached_property
    def _may_rewrite(self) -> bool:
        """Whether computing every row again would change none but those of the batch.

        Only then may cost decide how many rows are computed. Otherwise a rebuild would lose rows or columns
        that others wrote, apply a changed lookup to old rows, or give them new load times and random values.
        """
        target = self._inputs.plan.target
        stored = {name.lower() for name in schema.columns(target.fields)} if target else set()
        return (
            self._inputs.is_exact
            and stored <= {name.lower() for name in self._plan.output.columns}
            and not (
                self._definition.is_partial or self._batch.has_changed_lookup or self._plan.root.volatile
            )
        )

    @cached_property
    def _estimate(self) -> Estimate:
        inputs, strategy, tuning = self._inputs, self._definition.strategy, self._batch.tuning
        sizes = [s.table.total(s.span.to_snapshot, "total-records") for s in inputs.sources]
        sizes += [table.total(table.head, "total-records") for table in inputs.lookup_tables.values()]
        is_free = self._definition.fallback != "fail" and self._may_rewrite
        return Estimate(
            source_rows=sum(sizes),
            stored_rows=self._batch.target.row_count,
            may_choose_full=is_free and strategy != Auto("incremental"),
            slack=COMPUTE * tuning.small_batch_rows,
        )

    @cached_property
    def _tables(self) -> dict[str, Table]:
        inputs, tuning = self._inputs, self._batch.tuning
        tables: dict[str, Table] = {s.name: SourceTable(s, tuning, self._estimate) for s in inputs.sources}
        for name, rows in inputs.lookups.items():
            at = inputs.lookup_positions[name].snapshot
            tables[name] = UnchangedTable(inputs.lookup_tables[name], at, rows, tuning)
        return tables

    @cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self._tables, self._batch.tuning, is_small_batch=self._batch.is_small)

    def _stage_edit(self, stage: Stage, table: TableState | None = None) -> StageEdit:
        # What is computed from state tables alone can always be computed again.
        read, batch = stage.root.tables, self._batch
        is_partial = batch.is_partial and not read.isdisjoint(self._definition.sources)
        has_changed_lookup = batch.has_changed_lookup and not read.isdisjoint(self._definition.lookups)
        is_exact = self._inputs.is_exact and not (is_partial or has_changed_lookup)
        batch = replace(
            batch, is_partial=is_partial, has_changed_lookup=has_changed_lookup, is_exact=is_exact
        )
        if stage is self._plan.target:
            names, to_stored = self._plan.output.columns, batch.query.conformed
            return StageEdit(
                stage,
                self._evaluation,
                batch,
                names,
                to_stored,
                self._may_rewrite,
                is_target=True,
                state_keys=self._state_keys,
            )
        batch = replace(batch, target=Target(self._inputs.env.lake, table, self._inputs.reader.at))
        columns = _state_columns(stage)
        to_columns = partial(conform, schema=columns)
        return StageEdit(stage, self._evaluation, batch, columns.names, to_columns, self._may_rewrite)

    def _stored_states(self) -> Mapping[str, TableState | None]:
        """By stage. They are `None` only in the first batch of an asset that starts late."""
        if self._cursor is None:
            return dict.fromkeys(self._names)
        lake, recorded, found = self._inputs.env.lake, self._cursor.states, {}
        for stage, name in self._names.items():
            found[stage] = table = state_tables.at_position(lake, name, recorded.get(name))
            if table is None:
                what = "is lost" if name in recorded else "is new to the query"
                raise NeedsFallback(Cause.STATE_LOST, f"the state table {name} {what}")
            self._estimate.stored_rows += table.total(table.head, "total-records")
        return found

    def _add_state(self, stage: Stage, table: TableState | None, edit: Edit) -> None:
        columns, reader = _state_columns(stage), self._inputs.reader
        if edit.add is not None and not edit.is_materialized:  # Later stages must see the very rows stored.
            edit = replace(edit, add=materialize(edit.add), is_materialized=True)
        rows = reader.at(table, table.head) if table else self._evaluation.no_rows(stage.root)
        stored = table, table.head if table else None, conform(rows, columns), self._batch.tuning
        self._tables[stage.name] = UnchangedTable(*stored) if edit.is_empty else EditedTable(*stored, edit)
        self._changed |= set() if edit.is_empty else {stage.name}
        if edit.keys:
            self._state_keys[stage.name] = list(stage.keys), edit.keys
        if table is None:
            edit = replace(edit, add=stored[2] if edit.add is None else edit.add, replaces_all=True)
        self.state_edits.append(StateEdit(self._names[stage.name], columns, edit, table))

    def as_strategy(self) -> Strategy:
        target, names = self._plan.target, self._plan.output.columns
        keys = [names[i] for i in target.keys] if target.method in (Method.MERGE, Method.LATEST) else []
        return _Derived(self._definition.strategy, self, keys)

    def whole(self) -> DataFrame | None:
        """All the target's rows from the stages, or `None` if the function itself is to give them."""
        if not self._plan.must_replay:
            return None
        self._estimate.may_choose_full = False
        if self._inputs.plan.mode is not Mode.FULL:
            return self._from_stored_states()
        try:
            self._build_states()
            return self._stage_edit(self._plan.target).whole()
        except Exception as error:
            reason = self._explain_failure(error)
        self._batch.warnings.append(
            f"{reason.text}. The function itself gave the rows of this full refresh, and no state table was "
            "written, so the next batch may be a full refresh too."
        )
        self.state_edits.clear()
        return None

    def _build_states(self) -> None:
        for stage in self._plan.states:
            # Computed once: the target must come from the very rows that are stored.
            rows = materialize(self._stage_edit(stage).whole(), eager=True)
            self._add_state(stage, None, Edit(add=rows))

    def _from_stored_states(self) -> DataFrame:
        fills_from_state = self._plan.states and self._inputs.plan.backfill
        if fills_from_state and self._batch.has_changed_lookup:
            raise NeedsFallback(Cause.LOOKUP_CHANGED, "a lookup has changed, so the state tables are stale")
        if fills_from_state and self._definition.is_partial:
            raise NeedsFallback(Cause.STATE_LOST, "a backfill cannot add older rows to the state tables")
        self.state_edits.clear()
        states = self._stored_states()
        for stage in self._plan.states:
            self._add_state(stage, states[stage.name], Edit())
        return self._stage_edit(self._plan.target).whole()

    @property
    def _stores_lookup_rows(self) -> bool:
        """Whether a state table comes from lookups alone. No batch would ever bring it up to date."""
        lookups = self._definition.lookups.keys()
        return any(stage.root.tables and stage.root.tables <= lookups for stage in self._plan.states)

    def increment(self) -> Edit:
        sources = self._inputs.sources
        if self._batch.has_changed_lookup and not all(
            s.files.is_append_only or s.span.definition.ignores_deletes for s in sources if s.changed_size
        ):
            raise NeedsFallback(Cause.LOOKUP_CHANGED, STALE_LOOKUP)
        if self._batch.has_changed_lookup and self._stores_lookup_rows:
            raise NeedsFallback(
                Cause.LOOKUP_CHANGED, "a lookup has changed, and a state table holds its rows"
            )
        # A declared strategy has kept the target right so far, and left no state.
        lacks_state = self._rebuilds_state or not self._inputs.plan.is_derived
        takes_over = self._plan.states and self._cursor and lacks_state
        states = {} if takes_over else self._stored_states()
        try:
            if takes_over:
                self._estimate.may_choose_full = False
                self._build_states()
                self.estimate_text = "the state tables were computed from the whole sources, this once"
                return self._stage_edit(self._plan.target).replace_all()
            for source in sources:  # Before any job, whose cost a full refresh would come on top of.
                if source.name in self._plan.root.tables:
                    self._estimate.net(rows_to_net(source))
            for stage in self._plan.states:
                self._add_state(stage, states[stage.name], self._increment(stage, states[stage.name]))
            edit = self._increment(self._plan.target)
        except Exception as error:
            reason = self._explain_failure(error)
            raise NeedsFallback(reason.cause, reason.text) from None
        self.estimate_text = self._estimate.text
        return edit

    def _explain_failure(self, error: Exception) -> Reason:
        """Why the stages failed. Raises the error again if the function would not do any better."""
        cause = redact(session.explain(error), self._inputs.env.lake.secrets)
        is_bug = isinstance(error, _BUGS) and not session.is_from_spark(error)
        if is_bug or java_errors.is_from_plan(error):
            error = BrokenInvariant(f"its own plan failed with {type(error).__name__} ({cause})")
        if isinstance(error, BrokenInvariant):
            return Reason(Cause.LIBRARY_FAULT, self._fault_report(error))
        if not java_errors.is_from_data(error):
            raise error
        # A key's expression may fail on rows that the query filters out. The function decides.
        text = f"the incremental plan failed on rows that the query may not meet ({cause})"
        return Reason(Cause.QUERY_NOT_INCREMENTAL, text)

    def _fault_report(self, error: BrokenInvariant) -> str:
        text = (
            f"dagster-ips found a fault in itself: {error}. Nothing from the incremental plan was published. "
            "Please report this message, with the output of `dagster-ips explain`, the sources' schemas, and "
            "your versions of dagster-ips and Spark"
        )
        if has_unrepeatable_function(self._plan.root):
            text += ". First check that no UDF or encryption in a key or a filter gives random results"
        return text

    def _increment(self, stage: Stage, table: TableState | None = None) -> Edit:
        is_first = self._cursor is None
        return self._stage_edit(stage, table).increment(
            is_first or not stage.root.tables.isdisjoint(self._changed)
        )


def _state_columns(stage: Stage) -> T.StructType:
    names = column_names(len(stage.root.output))
    fields = [T.StructField(name, column.type) for name, column in zip(names, stage.root.output, strict=True)]
    return stored_schema(T.StructType(fields), {})
