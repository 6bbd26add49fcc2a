"""Our commits leave a table, and its entry in the catalog, as Java's would. No test here needs a JVM."""

import copy
import gzip
import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from dagster_ips import IcebergCatalog
from dagster_ips.errors import CatalogError, ConflictError
from dagster_ips.iceberg import lake as access
from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.iceberg.table import read_bytes
from tests.lake import Lake
from tests.metadata_edits import edited_metadata
from tests.test_consumer import Feed


@pytest.fixture
def lake(tmp_path):
    made = Lake(None, IcebergCatalog.local(tmp_path), "own")
    yield made
    made.close()


@pytest.fixture
def feed(lake):
    made = Feed(lake)
    made.add(1)
    return made


def set_properties(lake, properties):
    lake.pyiceberg("plays").transaction().set_properties(properties).commit_transaction()


def tag(lake_access, name="own.plays", ref="tag"):
    state = lake_access.load(name)
    CatalogCommitter(lake_access).create_ref(state, ref, "tag", state.head)


def test_old_metadata_files_are_deleted_if_the_table_asks(lake, feed):
    set_properties(
        lake,
        {"write.metadata.delete-after-commit.enabled": "true", "write.metadata.previous-versions-max": "2"},
    )
    for row in range(6):
        feed.add(row)
        feed.take()
    folder = Path(lake.state("plays").metadata_folder.removeprefix("file://"))
    assert len(list(folder.glob("*.metadata.json"))) == 3


def test_a_metadata_file_is_compressed_and_placed_as_the_table_asks(lake, feed, tmp_path):
    folder = f"file://{tmp_path}/elsewhere"
    set_properties(lake, {"write.metadata.compression-codec": "gzip", "write.metadata.path": folder})
    feed.take()
    state = lake.state("plays")
    assert state.metadata_location.startswith(folder) and state.metadata_location.endswith(
        ".gz.metadata.json"
    )
    assert len(json.loads(gzip.decompress(read_bytes(state.io, state.metadata_location)))["refs"]) == 2


def test_a_pin_changes_nothing_else_in_the_metadata(lake, feed):
    with edited_metadata(lake, "plays") as before:
        head = before["current-snapshot-id"]
        blob = {
            "type": "presto-sum-data-size-bytes-v1",
            "snapshot-id": head,
            "sequence-number": 1,
            "fields": [1],
        }
        sizes = {"file-size-in-bytes": 9, "file-footer-size-in-bytes": 4}
        before["statistics"] = [
            {"snapshot-id": head, "statistics-path": "s", **sizes, "blob-metadata": [blob]}
        ]
        before["snapshots"][0]["vendor-field"] = 7
        before["refs"]["main"]["min-snapshots-to-keep"] = 3
    assert feed.take() == [1]
    after = lake.state("plays").metadata
    assert {key for key in after if after[key] != before.get(key)} == {
        "refs",
        "last-updated-ms",
        "metadata-log",
    }
    assert (after["refs"]["main"], feed.pinned()) == (before["refs"]["main"], {head})


def test_a_pin_on_metadata_without_refs_keeps_the_main_branch(lake, feed):
    with edited_metadata(lake, "plays") as metadata:
        del metadata["refs"]
    tag(lake.access)
    assert lake.state("plays").metadata["refs"].keys() == {"main", "tag"}


def test_a_commit_is_tried_as_often_as_the_table_asks_and_leaves_no_file_if_it_loses(lake, feed):
    set_properties(lake, {"commit.retry.num-retries": "2"})
    original, tries = access.Lake.commit, []

    def overtaken(self, *arguments):
        tries.append(feed.add(2))
        original(self, *arguments)

    folder = Path(lake.state("plays").metadata_folder.removeprefix("file://"))
    files = len(list(folder.glob("*.metadata.json")))
    with mock.patch.object(access.Lake, "commit", overtaken), pytest.raises(ConflictError):
        tag(lake.access)
    assert (len(tries), lake.head("plays")) == (3, tries[-1])
    assert len(list(folder.glob("*.metadata.json"))) == files + 3


def test_a_commit_that_fails_for_good_is_sent_once(lake, feed):
    swap = mock.Mock(side_effect=RuntimeError("permission denied"))
    with mock.patch("dagster_ips.iceberg.pointers._swap_sql", swap), pytest.raises(CatalogError):
        tag(lake.access)
    assert swap.call_count == 1


def test_a_table_loads_although_its_metadata_file_is_deleted_after_the_lookup(lake, feed):
    head = feed.add(2)
    locations = ["file:///deleted.metadata.json", *[lake.state("plays").metadata_location] * 2]
    with mock.patch("dagster_ips.iceberg.locator._locate", side_effect=locations):
        assert lake.head("plays") == head


class Glue:
    """Glue's two calls, with its check of the version."""

    class exceptions:
        EntityNotFoundException = type("EntityNotFoundException", (Exception,), {})
        ConcurrentModificationException = type("ConcurrentModificationException", (Exception,), {})

    def __init__(self, entry):
        self.entry, self.version = entry, 1

    def get_table(self, DatabaseName, Name):
        return {
            "Table": {
                **copy.deepcopy(self.entry),
                "DatabaseName": DatabaseName,
                "VersionId": str(self.version),
            }
        }

    def update_table(self, DatabaseName, TableInput, SkipArchive, VersionId):
        assert VersionId == str(self.version)
        self.entry, self.version = TableInput, self.version + 1

    def get_database(self, Name):
        return {"Database": {"Name": Name}}


def test_a_pin_changes_only_the_pointer_of_a_glue_entry(lake, feed):
    pytest.importorskip("boto3")
    from pyiceberg.catalog.glue import GlueCatalog

    old = lake.state("plays").metadata_location
    entry = {
        "Name": "plays",
        "Description": "Every play",
        "TableType": "EXTERNAL_TABLE",
        "StorageDescriptor": {
            "Columns": [{"Name": "id", "Type": "bigint", "Comment": "The play"}],
            "AdditionalLocations": ["file:///other"],
        },
        "Parameters": {"table_type": "ICEBERG", "metadata_location": old},
    }
    glue = Glue(entry)
    through_glue = access.Lake("glue", lambda: GlueCatalog("glue", client=glue))
    tag(through_glue)
    state = through_glue.load("own.plays")
    pointers = {"metadata_location": state.metadata_location, "previous_metadata_location": old}
    assert (glue.entry, "tag" in state.refs) == (
        {**entry, "Parameters": entry["Parameters"] | pointers},
        True,
    )


@pytest.fixture
def hive(lake, feed):
    """A metastore that checks the expected location, and whose other writer takes no lock."""
    types = pytest.importorskip("hive_metastore.ttypes", exc_type=ImportError)
    from pyiceberg.catalog.hive import HiveCatalog

    parameters = {"table_type": "ICEBERG", "metadata_location": lake.state("plays").metadata_location}
    storage = types.StorageDescriptor(inputFormat="org.apache.iceberg.mr.hive.HiveIcebergInputFormat")
    store = SimpleNamespace(
        entry=types.Table("plays", "own", sd=storage, parameters=parameters), before_alter=[]
    )

    def alter(dbname, tbl_name, new_tbl, environment_context):
        while store.before_alter:
            store.before_alter.pop()()
        expected = environment_context.properties.get("expected_parameter_value")
        if expected not in (None, store.entry.parameters["metadata_location"]):
            raise types.MetaException("The table has been modified.")
        store.entry = new_tbl

    client = mock.Mock(alter_table_with_environment_context=alter)
    client.get_table = lambda dbname, tbl_name: copy.deepcopy(store.entry)
    client.lock.return_value = types.LockResponse(1, types.LockState.ACQUIRED)
    with mock.patch.object(HiveCatalog, "_create_hive_client", return_value=nullcontext(client)):
        catalog = HiveCatalog("hive", uri="thrift://127.0.0.1:9")
    store.lake = access.Lake("hive", lambda: catalog)
    return store


def test_a_pin_in_hive_keeps_the_entry_and_a_commit_made_without_a_lock(lake, feed, hive):
    def other_writer():
        feed.add(2)
        hive.entry.parameters["metadata_location"] = lake.state("plays").metadata_location

    storage = hive.entry.sd
    hive.before_alter.append(other_writer)
    tag(hive.lake)
    state = hive.lake.load("own.plays")
    assert (state.head, "tag" in state.refs, hive.entry.sd) == (lake.head("plays"), True, storage)


@pytest.mark.parametrize("where", ["table", "catalog"])
def test_hive_with_locks_off_is_left_to_spark(lake, hive, where):
    assert hive.lake.can_commit(lake.state("plays"))
    if where == "table":
        set_properties(lake, {"engine.hive.lock-enabled": "false"})
    else:
        hive.lake.catalog.properties["engine.hive.lock-enabled"] = "false"
    assert not hive.lake.can_commit(lake.state("plays"))
