"""A target that outlives its sources' rows counts no row twice, and loses no history unasked."""

import datetime as dt

import dagster as dg
import pytest

import dagster_ips as ips
from dagster_ips import Auto, IPSError, MergeAggregates, MergeRows, RecomputeKeys
from tests.derived import Derived, sql_function
from tests.lake import MERGE_ON_READ

TOTALS = "SELECT k, sum(v) v FROM {t} GROUP BY k"
TWICE = r"out: snapshot (\d+) rewrote rows of .*count twice.*nothing was changed"


def start(lake, table="t", **options):
    lake.create(table, "id int, k string, v int", **options)
    lake.insert(table, "(1, 'a', 10), (2, 'a', 5)")


def mart(lake, query=TOTALS, strategy=None, table="out", **options):
    sources = {"t": lake.source("t", deletes="ignore", **options)}
    return Derived(lake, query, ["t"], strategy=strategy, sources=sources, table=table).asset


def staging(lake, columns):
    return lake.asset("t", Auto(), sql_function(f"SELECT {columns} FROM {{raw}}", ["raw"]), {"raw": "raw"})


def discarding(lake):
    return {"ips/full_refresh": "true", "ips/discard_history": lake.name("out")}


@pytest.mark.breadth
def test_an_upstream_that_is_rebuilt_with_a_new_column_adds_only_its_new_rows(lake):
    start(lake, "raw")
    derived = mart(lake)
    declared = mart(lake, strategy=MergeAggregates(["k"], sum=["v"]), table="declared")
    lake.run(staging(lake, "id, k, v"), derived, declared)
    lake.run(staging(lake, "id, k, v, upper(k) AS big"), derived, declared)
    assert lake.rows("out") == lake.rows("declared") == [("a", 15)]
    lake.insert("raw", "(3, 'a', 10)")
    run = lake.run(staging(lake, "id, k, v, upper(k) AS big, 1 AS one"), derived)
    assert (run["mode"], lake.rows("out")) == ("incremental", [("a", 25)])


def test_an_upstreams_time_of_loading_makes_no_row_new(lake):
    start(lake, "raw")
    upstream, totals = staging(lake, "id, k, v, current_timestamp() AS loaded_at"), mart(lake)
    lake.run(upstream, totals)
    lake.refresh(upstream)
    lake.run(totals)
    assert lake.rows("out") == [("a", 15)]


def test_a_full_refresh_does_not_compare_the_large_files_of_a_delete_if_no_asset_ignores_deletes(lake):
    lake.tune(large_target_rows=0)
    start(lake, "raw")
    lake.sql("INSERT INTO @raw SELECT id, 'b', 1 FROM range(10, 20, 1, 1)")
    derived = Derived(lake, "SELECT k, sum(v) v FROM {raw} GROUP BY k", ["raw"], strategy=Auto())
    derived.run("full")
    rewritten = lake.data_files("raw", "id = 10")
    lake.sql("DELETE FROM @raw WHERE id = 10")
    lake.insert("raw", "(3, 'a', 10)")
    with lake.without(rewritten):
        derived.run("full")


@pytest.mark.breadth
def test_a_large_delete_is_no_rewrite_for_an_asset_further_downstream_that_ignores_deletes(lake):
    lake.tune(large_target_rows=0)
    lake.create("raw", "id int, k string, v int")
    lake.sql("INSERT INTO @raw SELECT id, 'a', 1 FROM range(0, 5, 1, 1)")
    first = Derived(lake, "SELECT * FROM {raw}", ["raw"], table="first").asset
    assets = first, Derived(lake, "SELECT * FROM {first}", ["first"], table="t").asset, mart(lake)
    lake.run(*assets)
    lake.sql("DELETE FROM @raw WHERE id = 1")
    lake.insert("raw", "(9, 'a', 10)")
    lake.run(*assets)
    assert lake.rows("out") == [("a", 15)]


@pytest.mark.breadth
def test_retention_passes_through_an_upstream_and_its_new_values_are_refused(lake):
    start(lake, "raw")
    upstream, totals = staging(lake, "id, k, v"), mart(lake)
    lake.run(upstream, totals)
    lake.sql("DELETE FROM @raw WHERE id = 1")
    lake.insert("raw", "(3, 'a', 10)")
    lake.run(upstream, totals)
    assert lake.rows("out") == [("a", 25)]

    lake.run(staging(lake, "id, k, v * 2 AS v"))
    with pytest.raises(IPSError, match=f"{TWICE}.*reset .* --to t={lake.head('t')}`.*discard_history"):
        lake.run(totals)
    ips.reset(lake.defs(totals), to={"t": lake.head("t")})
    lake.insert("raw", "(4, 'a', 1)")
    lake.run(staging(lake, "id, k, v * 2 AS v"), totals)
    assert lake.rows("out") == [("a", 27)]


@pytest.mark.breadth
@pytest.mark.parametrize("rewrite", ["INSERT OVERWRITE @t", "CREATE OR REPLACE TABLE @t USING iceberg AS"])
def test_a_rewrite_by_another_writer_cancels_or_is_refused(lake, rewrite):
    def write(values):
        lake.sql(f"{rewrite} SELECT * FROM VALUES {values} AS rows(id, k, v)")

    start(lake)
    totals = mart(lake)
    latest = mart(lake, "SELECT id, v FROM {t}", MergeRows(["id"], latest_by="v"), table="latest")
    lake.run(totals, latest)
    write("(1, 'a', 10), (2, 'a', 5), (3, 'a', 1)")
    lake.run(totals)
    write("(1, 'a', 11), (2, 'a', 5), (3, 'a', 1)")
    with pytest.raises(IPSError, match=TWICE):
        lake.run(totals)
    assert lake.rows("out") == [("a", 16)]
    lake.run(mart(lake, rewrites="append"), latest)
    assert (lake.rows("out"), lake.rows("latest")) == ([("a", 27)], [(1, 11), (2, 5), (3, 1)])


@pytest.mark.parametrize("properties", [None, MERGE_ON_READ], ids=["copy-on-write", "merge-on-read"])
def test_filling_a_column_that_the_query_does_not_read_counts_no_row_twice(lake, properties):
    start(lake, "raw", properties=properties)
    lake.sql("ALTER TABLE @raw ADD COLUMN c string")
    lake.run(*(assets := (staging(lake, "*"), mart(lake))))
    lake.sql("UPDATE @raw SET c = 'x'")
    assert (lake.run(*assets)["mode"], lake.rows("out")) == ("incremental", [("a", 15)])


@pytest.mark.breadth
def test_an_overwrite_passes_through_an_upstream(lake):
    lake.create("raw", "id int, k string, v int, loaded_at int")
    lake.insert("raw", "(1, 'a', 5, 1), (2, 'a', 5, 1)")
    lake.run(*(assets := (staging(lake, "*"), mart(lake))))
    lake.sql("INSERT OVERWRITE @raw VALUES (1, 'a', 5, 2), (2, 'a', 5, 2)")
    lake.run(*assets)
    lake.sql("INSERT OVERWRITE @raw VALUES (3, 'a', 5, 3), (4, 'a', 5, 3)")  # These may be other rows.
    with pytest.raises(IPSError, match=TWICE):
        lake.run(*assets)
    assert lake.rows("out") == [("a", 10)]


def test_a_reload_after_several_deletes_cancels_even_under_a_limit_and_with_a_new_column(lake):
    start(lake, properties=MERGE_ON_READ)
    lake.run(totals := mart(lake, max_snapshots=1))
    for row in (1, 2):
        lake.sql(f"DELETE FROM @t WHERE id = {row}")
    lake.sql("ALTER TABLE @t ADD COLUMN note string")
    lake.insert("t", "(1, 'a', 10, 'x'), (2, 'a', 5, 'x'), (3, 'a', 1, 'x')")
    lake.run(totals)
    assert lake.rows("out") == [("a", 16)]


@pytest.mark.breadth
def test_no_rollback_counts_a_row_twice(lake):
    def total():
        lake.run(totals)
        return lake.rows("out")[0][1]

    start(lake)
    totals, first = mart(lake), lake.head("t")
    lake.insert("t", "(3, 'a', 100)")
    second = lake.head("t")
    lake.run(totals)
    lake.sql("DELETE FROM @t WHERE id = 1")
    assert total() == 115
    lake.rollback("t", first)  # Restores the deleted row.
    assert total() == 115
    lake.insert("t", "(3, 'a', 100), (4, 'a', 1000)")
    assert total() == 1115
    lake.rollback("t", second)
    lake.insert("t", "(5, 'a', 1)")
    assert total() == 1116


def test_a_full_refresh_erases_history_only_when_the_run_says_so(lake):
    start(lake)
    lake.run(totals := mart(lake))
    assert lake.refresh(totals)["mode"] == "full"  # Nothing is lost yet.
    refusal = r"out: .*may hold history.*nothing was changed\. To keep that history.*discard_history="
    lake.sql("DELETE FROM @t WHERE id = 1")
    with pytest.raises(IPSError, match=refusal):
        lake.refresh(totals)
    lake.run(totals)
    config = {"ops": {totals.op.name: {"inputs": {"t": {"full_refresh": True}}}}}
    with pytest.raises(IPSError, match=refusal):
        lake.run(totals, config=config, tags={"ips/discard_history": "another.table"})
    assert ips.plan(lake.defs(totals), full_refresh=True)[0].mode == "refused"
    assert lake.rows("out") == [("a", 15)]
    lake.run(totals, tags=discarding(lake))
    assert (lake.rows("out"), lake.refresh(totals)["mode"]) == ([("a", 5)], "full")


def test_no_reset_opens_a_way_to_erase_history(lake):
    start(lake)
    lake.run(totals := mart(lake))
    lake.sql("DELETE FROM @t WHERE id = 1")
    plain = Derived(lake, TOTALS, ["t"]).asset
    with pytest.raises(IPSError, match="Keep deletes='ignore'"):
        ips.reset(lake.defs(plain), to="current")
    ips.reset(lake.defs(totals), forget=True)
    for asset, tags in ((plain, {}), (totals, {"ips/full_refresh": "true"})):
        with pytest.raises(IPSError, match=r"nothing was changed\. To keep"):
            lake.run(asset, tags=tags)
    assert lake.rows("out") == [("a", 15)]


def test_a_backfill_of_an_adopted_table_keeps_days_that_the_source_has_lost(lake):
    for table in ("t", "out"):
        lake.create(table, "day date, v int")
    lake.insert("out", "(DATE '2024-01-01', 7)")
    lake.insert("t", "(DATE '2024-01-02', 1)")
    days = {
        "partitions_def": dg.DailyPartitionsDefinition("2024-01-01", "2024-02-01"),
        "partition_expr": "day",
    }
    asset = lake.asset(
        "out", RecomputeKeys(["day"]), lambda t: t, {"t": lake.source("t", start="latest")}, **days
    )
    lake.run(asset, partition_key="2024-01-02")
    with pytest.raises(IPSError, match="fewer rows for day = 2024-01-01"):
        lake.run(asset, partition_key="2024-01-01")
    assert len(lake.rows("out")) == 2
    lake.run(asset, partition_key="2024-01-01", tags={"ips/discard_history": lake.name("out")})
    assert lake.rows("out") == [(dt.date(2024, 1, 2), 1)]


@pytest.mark.breadth
def test_a_backfill_is_refused_where_it_would_leave_the_state_tables_behind(lake):
    lake.create("t", "day date, v int")
    lake.insert("t", "(DATE '2024-01-01', 1)")
    asset = lake.asset(
        "out",
        Auto(),
        sql_function("SELECT day, avg(v) v FROM {t} GROUP BY day", ["t"]),
        {"t": lake.source("t", start="latest")},
        partitions_def=dg.DailyPartitionsDefinition("2024-01-01", "2024-02-01"),
        partition_expr="day",
    )
    with pytest.raises(IPSError, match="cannot add older rows to the state tables"):
        lake.run(asset, partition_key="2024-01-01")
    assert lake.rows("out") == []


@pytest.mark.breadth
def test_an_edited_filter_of_an_average_applies_to_later_batches(lake):
    def means(least, first="v", second="id"):
        return mart(
            lake, f"SELECT k, avg({first}) x, avg({second}) y FROM {{t}} WHERE v > {least} GROUP BY k"
        )

    start(lake)
    lake.run(means(6))
    lake.insert("t", "(3, 'a', 2)")
    assert (lake.run(means(0))["mode"], lake.rows("out")) == ("incremental", [("a", 6, 2)])
    ips.reset(lake.defs(means(1)), to="current")
    lake.insert("t", "(5, 'a', 3), (6, 'a', 1)")
    lake.run(means(1))
    assert lake.rows("out") == [("a", 5, 3)]
    with pytest.raises(IPSError, match=r"needs other state tables.*Undo the change"):
        lake.run(means(1, "id", "v"))


@pytest.mark.parametrize(
    "query",
    ["SELECT k, count(DISTINCT v) n FROM {t} GROUP BY k", "SELECT a.id FROM {t} a JOIN {t} b USING (k)"],
)
def test_explain_and_plan_foresee_a_refused_first_run(lake, query):
    start(lake)
    defs = lake.defs(asset := mart(lake, query))
    with pytest.raises(IPSError) as refusal:
        lake.run(asset)
    (explained,), (planned,) = ips.explain(defs), ips.plan(defs)
    assert (explained.result, planned.mode) == ("refused", "refused")
    assert explained.text == planned.reason == str(refusal.value)


def test_rewrites_is_refused_without_ignored_deletes():
    with pytest.raises(IPSError, match="does nothing without deletes='ignore'"):
        ips.Source(ips.iceberg_source("raw.plays"), rewrites="append")
