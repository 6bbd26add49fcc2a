"""Every type and name passes through, the target follows its source, and each fallback gives its reason."""

import dagster as dg
import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import FixedType, LongType, NestedField, UUIDType
from pyspark.sql import functions as F

from dagster_ips import AppendRows, Audit, Auto, IPSError, MergeRows, RecomputeKeys, reset
from dagster_ips.assets.whole_table import write_whole
from dagster_ips.iceberg.schema import columns
from tests.lake import AS_IF_LARGE, MERGE_ON_READ

# Column, type, and two values that a careless comparison would take for equal or mangle.
KEYS = [
    ("`select`", "int", "NULL", "1"),
    ("`a b`", "double", "double('NaN')", "1.5"),
    ("`x.y`", "string", f"'{'é' * 40}a'", f"'{'é' * 40}\\'`${{a}}'"),
    ("Money", "decimal(38,10)", "-0.0000000001", "1234567890123456789012345678.0123456789"),
    ("ts", "timestamp", "TIMESTAMP '1969-12-31 23:59:59.999999'", "TIMESTAMP '2026-01-01 00:00:00.000001'"),
    ("ntz", "timestamp_ntz", "TIMESTAMP_NTZ '0001-01-01 00:00:00'", "TIMESTAMP_NTZ '2026-03-08 02:30:00.5'"),
    ("b", "binary", "X'00'", "X'ff'"),
    ("flag", "boolean", "true", "false"),
    ("s", "struct<a:array<int>>", "named_struct('a', array(1, NULL))", "NULL"),
]
VALUES = [
    ("zero", "float", "0.0F", "-0.0F"),
    ("m", "map<string,array<double>>", "map('a', array(0.0D))", "map('a', array(-0.0D))"),
    ("v", "variant", "CAST('2026-01-01' AS variant)", "CAST(DATE '2026-01-01' AS variant)"),
]


def same(rows):
    return rows


@pytest.mark.breadth
def test_every_type_and_odd_name_works_as_a_key_and_as_a_value(lake):
    def shown(table):
        parts = [f"string({c[0]})" for c in KEYS + VALUES] + ["schema_of_variant(v)", "n"]
        return lake.query(f"SELECT {', '.join(parts)} FROM @{table}")

    names = [key[0].strip("`") for key in KEYS]
    with lake.setting("spark.sql.session.timeZone", "Asia/Kathmandu"):
        lake.create(
            "src",
            ", ".join(f"{c[0]} {c[1]}" for c in KEYS + VALUES) + ", n int",
            properties={"format-version": 3},
        )
        firsts = [value[2] for value in VALUES]
        rows = [[key[2] for key in KEYS], *([key[3] for key in KEYS[1:]] for _ in range(3))]
        rows = [row if i == 0 else [str(i), *row] for i, row in enumerate(rows)]
        for n, row in enumerate(rows):
            lake.sql(f"INSERT INTO @src SELECT {', '.join([*row, *firsts])}, {n}")
        one = lake.asset(
            "one",
            MergeRows(names),
            same,
            {"rows": lake.source("src", range_columns=names[:-1])},
            partition_by=["bucket(2, select)"],
        )
        two = lake.asset("two", RecomputeKeys(names), same, {"rows": one})
        lake.run(one, two)
        changes = ", ".join(f"{v[0]} = IF(n IN (0, {i + 1}), {v[3]}, {v[0]})" for i, v in enumerate(VALUES))
        lake.sql(f"UPDATE @src SET {changes}")
        run = lake.run(one, two)
        assert (run.modes, run["rows_written"]) == (["incremental"] * 2, 4)
        assert shown("two") == shown("src")


def test_the_target_follows_added_and_widened_columns_even_with_no_new_snapshot(lake):
    lake.create("src", "id int, s struct<a:int>, price decimal(5,2)")
    lake.insert("src", "(1, named_struct('a', 1), 1.5)")
    copy = lake.asset("copy", MergeRows(["id"]), same, {"rows": "src"}, partition_by=["id"])
    lake.run(copy)
    lake.sql("ALTER TABLE @src ADD COLUMNS (note string FIRST, s.b int)")
    lake.sql("ALTER TABLE @src ALTER COLUMN id TYPE bigint")
    assert lake.run(copy)["mode"] == "incremental"
    assert lake.state("copy").fields["id",].type == "long"

    lake.sql("ALTER TABLE @src ALTER COLUMN price TYPE decimal(9,2)")
    lake.sql("ALTER TABLE @copy ADD PARTITION FIELD bucket(2, id)")
    lake.sql("UPDATE @src SET note = 'x'")
    lake.insert("src", "('y', 5000000000, named_struct('a', 2, 'b', 3), 1234567.5)")
    assert lake.run(copy)["mode"] == "incremental"
    assert lake.query("SELECT note, id, s, price FROM @copy") == lake.rows("src")
    assert len(lake.state("copy").spec) == 2


@pytest.mark.breadth
def test_each_fallback_cause_has_its_reason_and_fail_changes_nothing(lake):
    def asset(function=same, strategy=None, source="src", **options):
        return lake.asset("out", strategy or AppendRows(), function, {"rows": source}, **options)

    def rebuilds(because, *arguments, **options):
        head = lake.head("out")
        with pytest.raises(IPSError, match=f"out: .*{because}.*fallback is 'fail'.*ips/full_refresh=true"):
            lake.run(asset(*arguments, fallback="fail", **options))
        assert lake.head("out") == head
        run = lake.run(asset(*arguments, **options))
        assert run["mode"] == "full" and because in run["reason"]

    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 1)")
    lake.run(asset())
    lake.sql("ALTER TABLE @src DROP COLUMN v")
    lake.sql("ALTER TABLE @src ADD COLUMN v int")
    rebuilds("now means another field")
    assert lake.rows("out") == [(1, None)]

    lake.sql("ALTER TABLE @src ADD COLUMN w int")
    rebuilds("gained the column w", lambda rows: rows.fillna(0, ["w"]))
    assert lake.rows("out") == [(1, None, 0)]
    lake.insert("src", "(2, 2, 2)")
    rebuilds("lost the column w", lambda rows: rows.drop("w"))
    lake.insert("src", "(3, 3, 3)")
    rebuilds("retyped the column v", lambda rows: rows.select("id", F.col("v").cast("string")))
    assert (lake.rows("out"), columns(lake.state("out").fields)) == (
        [(1, None), (2, "2"), (3, "3")],
        ["id", "v"],
    )

    lake.sql("DROP TABLE @src")
    lake.create("src", "id int")
    rebuilds("recreated")
    assert lake.rows("out") == []
    rebuilds("code_version", code_version="2")
    with lake.setting("spark.sql.session.timeZone", "Asia/Tokyo"):
        rebuilds("time zone", code_version="2")
    rebuilds("strategy", same, RecomputeKeys(["id"]))
    rebuilds("columns", same, RecomputeKeys(["id"]), lake.source("src", columns={"id": "id + 0"}))
    lake.create("other", "id int")
    rebuilds("sources", same, RecomputeKeys(["id"]), "other")
    lake.sql("CREATE OR REPLACE TABLE @out USING iceberg AS SELECT 5 AS id")
    rebuilds("the cursor is gone", same, RecomputeKeys(["id"]), "other")
    assert lake.rows("out") == []


def test_a_renamed_column_needs_a_refresh_and_a_reset_past_it_warns(lake):
    lake.create("src", "id int, x int")
    lake.insert("src", "(1, 1)")
    asset = lake.asset("out", AppendRows(), same, {"rows": "src"})
    lake.run(asset)
    lake.sql("ALTER TABLE @src RENAME COLUMN x TO z")
    defs = dg.Definitions(lake.with_upstreams([asset]), resources={"ips": lake.manager})
    assert "will be NULL" in reset(defs, to="current", confirm=lambda _: False).warnings[0]
    assert lake.run(asset)["mode"] == "full"
    assert (lake.rows("out"), columns(lake.state("out").fields)) == ([(1, 1)], ["id", "z"])


@pytest.mark.breadth
def test_uuid_and_fixed_columns_work_as_keys_and_ranges(lake):
    # Spark sees UUIDs as strings, and Iceberg orders these two the other way round.
    ids = ["10000000-0000-0000-0000-000000000000", "f0000000-0000-0000-0000-000000000000"]
    fields = (
        NestedField(1, "u", UUIDType()),
        NestedField(2, "f", FixedType(2)),
        NestedField(3, "v", LongType()),
    )
    lake.access.catalog.create_table(lake.name("src"), Schema(*fields))
    lake.insert("src", f"('{ids[0]}', X'0001', 1), ('{ids[1]}', X'ff00', 2)")
    source = {"rows": lake.source("src", range_columns=["u", "f"])}
    keys = lake.asset("keys", RecomputeKeys(["u", "f"]), lambda rows: rows.groupBy("u", "f").sum("v"), source)
    latest = lake.asset("latest", MergeRows(["u", "f"], latest_by="v"), same, source)
    lake.run(keys, latest)
    for change in (
        f"INSERT INTO @src VALUES ('{ids[0]}', X'0001', 5), ('{ids[1]}', X'ff00', 7)",
        "DELETE FROM @src WHERE v = 7",
    ):
        lake.sql(change)
        assert lake.run(keys, latest).modes == ["incremental"] * 2
        assert lake.rows("keys") == lake.query("SELECT u, f, sum(v) FROM @src GROUP BY ALL")
        assert lake.rows("latest") == lake.query("SELECT u, f, max(v) FROM @src GROUP BY ALL")


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("strategy", "mode"), [(Auto("incremental"), "merge-on-read"), (MergeRows(["id"]), "copy-on-write")]
)
def test_the_target_moves_to_version_3_when_its_source_gains_a_variant(lake, strategy, mode):
    lake.create("src", "id int, n int", properties={"format-version": 3})
    lake.insert("src", "(1, 1), (2, 2), (3, -3)")
    audits = [Audit("is_positive", expect="n > 0", on_failure="quarantine")]
    modes = dict.fromkeys(MERGE_ON_READ, mode)
    asset = lake.asset("out", strategy, same, {"rows": "src"}, audits=audits, table_properties=modes)
    lake.run(asset)
    lake.sql("UPDATE @src SET n = 5 WHERE id = 1")
    lake.run(asset)
    lake.sql("ALTER TABLE @src ADD COLUMN v variant")
    lake.sql("INSERT INTO @src SELECT 4, 4, parse_json('4')")
    lake.sql("UPDATE @src SET v = parse_json('[1]') WHERE id IN (2, 3)")

    held_back = lake.asset("out", strategy, same, {"rows": "src"}, table_properties={"format-version": "2"})
    with pytest.raises(IPSError, match="out: the output column v is a variant, which needs format version 3"):
        lake.run(held_back)
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.query("SELECT id, n, to_json(v) FROM @out") == [(1, 5, None), (2, 2, "[1]"), (4, 4, "4")]
    assert lake.query("SELECT id, to_json(v) FROM @out_quarantine") == [(3, "[1]")]


@pytest.mark.parametrize("change", ["*", "string(id) AS id"], ids=["added", "replaced"])
def test_an_ordinary_assets_table_moves_to_version_3_for_a_variant(lake, change):
    with lake.manager.environment() as env:
        write_whole(env, lake.name("out"), lake.spark.range(1))
        write_whole(env, lake.name("out"), lake.spark.range(1).selectExpr(change, "parse_json('[1]') AS v"))
    assert lake.query("SELECT int(id), to_json(v) FROM @out") == [(0, "[1]")]


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_target_that_accepts_any_schema_is_updated(lake, version):
    lake.tune(**AS_IF_LARGE)
    lake.create("src", "id int, n int")
    lake.insert("src", "(1, 1), (2, 2), (NULL, 3)")
    properties = {"format-version": version, "write.spark.accept-any-schema": "true"}
    # Copy-on-write, so that Spark removes the rows in version 2 as well.
    properties |= dict.fromkeys(MERGE_ON_READ, "copy-on-write") if version == "2" else {}
    lake.create("out", "n bigint, id int", properties=properties)
    asset = lake.asset("out", MergeRows(["id"]), same, {"rows": "src"})
    lake.run(asset)
    lake.sql("UPDATE @src SET n = n + 10 WHERE n <> 2")
    assert lake.run(asset)["mode"] == "incremental"
    assert lake.query("SELECT id, n FROM @out") == lake.rows("src")


@pytest.mark.parametrize(
    "name", ["_deleted", "_FILE", "_Pos", "_spec_id", "_partition", "_row_id", "_IPS_weight"]
)
def test_a_reserved_name_is_refused_before_any_write(lake, name):
    with lake.manager.environment() as env, pytest.raises(IPSError, match=f"named {name}, and .* reserves"):
        write_whole(env, lake.name("out"), lake.spark.range(1).toDF(name))
    assert lake.access.tables(lake.namespace) == []


def test_incremental_and_landing_assets_refuse_a_reserved_name(lake, inbox):
    def named(name):
        return lambda rows: rows.withColumn(name, F.lit(False))

    lake.create("src", "id int")
    lake.insert("src", "(1)")
    audits = [Audit("a", expect="id > 0", on_failure="drop")]
    for name, asset in [
        ("_deleted", lake.asset("out", Auto(), named("_deleted"), {"rows": "src"})),
        ("_ips_audit", lake.asset("out", AppendRows(), named("_ips_audit"), {"rows": "src"}, audits=audits)),
        ("_deleted", inbox.asset(change=named("_deleted"))),
    ]:
        with pytest.raises(IPSError, match=f"a column named {name}.*Rename"):
            lake.run(asset)
    assert lake.access.tables(lake.namespace) == [lake.name("src")]
