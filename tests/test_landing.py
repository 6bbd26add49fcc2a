"""What a landing asset writes, and how it is defined."""

import datetime as dt
import json
import re
import time

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, IPSError, landing_asset
from dagster_ips.errors import DefinitionError
from tests.without_java import examples

HOUR = 3600


@pytest.mark.matrix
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


def test_the_manuals_example_lands_a_late_row_and_passes_it_on(lake, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    script = re.sub(r"\b(raw|analytics)\.", f"{lake.namespace}.", *examples("landing.md"))
    names = {}
    exec(script.replace("/data", str(tmp_path)).replace("checkpoints", str(tmp_path)), names)
    for number, event_ts in enumerate(["2026-03-02T10:15:00Z", "2025-12-24T18:00:00Z"]):
        (inbox / f"{number}.json").write_text(
            json.dumps({"account": "ann", "seconds": 30, "event_ts": event_ts})
        )
        lake.run(names["plays"], names["viewing"])
    assert lake.rows("viewing") == [("ann", 60)]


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


class Limit(dg.Config):
    rows: int


def test_the_function_gets_its_context_config_and_resources_and_must_return_a_stream(lake, tmp_path):
    seen = []

    @landing_asset(lake.name("raw"), partition_by="days(ts)", checkpoint=tmp_path, key="events")
    def events(context, spark, config: Limit, topic: dg.ResourceParam[str]):
        seen.append((context and context.asset_key, config.rows, topic))
        return spark.range(config.rows)

    with pytest.raises(IPSError, match="not a streaming DataFrame"):
        lake.run(events, config={"ops": {"events": {"config": {"rows": 3}}}}, resources={"topic": "plays"})
    assert seen == [(dg.AssetKey("events"), 3, "plays")]
    assert events(None, lake.spark, Limit(rows=2), "plays").count() == 2


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"table": "plays"}, None, "not a table's name"),
        ({"partition_by": []}, None, "names no column"),
        ({"partition_by": ["weeks(ts)"]}, None, "not an Iceberg transform"),
        ({"partition_by": ["days(ts)", "day(ts)"]}, None, "one field twice"),
        ({"checkpoint": ""}, None, "checkpoint is not a path"),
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
