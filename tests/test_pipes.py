"""Batches in a driver that Pipes launches. Here the driver shares the tests' process and Spark session."""

import json
import os
import re
import time
from contextlib import contextmanager

import dagster as dg
import pytest
from dagster_pipes import (
    PipesContext,
    PipesDefaultContextLoader,
    PipesDefaultMessageWriter,
    PipesMappingParamsLoader,
    decode_param,
)
from pyspark.sql import functions as F

from dagster_ips import Audit, Auto, IcebergCatalog, IPSIOManager, PipesDriver, run_driver
from dagster_ips.assets import termination
from dagster_ips.assets.sql.functions import audit_function
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.fault_points import FaultPoint, inject
from dagster_ips.pipes import messages, secrets
from dagster_ips.testing import clock_at
from tests.dagster_plus import as_on_dagster_plus
from tests.deployment import Deployment
from tests.derived import unchecked
from tests.lake import EAGER_UPKEEP
from tests.test_components import load
from tests.test_dagster import span
from tests.test_shared_runs import DAYS, ids, land, runs, stage

SECRET = "hunter2-hunter2"


class Killed(BaseException):
    pass


class Client(dg.PipesClient):
    """Runs the driver in this process, over Pipes' real files. Keeps all that went either way, as text."""

    def __init__(self, folder):
        self.file, self.defs, self.launches, self.traffic = folder / "messages", None, [], ""
        self.edit_extras = {}

    def run(self, *, context, extras=None):
        self.launches.append([each["asset"].split("/")[-1] for each in extras[messages.ORDER]["stages"]])
        reader = dg.PipesFileMessageReader(str(self.file), cleanup_file=False)
        extras = {**extras, **self.edit_extras}
        with dg.open_pipes_session(context, dg.PipesEnvContextInjector(), reader, extras) as session:
            parameters = PipesMappingParamsLoader(session.get_bootstrap_env_vars())
            pipes = PipesContext(parameters, PipesDefaultContextLoader(), PipesDefaultMessageWriter())
            try:
                run_driver(self.defs, pipes)
            except Killed:
                raise RuntimeError("exit code 137") from None
            finally:
                pipes.close()
        sent = self.file.read_text()
        reports = [decode_param(each) for each in re.findall(f'{messages.PREFIX}([^"]+)', sent)]
        self.traffic += json.dumps([session.context_data, sent, reports])


@pytest.fixture
def client(lake, tmp_path):
    """From here on, `lake` runs its batches through this client."""
    made = Client(tmp_path)
    lake.manager = IPSIOManager(
        catalog=lake.catalog, icdc_namespace=lake.manager.icdc_namespace, driver=PipesDriver(made)
    )
    return made


def deploy(lake, client, *assets, **options):
    deployment = Deployment(lake, *assets, **options)
    client.defs = deployment.defs
    return deployment


def by_sensor(deployment):
    return deployment.launch(*deployment.tick().run_requests)


def errors(result):
    """By asset, the class and the message of its step's error."""
    found = {
        e.step_key.split("__")[1]: e.step_failure_data.error.cause for e in result.get_step_failure_events()
    }
    return {name: (error.cls_name, error.message) for name, error in found.items()}


def totals(rows):
    return rows.groupBy("day").agg(F.sum("id").alias("ids"))


def test_connected_stages_share_a_launch_and_a_step_with_nothing_pending_launches_nothing(lake, client):
    one = stage(lake, "one", "src", audits=[Audit("small", expect="id < 9")])
    two = lake.asset("two", Auto(refresh="incremental"), totals, {"rows": one}, **DAYS)
    deployment = deploy(lake, client, one, two)
    land(lake, 1)
    assert by_sensor(deployment).success
    land(lake, 2)
    with lake.without(lake.data_files("one")):
        result = by_sensor(deployment)
    assert result.success and client.launches == [["one", "two"]] * 2
    assert lake.rows("two") == lake.query("SELECT day, sum(id) FROM @src GROUP BY day")
    events = [event.materialization for event in result.get_asset_materialization_events()]
    assert [
        (
            e.asset_key,
            e.partition,
            e.metadata["dagster_ips/mode"].value,
            e.metadata["dagster_ips/rows/rows_read"].value,
        )
        for e in events
    ] == [(one.key, None, "incremental", 1), (two.key, "2026-01-02", "incremental", 1)]
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]

    idle = lake.run(one)
    assert (idle.modes, len(client.launches)) == (["noop"], 2)
    assert [check.passed for check in idle.result.get_asset_check_evaluations()] == [True]


@pytest.mark.breadth
def test_dagster_is_told_the_same_as_of_a_run_in_the_step(lake, request):
    def noted(context, rows):
        context.log.info("from the function")
        context.add_asset_metadata({"team": context.run.tags["team"], "run": context.run.run_id})
        return rows

    def story(name):
        """Two capped batches, a backfill, a blocked batch, and checks alone."""
        lake.sql(f"CREATE TABLE @{name}_src (id int, day date) USING iceberg")
        audits = [Audit("small", expect="id < 9"), Audit("odd", expect="id % 2 = 1", blocking=False)]
        source = lake.source(f"{name}_src", max_snapshots=1)
        asset = stage(lake, name, source, noted, audits=audits, **DAYS)
        if client:
            client.defs = lake.defs(asset)
        told = []
        for values, options in (
            ([1], {"partition_key": "2026-01-01"}),
            ([2, 3], {"partition_key": "2026-01-01"}),
            ([], {"tags": span("2026-01-01", "2026-01-02")}),
            ([11], {"partition_key": "2026-01-01"}),
            ([], {"selection": dg.AssetSelection.checks_for_assets(asset)}),
        ):
            for value in values:
                lake.insert(f"{name}_src", f"({value}, DATE '2026-01-0{value % 3 + 1}')")
            options["tags"] = {**options.get("tags", {}), "team": "ours"}
            run = lake.run(asset, raise_on_error=False, **options)
            for event in run.events:
                facts = {key: entry.value for key, entry in event.metadata.items()}
                assert facts.pop("run", run.result.run_id) == run.result.run_id
                counts = {key: value for key, value in facts.items() if re.search("rows_|mode|team", key)}
                told.append((event.partition, sorted(facts), counts))
            for check in run.result.get_asset_check_evaluations():
                told.append((check.check_name, check.passed, check.description, sorted(check.metadata)))
            told.append([kind for kind, _ in errors(run.result).values()])
            told.append("from the function" in lake.logs(run))
        return [*told, lake.rows(name)]

    client = None
    local = story("local")
    client = request.getfixturevalue("client")
    for remote_part, local_part in zip(story("remote"), local, strict=True):
        assert remote_part == local_part
    assert ["AuditError"] in local and len(client.launches) == 5


@pytest.mark.breadth
def test_an_error_fails_its_own_step_and_stops_only_what_is_below_it(lake, client, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)

    def broken(context, rows):
        context.log.warning(f"signing in with {os.environ['SERVICE_TOKEN']}")
        raise KeyError(os.environ["SERVICE_TOKEN"])

    one = stage(lake, "one", "src", broken)
    deployment = deploy(lake, client, one, stage(lake, "below", one), stage(lake, "other", "src"))
    land(lake, 1)
    result = by_sensor(deployment)
    assert errors(result) == {"one": ("KeyError", "KeyError: '***'\n")}
    assert (ids(lake, "other"), lake.access.find(lake.name("below"))) == ([1], None)
    assert (
        len(client.launches) == 1 and "signing in with ***" in client.traffic and SECRET not in client.traffic
    )


@pytest.mark.breadth
def test_a_killed_driver_loses_nothing_that_it_published(lake, client):
    def kill_after_the_first_batch():
        if len(reached) > 0:
            raise Killed
        reached.append(True)

    one, reached = stage(lake, "one", "src"), []
    deployment = deploy(lake, client, one, stage(lake, "two", one), backoff_seconds=0)
    land(lake, 1)
    with inject(FaultPoint.STAGED, kill_after_the_first_batch):
        result = by_sensor(deployment)
    assert [event.asset_key for event in result.get_asset_materialization_events()] == [one.key]
    assert "the driver failed (RuntimeError: exit code 137)" in errors(result)["two"][1]
    assert by_sensor(deployment).success and ids(lake, "two") == [1]
    assert client.launches == [["one", "two"], ["two"], ["two"]]


class Limit(dg.Config):
    most: int
    api_token: str = "none"


def limited(config: Limit, rows):
    return rows.where(F.col("id") <= config.most)


@pytest.mark.breadth
def test_the_driver_gets_config_but_reads_a_secret_from_its_own_environment(lake, client, monkeypatch):
    asset = stage(lake, "one", "src", limited)
    client.defs = lake.defs(asset)
    land(lake, 1, 2)

    def run(token):
        config = {"ops": {asset.op.name: {"config": {"most": 1, "api_token": token}}}}
        return lake.run(asset, config=config, raise_on_error=False)

    typed = run(SECRET)
    assert "other config" in errors(typed.result)["one"][1]
    assert any("'api_token' looks like a secret" in line for line in lake.logs(typed))
    monkeypatch.setenv("MY_VARIABLE", SECRET)
    assert run({"env": "MY_VARIABLE"}).result.success and ids(lake, "one") == [1]
    assert SECRET not in client.traffic


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ("function", "other code"),
        ("audit", "other code"),
        ("partitions", "other partitions"),
        ("catalog", "another catalog"),
        ("library", "the step has dagster-ips 0.0.1"),
        ("asset", "no incremental asset has this key"),
    ],
)
def test_a_driver_that_differs_from_the_step_is_refused(lake, client, tmp_path, difference, cause):
    def asset(name="one", function=lambda rows: rows, expect="id > 0", **options):
        return stage(lake, name, "src", function, audits=[Audit("ok", expect=expect)], **{**DAYS, **options})

    theirs = {
        "function": asset(function=lambda rows: rows.where("id > 1")),
        "audit": asset(expect="id > 1"),
        "partitions": asset(partitions_def=dg.DailyPartitionsDefinition("2026-01-02", "2026-01-04")),
        "asset": asset("renamed"),
    }.get(difference, asset())
    catalog = IcebergCatalog.local(tmp_path / "other") if difference == "catalog" else lake.catalog
    client.defs = dg.Definitions(
        lake.with_upstreams([theirs]), resources={"ips": IPSIOManager(catalog=catalog)}
    )
    client.edit_extras = {messages.RUNTIME: "dagster-ips 0.0.1"} if difference == "library" else {}
    land(lake, 1)
    with pytest.raises(IPSError, match=cause):
        lake.run(asset(), partition_key="2026-01-02")
    assert lake.access.find(lake.name("one")) is None


def test_a_script_that_reports_nothing_fails_the_step(lake):
    driver = PipesDriver(dg.PipesSubprocessClient(), command=["true"])
    lake.manager = IPSIOManager(catalog=lake.catalog, driver=driver)
    land(lake, 1)
    with pytest.raises(IPSError, match="Check that its script calls run_driver"):
        lake.run(stage(lake, "one", "src"))


def test_a_slow_asset_still_shares_its_run(lake, client):
    land(lake, 1)
    slow = stage(lake, "slow", "src")
    facts = {"dagster_ips/mode": "incremental", "dagster_ips/seconds/write": 99.0}
    lake.instance.report_runless_asset_event(dg.AssetMaterialization(slow.key, metadata=facts))
    assert runs(Deployment(lake, slow, stage(lake, "quick", "src")).tick()) == [["quick", "slow"]]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: PipesDriver("spark-submit"), "Give a Pipes client"),
        (lambda: PipesDriver(dg.PipesSubprocessClient()), "'command'"),
        (lambda: PipesDriver(dg.PipesSubprocessClient(), command="x", evn={}), "'evn'"),
        (
            lambda: IPSIOManager(catalog=IcebergCatalog(name="c"), driver=dg.PipesSubprocessClient()),
            "Give PipesDriver",
        ),
    ],
)
def test_a_bad_setting_fails_at_load(make, cause):
    with pytest.raises(DefinitionError, match=cause):
        make()


@pytest.mark.breadth
def test_the_driver_does_upkeep_with_the_settings_of_the_step(lake, client):
    asset = stage(lake, "one", "src")
    client.defs = lake.defs(asset)
    lake.manager = IPSIOManager(catalog=lake.catalog, tuning=EAGER_UPKEEP, driver=lake.manager.driver)
    done = []
    for id in range(4):
        land(lake, id)
        done += [
            e.metadata["dagster_ips/upkeep"].value
            for e in lake.run(asset).events
            if "dagster_ips/upkeep" in e.metadata
        ]
    assert any("compacted" in each for each in done) and ids(lake, "one") == [0, 1, 2, 3]


def test_yaml_takes_a_driver_from_a_template_variable():
    variables = """
import dagster as dg
import dagster_ips as ips

@dg.template_var
def driver():
    return ips.PipesDriver(dg.PipesSubprocessClient(), command=["spark-submit", "driver.py"])
"""
    component = """
type: dagster_ips.IPSComponent
template_vars_module: .variables
attributes:
  catalog: {local: warehouse}
  driver: "{{ driver }}"
"""
    defs = load({"defs.yaml": component, "variables.py": variables})
    assert isinstance(defs.resources["ips"].driver, PipesDriver)


@pytest.mark.breadth
def test_a_backfill_fails_while_no_versions_of_the_sources_agree(lake, client):
    a, b = stage(lake, "a", "src"), stage(lake, "b", "src")
    client.defs = lake.defs(a, b)
    for id, asset in ((1, a), (2, b)):
        land(lake, id)
        lake.run(asset)
    both = lake.asset("both", Auto(), lambda a, b: a.union(b), {"a": a, "b": b}, **DAYS)
    client.defs = lake.defs(a, b, both)
    run = lake.run(both, partition_key="2026-01-02", raise_on_error=False)
    assert "no versions of its sources agree" in errors(run.result)["both"][1] and run.events == []
    assert lake.run(a, both, partition_key="2026-01-02").result.success
    assert ids(lake, "both") == [1, 1, 2, 2]


@pytest.mark.breadth
def test_an_audit_in_sql_may_be_in_another_folder_in_the_driver_but_must_have_the_same_text(lake, client):
    def asset(path, limit):
        text = SqlText.parse(f"SELECT * FROM staged WHERE id > {limit}", path)
        return stage(lake, "one", "src", audits=[Audit("small", violations=audit_function("one", text))])

    land(lake, 1)
    client.defs = lake.defs(asset("/driver/small.sql", 8))
    with pytest.raises(IPSError, match="other code"):
        lake.run(asset("/step/small.sql", 9))
    lake.run(asset("/step/small.sql", 8))
    assert ids(lake, "one") == [1]


class StickyReader(dg.PipesMessageReader):
    """Like the CloudWatch reader of dagster-aws, it goes on reading the first stream that it was told of."""

    def __init__(self):
        self.stream = None

    @contextmanager
    def read_messages(self, handler):
        yield {}

    def no_messages_debug_text(self):
        return ""


class StickyClient(dg.PipesClient):
    def __init__(self):
        self.reader, self.jobs = StickyReader(), 0

    def run(self, *, context, extras=None):
        self.jobs += 1
        failure = messages.encode(None, messages.Failure("IPSError", f"job {self.jobs}"))
        self.reader.stream = self.reader.stream or failure
        context.log.critical(self.reader.stream)


@pytest.mark.breadth
def test_a_second_launch_does_not_read_the_messages_of_the_first(lake):
    lake.manager = IPSIOManager(catalog=lake.catalog, driver=PipesDriver(StickyClient()))
    land(lake, 1)
    run = lake.run(stage(lake, "one", "src"), stage(lake, "two", "src"), raise_on_error=False)
    assert sorted(text.split()[-1] for _, text in errors(run.result).values()) == ["1", "2"]


@pytest.mark.breadth
def test_a_run_that_is_terminated_without_a_signal_still_cancels_its_job(lake, tmp_path, monkeypatch):
    class Waiting(dg.PipesClient):
        def run(self, *, context, extras=None):
            context.instance.report_run_canceling(context.run)
            try:
                time.sleep(60)
            except dg.DagsterExecutionInterruptedError:
                canceled.append(True)
                raise

    canceled = []
    monkeypatch.setattr(termination, "POLL_SECONDS", 0.05)
    lake.instance, _ = as_on_dagster_plus(tmp_path)
    lake.manager = IPSIOManager(catalog=lake.catalog, driver=PipesDriver(Waiting()))
    land(lake, 1)
    lake.run(stage(lake, "one", "src"), raise_on_error=False)
    assert (canceled, lake.instance.get_runs()[0].status) == ([True], dg.DagsterRunStatus.CANCELED)


@pytest.mark.breadth
def test_a_later_stage_whose_catalog_is_down_fails_only_its_own_step(lake, client, tmp_path):
    one, missing = stage(lake, "one", "src"), IcebergCatalog.local(tmp_path, name="gone", read_only=True)
    sources = {"a": one, "b": lake.source("far", catalog=missing)}
    two = lake.asset("two", Auto(), lambda a, b: a.union(b), sources)
    assets = one, two, stage(lake, "three", two)
    client.defs = lake.defs(*assets)
    land(lake, 1)
    run = lake.run(*assets, raise_on_error=False)
    assert (list(errors(run.result)), client.launches, ids(lake, "one")) == (["two"], [["one"]], [1])


@pytest.mark.breadth
def test_a_section_that_is_named_like_a_secret_is_sent_if_it_only_names_variables():
    named = {"credentials": {"user": {"env": "USER_NAME"}, "port": 1}, "tokens": [{"env": "FIRST"}]}
    dropped = []
    assert secrets.without([], {**named, "secrets": {"key": SECRET}}, dropped.append) == named
    assert dropped == ["secrets"]


@pytest.mark.breadth
def test_a_driver_lingers_and_leaves_frozen_rows_to_a_backfill(lake, client):
    def lands_a_late_row(rows):
        if len(ids(lake, "src")) == 1:
            lake.insert("src", "(2, DATE '2026-01-02'), (3, DATE '2026-01-03')")
        return rows

    live = stage(lake, "live", "src", unchecked(lands_a_late_row), linger_seconds=0.2)
    kept = lake.asset("kept", Auto(), totals, {"rows": "src"}, frozen="day < current_date() - 1", **DAYS)
    client.defs = lake.defs(live, kept)
    land(lake, 1)
    with clock_at("2026-01-04T12:00:00"):
        lake.run(kept, partition_key="2026-01-03")
        assert lake.run(live).modes == ["full", "incremental", "noop"] and ids(lake, "live") == [1, 2, 3]
        lake.run(kept, partition_key="2026-01-03")
        assert [total for _, total in lake.rows("kept")] == [1, 3]
        lake.run(kept, partition_key="2026-01-02")
    assert [total for _, total in lake.rows("kept")] == [3, 3]


class Login(dg.ConfigurableResource):
    phrase: str


class Service(dg.ConfigurableResource):
    login: Login


class Address(dg.Config):
    address: str


@pytest.mark.breadth
def test_a_failure_keeps_its_metadata_and_no_env_var_reaches_a_message(lake, client, monkeypatch):
    monkeypatch.setenv("WHERE", "db://ann:first-dummy@host")
    monkeypatch.setenv("WORDS", "second-dummy")

    def refused(context, config: Address, service: Service, rows):
        text = f"{config.address} refused {service.login.phrase}"
        context.log.warning(text)
        raise dg.Failure(text, metadata={"tries": 3, "answer": {"lines": [text]}}, allow_retries=False)

    asset = stage(lake, "one", "src", refused)
    resources = {**lake.defs(asset).resources, "service": Service(login=Login(phrase=dg.EnvVar("WORDS")))}
    client.defs = dg.Definitions(lake.defs(asset).assets, resources=resources)
    land(lake, 1)
    result = dg.materialize(
        client.defs.assets,
        resources=resources,
        run_config={"ops": {asset.op.name: {"config": {"address": {"env": "WHERE"}}}}},
        raise_on_error=False,
    )
    (event,) = result.get_step_failure_events()
    failure = event.step_failure_data.user_failure_data
    assert failure.description == "*** refused ***"
    assert {key: each.value for key, each in failure.metadata.items()} == {
        "tries": 3,
        "answer": {"lines": ["*** refused ***"]},
    }
    assert "-dummy" not in client.traffic
