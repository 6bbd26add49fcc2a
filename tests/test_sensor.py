"""The sensor's ticks, on real tables and a real instance. Nothing here needs Spark."""

import datetime as dt
import re

import pyarrow as pa
import pytest

from dagster_ips import AppendRows, Changes, ExternalWrite, iceberg_source
from tests.deployment import Deployment
from tests.lake import Lake


@pytest.fixture
def lake(catalog, request):
    made = Lake(None, catalog, re.sub(r"\W", "", request.node.name)[-40:])
    yield made
    made.close()


def land(lake, *days):
    rows = pa.table({"day": [dt.date(2026, 1, day) for day in days]})
    lake.access.catalog.create_table_if_not_exists(lake.name("src"), rows.schema).append(rows)


def watching(lake, seen, table="src", name="out", **options):
    def watch(src: Changes):
        seen.append((src.table, src.ranges["day"].lower.day, src.to_snapshot))

    return lake.asset(
        name, ExternalWrite(), watch, {"src": lake.source(table, range_columns=["day"])}, **options
    )


def test_the_sensor_sends_snapshots_and_ranges_and_keeps_no_progress_of_its_own(lake):
    seen = []
    assets = watching(lake, seen), watching(lake, seen, "missing", "broken")
    deployment = Deployment(lake, *assets)
    land(lake, 5)
    first, tick = lake.head("src"), deployment.tick()
    assert [event.asset_key for event in tick.asset_events] == [iceberg_source(lake.name("src")).key]
    assert deployment.launch(*tick.run_requests).success

    idle = Deployment(lake, *assets, name="renamed").tick()
    assert (idle.run_requests, idle.asset_events) == ([], [])
    assert "out: up to date" in idle.skip_message and "missing: no such table" in idle.skip_message

    land(lake, 2, 3)
    second, (request,) = lake.head("src"), deployment.tick().run_requests
    config = request.run_config["ops"][assets[0].op.name]["inputs"]["src"]
    assert (config["from_snapshot"], config["to_snapshot"]) == (str(first), str(second))
    assert config["ranges"]["day"]["intervals"] == [["2026-01-02", "2026-01-03"]]
    land(lake, 1)
    assert deployment.launch(request).success
    assert seen[-1][0].startswith(f"{config['icdc_table']}_") and seen[-1][1:] == (2, second)


def test_a_failing_batch_is_retried_with_backoff_and_then_given_up(lake):
    def fail(src: Changes):
        raise RuntimeError

    asset = lake.asset("out", ExternalWrite(), fail, {"src": "src"})
    land(lake, 1)
    eager = Deployment(lake, asset, max_attempts=2, backoff_seconds=0)
    (first,) = eager.tick().run_requests
    assert not eager.launch(first).success
    assert (
        "attempt 1 of 5 failed; trying again in"
        in Deployment(lake, asset, backoff_seconds=3600).tick().skip_message
    )
    (second,) = eager.tick().run_requests
    assert second.run_key != first.run_key
    eager.launch(second)
    assert "gave up after 2 attempts" in eager.tick().skip_message
    land(lake, 2)
    assert len(eager.tick().run_requests) == 1


def test_an_asset_is_skipped_while_a_run_is_in_flight_or_when_it_is_not_selected(lake):
    busy, idle = watching(lake, []), watching(lake, [], name="idle")
    land(lake, 1)
    assert [
        r.asset_selection for r in Deployment(lake, busy, idle, selection=[idle]).tick().run_requests
    ] == [[idle.key]]
    deployment = Deployment(lake, busy, idle)
    run = lake.instance.create_run_for_job(deployment.defs.resolve_implicit_global_asset_job_def())
    assert deployment.tick().skip_message.count(f"run {run.run_id} is in flight") == 2


def test_a_changed_definition_is_pending_work(lake):
    land(lake, 1)
    lake.run(watching(lake, [], code_version="1"))
    assert not Deployment(lake, watching(lake, [], code_version="1")).tick().run_requests
    assert Deployment(lake, watching(lake, [], code_version="2")).tick().run_requests


def test_a_later_stage_waits_for_the_first_run_of_the_one_before(lake):
    first = watching(lake, [])
    second = lake.asset("second", AppendRows(), lambda rows: rows, {"rows": first})
    land(lake, 1)
    lake.access.catalog.create_table(lake.name("out"), pa.schema([("day", pa.date32())]))
    assert [r.asset_selection for r in Deployment(lake, first, second).tick().run_requests] == [[first.key]]
