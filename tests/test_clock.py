"""The clock is an input: the target follows `current_date()` and the like, and reads little for that."""

import datetime as dt
import re
from unittest import mock

import dagster as dg
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.batch.compile.next_clock import clock_from_plan_text
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.testing import clock_at
from tests.deployment import Deployment
from tests.derived import are_close, sql_function
from tests.lake import AS_BY_SENSOR
from tests.without_java import examples


def source(lake):
    lake.create("src", "day date, ts timestamp, text string, k int, v int", "day")
    insert(lake, *range(1, 13))
    lake.insert("src", "(NULL, NULL, NULL, 1, 1000)")


def insert(lake, *days):
    dates = [(f"2026-01-{d:02}", d) for d in days]
    lake.insert(
        "src", ", ".join(f"(DATE '{t}', TIMESTAMP '{t} 06:00:00', '{t}', {d % 3}, {d})" for t, d in dates)
    )


class Clocked:
    """An asset that is compared with its query, in whose text a literal stands for the clock."""

    def __init__(self, lake, query, strategy=None, table="out", **options):
        self.lake, self.query, self.table = lake, query, table
        function = sql_function(query, ["src"])
        self.asset = lake.asset(
            table, strategy or ips.Auto("incremental"), function, {"src": "src"}, **options
        )

    def run(self, moment, mode="incremental", **options):
        with clock_at(moment):
            run = self.lake.run(self.asset, **options)
        assert run["mode"] == mode, run["reason"]
        text = self.query.replace("current_date()", f"DATE '{moment[:10]}'").format(src="@src")
        expected = self.lake.query(re.sub(r"now\(\)", f"TIMESTAMP '{moment}'", text))
        assert are_close(self.lake.rows(self.table), expected), self.query
        return run

    def state(self, moment):
        with clock_at(moment):
            return ips.status(self.lake.defs(self.asset))[0].state


def test_a_window_reads_only_the_days_that_enter_and_leave(lake):
    source(lake)
    recent = "day BETWEEN current_date() - 5 AND current_date()"
    window = Clocked(lake, f"SELECT k, sum(v) s, count(*) n FROM {{src}} WHERE {recent} GROUP BY k")
    window.run("2026-01-08 10:00", "full")
    assert [window.state(at) for at in ("2026-01-08 23:59:59.999", "2026-01-09")] == ["up to date", "behind"]
    window.run("2026-01-08 23:00", "noop")
    others = lake.data_files("src", "day IS NULL OR day NOT IN ('2026-01-03', '2026-01-09')")
    with lake.without(others), clock_at("2026-01-09 00:00"):
        run = lake.run(window.asset)
    assert (run["mode"], run["src/files_read"]) == ("incremental", 2)
    window.run("2026-01-09 00:00", "noop")

    insert(lake, 4, 5, 10)
    lake.sql("DELETE FROM @src WHERE v IN (4, 6, 11)")
    window.run("2026-01-11 00:00")
    with clock_at("2026-03-01"):
        assert ips.verify(lake.defs(window.asset))[0].result == "equal"


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("condition", "days"),
    [
        ("ts >= current_date() - 5", [3]),
        ("to_date(ts) > current_date() - 5", [3, 4]),
        ("now() - INTERVAL 5 DAYS < ts", [4]),
        ("day >= now() - INTERVAL 5 DAYS", [3, 4, 5]),
        ("text >= date_format(current_date() - 5, 'yyyy-MM-dd')", [3, 4]),
        ("datediff(current_date(), day) <= 5", [3]),
        ("day = current_date() - 1 OR day IS NULL", [7, 8]),
    ],
)
def test_each_usual_filter_skips_the_other_files(lake, condition, days):
    source(lake)
    window = Clocked(lake, f"SELECT day, v FROM {{src}} WHERE {condition}")
    window.run("2026-01-08 10:00", "full")
    with lake.without(lake.data_files("src", f"v NOT IN ({str(days)[1:-1]})")), clock_at("2026-01-09 10:00"):
        assert lake.run(window.asset)["mode"] == "incremental"
    window.run("2026-01-09 10:00", "noop")


USES = {
    "column": "SELECT v, datediff(current_date(), day) AS age, current_date() AS today FROM {src}",
    "aggregate": "SELECT k, avg(IF(day > current_date() - 3, v, 0)) AS recent FROM {src} GROUP BY k",
    "key": "SELECT day < current_date() AS is_past, count(DISTINCT k) AS n FROM {src} GROUP BY 1",
    "join": "SELECT a.v, b.v w FROM {src} a LEFT JOIN {src} b ON a.k = b.k AND b.day + a.k < current_date()",
    "two windows": (
        "SELECT k, n, v FROM (SELECT k, max(v) n FROM {src} WHERE day < current_date() GROUP BY k) "
        "JOIN (SELECT * FROM {src} WHERE day > current_date() - 2) USING (k)"
    ),
    "subquery": "SELECT v FROM {src} WHERE v > (SELECT avg(v) FROM {src} WHERE day <= current_date())",
    "inline table": (
        "SELECT n, count(v) AS plays FROM (SELECT n, current_date() - n AS since FROM VALUES (1), (7) t(n)) "
        "LEFT JOIN {src} ON day >= since GROUP BY n"
    ),
    "listed dates": (
        "SELECT n, count(v) AS plays FROM VALUES (1, current_date()), (7, current_date() - 7) t(n, since) "
        "LEFT JOIN {src} ON day >= since GROUP BY n"
    ),
    "listed date": "SELECT v FROM {src} WHERE day IN (SELECT d FROM VALUES (current_date() - 1) t(d))",
    "date spine": (
        "SELECT day, v FROM (SELECT explode(sequence(DATE '2026-01-05', current_date())) AS day) "
        "LEFT JOIN {src} USING (day)"
    ),
    "latest": (
        "SELECT k, day, v FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY day DESC, v DESC) r "
        "FROM {src} WHERE day <= current_date()) WHERE r = 1"
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize("name", USES)
def test_any_use_is_incremental_while_the_date_stands_and_follows_it(lake, name):
    source(lake)
    clocked = Clocked(lake, USES[name])
    clocked.run("2026-01-08 10:00", "full")
    insert(lake, 7)
    assert "recomputed" not in clocked.run("2026-01-08 11:00")["reason"]
    lake.sql("DELETE FROM @src WHERE v IN (2, 8)")
    clocked.run("2026-01-10 11:00")


def test_what_depends_on_the_clock_is_recomputed_from_state(lake):
    source(lake)
    recency = Clocked(lake, "SELECT k, datediff(current_date(), max(day)) AS idle FROM {src} GROUP BY k")
    recency.run("2026-01-20 00:00", "full")
    with lake.without(lake.data_files("src")), clock_at("2026-01-21"):
        assert lake.run(recency.asset)["mode"] == "incremental"
    recency.run("2026-01-21 00:00", "noop")


def launches(deployment, moment):
    with clock_at(moment):
        requests = deployment.tick().run_requests
        assert all(deployment.launch(request).success for request in requests)
    return sorted(key.path[-1] for request in requests for key in request.asset_selection)


def test_the_sensor_launches_when_a_value_has_moved(lake):
    source(lake)
    queries = {
        "month": "SELECT v FROM {src} WHERE ts >= date_trunc('month', now())",
        "recent": "SELECT v FROM {src} WHERE ts > now() - INTERVAL 1 DAY",
        "loaded": "SELECT v, current_timestamp() AS at, string(now()) AS text FROM {src}",
    }
    assets = [Clocked(lake, query, ips.Auto(), name).asset for name, query in queries.items()]
    deployment = Deployment(lake, *assets)
    assert launches(deployment, "2026-01-12 05:30") == ["loaded", "month", "recent"]
    assert (launches(deployment, "2026-01-12 06:29"), lake.rows("recent")) == ([], [(11,), (12,)])
    assert (launches(deployment, "2026-01-12 06:30"), lake.rows("recent")) == (["recent"], [(12,)])
    assert launches(deployment, "2026-01-31 23:59") == ["recent"]
    assert (launches(deployment, "2026-02-01 00:00"), lake.rows("month")) == (["month"], [])


@pytest.mark.breadth
def test_a_load_time_stays_beside_a_filter_that_moves(lake):
    source(lake)
    query = "SELECT v, current_timestamp() AS at FROM {src} WHERE day <= current_date()"
    asset = Clocked(lake, query, ips.Auto()).asset
    with clock_at("2026-01-01"):
        lake.run(asset)
    first = lake.rows("out")
    with clock_at("2026-01-02"):
        assert lake.run(asset)["mode"] == "incremental"
    assert lake.rows("out")[:1] == first and len(lake.rows("out")) == 2
    assert not cursor_lookup.upstream_cursor(lake.state("out"), lake.head("out")).clock.is_continuous


@pytest.mark.breadth
def test_the_date_moves_at_the_sessions_midnight(lake):
    source(lake)
    with lake.setting("spark.sql.session.timeZone", "Asia/Kathmandu"):
        today = Clocked(lake, "SELECT v FROM {src} WHERE day = current_date()")
        today.run("2026-01-08 10:00", "full")
        assert [today.state(at) for at in ("2026-01-08 18:14:59", "2026-01-08 18:15")] == [
            "up to date",
            "behind",
        ]


@pytest.mark.breadth
def test_a_backfill_uses_the_instant_of_the_other_partitions(lake):
    source(lake)
    days = {
        "partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-02-01"),
        "partition_expr": "day",
    }
    query = "SELECT day, unix_micros(now()) - unix_micros(ts) AS age FROM {src} WHERE day IS NOT NULL"
    asset = Clocked(lake, query, **days).asset
    lake.run(asset, partition_key="2026-01-31", tags=AS_BY_SENSOR)
    lake.sql("DELETE FROM @out WHERE day = '2026-01-02'")
    assert lake.run(asset, partition_key="2026-01-02").modes[-1] == "incremental"
    instants = {age + (day - dt.date(2026, 1, 1)).days * 86_400_000_000 for day, age in lake.rows("out")}
    assert len(instants) == 1 and len(lake.rows("out")) == 12


@pytest.mark.breadth
def test_a_users_own_test_moves_the_clock(spark, ips_lake):
    names = {}
    exec(examples("queries.md")[2], names)
    plays = [{"day": dt.date(2026, 1, day), "account": "ann", "seconds": day} for day in (1, 2)]
    times = ["2026-01-31", "2026-01-31", "2026-02-01"]
    result = ips_lake.check(names["last_30_days"], {"plays": plays}, histories=1, clock=times)
    assert (result.batches, result.incremental_batches) == (3, 2)


@pytest.mark.breadth
def test_a_load_date_that_a_cursor_records_stays_one(lake):
    source(lake)
    query = "SELECT v, current_date() AS loaded FROM {src}"
    with mock.patch.object(QueryReader, "_query_clock", None):  # As earlier releases read the query.
        lake.run(Clocked(lake, query).asset)
    insert(lake, 13)
    with clock_at("2040-01-01"):
        run = lake.run(Clocked(lake, query).asset)
    assert (run["mode"], run["rows_written"]) == ("incremental", 1)


@pytest.mark.breadth
def test_a_window_whose_cursor_has_no_clock_is_rebuilt_once(lake):
    source(lake)
    window = Clocked(lake, "SELECT v FROM {src} WHERE day <= current_date()")
    with mock.patch.object(QueryReader, "_query_clock", None):
        lake.run(window.asset)
    insert(lake, 1)
    assert "does not say when" in window.run("2026-01-03 00:00", "full")["reason"]
    window.run("2026-01-04 00:00")


@pytest.mark.breadth
@pytest.mark.parametrize("hiding", ["action", "session"])
def test_a_query_that_is_always_rebuilt_is_not_left_behind(lake, hiding):
    def recent(src):
        rows = src.where(F.col("day") > F.current_date() - 2)
        return rows.limit(src.count()) if hiding == "action" else rows.withColumn("by", F.current_user())

    source(lake)
    asset = lake.asset("out", ips.Auto(), recent, {"src": "src"})
    with clock_at("2026-01-12"):
        lake.run(asset)
    with clock_at("2026-01-13"):
        assert ips.status(lake.defs(asset))[0].state == "behind"
        assert lake.run(asset)["mode"] == "full"
    assert hiding == "session" or [row[-1] for row in lake.rows("out")] == [12]


@pytest.mark.breadth
def test_a_window_from_release_0_2_catches_up_with_no_commit(lake):
    source(lake)
    window = Clocked(lake, "SELECT v FROM {src} WHERE day <= current_date()")
    with mock.patch.multiple(QueryReader, _query_clock=None, settings=None):
        lake.run(window.asset)
    assert window.state("2026-01-03") == "behind"
    window.run("2026-01-03 00:00", "full")
    assert window.state("2026-01-03") == "up to date"


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("query", "moves"),
    [
        ("SELECT datediff(now(), timestamp(id)) AS age FROM range(1)", True),
        ("SELECT id FROM (SELECT *, now() AS t FROM range(1)) WHERE timestamp(id) < t", True),
        ("SELECT t - timestamp(id) AS age FROM (SELECT *, now() AS t FROM range(1))", True),
        (f"SELECT {', '.join(f'id AS c{i}' for i in range(40))}, current_date() AS d FROM range(1)", True),
        ("SELECT t AS at, id FROM (SELECT *, now() AS t FROM range(1)) WHERE id > 0", False),
        ("SELECT id, current_timestamp(), localtimestamp() AS t FROM range(1)", False),
    ],
)
def test_a_plans_text_shows_any_use_of_the_clock_but_a_bare_load_time(spark, query, moves):
    assert (clock_from_plan_text(spark.sql(query), 0) is not None) == moves
