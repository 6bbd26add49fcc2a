"""Run tags, run config, flags and environment variables are honoured, or the user hears why not."""

import json
import uuid
from unittest import mock

import dagster as dg
import pyarrow as pa
import pytest
from click.testing import CliRunner
from dagster_pyspark import LazyPySparkResource

from dagster_ips import (
    Capture,
    Changes,
    Consumer,
    ExternalWrite,
    IcebergCatalog,
    IPSError,
    IPSIOManager,
    changes_between,
    iceberg_source,
    landing_asset,
)
from dagster_ips.cli import main
from tests.lake import Lake

ZONE = "spark.sql.session.timeZone"


@pytest.fixture
def lake(catalog):
    """With one row in `src`, and no Spark."""
    made = Lake(None, catalog, f"t{uuid.uuid4().hex[:10]}")
    rows = pa.table({"id": [1]})
    made.access.catalog.create_table(made.name("src"), rows.schema).append(rows)
    yield made
    made.close()


@pytest.fixture
def asset(lake):
    def export(src: Changes):
        pass

    made = lake.asset("out", ExternalWrite(), export, {"src": "src"})
    lake.run(made)
    return made


def test_the_full_refresh_tag_takes_the_usual_words(lake, asset):
    modes = {"1": "full", "yes": "full", "true ": "full", "True": "full", "0": "noop", "false": "noop"}
    assert {value: lake.run(asset, tags={"ips/full_refresh": value})["mode"] for value in modes} == modes


@pytest.mark.parametrize(
    ("tag", "value", "cause"),
    [
        ("ips/full_refresh", "please", "is 'please'. Set it to true or false"),
        ("ips/full_refresh", "", "is ''"),
        ("ips/full-refresh", "true", "Write ips/full_refresh"),
        ("IPS/FULL_REFRESH", "true", "Write ips/full_refresh"),
        ("dagster_ips/full_refresh", "true", "Write ips/full_refresh"),
        ("ips.full_refresh", "true", "Write ips/full_refresh"),
        ("ips/adopt", "a.b", "Write ips/adopt_checkpoint"),
    ],
)
def test_a_tag_that_is_not_understood_is_refused(lake, asset, tag, value, cause):
    with pytest.raises(IPSError, match=f"out: .*{cause}"):
        lake.run(asset, tags={tag: value})


def test_a_tag_of_the_users_own_under_our_prefix_only_warns(lake, asset):
    run = lake.run(asset, tags={"ips/team": "video", "full_refresh": "for dbt"})
    assert [line for line in lake.logs(run) if "run tag" in line] == [
        f"{lake.name('out')}: the run tag ips/team does nothing. The library's run tags are "
        "ips/full_refresh, ips/adopt_checkpoint, ips/discard_history."
    ]


@pytest.mark.parametrize("value", ["true", "raw.other"])
def test_the_adoption_tag_must_name_a_table_of_the_run(lake, tmp_path, value):
    landing = landing_asset(lake.name("raw"), partition_by="id", checkpoint=tmp_path)(lambda spark: None)
    with pytest.raises(IPSError, match=f"Write ips/adopt_checkpoint={lake.name('raw')}"):
        lake.run(landing, tags={"ips/adopt_checkpoint": value})


@pytest.mark.parametrize(
    "config",
    [{"to_snapshot": "12"}, {"from_snapshot": "12"}, {"ranges": {"id": {}}}, {"icdc_table": "mine.x"}],
    ids=lambda config: next(iter(config)),
)
def test_run_config_that_cannot_apply_is_logged(lake, asset, config):
    run = lake.run(asset, config={"ops": {asset.op.name: {"inputs": {"src": config}}}})
    assert any(f"is not used: {next(iter(config))}" in line for line in lake.logs(run))


def test_an_ordinary_asset_refuses_a_snapshot_in_its_config(lake):
    source = iceberg_source(lake.name("src"))

    @dg.asset(ins={"rows": dg.AssetIn(source.key, input_manager_key="ips")})
    def report(rows):
        pass

    config = {"ops": {"report": {"inputs": {"rows": {"to_snapshot": str(lake.head("src"))}}}}}
    with pytest.raises(IPSError, match=r"\['to_snapshot'\] would do nothing"):
        lake.run(source, report, config=config)


def test_a_consumer_takes_every_setting_from_the_environment(lake, monkeypatch):
    def variable(value):
        name = f"V{uuid.uuid4().hex}"
        monkeypatch.setenv(name, value)
        return dg.EnvVar(name)

    catalog = IcebergCatalog(
        name=variable("lake"),
        properties={key: variable(value) for key, value in lake.catalog.properties.items()},
        spark_properties={ZONE: variable("Europe/Oslo")},
        jars=[variable("iceberg.jar")],
    )
    source, icdc = variable(lake.name("src")), variable(lake.manager.icdc_namespace)
    consumer = Consumer(
        catalog, variable("mailer"), table=variable(lake.name("cursors")), icdc_namespace=icdc
    )
    capture = Capture.from_json(catalog, consumer.capture(source, branch=variable("main")).to_json())
    assert capture.changes.table.startswith(f"lake.{lake.manager.icdc_namespace}.mailer")
    capture.commit()
    assert Consumer(lake.catalog, "mailer", table=lake.name("cursors")).capture(lake.name("src")).is_empty
    with changes_between(catalog, source, from_snapshot=None, icdc_namespace=icdc) as changes:
        assert changes.to_snapshot == lake.head("src")
    settings = catalog.spark_config()
    assert (settings["spark.jars"], settings["spark.sql.catalog.lake.type"]) == ("iceberg.jar", "jdbc")


def test_an_unset_time_zone_is_named(lake):
    zone = {ZONE: dg.EnvVar("NO_SUCH_ZONE")}
    catalog = IcebergCatalog(name="lake", properties=lake.catalog.properties, spark_properties=zone)
    with pytest.raises(IPSError, match="NO_SUCH_ZONE, which is not set"):
        Consumer(catalog, "mailer", table=lake.name("cursors")).capture(lake.name("src"))


def test_an_environment_variable_in_spark_config_reaches_spark(lake, monkeypatch):
    monkeypatch.setenv("ZONE", "Europe/Oslo")
    monkeypatch.setattr("dagster_ips.spark.session.active_session", lambda: None)
    start = mock.Mock(side_effect=RuntimeError)
    monkeypatch.setattr("dagster_pyspark.resources.spark_session_from_config", start)
    pyspark = LazyPySparkResource(spark_config={ZONE: dg.EnvVar("ZONE")})
    manager = IPSIOManager(catalog=lake.catalog, pyspark=pyspark)
    with dg.build_resources({"ips": manager}) as resources, resources.ips.environment() as env:
        assert env.sessions.time_zone() == "Europe/Oslo"
        with pytest.raises(IPSError, match="Spark did not start"):
            env.sessions.get("any.table")
    assert start.call_args.args[0][ZONE] == "Europe/Oslo"


@pytest.mark.parametrize("options", [{"full_refresh": "false"}, {"columns": {"a": "id"}}])
def test_a_consumer_refuses_an_option_that_it_would_misread(lake, options):
    with pytest.raises(IPSError, match=next(iter(options))):
        Consumer(lake.catalog, "mailer", table=lake.name("cursors")).capture(lake.name("src"), **options)


DEFINITIONS = """
import dagster as dg, dagster_ips as ips
src = ips.iceberg_source("{namespace}.src")
out = ips.incremental_asset("{namespace}.{name}", sources={{"src": src}}, strategy=ips.AppendRows())
manager = ips.IPSIOManager(catalog=ips.IcebergCatalog(name="lake", properties={properties}))
defs = dg.Definitions([src, out(lambda src: src)], resources={{"ips": manager}})
"""


@pytest.fixture
def workspace(lake, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, more=""):
        given = {"namespace": lake.namespace, "properties": dict(lake.catalog.properties)}
        (tmp_path / f"{name}.py").write_text(DEFINITIONS.format(name=name, **given))
        (tmp_path / f"{name}.yaml").write_text(
            f"load_from: [python_file: {{relative_path: {name}.py, {more}}}]"
        )
        return ["-w", str(tmp_path / f"{name}.yaml")]

    return write


def test_every_workspace_on_the_command_line_is_loaded(lake, workspace):
    done = CliRunner().invoke(main, ["status", "--json", *workspace("a"), *workspace("b")])
    assert [asset["table"] for asset in json.loads(done.stdout)] == [lake.name("a"), lake.name("b")]


def test_a_misspelt_field_of_a_workspace_is_refused(workspace):
    done = CliRunner().invoke(main, ["status", *workspace("a", "atribute: defs")])
    assert done.exit_code == 2 and "no field ['atribute']" in done.stderr


def test_config_for_a_function_that_takes_none_is_refused(workspace):
    done = CliRunner().invoke(main, ["verify", "--config", '{"rate": 2}', *workspace("a")])
    assert done.exit_code == 2 and "takes config" in done.stderr
