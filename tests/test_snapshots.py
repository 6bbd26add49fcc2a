"""A batch trusts no label that the metadata contradicts, and stops only where a reader could have."""

import datetime as dt
import json
from pathlib import Path
from urllib.parse import urlparse

import pyarrow as pa
import pytest

from dagster_ips import MergeRows, RecomputeKeys, changes_between
from tests.lake import MERGE_ON_READ


def same(rows):
    return rows


def relabel_head_as_compaction(lake, table):
    state = lake.state(table)
    metadata = json.loads(Path(urlparse(state.metadata_location).path).read_text())
    metadata["snapshots"][-1]["summary"]["operation"] = "replace"
    path = Path(urlparse(state.metadata_location).path).with_name("00099-relabelled.metadata.json")
    path.write_text(json.dumps(metadata))
    lake.access.catalog.drop_table(state.name)
    lake.access.catalog.register_table(state.name, f"file://{path}")


@pytest.mark.parametrize(
    ("statement", "properties"),
    [
        ("INSERT INTO @src VALUES (3)", {}),
        ("DELETE FROM @src WHERE id = 1", {}),
        ("DELETE FROM @src WHERE id = 1", MERGE_ON_READ),
    ],
)
def test_a_replace_snapshot_whose_row_count_differs_is_a_change(lake, statement, properties):
    lake.create("src", "id int", properties=properties)
    lake.insert("src", "(1), (2)")
    asset = lake.asset("out", MergeRows(["id"]), same, {"rows": "src"})
    lake.run(asset)
    lake.sql(statement)
    relabel_head_as_compaction(lake, "src")
    assert (lake.run(asset)["mode"], lake.rows("out")) == ("incremental", lake.rows("src"))


@pytest.mark.breadth
@pytest.mark.parametrize("versions_kept", [100, 1])
def test_a_limit_never_cuts_between_the_two_snapshots_of_an_overwrite(lake, versions_kept):
    lake.create("src", "id bigint", properties={"write.metadata.previous-versions-max": versions_kept})
    lake.insert("src", "(1)")
    asset = lake.asset("out", MergeRows(["id"]), same, {"rows": lake.source("src", max_snapshots=1)})
    lake.run(asset)
    for ids in ([2, 3], [4, 5, 6], [7]):
        lake.pyiceberg("src").overwrite(pa.table({"id": ids}))
    counts = [event.metadata["dagster/row_count"].value for event in lake.run(asset).events]
    assert (counts, lake.rows("out")) == ([2, 3, 1], [(7,)])


def test_a_time_inside_an_upstream_batch_means_the_state_before_it(lake):
    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 1)")
    upstream = lake.asset("one", MergeRows(["id"], latest_by="v"), same, {"rows": "src"})
    lake.run(upstream)
    before = lake.head("one")
    lake.insert("src", "(1, 2)")
    lake.run(upstream)
    _, half, *_ = lake.state("one").ancestors(lake.head("one"))
    inside = dt.datetime.fromtimestamp((half.timestamp_ms + 1) / 1000, dt.timezone.utc)
    with changes_between(lake.catalog, lake.name("one"), from_snapshot=inside) as changes:
        assert (changes.from_snapshot, changes.removed.count()) == (before, 1)


@pytest.mark.breadth
def test_the_next_stage_reads_only_the_files_that_a_delete_file_names(lake):
    lake.create("src", "id int, v int", properties={"read.split.open-file-cost": 2**30})
    lake.sql("INSERT INTO @src SELECT id, 0 FROM range(0, 20, 1, 20)")
    uncompacted = {"dagster-ips.upkeep": "false"}
    one = lake.asset("one", RecomputeKeys(["id"]), same, {"rows": "src"}, table_properties=uncompacted)
    two = lake.asset("two", MergeRows(["id"]), same, {"rows": one})
    lake.run(one, two)
    assert len(lake.data_files("one")) == 20
    lake.sql("UPDATE @src SET v = 1 WHERE id IN (0, 19)")
    lake.run(one)
    with lake.without(lake.data_files("one", "v = 0")):
        assert lake.run(two)["mode"] == "incremental"
    assert lake.rows("two") == lake.rows("src")
