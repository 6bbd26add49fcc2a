"""Whatever strategy is declared, a query that can be read gives the plain query's rows, incrementally."""

import re

import pytest
from pyspark.sql import Window, functions as F

from dagster_ips import (
    AppendRows,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
    explain,
    reset,
    status,
)
from tests.derived import are_close, sql_function
from tests.lake import ordered

TABLES = {
    "t": "id int, k string, ts timestamp, day date, v int, x double, tags array<string>, p struct<a:int>",
    "u": "id int, t_id bigint, k string, day date, w int",
    "dim": "k string, region string, day date",
}
APPEND, BY_ID, BY_K = AppendRows(), RecomputeKeys(["id"]), RecomputeKeys(["k"])
LATEST, DAILY = MergeRows(["id"], latest_by="ts"), RecomputeRange("day")
SUMS, MAXIMA = MergeAggregates(["k"], sum=["n"]), MergeAggregates(["k"], max=["n"])
WEEK = RecomputeRange("day", preceding=6)
MONTHLY = RecomputeRange("day", grain="month", preceding=1)


def ranked(order, by="id", keep="rn = 1"):
    number = f"row_number() OVER (PARTITION BY {by} ORDER BY {order})"
    return f"SELECT * FROM (SELECT *, {number} rn FROM {{t}}) WHERE {keep}"


def by_k(measure, rest=""):
    return f"SELECT k, {measure} n FROM {{t}} GROUP BY k {rest}"


def rolling(frame, order="day", rows="{t}"):
    return f"SELECT k, day, sum(v) OVER (PARTITION BY k ORDER BY {order} {frame}) n FROM {rows}"


def back(days):
    return f"RANGE BETWEEN {days} PRECEDING AND CURRENT ROW"


def to_date(period):
    return f"SELECT day, sum(v) OVER (PARTITION BY k, {period} ORDER BY day) n FROM {{t}}"


def week(column):
    return F.sum(column).over(Window.orderBy(F.unix_date("day")).rangeBetween(-6, 0))


def week_in_seconds(t):
    seconds = Window.orderBy(F.col("day").cast("timestamp").cast("long")).rangeBetween(-6 * 86400, 0)
    return t.select("day", F.sum("v").over(seconds).alias("n"))


def by_udf(t):
    return t.groupBy(F.udf(str.lower)("k").alias("k")).count()


DAYS = "(SELECT k, day, sum(v) v FROM {t} GROUP BY k, day)"
CASES = [
    (APPEND, "SELECT id, region FROM {t} LEFT JOIN {dim} USING (k)"),
    (APPEND, "SELECT id FROM {t} WHERE k NOT IN (SELECT k FROM {dim}) UNION ALL SELECT v FROM {t}"),
    (APPEND, "SELECT id, (SELECT count(*) FROM {dim} d WHERE d.k = t.k) n FROM {t} t"),
    (APPEND, "SELECT DISTINCT k FROM {t}"),
    (APPEND, "SELECT id FROM {t} ORDER BY v LIMIT 3"),
    (APPEND, "SELECT id, lag(v) OVER (PARTITION BY k ORDER BY ts) n FROM {t}"),
    (APPEND, "SELECT a.id FROM {t} a JOIN {t} b ON a.id = b.v"),
    (APPEND, "SELECT region, id FROM {dim} LEFT JOIN {t} USING (k)"),
    (APPEND, "SELECT id FROM {t} WHERE v > (SELECT avg(v) FROM {t})"),
    (APPEND, "SELECT id FROM {t} UNION ALL SELECT 0"),
    (LATEST, "SELECT DISTINCT id, ts FROM {t}"),
    (LATEST, ranked("ts DESC")),
    (LATEST, ranked("ts DESC", keep="rn < 3 AND id > 0")),
    (LATEST, ranked("ts DESC", keep="rn = 2")),
    (LATEST, ranked("ts DESC NULLS FIRST")),
    (LATEST, ranked("ts")),
    (LATEST, ranked("ts DESC", by="k")),
    (LATEST, ranked("ts DESC", keep="rn = 1 AND v > 0")),
    (LATEST, ranked("v DESC")),
    (LATEST, "SELECT id, max(ts) ts, max_by(v, ts) v FROM {t} GROUP BY id"),
    (LATEST, "SELECT id, max(ts) ts, sum(v) v FROM {t} GROUP BY id"),
    (MergeRows(["k"]), by_k("sum(v)")),
    (SUMS, by_k("count_if(v > 0)")),
    (SUMS, by_k("CAST(coalesce(sum(v), 0) AS int)")),
    (SUMS, f"SELECT k, sum(v) n FROM {DAYS} GROUP BY k"),
    (SUMS, "SELECT region k, n FROM (" + by_k("sum(v)") + ") JOIN {dim} USING (k)"),
    (SUMS, "SELECT window.start k, count(*) n FROM {t} GROUP BY window(ts, '1 hour')"),
    (SUMS, by_k("sum(x) / 60")),
    (SUMS, by_k("avg(v)")),
    (SUMS, by_k("count(DISTINCT v)")),
    (SUMS, by_k("max(v)")),
    (SUMS, by_k("round(sum(x))")),
    (SUMS, by_k("sum(v) / count(*)")),
    (SUMS, by_k("sum(v)", "HAVING sum(v) > 100")),
    (SUMS, by_k("sum(v)", ", day")),
    (SUMS, f"SELECT k, count(*) n FROM {DAYS} GROUP BY k"),
    (SUMS, "SELECT k, v n FROM {t}"),
    (MAXIMA, by_k("max(ts)")),
    (MAXIMA, by_k("to_date(max(ts))")),
    (MAXIMA, by_k("string(max(v))")),
    (SUMS, lambda t: t.groupBy("k").pivot("id", [1]).sum("v").toDF("k", "n")),
    (MAXIMA, by_k("max(v) - min(v)")),
    (BY_K, by_k("avg(v)", "HAVING count(*) > 1")),
    (BY_K, ranked("v", by="k, day")),
    (BY_K, "SELECT k, v, w FROM {t} FULL JOIN {u} USING (k)"),
    (BY_K, "SELECT a.k FROM {t} a LEFT JOIN {u} b ON a.k = b.k JOIN {t} c ON b.k = c.k"),
    (BY_K, "SELECT k FROM {t} t WHERE NOT EXISTS (SELECT 1 FROM {u} u WHERE u.k = t.k)"),
    (BY_K, "SELECT lower(k) k, count(*) n FROM {t} GROUP BY 1"),
    (BY_ID, "SELECT a.id, sum(w) n FROM {t} a LEFT JOIN {u} b ON a.id = t_id GROUP BY 1"),
    (RecomputeKeys(["d"]), "SELECT date(ts) d FROM {t}"),
    (BY_K, "SELECT a.k, w FROM {t} a JOIN {u} b ON a.id = b.t_id"),
    (BY_ID, ranked("v DESC", by="k")),
    (BY_ID, "SELECT b.id, v FROM {t} a JOIN {u} b ON a.id = b.t_id"),
    (BY_ID, "SELECT a.id, b.k FROM {t} a JOIN {t} b ON a.v = b.id"),
    (BY_ID, "SELECT id, v / (SELECT sum(v) FROM {t}) n FROM {t}"),
    (BY_ID, "SELECT id FROM {t} UNION SELECT v FROM {t}"),
    (BY_K, "SELECT explode(tags) k FROM {t}"),
    (BY_K, "SELECT k, sum(v) n FROM {t} GROUP BY ROLLUP (k)"),
    (BY_K, "SELECT k, v FROM {dim} LEFT JOIN {t} USING (k)"),
    (RecomputeKeys(["region"]), "SELECT region FROM {t} JOIN {dim} USING (k)"),
    (RecomputeKeys(["a"]), "SELECT p.a FROM {t} WHERE v > 0"),
    (BY_K, by_udf),
    (DAILY, "SELECT day, count(v) n FROM {dim} LEFT JOIN {t} USING (day) GROUP BY day"),
    (DAILY, rolling(back(6))),
    (WEEK, rolling(back(6))),
    (WEEK, lambda t: t.withColumn("a", week("v")).withColumn("b", week("x"))),
    (WEEK, lambda t: t.withColumn("a", week("v")).withColumn("b", week("a"))),
    (WEEK, f"SELECT trunc(day, 'week') day, n FROM ({rolling(back(6))})"),
    (MONTHLY, f"SELECT trunc(day, 'MM') day, n FROM ({rolling(back(6))})"),
    (RecomputeRange("day", grain="month"), to_date("year(day), month(day)")),
    (RecomputeRange("day", grain="month"), to_date("trunc(day, 'week')")),
    (RecomputeRange("day", preceding=30), to_date("trunc(day, 'month')")),
    (DAILY, to_date("date_format(day, 'yyyy-MM')")),
    (RecomputeKeys(["d"]), "SELECT date(ts) d, sum(v) OVER (PARTITION BY date_trunc('hour', ts)) n FROM {t}"),
    (WEEK, week_in_seconds),
    (WEEK, rolling(back(7))),
    (WEEK, rolling(back(6), "day DESC")),
    (WEEK, rolling(back("INTERVAL 7 DAYS"), "ts", "(SELECT k, ts, v, date(ts) day FROM {t})")),
    (WEEK, rolling("")),
    (RecomputeRange("day", preceding=None), rolling("ROWS 3 PRECEDING")),
    (WEEK, rolling("ROWS 6 PRECEDING", rows=DAYS)),
    (WEEK, rolling("ROWS 9 PRECEDING", rows=DAYS)),
    (WEEK, "SELECT day, lead(v) OVER (ORDER BY day) n FROM {t}"),
    (WEEK, ranked("day DESC")),
    (WEEK, "SELECT day, v / sum(v) OVER (PARTITION BY k) n FROM {t}"),
    (WEEK, ranked("day")),
    (DAILY, "SELECT day, v / sum(v) OVER () n FROM {t}"),
    (DAILY, "SELECT a.day FROM {t} a JOIN {t} b ON a.k = b.k AND b.day < a.day"),
    (WEEK, "SELECT a.day FROM {t} a JOIN {t} b ON a.day = b.day + 1"),
]
UNREADABLE = [
    ("SELECT id, input_file_name() file FROM {t}", "input_file_name()"),
    ("SELECT DISTINCT k FROM {t} WHERE day > current_date() - 3", "filter uses current_date()"),
    (lambda t: t.where(F.col("v") > t.count()), "runs an action"),
    (lambda t: t.mapInPandas(lambda rows: rows, t.schema), "MapInPandas"),
]


def t_row(id_, k, day, v):
    return (
        f"({id_}, '{k}', TIMESTAMP '2026-01-{day:02} 0{v % 10}:00', DATE '2026-01-{day:02}', {v}, {v}.5, "
        f"array('{k}', 'x'), named_struct('a', {id_}))"
    )


def create_tables(lake):
    """No two rows of `t` tie in `day`, `ts` or `v`, so that each query has one right result."""
    for name, columns in TABLES.items():
        lake.create(name, columns)
    rows = [
        (1, "a", 1, 1),
        (2, "a", 2, 2),
        (2, "b", 3, 103),
        (3, "B", 5, 4),
        (4, "c", 20, 5),
        (1, "b", 21, 6),
    ]
    lake.insert("t", ", ".join(t_row(*row) for row in rows))
    lake.insert("u", "(1, 1, 'a', DATE '2026-01-01', 1), (2, 3, 'z', DATE '2026-01-02', 2)")
    lake.insert(
        "dim", "('a', 'n', DATE '2026-01-01'), ('b', 'n', DATE '2026-01-04'), ('y', 's', DATE '2026-01-05')"
    )


def change_tables(lake):
    lake.insert("t", ", ".join(t_row(*row) for row in [(1, "a", 4, 107), (5, "y", 6, 8)]))
    lake.sql("DELETE FROM @t WHERE v IN (2, 6)")
    lake.insert("u", "(3, 2, 'c', DATE '2026-01-03', 3)")
    lake.sql("DELETE FROM @u WHERE id = 1")


def build(lake, table, strategy, query, **options):
    """The asset, and a function that gives its right rows from the whole tables."""
    names = [name for name in TABLES if f"{{{name}}}" in query] if isinstance(query, str) else ["t"]
    function = sql_function(query, names) if isinstance(query, str) else query
    lookups = {"dim": lake.source("dim")} if "dim" in names else {}
    sources = {name: lake.source(name, **options) for name in names if name != "dim"}

    def expected():
        rows = function(*map(lake.frame, names)).collect()
        if strategy is LATEST:
            rows = {row.id: row for row in sorted(rows, key=lambda row: row.ts)}.values()
        return ordered(rows)

    return lake.asset(table, strategy, function, sources, lookups=lookups), expected


def in_groups(cases, size=12):
    """The cases of a group share their tables and their Dagster runs. CI takes two of the groups."""
    count, marks = -(-len(cases) // size), {0: [], 1: [pytest.mark.breadth]}
    return [pytest.param(cases[i::count], marks=marks.get(i, [pytest.mark.matrix])) for i in range(count)]


def require_right_rows(lake, cases, built):
    run = lake.run(*(asset for asset, _ in built))
    facts = {event.asset_key.path[-1]: event.metadata for event in run.events}
    for i, ((_, query), (_, expected)) in enumerate(zip(cases, built, strict=True)):
        mode, verdict, reason = (
            facts[f"out{i}"][f"dagster_ips/{key}"].value for key in ("mode", "verdict", "reason")
        )
        assert (mode, verdict) == ("incremental", "fits"), f"{query}: {reason}"
        assert are_close(lake.rows(f"out{i}"), expected()), query


@pytest.mark.parametrize("cases", in_groups(CASES))
def test_a_query_that_can_be_read_gives_right_rows_under_any_strategy(lake, cases):
    create_tables(lake)
    built = [build(lake, f"out{i}", *case) for i, case in enumerate(cases)]
    lake.run(*(asset for asset, _ in built))
    change_tables(lake)
    require_right_rows(lake, cases, built)


def can_be_recomputed_without_state(strategy, query):
    """Ties, frames of rows and sums of floats may come out differently, where they straddle the keys."""
    is_unstable = not isinstance(query, str) or re.search(r"row_number|ROWS|lead", query)
    return strategy.recomputed_by and (strategy is BY_K or not is_unstable)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "cases", in_groups([case for case in CASES if can_be_recomputed_without_state(*case)])
)
def test_an_adopted_table_gets_right_rows_whatever_keys_are_declared(lake, cases):
    create_tables(lake)
    lake.run(*(build(lake, f"out{i}", *case)[0] for i, case in enumerate(cases)))
    adopted = [build(lake, f"out{i}", *case, start="latest") for i, case in enumerate(cases)]
    for asset, _ in adopted:
        reset(lake.defs(asset), to="current")
    change_tables(lake)
    require_right_rows(lake, cases, adopted)
    assert all(found.state_tables == () for found in status(lake.defs(*(asset for asset, _ in adopted))))


def test_the_verdict_says_why_a_strategy_is_trusted(lake):
    lake.create("t", TABLES["t"])
    for query, words in UNREADABLE:
        (found,) = explain(lake.defs(build(lake, "out", APPEND, query)[0]))
        assert (found.result, found.verdict, words in found.text) == ("declared", "unknown", True), found.text


def test_a_column_of_the_clock_needs_no_trust(lake):
    lake.create("t", TABLES["t"])
    query = "SELECT id, current_timestamp() at, datediff(current_date(), day) age FROM {t}"
    (found,) = explain(lake.defs(build(lake, "out", APPEND, query)[0]))
    assert (found.result, found.verdict) == ("incremental", "fits")
