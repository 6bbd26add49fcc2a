"""How often a consumer commits to its source, and that its cursor stays pinned."""

import time
from dataclasses import replace
from unittest import mock

import pytest

from dagster_ips import IcebergCatalog, Source
from dagster_ips.batch import pins
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.run import run
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import lake as access, refs
from tests.lake import Lake
from tests.test_consumer import Feed


@pytest.fixture
def feed(tmp_path):
    lake = Lake(None, IcebergCatalog.local(tmp_path), "own")
    yield Feed(lake)
    lake.close()


@pytest.fixture
def env(feed):
    with feed.lake.manager.environment() as env:
        yield env


@pytest.fixture
def commits(feed):
    """Our commits to the source."""
    original, made = access.Lake.commit, []

    def commit(self, table, requirements, updates):
        original(self, table, requirements, updates)
        made.extend([updates] if table.name == feed.name else [])

    with mock.patch.object(access.Lake, "commit", commit):
        yield made


def reader(feed, names=("rows",), linger_seconds=0, **options):
    source = Source(feed.name, table=feed.name, **options).to_definition()
    sources = dict.fromkeys(names, source)
    return Definition(
        "reader", "own.cursors", sources, takes_changes=frozenset(names), linger_seconds=linger_seconds
    )


def consume(env, definition, function=lambda tables: None):
    return [outcome.plan.mode.value for outcome, _ in run(env, definition, function, Request())]


def days_later(days):
    return mock.patch("time.time", lambda real=time.time: real() + days * 86_400)


def test_a_consumer_commits_to_its_source_once_for_a_batch(feed, commits):
    heads = []
    for row in range(4):
        heads.append(feed.add(row))
        feed.take()
    assert (len(commits), feed.pinned()) == (4, set(heads[-2:]))
    for _ in range(2):
        feed.take()
    assert (len(commits), feed.pinned()) == (5, {heads[-1]})


@pytest.mark.parametrize("by", ["sensor", "run"])
@pytest.mark.parametrize("removal", ["delete", "rollback"])
def test_the_older_pin_on_a_quiet_source_goes_by_itself(feed, env, commits, by, removal):
    first, _ = feed.add(1), feed.add(2)
    consume(env, reader(feed))
    if removal == "delete":
        feed.lake.pyiceberg("plays").delete("id = 2")
    else:
        feed.lake.pyiceberg("plays").manage_snapshots().rollback_to_snapshot(first).commit()
    consume(env, reader(feed))
    for _ in range(2):
        if by == "sensor":
            pins.pin_cursor(env, env.plan(reader(feed)), is_sensor=True)
        else:
            consume(env, reader(feed))
    assert (len(commits), feed.pinned()) == (3, {feed.lake.head("plays")})


def test_the_sensor_leaves_the_older_pin_on_a_busy_source_to_the_next_batch(feed, env, commits):
    for row in range(3):
        feed.add(row)
        pins.pin_cursor(env, env.plan(reader(feed)), is_sensor=True)
        consume(env, reader(feed))
    assert len(commits) == 3


def test_the_pins_go_from_a_table_that_an_asset_has_stopped_reading(feed, env):
    feed.add(1)
    consume(env, reader(feed))
    feed.lake.access.catalog.create_table("own.other", feed.lake.pyiceberg("plays").schema())
    consume(env, replace(reader(feed), sources={"rows": Source("other", table="own.other").to_definition()}))
    assert feed.pinned() == set()


def test_two_sources_on_one_table_share_one_commit(feed, env, commits):
    for row in range(3):
        feed.add(row)
        consume(env, reader(feed, names=("left", "right")))
    assert (len(commits), len(refs.pins(feed.lake.state("plays")))) == (3, 4)


def test_a_lingering_run_pins_at_its_start_and_its_end(feed, env, commits):
    heads = [feed.add(0)]

    def add_more(tables):
        if len(heads) < 6:
            heads.append(feed.add(1))

    modes = consume(env, reader(feed, linger_seconds=0.01), add_more)
    assert (modes.count("incremental"), len(commits), feed.pinned()) == (5, 2, {heads[-1]})


def test_a_pin_leaves_the_tag_of_a_run_that_is_about_to_publish(feed, env):
    cursor = feed.add(1)
    consume(env, reader(feed))
    rival = feed.add(2)
    pins.pin(env, reader(feed), env.plan(reader(feed)).sources)
    head = feed.add(3)
    pins.pin(env, reader(feed), env.plan(reader(feed)).sources)
    assert feed.pinned() == {cursor, rival, head}


def test_a_lazy_pin_is_made_only_near_expiry_and_dropped_once_passed(feed, env, commits):
    lazy, head = reader(feed, pin="lazy"), feed.add(1)
    consume(env, lazy)
    with days_later(3):
        pins.pin_cursor(env, env.plan(lazy), is_sensor=True)
    assert commits == []
    with days_later(4):
        for _ in range(2):
            pins.pin_cursor(env, env.plan(lazy), is_sensor=True)
    assert (len(commits), feed.pinned()) == (1, {head})
    with days_later(4):
        for row in range(3):
            feed.add(row)
            consume(env, lazy)
    assert (len(commits), feed.pinned()) == (2, set())


def test_a_lazy_consumer_follows_the_expiry_age_of_the_table(feed, commits):
    feed.add(1)
    feed.take(pin="lazy")
    assert commits == []
    age = {"history.expire.max-snapshot-age-ms": "86400000"}
    feed.lake.pyiceberg("plays").transaction().set_properties(age).commit_transaction()
    with days_later(0.8):
        feed.take(pin="lazy")
    assert feed.pinned() == {feed.lake.head("plays")}


def test_a_due_pin_that_only_spark_could_make_is_a_warning(feed, env, commits):
    feed.add(1)
    consume(env, reader(feed, pin="lazy"))
    with (
        days_later(4),
        mock.patch.object(access.Lake, "can_commit", return_value=False),
        mock.patch.object(env.log, "warning") as warning,
    ):
        pins.pin_cursor(env, env.plan(reader(feed, pin="lazy")), is_sensor=True)
    assert commits == [] and "only Spark can commit" in warning.call_args.args[0]


def test_the_sensor_leaves_alone_a_source_that_runs_could_not_pin(feed, env, commits):
    feed.add(1)
    consume(env, reader(feed, pin=False))
    with days_later(4):
        pins.pin_cursor(env, env.plan(reader(feed)), is_sensor=True)
    assert commits == []


def test_turning_pins_off_drops_the_tags(feed):
    feed.add(1)
    feed.take()
    feed.take(pin=False)
    assert feed.pinned() == set()


@pytest.mark.parametrize("pin", ["false", "yes", 0, 1, None])
def test_any_other_value_of_pin_is_refused(pin):
    with pytest.raises(DefinitionError, match="It must be a valid boolean or 'lazy'"):
        Source("raw.plays", table="raw.plays", pin=pin)


@pytest.mark.parametrize("name", ["raw.a#b", "raw.a?b", "r#w.a", "raw.a\n"])
def test_a_name_that_would_break_a_url_is_refused(name):
    with pytest.raises(DefinitionError, match="cannot contain"):
        Source("plays", table=name)
