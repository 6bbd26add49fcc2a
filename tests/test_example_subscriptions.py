"""The example's change feed, against its events replayed in order."""

import pytest

from example_project.subscriptions.feed import SubscriptionFeed
from tests.example_lake import ExampleLake


@pytest.mark.breadth
def test_both_targets_equal_a_replay_of_the_events_in_their_true_order(spark, tmp_path):
    lake, feed = ExampleLake(spark, tmp_path), SubscriptionFeed(changes_per_day=100, accounts=30)
    first = feed.land(lake.tables, 5).events
    lake.catch_up()
    second = feed.land(lake.tables).events
    runs = lake.catch_up()

    assert min(event["source"]["lsn"] for event in second) < max(event["source"]["lsn"] for event in first)
    assert {(run.mode, run.read.rows) for run in runs.values()} == {("incremental", len(second))}
    current, versions = {}, []
    for lsn, event in sorted({event["source"]["lsn"]: event for event in first + second}.items()):
        account = (event["after"] or event["before"])["account_id"]
        current.pop(account, None)
        if event["after"]:
            current[account] = (account, event["after"]["plan"], lsn)
            versions.append(current[account])
    assert lake.rows("analytics.subscriptions", "account_id", "plan", "lsn") == sorted(current.values())
    history = lake.rows("analytics.subscription_history", "account_id", "plan", "lsn", "valid_to")
    assert [row[:3] for row in history] == sorted(versions)
    assert [row[:3] for row in history if row[3] is None] == sorted(current.values())
