"""Dagster components: the same assets from YAML and SQL, with no Python."""

from dagster_ips.components.incremental_asset import IncrementalAssetComponent
from dagster_ips.components.ips import IPSComponent
from dagster_ips.components.tables import IcebergSourceComponent
from dagster_ips.components.view import ViewComponent

__all__ = ["IPSComponent", "IcebergSourceComponent", "IncrementalAssetComponent", "ViewComponent"]
