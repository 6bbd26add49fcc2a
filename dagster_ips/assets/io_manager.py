"""The IO manager, which gives incremental assets their catalog, Spark session and run config."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dagster as dg
from dagster_pyspark import LazyPySparkResource, PySparkResource
from pydantic import Field, PrivateAttr
from pyspark.sql import DataFrame, SparkSession

from dagster_ips.arguments import resolve
from dagster_ips.assets import dagster_internals, heartbeat
from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.incremental import known_definitions
from dagster_ips.assets.metadata import table_metadata
from dagster_ips.assets.source import TABLE, catalog_in
from dagster_ips.assets.task import Driver, SourceConfig
from dagster_ips.assets.whole_table import read_whole, write_whole
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG
from dagster_ips.batch.environment import LOG, Environment
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.spark.tuning import check_overrides

INCREMENTAL_OP = "dagster_ips/incremental"
RUN_PARTITION = "run_partition"
"""The input config in which the sensor gives the partition that Dagster needs for a run's steps."""


@dataclass(frozen=True)
class Published:
    """The output of an asset that has published its table already."""

    table: str


class PySparkInRuns(LazyPySparkResource):
    """Replaces a `PySparkResource`, which would also start a JVM in the sensor and in CLI commands."""

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        if context.run:
            _ = self.spark_session


class IPSIOManager(dg.ConfigurableIOManager):
    """Reads changes from Iceberg tables, and publishes data and cursors together.

    For an ordinary asset it loads a table whole, and replaces a table with the DataFrame returned. That
    table's name is the asset's `dagster/table_name` metadata, or else its key joined by dots.

    Args:
        catalog: Holds the targets, and each source that names no catalog of its own.
        pyspark: A dagster-pyspark resource. By default a session is started with `catalog.spark_config()`
            when one is first needed. A session that is active already is used, and never stopped.
        icdc_namespace: The namespace for ICDC tables, which expose a source's changed files without a copy.
        tuning: Size thresholds to override, by name. They change a batch's cost, and never its result.
        upkeep: Whether runs compact their own tables and expire their old snapshots.
        driver: A `PipesDriver`, to run incremental assets' batches in a Spark driver outside the step.

    Raises:
        DefinitionError: If `tuning` has an unknown name, or a value that is out of range, or if the catalog
            is read-only.
        IPSError: In a run, if an ordinary asset is partitioned, returns no DataFrame, or would replace an
            incremental asset's table.

    Example:
        ```python
        import dagster as dg
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        plays = ips.iceberg_source("raw.plays")

        @dg.asset(key_prefix="analytics", ins={"plays": dg.AssetIn(plays.key)}, io_manager_key="ips")
        def accounts(plays: DataFrame) -> DataFrame:
            return plays.select("account").distinct()

        manager = ips.IPSIOManager(catalog=ips.IcebergCatalog.local("warehouse"))
        defs = dg.Definitions(assets=[plays, accounts], resources={"ips": manager})
        ```
    """

    catalog: IcebergCatalog
    pyspark: dg.ResourceDependency[LazyPySparkResource | PySparkResource | None] = None  # type: ignore[assignment]
    icdc_namespace: str = "ips_icdc"
    tuning: dict[str, int] = Field(default={})
    upkeep: bool = True
    driver: dg.ResourceDependency[Driver | None] = None  # type: ignore[assignment]
    _teardown_callbacks: list[Callable[[], None]] = PrivateAttr(default_factory=list)

    def __init__(self, **data: Any) -> None:
        check_overrides(data.get("tuning") or {})
        if getattr(data.get("catalog"), "read_only", False):
            raise DefinitionError(
                "IPSIOManager: the manager's catalog holds the targets, so it cannot have read_only=True. "
                "Give a read-only catalog as Source(catalog=...)."
            )
        if not isinstance(driver := data.get("driver"), Driver | None):
            raise DefinitionError(
                f"IPSIOManager: driver is a {type(driver).__name__}. Give PipesDriver(client, ...), with the "
                "arguments of the client's run()."
            )
        if type(eager := data.get("pyspark")) is PySparkResource:
            data["pyspark"] = PySparkInRuns(spark_config=eager.spark_config)
        super().__init__(**data)

    @classmethod
    def input_config_schema(cls) -> dict[str, dg.Field]:
        def optional(config_type: Any, description: str) -> dg.Field:
            return dg.Field(dg.Noneable(config_type), is_required=False, description=description)

        return {
            "full_refresh": dg.Field(
                bool,
                default_value=False,
                description="Set to true to rebuild this incremental asset from all its sources. The run tag "
                f"{FULL_REFRESH_TAG}=true does so for every asset of the run.",
            ),
            "discard_history": optional(
                bool, "Set to true to let a full refresh or a backfill erase what the sources no longer have."
            ),
            "from_snapshot": optional(
                dg.Any,
                "The cursor when the run was requested. For information only: the run starts at the stored "
                "cursor.",
            ),
            "to_snapshot": optional(
                dg.Any,
                "The last snapshot to process. Ignored unless it lies between the cursor and the source's "
                "head.",
            ),
            "icdc_table": optional(str, "The prefix of the ICDC table's name."),
            "ranges": optional(
                dict, "The ranges of changed values when the run was requested. For information only."
            ),
            RUN_PARTITION: optional(
                str, "Set by the sensor, as Dagster needs a partition. It selects no rows."
            ),
        }

    @contextmanager
    def environment(
        self, log: logging.Logger = LOG, run_id: str | None = None, *, retry_timeout_seconds: float = 30
    ) -> Iterator[Environment]:
        """A connection to the catalog, and Spark on demand."""
        env = Environment.connect(
            self.catalog,
            self.icdc_namespace,
            retry_timeout_seconds=retry_timeout_seconds,
            spark_config=self._spark_config(),
            start_spark=self._start_spark,
        )
        with closing(env):
            yield replace(
                env,
                log=log,
                run_id=run_id,
                tuning_overrides=self.tuning,
                does_upkeep=self.upkeep,
                consumers=known_definitions,
            )

    def on_teardown(self, callback: Callable[[], None]) -> None:
        """Call `callback` when Dagster tears this resource down."""
        self._teardown_callbacks.append(callback)

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        if context.run and context.instance:
            self.on_teardown(heartbeat.start(context.instance, context.run))
            if self.driver:
                self.on_teardown(partial(self.driver.forget, context.run.run_id))
            ops: Any = context.run.run_config.get("ops") or {}
            for op in ops.values():
                for source in ((op or {}).get("inputs") or {}).values():
                    if isinstance(source, Mapping) and source.get(RUN_PARTITION):
                        dagster_internals.lend_partition(context.run, source[RUN_PARTITION])

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        while self._teardown_callbacks:
            self._teardown_callbacks.pop()()

    def _spark_config(self) -> dict[str, Any]:
        """The resource's `spark_config`. Dagster passes an `EnvVar` in it to a run as `{"env": name}`."""
        given = self.pyspark.spark_config if self.pyspark else {}
        return {
            key: dg.EnvVar(value["env"]) if isinstance(value, Mapping) and set(value) == {"env"} else value
            for key, value in given.items()
        }

    def _start_spark(self, needed: Mapping[str, str]) -> SparkSession:
        resource, name = self.pyspark, self.catalog.resolved_name()
        if resource is None or type(resource) in (LazyPySparkResource, PySparkInRuns):
            own = {key: resolve(name, key, value) for key, value in self._spark_config().items()}
            is_complete = "spark.sql.extensions" in own or "spark.remote" in own
            settings = {} if is_complete else needed
            resource = LazyPySparkResource(spark_config={**settings, **own})
        session: SparkSession = resource.spark_session
        return session

    def load_input(self, context: dg.InputContext) -> SourceConfig | DataFrame:
        if INCREMENTAL_OP in context.op_def.tags:
            return SourceConfig.parse(context.name, context.config or {})
        upstream = context.upstream_output.definition_metadata if context.upstream_output else None
        metadata = {**(upstream or {}), **(context.definition_metadata or {})}
        table = _table(context.asset_key, metadata)
        if given := [
            key for key, value in (context.config or {}).items() if value is not None and value is not False
        ]:
            raise IPSError(
                f"{table}: an ordinary asset reads the whole table at its head, so the run config {given} "
                "would do nothing. Remove it."
            )
        with self.environment() as env, env.translating_errors(table):
            return read_whole(env, table, catalog_in(metadata))

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        if obj is None or isinstance(obj, Published):
            return
        table = _table(context.asset_key, context.definition_metadata or {})
        if context.has_asset_partitions:
            raise IPSError(
                f"{table}: an ordinary asset's DataFrame replaces the whole table, so it cannot be "
                "partitioned. Make it an incremental_asset with partition_expr."
            )
        with self.environment() as env, env.translating_errors(table):
            state = write_whole(env, table, obj)
            context.add_output_metadata(table_metadata(state, state.head))


def _table(key: dg.AssetKey, metadata: Mapping[str, Any]) -> str:
    named = metadata.get(TABLE) or metadata.get("dagster/table_name")
    table = str(getattr(named, "value", named) or ".".join(key.path))
    if "." not in table:
        raise IPSError(
            f"{table}: a table's name needs a namespace. Give the asset a key prefix, or the metadata "
            "{'dagster/table_name': 'namespace.table'}."
        )
    return table
