"""A batch notices that its own plan is wrong, and cost never decides what a target holds."""

from unittest import mock

import pytest
from pyspark.sql import functions as F

from dagster_ips import Auto
from dagster_ips.batch import run as batch_run
from dagster_ips.batch.compute.query_tables import SourceTable
from dagster_ips.errors import FallbackError
from dagster_ips.query.replay.evaluation import Evaluation
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.pruning import Filter
from tests.derived import Derived

ROW_BY_ROW = "SELECT k, v FROM {t}"
COUNT = "SELECT k, count(*) n FROM {t} GROUP BY k"
MAXIMUM = "SELECT k, max(v) v, count(*) n FROM {t} GROUP BY k"
DISTINCT = "SELECT k, count(DISTINCT v) n FROM {t} GROUP BY k"
NESTED = f"SELECT n, count(*) m FROM ({DISTINCT}) GROUP BY n"
LATEST = (
    "SELECT k, v FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY v DESC) n FROM {t}) WHERE n = 1"
)


def removing(change):
    """A library that gets the removed rows wrong."""
    right = SourceTable.change

    def wrong(self, columns):
        found = right(self, columns)
        return found and Delta(found.added, change(found.removed))

    return mock.patch.object(SourceTable, "change", wrong)


def inventing():
    return removing(lambda rows: rows.withColumn("k", F.col("k") + 100))


def repeating():
    return removing(lambda rows: rows.withColumn("_", F.explode(F.sequence(F.lit(1), F.lit(9)))).drop("_"))


def skipping_every_file():
    return mock.patch.object(Restriction, "scan_filter", lambda *_: Filter("false", {}))


def reading_every_key():
    plan = Evaluation.plan
    return mock.patch.object(
        Evaluation, "plan", lambda self, node, version, _: plan(self, node, version, None)
    )


def building_a_bad_plan():
    return mock.patch.object(Restriction, "scan_filter", lambda *_: Filter("no_such_column", {}))


@pytest.fixture
def changing(lake):
    """Builds the asset, and then has one key lose its greatest value and gain a smaller one."""

    def build(query, **options):
        lake.create("t", "k int, v int")
        lake.insert("t", "(1, 1), (1, 9), (2, 2)")
        derived = Derived(lake, query, ["t"], **options)
        derived.run("full")
        lake.sql("DELETE FROM @t WHERE v = 9")
        lake.insert("t", "(1, 0)" if query is not COUNT else "(2, 0)")
        return derived

    return build


@pytest.mark.broken_invariant
@pytest.mark.parametrize(
    ("query", "fault", "message"),
    [
        (ROW_BY_ROW, inventing, "a removed row was not found"),
        (COUNT, inventing, "a removed row was not found"),
        (DISTINCT, inventing, "a removed row was not found"),
        (LATEST, inventing, "a removed row was not found"),
        (COUNT, repeating, "a count fell below zero"),
        (DISTINCT, reading_every_key, "a key that was not asked for"),
        *((q, skipping_every_file, "no rows were found") for q in (DISTINCT, NESTED, MAXIMUM, LATEST)),
        (DISTINCT, building_a_bad_plan, "its own plan failed with AnalysisException"),
    ],
)
def test_a_wrong_plan_gives_way_to_a_full_refresh_that_says_what_to_report(changing, query, fault, message):
    derived = changing(query)
    with fault():
        run = derived.run("full")
    assert message in run["reason"]
    assert "found a fault in itself" in run["reason"] and "dagster-ips explain" in run["reason"]


@pytest.mark.broken_invariant
def test_a_wrong_plan_fails_the_run_where_no_full_refresh_is_allowed(lake, changing):
    derived = changing(COUNT, fallback="fail")
    head = lake.head("out")
    with inventing(), pytest.raises(FallbackError, match=r"out: dagster-ips found a fault in itself"):
        lake.run(derived.asset)
    assert lake.head("out") == head


@pytest.mark.broken_invariant
def test_a_full_refresh_whose_stages_fail_says_so(lake):
    lake.create("t", "k int, v int")
    lake.insert("t", "(1, 1)")
    derived = Derived(lake, "SELECT k, avg(v) v FROM {t} GROUP BY k", ["t"])
    with mock.patch.object(Evaluation, "plan", side_effect=KeyError("no such table")):
        run = derived.run("full")
    assert any("found a fault in itself" in line and "KeyError" in line for line in lake.logs(run))


def test_a_row_that_someone_else_deleted_from_the_target_is_no_fault_of_the_library(lake, changing):
    derived = changing(ROW_BY_ROW)
    lake.sql("DELETE FROM @out WHERE v = 9")
    derived.run()


def test_a_full_refresh_that_meets_an_obstacle_too_moves_no_cursor(lake, changing, monkeypatch):
    derived = changing(COUNT)
    head, obstacle = lake.head("out"), Reason(Cause.STATE_LOST, "the state is lost")
    monkeypatch.setattr(batch_run, "compile_batch", lambda *_: obstacle)
    with pytest.raises(FallbackError, match="cannot be done either, as the state is lost"):
        lake.run(derived.asset)
    assert lake.head("out") == head


def costly_batch(lake, function, prepare=lambda: None, **options):
    """Changes so many rows that a full refresh would cost less. Returns that batch's run."""
    lake.tune(small_batch_rows=0)
    lake.create("t", "id bigint, v int")
    lake.sql("INSERT INTO @t SELECT id, 0 FROM range(30)")
    asset = lake.asset("out", Auto(), function, {"t": "t"}, **options)
    lake.run(asset)
    prepare()
    lake.insert("t", "(30, 0)")  # What happened before the last batch counts as well.
    lake.run(asset)
    lake.sql("UPDATE @t SET v = 1 WHERE id < 20")
    return lake.run(asset)


def test_cost_chooses_a_full_refresh_where_that_gives_the_same_rows(lake):
    assert costly_batch(lake, lambda t: t)["mode"] == "full"


def test_cost_erases_no_row_or_column_that_someone_else_wrote(lake):
    def write_from_outside():
        lake.sql("ALTER TABLE @out ADD COLUMN note string")
        lake.sql("UPDATE @out SET note = 'checked'")
        lake.insert("out", "(99, 9, 'extra')")

    assert costly_batch(lake, lambda t: t, write_from_outside)["mode"] == "incremental"
    assert lake.query("SELECT * FROM @out WHERE id IN (0, 29, 99)") == [
        (0, 1, None),
        (29, 0, "checked"),
        (99, 9, "extra"),
    ]


def test_cost_gives_no_unchanged_row_a_new_random_value(lake):
    kept = []
    run = costly_batch(
        lake,
        lambda t: t.selectExpr("*", "uuid() u"),
        lambda: kept.extend(lake.query("SELECT * FROM @out WHERE id = 29")),
    )
    assert (run["mode"], lake.query("SELECT * FROM @out WHERE id = 29")) == ("incremental", kept)
