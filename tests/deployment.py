"""Definitions with a sensor, ticked and launched by hand."""

import dagster as dg

from dagster_ips import build_ips_sensor
from tests.lake import QUIET


class Deployment:
    def __init__(self, lake, *assets, **options):
        self.lake, self.sensor = lake, build_ips_sensor(**options)
        self.defs = dg.Definitions(
            lake.with_upstreams(assets), sensors=[self.sensor], resources={"ips": lake.manager}
        )

    def tick(self):
        with dg.build_sensor_context(
            self.lake.instance, definitions=self.defs, resources={"ips": self.lake.manager}
        ) as context:
            result = self.sensor.evaluate_tick(context)
        for event in result.asset_events:
            self.lake.instance.report_runless_asset_event(event)
        return result

    def launch(self, request):
        job = self.defs.resolve_implicit_global_asset_job_def()
        return job.execute_in_process(
            {**QUIET, **request.run_config},
            instance=self.lake.instance,
            asset_selection=request.asset_selection,
            tags=request.tags,
            raise_on_error=False,
        )
