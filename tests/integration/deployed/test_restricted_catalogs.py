"""Runs on REST services that allow less than Iceberg's own does."""

import logging

import pytest

from dagster_ips import IcebergCatalog
from tests.integration.deployed import restrictions
from tests.integration.deployed.site import MERGE_ON_READ, Site
from tests.integration.servers.s3 import ACCESS_KEY

NO_KEYS = {"s3.access-key-id": None, "s3.secret-access-key": None}


def assert_follows_changes(site: Site) -> None:
    asset = site.asset()
    site.run(asset)
    site.insert((6, "ann", 1, 60))
    site.sql("DELETE FROM {plays} WHERE id = 4")
    assert site.run(asset) == "incremental"
    site.assert_target_equals()
    assert site.catalog.load().list_tables(site.icdc_namespace) == []


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_service_that_registers_nothing_assigns_locations_and_vends_the_keys(service, site_with, version):
    service.rules += [
        restrictions.no_register_endpoint,
        restrictions.assigned_locations(lambda name: "s3://lake/assigned"),
        restrictions.vended_credentials(lambda location: ACCESS_KEY),
    ]
    site = site_with(NO_KEYS)
    site.create_plays({**MERGE_ON_READ, "format-version": version})
    # Field ids, schema ids and spec ids then all differ from those of a new table.
    site.sql("ALTER TABLE {plays} ADD COLUMN dropped INT")
    site.sql("ALTER TABLE {plays} DROP COLUMN dropped")
    site.sql("ALTER TABLE {plays} ALTER COLUMN account FIRST")
    site.sql("ALTER TABLE {plays} DROP PARTITION FIELD day")

    assert_follows_changes(site)


def test_a_service_that_offers_to_register_but_refuses(service, site_with):
    service.rules.append(restrictions.assigned_locations(lambda name: "s3://lake/assigned"))
    site = site_with()
    site.create_plays()

    assert_follows_changes(site)


def test_keys_that_open_one_table_only_are_reported_with_a_way_out_that_works(service, site_with):
    service.rules += [
        restrictions.assigned_locations(
            lambda name: "s3://source-only" if name == "plays" else "s3://rest-only"
        ),
        restrictions.vended_credentials(lambda location: location.split("/")[2]),
    ]
    site = site_with(NO_KEYS)
    site.create_plays()

    message = site.failure(site.asset())
    assert site.source in message
    assert "header.X-Iceberg-Access-Delegation" in message
    assert not site.catalog.load().table_exists(site.target)

    with_own_keys = site_with({"header.X-Iceberg-Access-Delegation": "none"})
    with_own_keys.namespace = site.namespace
    assert_follows_changes(with_own_keys)


def test_a_read_only_source_is_followed_without_a_pin(service, site_with, site):
    site.create_plays()
    service.rules.append(restrictions.read_only(site.source))
    reader = site_with()
    reader.namespace = site.namespace
    reader.run(reader.asset())
    site.insert((6, "ann", 1, 60))

    assert reader.run(reader.asset()) == "incremental"

    site.assert_target_equals()
    assert site.sql("SELECT name FROM {plays}.refs") == [("main",)]
    warnings = [entry for entry in reader.logs() if entry.level == logging.WARNING]
    assert all(site.source in entry.user_message for entry in warnings)
    assert sorted(entry.run_id for entry in warnings) == sorted(reader.instance.get_run_ids())


def test_spark_seeing_another_catalog_is_reported_before_any_write(site, tmp_path):
    site.create_plays()
    elsewhere = IcebergCatalog.local(tmp_path, name=site.catalog.name)
    tables = elsewhere.load()
    tables.create_namespace(site.namespace)
    rows = site.catalog.load().load_table(site.source).scan().to_arrow()
    tables.create_table(site.source, rows.schema).append(rows)
    confused = Site(elsewhere, site.spark, site.namespace)

    assert "different catalogs" in confused.failure(confused.asset())

    for catalog in (tables, site.catalog.load()):
        assert catalog.list_tables(site.namespace) == [(site.namespace, "plays")]
