"""Partitions, backfills, audits, and incremental assets among ordinary ones."""

import dagster as dg
import pytest
from pyspark.sql import Window, functions as F

from dagster_ips import AppendRows, Audit, Changes, IPSError, MergeRows, RecomputeKeys, RecomputeRange, Source
from dagster_ips.assets import events
from tests import faults
from tests.deployment import Deployment
from tests.derived import is_placeholder

DAILY = {
    "partitions_def": dg.DailyPartitionsDefinition("2025-12-25", end_date="2026-02-01"),
    "partition_expr": "day",
}


def same(rows):
    return rows


def marked(result):
    return sorted(event.materialization.partition for event in result.get_asset_materialization_events())


def span(first, last):
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}


@pytest.mark.breadth
def test_the_sensor_marks_the_partitions_that_changed_and_a_long_first_load_does_not_flood(lake, monkeypatch):
    monkeypatch.setattr(events, "MAX_MARKED_PARTITIONS", 30)
    lake.create("src", "day date, ts timestamp, shop string")
    lake.sql("INSERT INTO @src SELECT DATE '2016-01-01' + int(id), NULL, NULL FROM range(0, 3700, 1, 1)")
    days = lake.asset("days", AppendRows(), same, {"rows": "src"}, **DAILY)
    hourly = dg.HourlyPartitionsDefinition(
        "2026-01-01-00:00", end_date="2026-01-02-00:00", timezone="Asia/Kolkata"
    )
    hours = lake.asset(
        "hours", AppendRows(), same, {"rows": days}, partitions_def=hourly, partition_expr="ts"
    )
    static = dg.StaticPartitionsDefinition(["a", "b'", "c"])
    shops = lake.asset(
        "shops", AppendRows(), same, {"rows": hours}, partitions_def=static, partition_expr="shop"
    )
    deployment = Deployment(lake, days, hours, shops)

    def cascade():
        return [marked(deployment.launch(*deployment.tick().run_requests)) for _ in range(3)]

    assert [len(keys) for keys in cascade()] == [30, 24, 3]
    lake.insert(
        "src",
        "(DATE '2026-01-20', TIMESTAMP '2026-01-01 00:29:00Z', 'b\\''), (DATE '1999-01-01', TIMESTAMP "
        "'2026-01-01 00:31:00Z', 'x')",
    )
    assert cascade() == [
        [*DAILY["partitions_def"].get_partition_keys()[:8], "2026-01-20"],  # The rest of the first load.
        ["2026-01-01-05:00", "2026-01-01-06:00"],
        ["b'"],
    ]


def test_a_backfill_prunes_its_reads_and_spreads_only_what_it_changed(lake):
    def priced(rows, rates):
        return rows.crossJoin(rates).selectExpr("day", "v * rate AS v")

    def rolling(rows):
        return rows.withColumn("v", F.sum("v").over(Window.orderBy(F.unix_date("day")).rangeBetween(-1, 0)))

    lake.create("src", "day date, v int", "day")
    lake.create("rates", "rate int")
    lake.insert("rates", "(1)")
    lake.insert("src", ", ".join(f"(DATE '2026-01-0{day}', 1)" for day in (1, 2, 3, 9)))
    lookups = {"rates": lake.source("rates")}
    one = lake.asset(
        "one", AppendRows(), priced, {"rows": "src"}, lookups=lookups, partition_by=["day"], **DAILY
    )
    monthly = {**DAILY, "partitions_def": dg.MonthlyPartitionsDefinition("2026-01-01", end_date="2026-03-01")}
    two = lake.asset("two", RecomputeRange("day", preceding=1), rolling, {"rows": one}, **monthly)
    three = lake.asset("three", MergeRows(["day"]), same, {"rows": two})
    for asset in (one, two, three):
        lake.run(asset)
    lake.sql("UPDATE @rates SET rate = 10")
    assert lake.run(one)["mode"] == "noop"

    with lake.without(lake.data_files("src", "day(day) > 2") + lake.data_files("one", "day(day) > 2")):
        run = lake.run(one, tags=span("2026-01-01", "2026-01-02"))
    assert (run["reason"], run["rows/files_read"], marked(run.result)) == (
        "backfill of 2 partitions",
        2,
        ["2026-01-01", "2026-01-02"],
    )
    assert [lake.run(asset)["rows_written"] for asset in (two, three)] == [3, 3]
    assert lake.query("SELECT day(day), v FROM @three") == [(1, 10), (2, 20), (3, 11), (9, 1)]

    heads = lake.head("one"), lake.head("two")
    lake.run(one, partition_key="2026-01-02")
    lake.run(two, partition_key="2026-01-01")
    assert (lake.head("one"), lake.head("two")) == heads


def test_backfills_that_race_each_other_and_the_sensor_all_finish(lake):
    lake.create("src", "id int, day date, v int")
    lake.insert("src", "(1, DATE '2026-01-01', 1), (2, DATE '2026-01-01', 1), (2, DATE '2026-01-02', 2)")
    source = lake.source("src", start="latest")
    asset = lake.asset("out", MergeRows(["id"], latest_by="v"), same, {"rows": source}, **DAILY)
    lake.run(asset)

    def others():
        lake.insert("src", "(3, DATE '2026-01-03', 1)")
        lake.run(asset, partition_key="2026-01-02")

    with faults.at("pinned", others):
        lake.run(asset, partition_key="2026-01-01")
    assert lake.query("SELECT id, day(day) FROM @out") == [(1, 1), (2, 2), (3, 3)]


def test_a_failed_audit_publishes_nothing_and_keeps_its_branch_until_the_next_success(lake):
    audits = [
        Audit("positive", expect="v > 0"),
        Audit(
            "unique",
            violations=lambda rows: rows.groupBy("v").count().where("count > 1"),
            blocking=False,
            scope="table",
        ),
    ]
    lake.create("src", "v int")
    lake.insert("src", "(1)")
    asset = lake.asset("out", AppendRows(), same, {"rows": "src"}, audits=audits)

    @dg.asset(deps=[asset])
    def downstream():
        return 1

    def verdicts(run):
        return {check.check_name: check for check in run.result.get_asset_check_evaluations()}

    lake.run(asset)
    head = lake.head("out")
    lake.insert("src", "(1), (-5), (NULL)")
    failed = lake.run(asset, downstream, raise_on_error=False)
    facts = verdicts(failed)["positive"].metadata
    assert not failed.result.success and not failed.events and lake.head("out") == head
    assert facts["dagster_ips/violations"].value == 2 and "-5" in facts["dagster_ips/sample"].value
    assert (
        len(lake.query(f"SELECT * FROM @out VERSION AS OF '{facts['dagster_ips/staged_branch'].value}'")) == 4
    )

    lake.sql("DELETE FROM @src WHERE NOT v <=> 1")
    checks = verdicts(lake.run(asset))
    assert (checks["positive"].passed, checks["unique"].passed, checks["unique"].severity.value) == (
        True,
        False,
        "WARN",
    )
    assert (lake.rows("out"), list(lake.state("out").refs)) == ([(1,), (1,)], ["main"])

    assert [event.asset_key for event in lake.run(asset, downstream).events] == [asset.key, downstream.key]
    alone = lake.run(asset, selection=dg.AssetSelection.checks_for_assets(asset))
    assert not alone.events and verdicts(alone).keys() == {"positive", "unique"}


class Scale(dg.Config):
    factor: int = 1


class Offset(dg.ConfigurableResource):
    amount: int


def test_incremental_and_ordinary_assets_mix_with_config_resources_and_retries(lake):
    calls = []

    @dg.asset(key=[lake.namespace, "made"], io_manager_key="ips")
    def made():
        return lake.spark.range(3)

    def scaled(context, rows: Changes, config: Scale, offset: Offset):
        if not is_placeholder(rows.rows):
            calls.append(context.retry_number)
        with pytest.raises(IPSError, match=r"context\.partition_key is not available"):
            _ = context.partition_key
        if not (context.retry_number or is_placeholder(rows.rows)):
            raise OSError
        return rows.rows.selectExpr("id", f"id * {config.factor} + {offset.amount} AS v")

    source = Source(made, table=lake.name("made"))
    out = lake.asset("out", RecomputeKeys(["id"]), scaled, {"rows": source}, retry_policy=dg.RetryPolicy(1))

    @dg.asset(ins={"rows": dg.AssetIn(out.key)})
    def total(rows):
        return sum(row.v for row in rows.collect())

    options = {
        "resources": {"offset": Offset(amount=1)},
        "config": {"ops": {out.op.name: {"config": {"factor": 10}}}},
    }
    assert lake.run(made, out, total, **options).result.output_for_node("total") == 33
    again = lake.run(made, out, total, **options)
    assert (again.result.output_for_node("total"), calls) == (33, [0, 1])
    assert again.events[1].metadata["dagster_ips/mode"].value == "incremental"


def test_a_schedule_and_eager_automation_ask_for_runs_that_catch_up(lake):
    lake.create("src", "id int")
    one = lake.asset("one", AppendRows(), same, {"rows": "src"})
    two = lake.asset(
        "two", AppendRows(), same, {"rows": one}, automation_condition=dg.AutomationCondition.eager()
    )
    schedule = dg.ScheduleDefinition(
        name="nightly", target=dg.AssetSelection.assets(one), cron_schedule="@daily"
    )
    defs = dg.Definitions(
        lake.with_upstreams([one, two]), schedules=[schedule], resources={"ips": lake.manager}
    )
    before = dg.evaluate_automation_conditions(defs, lake.instance)
    lake.insert("src", "(1)")
    assert defs.resolve_job_def(schedule.job_name).execute_in_process(instance=lake.instance).success
    assert (
        dg.evaluate_automation_conditions(defs, lake.instance, cursor=before.cursor).get_num_requested(
            two.key
        )
        == 1
    )
    lake.run(two)
    assert lake.rows("two") == [(1,)]


def test_an_asset_follows_a_partitioned_one_of_another_code_location(lake):
    lake.create("src", "day date")
    lake.insert("src", "(DATE '2026-01-05')")
    theirs = lake.asset("theirs", AppendRows(), same, {"rows": "src"}, **DAILY)
    lake.run(theirs)
    lake.compact("theirs")
    here = Deployment(lake, lake.asset("ours", AppendRows(), same, {"rows": "theirs"}, **DAILY))
    tick = here.tick()
    assert tick.asset_events == []
    assert "2026-01-05" in marked(here.launch(*tick.run_requests))
    assert lake.rows("ours") == lake.rows("src")
