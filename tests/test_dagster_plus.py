"""The sensor, the heartbeat and audits need only what Dagster+ offers too."""

import time

import dagster as dg
import pytest

from dagster_ips import Audit, Changes, ExternalWrite
from dagster_ips.assets import heartbeat
from tests.dagster_plus import as_on_dagster_plus
from tests.deployment import Deployment
from tests.test_sensor import later
from tests.test_shared_runs import DAYS, land, runs, stage


@pytest.fixture(autouse=True)
def on_dagster_plus(lake, tmp_path):
    lake.instance, refused = as_on_dagster_plus(tmp_path)
    yield
    assert refused == []


def during_a_run(lake, look):
    """Call `look` in a step of the sensor's run, with a function that ticks some seconds from now."""

    def tick(seconds, timeout=100):
        with later(seconds):
            launched = runs(Deployment(lake, asset, heartbeat_timeout_seconds=timeout).tick())
        return lake.instance.get_runs()[0].status.value, launched

    def export(rows: Changes):
        look(tick)

    asset = lake.asset("one", ExternalWrite(), export, {"rows": "src"})
    land(lake, 1)
    deployment = Deployment(lake, asset)
    return deployment.launch(*deployment.tick().run_requests)


def heartbeat_lines(lake):
    entries = lake.instance.all_logs(lake.instance.get_runs()[0].run_id)
    return [entry.user_message for entry in entries if "heartbeat" in entry.user_message.lower()]


@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_a_quiet_run_that_answers_is_left_alone_whatever_its_clock_says(lake, monkeypatch, skew):
    monkeypatch.setattr(heartbeat, "INTERVAL_SECONDS", 0.05)

    def look(tick):
        for count, seconds in ((2, 60), (4, 600)):
            assert tick(skew + seconds) == ("STARTED", [])
            deadline = time.monotonic() + 60
            while len(heartbeat_lines(lake)) < count:
                assert time.monotonic() < deadline
                time.sleep(0.05)

    assert during_a_run(lake, look).success


def test_a_run_that_keeps_logging_stores_no_heartbeat(lake):
    assert during_a_run(lake, lambda tick: tick(0)).success
    assert heartbeat_lines(lake) == []


@pytest.mark.parametrize("skew", [0, -3600])
def test_a_run_that_does_not_answer_is_failed_and_then_publishes_nothing(lake, monkeypatch, skew):
    monkeypatch.setattr(heartbeat, "INTERVAL_SECONDS", 3600)
    seen = []

    def look(tick):
        seen.extend([tick(skew + 60), tick(skew + 150), tick(skew + 900, None), tick(skew + 170)[0]])

    during_a_run(lake, look)
    assert seen == [("STARTED", [])] * 3 + ["FAILURE"]
    assert lake.access.find(lake.name("one")).head is None
    assert lake.instance.get_runs()[0].is_failure


@pytest.mark.breadth
def test_a_terminated_run_that_does_not_answer_is_canceled_and_launched_again(lake, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_SECONDS", 3600)
    seen = []

    def look(tick):
        lake.instance.report_run_canceling(lake.instance.get_runs()[0])
        seen.extend([tick(60), tick(170)])

    during_a_run(lake, look)
    assert seen == [("CANCELING", []), ("CANCELED", [["one"]])]


@pytest.mark.breadth
def test_a_run_with_nothing_to_do_repeats_the_last_result_that_was_published(lake):
    def checks(run):
        return {check.check_name: check.passed for check in run.get_asset_check_evaluations()}

    audits = [Audit("small", expect="id < 9"), Audit("odd", expect="id % 2 = 1", blocking=False)]
    asset = stage(lake, "one", "src", audits=audits, **DAYS)
    deployment = Deployment(lake, asset, backoff_seconds=0)

    def by_sensor():
        return deployment.launch(*deployment.tick().run_requests)

    def with_nothing_to_do():
        run = deployment.launch(dg.RunRequest(tags={"ips/batch": "1", "dagster/partition": "2026-01-02"}))
        assert run.success
        return run

    land(lake, 2)
    published = lake.head("src")
    assert checks(by_sensor()) == checks(with_nothing_to_do()) == {"small": True, "odd": False}
    land(lake, 11)
    assert [checks(by_sensor()) for _ in range(2)] == [{"small": False, "odd": True}] * 2
    lake.rollback("src", published)
    assert checks(with_nothing_to_do()) == {"small": True, "odd": False}
