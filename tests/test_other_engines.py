"""DuckDB and PyIceberg read each strategy's target, and get Spark's rows."""

import json
import re
from pathlib import Path

import duckdb
import duckdb_extension_avro
import duckdb_extension_iceberg
import pytest

from dagster_ips import Auto
from tests.lake import ordered
from tests.stages import STAGES, Stage, totals, totals_by_hand
from tests.without_java import CHECKOUT

ASSETS = {
    **{name: STAGES[name] for name in ("latest", "keys", "range", "sums", "changes", "history")},
    "auto": Stage(Auto("incremental"), totals, totals_by_hand),
}


@pytest.fixture(scope="module")
def duck():
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=settings) as connection:
        for package in (duckdb_extension_avro, duckdb_extension_iceberg):
            (extension,) = Path(package.__file__).parent.rglob("*.duckdb_extension")
            connection.load_extension(str(extension))
        yield connection


def assert_all_read_alike(lake, duck, table):
    expected = lake.rows(table)
    location = lake.state(table).metadata_location.removeprefix("file://").removeprefix("file:")
    assert ordered(duck.execute("SELECT * FROM iceberg_scan(?)", [location]).fetchall()) == expected
    assert ordered(row.values() for row in lake.pyiceberg(table).scan().to_arrow().to_pylist()) == expected
    assert expected


@pytest.mark.breadth
@pytest.mark.parametrize("version", ["2", "3"])
def test_targets_with_replaced_and_deleted_rows(lake, duck, version):
    lake.create("src", "id int, d date, v int, ver int")
    rows = "SELECT int(id), date_add(DATE '2026-01-01', int(id % 9)), 5, 1 FROM range(40)"
    lake.sql(f"INSERT INTO @src {rows}")
    options = {"table_properties": {"format-version": version}}
    assets = [lake.asset(n, s.strategy, s.function, {"rows": "src"}, **options) for n, s in ASSETS.items()]
    appended = lake.asset(
        "append", STAGES["append"].strategy, STAGES["append"].function, {"rows": "src"}, **options
    )
    lake.run(appended, *assets)
    lake.insert("src", "(1, DATE '2026-01-02', 7, 2), (2, DATE '2026-01-02', -1, 2)")

    assert set(lake.run(appended, *assets).modes) == {"incremental"}

    assert lake.query("SELECT count(*) > 0 FROM @latest.delete_files") == [(True,)]
    for table in ("append", *ASSETS):
        assert_all_read_alike(lake, duck, table)


def test_the_documented_properties_leave_no_delete_file(lake, duck):
    (properties,) = re.findall(
        r"`(\{\"write.delete.mode.*?\})`", (CHECKOUT / "docs/deployment.md").read_text()
    )
    lake.create("src", "id int, d date, v int, ver int")
    lake.insert("src", "(1, NULL, 5, 1), (2, NULL, 5, 1)")
    stage = STAGES["latest"]
    asset = lake.asset(
        "out", stage.strategy, stage.function, {"rows": "src"}, table_properties=json.loads(properties)
    )
    lake.run(asset)
    lake.insert("src", "(1, NULL, 7, 2)")

    assert lake.run(asset)["mode"] == "incremental"

    assert lake.query("SELECT * FROM @out.delete_files") == []
    assert_all_read_alike(lake, duck, "out")
