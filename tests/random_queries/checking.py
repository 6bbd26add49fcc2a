"""Run cases through their history with no Dagster run, and judge each batch."""

import hashlib
import logging
import traceback
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from dagster_ips import Auto
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition, Output, SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.run import run
from dagster_ips.reasons import Cause
from dagster_ips.spark.overrides import overriding
from tests import faults
from tests.random_queries import oracle
from tests.random_queries.histories import changes_schema
from tests.random_queries.probe import SPARK_ERRORS
from tests.random_queries.sources import Sources

_QUIET = logging.getLogger("tests.random_queries")
_QUIET.setLevel(logging.CRITICAL)
_SELF_CHECK = "found a fault in itself"
_EXCLUDED_RULES = "spark.sql.optimizer.excludedRules"
_UNWRAP_CAST = "org.apache.spark.sql.catalyst.optimizer.UnwrapCastInBinaryComparison"
_AFTER_AN_EDIT = (Cause.DEFINITION_CHANGED, Cause.OUTPUT_CHANGED, Cause.SCHEMA_ALTERS_ROWS, Cause.STATE_LOST)


@dataclass(frozen=True)
class Finding:
    kind: str
    """`wrong rows`, `full refresh`, `self-check` or `error`."""
    batch: int
    text: str


@dataclass
class Result:
    finding: Finding | None = None
    discarded: str = ""
    """Why the case ended early: plain Spark fails on the query too, or Iceberg cannot hold its rows."""
    modes: Counter = field(default_factory=Counter)
    """Of the runs after the first whose rows were compared."""


class _PlainSparkFails(Exception):
    pass


def check(spark, catalog, case):
    """What is wrong with the library in this case, or `None`."""
    ((_, result),) = check_all(spark, catalog, {0: case})
    return result.finding


def check_all(spark, catalog, cases):
    """Run cases that share a history, given by index. Yields each index and result as soon as it is known."""
    history = next(iter(cases.values())).history
    read = {name for case in cases.values() for name in case.tables}
    tables = {name: table for name, table in history.tables.items() if name in read}
    with closing(Sources(spark, catalog, tables)) as sources:
        going = {index: _Asset(sources, case, f"out{index}") for index, case in cases.items()}
        for number, batch in enumerate(history.batches):
            if going:
                sources.play([step for step in batch if step.table in read])
            for index, asset in [each for each in going.items() if number in each[1].case.runs]:
                asset.run_and_judge(number)
                if asset.result.finding or asset.result.discarded or number == asset.case.runs[-1]:
                    yield index, going.pop(index).result


class _Asset:
    def __init__(self, sources, case, table):
        self.sources, self.spark, self.case, self.table = sources, sources.spark, case, table
        self.result = Result()

    def run_and_judge(self, batch):
        copies = self.sources.copies
        with overriding(self.spark, self.case.settings):
            try:
                self.result.finding = self._judge(batch, self.case.query_at(batch), copies)
            except _PlainSparkFails as failure:
                self.result.discarded = str(failure)

    def _judge(self, batch, text, copies):
        readings, is_first = self.case.readings, batch == self.case.runs[0]
        expected = self._plain(text, copies)
        try:
            if self.case.crash_at and not is_first:
                with faults.killed_at(self.case.crash_at), suppress(faults.Crash):
                    self._run(text)
            plan = self._run(text).plan
            stored = oracle.read(self.sources.frame(self.table), readings)
        except Exception as error:
            if _SELF_CHECK in str(error):
                return Finding("self-check", batch, str(error))
            self._require_plain_spark_works(text)
            self._plain(text, self._iceberg_tables())
            where = traceback.extract_tb(error.__traceback__)
            where = [f"{each.name}:{each.lineno}" for each in where if "dagster_ips" in each.filename][-4:]
            return Finding("error", batch, f"{type(error).__name__}: {str(error)[:700]} (in {where})")
        if _SELF_CHECK in plan.reason.text:
            return Finding("self-check", batch, plan.reason.text)
        if (decided := oracle.with_ties_broken(text, stored)) != text:
            expected = self._plain(decided, copies)
        if oracle.difference(stored, expected, readings):
            results = [expected, *(self._plain(decided, each) for each in self.sources.shuffled_copies)]
            if found := oracle.determined_difference(stored, results, readings):
                self._require_plain_spark_works(decided)
                return Finding(
                    "wrong rows", batch, f"after {plan.mode.name}{self._hint(text, stored)}\n{found}"
                )
        if not is_first:
            if plan.mode is Mode.FULL and not self._may_be_full(batch, plan.reason):
                return Finding("full refresh", batch, plan.reason.text[:700])
            self.result.modes[plan.mode.name.lower()] += 1
        return None

    def _run(self, text):
        case, sources = self.case, self.sources
        output = Output(
            strategy=Auto("incremental"),
            partition_by=case.partition_by,
            table_properties=case.table_properties,
        )
        definition = Definition(
            self.table,
            sources.name(self.table),
            # A pin is a commit to the source, which dozens of assets share here.
            {name: SourceDefinition(sources.name(name), pin=bool(case.crash_at)) for name in case.tables},
            output=output,
            code_digest=hashlib.sha256(text.encode()).hexdigest(),
        )
        env = Environment.connect(sources.catalog, f"{sources.namespace}_icdc")
        env = replace(
            env, log=_QUIET, tuning_overrides=case.tuning, does_upkeep="upkeep_files" in case.tuning
        )
        with closing(env):
            batches = run(
                env,
                definition,
                lambda tables: oracle.run_query(self.spark, text, tables),
                Request(ignores_clock_interval=True),
            )
            return list(batches)[-1][0]

    def _may_be_full(self, batch, reason):
        """Whether the docs allow a full refresh for this reason."""
        case = self.case
        before = case.runs[case.runs.index(batch) - 1]
        steps = [step for each in case.history.batches[before + 1 : batch + 1] for step in each]
        is_edited = case.query_at(batch) != case.query_at(before) or any(
            changes_schema(step) and step.table in case.tables for step in steps
        )
        return (
            is_edited and reason.cause in _AFTER_AN_EDIT
        ) or "rows that the query may not meet" in reason.text

    def _iceberg_tables(self):
        return {name: self.sources.frame(name) for name in self.case.tables}

    def _as_documented(self):
        """The library switches off a rule that loses rows where the clocks went back over midnight."""
        settings = self.case.settings
        if settings.get("spark.sql.session.timeZone") != "America/St_Johns":
            return overriding(self.spark, {})
        rules = ",".join(filter(None, [settings.get(_EXCLUDED_RULES), _UNWRAP_CAST]))
        return overriding(self.spark, {_EXCLUDED_RULES: rules})

    def _plain(self, text, tables):
        tables = {name: tables[name] for name in self.case.tables}
        try:
            with self._as_documented():
                return oracle.read(oracle.run_query(self.spark, text, tables), self.case.readings)
        except SPARK_ERRORS as error:
            raise _PlainSparkFails(f"the plain query fails: {str(error)[:200]}") from error

    def _require_plain_spark_works(self, text):
        """Plain Spark must be able to store the query's rows in a table like the target, and read them."""
        table, readings = f"{self.table}_plain", self.case.readings
        try:
            with self._as_documented():
                rows = oracle.run_query(self.spark, text, self.sources.copies).localCheckpoint()
            self.sources.create_from(table, rows, self.case.partition_by, self.case.table_properties)
            stored, written = oracle.read(self.sources.frame(table), readings), oracle.read(rows, readings)
        except SPARK_ERRORS as error:
            raise _PlainSparkFails(f"a plain write fails: {str(error)[:200]}") from error
        if found := oracle.difference(stored, written, readings):
            raise _PlainSparkFails(f"a plain write changes the rows: {found[:200]}")

    def _hint(self, text, stored):
        with suppress(_PlainSparkFails):
            if not oracle.difference(stored, self._plain(text, self._iceberg_tables()), self.case.readings):
                return ", and the plain query gives the same when Iceberg may judge its filters"
        return ""
