"""The sensor's ticks, on real tables and a real instance. Nothing here needs Spark."""

import datetime as dt
import os
import subprocess
import sys
import time
import uuid
from unittest import mock

import dagster as dg
import pyarrow as pa
import pytest

from dagster_ips import AppendRows, Changes, ExternalWrite, build_ips_sensor, iceberg_source
from dagster_ips.assets.launching.tick import Tick
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import polling
from tests.deployment import Deployment
from tests.lake import Lake


@pytest.fixture
def lake(catalog):
    made = Lake(None, catalog, f"t{uuid.uuid4().hex[:10]}")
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
    assert (second.run_key, second.tags["ips/attempt"]) == (None, "2")
    eager.launch(second)
    assert "gave up after 2 attempts" in eager.tick().skip_message
    with later(7200):
        assert "gave up after 2 attempts" in eager.tick().skip_message
        land(lake, 2)
        assert len(eager.tick().run_requests) == 1


def lingering(lake, *assets, seconds=15):
    return Deployment(lake, *assets, linger_seconds=seconds, minimum_interval_seconds=1)


def at_pauses(*actions):
    """Do one action in each pause of a lingering tick, whose clock stands still. A further pause fails."""
    pending = list(actions)
    return mock.patch.object(polling, "time", monotonic=lambda: 0, sleep=lambda _: pending.pop(0)())


def test_a_lingering_tick_launches_a_run_for_a_commit_that_comes_while_it_waits(lake):
    deployment = lingering(lake, watching(lake, []))
    with at_pauses(lambda: None, lambda: land(lake, 1)):  # The source does not even exist at first.
        assert deployment.launch(*deployment.tick().run_requests).success

    def set_a_property():
        table = lake.access.catalog.load_table(lake.name("src"))
        table.transaction().set_properties(team="ours").commit_transaction()

    with at_pauses(set_a_property, lambda: None, lambda: land(lake, 2)):
        tick = deployment.tick()
    (request,), (event,) = tick.run_requests, tick.asset_events
    (op,) = request.run_config["ops"].values()
    assert op["inputs"]["src"]["to_snapshot"] == event.tags["dagster/data_version"] == str(lake.head("src"))
    with at_pauses():  # With work at hand, it does not wait.
        assert deployment.launch(*deployment.tick().run_requests).success
    assert "up to date" in lingering(lake, watching(lake, []), seconds=1).tick().skip_message


def test_a_lingering_tick_launches_as_soon_as_the_run_that_it_waits_for_has_ended(lake):
    asset = watching(lake, [])
    deployment = lingering(lake, asset)
    land(lake, 1)
    run = lake.instance.add_run(dg.DagsterRun("other", asset_selection={asset.key}))
    with at_pauses(lambda: None, lambda: lake.instance.report_run_canceled(run)):
        tick = deployment.tick()
    assert len(tick.run_requests) == len(tick.asset_events) == 1


@pytest.mark.parametrize(("look_seconds", "starts"), [(1, [0, 5, 10, 15]), (2.5, [0, 12.5]), (40, [0])])
def test_a_lingering_tick_looks_less_often_at_a_slow_catalog_and_never_after_its_time(
    lake, look_seconds, starts
):
    clock, seen, evaluate = [0], [], Tick.evaluate

    def sleep(seconds):
        clock[0] += seconds

    def slowly(tick, keys):
        seen.append(clock[0])
        sleep(look_seconds)
        evaluate(tick, keys)

    with (
        mock.patch.object(polling, "time", monotonic=lambda: clock[0], sleep=sleep),
        mock.patch.object(Tick, "evaluate", slowly),
        mock.patch.object(dg.SensorEvaluationContext, "log") as log,
    ):
        assert not lingering(lake, watching(lake, [])).tick().run_requests
    assert seen == starts
    ((warning,),) = [call.args for call in log.warning.call_args_list]
    assert lake.name("src") in warning


def test_an_error_that_lasts_is_in_each_tick_s_result_but_is_a_warning_only_once(lake):
    deployment = Deployment(lake, watching(lake, []))
    with mock.patch.object(dg.SensorEvaluationContext, "log") as log:
        assert all("no such table" in deployment.tick().skip_message for _ in range(3))
    assert log.warning.call_count == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"linger_seconds": 16, "minimum_interval_seconds": 1}, "less than or equal to 15"),
        ({"linger_seconds": -1}, "greater than or equal to 0"),
        ({"linger_seconds": 10}, "minimum_interval_seconds is 30"),
        ({"linger_seconds": 0.5, "minimum_interval_seconds": 1}, "is 0.5 and minimum_interval_seconds is 1"),
        ({"linger_seconds": 10, "minimum_interval_seconds": "1"}, "minimum_interval_seconds is '1'"),
    ],
)
def test_a_tick_that_could_not_linger_as_asked_is_refused(options, cause):
    with pytest.raises(DefinitionError, match=cause):
        build_ips_sensor(**options)


def later(seconds):
    return mock.patch("dagster_ips.assets.sensor.time", wraps=time, time=lambda: time.time() + seconds)


def fail(src: Changes):
    raise RuntimeError


def fail_once(deployment):
    (request,) = deployment.tick().run_requests
    result = deployment.launch(request)
    assert not result.success
    return result.run_id


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"max_attempts": 3, "backoff_seconds": 300}, [300, 600, 3600, 3600]),
        ({"max_attempts": 9, "backoff_seconds": 1000}, [1000, 2000, 3600, 3600]),
    ],
)
def test_a_broken_asset_on_a_busy_source_backs_off_to_a_cap(lake, options, waits):
    deployment = Deployment(lake, lake.asset("out", ExternalWrite(), fail, {"src": "src"}), **options)
    land(lake, 1)
    fail_once(deployment)
    for wait in waits:
        land(lake, 1)
        with later(wait - 100):
            assert deployment.tick().run_requests == []
        with later(wait):
            fail_once(deployment)


def test_a_function_that_writes_its_table_and_then_fails_backs_off(lake):
    def write_and_fail(src: Changes):
        rows = pa.table({"n": [1]})
        lake.access.catalog.create_table_if_not_exists(lake.name("out"), rows.schema).append(rows)
        raise RuntimeError

    asset = lake.asset("out", ExternalWrite(), write_and_fail, {"src": "src"})
    deployment = Deployment(lake, asset, backoff_seconds=3600)
    land(lake, 1)
    fail_once(deployment)
    assert "attempt 1 of 5 failed" in deployment.tick().skip_message


MODULE = """
LIMITS = {{"rows": {limit}, "kinds": {{"a", "b", "c"}}}}
def helper():
    return {divisor}
def export(src):
    return LIMITS["rows"] / helper() + {addend}
"""


@pytest.mark.parametrize("edit", [{"limit": 2}, {"divisor": 1}, {"addend": 1}, {"fallback": "fail"}])
def test_an_edit_to_a_broken_asset_is_tried_at_once_and_a_reload_is_not(lake, edit):
    def deploy(limit=1, divisor=0, addend=0, **options):
        exec(MODULE.format(limit=limit, divisor=divisor, addend=addend), names := {})
        function = names["export"]
        function.__annotations__ = {"src": Changes}
        return Deployment(
            lake, lake.asset("out", ExternalWrite(), function, {"src": "src"}, **options), max_attempts=1
        )

    land(lake, 1)
    fail_once(deploy())
    assert "gave up" in deploy().tick().skip_message
    assert len(deploy(**edit).tick().run_requests) == 1


@pytest.mark.breadth
def test_the_digest_of_code_is_the_same_in_every_process():
    script = MODULE.format(limit=1, divisor=1, addend="(src in {'x', 'y', 'z'})") + (
        "LIMITS['cycle'] = LIMITS\n"
        "from dagster_ips.query.identity.code_digest import code_digest\nprint(code_digest(export))"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


def test_a_successful_run_by_hand_starts_the_count_again(lake):
    broken = [True]

    def export(src: Changes):
        assert not broken

    asset = lake.asset("out", ExternalWrite(), export, {"src": "src"})
    deployment = Deployment(lake, asset, max_attempts=2, backoff_seconds=0)
    for _ in range(2):
        broken[:] = [True]
        for _ in range(2):
            land(lake, 1)
            fail_once(deployment)
        land(lake, 1)
        assert "2 attempts failed" in deployment.tick().skip_message
        broken.clear()
        lake.run(asset)


@pytest.mark.parametrize(("deleted", "attempt"), [([0], "3"), ([1], "2"), ([0, 1], "1")])
def test_the_count_of_attempts_outlives_deleted_runs(lake, deleted, attempt):
    deployment = Deployment(lake, lake.asset("out", ExternalWrite(), fail, {"src": "src"}), backoff_seconds=0)
    land(lake, 1)
    runs = fail_once(deployment), fail_once(deployment)
    for index in deleted:
        lake.instance.delete_run(runs[index])
    (request,) = deployment.tick().run_requests
    assert request.tags["ips/attempt"] == attempt


@pytest.mark.parametrize("is_stuck", [False, True])
def test_the_sensor_pins_a_lazy_cursor_once_its_snapshot_nears_expiry(lake, is_stuck):
    def export(src: Changes):
        assert src.is_full

    def tagged():
        return [ref.snapshot_id for name, ref in lake.pyiceberg("src").refs().items() if name != "main"]

    asset = lake.asset("out", ExternalWrite(), export, {"src": lake.source("src", pin="lazy")})
    deployment = Deployment(lake, asset, max_attempts=1)
    land(lake, 1)
    cursor = lake.head("src")
    assert deployment.launch(*deployment.tick().run_requests).success
    if is_stuck:
        land(lake, 2)
        fail_once(deployment)
    deployment.tick()
    assert tagged() == []
    lake.pyiceberg("src").transaction().set_properties(
        {"history.expire.max-snapshot-age-ms": "1"}
    ).commit_transaction()
    assert deployment.tick().run_requests == []
    assert tagged() == [cursor]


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
    apart = Deployment(lake, first, second, one_run_per_asset=True).tick()
    assert [request.asset_selection for request in apart.run_requests] == [[first.key]]
    alone = Deployment(lake, first, second, selection=[second]).tick()
    assert alone.skip_message.endswith(f"second: waiting for the first run that builds {lake.name('out')}")


def test_lag_is_observed_each_time_that_it_has_doubled(lake):
    deployment = Deployment(lake, lake.asset("out", ExternalWrite(), fail, {"src": "src"}), max_attempts=1)
    land(lake, 1)
    fail_once(deployment)
    observed, now = [], time.time()
    for minute in range(1, 20):
        with (
            mock.patch("time.time", return_value=now + 61 * minute),
            mock.patch("dagster._time._mockable_get_current_timestamp", return_value=now + 61 * minute),
        ):
            observed += [minute for e in deployment.tick().asset_events if isinstance(e, dg.AssetObservation)]
    assert observed[0] == 1 and 4 <= len(observed) <= 5
