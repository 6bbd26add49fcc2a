"""Assets from YAML and SQL: what they compute, and how their mistakes are reported."""

import datetime as dt
import inspect
import itertools
import re
import textwrap
import time
from decimal import Decimal

import dagster as dg
import pyarrow as pa
import pytest
import yaml
from dagster.components.testing import create_defs_folder_sandbox

from dagster_ips import IcebergSourceComponent, IncrementalAssetComponent, IPSError, RecomputeRange
from dagster_ips.assets.incremental import find_incremental
from dagster_ips.assets.sql.text import SqlText
from tests.derived import record_costs
from tests.lake import ordered
from tests.without_java import examples

UTC = dt.timezone.utc


def load(files):
    """The definitions of a project whose one component folder holds these files."""
    with create_defs_folder_sandbox() as sandbox:
        folder = sandbox.defs_folder_path / "pipeline"
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with sandbox.build_all_defs() as defs:
            return defs


def document(kind, **attributes):
    return {"type": f"dagster_ips.{kind}Component", "attributes": attributes}


def project(*assets, namespace="n", tables=("plays",)):
    usual = {"table": "n.out", "sources": {"plays": "n.plays"}, "strategy": {"type": "AppendRows"}}
    documents = [
        *(document("IncrementalAsset", **{**usual, "query": "SELECT * FROM plays", **a}) for a in assets),
        *(document("IcebergSource", table=f"n.{table}") for table in tables),
    ]
    return re.sub(r"\bn\.", f"{namespace}.", yaml.safe_dump_all(documents, width=1000))


def incremental(defs):
    return [asset for asset in defs.assets if isinstance(asset, dg.AssetsDefinition) and asset.is_executable]


def spec(files):
    return incremental(load(files))[0].get_asset_spec()


def append(lake, table, **columns):
    rows = pa.table(columns)
    lake.access.catalog.create_table_if_not_exists(lake.name(table), rows.schema).append(rows)


def test_the_documented_pipeline_runs_on_its_schedule_and_prunes_its_lookup(lake):
    text = "\n---\n".join(examples("yaml.md", "yaml"))
    defs = load({"defs.yaml": text.replace("shop.", f"{lake.namespace}.")})
    days = [dt.date(2025, 1, day) for day in (1, 2)]
    append(lake, "rates", day=days[:1], rate=[2])
    first_rates = lake.data_files("rates")
    append(lake, "rates", day=days[1:], rate=[3])
    append(lake, "orders", id=[1], day=days[:1], amount=[10])
    lake.run(*incremental(defs))
    record_costs(lake, refresh_seconds=100.0, table="orders_in_euros")
    append(lake, "orders", id=[2], day=days[1:], amount=[10])
    with lake.without(first_rates):
        assert lake.run(*incremental(defs)).modes == ["incremental"] * 2
    for table in ("orders_in_euros", "orders_at_first_rate"):
        assert lake.rows(table) == [(1, days[0], 20), (2, days[1], 30)]

    assert [schedule.cron_schedule for schedule in defs.schedules] == ["0 * * * *"]
    served = defs.resolve_sensor_def("ips_sensor").asset_selection.resolve(defs.resolve_asset_graph())
    assert incremental(defs)[0].key not in served


@pytest.mark.breadth
def test_assets_share_view_names_and_follow_added_and_removed_rows(lake):
    lake.spark.range(1).createOrReplaceTempView("plays")
    append(lake, "plays", id=[1, 2], who=["ann", "bob"], seconds=[5, 7])
    append(lake, "others", id=[9])
    lake.create("log", "id bigint, kind string, is_full boolean")
    ranged = {"plays": {"table": "n.plays", "range_columns": ["id"]}}
    text = project(
        {
            "table": "n.copy",
            "sources": {"plays": "n.others"},
            "query": "select '{x};--' AS s, ID from PLAYS;",
        },
        {
            "table": "n.sums",
            "strategy": {"type": "mergeaggregates", "keys": "WHO", "sum": ["Total"]},
            "query": "WITH p AS (SELECT * FROM plays) SELECT who, sum(seconds) AS total FROM p GROUP BY 1",
        },
        {
            "table": "n.latest",
            "sources": ranged,
            "strategy": {"type": "MergeRows", "keys": ["who"], "latest_by": "id"},
            "query": "SELECT who, id FROM plays WHERE :plays_id_lower IS NULL OR id >= :PLAYS_ID_LOWER",
        },
        {
            "table": "n.logged",
            "strategy": {"type": "ExternalWrite"},
            "query": "-- both\nwith c AS (SELECT id, '+' FROM plays "
            "UNION ALL SELECT id, '-' FROM plays_removed)\nINSERT INTO lake.n.log SELECT *, :is_full FROM c",
        },
        namespace=lake.namespace,
        tables=("plays", "others"),
    )
    assets = incremental(load({"defs.yaml": text}))
    append(lake, "plays", id=[3], who=["ann"], seconds=[1])
    lake.run(*assets)
    lake.pyiceberg("plays").delete("id = 3")
    append(lake, "plays", id=[4], who=["bob"], seconds=[2])
    assert sorted(lake.run(*assets).modes) == ["incremental"] * 3 + ["noop"]

    assert lake.rows("copy") == [("{x};--", 9)]
    assert lake.rows("sums") == [("ann", 5), ("bob", 9)]
    assert lake.rows("latest") == [("ann", 1), ("bob", 4)]
    assert lake.query("SELECT id, kind FROM @log WHERE NOT is_full") == [(3, "-"), (4, "+")]
    assert ordered(lake.spark.table("plays").collect()) == [(0,)]


@pytest.mark.parametrize(
    "strategy",
    [{"type": "RecomputeKeys", "keys": "who"}, {"type": "MergeAggregates", "keys": "who", "max": "top"}],
)
def test_a_filter_on_range_parameters_drops_no_row_of_the_view(lake, strategy):
    days = [dt.date(2025, 1, day) for day in (1, 2, 3)]
    asset = {
        "sources": {"plays": {"table": "n.plays", "range_columns": ["day"]}},
        "strategy": strategy,
        "query": "SELECT who, max(score) AS top FROM plays "
        "WHERE day BETWEEN :plays_day_lower AND :plays_day_upper GROUP BY who",
    }
    assets = incremental(load({"defs.yaml": project(asset, namespace=lake.namespace)}))
    append(lake, "plays", who=["ann"], day=days[:1], score=[5])
    append(lake, "plays", who=["ann"], day=days[1:2], score=[7])
    lake.run(*assets)
    lake.pyiceberg("plays").delete("score = 7")
    append(lake, "plays", who=["ann"], day=days[2:], score=[1])
    assert lake.run(*assets).modes == ["incremental"]
    assert lake.rows("out") == [("ann", 5)]


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


def test_range_parameters_keep_their_values_and_types_in_any_time_zone(lake, in_tokyo):
    # In Los Angeles this is the second 01:30 of the night.
    moment = dt.datetime(2025, 11, 2, 9, 30, 0, 7)
    columns = {
        "at": [moment.replace(tzinfo=UTC)],
        "wall": [moment],
        "day": [moment.date()],
        "price": [Decimal("1.50")],
        "name": ["o'b\\ ${x}"],
    }
    append(lake, "plays", **columns, blank=pa.array([None], pa.int64()))
    same = " AND ".join(f"`{c}` = :plays_{c}_lower AND `{c}` = :plays_{c}_upper" for c in columns)
    asset = {
        "sources": {"plays": {"table": "n.plays", "range_columns": [*columns, "blank"]}},
        "query": f"SELECT {same} AS ok, :plays_blank_lower AS low, :plays_blank_has_nulls AS gaps FROM plays",
    }
    with lake.setting("spark.sql.session.timeZone", "America/Los_Angeles"):
        lake.run(*incremental(load({"defs.yaml": project(asset, namespace=lake.namespace)})))
    assert lake.rows("out") == [(True, None, True)]
    assert dict(lake.frame("out").dtypes)["low"] == "bigint"


def test_a_file_as_people_save_it_is_the_same_query_and_an_edit_is_another(lake):
    clean = "SELECT id, 'a  -- b' AS s\nFROM plays\n"
    untidy = "-- it's new; really\nSELECT id, /* a /* nested */ ' */ 'a  -- b' AS s\n\tFROM plays ; -- end"
    text = project({"query": "q.sql"}, namespace=lake.namespace)
    windows = {
        "defs.yaml": "\ufeff" + text.replace("\n", "\r\n"),
        "Q.SQL": "\ufeff" + untidy.replace("\n", "\r\n"),
    }

    def version(query):
        return find_incremental(spec({"defs.yaml": text, "q.sql": query})).definition.code_digest

    assert version(clean) == version(untidy.encode("utf-16")) == version(untidy.replace("\n", "\r"))
    assert version(clean) != version(clean.replace("a  --", "a --"))
    append(lake, "plays", id=[1])
    lake.run(*incremental(load({"defs.yaml": text, "q.sql": clean})))
    append(lake, "plays", id=[2])
    assert lake.run(*incremental(load(windows))).modes == ["incremental"]
    assert lake.rows("out") == [(1, "a  -- b"), (2, "a  -- b")]
    edited = load({"defs.yaml": text, "q.sql": clean.replace("id,", "-id AS id,")})
    assert lake.run(*incremental(edited)).modes == ["full"]
    assert lake.rows("out") == [(-1, "a  -- b"), (-2, "a  -- b")]


def test_what_spark_rejects_is_reported_with_its_file_and_line(lake):
    append(lake, "plays", id=[1])
    text = project({"query": "q.sql"}, namespace=lake.namespace)
    for query, cause in (
        ("/* one\ntwo */ SELECT\n  idd FROM plays", r"q\.sql, line 3: .*`idd`"),
        ("SELECT id\nFROM plays WHERE id = = 1", r"q\.sql, line 2: .*Syntax error"),
    ):
        with pytest.raises(IPSError, match=cause):
            lake.run(*incremental(load({"defs.yaml": text, "q.sql": query})))
    audit = {"name": "few", "violations": "SELECT * FROM Staged WHERE id = 1;"}
    with pytest.raises(IPSError, match=r"failed the audit few \(1 rows\)"):
        lake.run(*incremental(load({"defs.yaml": project({"audits": [audit]}, namespace=lake.namespace)})))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"strategie": 1}, "strategie"),
        ({"strategy": {"type": "MergeRows"}}, r"MergeRows needs \['keys'\]"),
        ({"strategy": {"type": "AppendRows", "keys": ["id"]}}, r"AppendRows takes no \['keys'\]"),
        ({"sources": {"plays": "n.play"}}, r"n\.play: no component declares"),
        ({"sources": {"plays": {"table": "n.plays", "start": "soon"}}}, "start is 'soon'"),
        ({"lookups": {"Plays": "n.plays"}}, "would be one view"),
        ({"query": "gone.sql"}, r"gone\.sql: there is no such file"),
        ({"query": "latin.sql"}, r"latin\.sql, line 2: this is not UTF-8"),
        ({"query": "-- nothing"}, "there is no SQL"),
        ({"query": "SELECT 1;\nSELECT * FROM plays"}, "line 1: a second statement"),
        ({"query": "SELECT\n'a FROM plays"}, "line 2: the quote ' is never closed"),
        ({"query": "SELECT * FROM plays) UNION (SELECT 1"}, "closes nothing"),
        ({"query": "DELETE FROM plays"}, "It must be a query"),
        ({"query": "SELECT * FROM other"}, "never reads the source 'plays'"),
        ({"query": "SELECT :plays_id_lower FROM plays"}, "there is no parameter :plays_id_lower"),
        ({"partitions_def": {"type": "daily"}, "partition_expr": "day"}, r"needs \['start_date'\]"),
        ({"automation_condition": "eager"}, "Give a template"),
        ({"schedule": "hourly-ish"}, "invalid cron"),
    ],
)
def test_a_mistake_is_reported_at_load_with_its_file(attributes, cause):
    with pytest.raises(Exception) as raised:
        load({"defs.yaml": project(attributes), "latin.sql": "SELECT\n'é' FROM plays".encode("latin-1")})
    assert names_file_and_cause(raised.value, cause)


def names_file_and_cause(raised, cause):
    chain = itertools.accumulate(range(9), lambda error, _: error.__cause__ or error, initial=raised)
    return any("pipeline/defs.yaml" in text and re.search(cause, text) for text in map(str, chain))


def typed(*lines):
    """A project whose asset has these lines as they are typed, which `yaml.dump` would tidy."""
    usual = ["table: n.out", "sources: {plays: n.plays}", "query: SELECT * FROM plays"]
    body = "".join(f"  {line}\n" for line in (*usual, *lines))
    return {"defs.yaml": f"type: dagster_ips.IncrementalAssetComponent\nattributes:\n{body}---\n{project()}"}


APPEND, RANGE = "strategy: {type: AppendRows}", ("strategy:", "  type: RecomputeRange", "  column: day")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*RANGE, "  preceding:"], r"yaml:9: strategy.preceding is blank"),
        (["strategy: {type: RecomputeRange, column: day, preceding: }"], "preceding is blank"),
        ([*RANGE, "  preceding: 6", "  preceding: 0"], "yaml:10: preceding is given twice"),
        ([*RANGE, "  preceding: yes"], "as true or false"),
        ([*RANGE, "  preceding: 030"], "is 030, which YAML reads in base 8"),
        ([APPEND, "linger_seconds: 1:30"], "is 1:30"),
        (
            [APPEND, "partitions_def: {type: static, partition_keys: [SE, NO]}", "partition_expr: c"],
            "in quotes",
        ),
        ([APPEND, "backfill_policy: {max_partitions_per_run: 5}"], "needs `type: multi_run`"),
    ],
)
def test_what_yaml_would_drop_or_misread_is_refused(lines, cause):
    with pytest.raises(Exception) as raised:
        load(typed(*lines))
    assert names_file_and_cause(raised.value, cause)


def test_two_components_with_no_separator_are_refused():
    with pytest.raises(Exception) as raised:
        load({"defs.yaml": project(tables=("a", "b")).replace("---\n", "")})
    assert names_file_and_cause(raised.value, "put --- between")


@pytest.mark.parametrize(("text", "preceding"), [("null", None), ("~", None), ("'6'", 6), ("06", 6)])
def test_an_explicit_value_is_honoured(text, preceding):
    made = find_incremental(spec(typed(*RANGE, f"  preceding: {text}", "  complete_only: 'false'")))
    assert made.definition.strategy == RecomputeRange("day", preceding=preceding)


@pytest.mark.parametrize("pin", ["lazy", True, False])
def test_a_source_takes_each_kind_of_pin(pin):
    text = project({"sources": {"plays": {"table": "n.plays", "pin": pin}}})
    assert find_incremental(spec({"defs.yaml": text})).definition.sources["plays"].pin == pin


def test_an_asset_takes_frozen_rows_a_clock_interval_and_an_input_that_is_not_aligned():
    sources = {"plays": {"table": "n.plays", "align": False}}
    given = {"sources": sources, "frozen": "day < current_date() - 60", "clock_interval_seconds": 600}
    definition = find_incremental(spec({"defs.yaml": project(given)})).definition
    assert (definition.frozen, definition.clock_interval_seconds) == ("day < current_date() - 60", 600)
    assert not definition.sources["plays"].align


def test_a_source_takes_rewrites():
    text = project({"sources": {"plays": {"table": "n.plays", "deletes": "ignore", "rewrites": "append"}}})
    assert find_incremental(spec({"defs.yaml": text})).definition.sources["plays"].rewrites == "append"


def test_a_blank_that_means_the_default_warns():
    with pytest.warns(UserWarning, match="yaml:7: schedule is blank"):
        assert not load(typed(APPEND, "schedule:")).schedules


def test_yaml_reaches_the_decorators_other_arguments(monkeypatch):
    monkeypatch.setenv("STAGE", "test")
    monkeypatch.setenv("CATALOG_TOKEN", "0x10-secret")
    catalog = {"local": "warehouse", "properties": {"token": {"env": "CATALOG_TOKEN"}}}
    days = {"type": "daily", "start_date": "2025-01-01", "end_date": "2025-01-03"}
    source = {"table": "n.plays", "start": "2025-01-01T00:00:00Z", "columns": {"day": "'a'"}, "max_files": 3}
    text = project(
        {
            "table": "{{ env.STAGE }}.out",
            "key": "my/key",
            "sources": {"plays": source},
            "strategy": {"type": "RecomputeRange", "column": "day", "preceding": None, "grain": 10},
            "partitions_def": days,
            "partition_expr": "day",
            "table_properties": {"format-version": 2, "a": True},
            "code_version": 3,
            "retry_policy": {"max_retries": 2, "backoff": "linear", "delay": 1},
            "schedule": {"cron": "5 4 * * *", "timezone": "Europe/Oslo"},
        },
        {
            "sources": {"plays": "test.out"},
            "strategy": {"type": "RecomputeRange", "column": "day", "complete_only": True},
            "automation_condition": "{{ dg.AutomationCondition.eager() }}",
        },
    )
    defs = load({"defs.yaml": f"{text}---\n{yaml.safe_dump(document('IPS', catalog=catalog))}"})
    dg.Definitions.validate_loadable(defs)
    first, second = incremental(defs)
    made = find_incremental(first.get_asset_spec()).definition
    assert (made.table, made.owner, made.code_version) == ("test.out", "my/key", "3")
    assert made.strategy == RecomputeRange("day", preceding=None, grain=10)
    assert made.output.table_properties == {"format-version": "2", "a": "true"}
    plays = made.sources["plays"]
    assert (plays.start, plays.columns) == (dt.datetime(2025, 1, 1, tzinfo=UTC), {"day": "'a'"})
    assert first.op.retry_policy == dg.RetryPolicy(2, 1, dg.Backoff.LINEAR)
    assert second.dependency_keys == {first.key}
    assert second.get_asset_spec().automation_condition == dg.AutomationCondition.eager()
    assert defs.resources["ips"].catalog.secrets() == ["0x10-secret"]

    with dg.build_schedule_context(repository_def=defs.get_repository_def()) as context:
        (request,) = defs.resolve_schedule_def("my__key_schedule").evaluate_tick(context).run_requests
    assert (request.partition_key, request.tags["ips/batch"]) == ("2025-01-02", "schedule")


@pytest.mark.parametrize(
    ("text", "released"),
    [
        (r"""SELECT 'it\'s', "a\"b", 'a''b', '\\', '-- /* ;' FROM t""", "5601b2bede1eb326"),
        (r"""SELECT r'a\', R"b\", xr'c\'d', X'1C 2D' FROM t""", "c42caa200dd329b0"),
        ("SELECT `a``b`, `c -- d` FROM `t`", "0c2817ace5960262"),
        ("SELECT /*/* a */ b */ 1 /* a /* it's */*/, count(*/* c */) -- end", "740956d7a101ab2e"),
        ("SELECT /*+ BROADCAST(t) /* a */ */ a /*+ late */ FROM t", "662f2b59ff2fecbb"),
        ("SELECT :t_id_lower, a:b, a :b, f(x):y, STRUCT<a :int>", "d787819818004872"),
        ("SELECT a::int, '1' :: date, :p::bigint", "95372fd763437f3b"),
        ("SELECT 1.5e3, 1e-3BD, 10L, .5, 1., 0x1F, 1a", "062a9aa903d43977"),
        ("SELECT a <=> b, a<>b, a || b, x -> x >= 1, a >>> 2, ${v}, {# a #}", "368b9907c4f31fd1"),
        ("SELECT a FROM t GROUP\n  BY a ORDER /* c */ BY a;", "11caa98e3c2fa870"),
        ("SELECT größe, '日本語', €,\u00a0`é` FROM t", "6154102404242ded"),
    ],
)
def test_a_query_keeps_the_version_that_the_first_release_gave_it(text, released):
    """The digests come from commit 7193527. Any other would rebuild the user's table on upgrade."""
    assert SqlText.parse(text, "q.sql").version == released


@pytest.mark.parametrize(
    ("component", "keys"),
    [(IcebergSourceComponent, {"raw/plays"}), (IncrementalAssetComponent, {"raw/plays", "analytics/totals"})],
)
def test_the_example_in_a_docstring_loads(component, keys):
    (example,) = re.findall(r"```yaml\n(.*?) *```", inspect.getdoc(component), re.DOTALL)
    ips = yaml.safe_dump(document("IPS", catalog={"local": "warehouse"}))
    defs = load({"defs.yaml": f"{textwrap.dedent(example)}---\n{ips}"})
    dg.Definitions.validate_loadable(defs)
    assert {spec.key.to_user_string() for spec in defs.resolve_all_asset_specs()} == keys
