"""The catalogs that a run connects to: the one that holds the targets, and any that sources name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.lake import Lake
from dagster_ips.spark.config.settings import without_unused_bundles


class CatalogConfig(Protocol):
    """The part of `IcebergCatalog` that a batch needs, so that this layer does not import Dagster."""

    spark_properties: dict[str, str]
    read_only: bool

    def resolved_name(self) -> str: ...
    def resolved_properties(self) -> dict[str, Any]: ...
    def load(self) -> Any: ...
    def secrets(self) -> list[str]: ...
    def spark_config(self) -> dict[str, str]: ...


class Catalogs:
    """One client for each catalog, by name.

    Each client masks the secrets of every catalog in its messages.
    """

    def __init__(self, own: CatalogConfig, retry_timeout_seconds: float) -> None:
        self._retry_timeout_seconds = retry_timeout_seconds
        self._secrets: list[str] = []
        self._checked: list[CatalogConfig] = []
        self.configs: dict[str, CatalogConfig] = {}
        self.lakes: dict[str, Lake] = {}
        self.own = self._add(own)

    def open(self, config: CatalogConfig | None, table: str) -> Lake:
        """The client of a source's catalog. `None` stands for the run's own."""
        if config is None:
            return self.own
        name = config.resolved_name()
        if name not in self.lakes:
            self._add(config)
        elif not any(config is each for each in self._checked):
            if config.resolved_properties() != self.configs[name].resolved_properties():
                raise DefinitionError(
                    f"{table}: its catalog is named {name!r}, but another catalog with different properties "
                    "has the same name. Spark needs a unique name for each catalog. Rename one, with "
                    "IcebergCatalog(name=...)."
                )
            self._checked.append(config)
        return self.lakes[name]

    def spark_settings(self, name: str) -> Mapping[str, str]:
        config = self.configs[name]
        own_packages = config.spark_properties.get("spark.jars.packages", "")
        return without_unused_bundles(name, config.spark_config(), self.lakes[name].schemes, own_packages)

    def are_all_sql(self) -> bool:
        return all(lake.is_sql for lake in self.lakes.values())

    def close(self) -> None:
        for lake in self.lakes.values():
            lake.close()

    def _add(self, config: CatalogConfig) -> Lake:
        name = config.resolved_name()
        self._secrets += config.secrets()
        self._checked.append(config)
        self.configs[name] = config
        self.lakes[name] = Lake(
            name,
            config.load,
            secrets=self._secrets,
            retry_timeout_seconds=self._retry_timeout_seconds,
            is_read_only=config.read_only,
        )
        return self.lakes[name]
