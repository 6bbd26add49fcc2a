"""Large keys and wide rows give the right rows, with work that is no product of two sizes.

Work is counted in rows, files and plan text. `benchmarks/shapes.py` times the same shapes at full size.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
from py4j.java_gateway import JavaMember
from pyspark.sql import functions as F

from dagster_ips import Auto, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.planning import derive_plan
from dagster_ips.engine.writers import aggregates
from dagster_ips.query.read.parsing import parse_query
from dagster_ips.spark import delta
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet, profile, select_keys
from dagster_ips.spark.rows import MAX_NARROW_COLUMNS
from dagster_ips.spark.tuning import Tuning
from tests.derived import unchecked
from tests.lake import ordered

WIDE = MAX_NARROW_COLUMNS + 1


def same(rows):
    return rows


def plan_of(rows):
    return rows.sparkSession.sql("EXPLAIN SELECT * FROM {rows}", rows=rows).first()[0]


def last_snapshot(lake, table):
    state = lake.state(table)
    return state.snapshots[state.head]


@contextmanager
def results_of(owner, name):
    """Collects what a function returns."""
    results, original = [], getattr(owner, name)

    def record(*arguments, **options):
        results.append(original(*arguments, **options))
        return results[-1]

    with mock.patch.object(owner, name, record):
        yield results


def test_when_every_rank_shifts_the_merge_joins_each_stored_row_to_one_key(lake):
    def ranked(rows):
        return rows.selectExpr("k", "id", "rank() OVER (PARTITION BY k ORDER BY id) AS place")

    lake.create("src", "k int, id bigint")
    lake.sql("INSERT INTO @src SELECT id % 2, id FROM range(200)")
    version = {"format-version": "3"}
    asset = lake.asset("out", RecomputeKeys(["k"]), ranked, {"rows": "src"}, table_properties=version)
    lake.run(asset)
    lake.insert("src", "(1, -1)")
    with results_of(KeySet, "deduplicated") as merged:
        run = lake.run(asset)
    assert [keys.rows.count() for keys in merged] == [1]
    assert (run["mode"], run["rows_written"]) == ("incremental", 101)
    assert lake.rows("out") == ordered(ranked(lake.frame("src")).collect())


@pytest.mark.breadth
def test_a_few_keys_leave_a_copy_on_write_target_with_no_merge(lake):
    lake.create("src", "k int, day date")
    day = "DATE '2024-01-01'"
    lake.insert(
        "src", f"(1, {day}), (1, {day}), (1, NULL), (NULL, {day}), (2, NULL), (NULL, NULL), (2, {day})"
    )
    asset = lake.asset("out", RecomputeRange("k", grain=10), same, {"rows": "src"})
    lake.run(asset)
    lake.sql("ALTER TABLE @src ADD COLUMN n int")  # The target's snapshot lacks this key column.
    for gone in ("k = 1 AND day IS NOT NULL OR k = 2 AND day IS NULL", "k IS NULL AND day IS NULL", "true"):
        lake.sql(f"DELETE FROM @src WHERE {gone}")
        with results_of(KeySet, "deduplicated") as merged:
            assert lake.run(asset)["mode"] == "incremental"
        assert not merged and lake.rows("out") == lake.rows("src")


def test_a_key_that_holds_much_of_the_target_is_overwritten_and_a_small_one_is_not(lake):
    lake.create("src", "k int, id bigint")
    lake.sql("INSERT INTO @src SELECT CASE WHEN id < 60 THEN 1 WHEN id < 80 THEN 2 END, id FROM range(100)")
    asset = lake.asset("out", RecomputeKeys(["k"]), unchecked(same), {"rows": "src"})
    lake.run(asset)
    lake.tune(max_position_deletes=10)
    for changed, operation, written in ((0, "overwrite", 100), (60, "append", 20)):
        lake.sql(f"UPDATE @src SET id = -1 WHERE id = {changed}")
        with results_of(Delta, "consolidated") as compared:
            run = lake.run(asset)
        assert (run["mode"], run["rows_written"]) == ("incremental", written)
        assert last_snapshot(lake, "out").operation == operation
        assert len(compared) == (1 if operation == "overwrite" else 2)  # One is the source's change.
        assert lake.rows("out") == lake.rows("src")


def test_keys_sent_again_overwrite_the_target_from_its_own_rows_and_new_keys_are_appended(lake):
    lake.create("src", "id bigint, v int")
    lake.sql("INSERT INTO @src SELECT nullif(id, 0), 1 FROM range(40)")
    asset = lake.asset("out", MergeRows(["id"], latest_by="v"), same, {"rows": "src"})
    lake.run(asset)
    lake.tune(max_position_deletes=10)
    for ids, operation, written in (("0, 30", "overwrite", 40), ("40, 80", "append", 40)):
        old = lake.data_files("src")
        lake.sql(f"INSERT INTO @src SELECT nullif(id, 0), 2 - id % 3 FROM range({ids})")
        with lake.without(old):
            run = lake.run(asset)
        assert (run["mode"], run["rows_written"]) == ("incremental", written)
        assert last_snapshot(lake, "out").operation == operation
        assert lake.rows("out") == lake.query("SELECT id, max(v) FROM @src GROUP BY id")


@pytest.mark.parametrize("strategy", [RecomputeKeys(["k"]), MergeRows(["k"], latest_by="v")])
def test_what_another_writer_added_outlasts_a_large_batch(lake, strategy):
    def greatest(rows):
        return rows if isinstance(strategy, MergeRows) else rows.groupBy("k").agg(F.max("v").alias("v"))

    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 0), (2, 0)")
    asset = lake.asset("out", strategy, unchecked(greatest), {"rows": "src"})
    lake.run(asset)
    lake.tune(max_position_deletes=0)
    lake.insert("out", "(2, 9)")
    lake.insert("src", "(1, 1)")
    lake.run(asset)
    assert last_snapshot(lake, "out").operation == "overwrite"
    assert lake.rows("out") == [(1, 1), (2, 0), (2, 9)]

    lake.sql("ALTER TABLE @out ADD COLUMN note string")
    lake.sql("UPDATE @out SET note = 'kept' WHERE k = 2")
    lake.insert("src", "(1, 2)")
    lake.run(asset)
    assert lake.rows("out") == [(1, 2, None), (2, 0, "kept"), (2, 9, "kept")]


def test_the_group_by_that_nets_a_change_is_the_same_for_a_thousand_columns_as_for_a_hundred(spark):
    sizes = []
    for width in (100, 1000):
        rows = spark.range(1).selectExpr(*(f"double(id) AS c{i}" for i in range(width)))
        with results_of(delta, "_consolidate") as grouped:
            Delta(rows, rows).consolidated()
        sizes.append(len(grouped[0].columns))
    assert sizes == [3, 3]


@pytest.mark.breadth
@pytest.mark.parametrize(
    "query",
    [
        "SELECT k, {columns} FROM {{t}}",
        "SELECT k, {sums} FROM {{t}} GROUP BY k",
        "SELECT k, {averages} FROM {{t}} GROUP BY k",
    ],
)
def test_a_plan_is_derived_with_few_calls_to_the_jvm_for_each_column(spark, query):
    def count_calls(width):
        names = [f"c{i}" for i in range(width)]
        schema = spark.range(1).selectExpr("id AS k", *(f"id AS {name}" for name in names)).schema
        forms = {"columns": "{0} + k AS {0}", "sums": "sum({0}) AS {0}", "averages": "avg({0}) AS {0}"}
        text = query.format(**{key: ", ".join(map(form.format, names)) for key, form in forms.items()})
        with results_of(JavaMember, "__call__") as calls:
            derive_plan(parse_query(spark, {"t": schema}, lambda frames: spark.sql(text, **frames)), Auto())
        return len(calls)

    count_calls(1)  # Compiles the Java helpers.
    assert count_calls(110) - count_calls(10) < 5 * 100


def test_wide_rows_that_differ_in_one_value_do_not_cancel(spark):
    pairs = {
        "double": ("double('-0.0')", "0D"),
        "float": ("float('NaN')", "float(NULL)"),
        "`a.b`": ("'a'", "'a '"),
        "bytes": ("X'e9'", "X'e8'"),
        "time": ("timestamp_micros(1)", "timestamp_micros(2)"),
        "list": ("array(double('-0.0'))", "array(0D)"),
        "map": ("map(1, 2)", "map(2, 1)"),
    }

    def rows(*changed):
        """One row for each name, which has its second value in that column."""
        values = (", ".join(pair[name == each] for name, pair in pairs.items()) for each in changed)
        table = spark.sql(f"VALUES ({'), ('.join(values)}) AS t({', '.join(pairs)})")
        return table.selectExpr("*", *(f"{i}D AS c{i}" for i in range(WIDE)))

    def shown(frame):
        return sorted(map(repr, frame.collect()))

    net = Delta(added=rows(*pairs, "map", "none"), removed=rows("none", "none", "none")).net()
    assert (shown(net.added), shown(net.removed)) == (shown(rows(*pairs, "map")), shown(rows("none", "none")))


@pytest.mark.breadth
def test_many_aggregates_are_combined_as_a_few_and_without_the_source_where_that_is_exact(lake):
    sums = {f"s{i}": f"sum(v + {i})" for i in range(WIDE)} | {"money": "sum(v * 0.5)", "n": "count(1)"}
    extremes = {"least": "min(string(v))", "most": "max(v)"}
    query = f"SELECT k, {', '.join(f'{e} AS {name}' for name, e in (sums | extremes).items())} FROM "
    strategy = MergeAggregates(["K"], sum=list(sums), min=["least"], max=["most"])
    lake.create("src", "id int, k int, v int", "id")
    lake.insert("src", "(1, 1, 1), (2, 1, 2), (3, 1, 3), (4, NULL, 4), (5, 2, NULL), (6, 3, 6)")
    asset = lake.asset(
        "out", strategy, lambda rows: lake.spark.sql(query + "{rows} GROUP BY k", rows=rows), {"rows": "src"}
    )
    lake.run(asset)

    lake.sql("DELETE FROM @src WHERE id = 2")
    old = lake.data_files("src")
    lake.insert("src", "(7, NULL, 7), (8, 2, NULL), (9, 4, 9)")
    with lake.without(old), results_of(aggregates, "_combined") as combined:
        assert lake.run(asset)["rows_written"] == 4
    assert len(combined[0].columns) < 20
    assert lake.rows("out") == lake.query(query + "@src GROUP BY k")

    lake.sql("DELETE FROM @src WHERE id IN (3, 6)")  # A maximum goes, and a whole key.
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("out") == lake.query(query + "@src GROUP BY k")


@pytest.mark.parametrize(
    ("key", "join"),
    [
        ("string(id)", "BroadcastHashJoin"),
        ("concat(repeat('x', 1000), id)", "SortMergeJoin"),
        ("array(concat(repeat('x', 1000), id))", "SortMergeJoin"),
    ],
)
def test_keys_are_broadcast_by_their_bytes_and_not_their_number(spark, key, join):
    rows = spark.range(300).selectExpr(f"{key} AS k")
    keys = profile(select_keys(rows, ["k"]), Tuning(max_broadcast_bytes=100_000))
    matched = keys.semi_join(rows, ["k"])
    assert (join in plan_of(matched), matched.count()) == (True, 300)


@pytest.mark.breadth
def test_after_two_rows_of_an_unpartitioned_target_change_the_next_stage_reads_only_their_files(lake):
    lake.create("src", "id bigint, v int")
    lake.sql("INSERT INTO @src SELECT id, 0 FROM range(20)")
    latest = lake.asset("latest", MergeRows(["id"], latest_by="v"), same, {"rows": "src"})
    sums = lake.asset(
        "out",
        MergeAggregates(["v"], sum=["n"]),
        lambda rows: rows.groupBy("v").agg(F.count("*").alias("n")),
        {"rows": latest},
    )
    lake.run(latest)
    for first in range(20, 30, 2):
        lake.insert("src", f"({first}, 0), ({first + 1}, 0)")
        lake.run(latest)
    lake.run(sums)
    untouched = lake.data_files("latest", "id BETWEEN 20 AND 27")
    lake.insert("src", "(0, 1), (29, 1)")
    lake.run(latest)
    with lake.without(untouched):
        assert lake.run(sums)["mode"] == "incremental"
    assert lake.rows("out") == [(0, 28), (1, 2)]


def test_large_keys_in_rewritten_files_are_told_apart_by_checksums(lake):
    lake.create("src", "k int, id bigint, v bigint")
    lake.sql("INSERT INTO @src SELECT nullif(id % 4, 3), id, id FROM range(40)")
    lake.insert("src", "(2, 100, 1), (2, 100, 1)")
    lake.compact("src")
    asset = lake.asset("out", RecomputeKeys(["k"]), unchecked(same), {"rows": "src"})
    lake.run(asset)
    lake.tune(small_batch_rows=20)
    # The twins of key 2 cancel in a checksum, so only netting finds them. Key 0 is just copied.
    lake.sql("UPDATE @src SET v = -1 WHERE id IN (1, 3, 100)")
    with results_of(Batch, "profile_keys") as keys, results_of(Delta, "checksums") as sums:
        assert lake.run(asset)["mode"] == "incremental"
    assert len(sums) == 1
    assert ordered(keys[0].rows.collect()) == [(1,), (2,), (None,)]
    assert lake.rows("out") == lake.rows("src")
