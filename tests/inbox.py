"""A folder of files to land, and ways to watch and disturb its table."""

import json
import time

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import landing_asset
from dagster_ips.errors import CheckpointError
from dagster_ips.landing import run as landing_run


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
