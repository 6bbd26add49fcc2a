"""What cannot be compared never counts as unchanged, and a change that alters no result rebuilds nothing."""

import datetime as dt
import json
import os
from contextlib import contextmanager
from unittest import mock

import dagster as dg
import pyspark
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows, ApplyChanges, Auto, IPSError
from dagster_ips.batch.compile import query_reader
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.reasons import NotIncremental
from tests.derived import Derived, sql_function, unchecked
from tests.test_components import incremental, load, project

STRATEGIES = pytest.mark.parametrize(
    "strategy", [Auto("incremental"), AppendRows()], ids=["Auto", "declared"]
)


@pytest.fixture
def lake(lake):
    lake.create("t", "v int")
    lake.insert("t", "(1)")
    return lake


def asset(lake, function, strategy=None, **options):
    return lake.asset("out", strategy or AppendRows(), function, {"t": "t"}, **options)


def batch(lake, asset, value=1, **options):
    """The mode of a run after one more row."""
    lake.insert("t", f"({value})")
    return lake.run(asset, **options)["mode"]


@contextmanager
def before_an_upgrade():
    """Another Python and another Spark, under which the code and the plan have other digests."""
    with (
        mock.patch("dagster_ips.query.identity.code_digest.PYTHON_VERSION", "3.0"),
        mock.patch("dagster_ips.batch.compile.edits.engine", return_value="an older Spark"),
        mock.patch("dagster_ips.query.read.builder.expressions_text", return_value=["as it printed them"]),
    ):
        yield


def test_an_edit_under_a_declared_strategy_rebuilds_unless_a_reset_declines(lake):
    lake.run(asset(lake, lambda t: t.selectExpr("v * 2 AS v")))
    assert batch(lake, asset(lake, lambda t: t.select((F.col("v") * 2).alias("v")))) == "incremental"
    tripled = asset(lake, lambda t: t.selectExpr("v * 3 AS v"))
    assert ips.status(lake.defs(tripled))[0].state == "behind"
    assert (lake.run(tripled)["reason"], lake.rows("out")) == ("the query changed", [(3,), (3,)])

    quadrupled = asset(lake, lambda t: t.selectExpr("v * 4 AS v"))
    ips.reset(lake.defs(quadrupled), to="current")
    assert [batch(lake, quadrupled), batch(lake, quadrupled)] == ["incremental"] * 2
    assert lake.rows("out") == [(3,), (3,), (4,), (4,)]


def test_an_edit_of_a_query_that_cannot_be_read_rebuilds_only_if_the_rows_differ(lake):
    def edited(text):
        return asset(lake, unchecked(lambda t: t.selectExpr(text, "uuid() AS id")))

    lake.run(edited("v * 2 AS v"))
    assert batch(lake, edited("v + v AS v")) == "incremental"
    assert batch(lake, edited("v * 3 AS v")) == "full"
    assert lake.query("SELECT v FROM @out") == [(3,)] * 3


class Settings(dg.Config):
    max_tokens: int = 1  # It is named like a secret.
    note: str = ""


def test_config_counts_as_an_edit_if_it_changes_the_query(lake):
    def scaled(t, config: Settings):
        return t.select((F.col("v") * config.max_tokens).alias("v"))

    def given(**config):
        return {"ops": {out.op.name: {"config": config}}}

    lake.run(out := asset(lake, scaled))
    assert batch(lake, out, config=given(note="only a note")) == "incremental"
    assert (lake.run(out, config=given(max_tokens=2))["mode"], lake.rows("out")) == ("full", [(2,), (2,)])


@STRATEGIES
def test_an_environment_variable_that_reaches_the_query_is_an_edit_that_a_reset_declines(lake, strategy):
    out = asset(lake, lambda t: t.selectExpr(f"v * {os.environ['FACTOR']} AS v"), strategy)
    with mock.patch.dict(os.environ, FACTOR="2"):
        lake.run(out)
    with mock.patch.dict(os.environ, FACTOR="3"):
        assert batch(lake, out) == "full"
    with mock.patch.dict(os.environ, FACTOR="4"):
        ips.reset(lake.defs(out), to="current")
        assert batch(lake, out) == "incremental"
    assert lake.rows("out") == [(3,), (3,), (4,)]


def test_a_declared_strategy_may_stamp_rows_with_the_run_and_the_time(lake):
    def stamped(t, context: dg.AssetExecutionContext):
        return t.withColumns({"run": F.lit(context.run.run_id), "at": F.lit(dt.datetime.now())})

    lake.run(out := asset(lake, stamped))
    assert batch(lake, out) == "incremental"
    assert lake.query("SELECT count(DISTINCT run), count(DISTINCT at) FROM @out") == [(2, 2)]


@contextmanager
def as_release_0_2(*, is_mixed=False):
    """Cursors are written as that release wrote them for a declared strategy that fitted."""
    as_json = Cursor._json

    def older(cursor, **more):
        fields = json.loads(as_json(cursor, **more))
        now = fields.pop("query")
        query = {"code": now["code"], "engine": f"Spark {pyspark.__version__}", "plan": "older"}
        config = now["config"].rpartition(":")[0]
        verdict = {"result": "fits", "text": "", "query": query, "config": config, "is_mixed": is_mixed}
        return json.dumps({**fields, "version": 2, "verdict": verdict, "is_exact": False})

    with mock.patch.object(Cursor, "_json", older):
        yield


A_NEW_SETTING = "spark.sql.legacy.timeParserPolicy", "LEGACY"
KEEP_OR_REBUILD = r"nothing was changed.*reset \S+ --to current.*ips/full_refresh"


def test_any_stamp_survives_an_upgrade_and_a_comparison(lake):
    def stamped(t, context: dg.AssetExecutionContext):
        return t.withColumns({"run": F.lit(context.run.run_id), "short": F.lit(context.run.run_id[:8])})

    with as_release_0_2():
        lake.run(out := asset(lake, stamped))
    assert [batch(lake, out), batch(lake, out)] == ["incremental"] * 2
    with lake.setting(*A_NEW_SETTING):
        assert batch(lake, out) == "incremental"
    assert lake.query("SELECT count(DISTINCT run), count(DISTINCT short) FROM @out") == [(4, 4)]


def test_an_edit_of_a_literal_column_rebuilds(lake):
    lake.run(asset(lake, lambda t: t.withColumn("tag", F.lit("a"))))
    lake.run(asset(lake, lambda t: t.withColumn("tag", F.lit("b"))))
    assert lake.rows("out") == [(1, "b")]


def test_a_function_that_reads_its_target_through_an_action_loses_no_row(lake):
    name = f"{lake.catalog.name}.{lake.name('out')}"

    def newer(t):
        return t.where(F.col("v") > (t.sparkSession.table(name).agg(F.max("v")).first()[0] or 0))

    lake.create("out", "v int")
    with as_release_0_2():
        lake.run(out := asset(lake, newer))
    assert [batch(lake, out, 2), batch(lake, out, 3)] == ["incremental"] * 2
    assert batch(lake, asset(lake, lambda t: newer(t).where("v < 9")), 4) == "incremental"
    with pytest.raises(IPSError, match=r"reads its own target.*nothing was changed"):
        lake.run(asset(lake, newer, code_version="2"))
    assert lake.rows("out") == [(1,), (2,), (3,), (4,)]


def test_a_filter_on_the_date_applies_to_later_batches(lake):
    def recent(t, context: dg.AssetExecutionContext):
        """The run's tag stands for the days that have passed."""
        today = dt.date.today().toordinal() + int(context.run.tags["day"])
        return t.where(F.col("v") + dt.date.today().toordinal() >= today)

    with as_release_0_2():
        lake.run(out := asset(lake, recent), tags={"day": "1"})
    assert [batch(lake, out, day, tags={"day": str(day)}) for day in (2, 3)] == ["incremental"] * 2
    edited = asset(lake, lambda t: t.where("v >= 3"))
    with pytest.raises(IPSError, match=f"depends on the moment.*{KEEP_OR_REBUILD}"):
        lake.run(edited)
    assert lake.rows("out") == [(1,), (2,), (3,)]


def test_a_comparison_does_not_erase_an_outside_insert(lake):
    lake.run(out := asset(lake, lambda t: t, Auto("incremental")))
    lake.insert("out", "(7)")
    with lake.setting(*A_NEW_SETTING):
        with pytest.raises(IPSError, match=f"from outside.*{KEEP_OR_REBUILD}"):
            batch(lake, out, 2)
        ips.reset(lake.defs(out), to="current")
        lake.run(out)
    assert lake.rows("out") == [(1,), (2,), (7,)]


def test_a_setting_that_the_function_makes_is_noticed(lake):
    def parsed(policy):
        def function(t):
            t.sparkSession.conf.set(A_NEW_SETTING[0], policy)
            return t.selectExpr("day(try_to_timestamp(concat('2024-01-0', v, ' x'), 'yyyy-MM-dd')) AS day")

        with lake.setting(A_NEW_SETTING[0], "CORRECTED"):
            lake.run(asset(lake, function))
        return lake.rows("out")

    assert [parsed("CORRECTED"), parsed("LEGACY")] == [[(None,)], [(1,)]]


@STRATEGIES
@pytest.mark.parametrize(("factor", "mode"), [(2, "incremental"), (3, "full")])
def test_a_sql_file_that_ships_with_an_upgrade_rebuilds_only_if_it_was_edited(
    lake, tmp_path, strategy, factor, mode
):
    def from_file(t):
        return t.sparkSession.sql((tmp_path / "query.sql").read_text(), t=t)

    (tmp_path / "query.sql").write_text("SELECT v * 2 AS v FROM {t}")
    with before_an_upgrade():
        lake.run(asset(lake, from_file, strategy))
    (tmp_path / "query.sql").write_text(f"SELECT v * {factor} AS v FROM {{t}}")
    assert batch(lake, asset(lake, from_file, strategy)) == mode
    assert lake.rows("out") == [(factor,)] * 2


def test_an_edit_that_changes_only_a_state_table_is_not_lost_in_an_upgrade(lake):
    lake.insert("t", "(5), (9)")
    query = "SELECT v FROM {{t}} WHERE v > {} ORDER BY v DESC LIMIT 1"
    with before_an_upgrade():
        Derived(lake, query.format(6), ["t"]).run("full")
    edited = Derived(lake, query.format(2), ["t"])
    edited.run()
    lake.sql("DELETE FROM @t WHERE v = 9")
    edited.run()
    assert lake.rows("out") == [(5,)]


def test_an_edit_that_changes_only_the_remembered_deletes_rebuilds(lake):
    def feed(sequence):
        function = unchecked(lambda t: t.selectExpr("0 AS k", f"{sequence} AS seq", "v = 1 AS is_delete"))
        return asset(lake, function, ApplyChanges(["k"], sequence_by="seq", delete_when="is_delete"))

    lake.run(feed("if(v = 1, 100, v)"))
    assert (batch(lake, feed("v"), 2), lake.rows("out")) == ("full", [(0, 2, False)])


def test_a_setting_rebuilds_only_a_target_whose_values_it_changes(lake):
    day = "date(try_to_timestamp(concat('2024-01-0', v, ' extra'), 'yyyy-MM-dd'))"
    counts = Derived(lake, f"SELECT {day} day, count(*) n FROM {{t}} GROUP BY 1", ["t"])
    copy = Derived(lake, "SELECT v FROM {t}", ["t"], table="copy", strategy=AppendRows())
    with lake.setting("spark.sql.legacy.timeParserPolicy", "CORRECTED"):
        lake.run(counts.asset, copy.asset)
    lake.insert("t", "(2)")
    with lake.setting("spark.sql.legacy.timeParserPolicy", "LEGACY"):
        assert "spark.sql.legacy.timeParserPolicy changed" in counts.run("full")["reason"]
        copy.run()
        old_files = lake.data_files("t")
        lake.insert("t", "(3)")
        with lake.setting("spark.sql.shuffle.partitions", "2"), lake.without(old_files):
            assert lake.run(copy.asset)["mode"] == "incremental"


def test_a_target_that_an_earlier_release_left_with_mixed_logic_is_rebuilt(lake):
    lake.run(asset(lake, sql_function("SELECT v * 2 AS v FROM {t}", ["t"])))
    tripled = asset(lake, sql_function("SELECT v * 3 AS v FROM {t}", ["t"]))
    ips.reset(lake.defs(tripled), to="current")
    with as_release_0_2(is_mixed=True):
        batch(lake, tripled)
    assert (lake.run(tripled)["mode"], lake.rows("out")) == ("full", [(3,), (3,)])


def test_letter_case_in_yaml_rebuilds_only_where_it_changes_the_rows(lake):
    def run(query):
        defs = load({"defs.yaml": project({"query": query}, namespace=lake.namespace)})
        return lake.run(*incremental(defs))

    lake.create("plays", "v int")
    lake.insert("plays", "(1)")
    run("SELECT to_json(struct(v AS a)) AS j FROM plays")
    same = run("select TO_JSON(struct(V as a)) as j from Plays")
    assert (same["mode"], same["rows_written"], same["verdict"]) == ("incremental", 0, "fits")
    assert run("select TO_JSON(struct(V as A)) as j from Plays")["mode"] == "full"
    assert lake.rows("out") == [('{"A":1}',)]


MEAN = "SELECT v % 2 AS k, avg(v) AS mean FROM {t} GROUP BY 1"


def built_by_release_0_2(lake, strategy, query, **options):
    """An asset whose target that release maintained by its declaration, and so with no state table."""
    function = sql_function(query, ["t"])
    sources = {"t": lake.source("t", columns={"k": "v % 2"}, **options)}
    out = lake.asset("out", strategy, function, sources)
    unreadable = mock.patch.object(query_reader, "parse_query", side_effect=NotIncremental("it is hidden"))
    with as_release_0_2(), unreadable:
        lake.run(out)
    return out


def state_tables(lake, out):
    return ips.status(lake.defs(out))[0].state_tables


def test_a_declared_target_of_the_last_release_gains_state_tables_and_keeps_its_files(lake):
    lake.insert("t", "(2)")
    doubled = "SELECT v % 2 AS k, sum(v) * 2 AS n FROM {t} GROUP BY 1"
    out = built_by_release_0_2(lake, ips.MergeAggregates(["k"], sum=["n"]), doubled)
    lake.insert("t", "(5)")
    run = lake.run(out)
    assert (run["mode"], run["verdict"], run["rows_written"]) == ("incremental", "fits", 1)
    with lake.without(lake.data_files("t")):
        assert batch(lake, out, 4) == "incremental"
    assert (lake.rows("out"), len(state_tables(lake, out))) == ([(0, 12), (1, 12)], 1)


def test_an_upgrade_adds_no_state_table_that_would_erase_an_outside_insert(lake):
    out = built_by_release_0_2(lake, ips.RecomputeKeys(["k"]), MEAN)
    lake.insert("out", "(7, 7)")
    assert [batch(lake, out, 3), batch(lake, out, 2)] == ["incremental"] * 2
    assert (lake.rows("out"), state_tables(lake, out)) == ([(0, 2.0), (1, 2.0), (7, 7.0)], ())
    assert ips.plan(lake.defs(out))[0].verdict == "fits"


def test_lifetime_totals_that_the_derived_plan_cannot_take_over_carry_on_as_declared(lake):
    doubled = "SELECT v % 2 AS k, sum(v) * 2 AS n FROM {t} GROUP BY 1"
    out = built_by_release_0_2(lake, ips.MergeAggregates(["k"], sum=["n"]), doubled, deletes="ignore")
    lake.sql("DELETE FROM @t")
    assert [batch(lake, out, 3), batch(lake, out, 5)] == ["incremental"] * 2
    assert (lake.rows("out"), ips.plan(lake.defs(out))[0].verdict) == ([(1, 18)], "unknown")


def test_a_reset_keeps_recomputed_rows_although_the_edit_needs_other_state_tables(lake):
    lake.insert("t", "(2)")
    lake.run(asset(lake, sql_function(MEAN, ["t"]), ips.RecomputeKeys(["k"])))
    edited = asset(lake, sql_function(MEAN.replace("avg(v)", "avg(v * 10)"), ["t"]), ips.RecomputeKeys(["k"]))
    ips.reset(lake.defs(edited), to="current")
    assert [batch(lake, edited, 3), batch(lake, edited, 5)] == ["incremental"] * 2
    assert lake.rows("out") == [(0, 2.0), (1, 30.0)]


def test_an_edit_of_a_literal_in_the_second_branch_of_a_union_rebuilds(lake):
    def tagged(second):
        return asset(
            lake,
            sql_function(f"SELECT v, 'a' tag FROM {{t}} UNION ALL SELECT v, '{second}' FROM {{t}}", ["t"]),
        )

    lake.run(tagged("b"))
    assert (lake.run(tagged("c"))["mode"], lake.rows("out")) == ("full", [(1, "a"), (1, "c")])


def test_a_stamped_aggregate_is_derived_and_loses_the_rows_that_are_deleted(lake):
    def stamped(t, context: dg.AssetExecutionContext):
        return (
            t.groupBy(F.expr("v % 2 AS k"))
            .agg(F.avg("v").alias("mean"))
            .withColumn("run", F.lit(context.run.run_id))
        )

    lake.insert("t", "(2), (3)")
    lake.run(out := asset(lake, stamped))
    lake.sql("DELETE FROM @t WHERE v = 1")
    run = lake.run(out)
    assert (run["mode"], run["verdict"], run["rows_written"]) == ("incremental", "fits", 1)
    assert lake.query("SELECT k, mean FROM @out") == [(0, 2.0), (1, 3.0)]


def test_a_recomputed_key_loses_the_rows_that_a_moving_filter_has_passed(lake):
    def recent(t, context: dg.AssetExecutionContext):
        return t.where(F.col("v") >= int(context.run.tags["day"])).groupBy(F.expr("v % 2 AS k")).sum("v")

    lake.run(out := asset(lake, recent, ips.RecomputeKeys(["k"])), tags={"day": "1"})
    assert [batch(lake, out, day, tags={"day": str(day)}) for day in (3, 5)] == ["incremental"] * 2
    assert lake.rows("out") == [(1, 5)]


def test_an_edit_on_the_outer_side_of_a_join_that_gives_only_a_literal_rebuilds(lake):
    def flagged(least):
        large = f"SELECT DISTINCT v, true AS is_large FROM {{t}} WHERE v >= {least}"
        return asset(lake, sql_function(f"SELECT * FROM {{t}} LEFT JOIN ({large}) USING (v)", ["t"]))

    lake.run(flagged(1))
    assert (lake.run(flagged(2))["mode"], lake.rows("out")) == ("full", [(1, None)])


def test_a_recomputed_target_of_the_last_release_keeps_the_load_times_of_other_keys(lake):
    lake.insert("t", "(2)")
    out = built_by_release_0_2(
        lake, ips.RecomputeKeys(["k"]), MEAN.replace("AS mean", "AS mean, now() AS loaded")
    )
    untouched = lake.query("SELECT * FROM @out WHERE k = 0")
    assert (batch(lake, out, 5), state_tables(lake, out)) == ("incremental", ())
    assert lake.query("SELECT k, mean FROM @out") == [(0, 2.0), (1, 3.0)]
    assert lake.query("SELECT * FROM @out WHERE k = 0") == untouched
