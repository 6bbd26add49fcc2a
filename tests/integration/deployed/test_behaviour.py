"""What must hold on every deployment. Each answer comes from plain SQL over the whole source."""

import os

import dagster as dg
import pytest
from pyspark.sql import DataFrame, Window, functions as F

from dagster_ips import (
    AppendRows,
    Audit,
    Auto,
    Changes,
    ExternalWrite,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    build_maintenance_job,
)
from dagster_ips.testing import clock_at
from tests.integration.deployed.site import MERGE_ON_READ, SECONDS_BY_ACCOUNT, Site, seconds_by_account


def long_plays(plays: DataFrame) -> DataFrame:
    return plays.where("seconds > 15")


LONG_PLAYS = "SELECT * FROM {plays} WHERE seconds > 15"


def two_day_totals(plays: DataFrame) -> DataFrame:
    days = plays.groupBy("account", "day").agg(F.sum("seconds").alias("seconds"))
    two_days = Window.partitionBy("account").orderBy(F.unix_date("day")).rangeBetween(-1, 0)
    return days.withColumn("seconds", F.sum("seconds").over(two_days))


TWO_DAY_TOTALS = """
    SELECT d.account, d.day, sum(p.seconds) FROM (SELECT DISTINCT account, day FROM {plays}) d
    JOIN {plays} p ON p.account = d.account AND datediff(d.day, p.day) IN (0, 1) GROUP BY 1, 2
"""
V3 = {**MERGE_ON_READ, "format-version": "3"}


@pytest.mark.parametrize(
    ("strategy", "function", "answer", "properties"),
    [
        pytest.param(MergeRows(["id"]), long_plays, LONG_PLAYS, MERGE_ON_READ, id="MergeRows, merge-on-read"),
        pytest.param(
            RecomputeKeys(["account"]), seconds_by_account, SECONDS_BY_ACCOUNT, V3, id="RecomputeKeys, v3"
        ),
        pytest.param(
            RecomputeRange("day", preceding=1), two_day_totals, TWO_DAY_TOTALS, {}, id="RecomputeRange"
        ),
        pytest.param(
            MergeAggregates(["account"], sum=["seconds"]),
            seconds_by_account,
            SECONDS_BY_ACCOUNT,
            MERGE_ON_READ,
            id="MergeAggregates, merge-on-read",
        ),
    ],
)
def test_late_rows_updates_and_deletes_are_applied_incrementally(
    site, strategy, function, answer, properties
):
    site.create_plays(properties)
    asset = site.asset(function, strategy, table_properties=properties)
    assert site.run(asset) == "full"

    site.insert((6, "ann", 1, 60), (7, "eve", 3, 70))
    site.sql("UPDATE {plays} SET seconds = 21 WHERE id = 2")
    site.sql("DELETE FROM {plays} WHERE id = 4")

    assert site.run(asset) == "incremental"
    site.assert_target_equals(answer)
    assert site.run(asset) == "noop"
    has_delete_files = site.sql("SELECT count(*) > 0 FROM {plays}.delete_files") == [(True,)]
    assert has_delete_files == bool(properties)


AUTOMATIC = {
    "star": """
        SELECT account, avg(p.seconds) AS mean, count(o.id) AS others FROM {plays} p
        LEFT JOIN (SELECT id FROM {plays} WHERE seconds > 15) o ON o.id = p.id + 1
        GROUP BY account ORDER BY mean DESC, account LIMIT 3
    """,
    "window": """
        SELECT id, account, day, sum(seconds) OVER (PARTITION BY account ORDER BY day RANGE 1 PRECEDING) AS s
        FROM {plays} WHERE seconds > (SELECT min(seconds) FROM {plays})
    """,
}


@pytest.mark.parametrize("query", AUTOMATIC.values(), ids=AUTOMATIC)
def test_a_derived_plan_is_incremental_except_over_spark_connect_which_says_so(site: Site, query):
    site.create_plays(MERGE_ON_READ)
    asset = site.asset(lambda plays: plays.sparkSession.sql(query, plays=plays), Auto("incremental"))
    site.run(asset)
    site.insert((6, "ann", 1, 60), (7, "eve", 3, 70))
    site.sql("UPDATE {plays} SET seconds = 21 WHERE id = 2")
    site.sql("DELETE FROM {plays} WHERE id = 4")

    is_connect = os.environ["IPS_DEPLOYMENT"].endswith("connect")
    assert site.run(asset) == ("full" if is_connect else "incremental")
    assert any("Spark Connect does not show" in entry.user_message for entry in site.logs()) == is_connect
    site.assert_target_equals(query)


def test_an_external_write_reads_the_new_rows_from_the_icdc_table_without_spark(site: Site):
    site.create_plays()
    seen = []

    def export(plays: Changes) -> None:
        table = site.catalog.load().load_table(plays.table.split(".", 1)[1])
        seen.append(sorted(table.scan().to_arrow()["id"].to_pylist()))

    asset = site.asset(export, ExternalWrite())
    site.run(asset)
    site.insert((6, "ann", 1, 60))

    assert site.run(asset) == "incremental"
    assert seen == [[1, 2, 3, 4, 5], [6]]


def test_the_doctor_finds_nothing_wrong_and_leaves_nothing(site: Site):
    site.create_plays()

    found = site.diagnose(site.asset())

    assert {check: each.detail for check, each in found.items() if each.result != "ok"} == {}
    assert {"branches", "tags", "conditional commit", "shared ICDC table"} < found.keys()
    assert site.catalog.load().list_tables(site.namespace) == [(site.namespace, "plays")]
    assert not site.catalog.load().namespace_exists(site.icdc_namespace)


def test_two_runs_at_once_append_each_row_once(site: Site):
    site.create_plays()
    rival = site.asset(long_plays, AppendRows())
    site.run(rival)
    site.insert((6, "ann", 1, 60))
    rival_modes = []

    def let_the_rival_publish(staged: DataFrame) -> DataFrame:
        if not rival_modes:
            rival_modes.append(site.run(rival))
            site.insert((7, "eve", 3, 70))
        return staged.limit(0)

    overtaken = site.asset(long_plays, AppendRows(), audits=[Audit("race", violations=let_the_rival_publish)])
    site.run(overtaken)
    site.run(rival)

    assert rival_modes == ["incremental"]
    site.assert_target_equals(LONG_PLAYS)


def test_a_failed_audit_publishes_nothing_and_runs_leave_nothing_behind(site: Site, s3):
    site.create_plays()
    asset = site.asset(audits=[Audit("not_negative", expect="seconds >= 0")])
    site.run(asset)
    published = site.sql(SECONDS_BY_ACCOUNT)

    site.insert((6, "eve", 1, -60), (7, "ann", 1, 70))
    assert "not_negative" in site.failure(asset)
    assert site.sql("SELECT * FROM {target}") == published

    site.sql("DELETE FROM {plays} WHERE id = 6")
    catalog = site.catalog.load()
    source, target = catalog.load_table(site.source), catalog.load_table(site.target)
    source_files = s3.files(source.location())
    assert site.run(asset) == "incremental"

    site.assert_target_equals()
    assert source_files <= s3.files(source.location())
    assert list(target.refresh().refs()) == ["main"]
    pins = [ref.snapshot_id for name, ref in source.refresh().refs().items() if name != "main"]
    assert source.metadata.current_snapshot_id in pins and len(pins) <= 2
    is_connect = os.environ["IPS_DEPLOYMENT"].endswith("connect")
    assert catalog.namespace_exists(site.icdc_namespace) == is_connect
    assert not is_connect or catalog.list_tables(site.icdc_namespace) == []
    assert [file for file in s3.files("s3://lake") if site.icdc_namespace in file] == []


def test_a_backfill_replaces_only_its_partitions_and_maintenance_keeps_them(site: Site):
    site.create_plays()
    factor = 1

    def scaled(plays: DataFrame) -> DataFrame:
        return plays.withColumn("seconds", F.col("seconds") * factor)

    days = dg.DailyPartitionsDefinition(start_date="2026-01-01", end_date="2026-01-10")
    asset = site.asset(
        scaled, MergeRows(["id"]), partition_by=["day"], partitions_def=days, partition_expr="day"
    )
    site.run(asset, partition_key="2026-01-01")

    factor = 2
    assert site.run(asset, partition_key="2026-01-02") == "incremental"

    expected = "SELECT id, account, day, if(day(day) = 2, 2, 1) * seconds FROM {plays}"
    site.assert_target_equals(expected)

    job = build_maintenance_job([asset], keep_snapshots_days=0)
    (event,) = job.execute_in_process(resources=site.resources).get_asset_observation_events()
    assert event.event_specific_data.asset_observation.metadata["dagster_ips/snapshots_expired"].value > 0
    site.assert_target_equals(expected)


def test_state_lies_with_its_target_and_its_files_go_when_it_is_dropped(site: Site, s3):
    site.create_plays()
    audits = [Audit("is_long", expect="seconds > 15", on_failure="quarantine")]
    site.run(site.asset(lambda plays: plays, MergeRows(["id"]), audits=audits))
    site.sql("UPDATE {plays} SET seconds = 30 - seconds WHERE id < 3")
    assert site.run(site.asset(lambda plays: plays, MergeRows(["id"]), audits=audits)) == "incremental"
    catalog = site.catalog.load()
    folder = catalog.load_table(site.target).location().rpartition("/")[0]
    source_files = s3.files(catalog.load_table(site.source).location())
    assert s3.files(f"{folder}/_ips_state")

    site.run(unaudited := site.asset(lambda plays: plays, MergeRows(["id"])))
    build_maintenance_job([unaudited], keep_snapshots_days=0).execute_in_process(resources=site.resources)

    assert (catalog.list_tables(f"{site.icdc_namespace}_state"), s3.files(f"{folder}/_ips_state")) == (
        [],
        set(),
    )
    assert site.sql("SELECT id FROM {target}_quarantine") == [(2,)]
    assert source_files <= s3.files(catalog.load_table(site.source).location())


def test_a_window_follows_the_clock(site: Site):
    query = "SELECT account, sum(seconds) AS seconds FROM {plays} WHERE day > current_date() - 2 GROUP BY 1"
    site.create_plays()
    asset = site.asset(lambda plays: plays.sparkSession.sql(query, plays=plays), Auto("incremental"))
    with clock_at("2026-01-02"):
        site.run(asset)
    with clock_at("2026-01-03"):
        assert site.tick(asset).run_requests
        mode = site.run(asset)
    if os.environ["IPS_DEPLOYMENT"].endswith("connect"):  # There the server's own clock decides.
        assert mode == "full"
        site.assert_target_equals(query)
    else:
        assert (mode, site.sql("SELECT * FROM {target}")) == (
            "incremental",
            [("ann", 30), ("cy", 40), ("di", 50)],
        )


def test_frozen_rows_outlive_retention(site: Site):
    site.create_plays()
    asset = site.asset(lambda plays: plays.select("id", "day"), Auto(), frozen="day < current_date() - 2")
    with clock_at("2026-01-05"):
        site.run(asset)
        site.sql("DELETE FROM {plays} WHERE day = '2026-01-01' OR id = 5")
        site.insert((6, "ann", 2, 60), (7, "eve", 4, 70))
        site.run(asset)
    assert site.sql("SELECT id FROM {target}") == [(1,), (2,), (3,), (4,), (7,)]
    assert any("1 late row for day = 2026-01-02" in entry.user_message for entry in site.logs())
