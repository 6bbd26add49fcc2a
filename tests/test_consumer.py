"""Capture and commit with no Dagster run."""

import datetime as dt
import json
from pathlib import Path
from urllib.parse import urlparse

import dagster as dg
import pyarrow as pa
import pytest

from dagster_ips import Capture, Consumer, IcebergCatalog, IPSError, changes_between, clean, iceberg_source
from dagster_ips.errors import ConflictError
from dagster_ips.iceberg.refs import pins
from example_project.playback.feed import PlaybackFeed
from tests.lake import Lake, ordered
from tests.without_java import run_without_java


class Feed:
    """A source of ids, and a consumer of it."""

    def __init__(self, lake):
        self.lake, self.name = lake, lake.name("plays")
        self.create()
        self.consumer = self.named("mailer")

    def create(self):
        self.lake.access.catalog.create_table(self.name, pa.schema([("id", pa.int64())]))

    def named(self, name, catalog=None):
        table, namespace = self.lake.name("cursors"), self.lake.manager.icdc_namespace
        return Consumer(catalog or self.lake.catalog, name, table=table, icdc_namespace=namespace)

    def add(self, *ids):
        self.lake.pyiceberg("plays").append(pa.table({"id": list(ids)}))
        return self.lake.head("plays")

    def capture(self, **options):
        return self.consumer.capture(self.name, **options)

    def ids(self, changes):
        table = self.lake.access.catalog.load_table(changes.table.split(".", 1)[1])
        return sorted(table.scan().to_arrow()["id"].to_pylist())

    def take(self, **options):
        with self.capture(**options) as capture:
            return self.ids(capture.changes)

    def pinned(self):
        return {pin.snapshot for pin in pins(self.lake.state("plays"))}


@pytest.fixture
def feed(lake):
    return Feed(lake)


def test_a_block_commits_unless_it_fails_or_releases(lake, feed):
    assert feed.take() == []
    first = feed.add(1, 2)
    assert feed.take() == [1, 2]
    last = feed.add(3)
    with pytest.raises(KeyError), feed.capture() as failed:
        raise KeyError(failed.changes.table)
    with feed.capture() as released:
        assert feed.pinned() == {first, last}
        released.release()
    assert (feed.pinned(), lake.icdc_tables()) == ({first}, [])
    with pytest.raises(IPSError, match="can no longer be read"):
        feed.ids(released.changes)

    assert feed.take() == [3]
    cursors = lake.head("cursors")
    with feed.capture() as nothing:
        assert nothing.is_empty
    assert (lake.head("cursors"), feed.pinned(), lake.icdc_tables()) == (cursors, {last}, [])


def test_committing_twice_is_harmless_and_a_stale_capture_never_moves_the_cursor_back(lake, feed):
    feed.add(1)
    stale, twin, dropped = (feed.capture().to_json() for _ in range(3))
    Capture.from_json(lake.catalog, dropped).release()
    assert feed.pinned() == {lake.head("plays")}
    feed.named("other").capture(feed.name, pin=False).commit()
    Capture.from_json(lake.catalog, twin).commit()
    last = feed.add(2)
    assert feed.take() == [2]

    cursors = lake.head("cursors")
    Capture.from_json(lake.catalog, twin).commit()
    with pytest.raises(ConflictError, match="the cursor of mailer has moved"):
        Capture.from_json(lake.catalog, stale).commit()
    assert (lake.head("cursors"), feed.pinned(), lake.icdc_tables()) == (cursors, {last}, [])
    assert feed.take() == []


def test_a_saved_capture_gives_the_same_change_after_the_source_has_moved_on(lake, feed):
    feed.add(1, 2)
    feed.take()
    lake.pyiceberg("plays").delete("id = 1")
    feed.add(7)
    properties = {**lake.catalog.properties, "token": "hunter2-token"}
    consumer = feed.named("mailer", IcebergCatalog(name=lake.catalog.name, properties=properties))
    capture = consumer.capture(feed.name, range_columns=["id"])
    text = capture.to_json()
    assert not any(value in text for value in properties.values() if value != "sql")
    feed.add(8)

    loaded = Capture.from_json(lake.catalog, text)
    for part in ("table", "ranges", "batch_id", "from_snapshot", "to_snapshot", "is_full", "is_append_only"):
        assert getattr(loaded.changes, part) == getattr(capture.changes, part)
    assert ordered(loaded.changes.added.collect()) == [(7,)]
    assert ordered(loaded.changes.removed.collect()) == [(1,)]
    loaded.commit()
    assert feed.take() == [8]

    with pytest.raises(IPSError, match="format version 3"):
        Capture.from_json(lake.catalog, json.dumps({**json.loads(text), "version": 3}))
    with pytest.raises(IPSError, match="captured in catalog 'lake', not 'other'"):
        Capture.from_json(IcebergCatalog(name="other"), text)
    for broken in (text[:-9], "[]", '{"version": 1}'):
        with pytest.raises(IPSError, match="not a saved capture"):
            Capture.from_json(lake.catalog, broken)


@pytest.mark.breadth
def test_a_saved_capture_outlives_a_file_that_only_a_snapshot_in_between_held(lake, feed):
    feed.add(1)
    feed.take()
    feed.add(2)
    lake.compact("plays")
    feed.add(3)
    text, files = feed.capture().to_json(), lake.pyiceberg("plays").inspect.all_data_files()["file_path"]
    lake.expire("plays")
    assert not all(Path(urlparse(path).path).exists() for path in files.to_pylist())

    with Capture.from_json(lake.catalog, text) as capture:
        changes = capture.changes
        assert (ordered(changes.added.collect()), changes.removed.count()) == ([(2,), (3,)], 0)
        assert (feed.ids(changes), changes.is_append_only) == ([1, 2, 3], False)
        assert capture.to_json() == text
    assert (lake.icdc_tables(), feed.take()) == ([], [])


def test_clean_keeps_a_saved_capture_until_the_cursor_moves(tmp_path):
    # A catalog of its own, as `clean` visits every table.
    lake = Lake(None, IcebergCatalog.local(tmp_path), "own")
    feed = Feed(lake)
    defs = dg.Definitions(assets=[iceberg_source(feed.name)], resources={"ips": lake.manager})
    for row in (1, 2):  # Before the consumer has a cursor, and after.
        head = feed.add(row)
        text, abandoned = feed.capture().to_json(), feed.capture().to_json()
        clean(defs, older_than=dt.timedelta())
        assert head in feed.pinned()
        with Capture.from_json(lake.catalog, text) as capture:
            assert feed.ids(capture.changes) == [row]
        assert len(lake.icdc_tables()) == 1
        clean(defs, older_than=dt.timedelta())
        assert (lake.icdc_tables(), feed.pinned()) == ([], {head})
        with pytest.raises(IPSError, match="cleaned up"):
            feed.ids(Capture.from_json(lake.catalog, abandoned).changes)


def test_limits_start_and_fallback_work_as_for_an_asset(lake, feed):
    feed.add(1)
    assert feed.take(start="latest") == []
    feed.add(2)
    feed.add(3)
    with feed.capture(start="latest", max_snapshots=1) as capture:
        assert (feed.ids(capture.changes), capture.has_more) == ([2], True)
    lake.access.catalog.drop_table(feed.name)
    feed.create()
    feed.add(4)
    with pytest.raises(IPSError, match=r"dropped and recreated.*changed\. Start again with capture"):
        feed.capture(start="latest")
    assert feed.take(full_refresh=True) == [4]
    lake.access.catalog.create_table(lake.name("other"), pa.schema([("id", pa.int64())]))
    with pytest.raises(IPSError, match="Use one name for each source"):
        feed.consumer.capture(lake.name("other"))


def test_the_change_between_two_snapshots_leaves_nothing_behind(lake, feed):
    first, second, _ = feed.add(1), feed.add(5, 6), feed.add(9)

    def between(**ends):
        return changes_between(lake.catalog, feed.name, icdc_namespace=lake.manager.icdc_namespace, **ends)

    with between(from_snapshot=first, to_snapshot=second, range_columns=["id"]) as changes:
        assert (feed.ids(changes), changes.ranges["id"].intervals) == ([5, 6], ((5, 6),))
    with between(from_snapshot=second, to_snapshot=first) as backwards:
        assert ordered(backwards.removed.collect()) == [(5,), (6,)]
    with between(from_snapshot=None) as whole:
        assert (feed.ids(whole), whole.is_full) == ([1, 5, 6, 9], True)
    with pytest.raises(IPSError, match="there is no snapshot 12"), between(from_snapshot=12):
        pass
    assert (lake.icdc_tables(), feed.pinned()) == ([], set())


@pytest.mark.breadth
def test_a_consumer_needs_no_java_and_commits_from_another_process(tmp_path):
    catalog = IcebergCatalog.local(tmp_path / "warehouse")
    for _ in range(2):
        PlaybackFeed(events_per_day=50).land(catalog.load())
    setup = """
from pathlib import Path
from dagster_ips import Capture, Consumer, IcebergCatalog, changes_between
catalog, saved = IcebergCatalog.local("warehouse"), Path("capture.json")
"""
    read = """
mailer = Consumer(catalog, "mailer", table="ops.cursors")
with mailer.capture("raw.playback", range_columns=["event_ts"]) as capture:
    print(capture.changes.table, capture.changes.ranges["event_ts"])
saved.write_text(Consumer(catalog, "auditor", table="ops.cursors").capture("raw.playback").to_json())
first = catalog.load().load_table("raw.playback").history()[0].snapshot_id
with changes_between(catalog, "raw.playback", from_snapshot=first, range_columns=["event_ts"]) as changes:
    print(changes.table, changes.ranges["event_ts"], changes.is_append_only)
"""
    commit = """
capture = Capture.from_json(catalog, saved.read_text())
print(capture.changes.table)
capture.commit()
"""

    def is_pending(name):
        return not Consumer(catalog, name, table="ops.cursors").capture("raw.playback").is_empty

    printed = run_without_java(tmp_path, setup, read)
    assert printed.count("lake.ips_icdc.") == 2
    assert (is_pending("mailer"), is_pending("auditor")) == (False, True)
    run_without_java(tmp_path, setup, commit)
    assert not is_pending("auditor")
    assert catalog.load().list_tables("ips_icdc") == []
