"""An asset combines only versions of its sources that reflect the same snapshots upstream."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.run import run
from dagster_ips.errors import FallbackError
from dagster_ips.iceberg import cursor_lookup
from tests.deployment import Deployment
from tests.derived import sql_function
from tests.lake import Lake

INCREMENTAL = ips.Auto("incremental")


def total(lake, name, **options):
    function = sql_function(f"SELECT k, sum(v) AS {name} FROM {{rows}} GROUP BY k", ["rows"])
    return lake.asset(name, INCREMENTAL, function, {"rows": "src"}, **options)


def test_a_join_keeps_its_rows_while_one_side_fails_its_audit(lake):
    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 10)")
    a, b = total(lake, "a"), total(lake, "b", audits=[ips.Audit("small", expect="b < 1000")])
    m = lake.asset("m", INCREMENTAL, lambda a, b: a.join(b, "k"), {"a": a, "b": b})
    deployment = Deployment(lake, a, b, m, backoff_seconds=3600)
    assert deployment.launch(*deployment.tick().run_requests).success
    lake.insert("src", "(1, 1000)")
    assert not deployment.launch(*deployment.tick().run_requests).success
    assert lake.rows("a") == [(1, 1010)]

    waiting = f"waiting for {lake.name('b')} to catch up with {lake.name('a')} on {lake.name('src')}"
    tick, (status,) = deployment.tick(), ips.status(deployment.defs, m.key)
    assert not tick.run_requests and waiting in tick.skip_message
    assert (status.state, status.reason) == ("waiting", waiting)
    assert [source.lag_snapshots > 0 for source in status.sources] == [True, False]
    assert (lake.run(m)["reason"], lake.rows("m")) == (waiting, [(1, 10, 10)])
    assert (lake.refresh(m)["mode"], lake.rows("m")) == ("full", [(1, 10, 10)])

    lake.insert("src", "(1, -990)")
    assert lake.run(a, b, m)["mode"] == "incremental"
    assert lake.rows("m") == [(1, 20, 20)]


@pytest.mark.breadth
def test_shares_of_a_sources_own_totals_add_up_to_one(lake):
    lake.create("src", "k int, v int")
    lake.insert("src", "(1, 10)")
    a = total(lake, "a")

    def shares(rows, a):
        return rows.join(a, "k").select((F.col("v") / F.col("a")).alias("share"))

    m = lake.asset("m", INCREMENTAL, shares, {"rows": "src", "a": a})
    lake.run(a, m)
    lake.insert("src", "(1, 30)")
    lake.run(a)
    lake.insert("src", "(1, 120)")
    lake.run(m)
    assert lake.rows("m") == [(0.25,), (0.75,)]
    deployment = Deployment(lake, a, m)
    assert deployment.launch(*deployment.tick().run_requests).success
    assert lake.rows("m") == [(0.0625,), (0.1875,), (0.75,)]


class Pipeline:
    """Assets that write nothing but their cursors, so that no Spark is needed."""

    def __init__(self, lake):
        self.lake, self.assets, self.reads, self.combined = lake, {}, {}, []
        self.in_batch = lambda name: None

    def commit(self, table="src"):
        rows = pa.table({"id": [1]})
        self.lake.access.catalog.create_table_if_not_exists(self.lake.name(table), rows.schema).append(rows)

    def add(self, name, *tables, linger_seconds=0, **options):
        def write(first: ips.Changes, second: ips.Changes):
            self.commit(name)
            self.in_batch(name)

        self.reads[name] = dict(zip(("first", "second"), (tables[0], tables[-1]), strict=True))
        sources = {
            parameter: self.lake.source(table, **options.get(table, {}))
            for parameter, table in self.reads[name].items()
        }
        self.assets[name] = self.lake.asset(
            name, ips.ExternalWrite(), write, sources, linger_seconds=linger_seconds
        )

    def run(self, *names):
        """Returns the number of batches."""
        count = 0
        for name in names:
            ((_, incremental),) = incremental_assets([self.assets[name]]).values()
            with self.lake.manager.environment() as env:
                for outcome, _ in run(env, incremental.definition, incremental.bind({}), Request()):
                    count += outcome.plan.mode.value != "noop"
                    if name == "m" and outcome.snapshot not in (None, outcome.plan.stored.snapshot):
                        self.combined.append(self.root_commits("m", outcome.snapshot))
        return count

    def root_commits(self, table, snapshot):
        """For each root table, how many of its commits each path reflects. It ignores the stored origins."""
        state = self.lake.state(table)
        if table not in self.reads:
            return {(table, state.total(snapshot, "total-records"))}
        positions = cursor_lookup.upstream_cursor(state, snapshot).sources
        return {
            each
            for name, source in self.reads[table].items()
            for each in self.root_commits(source, positions[name].snapshot)
        }

    @property
    def counts(self):
        """How many commits to `src` each batch of `m` has reflected. All its paths must agree."""
        assert all(len(dict(each)) == len(each) for each in self.combined), self.combined
        return [dict(each)["src"] for each in self.combined]


@pytest.fixture
def pipeline(catalog):
    lake = Lake(None, catalog, f"t{uuid.uuid4().hex[:10]}")
    made = Pipeline(lake)
    made.commit()
    yield made
    lake.close()


def diamond(pipeline, **options):
    pipeline.add("a", "src", **options.get("a", {}))
    pipeline.add("b", "src", **options.get("b", {}))
    pipeline.add("m", "a", "b", **options.get("m", {}))
    pipeline.run("a", "b", "m")


def test_versions_agree_at_any_depth(pipeline):
    for name, source in (("a", "src"), ("a2", "a"), ("a3", "a2"), ("b", "src")):
        pipeline.add(name, source)
    pipeline.add("m", "a3", "b")
    pipeline.run("a", "a2", "a3", "b", "m")
    pipeline.commit()
    pipeline.run("a", "a2", "b", "m")
    assert pipeline.counts == [1]
    pipeline.commit()
    pipeline.run("b", "a3", "m")
    assert pipeline.counts == [1, 2]


def test_an_input_can_opt_out(pipeline):
    diamond(pipeline, m={"b": {"align": False}})
    pipeline.commit()
    pipeline.run("a", "m")
    assert pipeline.combined[-1] == {("src", 1), ("src", 2)}


def test_a_recreated_source_is_still_shared(pipeline):
    diamond(pipeline)
    pipeline.lake.access.catalog.drop_table(pipeline.lake.name("src"))
    pipeline.commit()
    pipeline.run("a")
    assert pipeline.run("m") == 0
    assert pipeline.run("b", "m") == 2


@pytest.mark.breadth
def test_an_input_whose_cursor_was_forgotten_is_still_ahead(pipeline):
    diamond(pipeline)
    pipeline.commit()
    pipeline.run("b")
    ips.reset(pipeline.lake.defs(pipeline.assets["b"]), forget=True)
    assert pipeline.run("m") == 0
    pipeline.run("a", "b", "m")
    assert pipeline.counts == [1, 2]


def test_a_first_run_is_refused_until_some_versions_agree(pipeline):
    pipeline.add("a", "src")
    pipeline.add("b", "src")
    pipeline.run("a")
    pipeline.commit()
    pipeline.run("b")
    pipeline.add("m", "a", "b")
    with pytest.raises(FallbackError, match=r"no versions of its sources agree.*align=False"):
        pipeline.run("m")
    pipeline.run("a", "m")
    assert pipeline.counts == [2]


def test_assets_that_are_in_step_take_one_batch_each(pipeline):
    diamond(pipeline)
    for _ in range(5):
        pipeline.commit()
    assert pipeline.run("a", "b", "m") == 3


def test_a_source_that_commits_during_every_batch_starves_nothing(pipeline):
    pipeline.add("a", "src", "other")
    pipeline.add("a2", "a")
    pipeline.add("b", "src", "other")
    pipeline.add("m", "a2", "b")
    pipeline.commit("other")
    pipeline.in_batch = lambda _: (pipeline.commit(), pipeline.commit("other"))
    for _ in range(3):
        before = pipeline.counts[-1:]
        pipeline.run("a", "a2", "b", "m")
        assert pipeline.counts[-1:] > before


def test_batch_limits_end_only_where_versions_agree(pipeline):
    def limit(count):
        return {"max_snapshots": count}

    diamond(pipeline, a={"src": limit(2)}, b={"src": limit(3)}, m={"a": limit(1), "b": limit(1)})
    for _ in range(13):
        pipeline.commit()
    pipeline.run("a", "b", "m")
    assert pipeline.counts[-1] == 14 and len(pipeline.counts) > 2


def test_a_batch_exceeds_its_limit_only_as_far_as_the_first_versions_that_agree(pipeline):
    pipeline.add("a", "src")
    pipeline.add("m", "src", "a", src={"max_snapshots": 1})
    pipeline.run("a", "m")
    for commits in (4, 1, 1):
        for _ in range(commits):
            pipeline.commit()
        pipeline.run("a")
    pipeline.run("m")
    assert pipeline.counts == [1, 5, 6, 7]


def test_a_limit_on_an_input_that_ignores_deletes_ends_only_where_versions_agree(pipeline):
    pipeline.add("a", "src")
    pipeline.add("m", "src", "a", src={"deletes": "ignore", "max_snapshots": 1})
    pipeline.run("a", "m")
    for _ in range(2):
        for _ in range(3):
            pipeline.commit()
        pipeline.run("a")
    pipeline.run("m")
    assert pipeline.counts == [1, 4, 7]


def test_agreeing_versions_never_cost_a_row_that_an_input_deleted(pipeline):
    pipeline.add("a", "src")
    pipeline.add("m", "src", "a", src={"deletes": "ignore"})
    pipeline.run("a", "m")
    pipeline.commit()
    pipeline.lake.access.catalog.load_table(pipeline.lake.name("src")).delete()
    pipeline.run("a", "m")
    assert pipeline.combined[1:] == [{("src", 0), ("src", 2)}, {("src", 0)}]


def test_lingering_runs_that_never_see_each_other_ahead_still_meet(pipeline):
    """Each run plans a batch while the other is in the middle of one, and the source commits in between."""
    diamond(pipeline)
    for name in "ab":
        pipeline.add(name, "src", linger_seconds=0.01)
    turns, left = {name: threading.Semaphore(0) for name in "ab"}, list(range(16))

    def take_turns(name):
        if name != "m" and left:
            left.pop()
            pipeline.commit()
            pipeline.run("m")
            turns["b" if name == "a" else "a"].release()
            if left:
                turns[name].acquire()
            else:
                during.extend(pipeline.counts)

    def linger(name):
        turns[name].acquire()
        try:
            pipeline.run(name)
        finally:
            turns["b" if name == "a" else "a"].release()

    pipeline.in_batch, during = take_turns, []
    pipeline.commit()
    turns["a"].release()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(linger, "ab"))
    assert during[-1] > 2


def test_one_run_for_each_asset_keeps_up_with_a_busy_source(pipeline):
    diamond(pipeline)
    deployment = Deployment(pipeline.lake, *pipeline.assets.values(), one_run_per_asset=True)
    for turn in "ababab":
        pipeline.commit()
        for request in deployment.tick().run_requests:  # The other asset's run is held up in a queue.
            if request.asset_selection[0].path[-1] in (turn, "m"):
                assert deployment.launch(request).success
    (reflected,) = pipeline.root_commits("m", pipeline.lake.head("m"))
    assert reflected[1] >= 5
