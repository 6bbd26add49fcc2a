"""Iceberg as a streaming source: long backlogs, runs that stay warm, and lag that Dagster shows."""

import asyncio
import datetime as dt
import os
import signal
import time
from unittest import mock

import dagster as dg
import pyarrow as pa
import pytest
from dagster._core.definitions.freshness_evaluator import TimeWindowFreshnessPolicyEvaluator
from dagster._core.loader import LoadingContextForTest

from benchmarks.synthetic import SCHEMA, append_commits
from dagster_ips import AppendRows, Audit, Changes, ExternalWrite
from tests import faults
from tests.deployment import Deployment
from tests.derived import unchecked


def land(lake, *ids):
    rows = pa.table({"id": ids})
    lake.access.catalog.create_table_if_not_exists(lake.name("src"), rows.schema).append(rows)


def same(rows):
    return rows


@pytest.mark.breadth
def test_a_backlog_of_a_thousand_snapshots_drains_in_batches_and_resumes_after_a_crash(lake):
    calls = []

    def fragile(rows):
        calls.append(rows)
        assert len(calls) != 4, "crash"
        return rows.select("c1")

    lake.access.catalog.create_table(lake.name("src"), SCHEMA)
    append_commits(lake.access.catalog, lake.name("src"), 1, 1, with_data=True)
    asset = lake.asset(
        "out", AppendRows(), unchecked(fragile), {"rows": lake.source("src", max_snapshots=200)}
    )
    lake.run(asset)
    for _ in range(5):
        append_commits(lake.access.catalog, lake.name("src"), 200, 1, with_data=True)

    crashed = lake.run(asset, raise_on_error=False)
    assert (crashed.result.success, lake.frame("out").count()) == (False, 401)
    assert [line.split("; ")[1] for line in lake.logs(crashed) if "published a batch" in line] == [
        "800 snapshots to go.",
        "600 snapshots to go.",
    ]
    resumed = lake.run(asset)
    assert [event.metadata["dagster_ips/rows/files_read"].value for event in resumed.events] == [200] * 3
    assert sorted(lake.rows("out")) == [(number,) for number in range(1, 1002)]


def test_a_lingering_run_publishes_each_commit_so_that_the_next_stage_need_not_wait(lake):
    seen = []

    def relay(rows):
        if lake.access.find(lake.name("out")):
            asked = [request.asset_selection for request in deployment.tick().run_requests]
            seen.append((asked, len(lake.icdc_tables()), len(lake.state("src").refs)))
        if len(seen) < 2:
            land(lake, -1)
        return rows

    land(lake, 1)
    audits = [Audit("positive", expect="id > 0", blocking=False)]
    first = lake.asset(
        "out", AppendRows(), unchecked(relay), {"rows": "src"}, linger_seconds=0.2, audits=audits
    )
    second = lake.asset("second", AppendRows(), same, {"rows": first})
    deployment = Deployment(lake, first, second, selection=[second])
    run = lake.run(first)

    assert run.modes == ["full", "incremental", "incremental", "noop"]
    assert (lake.rows("out"), lake.icdc_tables()) == ([(-1,), (-1,), (1,)], [])
    # The next stage is asked for while the run goes on. One ICDC table and one pin exist at a time.
    assert seen[0] == ([[second.key]], 1, 2) and seen[1][1:] == (1, 2)
    (check,) = run.result.get_asset_check_evaluations()
    assert check.metadata["dagster_ips/violations"].value == 2


def test_a_lingering_run_ends_when_it_is_cancelled(lake):
    def cancel():
        os.kill(os.getpid(), signal.SIGINT)

    land(lake, 1)
    asset = lake.asset("out", ExternalWrite(), lambda rows: None, {"rows": "src"}, linger_seconds=10**9)
    with faults.at("polled", cancel):
        run = lake.run(asset, raise_on_error=False)

    (failure,) = run.result.get_step_failure_events()
    assert failure.step_failure_data.error.cls_name == "DagsterExecutionInterruptedError"
    assert (run.modes, lake.icdc_tables()) == (["full"], [])


@pytest.mark.parametrize("is_stuck", [False, True])
def test_an_asset_that_is_stuck_shows_its_lag_and_fails_its_freshness_policy(lake, is_stuck):
    def export(rows: Changes):
        assert rows.is_full or not is_stuck

    def freshness():
        node = deployment.defs.resolve_asset_graph().get(asset.key)
        context = LoadingContextForTest(lake.instance)
        return asyncio.run(TimeWindowFreshnessPolicyEvaluator().evaluate_freshness(context, node)).value

    policy = dg.FreshnessPolicy.time_window(dt.timedelta(minutes=5))
    asset = lake.asset("out", ExternalWrite(), export, {"rows": "src"}, freshness_policy=policy)
    deployment = Deployment(lake, asset, max_attempts=1)
    land(lake, 1)
    lake.run(asset)
    land(lake, 2)
    now = time.time
    with (
        mock.patch("time.time", lambda: now() + 600),
        mock.patch("dagster._time._mockable_get_current_timestamp", lambda: now() + 600),
    ):
        deployment.launch(*deployment.tick().run_requests)
        events = [event for _ in range(2) for event in deployment.tick().asset_events]
        assert freshness() == ("FAIL" if is_stuck else "PASS")

    lags = [e.metadata["dagster_ips/lag_seconds"].value for e in events if isinstance(e, dg.AssetObservation)]
    assert [lag >= 600 for lag in lags] == [True] * is_stuck
