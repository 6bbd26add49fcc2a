"""ApplyChanges with truncates, and with placeholders for values that did not change."""

import random

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import ApplyChanges, reset, verify
from dagster_ips.errors import DefinitionError, FallbackError, StrategyError
from tests.lake import AS_BY_SENSOR, AS_IF_LARGE, ordered

COLUMNS = "id int, lsn bigint, op string, city string, bio string"
SAME = "__debezium_unavailable_value"
DEBEZIUM = {"delete_when": "op = 'd'", "truncate_when": "op = 't'", "unchanged": SAME}


def whole_events(feed):
    return feed


def customers(lake, function=whole_events, *, deletes="propagate", asset=None, **arguments):
    strategy = ApplyChanges(["id"], sequence_by="lsn", **{**DEBEZIUM, **arguments})
    sources = {"feed": lake.source("feed", deletes=deletes)}
    return lake.asset("customers", strategy, function, sources, **(asset or {}))


def send(lake, *events):
    lake.insert("feed", ", ".join(map(str, events)).replace("None", "NULL"))


def truncate(lsn):
    return (None, lsn, "t", None, None)


def by_hand(events, history):
    """Play the events in order on a dict. Their sequences are distinct."""
    live, closed = {}, []
    for key, lsn, op, *values in sorted(set(events), key=lambda event: event[1]):
        before = live.get(key, (None,) * 5)[3:]
        for ended in list(live) if op == "t" else live.keys() & {key}:
            row = live.pop(ended)
            closed.append((*row, row[1], lsn))
        if op in "cu":
            live[key] = (key, lsn, op, *(b if v == SAME else v for v, b in zip(values, before, strict=True)))
    return ordered([*closed, *((*row, row[1], None) for row in live.values())] if history else live.values())


def shuffled_feed(seed):
    chance, events = random.Random(seed), []
    for lsn in range(70):
        values = (chance.choice([SAME, SAME, SAME, f"v{lsn}", f"v{lsn}", None]) for _ in range(2))
        event = (chance.randrange(6), lsn, chance.choice("cuuuuud"), *values)
        events.append(truncate(lsn) if lsn in (9, 30) else event)
    events += [truncate(30), *chance.sample(events, 9)]
    chance.shuffle(events)
    return events


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("seed", "history", "is_large"), [(1, False, False), (2, False, True), (3, True, False), (4, True, True)]
)
def test_a_shuffled_feed_that_drops_its_events_gives_what_playing_them_in_order_would(
    lake, seed, history, is_large
):
    events = shuffled_feed(seed)
    lake.tune(**(AS_IF_LARGE if is_large else {}))
    lake.create("feed", COLUMNS)
    asset = customers(lake, history=history, deletes="ignore")
    for end in range(16, 81, 16):
        send(lake, *events[end - 16 : end])
        assert lake.run(asset)["mode"] == ("full" if end == 16 else "incremental")
        assert lake.rows("customers") == by_hand(events[:end], history)
        lake.sql("DELETE FROM @feed")


@pytest.mark.breadth
@pytest.mark.parametrize("history", [False, True])
def test_a_followed_feed_can_take_back_a_value_or_a_truncate(lake, history):
    lake.create("feed", COLUMNS)
    asset = customers(lake, history=history)
    send(lake, (1, 1, "c", "Oslo", "a"), truncate(2), (2, 3, "c", "Rome", "b"), (2, 4, "u", SAME, "c"))
    send(lake, (2, 5, "u", "Bern", SAME), (3, 6, "c", "Lima", "d"))
    lake.run(asset)
    assert verify(lake.defs(asset), sample_keys=10)[0].result == "equal"

    for lsn, mode in ((4, "incremental"), (2, "full")):
        lake.sql(f"DELETE FROM @feed WHERE lsn = {lsn}")
        assert lake.run(asset)["mode"] == mode
        assert lake.rows("customers") == by_hand(lake.rows("feed"), history)


def test_a_backfill_applies_a_truncate_from_outside_its_partitions(lake):
    lake.create("feed", COLUMNS)
    cities = {"partitions_def": dg.StaticPartitionsDefinition(["Oslo"]), "partition_expr": "city"}
    asset = customers(lake, asset=cities)
    send(lake, (1, 1, "c", "Oslo", "a"), truncate(2), (2, 3, "c", "Oslo", "b"), (2, 4, "u", SAME, "c"))
    lake.run(asset, partition_key="Oslo", tags=AS_BY_SENSOR)
    lake.sql("UPDATE @customers SET bio = 'wrong'")
    lake.run(asset, partition_key="Oslo")
    assert lake.rows("customers") == [(2, 4, "u", "Oslo", "c")]


@pytest.mark.breadth
@pytest.mark.parametrize("history", [False, True])
def test_the_derived_plan_applies_truncates_and_placeholders_too(lake, history):
    def without_repeats(feed):
        return feed.groupBy("id", "lsn").agg(*(F.max(name).alias(name) for name in ("op", "city", "bio")))

    lake.create("feed", COLUMNS)
    asset = customers(lake, without_repeats, history=history)
    send(lake, (1, 1, "c", "Oslo", "a"), (2, 3, "c", "Rome", "b"))
    lake.run(asset)
    send(lake, truncate(2), (2, 4, "u", "Bern", SAME))
    assert lake.run(asset)["verdict"] == "fits"
    assert lake.rows("customers") == by_hand(lake.rows("feed"), history)

    send(lake, (None, 5, "m", None, None))
    with pytest.raises(StrategyError, match="NULL in all the keys"):
        lake.run(asset)


@pytest.mark.parametrize(
    ("argument", "event", "message"),
    [
        (
            "truncate_when",
            truncate(3),
            r"NULL in all the keys \['id'\], such as \{'lsn': '3'\}.*truncate_when",
        ),
        ("unchanged", (1, 3, "u", "Bern", SAME), "the column bio has Debezium's placeholder.*unchanged="),
    ],
)
def test_an_event_that_no_argument_explains_is_refused_until_one_does(lake, argument, event, message):
    lake.create("feed", COLUMNS)
    events = [(1, 1, "c", "Oslo", "a"), (2, 9, "d", None, SAME), event, (2, 4, "c", "Rome", "b")]
    asset = customers(lake, deletes="ignore", truncate_when=None, unchanged=None)
    send(lake, *events[:2])
    lake.run(asset)
    lake.sql("DELETE FROM @feed")
    send(lake, *events[2:])
    with pytest.raises(StrategyError, match=message):
        lake.run(asset)

    asset = customers(
        lake, deletes="ignore", **{"truncate_when": None, "unchanged": None, argument: DEBEZIUM[argument]}
    )
    with pytest.raises(FallbackError):
        lake.run(asset)
    reset(lake.defs(asset), to="current")
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("customers") == by_hand(events, history=False)


def test_the_placeholder_is_known_in_each_type_that_debezium_writes_it_in(lake):
    raw = SAME.encode()
    given_and_placeholder = {
        "binary": ("X'01'", f"X'{raw.hex()}'"),
        "array<string>": (f"array('{SAME}', 'b')", f"array('{SAME}')"),
        "array<binary>": ("array(X'01')", f"array(X'{raw.hex()}')"),
        "array<int>": ("array(1)", f"array{tuple(raw)}"),
        "array<bigint>": ("array(2)", f"array{tuple(raw)}"),
        "map<string, string>": ("map('a', 'b')", f"map('{SAME}', '{SAME}')"),
        "struct<`a.b`: string, n: int>": ("struct('x', 1)", f"struct('{SAME}', 1)"),
        "array< string >": ("array('u')", "array('b68a35a7-17ad-35b3-af2a-ae46edb4545a')"),
        "string": ("'AQ=='", f"base64(X'{raw.hex()}')"),
    }
    columns = ", ".join(f"`c.{i}` {kind}" for i, kind in enumerate(given_and_placeholder))
    given, placeholders = map(", ".join, zip(*given_and_placeholder.values(), strict=True))
    lake.create("feed", f"id int, lsn bigint, op string, {columns}")
    lake.insert("feed", f"(1, 1, 'c', {given})")
    asset = customers(lake, deletes="ignore")
    lake.run(asset)
    (first,) = lake.rows("customers")
    lake.sql("DELETE FROM @feed")
    lake.insert("feed", f"(1, 2, 'u', {placeholders})")
    lake.run(asset)
    assert lake.rows("customers") == [(1, 2, "u", *first[3:])]


@pytest.mark.breadth
def test_a_condition_says_what_is_unchanged_and_unclear_events_give_warnings(lake):
    lake.create("feed", COLUMNS)
    asset = customers(lake, delete_when=None, unchanged={"City": "city IS NULL -- as DMS has it"})
    send(lake, truncate(1), (1, 1, "c", "Oslo", "a"), (1, 2, "u", None, None), (2, 4, "u", None, "b"))
    warning = lake.run(asset)["warning"]
    assert (
        "same sequence as a truncate" in warning
        and "no earlier event has given, such as {'id': '2'" in warning
    )
    assert lake.rows("customers") == [(1, 2, "u", "Oslo", None), (2, 4, "u", None, "b")]

    send(lake, (2, 3, "c", "Rome", "c"))
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("customers") == [(1, 2, "u", "Oslo", None), (2, 4, "u", "Rome", "b")]


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_when": ""},
        {"unchanged": ""},
        {"unchanged": ["a"]},
        {"unchanged": {"ID": "true"}},
        {"unchanged": {"a": 1}},
    ],
)
def test_a_bad_argument_fails_at_load(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        ApplyChanges(["id"], sequence_by="lsn", **options)
