"""Every public name has a docstring in Google style, with an example that runs."""

import datetime as dt
import inspect
import re
import sys
import textwrap
import types

import dagster as dg
import pyarrow as pa
import pydantic
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import components
from dagster_ips.testing import ThrowawayLake
from tests.lake import QUIET
from tests.test_components import load

PUBLIC = {name: getattr(module, name) for module in (ips, components) for name in module.__all__}
PUBLIC["ThrowawayLake"] = ThrowawayLake
# Users never call these: the library builds or raises them, or Dagster reads their attributes from YAML.
NOT_CALLED = {"Capture", "Changes", "IPSError", *components.__all__}
NEVER_RAISE = {"AppendRows", "ChangeRange", "IPSError"}
PLAYS = ips.iceberg_source("raw.plays")


def section(name, title):
    """A section of the name's own docstring, as `inspect.getdoc` would fall back on a base class's."""
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    found = re.search(rf"^(?:{title}):\n(.*?)(?=^\S|\Z)", text, re.MULTILINE | re.DOTALL)
    return textwrap.dedent(found[1]) if found else ""


def example(name, language):
    found = re.search(rf"```{language}\n(.*?)```", section(name, "Example"), re.DOTALL)
    assert found, f"{name} has no example in {language}"
    return found[1]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_gives_the_arguments_the_result_and_the_errors(name):
    value = PUBLIC[name]
    is_model = isinstance(value, type) and issubclass(value, pydantic.BaseModel)
    if name not in NOT_CALLED:
        arguments = value.model_fields if is_model else inspect.signature(value).parameters
        assert re.findall(r"^\**(\w+):", section(name, "Args"), re.MULTILINE) == list(arguments)
    assert isinstance(value, type) or section(name, "Returns|Yields")
    assert name in NEVER_RAISE or section(name, "Raises")


@pytest.fixture(scope="module")
def project(spark, tmp_path_factory):
    """What the examples assume: `raw.plays` in a local catalog, and `my_project`, whose asset has run."""
    folder = tmp_path_factory.mktemp("examples")
    catalog = ips.IcebergCatalog.local(folder / "warehouse")
    tables = catalog.load()
    tables.create_namespace("raw")
    for day in (2, 1):
        rows = pa.table({"account": ["ann", "bob"], "day": [dt.date(2026, 1, day)] * 2, "seconds": [5, 700]})
        tables.create_table_if_not_exists("raw.plays", rows.schema).append(rows)

    @ips.incremental_asset(
        "playback.totals", sources={"plays": PLAYS}, strategy=ips.RecomputeKeys(["account"])
    )
    def totals(plays):
        return plays.groupBy("account").agg(F.sum("seconds").alias("seconds"))

    module = types.ModuleType("my_project")
    module.defs = dg.Definitions(assets=[PLAYS, totals], resources={"ips": ips.IPSIOManager(catalog=catalog)})
    # The shared session has another catalog of this name. createDataFrame makes its session the active one.
    session = spark.newSession()
    for key, value in catalog.spark_config().items():
        if key.startswith("spark.sql.catalog."):
            session.conf.set(key, value)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(sys.modules, module.__name__, module)
        try:
            session.createDataFrame([], "id int")
            dg.materialize([PLAYS, totals], resources=module.defs.resources, run_config=QUIET)
            yield module.defs
        finally:
            spark.createDataFrame([], "id int")


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - set(components.__all__)))
def test_a_python_example_runs_and_so_does_what_it_defines(name, project):
    code, names = example(name, "python"), {"__name__": "example"}
    assert re.search(rf"\b{name}\b", code)
    exec(compile(code, f"<example of {name}>", "exec", dont_inherit=True), names)
    for value in names.values():
        if isinstance(value, dg.AssetsDefinition):
            dg.materialize([PLAYS, value], resources=project.resources, run_config=QUIET)
        elif isinstance(value, dg.JobDefinition):
            value.execute_in_process(resources=project.resources, run_config=QUIET)
        elif isinstance(value, dg.SensorDefinition):
            with (
                dg.DagsterInstance.ephemeral() as instance,
                dg.build_sensor_context(
                    instance, definitions=names["defs"], resources=project.resources
                ) as context,
            ):
                tick = value.evaluate_tick(context)
            assert tick.skip_message == "playback/totals: up to date"
        elif isinstance(value, dg.Definitions):
            dg.Definitions.validate_loadable(value)


@pytest.mark.parametrize("name", components.__all__)
def test_a_yaml_example_loads(name):
    text = example(name, "yaml")
    assert f"type: dagster_ips.{name}\n" in text
    shared = "" if name == "IPSComponent" else f"---\n{example('IPSComponent', 'yaml')}"
    dg.Definitions.validate_loadable(load({"defs.yaml": text + shared}))
