"""The decorators name Dagster's arguments, and each one reaches the asset or its op."""

import datetime as dt
import inspect

import dagster as dg
import pytest

import dagster_ips as ips
from dagster_ips.errors import DefinitionError

PLAYS = ips.iceberg_source("raw.plays")
DAILY = {"partitions_def": dg.DailyPartitionsDefinition("2026-01-01"), "partition_expr": "day"}


def incremental(**arguments):
    decorator = ips.incremental_asset("a.b", sources={"plays": PLAYS}, strategy=ips.AppendRows(), **arguments)
    return decorator(lambda plays: plays)


def landing(**arguments):
    return ips.landing_asset("a.b", partition_by=["days(ts)"], checkpoint="c", **arguments)(
        lambda spark: None
    )


@dg.success_hook
def hook(context):
    pass


@pytest.mark.parametrize(
    ("decorator", "make"), [(ips.incremental_asset, incremental), (ips.landing_asset, landing)]
)
def test_each_named_argument_has_the_effect_that_it_has_on_a_plain_asset(decorator, make):
    arguments = {
        "name": "b",
        "key_prefix": ["x", "y"],
        "description": "Plays.",
        "group_name": "playback",
        "owners": ["team:data"],
        "kinds": {"sql"},
        "tags": {"tier": "1"},
        "metadata": {"rate": 2},
        "deps": ["other"],
        "code_version": "3",
        "automation_condition": dg.AutomationCondition.eager(),
        "freshness_policy": dg.FreshnessPolicy.time_window(dt.timedelta(hours=1)),
        "retry_policy": dg.RetryPolicy(max_retries=2),
        "op_tags": {"size": "large"},
        "pool": "spark",
        "hooks": {hook},
        "config_schema": {"rate": int},
        "resource_defs": {"rates": dg.ResourceDefinition.none_resource()},
        "required_resource_keys": {"clock"},
    }

    def facts(asset):
        spec, op = asset.get_asset_spec(), asset.op
        return [
            (
                spec.key,
                spec.description.splitlines()[0],
                spec.group_name,
                spec.owners,
                spec.tags,
                spec.metadata["rate"],
            ),
            (spec.code_version, spec.automation_condition, spec.freshness_policy),
            (op.retry_policy, op.tags["size"], op.pool, asset.hook_defs, op.config_schema.config_type),
            asset.dependency_keys - {PLAYS.key},
            op.required_resource_keys - {"ips"},
            "rates" in asset.resource_defs,
        ]

    assert {"key", *arguments} <= inspect.signature(decorator).parameters.keys()
    assert facts(make(**arguments)) == facts(dg.asset(**arguments)(lambda: None))
    assert make(key=["c", "d"]).key == dg.AssetKey(["c", "d"])
    with pytest.raises(DefinitionError, match=r"takes no argument \['group'\]"):
        make(group="playback")


def test_a_backfill_is_one_run_unless_another_policy_or_none_is_given():
    assert incremental().backfill_policy is None
    assert incremental(**DAILY).backfill_policy == dg.BackfillPolicy.single_run()
    for policy in (None, dg.BackfillPolicy.multi_run(7)):
        assert incremental(**DAILY, backfill_policy=policy).backfill_policy == policy
