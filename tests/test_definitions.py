"""Bad definitions fail at load, and an asset stays a plain function."""

import os
import subprocess
import sys
import types

import dagster as dg
import pytest

import dagster_ips as ips
from tests.without_java import run_without_java

RAW = ips.iceberg_source("raw.plays")
MANAGER = ips.IPSIOManager(catalog=ips.IcebergCatalog(name="unused"))


def define(function=lambda rows: rows, **options):
    defaults = {"table": "out.plays", "sources": {"rows": RAW}, "strategy": ips.AppendRows()}
    return ips.incremental_asset(**{**defaults, **options})(function)


def land(function=lambda spark: spark, **options):
    return ips.landing_asset("raw.plays", partition_by="days(ts)", checkpoint="unused", **options)(function)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: define(lambda other: other), r"no parameter for \['rows'\]"),
        (lambda: define(lambda rows, extra: rows), r"\['extra'\] are not in sources"),
        (lambda: define(lambda a, b: a, sources={"a": RAW, "b": RAW}), "exactly one source"),
        (lambda: define(lambda: 1, sources={}), "sources is empty"),
        (lambda: define(table="plays"), "namespace.table"),
        (lambda: define(table="raw.plays", key="x"), "reads its own target"),
        (lambda: define(strategy=ips.AppendRows), "Give an instance"),
        (lambda: define(sources={"rows": dg.AssetKey("dbt")}), r"Source\(asset, table="),
        (lambda: define(partition_by=["weeks(ts)"]), "not an Iceberg transform"),
        (lambda: define(partitions_def=dg.DailyPartitionsDefinition("2026-01-01")), "partition_expr"),
        (lambda: define(fallback="skip"), "fallback is 'skip'. It must be 'full_refresh' or 'fail'"),
        (lambda: define(gruop_name="x"), "gruop_name"),
        (lambda: define(strategy=ips.RecomputeRange("d", complete_only=True)), "event_time"),
        (
            lambda: define(
                strategy=ips.RecomputeKeys(["a"]), sources={"rows": ips.Source(RAW, deletes="ignore")}
            ),
            "history",
        ),
        (lambda: ips.MergeRows([]), "one or more column names"),
        (lambda: ips.RecomputeKeys([]), "one or more column names"),
        (lambda: ips.RecomputeRange("d", grain="week"), "grain is 'week'"),
        (lambda: ips.MergeAggregates(["a"], sum=["a"]), "twice"),
        (lambda: ips.Source(RAW, start="earliest"), "start is 'earliest'"),
        (lambda: ips.Source(RAW, max_rows=0), "raw.plays: max_rows is 0. It must be greater than 0"),
        (lambda: ips.Source(RAW, columns={"day": 1}), "Its item 1 must be a valid string"),
        (lambda: ips.Audit("a"), "either expect"),
        (lambda: ips.Audit("a", violations="SELECT 1"), "violations is .* must be callable"),
        (lambda: ips.Audit("a", expect="x", blocking="false"), "blocking is 'false'"),
        (lambda: define(audits=ips.Audit("a", expect="x")), "list of Audit"),
        (lambda: define(linger_seconds=float("nan")), "linger_seconds is nan"),
        (lambda: define(linger_seconds="5"), "linger_seconds is '5'"),
        (lambda: define(strategy=ips.RecomputeRange("d", complete_only="false")), "complete_only is 'false'"),
        (lambda: define(table_properties={"owner": None}), r"\['owner'\] have no value"),
        (lambda: define(table_properties={"owner": dg.EnvVar("USER")}), "get_value"),
        (lambda: define(tags={"ips/full_refresh": "true"}), "is a run tag"),
        (lambda: land(op_tags={"ips/adopt_checkpoint": "raw.plays"}), "is a run tag"),
        (lambda: define(lambda rows, b: rows, lookups={"b": ips.Source(RAW, max_rows=1)}), "is read whole"),
        (lambda: ips.build_ips_sensor(backoff_seconds=float("nan")), "backoff_seconds is nan"),
        (lambda: ips.build_maintenance_job(["a.b"], small_file_mb=float("nan")), "small_file_mb"),
    ],
)
def test_a_bad_definition_fails_at_load(build, message):
    with pytest.raises(ips.IPSError, match=message):
        build()


def test_calling_an_asset_calls_its_function():
    asset = define(lambda rows: rows + 1)
    assert asset(1) == asset(rows=1) == 2


def in_a_module(asset):
    module = types.ModuleType("assets")
    module.asset = asset
    return module


COPIES = {
    "map_asset_specs": lambda a: dg.map_asset_specs(lambda s: s.replace_attributes(group_name="g"), [a])[0],
    "new_metadata": lambda a: a.map_asset_specs(lambda s: s.replace_attributes(metadata={"a": 1})),
    "definitions": lambda a: dg.Definitions([a]).map_asset_specs(func=lambda s: s).assets[0],
    "with_attributes": lambda a: a.with_attributes(metadata_by_key={a.key: {"a": 1}}),
    "with_hooks": lambda a: a.with_hooks({dg.success_hook(name="hook")(lambda context: None)}),
    "with_resources": lambda a: dg.with_resources([a], {"ips": MANAGER})[0],
    "key_prefix": lambda a: dg.load_assets_from_modules([in_a_module(a)], key_prefix="prod")[0],
    "subset": lambda a: a.subset_for({a.key}, None),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_of_an_asset_is_the_plain_function_too(copy):
    audited = define(lambda rows: rows + 1, audits=[ips.Audit("a", expect="true")])
    assert copy(audited)(1) == 2
    if copy is not COPIES["subset"]:
        assert copy(land(lambda spark: spark + 2))(spark=1) == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: land(trigger_seconds=1), "without run_seconds"),
        (
            lambda: define(
                strategy=ips.RecomputeKeys(["day"]), sources={"rows": ips.Source(RAW, columns={"dya": "d"})}
            ),
            r"maps the columns \['dya'\]",
        ),
    ],
)
def test_an_argument_that_has_nothing_to_act_on_warns(build, message):
    with pytest.warns(UserWarning, match=message):
        build()


def test_one_table_can_be_two_sources_under_another_resource_key(tmp_path):
    source = ips.iceberg_source("raw.plays", io_manager_key="lake")
    asset = define(
        lambda a, b: a,
        sources={"a": source, "b": source},
        strategy=ips.RecomputeKeys(["k"]),
        io_manager_key="lake",
    )
    manager = ips.IPSIOManager(catalog=ips.IcebergCatalog.local(tmp_path))
    dg.Definitions.validate_loadable(dg.Definitions([source, asset], resources={"lake": manager}))
    with pytest.raises(ips.IPSError, match=r"raw\.plays: no such table"):
        dg.materialize([source, asset], resources={"lake": manager})


def test_ranges_merge_and_unite():
    first, second = ips.ChangeRange(((1, 2), (9, 9))), ips.ChangeRange(((3, 4), (20, None)), has_nulls=True)
    both = first | second
    assert (both.intervals, both.lower, both.upper, both.has_nulls) == (
        ((1, 4), (9, 9), (20, None)),
        1,
        None,
        True,
    )
    assert both.at_most(2).intervals == ((1, 9), (20, None))


ONE_RUN = """
import sys, dagster as dg, pyarrow as pa, dagster_ips as ips
catalog, raw = ips.IcebergCatalog.local(sys.argv[1]), ips.iceberg_source("raw.plays")
catalog.load().create_namespace("raw")
catalog.load().create_table("raw.plays", pa.schema([("id", pa.int64())]))
define = ips.incremental_asset("out.plays", sources={"rows": raw}, strategy=ips.AppendRows())
asset = define(lambda rows: rows)
dg.materialize([raw, asset], resources={"ips": ips.IPSIOManager(catalog=catalog)})
"""


@pytest.mark.breadth
def test_missing_java_gets_one_clear_message(tmp_path):
    env = {**os.environ, "JAVA_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", ONE_RUN, tmp_path], env=env, capture_output=True, text=True)
    assert "out.plays: Spark needs Java" in done.stderr.splitlines()[-1]


@pytest.mark.breadth
def test_the_sensor_starts_no_jvm_for_an_eager_pyspark_resource_and_a_run_does(tmp_path):
    script = ONE_RUN.partition("dg.materialize")[0].replace("sys.argv[1]", "'.'")
    printed = run_without_java(
        tmp_path,
        script,
        "from dagster_pyspark import PySparkResource",
        "manager = ips.IPSIOManager(catalog=catalog, pyspark=PySparkResource(spark_config={}))",
        "sensor, resources = ips.build_ips_sensor(), {'ips': manager}",
        "defs = dg.Definitions([raw, asset], sensors=[sensor], resources=resources)",
        "instance = dg.DagsterInstance.ephemeral()",
        "with dg.build_sensor_context(instance, definitions=defs, resources=resources) as context:",
        "    print(len(sensor.evaluate_tick(context).run_requests))",
        "plain = dg.asset(name='plain', io_manager_key='ips')(lambda: None)",
        "print(dg.materialize([plain], resources=resources, raise_on_error=False).success)",
    )
    assert printed.split() == ["1", "False"]


def test_a_session_of_an_unknown_spark_with_its_own_jars_is_used(lake, monkeypatch):
    monkeypatch.setattr(type(lake.spark), "version", "4.2.0")
    with lake.manager.environment() as env:
        assert env.sessions.get("a.b") is lake.spark


def test_a_new_target_that_is_named_with_its_catalog_is_refused(lake):
    lake.create("src", "id int")
    sources = {"rows": lake.source("src")}
    asset = ips.incremental_asset(lake.full_name("out"), sources=sources)(lambda rows: rows)
    with pytest.raises(ips.IPSError, match=f"starts with the catalog's.*Write {lake.name('out')},"):
        lake.run(asset)
    assert not lake.access.has_namespace(lake.catalog.name)
