"""Whatever happens during a run, the next one leaves the target exactly right."""

from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest

from dagster_ips import AppendRows, IPSError, MergeRows
from dagster_ips.iceberg import lake as access, refs
from dagster_ips.jvm.catalyst import Catalyst
from dagster_ips.jvm.value_settings import value_settings
from dagster_ips.query.read.optimizer import planning_settings
from dagster_ips.spark.overrides import EXCLUDED_RULES
from tests import faults


@pytest.fixture
def pending(lake, request):
    """An asset that has run once, with an update and an insert pending."""
    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 1), (2, 1)")
    properties = getattr(request, "param", {})
    strategy = MergeRows(["id"], latest_by="v")
    asset = lake.asset("out", strategy, lambda rows: rows, {"rows": "src"}, table_properties=properties)
    lake.run(asset)
    lake.insert("src", "(1, 2), (3, 1)")
    return asset


RIGHT = [(1, 2), (2, 1), (3, 1)]


@pytest.fixture(params=["by pointer", "by Spark"])
def committer(request, monkeypatch):
    if request.param == "by Spark":
        monkeypatch.setattr(access.Lake, "can_commit", lambda *_, **__: False)


@pytest.mark.parametrize("pending", [{"format-version": 3}], indirect=True)
def test_a_stalled_run_that_wakes_after_its_successor_repeats_nothing(lake, committer, pending):
    def successor():
        assert lake.rows("out") == [(1, 1), (2, 1)]
        lake.insert("src", "(4, 1)")
        lake.run(pending)

    with faults.at("pinned", successor):
        run = lake.run(pending)
    assert (run["mode"], lake.rows("out")) == ("noop", [*RIGHT, (4, 1)])
    assert list(lake.state("out").refs) == ["main"]
    assert lake.head("src") in [pin.snapshot for pin in refs.pins(lake.state("src"))]


def test_a_run_redoes_its_batch_when_the_target_is_written_from_outside(lake, pending):
    with faults.at("rows removed", lambda: lake.insert("out", "(9, 9)")):
        run = lake.run(pending)
    assert (run["mode"], lake.rows("out")) == ("incremental", [*RIGHT, (9, 9)])
    assert any("from outside" in line for line in lake.logs(run))
    assert not any(
        "dagster" in key
        for s in lake.state("out").snapshots.values()
        if s.count("added-records") == 1
        for key in s.summary
    )


def test_a_staging_branch_dropped_between_its_two_writes_is_not_published_as_half(lake, pending):
    def drop():
        (branch,) = set(lake.state("out").refs) - {"main"}
        lake.sql(f"ALTER TABLE @out DROP BRANCH {branch}")

    with faults.at("rows removed", drop):
        lake.run(pending)
    assert lake.rows("out") == RIGHT


def test_a_source_that_is_compacted_and_expired_after_capture_is_captured_again(lake, pending):
    def maintain():
        lake.insert("src", "(4, 1)")
        lake.compact("src")
        lake.expire("src")

    with faults.at("captured", maintain):
        run = lake.run(pending)
    assert (run["mode"], lake.rows("out")) == ("incremental", [*RIGHT, (4, 1)])


def test_a_snapshot_that_expires_before_it_is_pinned_does_not_become_the_cursor(lake, committer, pending):
    def expire():
        lake.insert("src", "(4, 1)")
        lake.expire("src")

    with faults.at("staged", expire):
        run = lake.run(pending)
    assert (run["mode"], lake.rows("out")) == ("incremental", [*RIGHT, (4, 1)])
    assert not any("could not be pinned" in line for line in lake.logs(run))
    assert list(lake.state("out").refs) == ["main"]
    assert lake.run(pending)["mode"] == "noop"


def test_a_commit_after_capture_waits_for_the_next_run_and_stale_config_repeats_nothing(lake, pending):
    config = {"ops": {pending.op.name: {"inputs": {"rows": {"to_snapshot": str(lake.head("src"))}}}}}
    with (
        faults.at("captured", lambda: lake.insert("src", "(2, 5)")),
        faults.at("published", faults.crash),
        pytest.raises(faults.Crash),
    ):
        lake.run(pending)
    assert lake.rows("out") == RIGHT
    assert lake.run(pending, config=config)["mode"] == "noop"
    lake.run(pending)
    assert lake.run(pending, config=config)["mode"] == "noop"
    assert lake.rows("out") == [(1, 2), (2, 5), (3, 1)]


@pytest.mark.parametrize("lands", [True, False])
def test_commits_of_unknown_outcome_land_once(lake, pending, lands):
    with faults.unconfirmed_commits(lands=lands) as calls:
        assert lake.run(pending)["mode"] == "incremental"
    assert calls and lake.rows("out") == RIGHT


def test_a_short_outage_of_the_catalog_is_waited_out(lake, pending):
    answers = iter([ConnectionError("down")] * 3)

    def flaky(*arguments, original=access.load_state):
        if error := next(answers, None):
            raise error
        return original(*arguments)

    outage = mock.patch.object(access, "load_state", flaky)
    with faults.at("rows removed", outage.start):
        lake.run(pending)
    outage.stop()
    assert (next(answers, None), lake.rows("out")) == (None, RIGHT)


def test_write_audit_publish_settings_cannot_divert_a_batch(lake, pending):
    lake.sql("ALTER TABLE @out SET TBLPROPERTIES ('write.wap.enabled'='true')")
    head = lake.head("out")
    for setting in ("spark.wap.id", "spark.wap.branch"):
        with lake.setting(setting, "x"), pytest.raises(IPSError, match=f"{setting}.*Unset"):
            lake.run(pending)
    assert lake.head("out") == head


def test_racing_runs_of_four_assets_share_sqlite_and_insert_one_copy_each(lake):
    def run(asset):
        own = type(lake)(lake.spark, lake.catalog, lake.namespace)
        try:
            return own.run(asset)["mode"]
        finally:
            own.close()

    lake.create("src", "id int")
    lake.insert("src", "(1)")
    assets = [lake.asset(f"out{i}", AppendRows(), lambda rows: rows, {"rows": "src"}) for i in range(4)]
    with ThreadPoolExecutor(5) as pool:
        modes = list(pool.map(run, [*assets, assets[0]]))
    assert sorted(modes) == ["full"] * 4 + ["noop"]
    assert [lake.rows(f"out{i}") for i in range(4)] == [[(1,)]] * 4
    assert len(lake.state("src").refs) == 5


def test_a_thread_does_not_take_the_planning_settings_of_another_for_the_users(lake):
    catalyst, own = Catalyst.of(lake.spark), value_settings(lake.spark)

    def plan():
        with planning_settings(catalyst):
            return lake.spark.conf.get(EXCLUDED_RULES)

    with ThreadPoolExecutor(2) as pool, planning_settings(catalyst):
        excluded = lake.spark.conf.get(EXCLUDED_RULES)
        recorded, planned = pool.submit(value_settings, lake.spark), pool.submit(plan)
        wait([recorded, planned], timeout=0.5)  # Lets the threads reach the settings while they are changed.
    assert (recorded.result(), planned.result()) == (own, excluded)
