"""Check the function's output against the definition and the target, and plan the target's DDL."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compile.target_change import TargetChange, plan_target_change
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Output
from dagster_ips.errors import StrategyError
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental, Reason
from dagster_ips.spark.rows import conform
from dagster_ips.spark.schema_change import output_fields
from dagster_ips.spark.types import type_of


@dataclass
class OutputSchema:
    """The columns that a batch writes.

    With a derived plan they are known once the batch is compiled. Any other function shows them only when it
    is called on real rows. It may run Spark jobs of its own, so its first result is used, and no extra call.
    """

    inputs: Inputs
    output: Output
    queries: QueryReader
    is_trusted: bool
    change: TargetChange | None = None

    def resolve(self, rows: DataFrame) -> Reason | None:
        """Plan the DDL for this output, or return why the stored rows cannot get its columns."""
        plan, queries = self.inputs.plan, self.queries
        self._require_fit(rows)
        follows_schema = plan.mode is not Mode.FULL and bool(queries.old_schemas)
        is_unaltered = follows_schema and queries.is_proved_unaltered
        change = plan_target_change(plan, self.output, rows.schema, is_unaltered=is_unaltered)
        if isinstance(change, Reason):
            return change
        if follows_schema and queries.alteration:
            text = f"a source's schema change can alter old rows, as {queries.alteration}"
            return Reason(Cause.SCHEMA_ALTERS_ROWS, queries.redacted(text))
        self.change = change
        return None

    def conform(self, rows: DataFrame) -> DataFrame:
        """An output of the function, in the types in which it is stored."""
        if self.change is None and (obstacle := self.resolve(rows)):
            raise NeedsFallback(obstacle.cause, obstacle.text)
        assert self.change
        return conform(rows, self.change.schema_change.stored_schema)

    def _require_fit(self, rows: DataFrame) -> None:
        """Raise if the definition does not fit the function's output or the sources."""
        inputs, strategy, table = self.inputs, self.output.strategy, self.inputs.plan.definition.table
        if isinstance(self.queries.now, NotIncremental):  # The placeholders could not tell.
            self.queries.require_sources_as_arguments(rows)
        output_fields(table, rows.schema)
        strategy.check(table, rows)
        if self.is_trusted:
            strategy.check_sources(table, inputs.sources, rows)
            for source in inputs.sources:
                for expression in source.columns.values():
                    type_of(source.new, expression)
        if self.output.partition_expr:
            type_of(rows, self.output.partition_expr)
        for name, (_, after) in inputs.positions.items():
            if strategy.needs_watermark and not after.has_watermark and after.snapshot is not None:
                raise StrategyError(
                    f"{after.table}: complete_only waits for a watermark, and the source {name!r} has none. "
                    "Give Source(event_time=...) to it, or to the sources of the asset that fills it."
                )
