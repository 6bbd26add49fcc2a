"""Read an asset's query under `Auto`, and compare it with the one that built the target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from pyspark.sql import DataFrame

from dagster_ips.batch import state_tables
from dagster_ips.batch.changes import Changes
from dagster_ips.batch.decision import Mode
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.inputs import Function, Inputs
from dagster_ips.batch.reading import Reader
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.lake import redact
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.explanation import explanation
from dagster_ips.query.history_needs import needs_old_rows
from dagster_ips.query.plan import DerivedPlan, derive_plan, engine
from dagster_ips.query.query import require_frame
from dagster_ips.reasons import Cause, NeedsFallback, NotIncremental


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
        if recorded and recorded.differs_from(self.fingerprint) and not plan.definition.is_partial:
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

    def _require_no_old_rows(self, inputs: Inputs) -> None:
        definition, target = inputs.plan.definition, inputs.plan.target
        cause = needs_old_rows(self.plan, definition.sources.keys()) if self.plan else self.failure
        is_adopted = inputs.plan.cursor is None and target and target.total(target.head, "total-records")
        if not cause and self.plan and self.plan.states and definition.starts_late and is_adopted:
            cause = "the query's state tables would lack the rows that the target has already"
        if cause:
            raise StrategyError(
                f"{definition.table}: with start= or deletes='ignore' the sources cannot rebuild the target, "
                f"but {cause}. Nothing was written. Land the source whole in a table of its own and read "
                "that, or make the other tables lookups."
            )


def derive(
    reader: Reader,
    definition: Definition,
    tables: Mapping[str, TableState],
    function: Function,
    cursor: Cursor | None,
) -> Derivation:
    """`tables` has each source and lookup by name. Only their schemas are read."""
    env, spark = reader.env, reader.spark
    schemas = {name: reader.snapshot(table.name, None).schema for name, table in tables.items()}
    fingerprint = QueryFingerprint(code=definition.code_digest or "", engine=engine(spark))

    def call(frames: Mapping[str, DataFrame]) -> DataFrame:
        given = {n: _OnlyRows(f) if n in definition.takes_changes else f for n, f in frames.items()}
        return require_frame(definition.table, function(given))

    try:
        plan = derive_plan(spark, schemas, call)
    except NotIncremental as failure:
        why = redact(failure.reason.text, env.lake.secrets)
        return Derivation(
            fingerprint, f"Each batch is a full refresh: {why}.", failure=why, error=failure.__cause__
        )
    fingerprint = fingerprint.model_copy(update={"plan": plan.digest, "shape": plan.shape})
    recorded = cursor.query if cursor else None
    # An upgrade may give the same stages other digests. They keep their tables.
    if recorded and recorded.shape == fingerprint.shape and not recorded.differs_from(fingerprint):
        names = recorded.state_tables
    else:
        names = [state_tables.table_name(env, definition, stage.name) for stage in plan.states]
    found = Derivation(fingerprint.model_copy(update={"state_tables": names}), "", plan)
    return replace(found, text=explanation(plan, tables, found.state_tables, definition.lookups.keys()))


class _OnlyRows(Changes):
    """Stands for a source that is taken as `Changes`. A plan that uses more than its rows fits one batch."""

    def __init__(self, rows: DataFrame) -> None:
        self._placeholder = rows

    @property
    def rows(self) -> DataFrame:
        return self._placeholder

    def __getattr__(self, name: str) -> NoReturn:
        raise NotIncremental("the function uses more of `Changes` than its rows")
