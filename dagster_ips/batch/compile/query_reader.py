"""Read an asset's query over its tables' schemas: today's and, after a change, those at the cursor."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

from pyspark.sql import DataFrame, types as T

from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.capture.inputs import Function
from dagster_ips.batch.capture.output_columns import with_added_marked
from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.compile.next_clock import clock_from_plan_text, clock_of
from dagster_ips.batch.decide import clock
from dagster_ips.batch.definition import Definition
from dagster_ips.engine.planning import TargetRows
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.errors import IPSError, StrategyError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.cursor import Clock, Cursor
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.lake import redact
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm.catalyst import Catalyst
from dagster_ips.jvm.value_settings import value_settings
from dagster_ips.query.calls import require_frame
from dagster_ips.query.identity.schema_impact import altered_by_schemas
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.read.clock import Instant, QueryClock
from dagster_ips.query.read.literals import literal_columns
from dagster_ips.query.read.named_tables import tables_read_by_name
from dagster_ips.query.read.operators import GroupedMap
from dagster_ips.query.read.parsing import ParsedQuery, parse_frame, parse_query
from dagster_ips.query.read.volatility import volatile_columns
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark.rows import plan_text
from dagster_ips.spark.session import is_connect
from dagster_ips.spark.types import spark_schema


@dataclass(frozen=True)
class QueryReader:
    """Calls the function on placeholders, once for each set of schemas, and only when it is asked to."""

    reader: TableReader
    definition: Definition
    tables: Mapping[str, TableState]
    """Each source and lookup by name. Only their schemas are read."""
    function: Function
    cursor: Cursor | None
    instant: int = field(default_factory=clock.now)
    """The time that `current_timestamp()` gives in the query, in microseconds."""
    plans: dict[TargetRows, DerivedPlan] = field(default_factory=dict)
    """The plans derived from `now`, so that a batch which falls back to a full refresh derives none again."""
    _clocks: list[Clock | None] = field(default_factory=list)
    """If the query cannot be read, the use of the clock that was found in each result of the function."""

    @cached_property
    def now(self) -> ParsedQuery | NotIncremental:
        """The query, or why it cannot be read."""
        try:
            return self._parse(self._schemas)
        except NotIncremental as failure:
            return failure

    @cached_property
    def before(self) -> ParsedQuery | None:
        """Today's function over the schemas at the cursor, if those differ and it can be read over them."""
        return self._over(self.old_schemas)

    def as_recorded(self, schema_ids: Mapping[str, int]) -> ParsedQuery | None:
        """Like `before`, for the schemas with these ids. It also covers lookups, and `DROP NOT NULL`."""
        recorded = {
            name: each
            for name, table in self.tables.items()
            for each in table.schemas
            if each["schema-id"] == schema_ids.get(name) != table.schema_id
        }
        return self.before if recorded in ({}, self.old_schemas) else self._over(recorded)

    def _over(self, schemas: Mapping[str, Mapping[str, Any]]) -> ParsedQuery | None:
        if not schemas:
            return None
        try:
            return self._parse(
                {**self._schemas, **{name: spark_schema(each) for name, each in schemas.items()}}
            )
        except (NotIncremental, IPSError):
            return None

    @property
    def _query_clock(self) -> QueryClock | None:
        """`None` under a declared strategy and for a partial target, whose rows do not follow the clock."""
        if self.is_declared or self.definition.is_partial:
            return None
        was_maintained = self.recorded and (self.recorded.shape or self.recorded.by_declaration)
        return QueryClock(
            self.instant, self.recorded.volatile_columns if self.recorded and was_maintained else ()
        )

    def function_at(self, instant: int) -> Function:
        """The function, with this instant for the clock in its result."""

        def call(arguments: Mapping[str, DataFrame | Changes]) -> object:
            result = self.function(arguments)
            if self._query_clock is None:
                return result
            rows = require_frame(self.definition.table, result)
            try:
                query = (
                    self.now if isinstance(self.now, ParsedQuery) else parse_frame(rows, self._query_clock)
                )
            except NotIncremental:
                self._clocks.append(clock_from_plan_text(rows, self.instant))
                return rows
            if query is not self.now:
                self._clocks.append(clock_of(query))
            return Instant(Catalyst.of(self.reader.spark), instant).bind(rows) if query.instant else rows

        return call

    def next_clock(self) -> Clock | None:
        """The clock to store in the next cursor. Call this after the batch is computed."""
        if isinstance(self.now, ParsedQuery):
            return clock_of(self.now)
        recorded = self.cursor.clock if self.cursor and self._query_clock else None
        return self._clocks[-1] if self._clocks else recorded

    @cached_property
    def settings(self) -> dict[str, str]:
        _ = self.now  # The function itself may change a setting.
        return value_settings(self.reader.spark)

    def is_same_function(self, recorded: QueryFingerprint) -> bool:
        """Whether the code, its version, its config and its dependencies are the recorded ones."""
        return (
            recorded.code == (self.definition.code_digest or "")
            and self.has_same_version
            and not recorded.has_other_config(self.definition.config_digest)
        )

    @property
    def has_same_version(self) -> bool:
        recorded = self.cursor.definition.code_version if self.cursor else None
        return recorded in (None, self.definition.code_version or "")

    @property
    def recorded(self) -> QueryFingerprint | None:
        return self.cursor.query if self.cursor else None

    @property
    def is_declared(self) -> bool:
        return not isinstance(self.definition.strategy, Auto)

    def digest(self, query: ParsedQuery | NotIncremental | None) -> str | None:
        """The plan's digest. A declared strategy may stamp rows, so its literal columns are left out."""
        if not isinstance(query, ParsedQuery):
            return None
        names, literals = query.output.columns, _literal_texts(query) if self.is_declared else {}
        if len(literals) in (0, len(names)):
            return query.digest
        rest = query.then(lambda rows: rows.drop(*literals)).digest
        types = [(name.lower(), query.columns[name.lower()].type.simpleString()) for name in names]
        return rest and schema.digest([rest, types])

    @cached_property
    def literals(self) -> dict[str, str]:
        """A digest of each output column that is a literal."""
        return {name.lower(): schema.digest(text) for name, text in _literal_texts(self.now).items()}

    @cached_property
    def old_schemas(self) -> dict[str, dict[str, Any]]:
        """The schema at the cursor, for each source whose schema has changed since."""
        positions = self.cursor.sources if self.cursor else {}
        return {
            name: seen
            for name, position in positions.items()
            if (table := self.tables.get(name))
            and not position.has_schema_of(table)
            and (seen := position.schema_in(table))
        }

    @cached_property
    def alteration(self) -> str | None:
        """How the new schemas can alter the function's output for old rows, as far as that can be read."""
        if self._are_schemas_accepted or isinstance(self.now, NotIncremental):
            return None
        fields = {n: (schema.flatten(old), self.tables[n].fields) for n, old in self.old_schemas.items()}
        return altered_by_schemas(self.before, self.now, fields, lambda: self.again)

    @property
    def _are_schemas_accepted(self) -> bool:
        positions = self.cursor.sources if self.cursor else {}
        return all(positions[n].accepted_schema_id == self.tables[n].schema_id for n in self.old_schemas)

    @property
    def hides_effect_of_schemas(self) -> bool:
        """Whether a source has a new schema, and lineage cannot follow its columns to the output."""
        if self._are_schemas_accepted:
            return False
        query = self.now
        has_grouped_udf = isinstance(query, ParsedQuery) and any(
            isinstance(n, GroupedMap) for n in query.root.walk()
        )
        return has_grouped_udf or not self.is_proved_unaltered

    @property
    def is_proved_unaltered(self) -> bool:
        is_whole = self.before is not None and self.before.digest is not None
        return is_whole and isinstance(self.now, ParsedQuery) and self.alteration is None

    def volatile_columns(self, output: DataFrame | None = None, *, all_literals: bool = False) -> list[str]:
        """The columns that differ between calls or runs, and with `all_literals` every literal column.

        An output from real rows serves where placeholders do not.
        """
        query = self.now
        if output is not None and isinstance(query, NotIncremental):
            with suppress(NotIncremental):
                query = parse_frame(output, self._query_clock)
        if isinstance(query, NotIncremental):
            return []
        literals = _literal_texts(query)
        is_known = self.recorded is not None and self.recorded.literals == self.literals
        may_differ = literals and query is self.now and not is_known
        later = _literal_texts(self.again) if may_differ and self.again else literals
        return volatile_columns(query.root, query.output.columns) + [
            name
            for name, text in literals.items()
            if all_literals or later.get(name) != text or self._is_stamp(name, text)
        ]

    def _is_stamp(self, name: str, text: str) -> bool:
        """Whether a literal column differs between runs, as it may under a declared strategy."""
        if not self.is_declared:
            return False
        if recorded := self.recorded:
            now = schema.digest(text)
            has_changed = (recorded.literals or {}).get(name.lower(), now) != now and not recorded.is_accepted
            if name in recorded.volatile_columns or (has_changed and self.is_same_function(recorded)):
                return True
        # These are known from the first run on, and also in a module's constant, which counts as code.
        days = (dt.datetime.now(zone).date().isoformat() for zone in (None, dt.timezone.utc))
        return any(mark in text for mark in (*days, self.reader.env.run_id) if mark)

    def redacted(self, text: str) -> str:
        return redact(text, self.reader.env.lake.secrets)

    def reads_by_name(self, rows: DataFrame, table: str, branch: str = "main", catalog: str = "") -> bool:
        return (f"{catalog or self.reader.env.lake.name}.{table}".lower(), branch) in tables_read_by_name(
            rows
        )

    def may_read_own_target(self, rows: DataFrame) -> bool:
        if not is_connect(self.reader.spark):
            return self.reads_by_name(rows, self.definition.table)
        name = re.escape(f"{self.reader.env.lake.name}.{self.definition.table}")
        return re.search(rf"\b{name}\b", plan_text(rows), re.IGNORECASE) is not None

    def require_sources_as_arguments(self, rows: DataFrame) -> None:
        """Raise if this output of the function reads a source by its table's name."""
        for name, source in self.definition.sources.items():
            if self.reads_by_name(rows, source.table, source.branch, self.tables[name].catalog):
                raise StrategyError(
                    f"{self.definition.table}: the function reads its source {source.table} by name, so it "
                    "gets all the latest rows whatever the batch is. Nothing was written. Use its argument "
                    f"{name} instead."
                )

    @cached_property
    def _schemas(self) -> dict[str, T.StructType]:
        found = {name: self.reader.snapshot(table, None).schema for name, table in self.tables.items()}
        for name, old in self.old_schemas.items():
            evolution = schema.evolution(schema.flatten(old), self.tables[name].fields)
            found[name] = with_added_marked(found[name], evolution)
        return found

    @cached_property
    def again(self) -> ParsedQuery | None:
        """The query from a second call of the function."""
        again = replace(self).now
        return again if isinstance(again, ParsedQuery) else None

    def _parse(self, schemas: Mapping[str, T.StructType]) -> ParsedQuery:
        def call(frames: Mapping[str, DataFrame]) -> DataFrame:
            given = {n: _OnlyRows(f) if n in self.definition.takes_changes else f for n, f in frames.items()}
            output = require_frame(self.definition.table, self.function(given))
            self.require_sources_as_arguments(output)
            return self.definition.strategy.with_own_columns(self.definition.table, output)

        return parse_query(self.reader.spark, schemas, call, self._query_clock)


def _literal_texts(query: ParsedQuery | NotIncremental) -> dict[str, str]:
    return literal_columns(query.root, query.output.columns) if isinstance(query, ParsedQuery) else {}


class _OnlyRows(Changes):
    """The placeholder for a source that is taken as `Changes`. Any other attribute differs in each batch."""

    def __init__(self, rows: DataFrame) -> None:
        self._placeholder = rows

    @property
    def rows(self) -> DataFrame:
        return self._placeholder

    def __repr__(self) -> str:
        return "Changes(placeholder)"

    def __getattr__(self, name: str) -> NoReturn:
        raise NotIncremental("the function uses more of `Changes` than its rows")
