"""Assets from SQL text, views, and `explain` and `status` on a whole project."""

import io
import re

import dagster as dg
import pytest
from rich.console import Console

import dagster_ips as ips
from dagster_ips.assets.incremental import find_incremental
from dagster_ips.cli import display
from dagster_ips.errors import DefinitionError
from tests.test_components import append, incremental, load
from tests.without_java import examples

INCREMENTAL = ips.Auto(refresh="incremental")
PLAYS = {"plays": ips.iceberg_source("raw.plays")}


def shown(show, results):
    console = Console(file=io.StringIO())
    show(console, results)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_a_view_is_inlined_at_any_depth_and_an_edit_of_it_rebuilds_its_reader(lake):
    def totals(least, name="long"):
        plays = ips.View("all", "SELECT who AS account, n FROM raw", sources={"raw": lake.source("plays")})
        long = ips.View(name, f"SELECT * FROM plays WHERE n >= {least}", sources={"plays": plays})

        @ips.incremental_asset(lake.name("out"), sources={"long": long, "plays": plays}, strategy=INCREMENTAL)
        def asset(long, plays):
            return long.union(plays).groupBy("account").sum("n")

        return asset

    append(lake, "plays", who=["ann", "ann"], n=[1, 10])
    lake.run(totals(5))
    append(lake, "plays", who=["bob"], n=[7])
    assert lake.run(totals(5, "renamed")).modes == ["incremental"]
    assert lake.rows("out") == [("ann", 21), ("bob", 14)]
    assert lake.run(totals(8)).modes == ["full"]
    assert lake.rows("out") == [("ann", 21), ("bob", 7)]
    assert sorted(lake.access.tables(lake.namespace)) == [lake.name("out"), lake.name("plays")]


@pytest.mark.breadth
def test_the_documented_sql_asset_follows_the_table_behind_its_view(lake):
    names = {}
    exec(re.sub(r"\b(shop|mart)\.", f"{lake.namespace}.", examples("queries.md")[1]), names)
    append(lake, "orders", id=[1, 2, 3], customer_id=[7, 7, 7], amount=[5, 6, -1])
    lake.run(names["spend"])
    assert lake.rows("spend") == [(7, 11, 2)]


@pytest.mark.breadth
def test_a_view_among_the_lookups_triggers_nothing(lake):
    banned = ips.View("banned", "SELECT id FROM users WHERE bad = 1", sources={"users": lake.source("users")})
    query = "SELECT id FROM plays ANTI JOIN banned USING (id)"
    asset = ips.sql_asset(
        lake.name("out"), query, sources={"plays": lake.source("plays")}, lookups={"banned": banned}
    )
    append(lake, "plays", id=[1, 2])
    append(lake, "users", id=[1, 2], bad=[1, 0])
    lake.run(asset)
    append(lake, "users", id=[2], bad=[1])
    lake.run(asset)
    assert lake.rows("out") == [(2,)]


def test_explain_and_status_summarize_a_project_that_has_never_run(lake):
    def step(table, query, upstream):
        return ips.sql_asset(lake.name(table), query, sources={"up": upstream})

    append(lake, "plays", id=[1], n=[2])
    nested = "SELECT id, tinyint(n) AS n, map('k', array(struct(n))) AS m FROM up"
    a = step("a", nested, lake.source("plays"))
    b = step("b", "SELECT id, max(m['k'][0].n + n) AS n FROM up GROUP BY id", a)
    c = step("c", "SELECT n FROM up WHERE rand() < 0.5", b)
    d = step("d", "SELECT nothing FROM up", c)
    defs = lake.defs(a, b, c, d, step("e", "SELECT * FROM up", d))
    results = ips.explain(defs)
    assert f"{lake.name('a')} by id: skips files" in results[1].text
    assert re.search(r"\.d, which does not exist yet.*`nothing`", results[4].text)
    lines = shown(display.show_explanations, results)
    assert [line.split()[1] for line in lines[:5]] == ["incremental", "incremental", "full", "error", "error"]
    assert lines[5] == "5 assets: 2 incremental, 2 error, 1 full"
    assert lake.access.tables(lake.namespace) == [lake.name("plays")]
    lines = shown(display.show_status, ips.status(defs))
    assert (len(lines), lines[5]) == (7, "5 assets: 5 never run")


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: ips.sql_asset("a.b", "SELECT * FROM raw.other", sources=PLAYS), "never reads the source"),
        (lambda: ips.sql_asset("a.b", "totals.sql", sources=PLAYS), "pathlib.Path of a file"),
        (lambda: ips.sql_asset("a.b", "TABLE plays", sources=PLAYS, partitoin_by=[]), "takes no argument"),
        (lambda: ips.View("v", "DROP TABLE plays", sources=PLAYS), "It must be a query"),
        (lambda: ips.View("v", "SELECT 1", sources={}), "sources is empty"),
        (lambda: ips.Source(ips.View("v", "TABLE plays", sources=PLAYS), pin=False), "takes no options"),
    ],
)
def test_a_mistake_fails_at_load(define, cause):
    with pytest.raises(DefinitionError, match=cause):
        define()


VIEWS = """
type: dagster_ips.IcebergSourceComponent
attributes: {{table: raw.plays}}
---
type: dagster_ips.ViewComponent
attributes: {{name: inner, sources: {{plays: {inner}}}, query: view.sql}}
---
type: dagster_ips.ViewComponent
attributes: {{name: outer, sources: {{plays: inner}}, query: TABLE plays}}
---
type: dagster_ips.IncrementalAssetComponent
attributes: {{table: mart.out, sources: {{v: {read}}}, query: TABLE v}}
"""


def load_views(inner="{table: raw.plays, max_rows: 5}", read="outer"):
    return load({"defs.yaml": VIEWS.format(inner=inner, read=read), "view.sql": "SELECT * FROM plays"})


def test_an_asset_in_yaml_gets_the_tables_behind_its_views_with_their_options():
    (asset,) = incremental(load_views())
    assert asset.dependency_keys == {dg.AssetKey(["raw", "plays"])}
    assert find_incremental(asset.get_asset_spec()).definition.sources["raw__plays"].max_rows == 5


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [({"inner": "outer"}, "reads itself"), ({"read": "{table: outer, max_rows: 1}"}, "takes no")],
)
def test_a_mistake_with_a_view_in_yaml_fails_at_load(mistake, cause):
    with pytest.raises(Exception) as raised:
        load_views(**mistake)
    assert cause in f"{raised.value} {raised.value.__cause__}"
