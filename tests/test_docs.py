"""The examples in the manual run, and its API page is complete. `make docs` checks the manual's links."""

import dataclasses
import datetime as dt
import importlib
import pkgutil
import re
import sys
import typing

import dagster as dg
import pytest
from click.testing import CliRunner

import dagster_ips as ips
from dagster_ips.cli import main
from dagster_ips.spark.tuning import Tuning
from tests.without_java import CHECKOUT, examples


def test_the_readme_example_adds_a_late_row_to_its_day(spark, tmp_path, monkeypatch, capsys):
    (script,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    # The shared session has another catalog of the default name.
    exec(script.replace('local("warehouse")', 'local("warehouse", name="readme")'), {"__name__": "__main__"})
    totals = [{"day": dt.date(2026, 1, 1), "seconds": 120}, {"day": dt.date(2026, 1, 30), "seconds": 60}]
    assert capsys.readouterr().out == f"{totals}\n"


def test_the_tutorial_prints_what_it_shows(spark, tmp_path, monkeypatch, capsys):
    pipeline, *steps = examples("tutorial.md")
    (tmp_path / "pipeline.py").write_text(pipeline)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    try:
        for step, shown in zip(steps, examples("tutorial.md", "text"), strict=True):
            exec(step, names)
            assert capsys.readouterr().out == shown
        for command in examples("tutorial.md", "sh")[1].splitlines():
            done = CliRunner().invoke(main, command.split()[1:])
            assert done.exit_code == 0, done.output
    finally:
        sys.modules.pop("pipeline", None)


def test_the_page_on_queries_shows_the_plan_of_its_example(lake):
    def local(text):
        return re.sub(r"\b(shop|mart)\.", f"{lake.namespace}.", text)

    names = {}
    exec(local(examples("queries.md")[0]), names)
    lake.create("orders", "customer_id int, amount decimal(10, 2)")
    lake.create("customers", "customer_id int, region string", "bucket(8, customer_id)")
    shown, printed = local(examples("queries.md", "text")[0]), lake.run(names["revenue"])["explain"]
    state_table = re.compile(r"\w+_state\.\w+")
    assert state_table.sub("", shown).strip() in state_table.sub("", printed)


def test_the_adopted_table_of_a_lookback_job_is_verified_and_backfilled(lake):
    for table in ("plays", "by_day"):
        lake.create(table, "day date, seconds bigint")
        lake.insert(table, "(DATE '2026-01-01', 10), (DATE '2026-01-20', 7)")
    lake.insert("plays", "(DATE '2026-01-01', 5)")  # Too late for the job's window.
    script = re.sub(r"start=\d+", f"start={lake.head('plays')}", "\n".join(examples("history.md")))
    names = {}
    exec(re.sub(r"\b(raw|analytics)\.", f"{lake.namespace}.", script), names)
    lake.insert("plays", "(DATE '2026-01-02', 3)")
    lake.run(names["by_day"], partition_key="2026-01-31")
    (before,) = ips.verify(lake.defs(names["by_day"]))
    assert before.missing_sample == ({"day": "2026-01-01", "seconds": "15"},)
    lake.run(names["by_day"], partition_key="2026-01-01")
    assert lake.rows("by_day") == [
        (dt.date(2026, 1, day), total) for day, total in ((1, 15), (2, 3), (20, 7))
    ]


def test_the_audit_example_warns_of_a_repeated_id_and_stops_a_negative_duration(lake):
    script = examples("testing.md")[0]
    names = {}
    exec(script.replace("raw.plays", lake.name("src")).replace("analytics.plays", lake.name("out")), names)
    lake.create("src", "id int, seconds int")
    lake.insert("src", "(1, 5), (1, 7)")
    lake.run(names["clean_plays"])
    lake.insert("src", "(2, -1)")
    with pytest.raises(Exception, match="is_not_negative"):
        lake.run(names["clean_plays"])
    assert lake.rows("out") == [(1, 5), (1, 7)]


def test_the_testing_page_passes_its_own_test(spark, ips_lake):
    names = {}
    exec(examples("testing.md")[2], names)
    assert importlib.import_module(*names["pytest_plugins"]).ips_lake
    names["test_totals"](ips_lake)


def test_the_deployment_examples_translate_for_spark(monkeypatch):
    monkeypatch.setenv("CATALOG_CREDENTIAL", "client:dummy")
    for script in [*examples("deployment.md"), examples("catalogs.md")[0]]:
        names = {}
        exec(script, names)
        assert names["catalog"].spark_config()["spark.sql.catalog.lake.type"] == "rest"


def test_the_tuning_page_has_a_valid_example_and_every_threshold_with_its_default():
    (script,) = examples("tuning.md")
    exec(script, {})
    rows = re.findall(
        r"^\| `(\w+)` \| ([\d,]+) \|", (CHECKOUT / "docs" / "tuning.md").read_text(), re.MULTILINE
    )
    assert {name: int(default.replace(",", "")) for name, default in rows} == dataclasses.asdict(Tuning())


def test_the_architecture_page_names_only_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (CHECKOUT / "docs" / "architecture.md").read_text())
    roots = (CHECKOUT, CHECKOUT / "dagster_ips")
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_a_test_reads_the_examples_of_every_page():
    tests = "".join(file.read_text() for file in CHECKOUT.glob("tests/**/*.py"))
    pages = [page.name for page in CHECKOUT.glob("docs/*.md")]
    with_examples = [page for page in pages if examples(page) or examples(page, "yaml")]
    assert [page for page in with_examples if f'examples("{page}"' not in tests] == []


def dataclasses_in(hint):
    if dataclasses.is_dataclass(hint):
        yield hint
    inner = typing.get_type_hints(hint).values() if dataclasses.is_dataclass(hint) else typing.get_args(hint)
    for each in inner:
        yield from dataclasses_in(each)


def test_the_api_page_has_every_public_name_and_every_result_class():
    paths = re.findall(r"^::: (\S+)", (CHECKOUT / "docs" / "api.md").read_text(), re.MULTILINE)
    documented = [*map(pkgutil.resolve_name, paths), *vars(ips.errors).values()]
    public = [getattr(ips, name) for name in ips.__all__]
    for operation in (ips.doctor, ips.status, ips.plan, ips.explain, ips.verify, ips.reset, ips.clean):
        public += dataclasses_in(typing.get_type_hints(operation)["return"])
    assert [each for each in public if each not in documented] == []


def test_the_api_page_lists_every_public_name_for_a_reader_of_the_checkout():
    rows = re.findall(r"^\| (`.*?) \|", (CHECKOUT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert set(ips.__all__) - set(re.findall(r"\w+", " ".join(rows))) == set()


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_manual_lead_to_files_and_headings(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (CHECKOUT / page).read_text()):
        file = CHECKOUT / (path or page)
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{path}#{anchor}"


def test_the_scheduling_page_turns_on_run_monitoring(tmp_path):
    (tmp_path / "dagster.yaml").write_text(*examples("scheduling.md", "yaml"))
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        assert instance.run_monitoring_enabled


def test_the_pipes_examples_define_a_driver():
    _, submit, emr = examples("pipes.md")  # The first is the driver of the integration tests.
    names = {}
    exec(submit, names)
    assert names["resources"]["ips"].driver is names["driver"]
    compile(emr, "pipes.md", "exec")
