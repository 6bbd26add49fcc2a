"""Only typed, transient errors are retried, and no batch goes unreported."""

from unittest import mock

import dagster as dg
import pytest
from pyiceberg import exceptions as iceberg
from pyspark.errors import PySparkNotImplementedError
from pyspark.errors.exceptions.connect import UnknownException

from dagster_ips import AppendRows, IPSError, MergeRows
from dagster_ips.errors import CatalogError
from dagster_ips.iceberg.lake import Lake
from dagster_ips.jvm import java_errors
from tests import faults
from tests.derived import is_placeholder


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyError("ours"), KeyError), (RuntimeError("odd"), CatalogError), (PermissionError(), CatalogError)],
)
def test_an_error_that_is_no_outage_is_not_retried(error, raised):
    call = mock.Mock(side_effect=[error, "answer"])
    with pytest.raises(raised):
        Lake("lake", mock.Mock()).with_retries("raw.plays", call)


@pytest.mark.parametrize("error", [ConnectionError(), iceberg.ServerError(), iceberg.TooManyRequestsError()])
def test_an_outage_is_retried(error):
    assert (
        Lake("lake", mock.Mock()).with_retries("raw.plays", mock.Mock(side_effect=[error, "answer"]))
        == "answer"
    )


def test_over_spark_connect_an_error_is_known_by_the_classes_of_its_causes():
    stack = (
        "org.apache.spark.SparkException\n\tat a.B.run(B.java:1)\n"
        f"Caused by: {java_errors.COMMIT_FAILED}: not a {java_errors.VALIDATION}\nsecond line\n"
        f"\tat {java_errors.LOST_CHECKPOINT}.compute(LocalCheckpointRDD.scala:2)"
    )
    assert java_errors.classes(UnknownException("aborted", server_stacktrace=stack)) == {
        "org.apache.spark.SparkException",
        "a.B",
        java_errors.COMMIT_FAILED,
        java_errors.LOST_CHECKPOINT,
    }


def test_an_error_is_known_by_its_condition_and_not_by_its_text(lake):
    with pytest.raises(Exception, match="UNRESOLVED_COLUMN") as misspelt:
        lake.spark.sql("SELECT misspelt")
    with pytest.raises(Exception, match="INTERNAL_ERROR") as quoted:
        lake.spark.sql("SELECT raise_error('[INTERNAL_ERROR] only quoted')").collect()
    with pytest.raises(Exception, match="INTERNAL_ERROR") as internal:
        lake.spark._jvm.org.apache.spark.sql.catalyst.expressions.CurrentDatabase().eval(None)
    assert java_errors.has_condition(misspelt.value, "UNRESOLVED_COLUMN")
    assert not java_errors.is_from_plan(quoted.value)
    assert java_errors.is_from_plan(internal.value)


@pytest.fixture
def source(lake):
    lake.create("src", "id int")
    lake.insert("src", "(1)")


@pytest.mark.parametrize("in_spark", [False, True])
def test_an_error_that_only_names_a_conflict_is_not_retried(lake, source, in_spark):
    calls = []

    def function(rows):
        calls.append(rows)
        assert sum(not is_placeholder(each) for each in calls) <= 1
        if in_spark:
            rows.selectExpr("raise_error('org.apache.iceberg.exceptions.CommitFailedException')").collect()
        raise ValueError("CommitFailedException")

    with pytest.raises(IPSError if in_spark else ValueError, match="CommitFailedException"):
        lake.run(lake.asset("out", AppendRows(), function, {"rows": "src"}))


def test_a_batch_whose_checkpointed_rows_are_lost_is_tried_again(lake, source):
    def lose_blocks():
        for rdd in lake.spark.sparkContext._jsc.getPersistentRDDs().values():
            rdd.unpersist(True)

    asset = lake.asset("out", MergeRows(["id"]), lambda rows: rows.localCheckpoint(), {"rows": "src"})
    with faults.at("computed", lose_blocks):
        run = lake.run(asset)
    assert lake.rows("out") == [(1,)]
    assert any("an executor was lost" in line for line in lake.logs(run))


def test_a_batch_that_is_published_just_before_a_backfill_is_reported(lake, source):
    options = {"partitions_def": dg.StaticPartitionsDefinition(["1", "2", "3"]), "partition_expr": "id"}
    asset = lake.asset("out", AppendRows(), lambda rows: rows, {"rows": "src"}, **options)
    lake.run(asset, partition_key="1")
    before = lake.head("out")
    lake.insert("src", "(2)")
    # Rolling the target back makes the batch pending again when the backfill is planned.
    with faults.at("published", lambda: lake.rollback("out", before)):
        run = lake.run(asset, partition_key="3")
    reasons = [event.metadata["dagster_ips/reason"].value.partition(";")[0] for event in run.events]
    assert reasons == ["new snapshots", "new snapshots", "backfill of 1 partition"]


def test_the_refusal_of_spark_connect_3_to_checkpoint_names_the_remedy(lake):
    refusal = PySparkNotImplementedError("localCheckpoint() is not implemented.")
    with (
        lake.manager.environment() as env,
        pytest.raises(IPSError, match=r"a\.b: .*Use Spark 4"),
        env.translating_errors("a.b"),
    ):
        raise refusal
