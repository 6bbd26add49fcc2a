"""A namespace of one test's own on a deployment, and the few things that tests do there."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import dagster as dg
from pyspark.sql import DataFrame, SparkSession, functions as F

from dagster_ips import (
    IcebergCatalog,
    IPSIOManager,
    RecomputeKeys,
    Source,
    build_ips_sensor,
    doctor,
    iceberg_source,
    incremental_asset,
)

MERGE_ON_READ = {f"write.{change}.mode": "merge-on-read" for change in ("delete", "update", "merge")}


def seconds_by_account(plays: DataFrame) -> DataFrame:
    return plays.groupBy("account").agg(F.sum("seconds").alias("seconds"))


SECONDS_BY_ACCOUNT = "SELECT account, sum(seconds) FROM {plays} GROUP BY account"


@dataclass
class Site:
    """Its source is `plays` and its target `target`. In SQL they are written `{plays}` and `{target}`."""

    catalog: IcebergCatalog
    spark: SparkSession
    namespace: str = field(default_factory=lambda: f"n{uuid.uuid4().hex[:8]}")
    instance: dg.DagsterInstance = field(default_factory=dg.DagsterInstance.ephemeral)
    sensor_cursor: str | None = None
    pin: bool = True

    @property
    def source(self) -> str:
        return f"{self.namespace}.plays"

    @property
    def target(self) -> str:
        return f"{self.namespace}.target"

    @property
    def icdc_namespace(self) -> str:
        return f"{self.namespace}_icdc"

    @property
    def resources(self) -> dict[str, IPSIOManager]:
        return {"ips": IPSIOManager(catalog=self.catalog, icdc_namespace=self.icdc_namespace)}

    def sql(self, statement: str) -> list[tuple[Any, ...]]:
        name = self.catalog.name
        query = statement.format(catalog=name, plays=f"{name}.{self.source}", target=f"{name}.{self.target}")
        return sorted(tuple(row) for row in self.spark.sql(query).collect())

    def create_plays(self, properties: dict[str, str] | None = None) -> None:
        self.sql(f"CREATE NAMESPACE {{catalog}}.{self.namespace}")
        pairs = ", ".join(f"'{k}'='{v}'" for k, v in {"format-version": "2", **(properties or {})}.items())
        self.sql(
            "CREATE TABLE {plays} (id INT, account STRING, day DATE, seconds BIGINT) USING iceberg "
            f"PARTITIONED BY (day) TBLPROPERTIES ({pairs})"
        )
        self.insert(
            (1, "ann", 1, 10), (2, "bob", 1, 20), (3, "ann", 2, 30), (4, "cy", 2, 40), (5, "di", 5, 50)
        )

    def insert(self, *plays: tuple[int, str, int, int]) -> None:
        """Each play is an id, an account, a day of January 2026 and seconds."""
        rows = ", ".join(
            f"({id_}, '{who}', DATE '2026-01-{day:02}', {secs})" for id_, who, day, secs in plays
        )
        self.sql(f"INSERT INTO {{plays}} (id, account, day, seconds) VALUES {rows}")

    def asset(
        self,
        function: Callable[..., Any] = seconds_by_account,
        strategy: Any = None,
        **arguments: Any,
    ) -> dg.AssetsDefinition:
        return incremental_asset(
            table=self.target,
            sources={"plays": Source(iceberg_source(self.source), pin=self.pin)},
            strategy=strategy or RecomputeKeys(["account"]),
            **arguments,
        )(function)

    def attempt(self, asset: dg.AssetsDefinition, **arguments: Any) -> dg.ExecuteInProcessResult:
        return dg.materialize(
            [iceberg_source(self.source), asset],
            resources=self.resources,
            instance=self.instance,
            **{"raise_on_error": False, **arguments},
        )

    def run(self, asset: dg.AssetsDefinition, **arguments: Any) -> str:
        """Materialize the asset, and return the run's mode."""
        result = self.attempt(asset, raise_on_error=True, **arguments)
        metadata = result.get_asset_materialization_events()[-1].materialization.metadata
        return str(metadata["dagster_ips/mode"].value)

    def failure(self, asset: dg.AssetsDefinition) -> str:
        """Materialize the asset, and return the messages of the error that must end the run."""
        (event,) = self.attempt(asset).get_step_failure_events()
        error, messages = event.step_failure_data.error, []
        while error:
            messages.append(error.message)
            error = error.cause
        return "\n".join(messages)

    def tick(self, asset: dg.AssetsDefinition) -> Any:
        """Evaluate the sensor once, with the cursor that its last tick left."""
        sensor = build_ips_sensor()
        defs = dg.Definitions(
            [iceberg_source(self.source), asset], sensors=[sensor], resources=self.resources
        )
        with dg.build_sensor_context(
            self.instance, self.sensor_cursor, definitions=defs, resources=self.resources
        ) as context:
            tick = sensor.evaluate_tick(context)
        self.sensor_cursor = tick.cursor
        return tick

    def diagnose(self, asset: dg.AssetsDefinition) -> dict[str, Any]:
        """What `doctor` finds, by check."""
        defs = dg.Definitions([iceberg_source(self.source), asset], resources=self.resources)
        return {each.check: each for each in doctor(defs)}

    def assert_target_equals(self, query: str = SECONDS_BY_ACCOUNT) -> None:
        assert self.sql("SELECT * FROM {target}") == self.sql(query)

    def logs(self) -> list[dg.EventLogEntry]:
        return [entry for run_id in self.instance.get_run_ids() for entry in self.instance.all_logs(run_id)]
