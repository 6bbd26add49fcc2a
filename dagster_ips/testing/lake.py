"""A lake in a temporary folder, on which an asset is checked against its batch function."""

from __future__ import annotations

import datetime as dt
import logging
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg
from pyspark.sql import DataFrame, SparkSession, functions as F

from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.errors import IPSError
from dagster_ips.operations.project import Asset
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.operations.verify.options import Options
from dagster_ips.spark.rows import materialize
from dagster_ips.testing import histories as generator
from dagster_ips.testing.clock import Moment, as_time
from dagster_ips.testing.replay import ROW, Replay

MAX_ROWS = 1000
_QUIET = logging.getLogger("dagster_ips.testing")
_QUIET.setLevel(logging.ERROR)
# For a session that the lake starts. With a few rows, scheduling and compiling cost more than running.
_SMALL_SESSION = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
}

Rows = DataFrame | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class CheckResult:
    """What a check that passed has covered."""

    batches: int
    incremental_batches: int
    """The other batches were full refreshes, as the first batch of each history is."""
    verdict: str | None
    """Under a declared strategy: `fits` if the library can vouch for the rows, and otherwise `unknown`."""


class ThrowawayLake:
    """An Iceberg catalog in a temporary folder, which is deleted when the `with` block ends.

    It uses the active Spark session, or starts a small local one and leaves it running for the next test.

    Args:
        spark_config: Settings for a session that the lake starts, such as `spark.sql.session.timeZone`.

    Raises:
        IPSError: On use, if Spark cannot start, or the active session lacks Iceberg or the SQLite driver.

    Example:
        ```python
        from pyspark.sql import DataFrame, functions as F

        import dagster_ips as ips
        from dagster_ips.testing import ThrowawayLake

        @ips.incremental_asset("analytics.totals", sources={"plays": ips.iceberg_source("raw.plays")})
        def totals(plays: DataFrame) -> DataFrame:
            return plays.groupBy("account").agg(F.sum("seconds").alias("seconds"))

        with ThrowawayLake() as lake:
            plays = [{"account": "ann", "seconds": 5}, {"account": "ann", "seconds": 7}]
            assert lake.check(totals, {"plays": plays}, histories=1).incremental_batches == 1
        ```
    """

    def __init__(self, spark_config: Mapping[str, str] | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="dagster-ips-")
        # Spark builds a catalog once for each name.
        self.catalog = IcebergCatalog.local(self._folder.name, name=f"test_{uuid.uuid4().hex[:12]}")
        self._settings = dict(spark_config or {})

    def __enter__(self) -> ThrowawayLake:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    @property
    def resources(self) -> dict[str, IPSIOManager]:
        """For `dagster.materialize`, to run assets on this lake by hand."""
        return {"ips": IPSIOManager(catalog=self.catalog)}

    @property
    def spark(self) -> SparkSession:
        """The session, in which the lake is the catalog `lake.catalog.name`."""
        with closing(self._environment(self.catalog)) as env:
            return env.sessions.get(env.lake.name)

    def check(
        self,
        asset: dg.AssetsDefinition,
        rows: Mapping[str, Rows],
        *,
        config: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        tolerance: float = 0,
        histories: int = 4,
        seed: int = 0,
        clock: Sequence[Moment] = (),
    ) -> CheckResult:
        """Feed an asset these rows in several orders and batches, and compare each result with its function.

        A history is one sequence of inserts, deletes and runs, and includes late rows. Histories use
        temporary tables, never the asset's IO manager. Audits, `start`, `branch` and `fallback` are ignored.
        A source with `deletes="ignore"` gets no deletes, and a lookup has all its rows from the start.

        Args:
            asset: An incremental asset that does not use `ExternalWrite`.
            rows: By parameter name, the rows of each source and lookup: a DataFrame, or a list of dicts.
            config: The function's config, as in a run's `ops.<op>.config`.
            resources: The resources that the function takes.
            ignore: Columns to leave out of the comparison, as for `verify`.
            tolerance: By how much floating-point numbers may differ, as for `verify`.
            histories: How many histories to try. Each has up to five runs.
            seed: The random seed for the order of the rows, their batches, and the deletes.
            clock: The time of each run of a history, as for `clock_at`. Further runs keep the last time, and
                each time that is left over gets a run with no new rows. By default, the real time.

        Returns:
            The numbers of batches, and the declared strategy's verdict.

        Raises:
            AssertionError: If a result differs or a run fails. It shows the smallest such history.
            IPSError: If `rows` does not match the asset's tables, or one has over 1,000 rows.
        """
        __tracebackhide__ = True  # Makes pytest point at the user's line.
        found = incremental_assets([asset]) if isinstance(asset, dg.AssetsDefinition) else {}
        if not found or not found[asset.key][1].definition.output:
            raise IPSError(
                f"{asset!r} is not an incremental asset that returns a DataFrame, so it cannot be checked."
            )
        incremental, options = found[asset.key][1], Options(ignore=ignore, tolerance=tolerance)
        if type(histories) is not int or histories < 1:
            raise IPSError(f"{incremental.definition.table}: histories is {histories!r}. Give 1 or more.")
        moments = list(map(as_time, [clock] if isinstance(clock, str | dt.date) else clock))
        definition = _for_a_test(incremental.definition)
        frames = self._numbered(definition, rows)
        sizes = {name: frames[name].count() for name in frames if name in definition.sources}
        append_only = {source.table for source in definition.sources.values() if source.ignores_deletes}
        deletable = [name for name in sizes if definition.sources[name].table not in append_only]

        def explore(given: Mapping[str, Any]) -> CheckResult:
            __tracebackhide__ = True
            replay = Replay(env, definition, incremental.bind(given), frames, options, moments)
            for history in generator.histories(sizes, deletable, histories, seed):
                _assert_history_passes(replay, (*history, *[()] * (len(moments) - len(history))))
            verdict = replay.outcomes[-1].verdict
            result = verdict.result if verdict else None
            return CheckResult(len(replay.outcomes), replay.incremental_batches, result)

        given = {
            **asset.resource_defs,
            **(resources or {}),
            incremental.io_manager_key: self.resources["ips"],
        }
        with ThrowawayLake() as scratch, closing(self._environment(scratch.catalog)) as env:
            return as_in_a_run(env, Asset(asset, incremental, given), config, explore)

    def _environment(self, catalog: IcebergCatalog) -> Environment:
        def start(needed: Mapping[str, str]) -> SparkSession:
            settings: dict[str, Any] = {**needed, **_SMALL_SESSION, **self._settings}
            return SparkSession.builder.config(map=settings).getOrCreate()

        return replace(Environment.connect(catalog, "ips_icdc", start_spark=start), log=_QUIET)

    def _numbered(self, definition: Definition, rows: Mapping[str, Rows]) -> dict[str, DataFrame]:
        """One DataFrame for each table. Two parameters that read one table share the first one's rows."""
        tables = definition.tables_read
        names = list({source.table: name for name, source in reversed(tables.items())}.values())
        if not isinstance(rows, Mapping) or not set(names) <= rows.keys() <= tables.keys():
            raise IPSError(
                f"{definition.table}: rows must map each of {sorted(names)} to its rows, with no other keys."
            )
        frames = {}
        for name in sorted(names):
            given = rows[name]
            frame = self._from_dicts(definition.table, name, given) if isinstance(given, Sequence) else given
            if frame.limit(MAX_ROWS + 1).count() > MAX_ROWS:
                raise IPSError(f"{definition.table}: {name} has over {MAX_ROWS:,} rows. Give fewer.")
            frame = frame.coalesce(1).withColumn(ROW, F.monotonically_increasing_id())
            frames[name] = materialize(frame, eager=True)
        if not any(frames[name].count() for name in frames if name in definition.sources):
            raise IPSError(
                f"{definition.table}: no source has a row, so there is nothing to check. Give some."
            )
        return frames

    def _from_dicts(self, table: str, name: str, rows: Sequence[Mapping[str, Any]]) -> DataFrame:
        if not all(isinstance(row, Mapping) for row in rows):
            raise IPSError(f"{table}: the rows of {name} have no column names. Give dicts, or a DataFrame.")
        spark = self.spark
        try:
            # Spark would sort a dict's columns by name.
            columns = list(dict.fromkeys(column for row in rows for column in row))
            return spark.createDataFrame([tuple(map(row.get, columns)) for row in rows], columns)
        except (TypeError, ValueError) as error:
            raise IPSError(
                f"{table}: the columns and types of {name} cannot be inferred from its rows ({error}). Give "
                "dicts, or a DataFrame from lake.spark.createDataFrame(rows, schema)."
            ) from None


def _for_a_test(definition: Definition) -> Definition:
    """The definition without its storage locations, and without options that could refuse or skip a batch."""
    output = definition.output
    assert output
    properties = {k: v for k, v in output.table_properties.items() if not k.endswith(("path", "location"))}
    strategy = Auto("incremental") if output.strategy == Auto() else output.strategy
    return replace(
        definition,
        sources={
            n: replace(s, table=_test_table(s), catalog=None, start="full", branch="main", pin=False)
            for n, s in definition.sources.items()
        },
        lookups={name: SourceDefinition(_test_table(lookup)) for name, lookup in definition.lookups.items()},
        output=replace(
            output,
            strategy=strategy,
            table_properties=properties,
            audits=(),
            quarantine_table=None,
            partition_expr=None,
        ),
        fallback="full_refresh",
        linger_seconds=0,
    )


def _test_table(source: SourceDefinition) -> str:
    """A test has one catalog, in which tables from two real ones must not share a name."""
    return f"{source.catalog.resolved_name()}_{source.table}" if source.catalog else source.table


def _assert_history_passes(replay: Replay, history: generator.History) -> None:
    __tracebackhide__ = True
    if (first := replay.first_failure(history)) is None:
        return
    failures = {history[: first.batch + 1]: first}

    def fails(smaller: generator.History) -> int | None:
        found = replay.first_failure(smaller)
        if found is None or not found.is_like(first):
            return None
        failures[smaller[: found.batch + 1]] = found
        return found.batch

    smallest = generator.shrink(history[: first.batch + 1], fails)
    raise AssertionError(replay.report(smallest, failures[smallest])) from failures[smallest].error
