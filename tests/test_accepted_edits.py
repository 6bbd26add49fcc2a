"""Rows that a reset has kept from an earlier query are replaced only when their source rows change."""

import pytest

import dagster_ips as ips
from dagster_ips import IPSError
from tests.breadth import split
from tests.derived import Derived, sql_function, unchecked

TOTAL = "SELECT k, sum({value}) v, count(*) n FROM {{u}} WHERE {condition} GROUP BY k"
LATEST = (
    "SELECT k, v FROM (SELECT k, {value} v, row_number() OVER (PARTITION BY k ORDER BY id DESC) r "
    "FROM {{u}} WHERE {condition}) WHERE r = 1"
)
ROWS = "SELECT id, {value} v FROM {{u}} WHERE {condition}"


def accept_an_edit(lake, before, after, strategy=None, wrap=lambda function: function):
    """Build with one query, reset to another, and run a batch of new rows, after which the reset is past."""
    lake.create("u", "id int, k string, v int")
    lake.insert("u", "(1, 'a', 30), (2, 'a', 20), (3, 'b', 1)")
    old, new = (Derived(lake, wrap(sql_function(q, ["u"])), strategy=strategy) for q in (before, after))
    old.run("full")
    ips.reset(lake.defs(new.asset), to="current")
    lake.insert("u", "(4, 'c', 40)")
    assert lake.run(new.asset)["mode"] == "incremental"
    lake.sql("DELETE FROM @u WHERE id = 2")
    return new


@pytest.mark.parametrize(
    ("query", "value", "condition", "rows"),
    split(
        [
            (TOTAL, "v", "v > 25", [("a", 30, 1), ("b", 1, 1), ("c", 40, 1)]),
            (TOTAL, "v * 10", "true", [("a", 300, 1), ("b", 1, 1), ("c", 400, 1)]),
            (LATEST, "v * 10", "v > 25", [("a", 300), ("b", 1), ("c", 400)]),
            (ROWS, "v * 10", "true", [(1, 30), (3, 1), (4, 400)]),
            (ROWS, "v", "v > 25", [(1, 30), (3, 1), (4, 40)]),
        ]
    ),
)
def test_after_an_accepted_edit_a_key_that_loses_a_row_is_recomputed_and_the_others_stay(
    lake, query, value, condition, rows
):
    before, after = query.format(value="v", condition="true"), query.format(value=value, condition=condition)
    edited = accept_an_edit(lake, before, after)
    assert (lake.run(edited.asset)["mode"], lake.rows("out")) == ("incremental", rows)


@pytest.mark.breadth
def test_after_an_accepted_edit_a_trusted_sum_subtracts_nothing(lake):
    before, after = (TOTAL.format(value=value, condition="true") for value in ("v", "v * 10"))
    edited = accept_an_edit(lake, before, after, ips.MergeAggregates(["k"], sum=["v", "n"]), unchecked)
    assert (lake.run(edited.asset)["mode"], lake.rows("out")[:2]) == (
        "incremental",
        [("a", 300, 1), ("b", 1, 1)],
    )


@pytest.mark.breadth
def test_after_an_accepted_edit_a_removed_row_that_no_column_identifies_takes_the_fallback(lake):
    join = "SELECT a.id, b.v FROM {{u}} a JOIN {{u}} b ON a.k = b.k WHERE b.v > {}"
    edited = accept_an_edit(lake, join.format(0), join.format(25))
    assert "after a reset accepted an edit" in edited.run("full")["reason"]
    lake.sql("DELETE FROM @u WHERE id = 1")
    edited.run()


@pytest.mark.breadth
def test_a_new_setting_does_not_rebuild_the_rows_that_a_reset_kept(lake):
    edited = accept_an_edit(lake, *(ROWS.format(value=value, condition="true") for value in ("v", "v * 10")))
    with lake.setting("spark.sql.ansi.enabled", "false"), pytest.raises(IPSError, match="rows were kept"):
        lake.run(edited.asset)
    assert lake.rows("out")[0] == (1, 30)
