"""Which assets the sensor puts in one run, and that each still commits, fails and backs off by itself."""

import dagster as dg
import pytest

from dagster_ips import AppendRows, Audit, Auto, MergeRows, build_ips_sensor
from dagster_ips.errors import DefinitionError
from tests.deployment import Deployment
from tests.derived import unchecked
from tests.test_sensor import later

DAYS = {"partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-01-04"), "partition_expr": "day"}


def same(rows):
    return rows


def stage(lake, name, source, function=same, **options):
    return lake.asset(name, AppendRows(), function, {"rows": source}, **options)


def land(lake, *ids):
    lake.sql("CREATE TABLE IF NOT EXISTS @src (id int, day date) USING iceberg")
    lake.insert("src", ", ".join(f"({id}, DATE '2026-01-02')" for id in ids))


def ids(lake, table):
    return [id for id, _ in lake.rows(table)]


def runs(tick):
    return sorted(sorted(key.path[-1] for key in request.asset_selection) for request in tick.run_requests)


def lines(tick):
    """What the tick says of each asset. The assets that are up to date are only counted."""
    said = (line.split(": ", 1) for line in tick.skip_message.split(" | "))
    return {name.rpartition("/")[2]: text for name, text in said}


def when_run(action):
    """A function that calls `action` and passes its rows on. It cannot be read, so each batch calls it."""

    def function(rows):
        action()
        return rows

    return unchecked(function)


def test_a_chain_is_one_run_in_which_each_stage_captures_when_its_turn_comes(lake):
    one = stage(lake, "one", "src")
    two = stage(lake, "two", one, lambda rows: rows.where("id > 0"), audits=[Audit("small", expect="id < 9")])
    three = stage(lake, "three", two)
    deployment = Deployment(lake, one, two, three)
    land(lake, 1)
    assert deployment.launch(*deployment.tick().run_requests).success
    assert deployment.tick().skip_message == "3 assets: up to date"

    land(lake, 2)
    (request,) = deployment.tick().run_requests
    first, second = (request.run_config["ops"][asset.op.name]["inputs"]["rows"] for asset in (one, two))
    assert (first["ranges"]["day"]["lower"], list(second)) == ("2026-01-02", ["icdc_table"])
    assert request.run_config["execution"] == {"config": {"in_process": {}}}
    land(lake, 3)
    with lake.without(lake.data_files("one") + lake.data_files("two")):
        result = deployment.launch(request)
    assert ids(lake, "three") == [1, 2]
    facts = result.asset_materializations_for_node(two.op.name)[0].metadata
    assert f".icdc.{second['icdc_table'].rpartition('.')[2]}_" in facts["dagster_ips/rows/icdc_table"].value
    assert facts["dagster_ips/rows/ranges"].value["day"]["upper"] == "2026-01-02"
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]

    deployment.launch(*deployment.tick().run_requests)
    land(lake, -1)
    lake.run(one, two)
    assert lake.count_jobs(lambda: deployment.launch(*deployment.tick().run_requests)) == 0
    assert (ids(lake, "three"), deployment.tick().run_requests) == ([1, 2, 3], [])


def test_a_failure_stops_only_what_is_below_it_and_only_that_asset_backs_off(lake):
    broken = []
    one = stage(lake, "one", "src")
    two = stage(lake, "two", one, when_run(lambda: [1 / 0 for _ in broken]))
    deployment = Deployment(
        lake,
        one,
        two,
        stage(lake, "three", two),
        stage(lake, "beside", one),
        backoff_seconds=500,
        max_attempts=2,
    )
    land(lake, 1)
    deployment.launch(*deployment.tick().run_requests)
    broken.append(True)
    land(lake, 2)
    failed = deployment.launch(*deployment.tick().run_requests)
    assert [ids(lake, name) for name in ("one", "two", "three", "beside")] == [[1, 2], [1], [1], [1, 2]]
    said = lines(deployment.tick())
    assert said["two"].startswith("attempt 1 of 2 failed") and failed.run_id in said["two"]
    assert (said["three"], said["2 assets"]) == (f"waiting for {two.key.to_user_string()}", "up to date")

    land(lake, 3)
    tick = deployment.tick()
    assert runs(tick) == [["beside", "one"]]
    assert deployment.launch(*tick.run_requests).success
    with later(500):
        (retry,) = deployment.tick().run_requests
    assert (retry.asset_selection, retry.tags["ips/attempt"]) == ([two.key], "2")
    assert not deployment.launch(retry).success
    assert lines(deployment.tick())["two"].startswith("gave up after 2 attempts")

    broken.clear()
    lake.run(two)
    assert deployment.launch(*deployment.tick().run_requests).success
    assert ids(lake, "three") == [1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"op_tags": {"dagster-k8s/config": "{}"}},
        {"resource_defs": {"other": dg.ResourceDefinition.none_resource()}},
        {"pool": "large"},
        {"config_schema": {"rate": int}},
        {"linger_seconds": 1},
        {**DAYS, "partitions_def": dg.MonthlyPartitionsDefinition("2026-01-01", "2026-03-01")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_asset_that_cannot_share_a_run_gets_its_own(lake, options):
    land(lake, 1)
    lake.create("elsewhere", "id int")
    one, odd = stage(lake, "one", "src", **DAYS), stage(lake, "other", "src", **options)
    assets = one, stage(lake, "one_more", one), odd, stage(lake, "unrelated", "elsewhere")
    assert runs(Deployment(lake, *assets).tick()) == [["one", "one_more"], ["other"], ["unrelated"]]


@pytest.mark.breadth
def test_a_retry_follows_its_upstream_which_may_bring_the_fix(lake):
    one = lake.asset("one", MergeRows(["id"]), same, {"rows": "src"})
    two = stage(lake, "two", one, audits=[Audit("positive", expect="id > 0")])
    deployment = Deployment(lake, one, two, stage(lake, "three", two), backoff_seconds=0)
    land(lake, 1, -1)
    assert not deployment.launch(*deployment.tick().run_requests).success
    land(lake, 2)
    assert not deployment.launch(*deployment.tick().run_requests).success
    lake.sql("DELETE FROM @src WHERE id < 0")
    tick = deployment.tick()
    assert runs(tick) == [["one", "two"]]
    assert tick.run_requests[0].tags["ips/attempt"] == "3"
    assert deployment.launch(*tick.run_requests).success and ids(lake, "two") == [1, 2]


@pytest.mark.parametrize(
    "options",
    [{"config_schema": {"least": int}}, {"resource_defs": {"other": dg.ResourceDefinition.none_resource()}}],
)
def test_what_an_asset_s_check_needs_counts_as_its_own(lake, options):
    land(lake, 1)
    checked = stage(lake, "checked", "src")
    check = dg.asset_check(asset=checked, name="mine", **options)(lambda: dg.AssetCheckResult(passed=True))
    assert runs(Deployment(lake, checked, check, stage(lake, "other", "src")).tick()) == [
        ["checked"],
        ["other"],
    ]


def test_an_asset_with_a_missing_source_does_not_join_its_upstream_s_first_run(lake):
    land(lake, 1)
    one = stage(lake, "one", "src")
    two = lake.asset("two", Auto("incremental"), lambda a, b: a.union(b), {"a": one, "b": "missing"})
    assert runs(Deployment(lake, one, two).tick()) == [["one"]]


def test_one_run_per_asset_launches_a_stage_only_once_it_is_behind(lake):
    one = stage(lake, "one", "src")
    deployment = Deployment(lake, one, stage(lake, "two", one), one_run_per_asset=True)
    land(lake, 1)
    for name in ("one", "two"):
        tick = deployment.tick()
        assert runs(tick) == [[name]] and list(tick.run_requests[0].run_config) == ["ops"]
        assert deployment.launch(*tick.run_requests).success


def test_a_run_holds_each_asset_until_its_step_has_ended_however_slow_the_others_are(lake):
    ticks = []

    def look():
        ticks.append(deployment.tick())
        with later(3600):
            ticks.append(deployment.tick())
            land(lake, 2)
            ticks.append(deployment.tick())

    one = stage(lake, "one", "src")
    slow = stage(lake, "slow", one, when_run(look), op_tags={"dagster/priority": "1"})
    quick = stage(lake, "quick", one)
    deployment = Deployment(lake, one, slow, stage(lake, "below", slow), quick, stage(lake, "last", quick))
    land(lake, 1)
    run_id = deployment.launch(*deployment.tick().run_requests).run_id
    assert lines(ticks[0])["quick"] == f"run {run_id} is in flight"
    assert lines(ticks[0])["below"] == f"waiting for {slow.key.to_user_string()}; run {run_id} is in flight"
    assert [runs(tick) for tick in ticks[1:3]] == [[], [["one"]]]


def test_an_asset_whose_last_batch_was_slow_runs_alone(lake):
    land(lake, 1)
    slow = stage(lake, "slow", "src")
    deployment = Deployment(lake, slow, stage(lake, "quick", "src"))
    for mode, expected in (("full", [["quick", "slow"]]), ("incremental", [["quick"], ["slow"]])):
        facts = {"dagster_ips/mode": mode, "dagster_ips/seconds/write": 99.0}
        lake.instance.report_runless_asset_event(dg.AssetMaterialization(slow.key, metadata=facts))
        assert runs(deployment.tick()) == expected


def test_an_asset_waits_for_an_upstream_that_is_running_and_names_the_run(lake):
    ticks = []
    one = stage(lake, "one", "src", when_run(lambda: ticks.append(deployment.tick())))
    two = stage(lake, "two", one)
    deployment = Deployment(lake, one, two, stage(lake, "three", two))
    land(lake, 1)
    lake.run(*deployment.defs.assets[:3])
    land(lake, 2)
    run_id = deployment.launch(dg.RunRequest(asset_selection=[one.key])).run_id
    assert lines(ticks[-1]) == {
        "one": f"run {run_id} is in flight",
        "two": f"waiting for {one.key.to_user_string()} (run {run_id})",
        "three": f"waiting for {two.key.to_user_string()}",
    }


@pytest.mark.parametrize("options", [{"one_run_per_asset": "false"}, {"heartbeat_timeout_seconds": 5}])
def test_a_bad_option_fails_at_load(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        build_ips_sensor(**options)


def test_a_run_of_partitioned_assets_shows_no_hash_and_no_partition_and_checks_its_own_batch(lake):
    one = stage(lake, "one", "src", **DAYS)
    two = stage(lake, "two", one, audits=[Audit("small", expect="id < 9")], **DAYS)
    deployment = Deployment(lake, one, two)
    for id in (1, 2):
        land(lake, id)
        result = deployment.launch(*deployment.tick().run_requests)
    assert ids(lake, "two") == [1, 2]
    tags = lake.instance.get_run_by_id(result.run_id).tags
    assert {tag: value for tag, value in tags.items() if not tag.startswith(".dagster/")} == {
        "ips/batch": "sensor",
        "ips/attempt": "1",
        "dagster/sensor_name": "ips_sensor",
        "dagster/defer_asset_events": "true",
    }
    (check,) = result.get_asset_check_evaluations()
    (latest,) = lake.instance.fetch_materializations(two.key, limit=1).records
    assert (check.target_materialization_data.storage_id, latest.run_id) == (latest.storage_id, result.run_id)

    mine = dg.asset_check(asset=two, name="mine")(lambda: dg.AssetCheckResult(passed=True))
    land(lake, 3)
    assert Deployment(lake, one, two, mine).tick().run_requests[0].partition_key == "2026-01-03"
