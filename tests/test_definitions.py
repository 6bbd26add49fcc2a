"""Bad definitions fail at load, and an asset stays a plain function."""

import os
import subprocess
import sys

import dagster as dg
import pytest

import dagster_ips as ips

RAW = ips.iceberg_source("raw.plays")


def define(function=lambda rows: rows, **options):
    defaults = {"table": "out.plays", "sources": {"rows": RAW}, "strategy": ips.AppendRows()}
    return ips.incremental_asset(**{**defaults, **options})(function)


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
        (lambda: define(partition_by=["weeks(ts)"]), "no Iceberg transform"),
        (lambda: define(partitions_def=dg.DailyPartitionsDefinition("2026-01-01")), "partition_expr"),
        (lambda: define(fallback="skip"), "fallback must be"),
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
        (lambda: ips.Source(RAW, max_rows=0), "positive integer"),
        (lambda: ips.Audit("a"), "either expect"),
    ],
)
def test_a_bad_definition_fails_at_load(build, message):
    with pytest.raises(ips.IPSError, match=message):
        build()


def test_calling_an_asset_calls_its_function():
    asset = define(lambda rows: rows + 1)
    assert asset(1) == asset(rows=1) == 2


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


def test_missing_java_gets_one_clear_message(tmp_path):
    env = {**os.environ, "JAVA_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", ONE_RUN, tmp_path], env=env, capture_output=True, text=True)
    assert "out.plays: Spark needs Java" in done.stderr.splitlines()[-1]
