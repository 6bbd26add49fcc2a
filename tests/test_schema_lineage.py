"""A source's schema change takes the fallback if, and only if, it can alter the output for old rows."""

import uuid

import pandas as pd
import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, Auto, IPSError, MergeRows, RecomputeKeys, reset
from tests.derived import Derived, sql_function, unchecked
from tests.lake import ordered

COLUMNS = "id int, n int, x float, p struct<a:int, b:int>, spare string"
ROW = "(1, 2, 0.1, named_struct('a', 1, 'b', 2), 's')"
WIDEN = ["ALTER COLUMN id TYPE bigint", "ALTER COLUMN x TYPE double", "ALTER COLUMN p.a TYPE bigint"]
HASHED, AS_JSON = "SELECT xxhash64(id) k, n FROM {t}", "SELECT n, to_json(p) j FROM {t}"
ALL_AS_JSON = "SELECT n, to_json(struct(*), map('ignoreNullFields', 'false')) j FROM {t}"


def follow(lake, changes, queries):
    """Each query has its strategy, and the mode that its batch must have."""
    lake.create("t", COLUMNS)
    lake.insert("t", ROW)
    assets = [Derived(lake, q, ["t"], table=f"out{i}", strategy=s) for i, (q, s, _) in enumerate(queries)]
    lake.run(*(each.asset for each in assets))
    for change in changes:
        lake.sql(f"ALTER TABLE @t {change}")
    lake.sql("INSERT INTO @t (id, n, x) VALUES (2, 2, 0.5)")
    for derived, (_, _, mode) in zip(assets, queries, strict=True):
        run = lake.run(derived.asset)
        assert run["mode"] == mode, (derived.table, run["reason"])
        assert mode == "incremental" or "schema" in run["reason"]
        stored = lake.frame(derived.table).select(derived.function(lake.frame("t")).columns)
        assert ordered(stored.collect()) == derived.expected()
    return assets


@pytest.mark.breadth
def test_widening_rebuilds_a_hash_or_a_text_of_the_column_and_nothing_that_keeps_its_value(lake):
    mean = "SELECT id, avg(n) mean, max(x) most FROM {t} GROUP BY id"
    *_, with_state = follow(
        lake,
        WIDEN,
        [
            (HASHED, MergeRows(["k"]), "full"),
            ("SELECT string(x) k, count(*) c FROM {t} GROUP BY 1", RecomputeKeys(["k"]), "full"),
            ("SELECT n, hash(p.a) h FROM {t}", AppendRows(), "full"),
            ("SELECT try_multiply(id + 1, 1073741824) y FROM {t}", AppendRows(), "full"),
            ("SELECT string(x * x) y FROM {t}", Auto("incremental"), "full"),
            ("SELECT id, x AS y, hash(p.b, bigint(id)) h FROM {t} WHERE x > 0", AppendRows(), "incremental"),
            ("SELECT id, sum(x) s, sum(id + 1) i FROM {t} GROUP BY id", RecomputeKeys(["id"]), "incremental"),
            (mean, Auto("incremental"), "incremental"),
        ],
    )
    lake.sql("INSERT INTO @t (id, n, x) VALUES (5000000000, 2, 1e300), (1, 4, 0)")
    with_state.run()


@pytest.mark.parametrize("change", ["DROP COLUMN p.b", "RENAME COLUMN p.b TO c", "ALTER COLUMN p.b FIRST"])
def test_a_changed_field_rebuilds_the_json_of_its_struct_and_no_other_field(lake, change):
    distinct = "SELECT n, count(DISTINCT p) c FROM {t} GROUP BY n", RecomputeKeys(["n"]), "full"
    other = "SELECT p.a FROM {t}", Auto("incremental"), "incremental"
    follow(lake, [change], [(AS_JSON, AppendRows(), "full"), other, *[distinct] * ("DROP" in change)])


@pytest.mark.parametrize("change", ["DROP COLUMN spare", "RENAME COLUMN spare TO z", "ALTER COLUMN x FIRST"])
def test_a_changed_column_rebuilds_what_takes_all_columns(lake, change):
    unused = "SELECT id FROM {t}", AppendRows(), "incremental"
    follow(lake, [change], [(ALL_AS_JSON, AppendRows(), "full"), unused])


@pytest.mark.breadth
def test_a_new_column_or_field_may_be_passed_on_and_rebuilds_what_is_computed_from_it(lake):
    follow(
        lake,
        ["ADD COLUMNS (note string, p.c int)"],
        [
            (ALL_AS_JSON, AppendRows(), "full"),
            (AS_JSON, AppendRows(), "full"),
            (lambda t: t.dropna().select("id"), AppendRows(), "full"),
            (lambda t: t.select("id", F.lit(len(t.columns)).alias("width")), AppendRows(), "full"),
            ("SELECT * FROM {t} WHERE n > 0", Auto("incremental"), "incremental"),
            ("SELECT DISTINCT * FROM {t}", RecomputeKeys(["id"]), "incremental"),
        ],
    )


def test_a_reset_accepts_a_change_that_a_partial_target_would_refuse(lake):
    lake.create("t", COLUMNS)
    lake.insert("t", ROW)
    kept = {"t": lake.source("t", deletes="ignore")}
    asset = Derived(lake, HASHED, ["t"], strategy=AppendRows(), sources=kept).asset
    lake.run(asset)
    lake.sql(f"ALTER TABLE @t {WIDEN[0]}")
    with pytest.raises(IPSError, match=r"can alter old rows, as xxhash64\(.*id\).*nothing was changed"):
        lake.run(asset)
    reset(lake.defs(asset), to="current")
    assert lake.run(asset)["mode"] == "incremental"


def test_a_literal_that_differs_in_every_call_is_not_blamed_on_the_schema(lake):
    lake.create("t", COLUMNS)
    asset = lake.asset(
        "out", AppendRows(), lambda t: t.select("id", F.lit(uuid.uuid4().hex).alias("run")), {"t": "t"}
    )
    lake.run(asset)
    lake.sql("ALTER TABLE @t DROP COLUMN spare")
    run = lake.run(asset)
    assert run["mode"] == "incremental"


@pytest.mark.breadth
def test_widening_rebuilds_a_pandas_udf_whose_integers_overflowed(lake):
    @F.pandas_udf("long")
    def squared(values: pd.Series) -> pd.Series:
        return (values * 50_000) ** 2

    def grouped(t):
        def square(rows):
            return rows.assign(y=(rows["id"] * 50_000) ** 2)[["n", "y"]]

        return t.select("n", "id").groupBy("n").applyInPandas(square, "n int, y long")

    follow(
        lake,
        WIDEN[:1],
        [
            (lambda t: t.select(squared("id").alias("y")), Auto("incremental"), "full"),
            (grouped, RecomputeKeys(["n"]), "full"),
        ],
    )


@pytest.mark.breadth
def test_where_the_query_cannot_be_read_the_old_rows_are_tried_in_both_schemas(lake):
    modes = {AS_JSON: "full", HASHED: "full", "SELECT id, n FROM {t}": "incremental"}
    queries = [(unchecked(sql_function(query, ["t"])), AppendRows(), mode) for query, mode in modes.items()]
    follow(lake, ["DROP COLUMN p.b", WIDEN[0]], queries)


def test_dropping_not_null_changes_no_row_and_rebuilds_nothing(lake):
    lake.create("t", "k int NOT NULL, v int NOT NULL")
    lake.insert("t", "(1, 2)")
    queries = {
        "SELECT k, count(v) n, avg(v) mean FROM {t} WHERE k IS NOT NULL GROUP BY k": Auto("incremental"),
        "SELECT coalesce(v, 0) v FROM {t} WHERE k IS NOT NULL": AppendRows(),
    }
    assets = [
        Derived(lake, q, ["t"], table=f"out{i}", strategy=s) for i, (q, s) in enumerate(queries.items())
    ]
    lake.run(*(each.asset for each in assets))
    for column in ("k", "v"):
        lake.sql(f"ALTER TABLE @t ALTER COLUMN {column} DROP NOT NULL")
    lake.insert("t", "(1, NULL), (NULL, 5), (1, 4)")
    for derived in assets:
        derived.run()
