"""Hand each batch's table name and ranges to another process. No JVM starts."""

import json
import sys
from pathlib import Path

import dagster as dg

from dagster_ips import Changes, ExternalWrite, IPSIOManager, Source, incremental_asset
from example_project.playback.assets import playback
from example_project.settings import STATE_DIR


class ReportConfig(dg.Config):
    folder: str = str(STATE_DIR / "late_report")


@incremental_asset(
    table="reports.late_events",
    sources={"events": Source(playback, range_columns=["event_ts"], deletes="ignore")},
    strategy=ExternalWrite(),
    group_name="reports",
)
def late_events(
    context: dg.AssetExecutionContext,
    config: ReportConfig,
    ips: dg.ResourceParam[IPSIOManager],
    events: Changes,
) -> None:
    """A CSV file for each batch, with the events that arrived a day or more late."""
    times = events.ranges["event_ts"]
    dg.PipesSubprocessClient().run(
        command=[sys.executable, str(Path(__file__).with_name("worker.py"))],
        context=context,
        # The catalog's properties may hold secrets, so they stay out of the extras.
        env={"CATALOG_PROPERTIES": json.dumps(ips.catalog.resolved_properties())},
        extras={
            "table": events.table,
            "event_ts": [end and end.isoformat() for end in (times.lower, times.upper)],
            "from_snapshot": str(events.from_snapshot),
            "is_full": events.is_full,
            "folder": config.folder,
        },
    )
