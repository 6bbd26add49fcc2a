"""Cron schedules: one that runs an incremental asset in place of the sensor, and one that verifies it."""

from typing import Literal

import dagster as dg

from dagster_ips.assets.dagster_internals import DEFER_EVENTS_TAG
from dagster_ips.assets.op_builder import op_name
from dagster_ips.assets.run_tags import BATCH_TAG
from dagster_ips.components.base import Attributes
from dagster_ips.components.generated_fields import with_fields_of
from dagster_ips.operations.verify.check import build_verify_check

SCHEDULED_TAG = "ips/scheduled"
"""The tag on a scheduled asset, which the sensor of `IPSComponent` skips."""


class ScheduleAttributes(Attributes):
    """When the asset runs."""

    cron: str
    timezone: str | None = None
    default_status: Literal["running", "stopped"] = "running"

    def build(self, asset: dg.AssetsDefinition, *, has_verify_check: bool) -> dg.ScheduleDefinition:
        name, partitions = op_name(asset.key), asset.partitions_def
        selection: dg.AssetSelection = dg.AssetSelection.assets(asset.key)
        if has_verify_check:
            selection -= dg.AssetSelection.checks(dg.AssetCheckKey(asset.key, "verify"))

        def request() -> dg.RunRequest | dg.SkipReason:
            key = partitions.get_last_partition_key() if partitions else None
            if partitions and key is None:
                return dg.SkipReason("The asset has no partition yet, and Dagster needs one for a run.")
            # Dagster requires a partition key. Without these tags, the run would backfill that partition and
            # mark it as materialized.
            tags = {BATCH_TAG: "schedule", **({DEFER_EVENTS_TAG: "true"} if key else {})}
            return dg.RunRequest(partition_key=key, tags=tags)

        return dg.schedule(
            self.cron,
            name=f"{name}_schedule",
            job=dg.define_asset_job(f"{name}_job", selection),
            execution_timezone=self.timezone,
            default_status=dg.DefaultScheduleStatus[self.default_status.upper()],
        )(request)


@with_fields_of(build_verify_check, only=["ignore", "tolerance", "sample_keys", "sample_partitions"])
class VerifyAttributes(Attributes):
    """An asset check that runs `verify`. The fields are as for `build_verify_check`."""

    cron: str | None = None
    timezone: str | None = None
    default_status: Literal["running", "stopped"] = "running"

    def build(self, asset: dg.AssetsDefinition) -> dg.Definitions:
        return build_verify_check(
            asset,
            cron_schedule=self.cron,
            execution_timezone=self.timezone,
            default_status=dg.DefaultScheduleStatus[self.default_status.upper()],
            **self.given("cron", "timezone", "default_status"),
        )
