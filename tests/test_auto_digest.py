"""An edit of the query is noticed with no `code_version`, and nothing else rebuilds the target."""

import subprocess
import sys
from unittest import mock

import dagster as dg
import pytest
from pyspark.ml.feature import Bucketizer
from pyspark.sql import functions as F

from dagster_ips.query.read.parsing import parse_query
from tests.deployment import Deployment
from tests.derived import TABLES, Derived, create_tables, sql_function

QUERY = "SELECT item, sum(n) AS n FROM {orders} WHERE item IN ('a', 'b') AND id > 1 GROUP BY item"
TYPED_OTHERWISE = """-- Totals.
    select O.ITEM as item, SUM(o.N) n /* of all days */
    from (select * from {orders}) as o where ITEM in ("b", 'a') and ID > 0 + 1 group by 1"""


class Scale(dg.Config):
    factor: int


def with_udf(factor):
    config = Scale(factor=factor)

    def scaled(orders):
        times = F.udf(lambda n: n and n * config.factor, "int")
        some = F.transform(F.array("n"), lambda n: n + 1)
        return orders.select(times("n").alias("n"), some.alias("m"), F.rand().alias("r"))

    return scaled


def digest(spark, query):
    function = sql_function(query, ["orders"]) if isinstance(query, str) else query
    schemas = {"orders": spark.createDataFrame([], TABLES["orders"][0]).schema}
    return parse_query(spark, schemas, lambda frames: function(**frames)).digest


def test_layout_comments_letter_case_and_the_sessions_tuning_are_no_part_of_it(lake):
    expected = digest(lake.spark, QUERY)
    with lake.setting("spark.sql.optimizer.inSetConversionThreshold", "0"):
        assert digest(lake.spark, TYPED_OTHERWISE) == expected


def test_each_edit_gives_another_digest(spark):
    edits = [
        ("", ""),
        ("'a'", "'A'"),
        ("> 1", ">= 1"),
        ("id >", "n >"),
        ("sum(n)", "sum(DISTINCT n)"),
        ("sum(n)", "try_sum(n)"),
        ("sum(n)", "sum(n) FILTER (WHERE n > 1)"),
        ("AS n", "AS total"),
        ("BY item", "BY item LIMIT 1"),
        ("BY item", "BY item LIMIT 2"),
        ("BY item", "BY item ORDER BY n LIMIT 2"),
        ("BY item", "BY item ORDER BY n DESC LIMIT 2"),
    ]
    queries = [*(QUERY.replace(*edit) for edit in edits), with_udf(2), with_udf(3)]
    assert len({digest(spark, query) for query in queries}) == len(queries)


@pytest.mark.parametrize(
    "edit",
    [
        ("lag(n) OVER (ORDER BY id)", "lag(n) IGNORE NULLS OVER (ORDER BY id)"),
        ("n + id", "try_add(n, id)"),
        ("int(item)", "try_cast(item AS int)"),
        *(
            [f"{call}, map('dateFormat', '{form}'))" for form in ("yyyy-mm-dd", "yyyy-MM-dd")]
            for call in ("from_json(item, 'd date'", "to_json(struct(day)", "from_csv(item, 'd date'")
        ),
        ("array_contains(array('a, b'), item)", "array_contains(array('a', 'b'), item)"),
        ("binary(item) = X'01'", "binary(item) = X'02'"),
        (
            "(SELECT max(col1) FROM VALUES (array('a, b')))",
            "(SELECT max(col1) FROM VALUES (array('a', 'b')))",
        ),
        ("aggregate(array(n), 0, (a, b) -> a - b)", "aggregate(array(n), 0, (a, b) -> b - a)"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_argument_that_spark_does_not_print_is_part_of_it(spark, edit):
    before, again, after = (digest(spark, f"SELECT {e} AS x FROM {{orders}}") for e in (edit[0], *edit))
    assert before == again != after


UDF_VALUES = {
    "config": "class C(dg.Config): n: int = {}\nc = C()\nf = lambda v: c.n",
    "pattern": "p = re.compile('{}')\nf = lambda v: p.groups",
    "method": "class C:\n  @staticmethod\n  def m(): return {}\nf = lambda v: C.m()",
    "callable": "class C:\n  def __call__(self, v): return {}\nf = C()",
    "enum": "E = enum.Enum('E', dict(a={}))\nf = lambda v: E.a.value",
    "array": "a = numpy.array([{}])\nf = lambda v: a[0]",
    "import": "h = [None, math.floor, math.ceil][{}]\nf = lambda v: h(v)",
    "broadcast": "b = spark.sparkContext.broadcast({})\nf = lambda v: b.value",
}


@pytest.mark.parametrize("name", UDF_VALUES)
def test_what_a_udf_uses_is_part_of_it(spark, name):
    def with_value(value):
        names = {"spark": spark, "__name__": "edited"}
        exec(f"import enum, math, re, numpy, dagster as dg\n{UDF_VALUES[name].format(value)}", names)
        return digest(spark, lambda orders: orders.select(F.udf(names["f"], "int")("n").alias("x")))

    assert with_value(1) == with_value(1) != with_value(2)


def test_a_column_that_the_query_does_not_use_is_no_part_of_it(lake):
    lake.create("t", "k int, v int")
    derived = Derived(lake, "SELECT k, v FROM {t} WHERE k > 0", ["t"])
    derived.run("full")
    lake.sql("ALTER TABLE @t ADD COLUMN extra int")
    lake.insert("t", "(1, 2, 3)")
    derived.run()


@pytest.mark.breadth
def test_another_process_finds_the_same_digest(spark, catalog, tmp_path):
    script = (
        "from dagster_ips import IcebergCatalog; from tests.lake import start_spark; "
        "from tests.test_auto_digest import *; "
        f"spark = start_spark(IcebergCatalog.local({str(tmp_path)!r})); "
        "print(digest(spark, QUERY), digest(spark, with_udf(2)))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.split()[-2:] == [digest(spark, QUERY), digest(spark, with_udf(2))]


def test_the_sensor_launches_an_edited_function_once_and_only_a_new_query_is_rebuilt(lake):
    create_tables(lake, ["orders"])
    Derived(lake, QUERY).run("full")
    for query, is_rebuilt in ((TYPED_OTHERWISE, False), (QUERY.replace("sum(", "1 + sum("), True)):
        derived, before = Derived(lake, query), lake.data_files("out")
        deployment = Deployment(lake, derived.asset)
        (request,) = deployment.tick().run_requests
        assert deployment.launch(request).success
        assert (lake.data_files("out") != before) == is_rebuilt
        derived.require_equal()
        assert deployment.tick().run_requests == []


@pytest.mark.parametrize(("query", "mode"), [(QUERY, "incremental"), (QUERY.replace("sum", "max"), "full")])
def test_an_upgrade_that_changes_every_digest_rebuilds_only_an_edited_function(lake, query, mode):
    create_tables(lake, ["orders"])
    with (
        mock.patch("dagster_ips.batch.compile.edits.engine", return_value="an older Spark"),
        mock.patch("dagster_ips.query.read.builder.expressions_text", return_value=["as it printed them"]),
    ):
        Derived(lake, QUERY).run("full")
    lake.insert("orders", "(9, 1, 'a', NULL, 1, 12)")
    Derived(lake, query).run(mode)


@pytest.mark.breadth
def test_an_upgrade_keeps_the_state_tables(lake):
    create_tables(lake, ["orders"])
    derived = Derived(lake, QUERY.replace("sum", "avg"))
    with (
        mock.patch("dagster_ips.batch.compile.edits.engine", return_value="an older Spark"),
        mock.patch("dagster_ips.query.read.builder.expressions_text", return_value=["as it printed them"]),
    ):
        derived.run("full")
    states = derived.state_tables()
    for n in (12, 13):
        lake.insert("orders", f"(9, 1, 'a', NULL, 1, {n})")
        derived.run()
    assert derived.state_tables() == states != []


def test_a_udf_or_a_lambda_inside_when_has_the_same_digest_in_each_reading(spark):
    def nested(limit):
        def function(orders):
            value = F.when(F.exists(F.array("n"), lambda n: n > limit), F.udf(lambda n: n, "int")("n"))
            return orders.select(value.otherwise(F.udf(lambda n: -n, "int")("n")).alias("x"))

        return digest(spark, function)

    assert nested(1) == nested(1) != nested(2)


def test_each_value_of_a_long_list_is_part_of_it_and_their_order_is_not(spark):
    def listing(values):
        return digest(spark, f"SELECT n FROM {{orders}} WHERE id IN ({', '.join(map(str, values))})")

    assert listing(range(5000)) == listing(reversed(range(5000))) != listing([*range(4999), 5000])


def test_a_nested_constant_is_part_of_the_digest(spark):
    def months(last):
        names = f"map_from_arrays(sequence(1, 2), array(struct('Jan'), struct('{last}')))"
        return digest(spark, f"SELECT element_at({names}, n) x FROM {{orders}}")

    assert months("Feb") == months("Feb") != months("Mar")


def test_an_edit_of_a_value_inside_a_jvm_udf_rebuilds_the_target(lake):
    def fine(t):
        return Bucketizer(splits=[0, 10, 1e9], inputCol="x", outputCol="b").transform(t).toDF("x", "b")

    def coarse(t):
        return Bucketizer(splits=[0, 100, 1e9], inputCol="x", outputCol="b").transform(t).toDF("x", "b")

    lake.create("t", "x double")
    derived = Derived(lake, fine)
    derived.run("full")
    lake.insert("t", "(50)")
    derived.run()
    Derived(lake, coarse).run("full")
    assert lake.rows("out") == [(50, 0)]
