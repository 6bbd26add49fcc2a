"""Tables as other engines and settings leave them, which Spark must still read and write afterwards."""

import pytest

from dagster_ips import AppendRows, Consumer, MergeRows, Source
from tests.metadata_edits import edited_metadata


def add_presto_statistics(lake, table):
    with edited_metadata(lake, table) as metadata:
        head = {"snapshot-id": metadata["current-snapshot-id"]}
        blob = {"type": "presto-sum-data-size-bytes-v1", **head, "sequence-number": 1, "fields": [1]}
        sizes = {"file-size-in-bytes": 9, "file-footer-size-in-bytes": 4}
        metadata["statistics"] = [{**head, "statistics-path": "stats", **sizes, "blob-metadata": [blob]}]


def test_a_source_and_a_target_with_statistics_from_presto_work(lake):
    lake.create("src", "id int")
    lake.insert("src", "(1)")
    asset = lake.asset("out", AppendRows(), lambda rows: rows, {"rows": "src"})
    lake.run(asset)
    for table in ("src", "out"):
        add_presto_statistics(lake, table)
    lake.insert("src", "(2)")
    assert lake.run(asset)["mode"] == "incremental"
    assert (lake.rows("out"), len(lake.state("out").metadata["statistics"])) == ([(1,), (2,)], 1)


@pytest.mark.parametrize("codec", ["snappy", "zstd", "uncompressed"])
def test_manifests_in_any_codec_are_captured(lake, codec):
    properties = {"write.manifest.compression-codec": codec, "commit.manifest.min-count-to-merge": 1}
    lake.create("src", "id int", properties=properties)
    consumer = Consumer(lake.catalog, "reader", table=lake.name("cursors"))
    lake.insert("src", "(1)")
    consumer.capture(lake.name("src")).commit()
    lake.insert("src", "(2)")
    with consumer.capture(lake.name("src")) as capture:
        assert [tuple(row) for row in lake.spark.table(capture.changes.table).collect()] == [(2,)]


def test_every_snapshot_of_an_icdc_table_is_tagged(lake):
    lake.create("src", "id int")
    lake.insert("src", "(1), (2)")
    consumer = Consumer(lake.catalog, "reader", table=lake.name("cursors"))
    consumer.capture(lake.name("src")).commit()
    lake.sql("DELETE FROM @src WHERE id = 1")
    lake.compact("src")
    lake.insert("src", "(3)")
    with consumer.capture(lake.name("src")) as capture:
        table = lake.access.load(capture.changes.table.split(".", 1)[1])
    assert {snapshot for ref, snapshot in table.refs.items() if ref != "main"} == table.snapshots.keys()


def test_odd_characters_in_table_names_work(lake):
    odd = " a%20b `c`;"
    lake.spark.sql(
        f"CREATE TABLE lake.{lake.namespace}.`{odd.replace('`', '``')}` USING iceberg AS SELECT 1 id"
    )
    source = Source(["a", "b"], table=lake.name(odd))
    asset = lake.asset(f"{odd}out", MergeRows(["id"]), lambda rows: rows, {"rows": source}, key="out")
    lake.run(asset)
    assert lake.pyiceberg(f"{odd}out").scan().to_arrow().to_pylist() == [{"id": 1}]
