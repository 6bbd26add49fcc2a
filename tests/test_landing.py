"""Landing a folder of files: late rows, exactly once, refusals, a set time and cancellation."""

import datetime as dt
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, IPSError, landing_asset
from dagster_ips.batch.landing import run as landing_run
from dagster_ips.batch.landing.secrets import scrub
from dagster_ips.errors import CheckpointError, DefinitionError
from dagster_ips.iceberg import epochs
from tests.test_maintenance import maintain
from tests.without_java import examples

HOUR = 3600
FORGET_THE_METADATA_LOG = "ALTER TABLE @raw SET TBLPROPERTIES ('write.metadata.previous-versions-max' = '1')"


class Inbox:
    """A folder of JSON files, and an asset that lands it in the table `raw`."""

    def __init__(self, lake, folder):
        self.lake, self.folder, self.checkpoint = lake, folder / "inbox", folder / "check [point] 100%"
        self.folder.mkdir()
        self.sent = []

    def send(self, *seconds):
        """One file, with a row for each event time."""
        first = len(self.sent)
        self.sent += seconds or [0]
        lines = [json.dumps({"id": i, "at": self.sent[i]}) for i in range(first, len(self.sent))]
        (self.folder / ".next").write_text("\n".join(lines))
        (self.folder / ".next").rename(self.folder / f"{first}.json")

    def asset(self, table="raw", change=lambda rows: rows, **options):
        def events(spark):
            rows = spark.readStream.schema("id long, at long").json(str(self.folder))
            return change(rows.select("id", F.timestamp_seconds("at").alias("ts")))

        options = {"partition_by": ["hours(ts)"], "checkpoint": self.checkpoint, **options}
        return landing_asset(self.lake.name(table), **options)(events)

    def land(self, **options):
        return self.lake.run(self.asset(**options))

    def adopt(self):
        return self.lake.run(self.asset(), tags={"ips/adopt_checkpoint": self.lake.name("raw")})

    def refusal(self, table="raw", **options):
        """The message of a run that must be refused, and must leave the table as it was."""
        name = self.lake.name(table)
        before = self.lake.access.find(name)
        with pytest.raises(CheckpointError, match=f"^{name}: ") as caught:
            self.land(table=table, **options)
        after = self.lake.access.find(name)
        assert (after and after.metadata_location) == (before and before.metadata_location)
        return str(caught.value)

    def ids(self):
        return sorted(self.lake.pyiceberg("raw").scan(selected_fields=("id",)).to_arrow()["id"].to_pylist())

    def land_and_die_before_the_checkpoint_commit(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(landing_run._Run, "_release", lambda *_: None)
            self.land()
        for file in self.checkpoint.glob(f"commits/*{len(self.sent) - 1}*"):
            file.unlink()


@pytest.fixture
def inbox(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(landing_run, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(landing_run, "TAKEOVER_SECONDS", 0.5)
    yield Inbox(lake, tmp_path)
    assert lake.spark.streams.active == []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def rows_reported(lake):
    records = lake.instance.fetch_materializations(dg.AssetKey([lake.namespace, "raw"]), limit=100).records
    return [r.asset_materialization.metadata["dagster_ips/rows_landed"].value for r in reversed(records)]


def bury_history(lake):
    """A commit by someone else, and then no snapshot but that one."""
    lake.compact("raw")
    table = lake.pyiceberg("raw")
    older = [s.snapshot_id for s in table.snapshots() if s != table.current_snapshot()]
    lake.call("expire_snapshots", "raw", f"snapshot_ids => array({', '.join(map(str, older))})")
    assert len(lake.state("raw").snapshots) == 1


def test_a_batch_over_a_thousand_hours_makes_one_file_for_each(lake, inbox):
    now = int(time.time())
    # Every late hour is in both files, and so in both of the tasks that read them.
    for _ in range(2):
        inbox.send(*[now + HOUR] * 25_000, *(now - back * HOUR for back in range(1, 1000)))
    with (
        lake.setting("spark.sql.shuffle.partitions", "4"),
        lake.setting("spark.sql.files.minPartitionNum", "2"),
    ):
        run = inbox.land()

    summary = lake.state("raw").snapshots[lake.head("raw")].summary
    assert (summary["total-data-files"], summary["total-records"]) == ("1000", "51998")
    assert (run["rows_landed"], run["files_written"], run["partitions_touched"]) == (51_998, 1000, 1000)
    assert (run["rows_late"], run["lateness_median_seconds"]) == (1998, 0)
    assert run["lateness_max_seconds"] == pytest.approx(999 * HOUR, abs=HOUR / 4)
    assert run["lateness_p99_seconds"] == pytest.approx(740 * HOUR, rel=0.01)


def test_no_event_time_is_too_odd_to_land_or_to_pass_on(lake, inbox):
    year = 31_556_952
    inbox.send(None, -62_135_596_800, -1, 198_030 * year, 290_000 * year, -290_000 * year)
    asset = inbox.asset()
    run = lake.run(asset, lake.asset("copy", AppendRows(), lambda rows: rows, {"rows": asset}))

    for table in ("raw", "copy"):
        assert [at for (at,) in lake.sql(f"SELECT unix_seconds(ts) FROM @{table} ORDER BY id").collect()] == (
            inbox.sent
        )
    shown = {key: value.value for key, value in run.events[0].metadata.items()}
    assert (shown["dagster_ips/rows_without_event_time"], shown["dagster_ips/rows_late"]) == (1, 3)
    assert any("Iceberg's hours overflow" in line for line in lake.logs(run))
    assert lake.query("SELECT id FROM @raw WHERE ts > TIMESTAMP '3000-01-01'") == [(3,)]
    with pytest.raises(IPSError, match="an incremental asset owns this table"):
        inbox.land(table="copy")


def test_the_manuals_example_lands_a_late_row_and_passes_it_on(spark):
    names = {}
    exec(examples("streaming.md")[0], names)
    assert names["totals"] == [{"account": "ann", "seconds": 60}]


def test_the_table_follows_the_streams_columns_and_partitioning(lake, inbox):
    inbox.send()
    inbox.land(change=lambda rows: rows.withColumns({"gone": F.lit("x"), "n": F.lit(1)}))
    inbox.send()
    inbox.land(
        change=lambda rows: rows.select(F.lit("y").alias("it's `new`"), F.lit(2**40).alias("n"), "ts", "id"),
        partition_by=["days(ts)"],
        table_properties={"owner's": "${me}"},
    )
    assert lake.query("SELECT id, gone, n, `it's ``new``` FROM @raw") == [
        (0, "x", 1, None),
        (1, None, 2**40, "y"),
    ]
    table = lake.state("raw")
    assert ([part["transform"] for part in table.spec], table.properties["owner's"]) == (["day"], "${me}")
    with pytest.raises(IPSError, match=r"\['n'\] no longer fit"):
        inbox.land(change=lambda rows: rows.withColumn("n", F.lit("text")))


def test_a_lost_checkpoint_is_refused_even_after_expiry_and_a_new_one_can_be_adopted(lake, inbox):
    inbox.send()
    inbox.land()
    lake.compact("raw")
    bury_history(lake)
    lake.sql(FORGET_THE_METADATA_LOG)
    head = lake.head("raw")
    assert (inbox.land()["rows_landed"], lake.head("raw")) == (0, head)
    shutil.rmtree(inbox.checkpoint)
    assert "is lost" in inbox.refusal()
    assert not inbox.checkpoint.exists()

    (inbox.folder / "0.json").unlink()
    inbox.send()
    inbox.adopt()
    inbox.send()
    inbox.land()
    assert inbox.ids() == [0, 1, 2]


def test_the_checkpoint_of_another_table_or_a_dropped_one_is_refused(lake, inbox, tmp_path):
    inbox.send()
    inbox.land()
    assert "belongs to another table" in inbox.refusal("other")

    lake.create("other", "id long, ts timestamp")
    job = inbox.asset()(lake.spark).writeStream.format("iceberg").trigger(availableNow=True)
    job.toTable(f"lake.{lake.name('other')}", checkpointLocation=str(tmp_path / "other")).awaitTermination()
    assert "belongs to another table" in inbox.refusal("other")
    assert inbox.land(table="other", checkpoint=tmp_path / "other")["dagster/row_count"] == 1

    binding = lake.state("raw").properties[epochs.BINDING]
    lake.sql("DROP TABLE @raw")
    lake.create("raw", "id long, ts timestamp", properties={epochs.BINDING: binding})
    assert "that was dropped" in inbox.refusal()


def test_a_checkpoint_and_a_table_that_are_out_of_step_are_refused(lake, inbox, tmp_path):
    inbox.send()
    inbox.land()
    first = lake.head("raw")
    shutil.copytree(inbox.checkpoint, tmp_path / "backup")
    inbox.send()
    inbox.land()

    shutil.rmtree(inbox.checkpoint)
    shutil.copytree(tmp_path / "backup", inbox.checkpoint)
    assert f"roll the table back to snapshot {first}" in inbox.refusal()
    lake.rollback("raw", first)
    inbox.land()
    assert inbox.ids() == [0, 1]

    lake.rollback("raw", first)
    assert "it was rolled back" in inbox.refusal()
    bury_history(lake)
    assert "it was rolled back" in inbox.refusal()
    inbox.send()
    inbox.adopt()
    assert inbox.ids() == [0, 2]

    shutil.rmtree(inbox.checkpoint)
    shutil.copytree(tmp_path / "backup", inbox.checkpoint)
    inbox.adopt()
    assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [0, 1, 2, 2])


def test_a_batch_that_only_the_table_committed_never_lands_twice(lake, inbox):
    inbox.send()
    inbox.land_and_die_before_the_checkpoint_commit()
    bury_history(lake)
    inbox.send()
    inbox.land_and_die_before_the_checkpoint_commit()
    assert inbox.ids() == [0, 1]

    lake.insert("raw", "(-1, NULL)")
    bury_history(lake)
    lake.sql(FORGET_THE_METADATA_LOG)
    assert "no longer shows which batches" in inbox.refusal()


def test_another_writers_rows_are_kept_only_by_adoption_and_a_batch_landed_twice_is_named(lake, inbox):
    lake.create("raw", "id long, ts timestamp", properties={"format-version": 3})
    lake.insert("raw", "(-1, NULL)")
    inbox.send()
    assert "rows from another writer" in inbox.refusal()
    inbox.adopt()
    assert lake.query("SELECT id FROM @raw") == [(-1,), (0,)]

    query, stamp = epochs.read_binding(lake.state("raw")).query, "spark.sql.iceberg.snapshot-property."
    with lake.setting(stamp + epochs.QUERY, query), lake.setting(stamp + epochs.EPOCH, "0"):
        lake.insert("raw", "(0, NULL)")
    twice = lake.head("raw")
    maintain(lake, inbox.asset())
    assert f"delete the rows that {twice} added" in inbox.refusal()
    lake.sql("DELETE FROM @raw WHERE id = 0 AND ts IS NULL")
    inbox.adopt()
    inbox.send()
    inbox.land()
    assert lake.query("SELECT id FROM @raw") == [(-1,), (0,), (1,)]


def test_a_set_time_shorter_than_a_batch_still_lands_it(inbox):
    inbox.send(0, 1)
    run = inbox.land(run_seconds=0.01)
    assert [event.metadata["dagster_ips/rows_landed"].value for event in run.events] == [2, 0]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_rollback_or_replacement_under_a_landing_run_fails_it_and_later_ones(lake, inbox, is_replaced):
    inbox.send()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(inbox.land, run_seconds=120, trigger_seconds=0.1)
        wait_until(lambda: rows_reported(lake) == [1])
        first = lake.head("raw")
        inbox.send()
        wait_until(lambda: rows_reported(lake) == [1, 1])
        if is_replaced:
            lake.sql(
                "REPLACE TABLE @raw USING iceberg PARTITIONED BY (hours(ts)) AS FROM @raw SELECT * LIMIT 0"
            )
        else:
            lake.rollback("raw", first)
        inbox.send()
        cause = "replaced or rolled back" if is_replaced else f"rolled back to snapshot {first}"
        with pytest.raises(CheckpointError, match=f"{cause} while a run was landing"):
            run.result()
    bury_history(lake)
    assert cause in inbox.refusal()
    inbox.send()
    inbox.adopt()
    assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [2, 3] if is_replaced else [0, 2, 3])


def test_of_two_runs_that_start_together_the_first_to_claim_the_table_keeps_it(lake, inbox, monkeypatch):
    def follow(*arguments):
        monkeypatch.setattr(landing_run._Run, "_follow", original)
        inbox.land()
        inbox.send()

    inbox.send()
    original = landing_run._Run._follow
    monkeypatch.setattr(landing_run._Run, "_follow", follow)
    assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [0])
    assert (inbox.land()["rows_landed"], inbox.ids()) == (1, [0, 1])


def test_a_run_reports_each_batch_as_it_lands_and_stops_when_cancelled(lake, inbox):
    def feed_then_cancel():
        wait_until(lambda: rows_reported(lake) == [1])
        inbox.send(0, 1)
        wait_until(lambda: rows_reported(lake) == [1, 2])
        os.kill(os.getpid(), signal.SIGINT)
        return time.monotonic()

    inbox.send()
    with ThreadPoolExecutor() as pool:
        cancelled = pool.submit(feed_then_cancel)
        with pytest.raises(dg.DagsterExecutionInterruptedError):
            inbox.land(run_seconds=120, trigger_seconds=0.1)
    assert time.monotonic() - cancelled.result() < 20
    assert epochs.read_binding(lake.state("raw")).run is None
    assert inbox.ids() == [0, 1, 2]


def test_a_newer_run_takes_over_from_one_that_is_still_landing(lake, inbox):
    inbox.send()
    with ThreadPoolExecutor() as pool:
        older = pool.submit(inbox.land, run_seconds=120, trigger_seconds=3600)
        wait_until(lambda: older.done() or rows_reported(lake) == [1])
        inbox.send()
        assert inbox.land()["rows_landed"] == 1
        assert any("a newer run has taken over" in line for line in lake.logs(older.result(timeout=60)))
    assert inbox.ids() == [0, 1]


def test_a_failed_batch_names_its_cause_without_a_password_and_lands_once_mended(lake, inbox):
    inbox.send()
    refuse = F.raise_error('login refused: password="open sesame"')
    with pytest.raises(IPSError, match=r"login refused: password=\*\*\*"):
        inbox.land(change=lambda rows: rows.where(refuse.isNull()))
    (failed,) = lake.instance.get_run_ids()
    assert "sesame" not in str(lake.instance.all_logs(failed))
    assert (inbox.land()["rows_landed"], inbox.ids()) == (1, [0])


def test_secrets_are_known_by_their_form():
    assert scrub("key 'hunter2' in JAAS config") == "key '***' in JAAS config"
    assert (
        scrub("s3a://id:hunter2@bucket, ssl.key.password -> x") == "s3a://***@bucket, ssl.key.password -> ***"
    )


class Limit(dg.Config):
    rows: int


def test_the_function_gets_its_context_config_and_resources_and_must_return_a_stream(lake, tmp_path):
    seen = []

    @landing_asset(lake.name("raw"), partition_by="days(ts)", checkpoint=tmp_path, key="events")
    def events(context, spark, config: Limit, topic: dg.ResourceParam[str]):
        seen.append((context and context.asset_key, config.rows, topic))
        return spark.range(config.rows)

    with pytest.raises(IPSError, match="no streaming DataFrame"):
        lake.run(events, config={"ops": {"events": {"config": {"rows": 3}}}}, resources={"topic": "plays"})
    assert seen == [(dg.AssetKey("events"), 3, "plays")]
    assert events(None, lake.spark, Limit(rows=2), "plays").count() == 2


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"table": "plays"}, None, "not a table's name"),
        ({"partition_by": []}, None, "names no column"),
        ({"partition_by": ["weeks(ts)"]}, None, "no Iceberg transform"),
        ({"partition_by": ["days(ts)", "day(ts)"]}, None, "one field twice"),
        ({"checkpoint": ""}, None, "checkpoint is no path"),
        ({"checkpoint": dg.EnvVar("CHECKPOINT")}, None, "get_value"),
        ({"run_seconds": 0}, None, "run_seconds is 0"),
        ({"run_seconds": dt.timedelta(1)}, None, "run_seconds is"),
        ({"trigger_seconds": -1}, None, "trigger_seconds is -1"),
        ({"partitions_def": dg.StaticPartitionsDefinition(["a"])}, None, "takes no argument"),
        ({}, lambda session: None, "a parameter `spark`"),
        ({}, lambda spark, *more: None, "called by name"),
        ({}, lambda spark, events: None, r"\['events'\] are not annotated"),
    ],
)
def test_a_bad_definition_fails_at_load(options, function, message):
    given = {"table": "raw.plays", "partition_by": ["days(ts)"], "checkpoint": "checkpoint", **options}
    with pytest.raises(DefinitionError, match=message):
        landing_asset(**given)(function or (lambda spark: None))
