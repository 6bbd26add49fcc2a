"""The code location that workspace.yaml loads."""

import dagster as dg

from dagster_ips import IcebergCatalog, IPSIOManager, build_ips_sensor
from example_project.flights import assets as flights
from example_project.late_report.assets import late_events
from example_project.playback import assets as playback
from example_project.settings import catalog_from_environment


def build_definitions(catalog: IcebergCatalog) -> dg.Definitions:
    """Both pipelines and their sensor, on a catalog."""
    return dg.Definitions(
        assets=[
            playback.playback,
            playback.test_accounts,
            playback.playback_daily,
            playback.playback_daily_agg,
            playback.playback_rolling_7d,
            flights.flights,
            flights.airlines,
            flights.carrier_delays_daily,
            late_events,
        ],
        sensors=[
            build_ips_sensor(
                # The report is made on demand, and catches up with all that arrived since the last one.
                dg.AssetSelection.all() - dg.AssetSelection.assets(late_events),
                default_status=dg.DefaultSensorStatus.RUNNING,
                minimum_interval_seconds=5,
            )
        ],
        resources={"ips": IPSIOManager(catalog=catalog)},
        # The steps of a run then share one Spark session.
        executor=dg.in_process_executor,
    )


defs = build_definitions(catalog_from_environment())
