"""ExternalWrite: other engines read the ICDC table, and the cursor moves only after they are done."""

import datetime as dt
from collections import Counter

import dagster as dg
import polars as pl
import pyarrow as pa
import pytest

from dagster_ips import Changes, ExternalWrite, IcebergCatalog, IPSError, IPSIOManager
from example_project.late_report.assets import late_events
from example_project.playback.assets import playback
from example_project.playback.feed import PlaybackFeed
from tests.lake import MERGE_ON_READ, QUIET
from tests.without_java import examples, run_without_java

FEED = PlaybackFeed(events_per_day=300)


def plays(*ids):
    return pa.table({"id": list(ids), "day": [dt.date(2025, 1, i) for i in ids]})


def create(lake, table, rows):
    made = lake.access.catalog.create_table(lake.name(table), rows.schema)
    made.append(rows)
    return made


def icdc_table(lake, changes):
    return lake.access.catalog.load_table(changes.table.removeprefix(f"{lake.catalog.name}."))


def test_a_failed_write_is_delivered_again_under_the_same_batch_id(lake):
    source, seen, failing = create(lake, "plays", plays(1, 2)), [], []

    def export(plays: Changes):
        table, days = icdc_table(lake, plays), plays.ranges["day"]
        ids = sorted(table.scan().to_arrow()["id"].to_pylist())
        assert ids == sorted(pl.scan_iceberg(table).collect()["id"])
        assert table.properties["dagster-ips.batch-id"] == plays.batch_id
        seen.append((plays.batch_id, plays.is_full, ids, days.lower.day, days.upper.day))
        if failing:
            raise failing.pop()

    asset = lake.asset("out", ExternalWrite(), export, {"plays": lake.source("plays", range_columns=["day"])})
    lake.run(asset)
    source.refresh().append(plays(9, 5))
    failing.append(OSError("the other system is down"))
    with pytest.raises(OSError, match="is down"):
        lake.run(asset)
    assert lake.run(asset).modes == ["incremental"]
    assert lake.run(asset).modes == ["noop"]

    first, failed, repeated = seen
    assert first[1:] == (True, [1, 2], 1, 2)
    assert failed[1:] == (False, [5, 9], 5, 9)
    assert repeated == failed
    assert first[0] != failed[0]
    assert lake.icdc_tables() == []


@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ], ids=["copy-on-write", "merge-on-read"])
def test_an_engine_that_sees_only_the_table_learns_which_rows_were_removed(lake, properties):
    documented, seen = {}, []
    exec(examples("any-engine.md")[1], documented)

    def export(plays: Changes):
        table = icdc_table(lake, plays)
        seen.append((table.properties["dagster-ips.append-only"], *documented["added_and_removed"](table)))

    lake.create("plays", "id bigint, who string", properties=properties)
    lake.pyiceberg("plays").append(pa.table({"id": [1, 2, 2, 3], "who": ["ann", "bob", "bob", "cy"]}))
    asset = lake.asset("out", ExternalWrite(), export, {"plays": "plays"})
    lake.run(asset)
    lake.sql("UPDATE @plays SET who = 'bo' WHERE id = 2")
    lake.run(asset)
    assert seen[0][0] == "true"
    assert seen[1] == ("false", Counter({(2, "bo"): 2}), Counter({(2, "bob"): 2}))


def test_the_function_may_replace_the_table_that_keeps_its_cursor_but_not_return_rows(lake):
    source = create(lake, "plays", plays(1))
    create(lake, "out", plays(7))

    def copy(plays: Changes):
        rows, out = icdc_table(lake, plays).scan().to_arrow(), lake.pyiceberg("out")
        out.overwrite(rows) if plays.is_full else out.append(rows)

    asset = lake.asset("out", ExternalWrite(), copy, {"plays": "plays"})
    lake.run(asset)
    source.refresh().append(plays(2))
    with pytest.raises(IPSError, match="The cursor did not move"):
        lake.run(lake.asset("out", ExternalWrite(), lambda plays: plays, {"plays": "plays"}))
    assert lake.run(asset).modes == ["incremental"]
    assert sorted(lake.pyiceberg("out").scan().to_arrow()["id"].to_pylist()) == [1, 2]


@pytest.mark.breadth
def test_the_documented_export_runs_with_no_java(tmp_path):
    tables = IcebergCatalog.local(tmp_path / "warehouse").load()
    first = FEED.land(tables)
    export = examples("any-engine.md")[0]
    land = "t = catalog.load().load_table('raw.playback'); t.append(t.scan(limit=5).to_arrow())"
    printed = run_without_java(tmp_path, export, land, export)
    sizes = sorted(pl.read_parquet(file).height for file in (tmp_path / "export").iterdir())
    assert sizes == [5, len(first.events)]
    assert printed.count("Exported events of 2025-01-01") == 2


@pytest.mark.breadth
def test_the_documented_export_leaves_out_the_rows_that_a_delete_rewrote(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The shared session has another catalog of the default name.
    export = examples("any-engine.md")[0].replace('local("warehouse")', 'local("warehouse", name="export")')
    tables = IcebergCatalog.local("warehouse", name="export").load()
    first, *_ = events = FEED.land(tables).events
    exec(export, {})
    source = tables.load_table("raw.playback")
    again = source.scan(row_filter=f"event_id != {first.event_id!r}", limit=5).to_arrow()
    source.delete(f"event_id == {first.event_id!r}")
    source.append(again)
    exec(export, {})
    exported = pl.concat(pl.read_parquet(file)["event_id"] for file in (tmp_path / "export").iterdir())
    assert sorted(exported) == sorted([*(event.event_id for event in events), *again["event_id"].to_pylist()])


@pytest.mark.breadth
def test_the_example_hands_a_batch_to_another_process_and_keeps_the_cursor_if_that_fails(tmp_path):
    catalog, instance = IcebergCatalog.local(tmp_path / "warehouse"), dg.DagsterInstance.ephemeral()
    events = FEED.land(catalog.load(), days=5).events
    report = tmp_path / "report"

    def run():
        return dg.materialize(
            [playback, late_events],
            resources={"ips": IPSIOManager(catalog=catalog)},
            run_config={**QUIET, "ops": {"reports__late_events": {"config": {"folder": str(report)}}}},
            instance=instance,
        )

    report.write_text("a file where the folder should be")
    with pytest.raises(Exception, match="External execution process failed"):
        run()
    report.unlink()
    result = run()

    late = sorted(event.event_id for event in events if event.received_at.date() > event.event_ts.date())
    assert late
    assert sorted(pl.read_csv(report / "*.csv")["event_id"]) == late
    first = min(event.event_ts for event in events).isoformat()
    assert any(f"events from {first}" in entry.user_message for entry in instance.all_logs(result.run_id))

    # A delete rewrites a file, whose other rows must not be reported again.
    catalog.load().load_table("raw.playback").delete(f"event_id == {late[0]!r}")
    run()
    assert sorted(pl.read_csv(report / "*.csv", infer_schema=False)["event_id"]) == sorted(map(str, late))
