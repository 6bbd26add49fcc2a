"""Where a cursor starts, what it outlives, and what it refuses."""

import datetime as dt

import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, Audit, IPSError, MergeAggregates, MergeRows
from dagster_ips.iceberg import cursor


def same(rows):
    return rows


def copying(lake, **options):
    lake.create("src", "id int")
    lake.insert("src", "(1)")
    return lake.asset("copy", AppendRows(), same, {"rows": lake.source("src", **options)})


@pytest.mark.parametrize("expirer", ["spark", "pyiceberg"])
def test_the_cursor_outlives_maintenance_of_the_target_and_follows_its_rollback(lake, expirer):
    def age():
        lake.compact("copy")
        lake.compact("copy")
        if expirer == "spark":
            lake.expire("copy")
        else:
            lake.pyiceberg("copy").maintenance.expire_snapshots().older_than(dt.datetime(2999, 1, 1)).commit()
        assert len(lake.state("copy").snapshots) == 1

    copy = copying(lake)
    lake.run(copy)
    first = lake.head("copy")
    lake.insert("src", "(2)")
    lake.run(copy)
    lake.rollback("copy", first)
    age()
    assert lake.run(copy)["mode"] == "incremental"
    age()
    assert lake.run(copy)["mode"] == "noop"
    assert lake.rows("copy") == [(1,), (2,)]


@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_a_rollback_into_half_a_batch_is_known_after_expiry_and_an_outside_delete_is_not_taken_for_one(
    lake, mode
):
    def total(rows):
        return rows.groupBy("k").agg(F.sum("v").alias("v"))

    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 100), (2, 1)")
    strategy, properties = MergeAggregates(["k"], sum=["v"]), {"write.merge.mode": mode}
    totals = lake.asset("totals", strategy, total, {"rows": "src"}, table_properties=properties)
    lake.run(totals)
    lake.insert("src", "(1, 5)")
    lake.run(totals)
    lake.rollback("totals", lake.state("totals").snapshots[lake.head("totals")].parent)
    lake.expire("totals")
    assert "the middle of a batch" in lake.run(totals)["reason"]
    assert lake.rows("totals") == [(1, 105), (2, 1)]

    whole = lake.head("totals")
    lake.insert("src", "(1, 5)")
    lake.run(totals)
    lake.rollback("totals", whole)
    lake.sql("DELETE FROM @totals WHERE k = 2")
    assert (lake.run(totals)["mode"], lake.rows("totals")) == ("incremental", [(1, 110)])


def test_a_table_that_a_lookback_job_built_is_refused_until_it_is_adopted(lake):
    def asset(version="1", **options):
        return lake.asset(
            "daily", MergeRows(["id"]), same, {"rows": lake.source("src", **options)}, code_version=version
        )

    lake.create("src", "id int, v int")
    lake.insert("src", "(2, 0)")
    lake.create("daily", "id bigint, v int, legacy string")
    lake.insert("daily", "(1, 0, 'old'), (2, 0, 'old')")
    with pytest.raises(IPSError, match=r"never published to it.*start='latest'"):
        lake.run(asset())
    lake.run(asset(start="latest"))
    lake.sql("UPDATE @src SET v = 5")
    assert lake.run(asset(start="latest"))["mode"] == "incremental"
    assert "only recorded" in lake.run(asset("2", start="latest"))["reason"]
    with pytest.raises(IPSError, match="may hold more than its sources can rebuild"):
        lake.run(asset("2"))
    assert lake.rows("daily") == [(1, 0, "old"), (2, 5, None)]
    with pytest.raises(IPSError, match="may hold history"):
        lake.refresh(asset())
    tags = {"ips/full_refresh": "true", "ips/discard_history": lake.name("daily")}
    assert lake.run(asset(), tags=tags)["mode"] == "full"
    assert lake.rows("daily") == [(2, 5, None)]


@pytest.mark.parametrize("by", ["id", "time"])
def test_a_first_run_starts_after_a_snapshot_or_a_time(lake, by):
    copying(lake)
    first = lake.state("src").snapshots[lake.head("src")]
    lake.insert("src", "(2)")
    start = (
        first.id
        if by == "id"
        else dt.datetime.fromtimestamp((first.timestamp_ms + 1) / 1000, dt.timezone.utc)
    )
    lake.run(lake.asset("copy", AppendRows(), same, {"rows": lake.source("src", start=start)}))
    assert lake.rows("copy") == [(2,)]


def test_ignoring_deletes_keeps_lifetime_totals_even_of_rows_that_came_and_went_between_runs(lake):
    def total(rows):
        return rows.groupBy("k").agg(F.sum("v").alias("v"))

    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 1), (1, 2)")
    totals = lake.asset(
        "totals", MergeAggregates(["k"], sum=["v"]), total, {"rows": lake.source("src", deletes="ignore")}
    )
    lake.run(totals)
    lake.insert("src", "(1, 10)")
    lake.sql("DELETE FROM @src WHERE v != 2")
    assert set(lake.run(totals).modes) == {"incremental"}
    assert lake.rows("totals") == [(1, 13)]


def test_limits_cut_a_backlog_and_a_cut_batch_that_fails_its_audit_is_tried_uncut(lake):
    lake.create("src", "id int")
    source = lake.source("src", max_rows=2)
    copy = lake.asset(
        "copy", AppendRows(), same, {"rows": source}, audits=[Audit("positive", expect="id > 0")]
    )
    lake.run(copy)
    for values in ("(1)", "(2)", "(3), (4), (5)", "(6)", "(-1)"):
        lake.insert("src", values)
    lake.sql("DELETE FROM @src WHERE id = -1")
    lake.insert("src", "(7)")
    run = lake.run(
        lake.asset(
            "copy",
            AppendRows(),
            same,
            {"rows": lake.source("src", max_snapshots=2)},
            audits=[Audit("positive", expect="id > 0")],
        )
    )
    assert [event.metadata["dagster_ips/rows_written"].value for event in run.events] == [2, 4, 0, 1]
    for values in ("(8), (-2)", "(9)"):
        lake.insert("src", values)
    lake.sql("DELETE FROM @src WHERE id = -2")
    assert lake.run(copy).modes == ["incremental"]
    assert (lake.rows("copy"), list(lake.state("copy").refs)) == (lake.rows("src"), ["main"])


@pytest.mark.parametrize(
    ("text", "message"), [("{oops", "is corrupt.*reset"), ('{"version": 4}', "format version 4.*Upgrade")]
)
def test_a_cursor_that_cannot_be_read_is_refused(lake, text, message):
    copy = copying(lake)
    key = f"snapshot-property.{cursor.PREFIX}{lake.namespace}/copy"
    lake.create("copy", "id int")
    lake.frame("src").writeTo(f"lake.{lake.name('copy')}").option(key, text).append()
    with pytest.raises(IPSError, match=message):
        lake.run(copy)
    assert len(lake.state("copy").snapshots) == 1
