"""Runs keep their own tables fit, and disturb no row, source, cursor or consumer."""

import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock
from urllib.parse import urlparse

import dagster as dg
import pytest

from dagster_ips import (
    AppendRows,
    Auto,
    IPSIOManager,
    MergeAggregates,
    MergeRows,
    build_maintenance_job,
    landing_asset,
    status,
)
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import compaction, retention
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.procedures import Procedures
from tests import faults
from tests.deployment import Deployment
from tests.lake import EAGER_UPKEEP, QUIET

LATEST = "SELECT id, d, max(v) FROM @src GROUP BY id, d"
NO_RETENTION = {"history.expire.max-snapshot-age-ms": "1"}


def latest(lake, properties=None, **options):
    lake.create("src", "id int, d date, v int")
    lake.sql("INSERT INTO @src SELECT id, DATE '2026-01-01' + int(id % 2), 0 FROM range(20)")
    strategy, options = MergeRows(["id", "d"], latest_by="v"), {"partition_by": ["d"], **options}
    asset = lake.asset(
        "latest", strategy, lambda rows: rows, {"rows": "src"}, table_properties=properties, **options
    )
    lake.run(asset)
    return asset


def update(lake, ids, *assets):
    """One run for each id, which is even and so lies in the first day."""
    for id_ in ids:
        lake.insert("src", f"({id_}, DATE '2026-01-01', 1)")
        run = lake.run(*assets)
        assert set(run.modes) == {"incremental"}
    return run


def counts_of(lake, source):
    def count(rows):
        return rows.groupBy("v").count()

    return lake.asset("counts", MergeAggregates(["v"], sum=["count"]), count, {"rows": source})


def operations(lake, table):
    state = lake.state(table)
    return [snapshot.operation for snapshot in state.ancestors(state.head)]


@pytest.mark.breadth
def test_a_run_compacts_only_the_partition_that_needs_it_and_its_consumer_reads_none_of_that(lake):
    lake.tune(upkeep_files=3)
    asset = latest(lake)
    update(lake, [0, 2], asset)
    counts, untouched = counts_of(lake, asset), lake.data_files("latest", "id % 2 = 1")
    lake.run(counts)
    assert "replace" not in operations(lake, "latest")

    run = update(lake, [100], asset)

    assert run["upkeep"] == f"{lake.name('latest')}: compacted 3 data files and 2 delete files"
    assert operations(lake, "latest")[:2] == ["append", "replace"]
    assert lake.rows("latest") == lake.query(LATEST)
    assert run["dagster/row_count"] == 21  # The deletes of the files that are gone count no more.
    assert lake.data_files("latest", "id % 2 = 1") == untouched
    with lake.without(lake.data_files("latest", "id < 100")):
        assert lake.run(counts)["rows/rows_read"] == 1
    assert lake.rows("counts") == [(0, 18), (1, 3)]
    assert set(operations(lake, "src")) == {"append"} and len(lake.data_files("src")) == 4


def test_a_partition_that_is_half_way_to_being_due_is_compacted_along_with_one_that_is(lake):
    lake.create("src", "id int, d date")
    asset = lake.asset("copy", AppendRows(), lambda rows: rows, {"rows": "src"}, partition_by=["d"])
    lake.tune(upkeep_files=4)
    for id_, days in enumerate([(1, 11, 21), (1, 11), (1,), (1,), (31,)]):
        lake.insert("src", ", ".join(f"({id_}, DATE '2026-01-{day:02}')" for day in days))
        run = lake.run(asset)

    assert run["upkeep"] == f"{lake.name('copy')}: compacted 6 data files and 0 delete files"
    assert len(lake.data_files("copy")) == 4
    assert lake.rows("copy") == lake.rows("src")


@pytest.mark.parametrize("version", [2, 3])
def test_a_partition_that_is_half_deleted_rows_is_rewritten_once(lake, version):
    lake.tune(upkeep_deleted_rows=10, upkeep_snapshots=1)
    asset = latest(lake, {"format-version": str(version)})
    lake.sql("INSERT INTO @src SELECT id * 2, DATE '2026-01-01', -1 + 2 FROM range(10)")
    lake.run(asset)
    update(lake, [100], asset)
    run = update(lake, [102], asset)

    totals = lake.state("latest").snapshots[lake.head("latest")].summary
    assert (totals["total-records"], totals["total-position-deletes"]) == ("22", "0")
    assert "compacted" not in str(run.events[-1].metadata.get("dagster_ips/upkeep"))
    assert lake.rows("latest") == lake.query(LATEST)


@pytest.mark.breadth
def test_files_snapshots_and_metadata_stay_few_in_a_target_and_its_state_table(lake):
    lake.tune(**EAGER_UPKEEP)
    lake.create("src", "id int, v int")
    lake.insert("src", "(0, 0), (1, 0)")
    properties = {**NO_RETENTION, "write.metadata.previous-versions-max": "4"}
    asset = lake.asset(
        "means",
        Auto("incremental"),
        lambda rows: rows.groupBy("id").avg("v"),
        {"rows": "src"},
        table_properties=properties,
    )
    lake.run(asset)
    (state,) = status(lake.defs(asset))[0].state_tables
    for value in range(1, 6):
        lake.insert("src", f"({value % 2}, {value}), ({value + 1}, 0)")
        assert lake.run(asset)["mode"] == "incremental"

    assert lake.rows("means") == lake.query("SELECT id, avg(v) FROM @src GROUP BY id")
    for table in (lake.state("means"), lake.access.load(state)):
        assert table.total(table.head, "total-data-files") <= 3
        assert table.total(table.head, "total-delete-files") <= 3
        assert len(table.snapshots) <= 5
    target = lake.state("means")
    assert target.properties["write.metadata.previous-versions-max"] == "4"
    assert len(list(Path(urlparse(target.metadata_folder).path).glob("*.metadata.json"))) <= 8
    assert len(lake.state("src").snapshots) == 6 and "write.metadata" not in str(lake.state("src").properties)


@pytest.mark.breadth
@pytest.mark.parametrize("pin", [True, False])
def test_no_snapshot_that_a_consumer_needs_expires(lake, pin):
    lake.tune(upkeep_snapshots=1)
    asset = latest(lake, NO_RETENTION)
    counts = counts_of(lake, lake.source("latest", pin=pin))
    lake.run(asset, counts)
    first, cursor = (
        min(lake.state("latest").snapshots.values(), key=lambda s: s.sequence_number),
        lake.head("latest"),
    )

    # A pin protects a consumer from anywhere. Without one, it must be defined in the run's process.
    with mock.patch("dagster_ips.assets.io_manager.known_definitions", list) if pin else nullcontext():
        update(lake, [0, 2, 4], asset)

    assert cursor in lake.state("latest").snapshots and first.id not in lake.state("latest").snapshots
    assert lake.run(counts)["mode"] == "incremental"
    assert lake.rows("counts") == [(0, 17), (1, 3)]


def test_history_expires_by_default_only_in_a_table_of_ours_and_not_before_the_job_would(lake):
    lake.tune(upkeep_snapshots=1)
    asset = latest(lake)
    job = build_maintenance_job([asset], keep_snapshots_days=30)
    with mock.patch.object(retention, "DEFAULT_MAX_AGE_MS", 1):
        assert "expired 1 snapshots" in update(lake, [0], asset)["upkeep"]
        kept = lake.state("latest").snapshots.keys()

        lake.sql("ALTER TABLE @latest UNSET TBLPROPERTIES ('dagster-ips.upkeep')")
        update(lake, [2], asset)
        lake.sql("ALTER TABLE @latest SET TBLPROPERTIES ('dagster-ips.upkeep' = 'true')")
        job.execute_in_process(QUIET, instance=lake.instance, resources={"ips": lake.manager})
        update(lake, [4], asset)

    assert kept <= lake.state("latest").snapshots.keys()


def test_upkeep_sets_nothing_that_deletes_on_a_table_that_we_did_not_create(lake):
    lake.tune(**EAGER_UPKEEP)
    lake.create("latest", "id int, d date, v int", properties={"write.metadata.previous-versions-max": 2})
    update(lake, [0], latest(lake))
    properties = lake.state("latest").properties
    assert "commit.manifest.min-count-to-merge" in properties
    assert "write.metadata.delete-after-commit.enabled" not in properties


def test_the_sensor_launches_no_run_for_a_compaction_that_a_batch_is_about_to_follow(lake):
    lake.tune(upkeep_files=2)
    asset, ticks = latest(lake), []
    counts = counts_of(lake, asset)
    update(lake, [0], asset)
    lake.run(counts)
    deployment = Deployment(lake, asset, counts)
    lake.insert("src", "(2, DATE '2026-01-01', 1)")
    with faults.at("upkeep step done", lambda: ticks.append(deployment.tick())):
        assert deployment.launch(dg.RunRequest(asset_selection=[asset.key])).success
    assert ticks[0].run_requests == [] and "waiting for" in ticks[0].skip_message
    assert [request.asset_selection for request in deployment.tick().run_requests] == [[counts.key]]


@pytest.mark.parametrize("switch", ["manager", "false", "of"])
def test_upkeep_can_be_switched_off(lake, switch):
    lake.tune(**EAGER_UPKEEP)
    asset = latest(lake, NO_RETENTION)
    if switch == "manager":
        lake.manager = IPSIOManager(catalog=lake.catalog, tuning=EAGER_UPKEEP, upkeep=False)
    else:
        lake.sql(f"ALTER TABLE @latest SET TBLPROPERTIES ('dagster-ips.upkeep' = '{switch}')")
    run = update(lake, [0, 2], asset)
    assert "replace" not in operations(lake, "latest") and len(lake.state("latest").snapshots) == 6
    assert any("is 'of'. Set it to true or false" in line for line in lake.logs(run)) == (switch == "of")


@pytest.mark.parametrize("age", ["-1", "7d"])
def test_a_retention_that_is_no_count_expires_nothing_and_stops_no_compaction(lake, age):
    lake.tune(**EAGER_UPKEEP)
    asset = latest(lake, {"history.expire.max-snapshot-age-ms": age})
    first = set(lake.state("latest").snapshots)
    run = update(lake, [0, 2], asset)
    assert first <= lake.state("latest").snapshots.keys() and "replace" in operations(lake, "latest")
    assert any(f"is {age!r}, so no snapshot expires" in line for line in lake.logs(run))


@pytest.mark.parametrize("key", ["dagster-ips.upkeep", "dagster_ips.upkeep", "Dagster_IPS/upkeep", "upkeep"])
def test_a_misspelt_switch_fails_at_load(lake, key):
    with pytest.raises(DefinitionError, match=r"dagster-ips\.upkeep is 'off'|Name it dagster-ips\.upkeep"):
        lake.asset(
            "t",
            AppendRows(),
            lambda rows: rows,
            {"rows": "src"},
            table_properties={key: "off"},
        )


def test_upkeep_that_fails_or_is_killed_costs_no_row(lake):
    lake.tune(upkeep_files=2)
    asset = latest(lake)
    update(lake, [0], asset)
    with mock.patch.object(Procedures, "rewrite_data_files", side_effect=OSError("disk is full")):
        run = update(lake, [2], asset)
    assert any("its upkeep failed" in line and "disk is full" in line for line in lake.logs(run))

    with faults.killed_at("upkeep step done"), pytest.raises(faults.Crash):
        update(lake, [4], asset)
    assert operations(lake, "latest")[0] == "replace"
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("latest") == lake.query(LATEST)


def test_a_landing_run_compacts_what_it_has_landed_and_its_stream_carries_on(lake, tmp_path):
    def stream(spark):
        return spark.readStream.schema("id int, day string").option("maxFilesPerTrigger", 1).csv(str(inbox))

    lake.tune(**EAGER_UPKEEP)
    (inbox := tmp_path / "inbox").mkdir()
    landed = landing_asset(
        lake.name("landed"),
        partition_by=["day"],
        checkpoint=tmp_path / "checkpoint",
        table_properties=NO_RETENTION,
    )(stream)
    for ids in (range(3), [3]):
        for id_ in ids:
            (inbox / f"{id_}.csv").write_text(f"{id_},it's")
        lake.run(landed)
    assert lake.rows("landed") == [(id_, "it's") for id_ in range(4)]
    assert (len(lake.data_files("landed")), len(lake.state("landed").snapshots)) == (1, 2)


def test_small_files_are_merged_only_with_their_like_and_many_manifests_are_noticed(lake):
    lake.create("t", "text string")
    lake.sql("INSERT INTO @t SELECT sha2(string(id), 512) FROM range(8000)")
    for value in "ab":
        lake.insert("t", f"('{value}')")
    manifests = Manifests(lake.state("t"))
    sizes = [list(compaction.find_compaction(manifests, n, 0).small_data_files) for n in (2, 3, 4)]
    assert sizes == [[256 << 10], [2 << 20], []]
    assert not compaction.has_many_manifests(manifests)
    with mock.patch.object(compaction, "_MAX_SMALL_MANIFESTS", 2):
        assert compaction.has_many_manifests(manifests)
    assert Procedures(lake.spark, lake.catalog.name).rewrite_manifests(manifests.table) == 3


DAY = 86_400_000


@pytest.mark.parametrize(
    ("properties", "refs", "needed", "expired"),
    [
        ({}, {}, [], [1, 2, 3]),  # The fourth was the head five days ago.
        ({}, {}, [2], [1]),
        ({"history.expire.max-snapshot-age-ms": str(7 * DAY)}, {}, [], [1]),
        ({"history.expire.min-snapshots-to-keep": "7"}, {}, [], [1, 2]),
        ({"gc.enabled": "false"}, {}, [], []),
        ({}, {"release": {"type": "tag", "snapshot-id": 2}}, [], [1, 3]),
        ({}, {"ips-pin:t:o:s:2": {"type": "tag", "snapshot-id": 2}}, [], [1]),
        ({}, {"main": {"type": "branch", "snapshot-id": 9, "max-snapshot-age-ms": 8 * DAY}}, [], [1]),
        ({}, {"main": {"type": "branch", "snapshot-id": 9, "max-snapshot-age-ms": DAY}}, [2], []),
    ],
)
def test_expiry_goes_by_the_tables_own_retention(properties, refs, needed, expired):
    now = int(time.time() * 1000)
    daily = [
        {"snapshot-id": n, "parent-snapshot-id": n - 1, "timestamp-ms": now - (9 - n) * DAY - DAY // 2}
        for n in range(1, 10)
    ]
    metadata = {"snapshots": daily, "snapshot-log": daily, "current-snapshot-id": 9}
    table = TableState("a.t", "", {**metadata, "properties": properties, "refs": refs}, None)
    assert [snapshot.id for snapshot in retention.expirable(table, needed)] == expired
