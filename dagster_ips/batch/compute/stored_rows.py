"""Show that the stored rows are still the function's result, by reading rows where digests cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.compilation import Compiled
from dagster_ips.batch.compile.edits import FunctionChange
from dagster_ips.batch.compile.kept_rows import DEPENDS_ON_MOMENT
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compute.engine_setup import function_input, make_batch
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG
from dagster_ips.batch.frozen.region import Region
from dagster_ips.engine.inputs.function_input import FunctionInput
from dagster_ips.errors import FallbackError, StrategyError
from dagster_ips.query.calls import Scope, require_frame
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import session, sql
from dagster_ips.spark.comparison import compare
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.rows import conform
from dagster_ips.spark.types import comparable, is_float, parts


@dataclass(frozen=True)
class StoredRows:
    """Checks of the rows that an incremental batch builds on. A comparison reads the whole sources once."""

    inputs: Inputs
    compiled: Compiled

    @property
    def queries(self) -> QueryReader:
        return self.compiled.queries

    @property
    def may_be_stamped(self) -> bool:
        """Whether any literal column may differ between runs, which a comparison must then leave out."""
        return self._is_unobserved and bool(self.compiled.derivation.fingerprint.literals)

    @property
    def _is_unobserved(self) -> bool:
        """Whether the function seems unchanged, but no batch has recorded how its rows depend on the run."""
        plan = self.inputs.plan
        return plan.query is not None and not plan.query.is_complete and not plan.has_new_code

    def require_unchanged(self) -> bool:
        """Raise `NeedsFallback` unless the stored rows can stay. Returns whether they were found equal."""
        if (change := self.compiled.unproved_change) and self._compare(change):
            return True
        hides_effect = self.queries.is_declared and self.queries.hides_effect_of_schemas
        if hides_effect and not self.queries.alteration:
            self._require_same_under_new_schemas()
        return False

    def _compare(self, change: FunctionChange) -> bool:
        plan, kept, log = self.inputs.plan, self.compiled.kept_rows, self.inputs.env.log
        table = plan.definition.table
        if self._is_unobserved and kept.may_differ:
            return self._vouches_for_lookups()
        if self.compiled.derivation.is_trusted and self.queries.may_read_own_target(self._output):
            log.warning(
                f"{table}: {change.text}. The stored rows stay as they are, as the function "
                "reads its own target."
            )
            return False
        log.info(f"{table}: comparing the stored rows, as {change.text}.")
        if not self.differ:
            return True
        text = f"{change.text}, and the stored rows differ from the function's result"
        depends_on_moment = self.compiled.derivation.fingerprint.depends_on_moment
        if why := kept.known_cause or (DEPENDS_ON_MOMENT if depends_on_moment else None):
            raise FallbackError(
                f"{table}: {text}. They may differ only because {why}, and a rebuild would erase them, so "
                "nothing was changed. To keep the stored rows, run "
                f"`dagster-ips reset {plan.definition.owner} --to current`. To rebuild the target, use the "
                f"run tag {FULL_REFRESH_TAG}=true."
            )
        raise NeedsFallback(Cause.DEFINITION_CHANGED, text)

    def _vouches_for_lookups(self) -> bool:
        """If the cursor records no lookup and the stored rows equal the result, mark all as unchanged."""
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
    def _function(self) -> FunctionInput:
        batch = make_batch(self._at_cursor, self.compiled.states)
        batch = replace(batch, watermarks=(self.inputs.watermarks[0],) * 2)
        plan = self.inputs.plan
        function = self.queries.function_at(
            plan.recorded_clock.instant if plan.recorded_clock else plan.clock
        )
        return function_input(self._at_cursor, batch, function, self.compiled.schema.conform)

    @cached_property
    def _output(self) -> DataFrame:
        return self._function.all_rows()

    @cached_property
    def differ(self) -> bool:
        """Whether the target, or the strategy's state table, differs from a full refresh at the cursor."""
        function, output, strategy = self._function, self._output, self.inputs.plan.definition.strategy
        derivation = self.compiled.derivation

        def differs(ignored: Collection[str]) -> bool:
            batch = replace(function.batch, volatile_columns=frozenset(map(str.lower, ignored)))
            writer = strategy.writer(batch, function)
            try:
                expected = writer.finish(output)
            except StrategyError:  # The result has several rows for a key, and the target cannot.
                return True
            stored = batch.target.rows(like=expected)
            if region := Region.at_cursor(batch.table, self.inputs.plan.cursor, stored):
                return _differ(
                    stored.where(region.live), safe_to_filter(expected).where(region.live), ignored
                )
            if _differ(stored, expected, ignored):
                return True
            role = strategy.state_role
            state = writer.full_refresh().side_edits.get(role) if role else None
            if state is None or state.add is None:
                return False
            return _differ(batch.state.rows(like=state.add), state.add, ignored)

        if derivation.plan and not self.queries.is_declared:
            return differs(derivation.fingerprint.volatile_columns)
        volatile = self.queries.volatile_columns(output, all_literals=self._is_unobserved)
        return _differs_in_stable_columns(differs, volatile, output, function.all_rows)

    def _require_same_under_new_schemas(self) -> None:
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
            is_altered = _differs_in_stable_columns(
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


def _differs_in_stable_columns(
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
