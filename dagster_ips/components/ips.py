"""The catalog, the IO manager and the sensor from `defs.yaml`."""

from typing import Any, Literal

import dagster as dg
from pydantic import Field

from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.assets.sensor import build_ips_sensor
from dagster_ips.components.base import Attributes, YamlComponent
from dagster_ips.components.catalog import CatalogAttributes
from dagster_ips.components.generated_fields import with_fields_of
from dagster_ips.components.scaffolding import IPSScaffolder
from dagster_ips.components.schedule import SCHEDULED_TAG

_SENSOR_OPTIONS = (
    "max_attempts",
    "backoff_seconds",
    "one_run_per_asset",
    "heartbeat_timeout_seconds",
    "linger_seconds",
)


@with_fields_of(build_ips_sensor, only=_SENSOR_OPTIONS)
class SensorAttributes(Attributes):
    """The arguments of `build_ips_sensor`."""

    name: str | None = None
    """By default the IO manager's key, followed by `_sensor`."""
    selection: str | None = None
    """In Dagster's selection syntax. By default every incremental asset that has no schedule."""
    default_status: Literal["running", "stopped"] = "running"
    minimum_interval_seconds: int = 30

    def build(self, io_manager_key: str) -> dg.SensorDefinition:
        chosen = dg.AssetSelection.from_string(self.selection) if self.selection else dg.AssetSelection.all()
        return build_ips_sensor(
            chosen - dg.AssetSelection.tag(SCHEDULED_TAG, "true"),
            name=self.name or f"{io_manager_key}_sensor",
            io_manager_key=io_manager_key,
            minimum_interval_seconds=self.minimum_interval_seconds,
            default_status=dg.DefaultSensorStatus[self.default_status.upper()],
            **self.model_dump(include=set(_SENSOR_OPTIONS)),
        )


@dg.scaffold_with(IPSScaffolder)
class IPSComponent(YamlComponent):
    """The Iceberg catalog, IO manager and sensor that a project's incremental assets share.

    The YAML form of `IPSIOManager` and `build_ips_sensor`. Only `catalog` is required.

    Raises:
        DefinitionError: At load, if an attribute is invalid. The message names the file and line.

    Example:
        ```yaml
        type: dagster_ips.IPSComponent
        attributes:
          catalog: {local: warehouse}
          sensor: {minimum_interval_seconds: 10}
        ```
    """

    catalog: CatalogAttributes
    sensor: SensorAttributes | bool = True
    """The sensor's options, or `false` for none."""
    icdc_namespace: str = "ips_icdc"
    tuning: dict[str, int] = Field(default={})
    """Size thresholds to override, by name. They change a batch's cost, and never its result."""
    upkeep: bool = True
    """Whether runs compact their own tables and expire their snapshots, where that is worth the cost."""
    driver: Any = None
    """A template variable that holds a `PipesDriver`, to run batches in a remote Spark driver."""
    io_manager_key: str = "ips"

    def definitions(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        catalog = self.catalog.build(context.project_root)
        sensor = SensorAttributes() if self.sensor is True else self.sensor
        return dg.Definitions(
            resources={
                self.io_manager_key: IPSIOManager(
                    catalog=catalog,
                    icdc_namespace=self.icdc_namespace,
                    tuning=self.tuning,
                    upkeep=self.upkeep,
                    driver=self.driver,
                )
            },
            sensors=[sensor.build(self.io_manager_key)] if sensor else [],
        )
