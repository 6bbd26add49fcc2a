"""The base of the components that declare one Iceberg table, and the component for an external table."""

from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field

from dagster_ips.arguments import as_text, check_table_name
from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.source import iceberg_source
from dagster_ips.components.attributes import PartitionsAttributes
from dagster_ips.components.base import Scalar, YamlComponent
from dagster_ips.components.catalog import CatalogAttributes
from dagster_ips.components.scaffolding import SourceScaffolder


class TableComponent(YamlComponent):
    """A table, with the attributes that Dagster gives any asset."""

    table: str
    """`namespace.table`, without the catalog."""
    key: str | None = None
    """The asset's key, as `a/b`. By default `namespace/table`."""
    description: str | None = None
    group_name: str | None = None
    owners: list[str] = Field(default=[])
    kinds: list[str] | None = None
    tags: dict[str, Scalar] = Field(default={})
    metadata: dict[str, Any] = Field(default={})
    deps: list[str] = Field(default=[])
    """Keys of further upstream assets, as `a/b`."""
    partitions_def: PartitionsAttributes | None = None
    freshness_policy: Any = None
    """A template that gives a `FreshnessPolicy`."""
    io_manager_key: str = "ips"

    @property
    def asset_key(self) -> dg.AssetKey:
        return dg.AssetKey.from_user_string(self.key) if self.key else dg.AssetKey(self.table.split("."))

    def upstream_spec(self) -> dg.AssetSpec:
        """The part of the asset's spec that a downstream asset needs: the key and the partitions."""
        partitions = self.partitions_def.build() if self.partitions_def else None
        return dg.AssetSpec(self.asset_key, partitions_def=partitions)

    def own_catalog(self, root: Path) -> IcebergCatalog | None:
        """The table's catalog, if that is not the IO manager's."""
        return None

    def asset_arguments(self) -> dict[str, Any]:
        check_table_name(self.table)
        arguments = {
            "key": self.asset_key,
            "description": self.description,
            "group_name": self.group_name,
            "owners": self.owners,
            "kinds": None if self.kinds is None else set(self.kinds),
            "tags": {name: as_text(value) for name, value in self.tags.items()},
            "metadata": self.metadata,
            "deps": [dg.AssetKey.from_user_string(key) for key in self.deps],
            "partitions_def": self.partitions_def and self.partitions_def.build(),
            "freshness_policy": self.template_value("freshness_policy", dg.FreshnessPolicy),
            "io_manager_key": self.io_manager_key,
        }
        return {name: value for name, value in arguments.items() if value is not None}

    def template_value(self, name: str, expected: type) -> Any:
        value = getattr(self, name)
        if value is not None and not isinstance(value, expected):
            raise ValueError(
                f"{name} is {value!r}. Give a template, in {{{{ }}}}, that makes a {expected.__name__}."
            )
        return value


@dg.scaffold_with(SourceScaffolder)
class IcebergSourceComponent(TableComponent):
    """An Iceberg table that something outside Dagster writes, for incremental assets to read.

    The YAML form of `iceberg_source`. Only `table` is required.

    Raises:
        DefinitionError: At load, if `table` is not `namespace.table` or another attribute is invalid. The
            message names the file and line.

    Example:
        ```yaml
        type: dagster_ips.IcebergSourceComponent
        attributes:
          table: raw.plays
          description: Written by the ingestion service.
        ```
    """

    catalog: CatalogAttributes | None = None
    """The catalog that holds the table, if that is not the IO manager's."""

    def own_catalog(self, root: Path) -> IcebergCatalog | None:
        return self.catalog.build(root) if self.catalog else None

    def definitions(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        catalog = self.own_catalog(context.project_root)
        return dg.Definitions(assets=[iceberg_source(self.table, catalog=catalog, **self.asset_arguments())])
