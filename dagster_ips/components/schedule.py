"""A cron schedule that runs an incremental asset in place of the sensor."""

from typing import Literal

import dagster as dg

from dagster_ips.assets.op_builder import op_name
from dagster_ips.assets.run_tags import BATCH_TAG
from dagster_ips.components.base import Attributes

SCHEDULED_TAG = "ips/scheduled"
"""The tag on a scheduled asset, which the sensor of `IPSComponent` skips."""


class ScheduleAttributes(Attributes):
    """When the asset runs."""

    cron: str
    timezone: str | None = None
    default_status: Literal["running", "stopped"] = "running"

    def build(self, asset: dg.AssetsDefinition) -> dg.ScheduleDefinition:
        name, partitions = op_name(asset.key), asset.partitions_def

        def request() -> dg.RunRequest | dg.SkipReason:
            key = partitions.get_last_partition_key() if partitions else None
            if partitions and key is None:
                return dg.SkipReason("The asset has no partition yet, and Dagster needs one for a run.")
            # Without the tag, the run would also backfill the partition whose key Dagster requires.
            return dg.RunRequest(partition_key=key, tags={BATCH_TAG: "schedule"})

        return dg.schedule(
            self.cron,
            name=f"{name}_schedule",
            job=dg.define_asset_job(f"{name}_job", dg.AssetSelection.assets(asset.key)),
            execution_timezone=self.timezone,
            default_status=dg.DefaultScheduleStatus[self.default_status.upper()],
        )(request)
