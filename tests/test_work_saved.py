"""Each shortcut is taken where it should be, and gives the rows that the long way gives."""

import datetime as dt
from collections import Counter
from unittest import mock

import pytest
from pyspark.sql import functions as F

from dagster_ips import (
    Auto,
    Changes,
    ExternalWrite,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
)
from dagster_ips.engine.writers import latest as latest_writer
from dagster_ips.engine.writers.key_resolver import KeyResolver
from dagster_ips.iceberg import position_deletes
from dagster_ips.iceberg.deletes import ONLY_LIVE_ROWS
from dagster_ips.query.replay.expression_cost import is_cheap_to_repeat
from dagster_ips.spark.keys import KeySet
from tests.derived import BATCHES, Derived, create_tables, unchecked
from tests.lake import AS_IF_LARGE, MERGE_ON_READ, ordered

JAN = {day: f"DATE '2026-01-{day:02}'" for day in range(1, 32)}


def same(rows):
    return rows


def removed_by_position(lake, table):
    return sum(ONLY_LIVE_ROWS.items() <= s.summary.items() for s in lake.state(table).snapshots.values())


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("partition_by", "properties", "by_position"),
    [
        (["`the day`", "name", "bucket(2, price)", "hours(ts)", "flag"], {}, 2),
        ([], {"write.object-storage.enabled": "true"}, 2),
        (["price"], {}, 0),
        ([], {"write.merge.mode": "copy-on-write"}, 0),
    ],
)
def test_replaced_rows_are_removed_by_position_where_the_layout_allows_and_other_engines_agree(
    lake, partition_by, properties, by_position
):
    def row(id_, version):
        rest = (
            f"{JAN[id_]}, 'é/{id_}', {id_}.5, TIMESTAMP '1969-01-01 0{id_}:00', true"
            if id_
            else "NULL, " * 4 + "NULL"
        )
        return f"({id_}, {version}, {rest})"

    lake.create(
        "src", "id int, v int, `the day` date, name string, price decimal(5,2), ts timestamp, flag boolean"
    )
    lake.insert("src", ", ".join(row(id_, 0) for id_ in range(4)))
    layout = {"partition_by": partition_by, "table_properties": properties}
    latest = lake.asset("out", MergeRows(["id"], latest_by="v"), same, {"rows": "src"}, **layout)
    lake.run(latest)
    for rows in ([(0, 1), (1, 1), (2, -1)], [(1, 2), (3, 1), (3, 2)]):
        lake.insert("src", ", ".join(row(*each) for each in rows))
        run = lake.run(latest)
        assert (run["mode"], run["dagster/row_count"]) == ("incremental", 4)

    expected = [(0, 1), (1, 2), (2, 0), (3, 2)]
    assert (lake.query("SELECT id, v FROM @out"), removed_by_position(lake, "out")) == (expected, by_position)
    arrow = lake.pyiceberg("out").scan(selected_fields=("id", "v")).to_arrow()
    assert ordered(each.values() for each in arrow.to_pylist()) == expected
    lake.compact("out")
    assert lake.query("SELECT id, v FROM @out") == expected


def test_an_adopted_table_with_a_dropped_partition_field_of_a_required_column_takes_updates(lake):
    lake.create("src", "id int NOT NULL, v int")
    lake.create(
        "out", "id int NOT NULL, v int", "id", {"format-version": 1, **position_deletes.MERGE_ON_READ}
    )
    lake.sql("ALTER TABLE @out DROP PARTITION FIELD id")
    lake.sql("ALTER TABLE @out SET TBLPROPERTIES ('format-version' = '2')")
    latest = lake.asset("out", MergeRows(["id"], latest_by="v"), same, {"rows": "src"})
    for version in range(2):
        lake.insert("src", f"(1, {version})")
        run = lake.run(latest)
    assert (run["mode"], lake.rows("out")) == ("incremental", [(1, 1)])


def test_many_rows_and_rows_under_an_old_partition_spec_are_left_to_spark(lake):
    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 0), (2, 0), (3, 0)")
    copy = lake.asset("out", RecomputeKeys(["id"]), same, {"rows": "src"})
    lake.run(copy)
    lake.sql("UPDATE @src SET v = 1 WHERE id < 3")
    lake.tune(max_position_deletes=1)
    lake.run(copy)
    lake.tune()
    lake.sql("ALTER TABLE @out ADD PARTITION FIELD id")
    lake.sql("UPDATE @src SET v = 2 WHERE id > 1")
    lake.run(copy)
    assert (lake.rows("out"), removed_by_position(lake, "out")) == ([(1, 1), (2, 2), (3, 2)], 0)


@pytest.mark.breadth
def test_the_next_stage_reads_only_the_new_deletes_unless_another_writer_made_some(lake):
    seen = []

    def watch(rows: Changes):
        before = lake.spark.sql(f"SELECT count(*) FROM {rows.table}.all_delete_files").first()[0]
        seen.append((ordered(rows.removed.collect()), before))

    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 0), (2, 0), (3, 0), (4, 0), (5, 0)")
    strategy = MergeRows(["id"], latest_by="v")
    latest = lake.asset("latest", strategy, same, {"rows": "src"}, table_properties=MERGE_ON_READ)
    watcher = lake.asset("out", ExternalWrite(), watch, {"rows": latest})
    lake.run(latest, watcher)
    for id_ in (1, 2):
        lake.insert("src", f"({id_}, 1)")
        lake.run(latest, watcher)
    assert seen[1:] == [([(1, 0)], 1), ([(2, 0)], 1)]

    lake.sql("DELETE FROM @latest WHERE id = 3")
    lake.insert("src", "(4, 1)")
    lake.run(latest, watcher)
    assert seen[-1][0] == [(3, 0), (4, 0)] and seen[-1][1] >= 4


@pytest.mark.parametrize(
    "strategy",
    [
        MergeRows(["day", "id"], latest_by="v"),
        MergeAggregates(["day", "id"], max=["v"]),
        RecomputeKeys(["day", "id"]),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_keys_of_a_day_that_the_target_lacks_are_not_looked_for(lake, strategy):
    def greatest(rows):
        return (
            rows if isinstance(strategy, MergeRows) else rows.groupBy("day", "id").agg(F.max("v").alias("v"))
        )

    def within(keys, extents):
        kept = original(keys, extents)
        looked_for.append(Counter(row[0] and row[0].day for row in kept.rows.collect()))
        return kept

    looked_for, original = [], KeySet.within
    lake.create("src", "day date, id int, v int")
    lake.insert("src", f"({JAN[1]}, 1, 0), ({JAN[2]}, 1, 0), (NULL, 1, 0)")
    asset = lake.asset("out", strategy, greatest, {"rows": "src"}, partition_by=["day"])
    lake.run(asset)
    lake.insert(
        "src", f"({JAN[2]}, 1, 1), ({JAN[3]}, 1, 0), ({JAN[3]}, 2, 0), ({JAN[3]}, 2, 1), (NULL, 1, 1)"
    )
    lake.tune(**AS_IF_LARGE)
    with mock.patch.object(KeySet, "within", within):
        lake.run(asset)
    assert looked_for == [{2: 1, None: 1}]
    assert lake.rows("out") == lake.query("SELECT day, id, max(v) FROM @src GROUP BY ALL")


@pytest.mark.breadth
def test_stored_versions_are_not_read_when_statistics_show_that_every_new_row_is_newer(lake):
    lake.create("src", "id int, v int, note string")
    lake.insert("src", "(1, 5, 'z'), (2, NULL, 'z')")
    latest = lake.asset("out", MergeRows(["id"], latest_by="v"), same, {"rows": "src"})
    lake.run(latest)
    for rows, is_proven in (
        ("(1, 6, 'y'), (2, 7, 'y')", True),
        ("(2, 7, 'a')", False),
        ("(1, NULL, 'z')", False),
    ):
        lake.insert("src", rows)
        lake.tune(**AS_IF_LARGE)
        with mock.patch.object(
            KeyResolver, "versions", autospec=True, side_effect=KeyResolver.versions
        ) as read:
            lake.run(latest)
        assert read.call_args.kwargs["is_outdated"] == is_proven
        assert lake.rows("out") == [(1, 6, "y"), (2, 7, "y")]


@pytest.mark.parametrize("tuning", [{}, {"max_compared_rows": 0}], ids=["few rows", "by checksum"])
def test_a_grain_whose_checksum_is_unchanged_is_still_compared_row_by_row(lake, tuning):
    lake.tune(**tuning)
    lake.create("src", "day date, v int, unused int")
    lake.insert("src", f"({JAN[1]}, 1, 0), ({JAN[1]}, 1, 0), ({JAN[2]}, 1, 0)")
    copy = lake.asset(
        "out", RecomputeRange("day"), unchecked(lambda rows: rows.drop("unused")), {"rows": "src"}
    )
    lake.run(copy)
    # A pair of equal rows cancels in the checksum, whatever they hold.
    lake.sql(f"UPDATE @src SET unused = 1, v = IF(day = {JAN[1]}, 2, v)")
    assert lake.run(copy)["rows_written"] == 2
    assert lake.rows("out") == [(dt.date(2026, 1, 1), 2)] * 2 + [(dt.date(2026, 1, 2), 1)]


@pytest.mark.parametrize(
    ("select", "is_repeated"),
    [
        ("SELECT to_date(ts) AS k, sha2(text, 256) AS v FROM @src WHERE id > 0", True),
        ("SELECT sha2(text, 256) AS k FROM @src", False),
        ("SELECT to_date(text) AS k FROM @src", False),
        ("SELECT id AS k FROM @src WHERE text RLIKE 'a+'", False),
        ("SELECT id AS k, uuid() AS v FROM @src", False),
        ("SELECT id AS k, current_timestamp() AS v FROM @src", False),
        ("SELECT id AS k, (SELECT max(id) FROM @src) AS v FROM @src", False),
        ("SELECT id AS k FROM @src JOIN @src USING (id)", False),
        ("SELECT id AS k FROM @src TABLESAMPLE (50 PERCENT)", False),
        ("SELECT id AS k FROM @src LIMIT 1", False),
    ],
)
def test_only_rows_that_a_scan_gives_again_cheaply_go_without_a_checkpoint(lake, select, is_repeated):
    lake.create("src", "id int, ts timestamp, text string")
    lake.insert("src", "(1, now(), '2026-01-01')")
    assert is_cheap_to_repeat(lake.sql(select), ["k"]) == is_repeated


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_large_change_of_plain_rows_is_merged_with_no_checkpoint_of_them(lake, is_automatic):
    def latest(rows):
        ranked = rows.selectExpr("*", "row_number() OVER (PARTITION BY id ORDER BY v DESC) AS n")
        return ranked.where("n = 1").drop("n")

    lake.create("src", "id int, v int, note string")
    lake.insert("src", "(1, 5, 'stays'), (2, 5, 'goes')")
    strategy = Auto("incremental") if is_automatic else MergeRows(["id"], latest_by="v")
    asset = lake.asset("out", strategy, latest if is_automatic else same, {"rows": "src"})
    lake.run(asset)
    lake.insert("src", "(1, 4, 'older'), (2, 6, 'newer'), (3, 1, 'first'), (3, 2, 'second')")
    lake.tune(**AS_IF_LARGE)
    with mock.patch.object(latest_writer, "materialize", side_effect=latest_writer.materialize) as held:
        assert lake.run(asset)["mode"] == "incremental"
    assert [len(call.args[0].collect()) for call in held.call_args_list] == [2]  # The stored keys.
    assert lake.rows("out") == [(1, 5, "stays"), (2, 6, "newer"), (3, 2, "second")]


def test_small_files_share_a_task_unless_the_table_says_what_opening_one_costs(lake):
    tasks = []

    def count_tasks(rows: Changes):
        tasks.append(rows.current.rdd.getNumPartitions())

    lake.create("src", "id int", "id", {"read.split.target-size": 16 << 20})
    asset = lake.asset("out", ExternalWrite(), count_tasks, {"rows": "src"})
    for _ in range(2):
        lake.sql("INSERT INTO @src SELECT id FROM range(12)")
        lake.run(asset)
    lake.sql(f"ALTER TABLE @src SET TBLPROPERTIES ('read.split.open-file-cost' = {4 << 20})")
    lake.insert("src", "(1)")
    lake.run(asset)
    assert tasks[1:] == [6 if lake.spark.version.startswith("3.") else 1, 7]


@pytest.mark.parametrize(
    ("partition_by", "properties", "is_from_metadata"),
    [("day", MERGE_ON_READ, True), ("months(day)", MERGE_ON_READ, False), ("day", None, False)],
    ids=["a day in each partition", "a month in each", "files are rewritten"],
)
def test_the_changed_grains_come_from_metadata_where_partitions_show_them(
    lake, partition_by, properties, is_from_metadata
):
    lake.create("src", "day date, v int", partition_by, properties)
    lake.insert("src", ", ".join(f"({day}, {v})" for day in (JAN[1], JAN[2], JAN[3], "NULL") for v in (1, 2)))
    asset = lake.asset(
        "out",
        RecomputeRange("day"),
        unchecked(lambda rows: rows.groupBy("day").agg(F.sum("v").alias("v"))),
        {"rows": "src"},
    )
    lake.run(asset)
    lake.sql(f"DELETE FROM @src WHERE v = 1 AND (day = {JAN[1]} OR day IS NULL)")
    lake.insert("src", f"({JAN[3]}, 7)")
    run = lake.run(asset)
    assert (run["mode"], run["rows_written"]) == ("incremental", 3)
    assert lake.rows("out") == lake.query("SELECT day, sum(v) FROM @src GROUP BY day")
    # The three days have 7 rows in their files. To read the change too would take more.
    assert (run["rows/rows_read"] == 7) == is_from_metadata


@pytest.mark.breadth
def test_a_target_of_format_version_1_has_no_delete_files_and_still_takes_updates(lake):
    create_tables(lake, ["orders"])
    query = "SELECT item, avg(n) AS n FROM {orders} GROUP BY item"
    derived = Derived(lake, query, table_properties={"format-version": "1"})
    derived.run("full")
    derived.apply(BATCHES[1])
    derived.run()
    assert lake.state("out").format_version == 1
