"""Audits that drop or quarantine the failing rows, and publish the rest."""

from unittest import mock

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, Audit, Auto, MergeAggregates, MergeRows, RecomputeRange, explain, verify
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import DefinitionError, IPSError
from tests import faults
from tests.deployment import Deployment
from tests.lake import AS_IF_LARGE, MERGE_ON_READ

QUARANTINE = Audit("is_positive", expect="v > 0", on_failure="quarantine")
DROP = Audit("is_small", expect="v < 100", on_failure="drop")


def same(rows):
    return rows


def totals(rows):
    return rows.groupBy("id").agg(F.sum("v").alias("v"))


def out(lake, strategy, function=same, audits=(QUARANTINE,), **options):
    return lake.asset(
        "out", strategy, function, {"rows": options.pop("source", "src")}, audits=audits, **options
    )


def create(lake, rows):
    lake.create("src", "id int, v int", properties=MERGE_ON_READ)
    lake.insert("src", rows)


def quarantined(lake):
    return lake.query("SELECT id, v FROM @out_quarantine")


def checks(run):
    return {each.check_name: each for each in run.result.get_asset_check_evaluations()}


def test_failing_rows_are_taken_out_and_counted_in_the_checks(lake):
    create(lake, "(1, 5)")
    blocking = Audit("is_not_null", expect="v IS NOT NULL")
    asset = out(lake, AppendRows(), audits=[DROP, QUARANTINE, blocking])
    lake.run(asset)
    assert quarantined(lake) == []
    old = lake.data_files("src")
    lake.insert("src", "(2, -1), (3, NULL), (4, 200), (5, 6)")

    with lake.without(old):
        run = lake.run(asset)

    assert (run["mode"], run["rows_added"], lake.rows("out")) == ("incremental", 1, [(1, 5), (5, 6)])
    assert lake.query("SELECT id, _ips_audit, length(_ips_batch_id) > 0 FROM @out_quarantine") == [
        (2, "is_positive", True),
        (3, "is_positive", True),
    ]
    found = checks(run)
    counts = {
        name: {k.removeprefix("dagster_ips/"): v.value for k, v in c.metadata.items()}
        for name, c in found.items()
    }
    assert (counts["is_positive"]["rows_quarantined"], counts["is_small"]["rows_dropped"]) == (2, 1)
    assert counts["is_small"]["violations"] == 2
    assert (found["is_positive"].severity, found["is_not_null"].passed) == (dg.AssetCheckSeverity.WARN, True)
    assert verify(lake.defs(asset))[0].result == "equal"
    assert lake.name("out_quarantine") in explain(lake.defs(asset))[0].text


@pytest.mark.parametrize("strategy", [Auto("incremental"), MergeRows(["id"]), RecomputeRange("id", grain=10)])
def test_a_row_that_is_corrected_or_deleted_at_the_source_leaves_quarantine(lake, strategy):
    create(lake, "(1, 5), (2, -2), (3, -3), (4, -4)")
    asset = out(lake, strategy)
    lake.run(asset)
    lake.sql("UPDATE @src SET v = -v WHERE id < 3")
    lake.sql("DELETE FROM @src WHERE id = 3")

    assert lake.run(asset)["mode"] == "incremental"
    assert (lake.rows("out"), quarantined(lake)) == ([(2, 2)], [(1, -5), (4, -4)])


def test_a_later_version_corrects_a_row_and_an_earlier_one_does_not(lake):
    lake.tune(**AS_IF_LARGE)
    lake.create("src", "id int, v int, ver int")
    lake.insert("src", "(1, 1, 1), (8, -1, 5), (9, -1, 5)")
    asset = out(lake, MergeRows(["id"], latest_by="ver"), partition_by=["id"])
    lake.run(asset)
    lake.insert("src", "(8, 3, 6), (9, 3, 4)")

    assert lake.run(asset)["mode"] == "incremental"
    assert (lake.rows("out"), quarantined(lake)) == ([(1, 1, 1), (8, 3, 6)], [(9, -1)])


@pytest.mark.parametrize("strategy", [Auto("incremental"), MergeAggregates(["id"], sum=["v"])])
def test_a_dropped_total_comes_back_whole(lake, strategy):
    create(lake, "(1, 150), (2, 90)")
    asset = out(lake, strategy, totals, [DROP])
    lake.run(asset)
    lake.insert("src", "(1, -60), (2, 20)")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", [(1, 90)])


@pytest.mark.parametrize("step", ["state written", "published"])
def test_a_repeated_run_doubles_nothing(lake, step):
    create(lake, "(1, -1)")
    asset = out(lake, AppendRows())
    lake.run(asset)
    lake.insert("src", "(2, -2), (3, 3)")
    with faults.killed_at(step), pytest.raises(faults.Crash):
        lake.run(asset)
    lake.run(asset)
    assert (lake.rows("out"), quarantined(lake)) == ([(3, 3)], [(1, -1), (2, -2)])
    lake.refresh(asset)
    assert quarantined(lake) == [(1, -1), (2, -2)]


def test_other_audits_sort_the_stored_rows_again_with_no_source_row(lake):
    create(lake, "(1, 5), (2, -2), (3, -30)")
    source = lake.source("src", deletes="ignore")
    lake.run(out(lake, AppendRows(), audits=[], source=source))
    lake.sql("DELETE FROM @src")

    lake.run(out(lake, AppendRows(), source=source))
    assert (lake.rows("out"), quarantined(lake)) == ([(1, 5)], [(2, -2), (3, -30)])

    looser = Audit("is_positive", expect="v > -10", on_failure="quarantine")
    assert "audits" in lake.run(out(lake, AppendRows(), audits=[looser], source=source))["reason"]
    assert (lake.rows("out"), quarantined(lake)) == ([(1, 5), (2, -2)], [(3, -30)])

    lake.insert("src", "(4, -4)")
    lake.run(out(lake, AppendRows(), audits=[], source=source))
    assert lake.rows("out") == [(1, 5), (2, -2), (3, -30), (4, -4)]
    assert quarantined(lake) == [(3, -30)]  # It is the user's table, so it is left as it was.


def with_double(rows):
    return rows.withColumn("w", F.col("v") * 2)


@pytest.mark.breadth
def test_a_batch_that_is_not_published_changes_neither_the_quarantine_nor_the_targets_columns(lake):
    create(lake, "(1, 5), (2, -2)")
    lake.run(out(lake, Auto("incremental")))
    before = lake.state("out_quarantine").metadata_location
    lake.insert("src", "(3, -3)")

    with pytest.raises(IPSError, match="nothing was published") as failure:
        lake.run(out(lake, Auto("incremental"), with_double, [QUARANTINE, Audit("never", expect="w < 0")]))
    assert lake.rows("out") == [(1, 5)]
    inspect = str(failure.value).partition("Inspect it with ")[2].partition(", fix")[0]
    assert lake.query(inspect) == [(1, 5, 10)]
    with faults.killed_at("pinned"), pytest.raises(faults.Crash):
        lake.run(out(lake, Auto("incremental")))
    assert lake.state("out_quarantine").metadata_location == before

    assert lake.run(out(lake, Auto("incremental")))["mode"] == "incremental"
    lake.run(
        out(
            lake,
            Auto("incremental"),
            lambda rows: with_double(rows).withColumn("id", F.col("id").cast("string")),
        )
    )
    assert lake.query("SELECT id, v, w FROM @out_quarantine") == [("2", -2, -4), ("3", -3, -6)]
    assert sorted(lake.frame("out_quarantine").columns) == ["_ips_audit", "_ips_batch_id", "id", "v", "w"]


def test_the_quarantine_table_keeps_its_users_column_and_loses_the_one_that_the_target_lost(lake):
    create(lake, "(1, 5), (2, -2)")
    lake.run(out(lake, Auto("incremental"), with_double))
    lake.sql("ALTER TABLE @out_quarantine ADD COLUMN note string")
    lake.insert("src", "(3, -3)")
    lake.run(out(lake, Auto("incremental"), with_double))
    lake.run(out(lake, Auto("incremental")))
    assert lake.query("SELECT id, note FROM @out_quarantine") == [(2, None), (3, None)]
    assert "w" not in lake.frame("out_quarantine").columns


def test_the_column_of_a_failed_batch_stays_if_a_consumer_has_followed_it(lake):
    create(lake, "(1, 5)")
    copy = lake.asset("copy", AppendRows(), same, {"rows": "out"})
    lake.run(out(lake, Auto("incremental"), audits=[]), copy)
    failing = out(lake, Auto("incremental"), with_double, [Audit("never", expect="w < 0")])
    with faults.at("computed", lambda: lake.run(copy)), pytest.raises(IPSError, match="failed the audit"):
        lake.run(failing)
    assert (lake.rows("out"), lake.run(copy)["mode"]) == ([(1, 5, None)], "noop")


def test_the_sensor_has_a_quarantine_table_updated_after_a_crash_or_its_loss(lake):
    create(lake, "(1, -1)")
    asset = out(lake, MergeRows(["id"]))
    deployment = Deployment(lake, asset)
    with faults.killed_at("published"), pytest.raises(faults.Crash):
        lake.run(asset)
    (request,) = deployment.tick().run_requests
    assert deployment.launch(request).success
    assert (quarantined(lake), deployment.tick().run_requests) == ([(1, -1)], [])

    lake.sql("DROP TABLE @out_quarantine")
    lake.insert("src", "(2, -2)")
    assert (lake.run(asset)["mode"], quarantined(lake)) == ("incremental", [(1, -1), (2, -2)])


def test_a_quarantine_table_that_a_cursor_names_keeps_its_rows_and_outlives_a_new_name(lake):
    create(lake, "(1, -1), (2, -2)")
    source = lake.source("src", deletes="ignore")
    # As release 0.2.0 stored it.
    with mock.patch.object(state_tables, "name_for_role", return_value=lake.name("out_quarantine")):
        lake.run(out(lake, MergeRows(["id"]), source=source))
    lake.sql("DELETE FROM @src")
    lake.insert("src", "(2, 2), (3, -3)")
    assert lake.run(out(lake, MergeRows(["id"]), source=source)).modes[-1] == "incremental"
    assert (lake.rows("out"), quarantined(lake)) == ([(2, 2)], [(1, -1), (3, -3)])

    lake.run(out(lake, MergeRows(["id"]), source=source, quarantine_table=lake.name("bad")))
    assert lake.query("SELECT id, v FROM @bad") == quarantined(lake) == [(1, -1), (3, -3)]


@pytest.mark.breadth
def test_a_row_that_leaves_a_quarantine_table_that_a_cursor_names_is_not_looked_for_in_the_target(lake):
    create(lake, "(1, -1), (2, -2), (3, 3)")
    asset = out(lake, Auto("incremental"))
    with mock.patch.object(state_tables, "name_for_role", return_value=lake.name("out_quarantine")):
        lake.run(asset)
    lake.sql("UPDATE @src SET v = 2 WHERE id = 2")
    assert lake.run(asset)["mode"] == "incremental"
    assert (lake.rows("out"), quarantined(lake)) == ([(2, 2), (3, 3)], [(1, -1)])


def test_a_condition_on_chance_puts_each_row_in_exactly_one_table(lake):
    create(lake, ", ".join(f"({i}, 1)" for i in range(40)))
    lake.run(out(lake, AppendRows(), audits=[Audit("coin", expect="rand() < 0.5", on_failure="quarantine")]))
    assert sorted(lake.rows("out") + quarantined(lake)) == [(i, 1) for i in range(40)]


def test_a_table_of_someone_else_is_never_taken_for_the_quarantine(lake):
    create(lake, "(1, -1)")
    lake.create("mine", "n int")
    lake.insert("mine", "(7)")
    with pytest.raises(IPSError, match="give another quarantine_table"):
        lake.run(out(lake, AppendRows(), quarantine_table=lake.name("mine")))
    assert lake.rows("mine") == [(7,)]


def test_bad_arguments_fail_at_load(lake):
    for options in ({"on_failure": "skip"}, {"on_failure": "drop", "scope": "table"}):
        with pytest.raises(DefinitionError, match="on_failure"):
            Audit("a", expect="true", **options)
    for audits, table in (([DROP], "a.b"), ([QUARANTINE], lake.name("src"))):
        with pytest.raises(DefinitionError, match="quarantine_table"):
            out(lake, AppendRows(), audits=audits, quarantine_table=table)
