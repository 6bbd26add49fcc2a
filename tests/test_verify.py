"""`verify` on production tables: ignored columns, a tolerance, samples, and the asset check."""

import datetime as dt

import dagster as dg
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows, Audit, Auto, MergeRows, RecomputeRange
from tests.derived import Derived, unchecked
from tests.lake import QUIET
from tests.test_components import load, names_file_and_cause, project

DAYS = 10
WEEK = "SELECT day, k, sum(v) OVER (PARTITION BY k ORDER BY day RANGE 1 PRECEDING) n FROM {t}"


def verify(lake, asset, **options):
    (found,) = ips.verify(lake.defs(asset), **options)
    assert found.result != "error", found.reason
    return found


def create_days(lake):
    lake.create("t", "day date, k bigint, v bigint", "day")
    lake.sql(f"INSERT INTO @t SELECT DATE '2026-01-01' + int(id div 5) * 9, id, 1 FROM range({5 * DAYS})")


@pytest.mark.breadth
def test_volatile_columns_are_ignored_by_themselves_and_others_by_name(lake):
    def stamped(t):
        now = F.lit(dt.datetime.now(dt.timezone.utc))
        return t.select("*", F.current_timestamp().alias("_loaded_at"), F.rand().alias("r"), now.alias("at"))

    lake.create("t", "id int, note string, x double")
    lake.insert("t", "(1, 'a', 1000.0), (2, 'b', 0.0)")
    asset = lake.asset("out", AppendRows(), stamped, {"t": "t"})
    lake.run(asset)
    found = verify(lake, asset)
    assert (found.result, found.ignored_columns) == ("equal", ("_loaded_at", "r", "at"))
    hidden = lake.asset("out", AppendRows(), unchecked(stamped), {"t": "t"})
    assert verify(lake, hidden, ignore="AT").result == "equal"

    lake.sql("UPDATE @out SET note = 'edited', x = x * 1.000001 + 0.000001")
    assert verify(lake, asset, tolerance=1e-5).missing_rows == 2
    assert verify(lake, asset, ignore=["note"], tolerance=1e-7).missing_rows == 2
    assert verify(lake, asset, ignore=["note"], tolerance=1e-5).result == "equal"
    (misspelt,) = ips.verify(lake.defs(asset), ignore=["nite"])
    assert misspelt.result == "error" and "no column ['nite'] to ignore" in misspelt.reason


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("strategy", "query", "columns"),
    [
        (MergeRows(["k"]), "SELECT * FROM {t}", ("k",)),
        (RecomputeRange("day", preceding=1), WEEK, ("day",)),
        (Auto("incremental"), "SELECT k, day, count(*) n FROM {t} GROUP BY ALL", ("k", "day")),
    ],
)
def test_a_sample_of_keys_needs_only_the_files_of_those_keys(lake, strategy, query, columns):
    create_days(lake)
    asset = Derived(lake, query, ["t"], strategy=strategy, partition_by=["day"]).asset
    lake.run(asset)
    found = verify(lake, asset, sample_keys=2, seed=1)
    assert (found.result, found.sampled_by, found.seed) == ("equal", columns, 1)
    assert 0 < found.sampled_keys <= 2 and found.stored_rows in (found.sampled_keys, 5 * found.sampled_keys)

    # The keys come from two files of each table, so one fifth of the days at least can be taken away.
    def is_spare(part):
        where = f"k div 5 % 5 = {part}"
        with lake.without([*lake.data_files("t", where), *lake.data_files("out", where)]):
            return ips.verify(lake.defs(asset), sample_keys=2, seed=1) == (found,)

    assert any(map(is_spare, range(5)))


@pytest.mark.breadth
def test_a_sample_finds_wrong_rows_and_missing_keys(lake):
    create_days(lake)
    days = {
        "partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-01-04"),
        "partition_expr": "day",
    }
    asset = lake.asset("out", MergeRows(["k"]), lambda t: t, {"t": "t"}, **days)
    lake.run(asset, partition_key="2026-01-01")
    lake.sql("DELETE FROM @out")
    found = verify(lake, asset, sample_keys=6)
    assert (found.result, found.missing_rows, found.stored_rows) == ("different", 3, 0)
    assert verify(lake, asset, sample_keys=6, seed=found.seed).missing_sample == found.missing_sample
    drawn = [verify(lake, asset, sample_partitions=2, seed=seed) for seed in (0, 1)]
    assert [(len(each.partitions), each.missing_rows) for each in drawn] == [(2, 0), (2, 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -1}, "tolerance is -1"),
        ({"sample_keys": 0}, "sample_keys is 0"),
        ({"sample_keys": 1, "partitions": ["a"]}, "not both"),
        ({"seed": 1}, "seed only chooses a sample"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, message):
    with pytest.raises(ips.IPSError, match=message):
        ips.verify(dg.Definitions(), **options)


class Factor(dg.ConfigurableResource):
    value: int


def test_the_asset_check_runs_on_its_schedule_shows_rows_and_is_left_out_of_the_sensors_runs(lake):
    def scaled(t, factor: Factor):
        return t.select((F.col("v") * factor.value).alias("v"))

    lake.create("t", "v int")
    lake.insert("t", "(1)")
    asset = lake.asset("out", AppendRows(), scaled, {"t": "t"}, audits=[Audit("positive", expect="v > 0")])
    sensor, resources = ips.build_ips_sensor(), {"ips": lake.manager, "factor": Factor(value=2)}
    defs = dg.Definitions.merge(
        dg.Definitions(lake.with_upstreams([asset]), sensors=[sensor], resources=resources),
        ips.build_verify_check(asset, cron_schedule="0 5 * * *"),
    )
    (schedule,) = defs.schedules

    def check():
        result = defs.resolve_job_def(schedule.job_name).execute_in_process(QUIET)
        (evaluation,) = result.get_asset_check_evaluations()
        assert not result.get_asset_materialization_events()
        return evaluation

    assert "no cursor yet" in check().description
    with dg.build_sensor_context(lake.instance, definitions=defs, resources=resources) as context:
        (request,) = sensor.evaluate_tick(context).run_requests
    assert [key.name for key in request.asset_check_keys] == ["positive"]
    lake.run(asset, resources=resources)
    assert check().passed
    lake.sql("UPDATE @out SET v = 41")
    failed = check()
    samples = [failed.metadata[f"dagster_ips/{side}_sample"].value for side in ("missing", "extra")]
    assert (failed.passed, samples) == (False, ["| v |\n| --- |\n| 2 |", "| v |\n| --- |\n| 41 |"])


def test_yaml_has_the_check_and_the_assets_own_schedule_leaves_it_out(lake):
    attributes = {"schedule": "@hourly", "verify": {"cron": "0 5 * * *", "sample_keys": 5}}
    loaded = load({"defs.yaml": project(attributes)})
    repository = dg.Definitions.merge(
        loaded, dg.Definitions(resources={"ips": lake.manager})
    ).get_repository_def()
    steps = {
        s.cron_schedule: list(repository.get_job(s.job_name).graph.node_dict)
        for s in repository.schedule_defs
    }
    assert steps == {"@hourly": ["n__out"], "0 5 * * *": ["n__out_verify"]}
    with pytest.raises(Exception) as raised:
        load({"defs.yaml": project({"verify": {"sample_partitions": 2}})})
    assert names_file_and_cause(raised.value, "no partitions_def to sample")
