"""Incremental processing of Iceberg tables for Dagster and Spark."""

from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.decorator import incremental_asset
from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.assets.sensor import build_ips_sensor
from dagster_ips.assets.source import Source, iceberg_source
from dagster_ips.assets.sql.asset import sql_asset
from dagster_ips.assets.sql.view import View
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.components import (
    IcebergSourceComponent,
    IncrementalAssetComponent,
    IPSComponent,
    ViewComponent,
)
from dagster_ips.consumer.between import changes_between
from dagster_ips.consumer.capture import Capture
from dagster_ips.consumer.consumer import Consumer
from dagster_ips.engine.strategies.append_rows import AppendRows
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.engine.strategies.merge_aggregates import MergeAggregates
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.engine.strategies.recompute_keys import RecomputeKeys
from dagster_ips.engine.strategies.recompute_range import RecomputeRange
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.ranges import ChangeRange
from dagster_ips.landing.asset import landing_asset
from dagster_ips.maintenance.job import build_maintenance_job
from dagster_ips.operations.clean.command import clean
from dagster_ips.operations.doctor.command import doctor
from dagster_ips.operations.explain import explain
from dagster_ips.operations.plan import plan
from dagster_ips.operations.repair import repair_timestamps
from dagster_ips.operations.reset.command import reset
from dagster_ips.operations.status.command import status
from dagster_ips.operations.verify.check import build_verify_check
from dagster_ips.operations.verify.command import verify
from dagster_ips.pipes.driver import run_driver
from dagster_ips.pipes.launcher import PipesDriver
from dagster_ips.spark.audits import Audit

__version__ = "0.3.0"

__all__ = [
    "AppendRows",
    "ApplyChanges",
    "Audit",
    "Auto",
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
    "PipesDriver",
    "RecomputeKeys",
    "RecomputeRange",
    "Source",
    "View",
    "ViewComponent",
    "build_ips_sensor",
    "build_maintenance_job",
    "build_verify_check",
    "changes_between",
    "clean",
    "doctor",
    "explain",
    "iceberg_source",
    "incremental_asset",
    "landing_asset",
    "plan",
    "repair_timestamps",
    "reset",
    "run_driver",
    "sql_asset",
    "status",
    "verify",
]
