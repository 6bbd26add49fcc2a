"""Our commits to a source in Hive or Glue, beside those of its own writer."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from pyspark.sql import DataFrame

from dagster_ips import AppendRows
from tests import faults
from tests.integration.deployed.site import Site


def copy(plays: DataFrame) -> DataFrame:
    return plays


def entry(site: Site) -> object:
    """What the catalog says of the source, apart from the parameters that follow its metadata."""
    catalog = site.catalog.load()
    if os.environ["IPS_DEPLOYMENT"].startswith("glue"):
        table = catalog.glue.get_table(DatabaseName=site.namespace, Name="plays")["Table"]
        return table.get("Description"), table["StorageDescriptor"]
    with catalog._client as client:
        return catalog._get_hive_table(client, site.namespace, "plays").sd


def test_a_pin_loses_no_commit_that_lands_just_before_it_and_keeps_the_entry(site: Site):
    site.create_plays({"comment": "Every play"})
    site.sql("ALTER TABLE {plays} ALTER COLUMN id COMMENT 'The play'")
    asset, before = site.asset(copy, AppendRows()), entry(site)
    site.run(asset)
    site.insert((6, "ann", 1, 60))

    def insert() -> None:
        site.insert((7, "bob", 1, 70))

    with ExitStack() as armed:
        if "no-locks" in os.environ["IPS_DEPLOYMENT"]:  # Spark makes the pin.
            armed.enter_context(faults.at("staged", insert))
        else:
            armed.enter_context(
                faults.at("staged", lambda: armed.enter_context(faults.at("commit prepared", insert)))
            )
        site.run(asset)

    assert site.sql("SELECT count(*) FROM {plays}") == [(7,)]
    assert site.run(asset) == "incremental"
    site.assert_target_equals("SELECT * FROM {plays}")
    assert site.sql("SELECT count(*) FROM {plays}.refs WHERE type = 'TAG'") == [(2,)]
    assert entry(site) == before


def test_runs_beside_a_busy_writer_lose_none_of_its_commits(site: Site):
    site.create_plays({"commit.retry.num-retries": "20"})
    asset = site.asset(copy, AppendRows())
    site.run(asset)

    with ThreadPoolExecutor(1) as writer:
        inserts = [writer.submit(site.insert, (play, "ann", 1, 1)) for play in range(10, 30)]
        modes = []
        while not inserts[-1].done():
            modes.append(site.run(asset))

    assert [insert.result() for insert in inserts] == [None] * 20
    assert {*modes, site.run(asset)} - {"noop"} == {"incremental"}
    assert site.sql("SELECT id FROM {plays} WHERE id >= 10") == [(play,) for play in range(10, 30)]
    site.assert_target_equals("SELECT * FROM {plays}")
