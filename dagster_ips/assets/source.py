"""Name the tables that an incremental asset reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any

import dagster as dg

from dagster_ips.arguments import check_table_name
from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.dagster_internals import ObjectText
from dagster_ips.batch.definition import SourceDefinition, SourceOptions
from dagster_ips.errors import DefinitionError

TABLE = "dagster_ips/table"
CATALOG = "dagster_ips/catalog"
CoercibleToAssetKey = dg.AssetKey | str | Sequence[str]
AssetLike = dg.AssetSpec | dg.AssetsDefinition | dg.SourceAsset | CoercibleToAssetKey


def table_spec(
    table: str, io_manager_key: str, *, metadata: Mapping[str, Any] | None, **spec_arguments: Any
) -> dg.AssetSpec:
    """An `AssetSpec` whose metadata names its Iceberg table."""
    metadata = {TABLE: table, "dagster/table_name": table, **(metadata or {})}
    return dg.AssetSpec(metadata=metadata, **spec_arguments).with_io_manager_key(io_manager_key)


def _check_catalog(table: str, catalog: object) -> None:
    if not isinstance(catalog, IcebergCatalog | None):
        raise DefinitionError(f"{table}: catalog is a {type(catalog).__name__}. Give an IcebergCatalog.")


def catalog_in(metadata: Mapping[str, Any]) -> IcebergCatalog | None:
    found = getattr(metadata.get(CATALOG), "declared", None)
    return found if isinstance(found, IcebergCatalog) else None


def iceberg_source(
    table: str,
    *,
    catalog: IcebergCatalog | None = None,
    io_manager_key: str = "ips",
    key: CoercibleToAssetKey | None = None,
    description: str | None = None,
    group_name: str | None = None,
    kinds: Set[str] | None = frozenset({"iceberg"}),
    metadata: Mapping[str, Any] | None = None,
    **spec_arguments: Any,
) -> dg.AssetSpec:
    """Declare an Iceberg table that something outside Dagster writes.

    Args:
        table: `namespace.table`. By default the asset's key is `namespace/table`.
        catalog: The catalog that holds the table, if that is not the IO manager's.
        io_manager_key: The `IPSIOManager` that loads the table for ordinary assets.
        key: The asset's key, in place of the default.
        description: Shown in the UI.
        group_name: The asset's group.
        kinds: The icons that the UI shows.
        metadata: The asset's definition metadata.
        **spec_arguments: Any other argument of `AssetSpec`, such as `owners` and `partitions_def`.

    Returns:
        An external asset, to list in `Definitions` and to name in an incremental asset's `sources`.

    Raises:
        DefinitionError: If `table` is not `namespace.table`.

    Example:
        ```python
        import dagster as dg

        import dagster_ips as ips

        plays = ips.iceberg_source("raw.plays", description="Written by the ingestion service.")
        assert plays.key == dg.AssetKey(["raw", "plays"])
        ```
    """
    _check_catalog(table, catalog)
    if catalog:
        shown_name = getattr(catalog.name, "env_var_name", catalog.name)
        metadata = {CATALOG: ObjectText.of(catalog, shown_name), **(metadata or {})}
    return table_spec(
        check_table_name(table),
        io_manager_key,
        key=table.split(".") if key is None else key,
        description=description,
        group_name=group_name,
        kinds=kinds,
        metadata=metadata,
        **spec_arguments,
    )


@dataclass(frozen=True)
class Source(SourceOptions):
    """How an incremental asset reads one table.

    Args:
        asset: An `iceberg_source`, or an incremental or landing asset. With `table`, any asset or key.
        columns: For each target column that the strategy names and the source lacks, the SQL expression that
            computes it from the source's columns.
        range_columns: Source columns for which each batch reports the range of changed values.
        start: Where the first run starts. `"full"` reads the whole table. `"latest"`, a snapshot id or a time
            reads only what is committed after that point.
        deletes: `"ignore"` keeps rows in the target after the source has deleted them, for a source that
            has a retention period.
        rewrites: With `deletes="ignore"`, what to do if an overwrite adds rows that may be new versions of
            rows already processed. `"refuse"` fails the run, and `"append"` treats them as new rows.
        branch: The Iceberg branch to read.
        max_snapshots: The most snapshots in one batch.
        max_files: The most added files in one batch.
        max_rows: The most added rows in one batch.
        event_time: The column whose greatest value is the source's watermark.
        pin: Keep an Iceberg tag on the last snapshot read, so that the snapshot cannot expire. `"lazy"`
            writes the tag only once the snapshot nears the table's expiry age, and `False` never writes it.
        align: Read only a version of this table that reflects the same snapshots as the asset's other sources
            do, of any upstream table that they share. With `False`, the latest version is read.
        table: `namespace.table`, if `asset` does not name its table.
        catalog: The catalog that holds the table, if that is not the IO manager's and `asset` names none.

    Raises:
        DefinitionError: If an argument is invalid, or neither the asset nor `table` names the table.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        # The source keeps 30 days, and the archive keeps everything.
        source = ips.Source(ips.iceberg_source("raw.plays"), deletes="ignore", max_rows=10_000_000)

        @ips.incremental_asset("archive.plays", sources={"plays": source}, strategy=ips.AppendRows())
        def archive(plays: DataFrame) -> DataFrame:
            return plays
        ```
    """

    asset: AssetLike
    _: KW_ONLY
    table: str | None = None
    catalog: IcebergCatalog | None = None

    def __post_init__(self) -> None:
        self.to_definition()

    @property
    def spec(self) -> dg.AssetSpec | None:
        """The asset's spec, or `None` if the asset was given only by its key."""
        if isinstance(self.asset, dg.AssetsDefinition):
            if len(self.asset.keys) != 1:
                raise DefinitionError(
                    f"{self.table or 'Source'}: the AssetsDefinition holds {len(self.asset.keys)} assets. "
                    "Give the key of one of them, and table=."
                )
            return self.asset.get_asset_spec()
        return self.asset if isinstance(self.asset, dg.AssetSpec) else None

    @property
    def key(self) -> dg.AssetKey:
        if isinstance(self.asset, str):
            return dg.AssetKey.from_user_string(self.asset)
        if isinstance(self.asset, dg.AssetKey):
            return self.asset
        if isinstance(self.asset, Sequence) and not isinstance(self.asset, dg.AssetSpec):
            return dg.AssetKey(self.asset)
        return (self.spec or self.asset).key

    def to_definition(self) -> SourceDefinition:
        table = self.table or (self.spec.metadata.get(TABLE) if self.spec else None)
        if table is None:
            raise DefinitionError(
                f"{self.key.to_user_string()}: this asset does not say which Iceberg table it is. To read a "
                "table, give iceberg_source('namespace.table') as the source. For an asset that writes one, "
                "give Source(asset, table='namespace.table')."
            )
        _check_catalog(table, self.catalog)
        catalog = self.catalog or (catalog_in(self.spec.metadata) if self.spec else None)
        return SourceDefinition(table, catalog=catalog, **self.options())
