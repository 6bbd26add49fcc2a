"""The code location that workspace.yaml loads."""

import dagster as dg

from dagster_ips import IcebergCatalog, IPSIOManager, build_ips_sensor
from example_project.flights import assets as flights, star
from example_project.late_report.assets import late_events
from example_project.playback import assets as playback
from example_project.playback.stream import playback_from
from example_project.searches import assets as searches
from example_project.settings import Kafka, catalog_from_environment, kafka_from_environment
from example_project.subscriptions import assets as subscriptions


def build_definitions(catalog: IcebergCatalog, kafka: Kafka | None = None) -> dg.Definitions:
    """The pipelines and their sensor, on a catalog. With Kafka, a schedule lands the playback events."""
    every_minute = dg.ScheduleDefinition(
        name="land_playback",
        target=dg.AssetSelection.assets(playback.playback.key),
        cron_schedule="* * * * *",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    return dg.Definitions(
        assets=[
            playback_from(kafka) if kafka else playback.playback,
            playback.test_accounts,
            playback.playback_daily,
            playback.playback_daily_agg,
            playback.playback_rolling_7d,
            flights.flights,
            flights.airlines,
            flights.carrier_delays_daily,
            star.planes,
            star.airports,
            star.fleet_delays,
            star.most_delayed_destinations,
            subscriptions.subscription_changes,
            subscriptions.subscriptions,
            subscriptions.subscription_history,
            searches.searches,
            searches.searches_last_week,
            searches.searches_daily,
            late_events,
        ],
        schedules=[every_minute] if kafka else [],
        sensors=[
            build_ips_sensor(
                # The report is made on demand, and catches up with all that arrived since the last one.
                dg.AssetSelection.all() - dg.AssetSelection.assets(late_events),
                default_status=dg.DefaultSensorStatus.RUNNING,
                minimum_interval_seconds=1,  # As often as the daemon looks, which is every 5 s.
                # Both are short, so that an asset carries on soon after its run was killed.
                heartbeat_timeout_seconds=30,
                backoff_seconds=10,
            )
        ],
        resources={"ips": IPSIOManager(catalog=catalog)},
        # The steps of a run then share one Spark session.
        executor=dg.in_process_executor,
    )


defs = build_definitions(catalog_from_environment(), kafka_from_environment())
