"""Do the daemon's job in this process: tick the sensor and execute the runs that it asks for."""

import logging
from collections.abc import Iterator

import dagster as dg


def run_until_idle(defs: dg.Definitions, instance: dg.DagsterInstance) -> Iterator[dg.ExecuteInProcessResult]:
    """Yield the result of each run, until a tick asks for none. A failed run raises its error."""
    sensor = defs.resolve_sensor_def("ips_sensor")
    while True:
        with dg.build_sensor_context(
            instance=instance, definitions=defs, resources=defs.resources
        ) as context:
            context.log.setLevel(logging.WARNING)
            tick = sensor.evaluate_tick(context)
        if not tick.run_requests:
            return
        for request in tick.run_requests:
            yield defs.resolve_implicit_global_asset_job_def().execute_in_process(
                instance=instance,
                asset_selection=request.asset_selection,
                partition_key=request.partition_key,
                run_config={**request.run_config, "loggers": {"console": {"config": {"log_level": "ERROR"}}}},
                tags=request.tags,
            )
