"""Each account's subscription as it is now, and as it was at any time."""

from pyspark.sql import DataFrame, functions as F

from dagster_ips import ApplyChanges, Source, iceberg_source, incremental_asset

subscription_changes = iceberg_source(
    "raw.subscription_changes",
    group_name="subscriptions",
    description="Inserts, updates and deletes in Debezium's envelope, out of order.",
)
# So that the feed may drop its old events, and the targets keep what they said.
feed = Source(subscription_changes, deletes="ignore")


def unwrap(changes: DataFrame) -> DataFrame:
    """A delete has its row in `before`, and any other event in `after`."""
    row = F.coalesce("after", "before")
    return changes.select(
        row["account_id"].alias("account_id"),
        row["plan"].alias("plan"),
        "op",
        "source.lsn",
        F.timestamp_millis("source.ts_ms").alias("changed_at"),
    )


@incremental_asset(
    table="analytics.subscriptions",
    sources={"changes": feed},
    strategy=ApplyChanges(["account_id"], sequence_by="lsn", delete_when="op = 'd'"),
    group_name="subscriptions",
)
def subscriptions(changes: DataFrame) -> DataFrame:
    """The plan of each account that has one."""
    return unwrap(changes)


@incremental_asset(
    table="analytics.subscription_history",
    sources={"changes": feed},
    strategy=ApplyChanges(["account_id"], sequence_by="changed_at", delete_when="op = 'd'", history=True),
    group_name="subscriptions",
)
def subscription_history(changes: DataFrame) -> DataFrame:
    """Each plan that an account has had, from `valid_from` until `valid_to`."""
    return unwrap(changes)
