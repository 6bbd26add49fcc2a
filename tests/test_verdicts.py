"""Each declared strategy gets the right verdict for a query. No row is read or written here."""

import uuid

import pytest
from pyspark.sql import Window, functions as F

from dagster_ips import AppendRows, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange, explain
from tests.derived import sql_function
from tests.lake import Lake

pytestmark = pytest.mark.misfit

TABLES = {
    "t": "id int, k string, ts timestamp, day date, v int, x double, tags array<string>, p struct<a:int>",
    "u": "id int, t_id bigint, k string, day date, w int",
    "dim": "k string, region string, day date",
}
FITS, CANNOT, UNKNOWN = "fits", "cannot fit", "unknown"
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
    (APPEND, "SELECT id, explode(tags) tag, current_timestamp() at FROM {t} WHERE v > 0", FITS, ""),
    (APPEND, "SELECT id, region FROM {t} LEFT JOIN {dim} USING (k)", FITS, ""),
    (APPEND, "SELECT id FROM {t} WHERE k NOT IN (SELECT k FROM {dim}) UNION ALL SELECT v FROM {t}", FITS, ""),
    (APPEND, "SELECT id, (SELECT count(*) FROM {dim} d WHERE d.k = t.k) n FROM {t} t", FITS, ""),
    (APPEND, "SELECT id, input_file_name() file FROM {t} ORDER BY id", FITS, ""),
    (APPEND, "SELECT DISTINCT k FROM {t}", CANNOT, "distinct or dropDuplicates by k"),
    (APPEND, "SELECT id FROM {t} ORDER BY v LIMIT 3", CANNOT, "limit"),
    (APPEND, "SELECT id, lag(v) OVER (PARTITION BY k ORDER BY ts) n FROM {t}", CANNOT, "window by k"),
    (APPEND, "SELECT a.id FROM {t} a JOIN {t} b ON a.id = b.v", CANNOT, "inner join on id"),
    (APPEND, "SELECT region, id FROM {dim} LEFT JOIN {t} USING (k)", CANNOT, "left join on k"),
    (APPEND, "SELECT id FROM {t} WHERE v > (SELECT avg(v) FROM {t})", CANNOT, "join with no equal keys"),
    (APPEND, "SELECT id FROM {t} UNION ALL SELECT 0", CANNOT, "each batch would add again"),
    (APPEND, "SELECT id, 1 + monotonically_increasing_id() n FROM {t}", CANNOT, "column n comes from mono"),
    (
        APPEND,
        "SELECT row_number() OVER (ORDER BY monotonically_increasing_id()) n FROM {t}",
        CANNOT,
        "window",
    ),
    (APPEND, "SELECT DISTINCT k FROM {t} WHERE day > current_date() - 3", UNKNOWN, "time or chance"),
    (APPEND, lambda t: t.where(F.col("v") > t.count()), UNKNOWN, "runs an action"),
    (APPEND, lambda t: t.mapInPandas(lambda rows: rows, t.schema), UNKNOWN, "MapInPandas"),
    (
        APPEND,
        lambda t: t.mapInPandas(lambda rows: rows, t.schema).groupBy("k").count(),
        CANNOT,
        "aggregate by k",
    ),
    (LATEST, "SELECT DISTINCT id, ts FROM {t}", FITS, ""),
    (LATEST, ranked("ts DESC"), FITS, ""),
    (LATEST, ranked("ts DESC", keep="rn < 3 AND id > 0"), FITS, ""),
    (LATEST, ranked("ts DESC", keep="rn = 2"), CANNOT, "window by id"),
    (LATEST, ranked("ts DESC NULLS FIRST"), CANNOT, "window by id"),
    (LATEST, ranked("ts"), CANNOT, "window by id"),
    (LATEST, ranked("ts DESC", by="k"), CANNOT, "window by k"),
    (LATEST, ranked("ts DESC", keep="rn = 1 AND v > 0"), CANNOT, "window by id"),
    (LATEST, ranked("v DESC"), UNKNOWN, "keeps the latest row"),
    (LATEST, lambda t: t.dropDuplicates(["id"]), UNKNOWN, "keeps the latest row"),
    (LATEST, "SELECT id, max(ts) ts, max_by(v, ts) v FROM {t} GROUP BY id", UNKNOWN, "keeps the latest row"),
    (LATEST, "SELECT id, max(ts) ts, sum(v) v FROM {t} GROUP BY id", CANNOT, "aggregate by id"),
    (MergeRows(["k"]), by_k("sum(v)"), CANNOT, "declare MergeAggregates(['k'], sum=['n'])"),
    (SUMS, by_k("count_if(v > 0)"), FITS, ""),
    (SUMS, by_k("CAST(coalesce(sum(v), 0) AS int)"), FITS, ""),
    (SUMS, f"SELECT k, sum(v) n FROM {DAYS} GROUP BY k", FITS, ""),
    (SUMS, "SELECT region k, n FROM (" + by_k("sum(v)") + ") JOIN {dim} USING (k)", CANNOT, "groups by k"),
    (SUMS, "SELECT window.start k, count(*) n FROM {t} GROUP BY window(ts, '1 hour')", FITS, ""),
    (SUMS, by_k("sum(x) / 60"), UNKNOWN, "n combines by sum"),
    (SUMS, by_k("avg(v)"), CANNOT, "n (avg) cannot be combined under sum"),
    (SUMS, by_k("count(DISTINCT v)"), CANNOT, "distinct count"),
    (SUMS, by_k("max(v)"), CANNOT, "n (max)"),
    (SUMS, by_k("round(sum(x))"), CANNOT, "round of sum"),
    (SUMS, by_k("sum(v) / count(*)"), CANNOT, "ratio"),
    (SUMS, by_k("sum(v)", "HAVING sum(v) > 100"), CANNOT, "filter uses a batch's own sum"),
    (SUMS, by_k("sum(v)", ", day"), CANNOT, "groups by day"),
    (SUMS, f"SELECT k, count(*) n FROM {DAYS} GROUP BY k", CANNOT, "count over groups"),
    (SUMS, "SELECT k, v n FROM {t}", CANNOT, "no group by"),
    (MAXIMA, by_k("max(ts)"), FITS, ""),
    (MAXIMA, by_k("to_date(max(ts))"), UNKNOWN, "n combines by max"),
    (MAXIMA, by_k("string(max(v))"), CANNOT, "cast of max"),
    (SUMS, lambda t: t.groupBy("k").pivot("id", [1]).sum("v").toDF("k", "n"), FITS, ""),
    (MAXIMA, by_k("max(v) - min(v)"), CANNOT, "difference"),
    (BY_K, by_k("avg(v)", "HAVING count(*) > 1"), FITS, ""),
    (BY_K, ranked("v", by="k, day"), FITS, ""),
    (BY_K, "SELECT k, v, w FROM {t} FULL JOIN {u} USING (k)", FITS, ""),
    (BY_K, "SELECT a.k FROM {t} a LEFT JOIN {u} b ON a.k = b.k JOIN {t} c ON b.k = c.k", FITS, ""),
    (BY_K, "SELECT k FROM {t} t WHERE NOT EXISTS (SELECT 1 FROM {u} u WHERE u.k = t.k)", FITS, ""),
    (BY_K, "SELECT lower(k) k, count(*) n FROM {t} GROUP BY 1", FITS, ""),
    (
        BY_ID,
        "SELECT a.id, sum(w) n FROM {t} a LEFT JOIN {u} b ON a.id = t_id GROUP BY 1",
        FITS,
        "`t_id` in u",
    ),
    (RecomputeKeys(["d"]), "SELECT date(ts) d FROM {t}", FITS, "computes d as CAST(`ts` AS DATE) in t"),
    (BY_K, "SELECT a.k, w FROM {t} a JOIN {u} b ON a.id = b.t_id", UNKNOWN, "stays within one value of k"),
    (BY_K, lambda t: t.groupBy("k").applyInPandas(lambda rows: rows, t.schema), UNKNOWN, "grouped UDF"),
    (BY_ID, ranked("v DESC", by="k"), CANNOT, "window by k combines rows with different values of id"),
    (BY_ID, "SELECT b.id, v FROM {t} a JOIN {u} b ON a.id = b.t_id", CANNOT, "different values of id"),
    (BY_ID, "SELECT a.id, b.k FROM {t} a JOIN {t} b ON a.v = b.id", CANNOT, "inner join on v"),
    (BY_ID, "SELECT id, v / (SELECT sum(v) FROM {t}) n FROM {t}", CANNOT, "no equal keys"),
    (BY_ID, "SELECT id FROM {t} UNION SELECT v FROM {t}", CANNOT, "reads t more than once"),
    (BY_K, "SELECT explode(tags) k FROM {t}", CANNOT, "explode"),
    (BY_K, "SELECT k, sum(v) n FROM {t} GROUP BY ROLLUP (k)", CANNOT, "rollup"),
    (BY_K, "SELECT k, v FROM {dim} LEFT JOIN {t} USING (k)", CANNOT, "keys that have no source row"),
    (RecomputeKeys(["region"]), "SELECT region FROM {t} JOIN {dim} USING (k)", CANNOT, "does not tie region"),
    (RecomputeKeys(["a"]), "SELECT p.a FROM {t} WHERE v > 0", FITS, "computes a as p.a in t"),
    (BY_K, by_udf, CANNOT, "by a UDF"),
    (DAILY, "SELECT day, count(v) n FROM {dim} LEFT JOIN {t} USING (day) GROUP BY day", FITS, ""),
    (DAILY, rolling(back(6)), CANNOT, "needs preceding=6"),
    (WEEK, rolling(back(6)), FITS, ""),
    (WEEK, lambda t: t.withColumn("a", week("v")).withColumn("b", week("x")), FITS, ""),
    (WEEK, lambda t: t.withColumn("a", week("v")).withColumn("b", week("a")), CANNOT, "preceding=12"),
    (WEEK, f"SELECT trunc(day, 'week') day, n FROM ({rolling(back(6))})", CANNOT, "preceding=7"),
    (MONTHLY, f"SELECT trunc(day, 'MM') day, n FROM ({rolling(back(6))})", FITS, "trunc(`day`, 'MM')"),
    (RecomputeRange("day", grain="month"), to_date("year(day), month(day)"), FITS, ""),
    (RecomputeRange("day", grain="month"), to_date("trunc(day, 'week')"), CANNOT, "preceding=1"),
    (RecomputeRange("day", preceding=30), to_date("trunc(day, 'month')"), FITS, ""),
    (DAILY, to_date("date_format(day, 'yyyy-MM')"), CANNOT, "preceding=30"),
    (
        RecomputeKeys(["d"]),
        "SELECT date(ts) d, sum(v) OVER (PARTITION BY date_trunc('hour', ts)) n FROM {t}",
        FITS,
        "",
    ),
    (WEEK, week_in_seconds, FITS, ""),
    (WEEK, rolling(back(7)), CANNOT, "needs preceding=7"),
    (WEEK, rolling(back(6), "day DESC"), CANNOT, "needs preceding=0, following=6"),
    (WEEK, rolling(back("INTERVAL 7 DAYS"), "ts", "(SELECT k, ts, v, date(ts) day FROM {t})"), CANNOT, "=7"),
    (WEEK, rolling(""), CANNOT, "needs preceding=None"),
    (RecomputeRange("day", preceding=None), rolling("ROWS 3 PRECEDING"), FITS, ""),
    (WEEK, rolling("ROWS 6 PRECEDING", rows=DAYS), UNKNOWN, "how far its window reaches"),
    (WEEK, rolling("ROWS 9 PRECEDING", rows=DAYS), CANNOT, "at least preceding=9"),
    (WEEK, "SELECT day, lead(v) OVER (ORDER BY day) n FROM {t}", CANNOT, "following=1"),
    (WEEK, ranked("day DESC"), CANNOT, "all later values of day"),
    (WEEK, "SELECT day, v / sum(v) OVER (PARTITION BY k) n FROM {t}", CANNOT, "window by k"),
    (WEEK, ranked("day"), UNKNOWN, "the rows that it ranks"),
    (DAILY, "SELECT day, v / sum(v) OVER () n FROM {t}", CANNOT, "window over all rows"),
    (DAILY, "SELECT a.day FROM {t} a JOIN {t} b ON a.k = b.k AND b.day < a.day", CANNOT, "inner join on k"),
    (WEEK, "SELECT a.day FROM {t} a JOIN {t} b ON a.day = b.day + 1", UNKNOWN, ""),
]


@pytest.fixture(scope="module")
def tables(spark, catalog):
    lake = Lake(spark, catalog, f"t{uuid.uuid4().hex[:10]}")
    for name, columns in TABLES.items():
        lake.create(name, columns)
    yield lake
    lake.close()


@pytest.mark.parametrize(("strategy", "query", "verdict", "words"), CASES, ids=map(str, range(len(CASES))))
def test_a_strategy_gets_its_verdict_with_the_reason(tables, strategy, query, verdict, words):
    names = [name for name in TABLES if f"{{{name}}}" in query] if isinstance(query, str) else ["t"]
    function = sql_function(query, names) if isinstance(query, str) else query
    lookups = {"dim": tables.source("dim")} if "dim" in names else {}
    asset = tables.asset("out", strategy, function, {n: n for n in names if n != "dim"}, lookups=lookups)
    (found,) = explain(tables.defs(asset))
    reason = found.text.splitlines()[0]
    assert (found.verdict, words in reason) == (verdict, True), f"{query}: {reason}"
