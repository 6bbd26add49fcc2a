"""The command line as a user runs it: loading, output, questions and exit statuses."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from click.testing import CliRunner

from dagster_ips.cli import main
from dagster_ips.cli.loading import FILE, CodeLocation, load

PROJECT = """
import dagster as dg
from dagster_pyspark import PySparkResource
from dagster_ips import *

print("noise on stdout")
plays = iceberg_source("{namespace}.plays")

@incremental_asset("{namespace}.{table}", sources={{"rows": Source(plays, range_columns=["n"])}},
                   strategy=AppendRows())
def copy(rows):
    return rows

catalog = IcebergCatalog(name="lake", properties={{**{properties!r}, "uri": dg.EnvVar("CLI_CATALOG_URI")}})
made = dict(assets=[plays, copy], resources={{"ips": IPSIOManager(
    catalog=catalog, icdc_namespace="{namespace}_icdc", pyspark={pyspark})}})
{ending}
"""
PLAIN = "defs = dg.Definitions(**made)"
LAZY = "@dg.definitions\ndef defs():\n    return dg.Definitions(**made)"


@pytest.fixture
def write(lake, tmp_path, monkeypatch):
    monkeypatch.setenv("CLI_CATALOG_URI", lake.catalog.properties["uri"])
    monkeypatch.delenv("DAGSTER_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lake.create("plays", "n INT")
    lake.insert("plays", "(1), (2)")

    def write(path, table="copy", ending=PLAIN, pyspark=None):
        file = tmp_path / path
        file.parent.mkdir(parents=True, exist_ok=True)
        given = {"namespace": lake.namespace, "properties": dict(lake.catalog.properties), "pyspark": pyspark}
        file.write_text(PROJECT.format(table=table, ending=ending, **given))
        return file

    return write


def run_assets(lake, file):
    (defs,) = load(CodeLocation(FILE, str(file), file.parent))
    return lake.run(*defs.assets)


def cli(*arguments, answer=None):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], input=answer)


@pytest.mark.breadth
def test_status_and_plan_need_no_java_and_print_only_json(lake, write, tmp_path):
    run_assets(lake, write("first.py"))
    cursor = lake.head("plays")
    lake.insert("plays", "(3), (4), (5)")
    lake.insert("plays", "(9)")
    write("definitions.py", pyspark="PySparkResource(spark_config={})")

    def without_java(command):
        done = subprocess.run(
            [Path(sys.executable).with_name("dagster-ips"), command, "-m", "definitions", "--json"],
            env={**os.environ, "PATH": str(tmp_path), "JAVA_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr + done.stdout
        (asset,) = json.loads(done.stdout)
        return asset, asset["sources"][0]

    asset, source = without_java("status")
    assert (asset["state"], source["cursor_snapshot"], source["is_pinned"]) == ("behind", str(cursor), True)
    assert (source["lag_snapshots"], source["lag_rows"]) == (2, 4)
    asset, source = without_java("plan")
    assert (asset["mode"], source["to_snapshot"]) == ("incremental", str(lake.head("plays")))
    assert (source["rows"], source["rows_total"]) == (4, 6)
    assert (source["ranges"]["n"]["lower"], source["ranges"]["n"]["upper"]) == ("3", "9")


@pytest.mark.filterwarnings("ignore:.*load_defs")
def test_an_empty_yaml_file_is_named(tmp_path, monkeypatch):
    package = tmp_path / f"p{uuid.uuid4().hex[:8]}"
    (package / "defs" / "orders").mkdir(parents=True)
    for file in ("__init__.py", "defs/__init__.py", "defs/orders/defs.yaml", "../pyproject.toml"):
        (package / file).touch()
    entry = {"autoload_defs_module": {"module_name": f"{package.name}.defs"}}
    (tmp_path / "workspace.yaml").write_text(json.dumps({"load_from": [entry]}))
    monkeypatch.chdir(tmp_path)
    assert "orders/defs.yaml has no component" in cli("status").stderr


@pytest.mark.breadth
@pytest.mark.filterwarnings("ignore:.*load_defs")
def test_a_workspace_loads_every_kind_of_location_and_a_broken_one_hides_none(
    lake, write, tmp_path, monkeypatch
):
    unique = f"p{uuid.uuid4().hex[:8]}"
    write("a/definitions.py", "from_file")
    write("b/definitions.py", "from_attribute", f"{PLAIN}\nother = dg.Definitions()")
    write(f"src/{unique}_module.py", "from_lazy", LAZY)
    write(f"{unique}_package/__init__.py", "from_package")
    write(f"{unique}_auto/defs/pipeline.py", "from_autoload")
    for package in (f"{unique}_auto", f"{unique}_auto/defs"):
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "pyproject.toml").touch()
    entries = [
        {"python_file": "a/definitions.py"},
        {"python_file": {"relative_path": "b/definitions.py", "attribute": "defs"}},
        {"python_module": {"module_name": f"{unique}_module", "working_directory": "src"}},
        {"python_package": f"{unique}_package"},
        {"autoload_defs_module": {"module_name": f"{unique}_auto.defs"}},
    ]
    workspace = tmp_path / "workspace.yaml"
    tables = ["from_file", "from_attribute", "from_lazy", "from_package", "from_autoload"]
    for more, exit_code in (([], 0), ([{"python_module": f"{unique}_absent"}], 2)):
        workspace.write_text(json.dumps({"load_from": more + entries}))
        result = cli("status", "--json")
        assert result.exit_code == exit_code, result.output
        assert [(a["table"], a["state"]) for a in json.loads(result.stdout)] == [
            (lake.name(table), "never run") for table in tables
        ]
    assert f"{unique}_absent: its definitions did not load" in result.stderr
    assert "nothing was cleaned" in cli("clean", "--yes").stderr

    file = ("-f", "a/definitions.py")
    for arguments, message in [
        (("status", "no/such", *file), f"The definitions have: {lake.namespace}/from_file"),
        (("clean", "no/such", *file), "no incremental asset has this key"),
        (("status", "-f", "b/definitions.py"), "choose one with --attribute"),
        (("status", "-w", "pyproject.toml"), "cannot be read as a workspace"),
        (("reset", *file), "exactly one of --to and --forget"),
        (("reset", "--to", "soon", *file), "not a snapshot id"),
        (("reset", "--to", "latest", *file), "no cursor to reset"),
        (("clean", "--older-than", "3", *file), "a number and a unit"),
    ]:
        result = cli(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.output
    monkeypatch.delenv("CLI_CATALOG_URI")
    result = cli("status", *file)
    assert (result.exit_code, "CLI_CATALOG_URI" in result.stdout) == (2, True), result.output


@pytest.mark.breadth
def test_an_operator_skips_a_snapshot_sees_the_difference_and_cleans_up(lake, write):
    file = write("definitions.py")
    run_assets(lake, file)
    result = cli("verify", "-f", file)
    assert (result.exit_code, "equal (2 rows stored, 2 expected)" in result.stdout) == (0, True), (
        result.output
    )
    assert "comparing rows" in result.stderr
    lake.insert("plays", "(12345)")
    assert "1 snapshot, 1 row" in cli("status", "-f", file).stdout
    assert "1 of 3 rows, appends only" in cli("plan", "-f", file).stdout

    head, skip = lake.head("copy"), ("reset", "-f", file, "--to", "rows=latest")
    declined = cli(*skip, answer="n\n")
    assert "skips 1 snapshot" in declined.stderr and "your choice" in declined.stderr
    assert [declined.exit_code, cli(*skip, answer="").exit_code, cli(*skip, "--dry-run", "-y").exit_code] == [
        0,
        2,
        0,
    ]
    assert lake.head("copy") == head
    assert json.loads(cli(*skip, "--json", "--yes").stdout)["is_applied"]

    result = cli("verify", "-f", file)
    assert result.exit_code == 1
    assert re.search(r"1 row missing, such as:.*12345", result.stdout, re.DOTALL)

    lake.sql("DROP TABLE @copy")
    removal = ("clean", f"{lake.namespace}/copy", "-f", write("later.py", "another"))
    assert "is gone" in cli(*removal, answer="n\n").stderr
    assert len(lake.state("plays").refs) == 2
    assert "Done." in cli(*removal, answer="y\n").stdout
    assert list(lake.state("plays").refs) == ["main"]
