"""A predicate that skips files never drops a row that Spark's own comparison keeps."""

import os
import random

import pytest
from pyspark.sql import functions as F

from dagster_ips import RecomputeKeys
from dagster_ips.iceberg.extent import volume
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.spark.keys import profile, select_keys
from dagster_ips.spark.pushdown_barrier import safe_to_filter, without_pushdown
from dagster_ips.spark.time_zone import exact_date_filters
from dagster_ips.spark.tuning import Tuning


def strings(*encoded):
    return [f"CAST(X'{value.hex()}' AS STRING)" for value in encoded]


def cast(kind, *texts):
    return [f"CAST('{text}' AS {kind})" for text in texts]


# Clocks went back over midnight, skipped a day, moved by half an hour, and skipped midnight.
ZONES = ["UTC", "America/St_Johns", "Pacific/Apia", "Australia/Lord_Howe", "America/Sao_Paulo"]
CHANGES = ["2010-11-07 02:31", "2010-03-14 03:31", "2011-12-30 10:00", "2025-10-04 15:30", "2018-11-04 03:00"]
MOMENTS = [
    f"TIMESTAMP_LTZ '{change}:00Z' + INTERVAL {minutes} MINUTES"
    for change in CHANGES
    for minutes in (-700, -1, 0, 29, 61, 1400)
]
EDGES = ["0001-01-01", "1582-10-10", "1969-12-31", "2024-02-29", "9999-12-31", "+12026-01-01", "-0044-03-15"]
VALUES = {
    "int": cast("int", -(2**31), -1, 0, 1, 2**31 - 1),
    "bigint": cast("bigint", -(2**63), 1 - 2**63, -1, 2**53, 2**53 + 1, 2**63 - 1),
    "decimal(38,18)": cast(
        "decimal(38,18)", "9" * 20 + "." + "9" * 18, "-" + "9" * 20 + "." + "9" * 18, "1E-18", 0, -1
    ),
    "decimal(38,38)": cast("decimal(38,38)", "0." + "9" * 38, "-0." + "1" * 38, "1E-38", 0),
    "float": cast("float", "NaN", "Infinity", "-Infinity", "-0.0", "0.0", "1.4E-45", "0.1"),
    "double": cast(
        "double", "NaN", "Infinity", "-Infinity", "-0.0", "0.0", "4.9E-324", "1.7976931348623157E308"
    ),
    "boolean": ["true", "false"],
    "binary": ["X''", "X'00'", "X'7f'", "X'80'", "X'ffff'"],
    "string": strings(
        *(
            b"",
            b" ",
            b"\0",
            b"a",
            b"a\x7f\x7f\xff",
            b"caf",
            b"caf\xe9",
            b"caf\xff",
            b"\x80",
            b"\xed\xa0\x80",
            b"x" * 300,
        ),
        *(
            text.encode()
            for text in ("café", "caf\ua000", "caf\ufffd", "caf\uffff", "caf\U0001f600", "é" * 90, "'\\${a}")
        ),
    ),
    "date": [*cast("date", *EDGES, "2011-12-30", "2018-11-04"), "date_from_unix_date(2000000)"],
    "timestamp_ltz": [*MOMENTS, *cast("timestamp_ltz", *(f"{day} 23:59:59.999999" for day in EDGES))],
    "timestamp_ntz": cast(
        "timestamp_ntz", *EDGES, "2011-12-30 12:00", "2018-11-04 00:30", "2010-03-14 00:30:00.000001"
    ),
    "struct<a:double>": [
        "named_struct('a', -0.0D)",
        "named_struct('a', 0.0D)",
        "named_struct('a', double(NULL))",
    ],
    "array<string>": ["array('a')", "array(string(NULL))", "array('a', '')"],
}
UNITS = ["hour", "day", "week", "MM", "quarter", "year"]
TRUNCATIONS = [
    *("to_date(c)", "CAST(c AS DATE)", "year(c)", "trunc(c, 'MM')", "date(date_trunc('week', c))"),
    *(f"date_trunc('{unit}', c)" for unit in UNITS),
]


@pytest.mark.breadth
@pytest.mark.parametrize("kind", VALUES)
def test_pruning_keeps_every_row_that_spark_matches(lake, kind):
    seed = int(os.environ.get("SOAK_SEED", 1))
    chance, is_time = random.Random(f"{seed} {kind}"), kind.startswith(("date", "timestamp"))
    values = [*VALUES[kind], "NULL"]
    rows = ", ".join(f"({n}, {chance.randrange(len(values) // 2 + 1)}, {v})" for n, v in enumerate(values))
    lake.create("src", f"n int, file int, c {kind}", "file")
    lake.insert("src", rows)
    table, stored = lake.state("src"), lake.frame("src")
    expressions = [*(["c"] * 4), *(TRUNCATIONS * 2 if is_time else ())]
    for number, expression in enumerate(expressions):
        zone = ZONES[number % len(ZONES)] if number % 2 or kind != "timestamp_ltz" else "America/St_Johns"
        with lake.setting("spark.sql.session.timeZone", zone), exact_date_filters(lake.spark):
            chosen = chance.sample(range(len(values)), chance.randint(1, min(len(values), 6)))
            every = without_pushdown(lake.frame("src"))
            wanted = select_keys(every.where(f"n IN ({', '.join(map(str, chosen))})"), [expression])
            keys = profile(wanted, Tuning(), is_small=number % 3 > 0)
            expected = every.join(wanted, F.expr(f"{expression} <=> _ips_key_0"), "left_semi")
            found, scan = keys.restrict(stored, table, [expression])
            numbers = [sorted(row.n for row in frame.select("n").collect()) for frame in (found, expected)]
            assert numbers[0] == numbers[1], (expression, zone, [values[n] for n in chosen])
            assert volume(Manifests(table), table.head, scan.bounds).rows >= len(numbers[1])


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("month", ["date_trunc('month', d)", "trunc(d, 'MM')"])
def test_a_month_key_over_a_date_reads_one_month(lake, month, zone):
    def monthly(rows):
        return rows.groupBy(F.expr(month).alias("month")).agg(F.countDistinct("d").alias("count"))

    lake.create("src", "d date", "d")
    lake.insert("src", ", ".join(f"(DATE '2026-{day}')" for day in ("01-31", "02-01", "02-28", "03-01")))
    asset = lake.asset(
        "out", RecomputeKeys(["month"]), monthly, {"rows": lake.source("src", columns={"month": month})}
    )
    with lake.setting("spark.sql.session.timeZone", zone):
        lake.run(asset)
        lake.insert("src", "(DATE '2026-02-10')")
        with lake.without(lake.data_files("src", "month(d) <> 2")):
            run = lake.run(asset)
        assert (run["mode"], run["rows/files_read"]) == ("incremental", 1 + 3)
        assert lake.query("SELECT month(month), count FROM @out") == [(1, 1), (2, 3), (3, 1)]


@pytest.mark.parametrize(
    ("zone", "keeps_rewrite"),
    [("America/St_Johns", False), ("America/Sao_Paulo", True), ("Europe/London", True), ("UTC", True)],
)
def test_spark_prunes_by_a_date_filter_unless_the_zone_has_split_days(lake, zone, keeps_rewrite):
    rules = "spark.sql.optimizer.excludedRules"
    with lake.setting("spark.sql.session.timeZone", zone), exact_date_filters(lake.spark):
        assert (lake.spark.conf.get(rules, None) is None) == keeps_rewrite
    assert lake.spark.conf.get(rules, None) is None


def test_a_filter_stays_above_a_collation_that_a_wide_plans_text_would_omit(spark):
    constants = ", ".join(f"{i} AS c{i}" for i in range(40))
    rows = spark.sql(
        f"SELECT {constants}, count(*) AS n FROM VALUES ('a'), ('A') t(k) "
        f"GROUP BY {', '.join(f'length(k) + {i}' for i in range(40))}, collate(k, 'UTF8_LCASE')"
    )
    assert safe_to_filter(rows) is not rows
    plain = spark.range(1)
    assert safe_to_filter(plain) is plain
