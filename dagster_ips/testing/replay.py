"""Run an asset through one history, and compare its target with the function after each batch."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from pyspark.sql import DataFrame, functions as F

from dagster_ips.batch.capture.inputs import Function
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.run import run
from dagster_ips.operations.verify.options import Options
from dagster_ips.operations.verify.recompute import compare_with_target
from dagster_ips.spark import sql
from dagster_ips.spark.comparison import Difference
from dagster_ips.spark.rows import Sample, sample
from dagster_ips.spark.schema_change import plan_schema_change
from dagster_ips.testing.clock import clock_at
from dagster_ips.testing.histories import History, live_rows

ROW = "_ips_row"


@dataclass(frozen=True)
class Failure:
    batch: int
    """The position in the history of the first batch that went wrong."""
    difference: Difference | None = None
    error: Exception | None = None

    def is_like(self, other: Failure) -> bool:
        return type(self.error) is type(other.error)


@dataclass
class Replay:
    env: Environment
    definition: Definition
    function: Function
    rows: Mapping[str, DataFrame]
    """By the name of a source or lookup. Each row has its position in `ROW`."""
    options: Options
    moments: Sequence[dt.datetime] = ()
    """The time of each run. Further runs keep the last."""
    outcomes: list[Outcome] = field(default_factory=list)

    def first_failure(self, history: History) -> Failure | None:
        self._create_tables()
        for number, (batch, live) in enumerate(zip(history, live_rows(history), strict=True)):
            for name in {step.source for step in batch}:
                own = [step for step in batch if step.source == name]
                is_rewritten = any(step.is_delete for step in own)
                written = [step.row for step in (live if is_rewritten else own) if step.source == name]
                self._write(name, self.rows[name].where(F.col(ROW).isin(written)), overwrite=is_rewritten)
            try:
                with clock_at(moment) if (moment := self._moment(number)) else nullcontext():
                    request = Request(ignores_clock_interval=True)
                    self.outcomes += (
                        each for each, _ in run(self.env, self.definition, self.function, request)
                    )
                    plan = self.env.plan(self.definition)
                    difference = compare_with_target(self.env, plan, self.function, self.options).difference
            except Exception as error:
                return Failure(number, error=error)
            if difference.exists:
                return Failure(number, difference)
        return None

    @property
    def incremental_batches(self) -> int:
        return sum(outcome.plan.mode is Mode.INCREMENTAL for outcome in self.outcomes)

    def report(self, history: History, failure: Failure) -> str:
        """The history, row by row, and what went wrong at its end."""
        shown = {name: self._as_text(rows) for name, rows in self.rows.items()}
        what = "fails" if failure.error else "differs from its function"
        lines = [f"{self.definition.table} {what} after this history, the smallest that was found:"]
        for number, batch in enumerate(history, 1):
            when = f" at {moment.isoformat()}" if (moment := self._moment(number - 1)) else ""
            lines.append(f"  Run {number}{when}{', after' * bool(batch)}")
            for step in batch:
                verb = "DELETE FROM" if step.is_delete else "INSERT INTO"
                lines.append(f"    {verb} {step.source}: {shown[step.source][step.row]}")
        if difference := failure.difference:
            lines += _listed("Missing from the target", difference.missing_rows, difference.missing_sample)
            lines += _listed("Extra in the target", difference.extra_rows, difference.extra_sample)
        if failure.error:
            lines.append(self.env.describe(failure.error))
        if self.outcomes and (verdict := self.outcomes[-1].verdict):
            lines.append(verdict.text)
        return "\n".join(lines)

    def _moment(self, batch: int) -> dt.datetime | None:
        return self.moments[min(batch, len(self.moments) - 1)] if self.moments else None

    def _as_text(self, rows: DataFrame) -> dict[int, str]:
        return {int(row.pop(ROW) or 0): _line(row) for row in sample(rows, rows.count())}

    def _table_of(self, name: str) -> str:
        return self.definition.tables_read[name].table

    def _create_tables(self) -> None:
        lake, spark = self.env.lake, self.env.sessions.get(self.definition.table)
        for table in list(lake.all_tables()):
            spark.sql(f"DROP TABLE {sql.table(lake.name, table)}")
        for name, rows in self.rows.items():
            plan_schema_change(self._table_of(name), None, rows.drop(ROW).schema).apply(spark, lake)
            if name in self.definition.lookups:
                self._write(name, rows, overwrite=False)

    def _write(self, name: str, rows: DataFrame, *, overwrite: bool) -> None:
        writer = rows.drop(ROW).writeTo(sql.table(self.env.lake.name, self._table_of(name)))
        if overwrite:
            writer.overwrite(F.lit(True))
        else:
            writer.append()


def _line(row: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}={'NULL' if value is None else value}" for name, value in row.items())


def _listed(title: str, count: int, rows: Sample) -> Iterator[str]:
    if count:
        yield f"{title} ({count:,}):"
        yield from (f"    {_line(row)}" for row in rows)
