"""Under a declared strategy, an edit with no new `code_version` is noticed, and rebuilds nothing."""

import dagster as dg
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows
from tests.derived import unchecked
from tests.test_components import incremental, load, project


def warnings_of(lake, asset):
    return " ".join(ips.status(lake.defs(asset))[0].warnings)


def batch(lake, asset, **options):
    lake.insert("t", "(1)")
    run = lake.run(asset, **options)
    assert run["mode"] == "incremental"
    return " ".join(line for line in lake.logs(run) if "old and new logic" in line)


def test_an_edit_warns_until_the_target_is_accepted_or_rebuilt(lake):
    def asset(function, **options):
        return lake.asset("out", AppendRows(), function, {"t": "t"}, **options)

    lake.create("t", "v int")
    lake.run(asset(lambda t: t.selectExpr("v * 2 AS v")))
    reworded = asset(lambda t: t.select((F.col("v") * 2).alias("v")))
    assert (batch(lake, reworded), warnings_of(lake, reworded)) == ("", "")

    tripled = asset(lambda t: t.selectExpr("v * 3 AS v"))
    assert "would mix old and new logic" in warnings_of(lake, tripled)
    assert "change code_version" in batch(lake, tripled) and "--to current" in batch(lake, tripled)
    assert "mixes old and new logic" in warnings_of(lake, tripled)
    assert lake.rows("out") == [(2,), (3,), (3,)]
    ips.reset(lake.defs(tripled), to="current")
    assert (warnings_of(lake, tripled), batch(lake, tripled)) == ("", "")

    hidden = unchecked(lambda t: t)
    assert batch(lake, asset(hidden))
    assert lake.run(asset(hidden, code_version="2"))["mode"] == "full"
    assert warnings_of(lake, asset(hidden, code_version="2")) == ""


class Settings(dg.Config):
    factor: int = 1
    note: str = ""


def test_config_counts_as_an_edit_if_it_changes_the_query(lake):
    def scaled(t, config: Settings):
        return t.select((F.col("v") * config.factor).alias("v"))

    def given(**config):
        return {"ops": {asset.op.name: {"config": config}}}

    lake.create("t", "v int")
    asset = lake.asset("out", AppendRows(), scaled, {"t": "t"})
    lake.run(asset)
    assert not batch(lake, asset, config=given(note="only a note"))
    assert batch(lake, asset, config=given(factor=2))
    assert "mixes old and new logic" in warnings_of(lake, asset)


def test_letter_case_in_yaml_rebuilds_only_where_it_changes_the_rows(lake):
    def run(query):
        defs = load({"defs.yaml": project({"query": query}, namespace=lake.namespace)})
        return lake.run(*incremental(defs))

    lake.create("plays", "v int")
    lake.insert("plays", "(1)")
    run("SELECT to_json(struct(v AS a)) AS j FROM plays")
    same = run("select TO_JSON(struct(V as a)) as j from Plays")
    assert (same["mode"], same["rows_written"], same["verdict"]) == ("incremental", 0, "fits")
    assert run("select TO_JSON(struct(V as A)) as j from Plays")["mode"] == "full"
    assert lake.rows("out") == [('{"A":1}',)]
