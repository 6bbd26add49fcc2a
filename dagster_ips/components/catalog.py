"""An Iceberg catalog from `defs.yaml`."""

from collections.abc import Mapping
from pathlib import Path

import dagster as dg
from pydantic import Field

from dagster_ips.arguments import as_text
from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.components.base import Attributes, Scalar


class FromEnvironment(Attributes):
    """An environment variable that is read when needed. Neither the UI nor an error shows its value."""

    env: str


def _properties(given: Mapping[str, Scalar | FromEnvironment]) -> dict[str, str]:
    return {k: dg.EnvVar(v.env) if isinstance(v, FromEnvironment) else as_text(v) for k, v in given.items()}


class CatalogAttributes(Attributes):
    """The arguments of `IcebergCatalog`."""

    name: str = "lake"
    local: str | None = None
    """A folder, relative to the project's root, for a SQLite catalog and its tables."""
    properties: dict[str, Scalar | FromEnvironment] = Field(default={})
    """PyIceberg's catalog properties. Write a secret as `{env: NAME}`."""
    spark_properties: dict[str, Scalar | FromEnvironment] = Field(default={})
    """Spark settings, which start with `spark.`, and catalog properties under their Java names."""
    pyiceberg_only: list[str] = Field(default=[])
    jars: list[str] | None = None
    secret_properties: list[str] = Field(default=[])
    read_only: bool = False
    """For a catalog of sources: write nothing to it, not even a pin."""

    def build(self, root: Path) -> IcebergCatalog:
        local = IcebergCatalog.local(root / Path(self.local).expanduser()).properties if self.local else {}
        return IcebergCatalog(
            name=self.name,
            properties={**local, **_properties(self.properties)},
            spark_properties=_properties(self.spark_properties),
            pyiceberg_only=self.pyiceberg_only,
            jars=self.jars,
            secret_properties=self.secret_properties,
            read_only=self.read_only,
        )
