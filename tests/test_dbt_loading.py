"""Which models of a dbt project become assets, and with what. None of this needs Spark."""

import dagster as dg
import pytest
from dagster_dbt import DagsterDbtTranslator, dbt_assets
from dbt_common.exceptions import DbtRuntimeError

from dagster_ips import IcebergCatalog, IPSIOManager
from dagster_ips.assets.incremental import find_incremental
from dagster_ips.dbt import project as compiled_project
from dagster_ips.dbt.query import ModelQuery, Unsupported
from dagster_ips.errors import DefinitionError
from tests.dbt_project import Project, compile_in_this_process

MANAGER = IPSIOManager(catalog=IcebergCatalog(name="unused"))
PLAYS = "select * from @plays"
LEFT_TO_DBT = {
    "hooked": ("{{ config(post_hook='select 1') }}" + PLAYS, "it has hooks"),
    "headed": ("{{ config(sql_header='set a=b;') }}" + PLAYS, "it has a sql_header"),
    "sharded": ("select * from {{ source('shards', 'today') }}", "the source today, where its YAML"),
    "granted": ("{{ config(grants={'select': ['ann']}) }}" + PLAYS, "it has grants"),
    "delta": ("{{ config(file_format='delta') }}" + PLAYS, "file_format is delta"),
    "reads_delta": ("select * from {{ ref('delta') }}", "it reads n.delta, whose file_format"),
    "protected": (
        "{{ config(materialized='incremental', full_refresh=false) }}" + PLAYS,
        "full_refresh: false",
    ),
    "constant": ("select id from range(3)", "it reads no table"),
    "accumulating": (PLAYS + " union select * from {{ this }}", "reads its own table"),
    "other_catalog": ("select * from elsewhere.raw.plays", "not of the form schema.table"),
    "started": (PLAYS + " where day < '{{ run_started_at.date() }}'", "run_started_at"),
    "today": (PLAYS + " where day < '{{ var(\"today\") }}'", "the current time"),
    "stamped": ("select *, {{ stamp() }} as batch from @plays", "invocation_id"),
    "spine": (
        PLAYS + "{% if flags.WHICH == 'run' %} limit {{ run_query('select 1')[0][0] }}{% endif %}",
        "runs a query",
    ),
    "reads_stale_view": ("select * from {{ ref('stale_view') }}", "the view stale_view, where its Jinja"),
    "reads_stale_cte": ("select * from {{ ref('stale_cte') }}", "run_started_at"),
}
FILES = {
    **{name: text for name, (text, _) in LEFT_TO_DBT.items()},
    "stale_view": "{{ config(materialized='view') }} select '{{ run_started_at }}' as at from @plays",
    "stale_cte": "{{ config(materialized='ephemeral') }} select '{{ run_started_at }}' as at from @plays",
    "models/shards.yml": "sources: [{name: shards, tables: [{name: today, "
    "identifier: 'd{{ modules.datetime.date.today().day }}'}]}]",
    "disabled": "{{ config(enabled=false) }}" + PLAYS,
    "tests/of_disabled.sql": "select * from {{ ref('daily') }} join {{ ref('disabled') }} using (id)",
    "models/python.py": "def model(dbt, session):\n    return dbt.source('raw', 'plays')",
    "snapshots/history.sql": "{% snapshot history %}"
    "{{ config(unique_key='id', strategy='check', check_cols='all') }}" + PLAYS + "{% endsnapshot %}",
    "macros/stamp.sql": "{% macro stamp() %}'{{ invocation_id }}'{% endmacro %}",
    "chosen": "{{ config(materialized='view') }}"
    "select * from {{ source('raw', 'new' if execute else 'plays') }}",
    "daily": """{{ config(materialized='incremental', partition_by='day, bucket(4, id)', tags=['core'],
        tblproperties={'gc.enabled': true}, location_root='s3://lake/marts',
        meta={'dagster': {'group': 'marts'}, 'dagster_ips': {
            'fallback': 'fail', 'table_properties': {'a': 'b'}, 'sources': {'n.new': {'max_rows': 5}}}}) }}
        select * from {{ ref('chosen') }}
        {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}""",
    "daily/in_folder": "{{ config(materialized='view') }} select * from {{ ref('daily') }}",
    "reads_dbt_table": "select * from {{ ref('hooked') }} join n.undeclared using (id)",
}
TO_DAILY = {"relationships": {"name": "known", "arguments": {"to": "ref('daily')", "field": "id"}}}
MODELS = [
    {"name": "daily", "description": "By day.", "columns": [{"name": "id", "data_tests": ["unique"]}]},
    {"name": "hooked", "columns": [{"name": "id", "data_tests": ["not_null", TO_DAILY]}]},
]


@pytest.fixture(scope="module", autouse=True)
def in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_project, "run_compiler", compile_in_this_process)
        yield


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, today = tmp_path_factory.mktemp("dbt"), {"today": "{{ modules.datetime.date.today() }}"}
    return Project(folder, "n", FILES, models=MODELS, sources=["plays", "new"], vars=today)


@pytest.fixture(scope="module")
def models(project):
    return project.load()


def spec_of(models, name):
    return next(
        asset.get_asset_spec() for asset in models.assets if any(k.path[-1] == name for k in asset.keys)
    )


@pytest.mark.parametrize("name", LEFT_TO_DBT)
def test_what_cannot_be_honoured_stays_with_dbt(models, name):
    assert LEFT_TO_DBT[name][1] in models.left_to_dbt[f"model.shop.{name}"]


def test_the_user_is_told_of_each_model_that_stays_with_dbt(project):
    project.load(select="python history daily")
    (told,) = (str(each.message) for each in project.warnings if "dagster-ips" in str(each.message))
    assert told.splitlines()[1:] == [
        "  model.shop.python: it is a Python model.",
        "  snapshot.shop.history: it is a snapshot, whose history its source lacks.",
    ]


def test_sources_are_the_tables_that_the_sql_reads_and_not_those_in_depends_on(models):
    assert models.manifest["nodes"]["model.shop.chosen"]["depends_on"]["nodes"] == ["source.shop.raw.plays"]
    sources = find_incremental(spec_of(models, "daily")).definition.sources
    assert [(source.table, source.max_rows) for source in sources.values()] == [("n.new", 5)]
    assert [spec.key.to_user_string() for spec in models.sources] == ["raw/new", "n/undeclared"]


def test_config_and_meta_carry_over(models):
    spec = spec_of(models, "daily")
    definition = find_incremental(spec).definition
    assert (spec.group_name, spec.tags["core"], definition.fallback) == ("marts", "", "fail")
    assert spec.description.startswith("By day.")
    assert definition.output.partition_by == ("day", "bucket(4, id)")
    assert definition.output.table_properties == {
        "dagster-ips.order-columns": "true",
        "gc.enabled": "true",
        "a": "b",
        "write.data.path": "s3://lake/marts/daily/data",
        "write.metadata.path": "s3://lake/marts/daily/metadata",
    }


def test_dagster_dbt_keeps_the_rest_in_one_graph_and_no_test_is_lost(project):
    class Prefixed(DagsterDbtTranslator):
        def get_asset_key(self, dbt_resource_props):
            return super().get_asset_key(dbt_resource_props).with_prefix("p")

    def key(name):
        return dg.AssetKey(["p", *name.split("/")])

    models = project.load(translator=Prefixed())

    @dbt_assets(manifest=models.manifest, exclude=models.exclude, dagster_dbt_translator=Prefixed())
    def rest(): ...

    defs = dg.Definitions([*models.sources, *models.assets, rest], resources={"ips": MANAGER})
    dg.Definitions.validate_loadable(defs)
    graph = defs.resolve_asset_graph()
    assert {key for asset in models.assets for key in asset.keys} == {key("daily"), key("reads_dbt_table")}
    assert {key("hooked"), key("in_folder"), key("history")} <= rest.keys
    assert graph.get(key("daily")).parent_keys == {key("chosen"), key("raw/new")}
    assert graph.get(key("in_folder")).parent_keys == {key("daily")}
    assert {check.name for check in graph.asset_check_keys} == {
        "unique_daily_id",
        "not_null_hooked_id",
        "known",
        "dbt_inputs_are_fresh",
    }


def test_a_selection_with_no_table_is_refused(project):
    with pytest.raises(DefinitionError, match="has no table or incremental model"):
        project.load(select="chosen")


@pytest.mark.breadth
def test_the_project_is_compiled_again_only_for_new_files_or_variables(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        compiled_project, "run_compiler", lambda *given: calls.append(1) or compile_in_this_process(*given)
    )
    project = Project(tmp_path, "n", {"a": PLAYS + " limit {{ env_var('T' ~ 'OP', '1') }}"})

    def code():
        return find_incremental(spec_of(project.load(), "a")).definition.code_digest

    first = code()
    assert (code(), len(calls)) == (first, 1)
    monkeypatch.setenv("TOP", "2")
    assert code() != first
    project.write("b", PLAYS)
    assert (len(project.load().assets), len(calls)) == (2, 3)


@pytest.mark.breadth
def test_an_edit_during_a_compilation_is_not_cached_as_compiled(tmp_path, monkeypatch):
    def compile_and_edit(*given):
        result = compile_in_this_process(*given)
        project.write("b", PLAYS)
        return result

    project = Project(tmp_path, "n", {"a": PLAYS})
    monkeypatch.setattr(compiled_project, "run_compiler", compile_and_edit)
    assert [len(project.load().assets) for _ in range(2)] == [1, 2]


@pytest.mark.breadth
def test_a_model_that_keeps_history_is_not_handed_back_to_dbt(tmp_path):
    config = "{{ config(post_hook='select 1', meta={'dagster_ips': {'frozen': 'id < 5'}}) }}"
    with pytest.raises(DefinitionError, match=r"a.sql: .*keeps its history.*it has hooks"):
        Project(tmp_path, "n", {"a": config + PLAYS}).load()


@pytest.mark.breadth
def test_a_projects_own_table_materialization_stays_with_dbt(tmp_path):
    own = "{% materialization table, adapter='spark' %}{% endmaterialization %}"
    models = Project(tmp_path, "n", {"a": PLAYS, "macros/own.sql": own}).load()
    assert "custom one" in models.left_to_dbt["model.shop.a"]


@pytest.mark.breadth
@pytest.mark.parametrize("password", ["12345678: x", "12345678"])
def test_the_error_for_an_invalid_profile_does_not_quote_it(tmp_path, password):
    project = Project(tmp_path, "n", {"a": PLAYS})
    profile = (tmp_path / "profiles.yml").read_text()
    project.write("profiles.yml", profile.replace("      host:", f"      password: {password}\n      host:"))
    with pytest.raises(DbtRuntimeError, match=r"profiles\.yml is invalid") as caught:
        project.load()
    assert "12345678" not in str(caught.value)


@pytest.mark.breadth
def test_names_are_dbts_own_under_aliases_schemas_versions_and_quoting(tmp_path):
    files = {
        "Loud": "{{ config(alias='Quiet', schema='marts') }} select * from {{ source('q', 'a') }}; -- End.",
        "m_v1": "with a as (select * from {{ ref('Loud') }}) select * from a",
        "m_v2": "select * from {{ ref('m', v=1) }}",
        "models/q.yml": "sources: [{name: q, quoting: {identifier: true}, "
        "tables: [{name: a, identifier: A-1}]}]",
    }
    versioned = {"name": "m", "versions": [{"v": 1}, {"v": 2}]}
    project = Project(tmp_path, "n", files, models=[versioned])
    models = project.load()
    found = [find_incremental(asset.get_asset_spec()).definition for asset in models.assets]
    assert {each.table: [source.table for source in each.sources.values()] for each in found} == {
        "n_marts.Quiet": ["q.A-1"],
        "n.m_v1": ["n_marts.Quiet"],
        "n.m_v2": ["n.m_v1"],
    }
    assert project.dbt("ls", "--resource-type", "model", "--exclude", models.exclude) == []


@pytest.mark.breadth
@pytest.mark.parametrize(("by_default", "left"), [(False, ["on"]), (True, ["on", "unset"])])
def test_only_the_version_that_dbt_points_a_view_at_stays_with_dbt(tmp_path, by_default, left):
    configs = {
        "on": {"latest_version_pointer": {"enabled": True}},
        "off": {"latest_version_pointer": {"enabled": False}},
        "unset": {},
    }
    files = {f"{name}_v{version}": PLAYS for name in configs for version in (1, 2)}
    versioned = [
        {"name": name, "config": config, "versions": [{"v": 1}, {"v": 2}]} for name, config in configs.items()
    ]
    flags = {"send_anonymous_usage_stats": False, "latest_version_pointer_enabled_by_default": by_default}
    models = Project(tmp_path, "n", {**files, "plain": PLAYS}, models=versioned, flags=flags).load()
    assert models.left_to_dbt == {
        f"model.shop.{name}.v2": "dbt creates a view of its latest version" for name in left
    }


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        ({"dagster-ips": {}}, "Name it dagster_ips"),
        ({"dagster_ips": {"frosen": "true"}}, "takes no argument"),
        ({"dagster_ips": {"sources": {"plays": {}}}}, r"Name one of the tables \['n.plays'\]"),
    ],
)
def test_a_mistake_in_meta_names_the_model(tmp_path, meta, cause):
    project = Project(tmp_path, "n", {"a": PLAYS}, models=[{"name": "a", "config": {"meta": meta}}])
    with pytest.raises(DefinitionError, match=rf"models/a.sql: .*{cause}"):
        project.load()


@pytest.mark.parametrize(
    ("given", "rewritten"),
    [
        ("select raw.t.x, t.y from Raw.`t`", "select t.x, t.y from `raw.t` AS `t`"),
        ("select raw.t, 'raw.t' from raw.t raw", "select raw.t, 'raw.t' from `raw.t` raw"),
        ("with recursive t as (select 1 union all select * from t) select * from t",) * 2,
        ("with a as (select 1), B as (with c as (select * from A) select * from c) select * from b",) * 2,
        ("select 'é😀' from a.b x, a . c y;", "select 'é😀' from `a.b` x, `a.c` y"),
        (
            "select /*+ broadcast(t) */ 1 from /* a /* b */*/ a.b t",
            "select /*+ broadcast(t) */ 1 from                `a.b` t",
        ),
        (
            "with t as (select 1 from a.b b) select * from t lateral view explode(x) e as y",
            "with t as (select 1 from `a.b` b) select * from t lateral view explode(x) e as y",
        ),
    ],
)
def test_only_the_names_of_relations_are_rewritten(given, rewritten):
    assert ModelQuery.parse(given).sql == rewritten


@pytest.mark.parametrize(
    "text",
    [
        "select * from plays",
        "with plays as (select * from plays) select * from plays",
        "select * from identifier('a.b')",
        "select * from a.b version as of 1",
        "select * from a.b.snapshots",
        "select * from parquet.`/data/plays`",
        "select 1; select 2",
        "select from where",
    ],
)
def test_sql_whose_tables_are_not_certain_is_refused(text):
    with pytest.raises(Unsupported):
        ModelQuery.parse(text)
