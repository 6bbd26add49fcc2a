"""`doctor` on a local catalog. The restricted catalogs are in the integration tests."""

import json
import time
from pathlib import Path
from urllib.parse import urlparse

import pytest
from click.testing import CliRunner

from dagster_ips import AppendRows, Audit, Auto, IcebergCatalog, IPSError, doctor
from dagster_ips.cli import main
from dagster_ips.operations.doctor import scratch
from tests.lake import Lake


def copy(lake, source="src", strategy=None):
    return lake.asset("out", strategy or AppendRows(), lambda rows: rows, {"rows": source})


def not_ok(defs):
    return {each.check: each for each in doctor(defs) if each.result != "ok"}


def test_a_sound_set_up_passes_and_no_file_or_namespace_is_left(lake):
    lake.create("src", "id int")
    lake.insert("src", "(1)")
    root = Path(urlparse(lake.catalog.properties["warehouse"]).path)

    def traces():
        files = (path for path in root.glob(f"{lake.namespace}*/**/*") if path.is_file())
        return set(files), [
            name for name in lake.access.catalog.list_namespaces() if lake.namespace in name[0]
        ]

    before, later = traces(), lake.asset("later", Auto(), lambda rows: rows, {"rows": "out"})

    found = doctor(lake.defs(copy(lake), later))

    assert [each for each in found if each.result != "ok"] == []
    assert f"write in {lake.namespace}_icdc_state" in {each.check for each in found}
    assert traces() == before


def test_a_missing_source_a_lost_file_and_an_encrypted_source_each_fail(lake):
    for table in ("lost", "locked"):
        lake.create(table, "id int")
        lake.insert(table, "(1)")
    lake.pyiceberg("locked").transaction().set_properties({"encryption.key-id": "k"}).commit_transaction()
    assets = [
        lake.asset(f"{table}_out", AppendRows(), lambda rows: rows, {"rows": table})
        for table in ("missing", "lost", "locked")
    ]

    with lake.without(lake.data_files("lost")):
        found = not_ok(lake.defs(*assets))

    assert {check: each.result for check, each in found.items()} == {
        f"read {lake.name(table)}": "failed" for table in ("missing", "lost", "locked")
    }
    with pytest.raises(IPSError, match=r"locked: the table uses Iceberg's own encryption.*as a lookup"):
        lake.run(assets[2])


def test_a_target_with_rows_of_another_writer_fails_and_the_quarantine_namespace_is_tried(lake):
    for table in ("src", "out"):
        lake.create(table, "id int")
        lake.insert(table, "(1)")
    audits, bad = [Audit("a", expect="id > 0", on_failure="quarantine")], f"{lake.namespace}_bad"
    asset = lake.asset(
        "out", AppendRows(), lambda rows: rows, {"rows": "src"}, audits=audits, quarantine_table=f"{bad}.rows"
    )
    found = {each.check: each.result for each in doctor(lake.defs(asset))}
    assert (found[f"continue {lake.name('out')}"], found[f"write in {bad}"]) == ("failed", "ok")


def test_two_catalogs_of_one_name_fail(lake, tmp_path):
    elsewhere = Lake(lake.spark, IcebergCatalog.local(tmp_path), lake.namespace)
    found = not_ok(elsewhere.defs(copy(elsewhere)))
    elsewhere.close()
    assert found["one catalog"].result == "failed" and "spark_config()" in found["one catalog"].remedy
    assert lake.access.tables(lake.namespace) == []


@pytest.mark.parametrize(("seconds", "result"), [(30, "warning"), (-100, "failed")])
def test_a_skewed_clock_is_measured(lake, monkeypatch, seconds, result):
    lake.create("src", "id int")
    monkeypatch.setattr(scratch, "time", type("Clock", (), {"time": lambda: time.time() + seconds}))
    ((check, found),) = not_ok(lake.defs(copy(lake))).items()
    assert (check, found.result) == ("clocks", result)
    assert ("behind" if seconds > 0 else "ahead of") in found.detail


def test_the_command_exits_with_2_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("LAKE_PASSWORD", "a-secret-of-the-test")
    (tmp_path / "broken.py").write_text(
        "import dagster as dg, dagster_ips as ips\n"
        "plays = ips.iceberg_source('raw.plays')\n"
        "out = ips.incremental_asset('a.out', sources={'plays': plays})(lambda plays: plays)\n"
        "properties = {'type': 'sql', 'uri': dg.EnvVar('LAKE_PASSWORD')}\n"
        "manager = ips.IPSIOManager(catalog=ips.IcebergCatalog(name='lake', properties=properties))\n"
        "defs = dg.Definitions([plays, out], resources={'ips': manager})\n"
    )
    arguments = ["doctor", "-f", str(tmp_path / "broken.py")]
    text, data = (CliRunner().invoke(main, [*arguments, *more]) for more in ([], ["--json"]))
    assert (text.exit_code, data.exit_code) == (2, 2)
    assert "lake: catalog: failed" in text.output and "Correct the properties" in text.output
    assert [each["result"] for each in json.loads(data.stdout)] == ["failed"]
    assert "a-secret" not in text.output + data.output
