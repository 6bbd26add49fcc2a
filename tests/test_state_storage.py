"""State tables lie with their target, live as long as it needs them, and take only their own files along."""

import datetime as dt
import os
from pathlib import Path
from unittest import mock
from urllib.parse import urlparse

import pytest
from pyspark.sql import functions as F

from dagster_ips import ApplyChanges, Audit, Auto, clean
from dagster_ips.batch.state import state_tables
from dagster_ips.iceberg import own_files, placement
from dagster_ips.iceberg.table import TableState
from tests import faults
from tests.breadth import split
from tests.lake import EAGER_UPKEEP
from tests.test_maintenance import maintain

NO_RETENTION = {"history.expire.max-snapshot-age-ms": "1"}
MEANS = "SELECT sha2(email, 256), avg(v) FROM @src GROUP BY email"


def means(rows):
    return rows.groupBy("email").agg(F.avg("v").alias("v")).select(F.sha2("email", 256).alias("who"), "v")


def plain(rows):
    return rows.select(F.sha2("email", 256).alias("who"), F.col("v").cast("double"))


def out(lake, function=means, **options):
    if not lake.access.find(lake.name("src")):
        lake.create("src", "email string, v int")
        lake.insert("src", "('ann@example.com', 1), ('bob@example.com', -1)")
    return lake.asset("out", Auto("incremental"), function, {"rows": "src"}, **options)


def states(lake):
    return [lake.access.load(name) for name in lake.access.tables(f"{lake.manager.icdc_namespace}_state")]


def files_of(lake, table):
    found = lake.spark.sql(f"SELECT file_path FROM {lake.catalog.name}.{table.name}.files").collect()
    return [Path(urlparse(path).path) for (path,) in found]


def cleaned(lake, asset):
    done = clean(lake.defs(asset), asset.key, older_than=dt.timedelta(0))
    assert not done.errors
    return [item.table for item in done.dropped if item.kind == "state table"]


@pytest.mark.breadth
@pytest.mark.parametrize("by", ["upkeep", "job"])
def test_a_rollback_to_a_tagged_compaction_finds_its_cursor_and_its_state(lake, by):
    def send(rows):
        lake.insert("feed", rows)
        assert lake.run(asset)["mode"] == "incremental"

    lake.tune(**(EAGER_UPKEEP if by == "upkeep" else {}))
    lake.create("feed", "id int, lsn int, op string")
    lake.insert("feed", "(1, 10, 'd'), (2, 10, 'c')")
    asset = lake.asset(
        "out",
        ApplyChanges(["id"], sequence_by="lsn", delete_when="op = 'd'"),
        lambda feed: feed,
        {"feed": lake.source("feed", deletes="ignore")},
        table_properties={**NO_RETENTION, "write.metadata.previous-versions-max": "1"},
    )
    lake.run(asset)
    lake.compact("out")
    lake.sql("ALTER TABLE @out CREATE TAG release")
    send("(3, 10, 'd'), (4, 10, 'c')")
    between = states(lake)[0].head
    send("(5, 10, 'd'), (6, 10, 'c')")
    if by == "job":
        maintain(lake, asset)
    else:
        send("(7, 10, 'd')")
    assert between not in states(lake)[0].snapshots

    lake.rollback("out", lake.state("out").refs["release"])
    send("(1, 5, 'u'), (3, 5, 'u')")
    assert lake.query("SELECT id FROM @out") == [(2,), (4,), (6,)]


@pytest.mark.breadth
def test_a_state_table_goes_with_the_last_snapshot_that_names_it_and_takes_its_files(lake, tmp_path):
    paths = {"write.data.path": str(tmp_path / "data"), "write.metadata.path": str(tmp_path / "metadata")}
    properties = {**paths, "write.object-storage.enabled": "true"}
    audits = [Audit("is_positive", expect="v > 0", on_failure="quarantine")]
    lake.run(out(lake, audits=audits, table_properties=properties))
    tables, first = [*states(lake), lake.state("out_quarantine")], lake.head("out")
    assert len(tables) == 3
    for table in tables:
        assert {path.is_relative_to(tmp_path / "data") for path in files_of(lake, table)} == {True}
        assert table.metadata_location.startswith(paths["write.metadata.path"])
        assert table.properties["write.object-storage.enabled"] == "true"

    edited = out(lake, plain)
    lake.run(edited)
    assert cleaned(lake, edited) == []
    lake.rollback("out", first)
    lake.insert("src", "('ann@example.com', 3)")
    assert lake.run(out(lake, audits=audits))["mode"] == "incremental"
    assert lake.rows("out") == lake.query(f"{MEANS} HAVING avg(v) > 0")

    lake.run(edited)
    maintain(lake, edited)
    assert states(lake) == []
    left = {path.name for path in tmp_path.glob(f"*/{placement.FOLDER}/*")}
    assert (left, len(lake.rows("out_quarantine"))) == ({f"{lake.namespace}_out_quarantine"}, 1)
    assert len(lake.rows("out")) == 3


@pytest.mark.parametrize("stored_by", split(["today", "0.2.0"]))
def test_upkeep_drops_an_unused_state_table(lake, stored_by):
    lake.tune(**EAGER_UPKEEP)
    lake.run(out(lake, table_properties=NO_RETENTION))
    (state,) = states(lake)
    if stored_by == "0.2.0":
        lake.spark.sql(f"ALTER TABLE lake.{state.name} UNSET TBLPROPERTIES ('{state_tables.TARGET_UUID}')")
    folder, own = (Path(urlparse(table.location).path) for table in (lake.state("out"), state))
    assert own.is_relative_to(folder.parent)
    for _ in range(3):
        lake.insert("src", "('cy@example.com', 1)")
        lake.run(out(lake, plain))
    assert states(lake) == [] and not own.exists()


def test_the_state_of_a_renamed_target_is_not_taken_for_that_of_a_new_one_of_its_old_name(lake):
    lake.run(out(lake))
    lake.access.catalog.rename_table(lake.name("out"), lake.name("renamed"))
    successor = out(lake, plain)
    lake.run(successor)
    maintain(lake, successor)
    assert (cleaned(lake, successor), len(states(lake))) == ([], 1)


def test_a_drop_deletes_no_file_of_a_source_and_can_be_repeated(lake):
    asset = out(lake)
    lake.run(asset)
    (state,) = states(lake)
    own, theirs = files_of(lake, state), lake.data_files("src")
    with (
        lake.access.catalog.load_table(state.name).transaction() as commit,
        commit.update_snapshot().fast_append() as append,
    ):
        for task in lake.pyiceberg("src").scan().plan_files():
            append.append_data_file(task.file)
    copy = f"{lake.manager.icdc_namespace}_state.my_copy"
    marks = {key: state.properties[key] for key in (state_tables.STATE_OF, state_tables.OWNER)}
    lake.access.catalog.create_table(copy, lake.pyiceberg("src").schema(), properties=marks)
    lake.sql("DROP TABLE @out")

    killed = mock.patch("pyiceberg.catalog.sql.SqlCatalog.drop_table", side_effect=faults.Crash)
    with killed, pytest.raises(faults.Crash):
        cleaned(lake, asset)
    assert cleaned(lake, asset) == [state.name]

    assert [table.name for table in states(lake)] == [copy]
    assert ({path.exists() for path in own}, {path.exists() for path in theirs}) == ({False}, {True})
    assert len(lake.rows("src")) == 2


@pytest.mark.breadth
def test_an_older_state_table_moves_to_a_targets_own_location_where_orphan_removal_spares_it(lake, tmp_path):
    lake.sql(f"CREATE TABLE @out (who string, v double) USING iceberg LOCATION '{tmp_path}'")
    asset = out(lake)
    with (  # As release 0.2.0 stored it.
        mock.patch.object(placement, "location", return_value=None),
        mock.patch.object(placement, "properties", return_value={}),
    ):
        lake.run(asset)
    for value in (3, 5):
        lake.insert("src", f"('ann@example.com', {value})")
        assert lake.run(asset)["mode"] == "incremental"
        data = [path for path in files_of(lake, states(lake)[0]) if "deletes" not in path.name]
        assert {path.is_relative_to(tmp_path) for path in data} == {True}
        (orphan := tmp_path / "data" / "orphan.parquet").touch()
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        lake.call("remove_orphan_files", "out")
        assert not orphan.exists()
    assert lake.rows("out") == lake.query(MEANS)


def target_at(location, **properties):
    metadata = {"location": location, "table-uuid": "u-1", "format-version": 3, "properties": properties}
    return TableState("shop.users", "", metadata, None)


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("s3://lake/shop.db/users", "s3://lake/shop.db/_ips_state/s"),
        ("s3://lake/shop/users-0a1b/", "s3://lake/shop/_ips_state/s"),
        ("s3://vault/users", "s3://vault/users/_ips_state/s"),
        ("s3://lake/n-1/u-1", None),
        ("s3://0a1b--table-s3", None),
    ],
)
def test_a_new_state_table_lies_with_its_target(location, expected):
    assert placement.location(target_at(location), "s") == expected


def test_a_new_state_table_is_encrypted_like_its_target_and_gets_no_credential():
    shared = {"encryption.key-id": "k", "s3.sse.type": "kms", "write.metadata.metrics.column.a": "none"}
    others = {"s3.secret-access-key": "x", "write.metadata.metrics.column.b": "none"}
    target = target_at("s3://vault/users", **shared, **others)
    assert placement.properties(target, "s", ["a"], None) == {**shared, "format-version": "3"}


@pytest.mark.parametrize("path", ["/w/raw/users_2/f", "/w/raw/plays/users", "/w/users/../plays/f"])
def test_a_file_outside_the_folder_that_is_named_for_a_table_is_not_its_own(path):
    assert own_files._own_folders(target_at("/w"), path) == []
