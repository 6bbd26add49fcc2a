"""A value that differs each time is drawn once for its row, and never identifies a stored row."""

import secrets

import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips import AppendRows, Auto
from tests.breadth import split
from tests.derived import run_incrementally
from tests.lake import MERGE_ON_READ

KEY = "0123456789abcdef"


@pytest.mark.parametrize(
    ("value", "strategy"), [("uuid(7)", Auto("incremental")), ("rand(42)", AppendRows())]
)
def test_a_seed_does_not_give_each_batch_the_same_values(lake, value, strategy):
    lake.create("t", "id int")
    asset = lake.asset("out", strategy, lambda t: t.selectExpr("id", f"{value} r"), {"t": "t"})
    for i in range(3):
        lake.insert("t", f"({i})")
        assert lake.run(asset)["mode"] == ("incremental" if i else "full")
    assert len({drawn for _, drawn in lake.rows("out")}) == 3


def test_a_sample_with_a_seed_does_not_choose_the_same_positions_in_each_batch(lake):
    lake.create("t", "id bigint")
    asset = lake.asset("out", AppendRows(), lambda t: t.sample(0.5, seed=42), {"t": "t"})
    for start in (0, 100):
        lake.sql(f"INSERT INTO @t SELECT id FROM range({start}, {start + 100})")
        lake.run(asset)
    first, second = ({i % 100 for (i,) in lake.rows("out") if i // 100 == batch} for batch in (0, 1))
    assert first and second and first != second


def test_a_declared_strategy_does_not_draw_again_for_a_lookups_row(lake):
    def assigned(t, users):
        return t.join(users.withColumn("arm", F.rand(42)), "k")

    lake.create("t", "k int")
    lake.create("users", "k int")
    lake.insert("users", "(1)")
    asset = lake.asset("out", AppendRows(), assigned, {"t": "t"}, lookups={"users": lake.source("users")})
    for mode in ("full", "incremental"):
        lake.insert("t", "(1)")
        assert lake.run(asset)["mode"] == mode
    assert lake.query("SELECT count(*), count(DISTINCT arm) FROM @out") == [(2, 1)]


def test_random_values_that_a_union_uses_twice_are_the_same_on_both_sides(lake):
    def entries(t):
        t = t.selectExpr("id", "uuid() u")
        return t.selectExpr("*", "'debit' side").union(t.selectExpr("*", "'credit'"))

    lake.create("t", "id int")
    asset = lake.asset("out", Auto("incremental"), entries, {"t": "t"})
    lake.run(asset)
    lake.insert("t", "(1)")
    assert "same random values in two places" in lake.run(asset)["reason"]
    assert lake.query("SELECT count(*), count(DISTINCT u) FROM @out") == [(2, 1)]


@pytest.mark.parametrize("drawn", split(["uuid()", f"hex(aes_encrypt(string(customer), '{KEY}'))"]))
def test_a_random_value_is_drawn_once_for_its_row_on_either_side_of_a_join(lake, drawn):
    def joined(orders, customers):
        orders, customers = (
            orders.selectExpr("*", "uuid() of_order"),
            customers.selectExpr("*", f"{drawn} of_customer"),
        )
        return orders.join(customers, "customer")

    lake.create("orders", "id int, customer int")
    lake.create("customers", "customer int")
    lake.insert("orders", "(1, 1), (2, 2)")
    lake.insert("customers", "(1)")
    asset = lake.asset("out", Auto("incremental"), joined, {"orders": "orders", "customers": "customers"})
    lake.run(asset)
    (first,) = lake.rows("out")
    lake.insert("orders", "(3, 1), (4, 2)")
    lake.insert("customers", "(2)")
    rows = run_incrementally(lake, asset)
    assert first in rows and len({of_order for _, _, of_order, _ in rows}) == len(rows) == 4
    assert len({(customer, value) for customer, _, _, value in rows}) == len({row[3] for row in rows}) == 2


def encrypted(column):
    return F.aes_encrypt(column, F.lit(KEY))


def salted(column):
    return F.udf(lambda text: f"{text}:{secrets.token_hex(8)}")(column)


def revealed(lake, hide):
    plain = f"string(aes_decrypt(secret, '{KEY}'))" if hide is encrypted else "split(secret, ':')[0]"
    return [value for (value,) in lake.query(f"SELECT {plain} FROM @out")]


HIDING = {
    "distinct": lambda t, hide: t.dropDuplicates(["email"]).select(hide("email").alias("secret")),
    "latest": lambda t, hide: t.dropDuplicates(["email"]).select("team", hide("email").alias("secret")),
    "row by row": lambda t, hide: t.select("team", hide("email").alias("secret")),
    "maximum": lambda t, hide: t.groupBy("team").agg(
        F.max(hide("email")).alias("secret"), F.count("*").alias("n")
    ),
}


@pytest.mark.parametrize(
    ("name", "hide"), split([*((name, encrypted) for name in HIDING), ("distinct", salted)])
)
def test_a_deleted_person_goes_though_their_value_comes_out_differently_each_time(lake, name, hide):
    lake.create("t", "team int, email string", properties=MERGE_ON_READ)
    lake.insert("t", "(1, 'ann'), (2, 'bob')")
    asset = lake.asset("out", Auto("incremental"), lambda t: HIDING[name](t, hide), {"t": "t"})
    lake.run(asset)
    lake.insert("t", "(1, 'cat')")
    lake.sql("DELETE FROM @t WHERE email = 'ann'")
    run_incrementally(lake, asset)
    assert revealed(lake, hide) == ["bob", "cat"]
    if name == "row by row":
        assert [each.result for each in ips.verify(lake.defs(asset))] == ["equal"]


@pytest.mark.breadth
def test_a_deleted_person_does_not_join_a_row_that_arrives_as_they_go(lake):
    def joined(t, teams):
        return t.select("team", encrypted("email").alias("secret")).join(teams, "team")

    lake.create("t", "team int, email string")
    lake.create("teams", "team int")
    lake.insert("t", "(1, 'ann'), (2, 'bob')")
    asset = lake.asset("out", Auto("incremental"), joined, {"t": "t", "teams": "teams"})
    lake.run(asset)
    lake.sql("DELETE FROM @t WHERE email = 'ann'")
    lake.insert("teams", "(1), (2)")
    run_incrementally(lake, asset)
    assert revealed(lake, encrypted) == ["bob"]
