"""Incremental processing of Iceberg tables for Dagster and Spark."""

from dagster_ips.asset_decorator import incremental_asset
from dagster_ips.batch.changes import Changes
from dagster_ips.catalog import IcebergCatalog
from dagster_ips.components import IcebergSourceComponent, IncrementalAssetComponent, IPSComponent
from dagster_ips.consumer import Capture, Consumer, changes_between
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.io_manager import IPSIOManager
from dagster_ips.landing import landing_asset
from dagster_ips.maintenance import build_maintenance_job
from dagster_ips.operations.clean import clean
from dagster_ips.operations.plan import plan
from dagster_ips.operations.reset import reset
from dagster_ips.operations.status import status
from dagster_ips.operations.verify import verify
from dagster_ips.sensor import build_ips_sensor
from dagster_ips.source import Source, iceberg_source
from dagster_ips.spark.audits import Audit
from dagster_ips.spark.strategies.append_rows import AppendRows
from dagster_ips.spark.strategies.external_write import ExternalWrite
from dagster_ips.spark.strategies.merge_aggregates import MergeAggregates
from dagster_ips.spark.strategies.merge_rows import MergeRows
from dagster_ips.spark.strategies.recompute_keys import RecomputeKeys
from dagster_ips.spark.strategies.recompute_range import RecomputeRange

__all__ = [
    "AppendRows",
    "Audit",
    "Capture",
    "ChangeRange",
    "Changes",
    "Consumer",
    "ExternalWrite",
    "IPSComponent",
    "IPSError",
    "IPSIOManager",
    "IcebergCatalog",
    "IcebergSourceComponent",
    "IncrementalAssetComponent",
    "MergeAggregates",
    "MergeRows",
    "RecomputeKeys",
    "RecomputeRange",
    "Source",
    "build_ips_sensor",
    "build_maintenance_job",
    "changes_between",
    "clean",
    "iceberg_source",
    "incremental_asset",
    "landing_asset",
    "plan",
    "reset",
    "status",
    "verify",
]
