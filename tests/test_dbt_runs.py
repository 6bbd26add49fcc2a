"""dbt models as assets, on real dbt-spark, which shares the tests' Spark session."""

import datetime as dt
import json
import os
import re
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest
import yaml

import dagster_ips as ips
from dagster_ips.assets.incremental import find_incremental
from dagster_ips.dbt import freshness, load_dbt_models, project as compiled_project
from dagster_ips.errors import DefinitionError, FallbackError
from dagster_ips.spark.audits import AuditError
from example_project.demo.sensor_loop import run_until_idle
from tests.dbt_project import Project, compile_in_this_process
from tests.lake import QUIET
from tests.test_components import append, document, load
from tests.test_pipes import Client
from tests.without_java import examples

pytestmark = pytest.mark.breadth

SENSOR = ips.build_ips_sensor()
VIEW = "{{ config(materialized='view') }}"
LOOKBACK = """{{ config(materialized='incremental',
    meta={'dagster_ips': {'strategy': {'type': 'Auto', 'refresh': 'incremental'}}}) }}
    select * from @plays {% if is_incremental() %} where id > 100 {% endif %}"""
COLUMNS = "{{ adapter.get_columns_in_relation(ref('%s')) | map(attribute='name') | join(', ') }}"


@pytest.fixture
def make(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_project, "run_compiler", compile_in_this_process)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with lake.setting("spark.sql.defaultCatalog", lake.catalog.name):
        yield lambda files, **options: Project(tmp_path / "shop", lake.namespace, files, **options)


def definitions(lake, models):
    nodes = models.manifest["nodes"].values()
    stored = [
        n["name"] for n in nodes if n["unique_id"] in models.left_to_dbt or n["resource_type"] == "seed"
    ]
    assets = [*models.sources, *models.assets, *map(dg.AssetSpec, stored)]
    return dg.Definitions(assets, resources={"ips": lake.manager})


def run(lake, models, **options):
    job = definitions(lake, models).resolve_implicit_global_asset_job_def()
    return job.execute_in_process(instance=lake.instance, run_config=QUIET, **options)


def modes(result):
    events = result.get_asset_materialization_events()
    return [event.materialization.metadata["dagster_ips/mode"].value for event in events]


def checks(result):
    return {
        c.check_name: "pass" if c.passed else c.severity.value for c in result.get_asset_check_evaluations()
    }


def test_a_takeover_keeps_history_that_the_source_lacks_and_otherwise_ends_the_lookback(lake, make):
    append(lake, "plays", id=[1, 2])
    project = make({"out": LOOKBACK})
    project.dbt("run")
    lake.sql("DELETE FROM @plays WHERE id = 1")
    models = project.load()
    with pytest.raises(FallbackError, match="lacks 1 of its 2 rows"):
        run(lake, models)
    assert lake.rows("out") == [(1,), (2,)]
    append(lake, "plays", id=[1])
    run(lake, models)
    append(lake, "plays", id=[3])
    assert modes(run(lake, models)) == ["incremental"]
    assert lake.rows("out") == [(1,), (2,), (3,)]


def test_frozen_in_meta_keeps_the_history_of_dbts_table_if_it_covers_all_of_it(lake, make):
    def model(boundary):
        meta = {"dagster_ips": {"frozen": f"id < {boundary}"}}
        return f"{{{{ config(materialized='incremental', meta={meta}) }}}} select * from @plays"

    append(lake, "plays", id=[1, 2, 3])
    project = make({"out": model(2)})
    project.dbt("run")
    lake.sql("DELETE FROM @plays WHERE id < 3")
    with pytest.raises(FallbackError, match="lacks 1 of its 2 rows that are not frozen"):
        run(lake, project.load())
    project.write("out", model(3))
    append(lake, "plays", id=[4])
    run(lake, project.load())
    assert lake.rows("out") == [(1,), (2,), (3,), (4,)]


def test_macros_see_the_columns_of_models_that_have_never_run_and_then_new_columns(lake, make):
    append(lake, "plays", id=[1])
    files = {
        "staged": f"{VIEW} select * from @plays",
        "first": f"select {COLUMNS % 'staged'} from {{{{ ref('staged') }}}}",
        "second": f"select {COLUMNS % 'first'}, 0 as zero from {{{{ ref('first') }}}}",
    }
    models = make(files).load()
    assert [each.result for each in ips.explain(definitions(lake, models))] == ["incremental"] * 2
    assert lake.access.tables(lake.namespace) == [lake.name("plays")]
    run(lake, models)
    lake.sql("ALTER TABLE @plays ADD COLUMN n bigint")
    lake.insert("plays", "(2, 5)")
    run(lake, models)
    assert lake.rows("second") == [(1, None, 0), (2, 5, 0)]


def test_an_edit_that_moves_retypes_and_adds_columns_reaches_a_union_by_position(lake, make):
    append(lake, "plays", id=[1], n=[2])
    union = "select * from {{ ref('first') }} union all select 7, 'x', 8"
    project = make({"first": "select id, 'a' as a, n from @plays", "second": union})
    run(lake, project.load())
    project.write("first", "select n, string(id) as id, 3L as b from @plays")
    run(lake, project.load())
    assert lake.frame("second").columns == ["n", "id", "b"]
    assert lake.rows("second") == [(2, "1", 3), (7, "x", 8)]


def test_a_model_whose_macro_now_chooses_another_table_fails_until_it_is_loaded_again(lake, make):
    append(lake, "plays", id=[1])
    choice = "select * from {{ adapter.get_relation(none, target.schema, 'new') or source('raw', 'plays') }}"
    project = make({"out": choice})
    models = project.load()
    run(lake, models)
    append(lake, "new", id=[7])
    append(lake, "plays", id=[2])
    with pytest.raises(ips.IPSError, match=r"now reads .*new.*Reload"):
        run(lake, models)
    run(lake, project.load())
    assert lake.rows("out") == [(7,)]


def test_tests_block_or_warn_as_in_dbt(lake, make):
    append(lake, "plays", id=[1, 2], n=[1, 1])
    append(lake, "users", id=[1, 2, 3])
    not_null = {"not_null": {"name": "has_id"}}
    few = {"accepted_values": {"name": "small", "arguments": {"values": [1]}, "config": {"error_if": ">1"}}}
    known = {"relationships": {"name": "known", "arguments": {"to": "source('raw', 'users')", "field": "id"}}}
    unique = {"unique": {"name": "once", "config": {"severity": "warn", "where": "id > 1"}}}
    columns = [{"name": "id", "data_tests": [not_null, known, unique]}, {"name": "n", "data_tests": [few]}]
    project = make(
        {"out": "select * from @plays"},
        models=[{"name": "out", "columns": columns}],
        sources=["plays", "users"],
    )
    models, passed = (
        project.load(),
        dict.fromkeys(["has_id", "small", "small_warning", "known", "once"], "pass"),
    )
    assert checks(run(lake, models)) == passed
    lake.insert("plays", "(2, 5), (9, 1)")
    assert checks(run(lake, models)) == passed | {"small_warning": "WARN", "once": "WARN", "known": "ERROR"}
    lake.insert("plays", "(NULL, 6)")
    with pytest.raises(AuditError, match=r"small \(1 rows\), has_id|has_id \(1 rows\), small"):
        run(lake, models)
    assert len(lake.rows("out")) == 4


@pytest.mark.matrix
def test_a_test_whose_jinja_reads_the_clock_is_run_by_dbt(lake, make):
    append(lake, "plays", id=[1])
    test = "{{ config(severity='warn') }} select {{ run_started_at.year }} from {{ ref('out') }}"
    settings = {"spark.sql.defaultCatalog": lake.catalog.name, "spark.sql.catalogImplementation": "in-memory"}
    files = {"out": "select * from @plays", "tests/recent.sql": test}
    models = make(files, settings=lake.catalog.spark_config() | settings).load()
    assert checks(run(lake, models)) == {"recent": "WARN"}


def test_a_model_and_its_tests_run_under_dbts_profile_and_other_assets_do_not(lake, make):
    append(lake, "plays", id=[1], text=["oops"])
    query = "select id, int(text) as n, hour(timestamp_seconds(id)) as h from @plays"
    strategy = {"dagster_ips": {"strategy": {"type": "Auto", "refresh": "incremental"}}}
    files = {
        "out": f"{{{{ config(meta={strategy}) }}}} {query}",
        "tests/own.sql": "select * from {{ ref('out') }} where hour(timestamp_seconds(id)) <> 9",
        "tests/joined.sql": "select * from {{ ref('out') }} join @plays using (id) where int(text) = 0",
    }
    models = make(files, settings={"spark.sql.session.timeZone": "Asia/Tokyo"}).load()
    after = ips.sql_asset(
        lake.name("after"),
        "SELECT id, current_timezone() AS zone FROM out",
        sources={"out": models.assets[0]},
    )
    defs = dg.Definitions.merge(definitions(lake, models), dg.Definitions([after], sensors=[SENSOR]))
    keys = ("spark.sql.session.timeZone", "spark.sql.ansi.enabled")
    before = [lake.spark.conf.get(key) for key in keys]
    assert [each.result for each in ips.explain(defs, "out")] == ["incremental"]
    (first,) = run_until_idle(defs, lake.instance)
    assert checks(first) == {"own": "pass", "joined": "pass"}
    append(lake, "plays", id=[2], text=["7"])
    (second,) = run_until_idle(defs, lake.instance)
    assert modes(second)[0] == "incremental"
    assert lake.rows("out") == [(1, None, 9), (2, 7, 9)]
    assert lake.rows("after") == [(1, before[0]), (2, before[0])]
    assert [each.result for each in ips.verify(defs)] == ["equal"] * 2
    assert [lake.spark.conf.get(key) for key in keys] == before


def test_a_command_does_not_carry_dbts_profile_over_to_an_asset_of_another_io_manager(lake, make):
    append(lake, "plays", id=[1])
    models = make(
        {"out": "select * from @plays"}, settings={"spark.sql.session.timeZone": "Asia/Tokyo"}
    ).load()
    zones = []

    def note_zone(out):
        zones.append(out.sparkSession.conf.get("spark.sql.session.timeZone"))
        return out

    after = lake.asset("zoned", ips.Auto(), note_zone, {"out": models.assets[0]}, io_manager_key="other")
    other = dg.Definitions([after], resources={"other": ips.IPSIOManager(catalog=lake.catalog)})
    explained = ips.explain(dg.Definitions.merge(definitions(lake, models), other))
    assert ([each.result for each in explained], set(zones)) == (["incremental"] * 2, {"UTC"})


def test_explain_takes_the_columns_of_an_unbuilt_seed_and_date_spine_from_dbt(lake, make):
    append(lake, "plays", id=[1, 3])
    last = "run_query('select max(id) from ' ~ ref('first'))[0][0] if execute else ref('first')"
    files = {
        "first": "select * from @plays",
        "spine": f"select id, '{{{{ run_started_at }}}}' as at from range({{{{ {last} }}}})",
        "seeds/names.csv": "id,name\n1,ann\n",
        "out": "select id, at, upper(name) as n from {{ ref('spine') }} join {{ ref('names') }} using (id)",
        "models/python.py": "def model(dbt, session):\n    return dbt.source('raw', 'plays')",
        "below_python": "select * from {{ ref('python') }}",
    }
    found = {each.asset_key: each for each in ips.explain(definitions(lake, make(files).load()))}
    assert found["out"].result == "incremental", found["out"].text
    assert "as it is a Python model. Have dbt build it" in found["below_python"].text
    assert lake.access.tables(lake.namespace) == [lake.name("plays")]


def test_a_reader_follows_a_table_that_stays_with_dbt_and_warns_when_dbt_stops(lake, make, monkeypatch):
    append(lake, "plays", id=[1])
    spine = "select id from range({{ run_query('select count(*) from @plays')[0][0] if execute else 0 }})"
    files = {"spine": spine.replace("@plays", lake.name("plays")), "out": "select * from {{ ref('spine') }}"}
    project = make(files)
    models = project.load()
    project.dbt("run", "--exclude", models.exclude)
    assert checks(run(lake, models)) == {"dbt_inputs_are_fresh": "pass"}
    append(lake, "plays", id=[2])
    project.dbt("run", "--exclude", models.exclude)
    monkeypatch.setattr(freshness, "time", SimpleNamespace(time=lambda: time.time() + 26 * 3600))
    assert checks(run(lake, models)) == {"dbt_inputs_are_fresh": "WARN"}
    assert lake.rows("out") == [(0,), (1,)]


def test_a_manifest_gives_only_the_sql_that_cannot_go_stale(lake, make):
    append(lake, "plays", id=[1])
    files = {
        "out": LOOKBACK,
        "macros/listed.sql": "{% macro listed() %}" + COLUMNS % "out" + "{% endmacro %}",
        "listed": "select {{ listed() }} from {{ ref('out') }}",
        "dated": "select '{{ var(\"today\") }}' as day from @plays",
    }
    project = make(files, vars={"today": "{{ modules.datetime.date.today() }}"})
    manifest = project.folder / "target" / "manifest.json"
    project.dbt("parse")
    with pytest.raises(DefinitionError, match="no compiled SQL"):
        project.load(manifest)
    project.dbt("compile")
    assert "--full-refresh" in project.load(manifest).left_to_dbt["model.shop.out"]
    project.dbt("compile", "--full-refresh")
    assert "model.shop.out" in project.load(json.loads(manifest.read_text())).left_to_dbt
    models = project.load(manifest)
    assert list(models.left_to_dbt) == ["model.shop.dated", "model.shop.listed"]
    run(lake, models)
    assert lake.rows("out") == [(1,)]


DOCUMENTED = {"marts/out": "select * from {{ ref('staged') }}", "staged": f"{VIEW} select * from @plays"}


def test_the_documented_definitions_reach_a_running_sensor(lake, make, monkeypatch):
    append(lake, "plays", id=[1])
    monkeypatch.chdir(make(DOCUMENTED).folder.parent)
    names = {}
    exec(textwrap.dedent(re.findall(r"```python\n(.*?)```", load_dbt_models.__doc__, re.DOTALL)[0]), names)
    dg.Definitions.validate_loadable(names["defs"])
    exec(examples("dbt.md")[0], names)
    dg.Definitions.validate_loadable(shown := names["defs"])
    defs = dg.Definitions(
        shown.assets, sensors=shown.sensors, resources={**shown.resources, "ips": lake.manager}
    )
    assert len(list(run_until_idle(defs, lake.instance))) == 1
    assert lake.rows("out") == [(1,)]


def test_the_documented_component_and_meta_reach_a_running_sensor(lake, make):
    append(lake, "plays", id=[1, 2], amount=[5, -5], order_date=[dt.date.today()] * 2)
    component, meta = examples("dbt.md", "yaml")
    project = make({**DOCUMENTED, "marts/orders": "select * from @plays", "models/meta.yml": meta})
    orders = {"table": lake.name("orders"), "asset": "orders"}
    doubled = "SELECT amount * 2 AS n FROM o"
    others = [
        document("View", name="v.doubled", sources={"o": orders}, query=doubled),
        document(
            "IncrementalAsset", table=lake.name("n"), sources={"v": "v.doubled"}, query="FROM v SELECT n"
        ),
    ]
    text = re.sub(r"project: .*", f"project: {project.folder}", component)
    shown = load({"defs.yaml": f"{text}\n---\n{yaml.safe_dump_all(others)}"})
    defs = dg.Definitions(shown.assets, sensors=shown.sensors, resources={"ips": lake.manager})
    found = {spec.key.path[-1]: find_incremental(spec) for spec in defs.resolve_all_asset_specs()}
    assert {name for name, each in found.items() if each} == {"out", "orders", "n"}
    assert "staged" in found
    assert len(list(run_until_idle(defs, lake.instance))) == 1
    assert (len(lake.rows("out")), len(lake.rows("orders_quarantine")), lake.rows("n")) == (2, 1, [(10,)])


def test_models_and_their_tests_share_a_launch_of_a_pipes_driver(lake, make, tmp_path):
    append(lake, "plays", id=[1, 2])
    files = {
        "first": "select * from @plays",
        "second": f"select {COLUMNS % 'first'} from {{{{ ref('first') }}}}",
    }
    tested = {"name": "first", "columns": [{"name": "id", "data_tests": ["not_null"]}]}
    project, client = make(files, models=[tested]), Client(tmp_path)
    project.dbt("run", "--select", "first")
    models, client.defs = project.load(), definitions(lake, project.load())
    lake.manager = ips.IPSIOManager(catalog=lake.catalog, driver=ips.PipesDriver(client))
    assert list(checks(run(lake, models)).values()) == ["pass"]
    assert (client.launches, lake.rows("second")) == ([["first", "second"]], [(1,), (2,)])
