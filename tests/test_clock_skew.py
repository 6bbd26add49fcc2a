"""Whatever the writers' clocks say, Spark can load a table after a commit of ours."""

import json
import time
from unittest import mock

import pytest

from dagster_ips import AppendRows, Consumer
from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.operations.repair import repair_timestamps
from tests.metadata_edits import stamp_last_commit_ahead


@pytest.fixture(autouse=True)
def source(lake):
    lake.create("src", "id int")
    lake.insert("src", "(1)")


def consume(lake):
    consumer = Consumer(lake.catalog, "reader", table=lake.name("cursors"))
    consumer.capture(lake.name("src")).commit()


def test_spark_reads_a_source_that_was_pinned_after_a_writer_whose_clock_is_ahead(lake):
    stamp_last_commit_ahead(lake, "src")
    lake.run(lake.asset("out", AppendRows(), lambda rows: rows, {"rows": "src"}))
    assert len(lake.state("src").refs) == 2
    assert lake.rows("src") == lake.rows("out") == [(1,)]


def test_spark_reads_a_cursor_table_whose_last_commit_was_ahead(lake):
    consume(lake)
    stamp_last_commit_ahead(lake, "cursors", 3600)
    lake.insert("src", "(2)")
    consume(lake)
    assert lake.query("SELECT count(*) FROM @cursors.history") == [(2,)]


def test_spark_writes_a_table_after_commits_from_a_clock_that_is_behind(lake):
    committer, state = CatalogCommitter(lake.access), lake.state("src")
    with mock.patch("time.time", lambda real=time.time: real() - 3600):
        committer.create_ref(state, "tag", "tag", state.head)
        committer.append_empty(state, {"marker": "true"})
        committer.drop_refs(lake.state("src"), ["tag"])
    lake.insert("src", "(2)")
    assert lake.rows("src") == [(1,), (2,)]
    times = [entry["timestamp-ms"] for entry in lake.state("src").metadata["snapshot-log"]]
    assert len(times) == 3 and times == sorted(times)


@pytest.mark.parametrize("tags", [1, 3])
def test_a_table_whose_timestamps_go_back_is_repaired(lake, tags):
    stamp_last_commit_ahead(lake, "src")
    for tag in range(tags):
        lake.pyiceberg("src").manage_snapshots().create_tag(lake.head("src"), f"t{tag}").commit()
    # Spark's own parser. A query would fail likewise, but only after 90 s of retries.
    parser = lake.spark._jvm.org.apache.iceberg.TableMetadataParser
    with pytest.raises(Exception, match=r"Invalid update timestamp|Expected sorted"):
        parser.fromJson(json.dumps(lake.state("src").metadata))
    refs = lake.state("src").refs
    assert repair_timestamps(lake.catalog, lake.name("src"))
    assert (lake.rows("src"), lake.state("src").refs) == ([(1,)], refs)
    assert not repair_timestamps(lake.catalog, lake.name("src"))
