"""What a run works with: the catalog, Spark on demand, and a log."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pyspark.sql.types import StructType

from dagster_ips.batch.definition import Definition
from dagster_ips.batch.plan import Plan, Request, make_plan
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.commits import CatalogCommitter, Committer
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState
from dagster_ips.query import java_errors
from dagster_ips.spark import session
from dagster_ips.spark.committer import SparkCommitter
from dagster_ips.spark.session import Sessions


@dataclass(frozen=True)
class Environment:
    lake: Lake
    sessions: Sessions
    icdc_namespace: str
    log: logging.Logger
    run_id: str | None = None
    icdc_stems: Mapping[str, str] = field(default_factory=dict)
    lookups: dict[str, TableState] = field(default_factory=dict)
    """Each lookup as the run first saw it."""
    schemas: dict[tuple[str, str], StructType] = field(default_factory=dict)
    """Tables as Spark sees them, by UUID and schema digest, which spares each further batch a load."""
    pin_interval_seconds: float = 0
    """The least time between two pins on one source, unless a snapshot nears expiry."""
    pinned_at: dict[str, float] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def plan(self, definition: Definition, request: Request | None = None) -> Plan:
        zone = self.sessions.time_zone()
        return make_plan(
            definition, request or Request(), load=self.lake.load, find=self.lake.find, time_zone=zone
        )

    def committer(self, table: TableState, *, changes_schema: bool = False) -> Committer:
        if self.lake.can_commit(table, changes_schema=changes_schema):
            return CatalogCommitter(self.lake)
        return SparkCommitter(self.lake, self.sessions.get(table.name))

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.log.warning(message)

    def describe(self, error: BaseException) -> str:
        if session.is_from_spark(error):
            return self.lake.describe(IPSError(session.explain(error)))
        return self.lake.describe(error)

    @contextmanager
    def translating_errors(self, table: str) -> Iterator[None]:
        """Turn Spark's failures into one short message. The user's own exceptions pass unchanged."""
        try:
            yield
        except Exception as error:
            if not session.is_from_spark(error):
                raise
            failure = java_errors.translate(table, error, tuple(self.lake.secrets)).with_traceback(
                error.__traceback__
            )
        else:
            return
        try:
            raise failure
        finally:
            # Dagster prints an error's context even when it is suppressed: here, a Java stack.
            failure.__context__ = None
