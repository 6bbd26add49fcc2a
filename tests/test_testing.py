"""`dagster_ips.testing` passes a right asset, and shows the smallest history for a wrong one."""

import dagster as dg
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.testing.histories import Step, histories, live_rows, shrink
from tests.derived import unchecked

PLAYS = ips.iceberg_source("raw.plays")
ROWS = [{"account": account, "seconds": n} for n, account in enumerate(["ann", "bob", "eve", "ann"])]


class Least(dg.Config):
    seconds: int


@pytest.fixture
def lake(spark, ips_lake):
    return ips_lake


def test_a_right_asset_passes_with_its_config_and_never_reaches_its_own_lake(lake, tmp_path):
    real = ips.IPSIOManager(catalog=ips.IcebergCatalog.local(tmp_path / "real"))

    @ips.incremental_asset(
        "mart.totals",
        sources={"plays": ips.Source(PLAYS, start="latest", branch="audited")},
        lookups={"banned": ips.iceberg_source("raw.banned")},
        strategy=ips.MergeAggregates(["account"], sum=["seconds"]),
        table_properties={"write.data.path": str(tmp_path / "data")},
        resource_defs={"ips": real},
    )
    def totals(plays, banned, config: Least):
        kept = plays.where(F.col("seconds") >= config.seconds).join(banned, "account", "left_anti")
        return kept.groupBy("account").agg(F.sum("seconds").alias("seconds"))

    rows = {"plays": ROWS[:2], "banned": lake.spark.sql("SELECT 'eve' AS account")}
    result = lake.check(totals, rows, config={"seconds": 0}, histories=2)
    assert (result.verdict, result.batches - result.incremental_batches) == ("fits", 2)
    assert result.incremental_batches >= 3 and not list(tmp_path.iterdir())
    with pytest.raises(ips.IPSError, match=r"mart.totals: rows must map each of \['banned', 'plays'\]"):
        lake.check(totals, {"plays": ROWS})
    with pytest.raises(ips.IPSError, match="types of plays cannot be inferred"):
        lake.check(totals, {**rows, "plays": [{"account": None}]})


@pytest.mark.breadth
def test_a_mistake_that_no_analysis_can_see_fails_with_the_smallest_history(lake):
    accounts = ips.incremental_asset("mart.accounts", sources={"t": PLAYS}, strategy=ips.AppendRows())(
        unchecked(lambda t: t.select("account").distinct())
    )
    with pytest.raises(AssertionError) as failure:
        lake.check(accounts, {"t": [ROWS[0], ROWS[1], ROWS[3]]})
    assert str(failure.value).startswith(
        "mart.accounts differs from its function after this history, the smallest that was found:\n"
        "  Run 1, after\n"
        "    INSERT INTO t: account=ann, seconds=0\n"
        "  Run 2, after\n"
        "    INSERT INTO t: account=ann, seconds=3\n"
        "Extra in the target (1):\n"
        "    account=ann\n"
    )


def test_histories_have_every_row_late_rows_and_deletes_only_where_they_count():
    found = list(histories({"a": 6, "b": 3}, deletable=["a"], count=20, seed=0))
    every_row = {Step(name, row) for name, size in (("a", 6), ("b", 3)) for row in range(size)}
    assert len(set(found)) == 20
    assert found[1][0][0] == Step("a", 5)
    for number, history in enumerate(found):
        steps = [step for batch in history for step in batch]
        assert every_row <= set(steps)
        assert {step.source for step in steps if step.is_delete} == ({"a"} if number else set())
        assert all({step.source for step in live} == {"a", "b"} for live in live_rows(history))


def test_shrinking_keeps_only_the_steps_that_a_failure_needs():
    def fails(history):
        """When a row is deleted while the next one stays."""
        for number, live in enumerate(live_rows(history)):
            if any(step.is_delete and Step("a", step.row + 1) in live for step in history[number]):
                return number
        return None

    failing = [each for each in histories({"a": 12}, ["a"], count=10, seed=1) if fails(each) is not None]
    assert len(failing) > 5
    for history in failing:
        assert sum(map(len, shrink(history[: fails(history) + 1], fails))) == 3
