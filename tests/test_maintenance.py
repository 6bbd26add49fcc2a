"""The maintenance job makes files fewer and history shorter, and disturbs no run, cursor or consumer."""

from unittest import mock

import dagster as dg
import pytest

from dagster_ips import (
    Auto,
    ExternalWrite,
    IPSError,
    MergeAggregates,
    MergeRows,
    build_maintenance_job,
    iceberg_source,
    landing_asset,
)
from dagster_ips.iceberg import retention
from dagster_ips.spark.procedures import Procedures
from tests import faults
from tests.lake import QUIET

LATEST = "SELECT id, max(v) FROM @src GROUP BY id"


def maintain(lake, *targets, **options):
    job = build_maintenance_job(targets, **{"keep_snapshots_days": 0, **options})
    result = job.execute_in_process(QUIET, instance=lake.instance, resources={"ips": lake.manager})
    observed = (
        event.event_specific_data.asset_observation for event in result.get_asset_observation_events()
    )
    return [{key.partition("/")[2]: count.value for key, count in each.metadata.items()} for each in observed]


@pytest.fixture
def latest(lake):
    lake.create("src", "id int, v int")
    lake.insert("src", ", ".join(f"({id_}, 0)" for id_ in range(30)))
    asset = lake.asset("latest", MergeRows(["id"], latest_by="v"), lambda rows: rows, {"rows": "src"})
    lake.run(asset)
    return asset


def update(lake, latest, ids):
    for id_ in ids:
        lake.insert("src", f"({id_}, 1)")
        lake.run(latest)


def test_files_are_merged_and_only_snapshots_that_every_consumer_has_read_expire(lake, latest):
    def count(rows):
        return rows.groupBy("v").count()

    counts = lake.asset("counts", MergeAggregates(["v"], sum=["count"]), count, {"rows": latest})
    update(lake, latest, [0])
    lake.run(counts)
    update(lake, latest, range(1, 5))
    source = lake.state("src").metadata_location

    (done,) = maintain(lake, latest, keep_snapshots_days=1, small_file_mb=0.0001)
    assert done == {"data_files_compacted": 0, "delete_files_compacted": 5, "snapshots_expired": 0}
    (done,) = maintain(lake, latest)
    # The pin is at the fourth snapshot, as a table starts with an empty one. Four batches of two snapshots
    # and two compactions follow it.
    assert done == {"data_files_compacted": 6, "delete_files_compacted": 0, "snapshots_expired": 3}
    assert len(lake.state("latest").snapshots) == 11
    assert (lake.rows("latest"), len(lake.data_files("latest"))) == (lake.query(LATEST), 1)
    assert lake.state("src").metadata_location == source

    assert lake.run(latest, counts).modes == ["noop", "incremental"]
    assert lake.rows("counts") == [(0, 25), (1, 5)]
    maintain(lake, lake.name("latest"))
    assert len(lake.state("latest").snapshots) == 3
    assert lake.run(latest, counts).modes == ["noop", "noop"]


def test_the_snapshots_that_an_unpinned_consumer_has_yet_to_read_stay(lake, latest):
    source = lake.source("latest", pin=False)
    counts = lake.asset(
        "counts", Auto("incremental"), lambda rows: rows.groupBy("v").count(), {"rows": source}
    )
    lake.run(counts)
    update(lake, latest, [0])
    assert maintain(lake, latest)[0]["snapshots_expired"] == 1  # The empty one that a table starts with.
    assert lake.run(counts)["mode"] == "incremental"
    assert lake.rows("counts") == [(0, 29), (1, 1)]


@pytest.mark.breadth
def test_a_longer_retention_of_the_table_holds_and_one_that_the_job_recorded_does_not(lake, latest):
    update(lake, latest, [0])
    age = "'history.expire.max-snapshot-age-ms'"
    lake.sql(f"ALTER TABLE @latest SET TBLPROPERTIES ({age} = '{30 * 86_400_000}')")
    assert maintain(lake, latest)[0]["snapshots_expired"] == 0

    lake.sql(f"ALTER TABLE @latest UNSET TBLPROPERTIES ({age})")
    assert maintain(lake, latest, keep_snapshots_days=14)[0]["snapshots_expired"] == 0
    assert retention.max_age_ms(lake.state("latest")) == 14 * 86_400_000
    assert maintain(lake, latest)[0]["snapshots_expired"] == 3

    update(lake, latest, [1])
    lake.sql("ALTER TABLE @latest CREATE OR REPLACE BRANCH main WITH SNAPSHOT RETENTION 30 DAYS")
    assert maintain(lake, latest)[0]["snapshots_expired"] == 0


def test_a_table_that_is_mostly_deleted_rows_is_rewritten_once(lake, latest):
    lake.insert("src", ", ".join(f"({id_}, 1)" for id_ in range(20)))
    lake.run(latest)
    rewritten = [maintain(lake, latest)[0]["data_files_compacted"] > 0 for _ in range(2)]
    totals = lake.state("latest").snapshots[lake.head("latest")].summary
    assert (rewritten, totals["total-records"], totals["total-position-deletes"]) == (
        [True, False],
        "30",
        "0",
    )
    assert lake.rows("latest") == lake.query(LATEST)


@pytest.mark.breadth
def test_a_run_and_the_job_each_get_through_when_the_other_overtakes_it(lake, latest):
    update(lake, latest, range(4))
    lake.insert("src", "(4, 1)")
    with faults.at("pinned", lambda: maintain(lake, latest)):
        run = lake.run(latest)
    assert any("planned again" in line for line in lake.logs(run))
    assert (run["mode"], lake.rows("latest")) == ("incremental", lake.query(LATEST))

    def overtaken(self, table, options, where):
        patch.stop()
        # Iceberg's own compaction, with a batch between its reading and its commit.
        name = f"{lake.catalog.name}.{table.name}"
        java = lake.spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(
            lake.spark._jsparkSession, name
        )
        rewrite = java.newRewrite().validateFromSnapshot(table.head)
        for task in java.newScan().planFiles().iterator():
            rewrite.deleteFile(task.file())
        update(lake, latest, [5])
        rewrite.commit()

    patch = mock.patch.object(Procedures, "rewrite_data_files", overtaken)
    patch.start()
    maintain(lake, latest)
    assert lake.rows("latest") == lake.query(LATEST)


def test_a_table_that_no_incremental_asset_writes_is_refused(lake, latest):
    source = lake.state("src").metadata_location
    with pytest.raises(IPSError, match="src: no incremental or landing asset writes this table"):
        maintain(lake, lake.name("src"))
    with pytest.raises(IPSError, match="latset: no such table"):
        maintain(lake, lake.name("latset"))
    assert lake.state("src").metadata_location == source

    lake.rollback("latest", lake.state("latest").snapshots[lake.head("latest")].parent)
    with pytest.raises(IPSError, match=r"latest: it has no cursor.*run its asset first"):
        maintain(lake, latest)

    external = lake.asset("out", ExternalWrite(), lambda rows: None, {"rows": "src"})
    for target in (iceberg_source("raw.plays"), external, dg.asset(name="plain")(lambda: None)):
        with pytest.raises(IPSError, match="not an incremental or landing asset that writes"):
            build_maintenance_job([target])


def test_a_landed_table_is_compacted_and_its_stream_carries_on(lake, tmp_path):
    def stream(spark):
        return spark.readStream.schema("id int, day int").option("maxFilesPerTrigger", 1).csv(str(inbox))

    inbox = tmp_path / "inbox"
    inbox.mkdir()
    landed = landing_asset(lake.name("landed"), partition_by=["day"], checkpoint=tmp_path / "checkpoint")(
        stream
    )
    for ids in (range(5), [5]):
        for id_ in ids:
            (inbox / f"{id_}.csv").write_text(f"{id_},1")
        lake.run(landed)
        maintain(lake, landed)
    assert (lake.rows("landed"), len(lake.data_files("landed"))) == ([(id_, 1) for id_ in range(6)], 2)
    assert len(lake.state("landed").snapshots) == 1
