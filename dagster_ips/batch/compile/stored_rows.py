"""Show that the stored rows are still the function's result, by reading rows where digests cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.edits import FunctionChange
from dagster_ips.batch.compile.observed_call import Observation, observe
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG
from dagster_ips.batch.decide.pending import outside_writes
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.strategies.auto import WholeQuery
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.query.query import Scope, require_frame
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.read.volatility import volatile_columns
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import session, sql
from dagster_ips.spark.comparison import compare
from dagster_ips.spark.rows import conform
from dagster_ips.spark.types import comparable, is_float, parts


@dataclass(frozen=True)
class StoredRows:
    """Checks of the rows that an incremental batch builds on. A comparison reads the whole sources once."""

    inputs: Inputs
    queries: QueryReader
    make_batch: Callable[[Inputs], Batch]
    is_derived: bool
    depends_on_moment: bool = False

    def require_unchanged(self, change: FunctionChange) -> bool:
        """Raise `NeedsFallback` unless the stored rows can stay. Returns whether they were compared."""
        plan = self.inputs.plan
        table = plan.definition.table
        if change.is_momentary:
            self.inputs.env.log.info(f"{table}: {change.text}, so the new query applies to new rows only.")
            return False
        if plan.definition.is_partial:
            return self._apply_to_later_batches(change, "the sources cannot rebuild the target")
        if not self.is_derived and self._observed.reads_target:
            return self._apply_to_later_batches(change, "the function reads its own target")
        if change.is_certain and not self.depends_on_moment:
            if not self.is_derived and isinstance(query := self.queries.now, ParsedQuery):
                self.make_batch(self.inputs).query.conformed(query.output)  # Names any changed column.
            raise NeedsFallback(Cause.DEFINITION_CHANGED, change.text)
        if self._is_plain_upgrade and (self._known_difference or self._may_have_unrecorded_difference):
            return self._vouches_for_lookups()
        if not self.is_derived and self.queries.may_read_own_target(self._output):
            return self._apply_to_later_batches(change, "the function reads its own target")
        self.inputs.env.log.info(f"{table}: comparing the stored rows, as {change.text}.")
        if not self.differ:
            return True
        text = f"{change.text}, and the stored rows differ from the function's result"
        if why := self._known_difference:
            raise FallbackError(
                f"{table}: {text}. They may differ only because {why}, and a rebuild would erase them, so "
                "nothing was changed. To keep the stored rows, run "
                f"`dagster-ips reset {plan.definition.owner} --to current`. To rebuild the target, use the "
                f"run tag {FULL_REFRESH_TAG}=true."
            )
        raise NeedsFallback(Cause.DEFINITION_CHANGED, text)

    def _apply_to_later_batches(self, change: FunctionChange, why: str) -> bool:
        table = self.inputs.plan.definition.table
        self.inputs.env.log.warning(f"{table}: {change.text}. The stored rows stay as they are, as {why}.")
        return False

    @cached_property
    def _observed(self) -> Observation:
        return observe(self.inputs, self.queries.function)

    @property
    def has_one_result(self) -> bool:
        """Whether the function's result depends on its tables alone, as far as is known."""
        return not (self.depends_on_moment or self._observed.reads_target)

    @property
    def _is_plain_upgrade(self) -> bool:
        """Whether an older release wrote the cursor, and all that it recorded of the function is the same."""
        cursor, definition = self.inputs.plan.cursor, self.inputs.plan.definition
        if cursor is None or cursor.is_mixed:
            return False
        recorded = cursor.function
        return recorded is None or (
            not recorded.settings
            and recorded.has_code(definition.code_digest or "")
            and not recorded.has_other_config(definition.config_digest)
        )

    @cached_property
    def _known_difference(self) -> str | None:
        """Why the stored rows may differ from the function's result by design, so as to prove no edit."""
        plan = self.inputs.plan
        for name, at in plan.cursor.lookups.items() if plan.cursor else ():
            if table := self.inputs.lookup_tables.get(name):
                is_lost = at.uuid != table.uuid or at.snapshot not in (None, *table.snapshots)
                if at.has_changed or is_lost:
                    return f"the lookup {name} has changed"
        if outside_writes(plan):
            return "the target was written to from outside"
        return "the query depends on the moment at which it runs" if self.depends_on_moment else None

    @property
    def _may_have_unrecorded_difference(self) -> bool:
        """Like `_known_difference`, for the causes that older releases did not record."""
        cursor, definition = self.inputs.plan.cursor, self.inputs.plan.definition
        return bool(
            definition.lookups.keys() - (cursor.lookups.keys() if cursor else ())
            or (definition.takes_changes and not isinstance(self.queries.now, ParsedQuery))
            or (not self.is_derived and self._observed.reads_clock)
        )

    def _vouches_for_lookups(self) -> bool:
        """If the cursor records no lookup, only the stored rows can show that none has changed."""
        positions, cursor = self.inputs.lookup_positions, self.inputs.plan.cursor
        if not positions or (cursor and cursor.lookups) or self.differ:
            return False
        positions |= {name: at.model_copy(update={"has_changed": False}) for name, at in positions.items()}
        return True

    @cached_property
    def _at_cursor(self) -> Inputs:
        for source in self.inputs.sources:
            source.note_scan({})
        return self.inputs.at_cursor()

    @cached_property
    def _batch(self) -> Batch:
        return replace(self.make_batch(self._at_cursor), watermarks=(self.inputs.watermarks[0],) * 2)

    def _call(self) -> DataFrame:
        return self._batch.query({source.name: source.new for source in self._batch.sources}, Scope.WHOLE)

    @cached_property
    def _output(self) -> DataFrame:
        return self._call()

    @cached_property
    def differ(self) -> bool:
        """Whether the target, or the strategy's state table, differs from a full refresh at the cursor."""
        batch, query, output = self._batch, self.queries.now, self._output

        def differs(ignored: Collection[str]) -> bool:
            strategy: Strategy = self.inputs.plan.definition.strategy.with_volatile_columns(ignored)
            strategy = WholeQuery(strategy) if self.is_derived else strategy
            try:
                expected = strategy.finish(batch, output)
            except StrategyError:  # It has several rows for a key, and the target cannot.
                return True
            if _differ(batch.target.rows(like=expected), expected, ignored):
                return True
            state = strategy.full_refresh(batch).state if strategy.state_role else None
            if state is None or state.add is None:
                return False
            return _differ(batch.state.rows(like=state.add), state.add, ignored)

        if self.is_derived and isinstance(query, ParsedQuery):  # A derived plan must find its literals again.
            return differs(volatile_columns(query.root, query.output.columns))
        volatile = self.queries.volatile_columns(output, all_literals=self._is_plain_upgrade)
        return _despite_chance(differs, volatile, output, self._call)

    def require_same_under_new_schemas(self) -> None:
        """Raise `NeedsFallback` unless the function gives the same for the old rows in either schema."""
        inputs, table = self._at_cursor, self.inputs.plan.definition.table
        old = self.queries.old_schemas
        changed = [s for s in inputs.sources if s.name in old and s.span.from_snapshot is not None]
        if not changed:
            return

        def call(**slices: DataFrame) -> DataFrame:
            slices = {**{source.name: source.new for source in inputs.sources}, **slices}
            return require_frame(table, self.queries.function(inputs.arguments(slices, Scope.WHOLE)))

        text = "a source's schema change alters the function's result for old rows"
        now = call()
        try:
            before = call(**{source.name: source.in_schema(old[source.name]) for source in changed})
            shared = [field for field in now.schema.fields if field.name in before.columns]
            before = conform(
                before, T.StructType([T.StructField(each.name, each.dataType) for each in shared])
            )
            is_altered = _despite_chance(
                lambda ignored: _differ(now, before, ignored), self.queries.volatile_columns(now), now, call
            )
        except Exception as error:
            is_altered = self.inputs.plan.definition.is_partial or self.differ
            text = f"the function cannot be compared over a source's old schema ({session.explain(error)})"
        if not is_altered and self.inputs.plan.keeps_history and any(s.new.isEmpty() for s in changed):
            is_altered, text = True, "a source's schema changed, and no old row is left to show the effect"
        if is_altered:
            raise NeedsFallback(Cause.SCHEMA_ALTERS_ROWS, self.queries.redacted(text))


def _differ(stored: DataFrame, expected: DataFrame, ignored: Collection[str]) -> bool:
    return compare(stored, expected, summed=expected.columns, ignored=ignored).exists


def _despite_chance(
    differs: Callable[[Collection[str]], bool],
    volatile: Collection[str],
    output: DataFrame,
    call: Callable[[], DataFrame],
) -> bool:
    """Compare without the `volatile` columns, and again without those that differ between two calls.

    Only running the function shows the latter for a UDF, or over Spark Connect.
    """
    if not differs(volatile):
        return False
    fields = [
        field
        for field in output.schema.fields
        if not any(map(is_float, (field.dataType, *(member for _, member in parts(field.dataType)))))
    ]
    sums = [f"sum(decimal(hash({comparable(sql.quote(f.name), f.dataType)})))" for f in fields]
    first, second = (rows.selectExpr("count(*)", *sums).collect()[0] for rows in (output, call()))
    unstable = {field.name for field, a, b in zip(fields, first[1:], second[1:], strict=True) if a != b}
    if unstable <= {*volatile} or first[0] != second[0] or {*unstable, *volatile} >= {*output.columns}:
        return True
    return differs({*volatile, *unstable})
