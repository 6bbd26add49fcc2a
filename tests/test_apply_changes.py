"""ApplyChanges: a change feed, in any order, gives each key's latest row or all its versions."""

import random

import pytest
from pyspark.sql import functions as F

from dagster_ips import ApplyChanges, Auto, IPSError, MergeRows, explain, reset, status, verify
from dagster_ips.errors import DefinitionError, FallbackError, StrategyError
from tests import faults
from tests.lake import AS_IF_LARGE, MERGE_ON_READ, ordered

COLUMNS = "id int, lsn bigint, op string, city string"


def same(feed):
    return feed


def customers(lake, function=same, *, history=False, sequence_by="lsn", delete_when="op = 'd'", **source):
    strategy = ApplyChanges(["id"], sequence_by=sequence_by, delete_when=delete_when, history=history)
    return lake.asset("customers", strategy, function, {"feed": lake.source("feed", **source)})


def start(lake, rows="(1, 10, 'c', 'Oslo'), (2, 10, 'c', 'Rome')", **options):
    lake.create("feed", COLUMNS, properties=MERGE_ON_READ)
    lake.insert("feed", rows)
    asset = customers(lake, **options)
    assert lake.run(asset)["mode"] == "full"
    return asset


def send(lake, asset, rows):
    lake.insert("feed", rows)
    run = lake.run(asset)
    assert run.modes == ["incremental"]
    return run


def cities(lake):
    return lake.query("SELECT id, city FROM @customers")


def versions(lake):
    return lake.query("SELECT id, city, valid_from, valid_to FROM @customers")


@pytest.mark.breadth
def test_a_late_update_revives_no_key_after_the_feed_has_dropped_the_delete(lake):
    asset = start(lake, deletes="ignore")
    run = send(lake, asset, "(1, 30, 'd', NULL), (2, 20, 'u', 'Bern'), (3, 50, 'd', NULL)")
    assert [run[f"rows_{kind}"] for kind in ("added", "changed", "removed")] == [0, 1, 1]
    assert lake.rows("customers") == [(2, 20, "u", "Bern")]
    lake.sql("DELETE FROM @feed")

    send(lake, asset, "(1, 20, 'u', 'Kyiv'), (3, 40, 'c', 'Lima')")
    assert cities(lake) == [(2, "Bern")]

    send(lake, asset, "(1, 31, 'c', 'Doha')")
    assert cities(lake) == [(1, "Doha"), (2, "Bern")]


@pytest.mark.breadth
@pytest.mark.parametrize("tuning", [{}, {"max_position_deletes": 0}], ids=["by position", "overwritten"])
def test_a_key_is_in_the_target_or_among_the_deletes_and_never_in_both(lake, tuning):
    lake.tune(**tuning)
    first = "(1, 10, 'd', NULL), (2, 10, 'd', NULL), (3, 5, 'd', NULL)"
    asset = start(lake, f"{first}, (3, 10, 'c', 'Oslo'), (4, 10, 'c', 'Rome')")
    (state,) = status(lake.defs(asset))[0].state_tables

    def deletes():
        return ordered(lake.spark.table(f"{lake.catalog.name}.{state}").select("id", "lsn").collect())

    assert deletes() == [(1, 10), (2, 10)]
    run = send(lake, asset, "(1, 20, 'c', 'Lima'), (2, 20, 'd', NULL), (4, 20, 'd', NULL)")
    assert (cities(lake), deletes()) == ([(1, "Lima"), (3, "Oslo")], [(2, 20), (4, 20)])
    assert tuning or [run[f"rows_{kind}"] for kind in ("added", "changed", "removed")] == [1, 0, 1]

    # The feed loses the row that had beaten a delete, so the delete counts again.
    lake.sql("DELETE FROM @feed WHERE city = 'Oslo'")
    lake.run(asset)
    send(lake, asset, "(3, 4, 'u', 'Bern')")
    assert (cities(lake), deletes()) == ([(1, "Lima")], [(2, 20), (3, 5), (4, 20)])


def test_a_late_event_splits_its_version_and_a_delete_closes_one(lake):
    asset = start(lake, history=True, deletes="ignore")
    send(lake, asset, "(1, 30, 'u', 'Bern'), (1, 50, 'd', NULL), (1, 70, 'd', NULL)")
    lake.sql("DELETE FROM @feed")

    run = send(lake, asset, "(1, 20, 'u', 'Kyiv'), (1, 60, 'c', 'Lima'), (2, 5, 'd', NULL)")

    assert versions(lake) == ordered(
        [
            (1, "Oslo", 10, 20),
            (1, "Kyiv", 20, 30),
            (1, "Bern", 30, 50),
            (1, "Lima", 60, 70),
            (2, "Rome", 10, None),
        ]
    )
    assert (run["rows_added"], run["rows_changed"], run["rows_written"]) == (2, 1, 3)
    assert dict(lake.frame("customers").dtypes)["valid_to"] == "bigint"


@pytest.mark.parametrize("history", [False, True])
def test_a_feed_sent_twice_changes_nothing_and_warns_of_nothing(lake, history):
    rows = "(1, 10, 'c', 'Oslo'), (1, 20, 'u', 'Bern'), (2, 10, 'c', 'Rome'), (2, 20, 'd', NULL)"
    asset = start(lake, rows, history=history)
    (state,) = status(lake.defs(asset))[0].state_tables
    before = lake.data_files("customers"), lake.access.load(state).head

    run = send(lake, asset, rows)

    assert (lake.data_files("customers"), lake.access.load(state).head) == before
    assert (run["rows_written"], run["rows_removed"]) == (0, 0)
    assert "dagster_ips/warning" not in run.events[-1].metadata


def by_hand(events, history):
    """The events have distinct sequences."""
    found = []
    for key in {event[0] for event in events}:
        own = sorted({event for event in events if event[0] == key}, key=lambda event: event[1])
        ends = [*(event[1] for event in own[1:]), None]
        live = [(*event, event[1], end) for event, end in zip(own, ends, strict=True) if event[2] != "d"]
        found += live if history else [row[:4] for row in live if row[5] is None]
    return ordered(found)


@pytest.mark.breadth
@pytest.mark.parametrize(("history", "is_large"), [(False, False), (False, True), (True, True)])
def test_a_shuffled_feed_with_retention_gives_what_all_its_events_would(lake, history, is_large):
    chance = random.Random(3)
    events = [(chance.choice([1, 2, 3, 4, 5, 6]), lsn, chance.choice("cuud"), f"c{lsn}") for lsn in range(40)]
    events += chance.sample(events, 8)
    chance.shuffle(events)
    lake.tune(**(AS_IF_LARGE if is_large else {}))
    lake.create("feed", COLUMNS)
    asset = customers(lake, history=history, deletes="ignore")
    for end in (12, 24, 36, 48):
        lake.insert("feed", ", ".join(map(str, events[end - 12 : end])).replace("None", "NULL"))
        assert lake.run(asset)["mode"] == ("full" if end == 12 else "incremental")
        assert lake.rows("customers") == by_hand(events[:end], history)
        lake.sql("DELETE FROM @feed")


@pytest.mark.breadth
@pytest.mark.parametrize("history", [False, True])
def test_a_delete_that_is_removed_from_a_followed_feed_is_undone(lake, history):
    asset = start(lake, "(1, 10, 'c', 'Oslo'), (1, 20, 'd', NULL), (1, 30, 'd', NULL)", history=history)
    lake.sql("DELETE FROM @feed WHERE op = 'd'")
    send(lake, asset, "(2, 10, 'c', 'Rome')")
    assert cities(lake) == [(1, "Oslo"), (2, "Rome")]

    send(lake, asset, "(1, 15, 'u', 'Bern')")
    assert lake.rows("customers") == by_hand(lake.rows("feed"), history)
    assert verify(lake.defs(asset))[0].result == "equal"


@pytest.mark.breadth
@pytest.mark.parametrize("history", [False, True])
def test_ties_and_nulls_are_settled_by_content_with_a_warning(lake, history):
    asset = start(lake, history=history)
    tie = send(lake, asset, "(1, 10, 'c', 'Paris')")
    null = send(lake, asset, "(2, NULL, 'u', 'Zug')")

    assert "same key and sequence" in tie["warning"] and "'lsn': '10'" in tie["warning"]
    assert "1 of the batch's events have NULL" in null["warning"]
    assert cities(lake) == [(1, "Paris"), (2, "Rome"), *[(2, "Zug")] * history]
    assert verify(lake.defs(asset))[0].result == "equal"


def test_several_sequence_columns_give_a_struct(lake):
    asset = start(lake, history=True, sequence_by=["lsn", "op"])
    send(lake, asset, "(1, 10, 'u', 'Bern')")
    assert lake.query("SELECT city, valid_from.op, valid_to.op FROM @customers WHERE id = 1") == [
        ("Bern", "u", None),
        ("Oslo", "c", "u"),
    ]


def test_a_batch_reads_no_old_event(lake):
    asset = start(lake, "(1, 10, 'c', 'Oslo'), (2, 10, 'd', NULL)")
    with lake.without(lake.data_files("feed")):
        run = send(lake, asset, "(1, 20, 'u', 'Bern'), (2, 5, 'c', 'Rome')")
    assert (cities(lake), run["feed/rows_read"]) == ([(1, "Bern")], 2)


def test_a_delete_of_a_batch_that_was_never_published_does_not_count(lake):
    asset = start(lake)
    before = lake.head("feed")
    lake.sql("ALTER TABLE @feed ADD COLUMN zip int")
    lake.insert("feed", "(3, 30, 'd', NULL, 1)")
    with faults.killed_at("state written"), pytest.raises(faults.Crash):
        lake.run(asset)
    lake.rollback("feed", before)

    send(lake, asset, "(3, 20, 'c', 'Lima', 2)")
    assert cities(lake) == [(1, "Oslo"), (2, "Rome"), (3, "Lima")]


def test_lost_deletes_stop_a_target_that_its_feed_cannot_rebuild(lake):
    asset = start(lake, deletes="ignore")
    (state,) = status(lake.defs(asset))[0].state_tables
    lake.access.catalog.drop_table(state)
    lake.insert("feed", "(3, 10, 'c', 'Lima')")
    with pytest.raises(FallbackError, match=f"{state} is lost"):
        lake.run(asset)

    assert any("go on without" in text for text in reset(lake.defs(asset), to="current").warnings)
    assert lake.run(asset)["mode"] == "incremental"
    assert len(cities(lake)) == 3


def test_an_adopted_history_keeps_the_ends_that_it_has(lake):
    lake.create("feed", COLUMNS)
    lake.create("customers", f"{COLUMNS}, valid_from bigint, valid_to bigint")
    lake.insert("customers", "(1, 10, 'c', 'Oslo', 10, 30)")
    asset = customers(lake, history=True, start="latest", deletes="ignore")
    lake.run(asset)
    send(lake, asset, "(1, 20, 'u', 'Bern'), (1, 40, 'c', 'Lima')")
    assert versions(lake) == [(1, "Bern", 20, 30), (1, "Lima", 40, None), (1, "Oslo", 10, 20)]


@pytest.mark.breadth
def test_auto_follows_a_join_on_validity(lake):
    history = start(lake, history=True)
    lake.create("orders", "id int, lsn bigint")
    lake.insert("orders", "(1, 15), (1, 25), (1, 45), (2, 15)")

    def by_city(orders, versions):
        valid = F.expr("o.id = v.id AND o.lsn >= valid_from AND (valid_to IS NULL OR o.lsn < valid_to)")
        return orders.alias("o").join(versions.alias("v"), valid).groupBy("city").count()

    counts = lake.asset("counts", Auto("incremental"), by_city, {"orders": "orders", "versions": history})
    lake.run(history, counts)
    lake.insert("feed", "(1, 20, 'u', 'Bern'), (1, 40, 'd', NULL)")

    assert lake.run(history, counts).modes == ["incremental", "incremental"]
    assert lake.rows("counts") == [("Bern", 1), ("Oslo", 1), ("Rome", 1)]


@pytest.mark.breadth
@pytest.mark.parametrize("history", [False, True])
def test_a_function_that_combines_events_gets_right_rows_from_the_derived_plan(lake, history):
    def first_of_each(feed):
        return feed.groupBy("id").agg(
            F.min("lsn").alias("lsn"), F.max("op").alias("op"), F.count("*").alias("n")
        )

    asset = start(lake, function=first_of_each, history=history)
    lake.insert("feed", "(1, 20, 'c', 'Bern'), (2, 20, 'd', NULL)")
    assert lake.run(asset)["verdict"] == "fits"
    assert lake.rows("customers") == [(1, 10, "c", 2, *([10, None] if history else []))]


def test_explain_names_the_verdict_and_the_state(lake):
    lake.create("feed", COLUMNS)
    (found,) = explain(lake.defs(customers(lake, lambda feed: feed.distinct(), history=True)))
    assert found.verdict == "fits" and "remembers the feed's deletes" in found.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delete_when": "operation = 'd'"}, "no condition on the function's columns"),
        ({"delete_when": "op"}, "it gives a string"),
        ({"sequence_by": "ts", "history": True}, "sequence_by column 'ts' is not among"),
        ({"history": True, "function": lambda feed: feed.withColumn("Valid_To", F.lit(1))}, "Rename or drop"),
    ],
)
def test_an_output_that_does_not_fit_is_refused_before_any_write(lake, options, message):
    with pytest.raises(StrategyError, match=message):
        start(lake, **options)
    assert lake.access.find(lake.name("customers")) is None


@pytest.mark.parametrize(
    "options", [{"sequence_by": []}, {"sequence_by": "ID"}, {"delete_when": " "}, {"history": "false"}]
)
def test_a_bad_argument_fails_at_load(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        ApplyChanges(["id"], **{"sequence_by": "lsn", **options})


@pytest.mark.breadth
@pytest.mark.parametrize(
    "strategy",
    [
        ApplyChanges("id", sequence_by="lsn", delete_when="op = 'd'"),
        ApplyChanges("id", sequence_by="lsn", delete_when="op = 'd'", history=True),
        MergeRows(["id"], latest_by="lsn"),
    ],
    ids=str,
)
def test_the_time_of_loading_decides_no_tie_and_makes_no_resent_event_new(lake, strategy):
    def stamped(feed):
        return feed.withColumns({"at": F.current_timestamp()})

    one, other = "(1, 1, 'u', 'Oslo'), (2, 1, 'd', NULL)", "(1, 1, 'd', NULL), (2, 1, 'u', 'Rome')"
    asset = lake.asset("customers", strategy, stamped, {"feed": "feed"})
    lake.create("feed", COLUMNS)
    lake.insert("feed", f"{one}, (3, 1, 'u', 'Bern')")
    lake.run(asset)
    resent = send(lake, asset, "(3, 1, 'u', 'Bern')")
    assert resent["rows_written"] == 0 and not any("same key" in line for line in lake.logs(resent))

    send(lake, asset, other)

    assert cities(lake) == [(1, "Oslo"), (2, "Rome"), (3, "Bern")]
    assert verify(lake.defs(asset))[0].result == "equal"


def test_no_reset_turns_the_latest_rows_into_a_history(lake):
    start(lake, deletes="ignore")
    asset = customers(lake, history=True, deletes="ignore")
    with pytest.raises(FallbackError, match="That needs a full refresh"):
        lake.run(asset)
    with pytest.raises(IPSError, match="written with history=False"):
        reset(lake.defs(asset), asset.key, to="current")
