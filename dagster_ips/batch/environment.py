"""What a run works with: the catalogs, Spark on demand, and a log."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyspark.sql import SparkSession

from dagster_ips.arguments import resolve
from dagster_ips.batch.catalogs import CatalogConfig, Catalogs
from dagster_ips.batch.decide.decision import Plan, decide
from dagster_ips.batch.decide.pending import find_pending_work
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.commits import CatalogCommitter, Committer
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState
from dagster_ips.jvm import java_errors
from dagster_ips.phases import Stopwatch
from dagster_ips.spark import session
from dagster_ips.spark.committer import SparkCommitter
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.session import Sessions
from dagster_ips.spark.time_zone import TIME_ZONE
from dagster_ips.spark.tuning import Tuning

LOG = logging.getLogger("dagster_ips")


@dataclass(frozen=True)
class Environment:
    catalogs: Catalogs
    sessions: Sessions
    icdc_namespace: str
    log: logging.Logger = LOG
    run_id: str | None = None
    tuning_overrides: Mapping[str, int] = field(default_factory=dict)
    does_upkeep: bool = False
    consumers: Callable[[], Iterable[Definition]] = tuple
    """The incremental assets in the run's definitions. Expiry keeps the snapshots that their cursors need."""
    icdc_prefixes: Mapping[str, str] = field(default_factory=dict)
    """By source, the prefix of its ICDC tables' names, if the run config gives one."""
    pin_interval_seconds: float = 0
    """The minimum time between two pins on one source, unless a snapshot is about to expire."""
    before_publish: Callable[[], None] = lambda: None
    """Raises if the run may no longer publish."""
    pinned_at: dict[str, float] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def connect(
        cls,
        catalog: CatalogConfig,
        icdc_namespace: str,
        *,
        retry_timeout_seconds: float = 30,
        spark_config: Mapping[str, Any] | None = None,
        start_spark: Callable[[Mapping[str, str]], SparkSession] | None = None,
    ) -> Environment:
        """Connects lazily: the catalog and Spark are opened on first use, and again after `close`."""
        name, catalogs = catalog.resolved_name(), Catalogs(catalog, retry_timeout_seconds)

        def start_default(settings: Mapping[str, str]) -> SparkSession:
            return SparkSession.builder.config(map=dict[str, Any](settings)).getOrCreate()

        def settings() -> dict[str, Mapping[str, str]]:
            return {name: catalogs.spark_settings(name) for name in catalogs.configs}

        configured = {**catalog.spark_properties, **(spark_config or {})}
        if TIME_ZONE in configured:
            configured[TIME_ZONE] = resolve(name, TIME_ZONE, configured[TIME_ZONE])
        return cls(
            catalogs,
            Sessions(catalogs.lakes, settings, start_spark or start_default, configured=configured),
            resolve(name, "icdc_namespace", icdc_namespace),
        )

    def close(self) -> None:
        self.sessions.close()
        self.catalogs.close()

    @property
    def lake(self) -> Lake:
        """The catalog that holds the targets."""
        return self.catalogs.own

    def lake_of(self, table: TableState) -> Lake:
        return self.catalogs.lakes[table.catalog]

    def lake_for(self, source: SourceDefinition) -> Lake:
        return self.catalogs.open(source.catalog, source.table)

    def load(self, source: SourceDefinition) -> TableState:
        return self.lake_for(source).load(source.table)

    @property
    def stopwatch(self) -> Stopwatch:
        return self.sessions.stopwatch

    @cached_property
    def tuning(self) -> Tuning:
        """Starts Spark, to learn the size of the cluster."""
        return Tuning.for_cores(session.core_count(self.sessions.get(self.lake.name)), self.tuning_overrides)

    def plan(
        self, definition: Definition, request: Request | None = None, backfill: Partitions | None = None
    ) -> Plan:
        """The next batch, as far as metadata tells. It changes nothing and starts no JVM."""
        work = find_pending_work(
            definition, request or Request(), load=self.load, find=self.lake.find, assets=self.consumers
        )
        return decide(work, self.sessions.time_zone(), backfill=backfill)

    def committer(self, table: TableState, *, changes_schema: bool = False) -> Committer:
        lake = self.lake_of(table)
        lake.require_writable(table.name)
        if lake.can_commit(table, changes_schema=changes_schema):
            return CatalogCommitter(lake)
        return SparkCommitter(lake, self.sessions.get(table.name))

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
