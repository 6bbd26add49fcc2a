"""The example's assets, tested as a user tests their own: a few rows, fed in many orders."""

from datetime import date, datetime, timezone

import pytest

from example_project.playback.assets import playback_daily, playback_rolling_7d

pytestmark = pytest.mark.usefixtures("spark")


def event(event_id, account_id, day, received, seconds):
    times = (datetime(2025, 1, each, 12, tzinfo=timezone.utc) for each in (day, received))
    names = "event_id", "account_id", "seconds", "event_ts", "received_at"
    return dict(zip(names, (event_id, account_id, seconds, *times), strict=True))


@pytest.mark.breadth
def test_each_event_keeps_its_latest_report(ips_lake):
    events = [event(1, 7, 1, 1, 30), event(2, 0, 2, 2, 10), event(1, 7, 3, 20, 45)]
    result = ips_lake.check(playback_daily, {"events": events, "excluded": [{"account_id": 0}]}, histories=2)
    assert (result.verdict, result.incremental_batches) == ("fits", result.batches - 2)


@pytest.mark.breadth
def test_a_late_day_reaches_the_week_after_it(ips_lake):
    totals = [{"event_date": date(2025, 1, day), "account_id": 7, "seconds": day} for day in (1, 7, 8)]
    result = ips_lake.check(playback_rolling_7d, {"totals": totals}, histories=2)
    assert (result.verdict, result.incremental_batches) == ("fits", result.batches - 2)
