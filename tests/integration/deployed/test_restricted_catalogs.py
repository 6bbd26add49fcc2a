"""Runs on REST services that allow less than Iceberg's own does."""

import logging

import pytest

from dagster_ips import Auto, Changes, IcebergCatalog
from tests.integration.deployed import restrictions
from tests.integration.deployed.site import MERGE_ON_READ, Site, seconds_by_account
from tests.integration.servers.s3 import ACCESS_KEY

NO_KEYS = {"s3.access-key-id": None, "s3.secret-access-key": None}


def by_name(plays: Changes):
    """Asks for a shared ICDC table."""
    assert plays.rows.sparkSession.table(plays.table).collect()
    return seconds_by_account(plays.rows)


def assert_follows_changes(site: Site, function=by_name, strategy=None) -> None:
    asset = site.asset(function, strategy)
    site.run(asset)
    site.insert((6, "ann", 1, 60))
    site.sql("DELETE FROM {plays} WHERE id = 4")
    assert site.run(asset) == "incremental"
    site.assert_target_equals()
    catalog = site.catalog.load()
    assert catalog.namespace_exists(site.icdc_namespace) == (function is by_name)
    assert function is not by_name or catalog.list_tables(site.icdc_namespace) == []


def not_ok(site: Site) -> dict[str, str]:
    found = site.diagnose(site.asset())
    assert site.catalog.load().list_tables(site.namespace) == [(site.namespace, "plays")]
    return {check: each.result for check, each in found.items() if each.result != "ok"}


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


def test_keys_that_open_one_table_only_suffice_for_dataframes_and_not_for_a_shared_table(service, site_with):
    service.rules += [
        restrictions.assigned_locations(
            lambda name: "s3://source-only" if name == "plays" else "s3://rest-only"
        ),
        restrictions.vended_credentials(lambda location: location.split("/")[2]),
    ]
    site = site_with(NO_KEYS)
    site.create_plays()

    message = site.failure(site.asset(by_name))
    assert site.source in message
    assert "header.X-Iceberg-Access-Delegation" in message
    assert not site.catalog.load().table_exists(site.target)

    with_own_keys = site_with({"header.X-Iceberg-Access-Delegation": "client-managed"})
    with_own_keys.create_plays()
    assert_follows_changes(with_own_keys)

    site = site_with(NO_KEYS)
    site.create_plays(MERGE_ON_READ)
    assert_follows_changes(site, seconds_by_account, Auto("incremental"))


def test_a_service_like_s3_tables_gets_no_icdc_table_no_pin_and_no_purge(service, site_with):
    service.rules += [
        restrictions.no_stage_create,
        restrictions.no_register_endpoint,
        restrictions.no_drop_without_purge,
        restrictions.assigned_locations(lambda name: "s3://imitation--table-s3"),
    ]
    site = site_with()
    site.create_plays(MERGE_ON_READ)
    assert not_ok(site) == {"tags": "warning", "shared ICDC table": "warning"}
    service.requests.clear()

    assert_follows_changes(site, seconds_by_account)

    assert (
        site.sql("SELECT name FROM {plays}.refs") == site.sql("SELECT name FROM {target}.refs") == [("main",)]
    )
    assert any("stops S3 Tables from expiring" in entry.user_message for entry in site.logs())
    site.insert((7, "ann", 1, 70))
    assert "Read the change as DataFrames" in site.failure(site.asset(by_name))
    assert [request.path for request in service.requests if request.method == "DELETE"] == []


def test_a_service_like_lakekeeper_registers_a_shared_table(service, site_with, s3):
    service.rules.append(restrictions.unique_uuids(s3.read))
    site = site_with()
    site.create_plays()

    assert_follows_changes(site)

    assert any(request.path.endswith("/register") for request in service.requests)


@pytest.mark.parametrize("is_nessie", [True, False])
def test_a_service_without_branches_is_refused_as_a_target_with_the_cause(service, site_with, is_nessie):
    service.rules += [
        restrictions.no_refs,
        restrictions.overrides({"nessie.is-nessie-catalog": str(is_nessie)}),
    ]
    site = site_with()
    site.create_plays()
    assert not_ok(site) == {"branches": "failed", "tags": "warning"}

    message = site.failure(site.asset())

    assert ("tables in Nessie have no branches" if is_nessie else "supports branches") in message
    assert site.catalog.load().table_exists(site.target) != is_nessie


def test_the_doctor_notices_commits_that_are_not_conditional(service, site_with):
    service.rules.append(restrictions.no_requirements)
    site = site_with()
    site.create_plays()
    assert not_ok(site) == {"conditional commit": "failed"}


def test_a_service_that_imposes_loading_only_refs_hides_no_history(service, site_with):
    service.rules.append(restrictions.overrides({"snapshot-loading-mode": "refs"}))
    site = site_with()
    site.create_plays()
    site.pin = False

    assert_follows_changes(site, seconds_by_account)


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
