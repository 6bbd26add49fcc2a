"""Sources in a catalog other than the target's, which may be read-only."""

import datetime as dt
import uuid
from pathlib import Path

import dagster as dg
import pytest
from pyspark.sql import DataFrame

from dagster_ips import (
    AppendRows,
    Auto,
    Changes,
    ExternalWrite,
    IcebergCatalog,
    IPSIOManager,
    build_ips_sensor,
    clean,
    explain,
    iceberg_source,
    status,
    verify,
)
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg import refs
from tests.lake import MERGE_ON_READ, Lake


@pytest.fixture
def theirs(lake, tmp_path):
    """Another team's lake, with the same namespace and a table `src`."""
    catalog = IcebergCatalog.local(tmp_path, name=f"theirs_{uuid.uuid4().hex[:8]}")
    other = Lake(lake.spark, catalog, lake.namespace)
    other.keep_in(catalog)
    other.create("src", "id int, v int", properties=MERGE_ON_READ)
    other.insert("src", "(1, 10), (2, 20)")
    yield other
    other.close()


def read_only(other):
    return IcebergCatalog(name=other.catalog.name, properties=other.catalog.properties, read_only=True)


def every_file(other):
    root = Path(other.catalog.properties["warehouse"].removeprefix("file://"))
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def copy(lake, catalog, **source):
    return lake.asset(
        "out", AppendRows(), lambda rows: rows, {"rows": lake.source("src", catalog=catalog, **source)}
    )


def test_a_join_follows_tables_of_one_name_in_two_catalogs_and_writes_nothing_to_the_read_only_one(
    lake, theirs
):
    lake.create("src", "id int, w int")
    lake.insert("src", "(1, 1), (2, 2)")
    spec = iceberg_source(lake.name("src"), key=["theirs", "src"], catalog=read_only(theirs))
    asset = lake.asset("out", Auto("incremental"), lambda a, b: a.join(b, "id"), {"a": spec, "b": "src"})
    lake.run(asset, spec)
    theirs.sql("UPDATE @src SET v = 11 WHERE id = 1")
    theirs.insert("src", "(3, 30)")
    lake.insert("src", "(3, 3)")
    before, defs = every_file(theirs), lake.defs(asset, spec)

    assert lake.run(asset, spec)["mode"] == "incremental"

    assert lake.rows("out") == [(1, 11, 1), (2, 20, 2), (3, 30, 3)]
    assert (verify(defs)[0].result, explain(defs)[0].result) == ("equal", "incremental")
    assert [source.is_pinned for source in status(defs)[0].sources] == [False, True]
    clean(defs, asset.key, older_than=dt.timedelta(0))
    assert every_file(theirs) == before


@pytest.mark.breadth
def test_a_writable_catalog_gets_pins_that_only_our_own_clean_drops(lake, theirs):
    asset = copy(lake, theirs.catalog)
    lake.run(asset)
    theirs.insert("src", "(3, 30)")
    lake.run(asset)
    assert len(refs.pins(theirs.state("src"))) == 2

    assert clean(theirs.defs(), older_than=dt.timedelta(0)).dropped == ()
    (dropped,) = clean(lake.defs(asset), asset.key).dropped

    assert dropped.catalog == theirs.catalog.name
    assert [pin.snapshot for pin in refs.pins(theirs.state("src"))] == [theirs.head("src")]


def test_status_warns_when_an_unpinned_cursor_nears_expiry(lake, theirs):
    asset = copy(lake, read_only(theirs))
    lake.run(asset)
    assert status(lake.defs(asset))[0].warnings == ()
    theirs.sql("ALTER TABLE @src SET TBLPROPERTIES ('history.expire.max-snapshot-age-ms' = '1')")
    (warning,) = status(lake.defs(asset))[0].warnings
    assert f"{theirs.catalog.name}.{lake.name('src')} is not pinned" in warning


def test_the_sensor_watches_the_other_catalog(lake, theirs):
    spec = iceberg_source(lake.name("src"), catalog=read_only(theirs))
    asset, sensor = lake.asset("out", AppendRows(), lambda rows: rows, {"rows": spec}), build_ips_sensor()
    defs = dg.Definitions([spec, asset], sensors=[sensor], resources={"ips": lake.manager})

    def tick():
        with dg.build_sensor_context(lake.instance, definitions=defs, resources=defs.resources) as context:
            return sensor.evaluate_tick(context)

    lake.run(asset, spec)
    assert not tick().run_requests
    theirs.insert("src", "(3, 30)")
    found = tick()
    assert len(found.run_requests) == 1
    assert [event.tags["dagster/data_version"] for event in found.asset_events] == [str(theirs.head("src"))]


def test_another_engine_gets_its_icdc_table_in_our_catalog(lake, theirs):
    seen = []

    def export(rows: Changes):
        seen.append(
            lake.access.catalog.load_table(rows.table.removeprefix("lake.")).scan().to_arrow().num_rows
        )

    before = every_file(theirs)
    lake.run(
        lake.asset("out", ExternalWrite(), export, {"rows": lake.source("src", catalog=read_only(theirs))})
    )
    assert (seen, every_file(theirs)) == ([2], before)


def test_an_ordinary_asset_reads_the_source_from_its_catalog(lake, theirs):
    spec = iceberg_source(lake.name("src"), catalog=read_only(theirs))

    @dg.asset(key=[lake.namespace, "whole"], ins={"rows": dg.AssetIn(spec.key)}, io_manager_key="ips")
    def whole(rows: DataFrame):
        return rows

    lake.run(whole, spec)
    assert lake.rows("whole") == [(1, 10), (2, 20)]


def test_two_catalogs_of_one_name_are_refused(lake, tmp_path):
    with pytest.raises(DefinitionError, match=r"IcebergCatalog\(name="):
        lake.run(copy(lake, IcebergCatalog.local(tmp_path)))


def test_what_a_read_only_catalog_cannot_do_fails_at_load(lake, tmp_path):
    catalog = IcebergCatalog.local(tmp_path, name="theirs", read_only=True)
    with pytest.raises(DefinitionError, match="cannot be pinned"):
        copy(lake, catalog, pin="lazy")
    with pytest.raises(DefinitionError, match="holds the targets"):
        IPSIOManager(catalog=catalog)
    with pytest.raises(DefinitionError, match="Give an IcebergCatalog"):
        copy(lake, "theirs")


def test_the_catalog_shows_no_secret_in_the_definitions():
    catalog = IcebergCatalog(name="theirs", properties={"uri": "http://127.0.0.1:1", "token": "hunter22"})
    shown = iceberg_source("raw.plays", catalog=catalog).metadata["dagster_ips/catalog"]
    assert shown == "theirs"
