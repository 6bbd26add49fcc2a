"""Run random histories, and check that they notice a library that is broken on purpose."""

import math
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from dagster_ips.iceberg import commits, deletes
from dagster_ips.spark.delta import Delta
from tests.histories import DAYS, FEATURES, Histories
from tests.lake import MERGE_ON_READ

_HISTORIES_PER_SEED = 25
_FIRST_SEED = int(os.environ.get("SOAK_SEED", "2"))
_HISTORIES = int(os.environ.get("SOAK_HISTORIES", "500"))


def explore(spark, catalog, histories, steps, start):
    finished = []
    how = settings(
        max_examples=histories,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A history takes seconds, which is too slow to shrink.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(start)(lambda: Histories(spark, catalog, finished)), settings=how)
    assert len(finished) >= histories


@pytest.mark.breadth
def test_a_few_random_histories_keep_the_promise(spark, catalog):
    explore(spark, catalog, histories=3, steps=6, start=1)


@pytest.mark.matrix
def test_a_history_with_every_feature_keeps_the_promise(spark, catalog):
    machine = Histories(spark, catalog, finished=[])
    machine.start(("latest", "sums"), MERGE_ON_READ, {}, by_day=True, features=set(FEATURES))
    machine.change_the_other_source("id = 1", [(2, DAYS[1], 7, 1), (None, None, 1, 1)])
    machine.change_the_lookup("ver = 2")
    machine.append([(1, DAYS[0], 0, 3), (4, DAYS[0], 1, 1)])
    machine.run("crash", "staged")
    machine.lose_a_day_and_backfill_it(DAYS[0])
    machine.teardown()
    assert machine.finished


def test_a_history_of_a_change_feed_keeps_the_promise_through_a_rename_and_a_rollback(spark, catalog):
    machine = Histories(spark, catalog, finished=[])
    machine.start(
        ("history", "changes"), MERGE_ON_READ, {}, by_day=False, features={"audits", "other catalog"}
    )
    machine.rename("one")
    machine.append([(2, DAYS[1], 7, 1), (1, DAYS[1], -1, 3), (1, DAYS[2], 0, None)])
    machine.run("crash", "staged")
    machine.delete("v = -1 AND id = 2")
    machine.run()
    machine.roll_back("one", 1)
    machine.teardown()
    assert machine.finished


@pytest.mark.breadth
def test_a_history_in_which_time_passes_keeps_the_promise(spark, catalog):
    machine = Histories(spark, catalog, finished=[])
    machine.start(("latest", "sums"), MERGE_ON_READ, {}, by_day=True, features={"clock", "frozen", "diamond"})
    machine.move_the_clock(1)
    machine.run_one_side_of_the_diamond("one", [(2, DAYS[0], 7, 3), (4, DAYS[2], 1, 1)])
    machine.delete("d = DATE '2026-01-01'")
    machine.teardown()
    assert machine.finished


@pytest.mark.soak
@pytest.mark.parametrize(
    "start", range(_FIRST_SEED, _FIRST_SEED + math.ceil(_HISTORIES / _HISTORIES_PER_SEED))
)
def test_many_random_histories_keep_the_promise(spark, catalog, start):
    explore(
        spark, catalog, min(_HISTORIES, _HISTORIES_PER_SEED), int(os.environ.get("SOAK_STEPS", "6")), start
    )


def without_deletes():
    return mock.patch.object(deletes.DeleteIndex, "applying_to", lambda *_: iter(()))


def without_netting():
    return mock.patch.object(Delta, "net", lambda delta: Delta(delta.added))


def without_compare_and_swap():
    return mock.patch.object(commits, "require_head_unchanged", lambda table, cursor: None)


@pytest.mark.parametrize("damage", [without_deletes, without_netting, without_compare_and_swap])
def test_the_machine_notices_a_broken_library(spark, catalog, damage):
    machine = Histories(spark, catalog)
    formats = {} if damage is without_netting else MERGE_ON_READ
    machine.start(("sums", "append"), formats, {}, by_day=False, features={"trusted"})
    with damage(), pytest.raises(AssertionError, match=r"differs|catch up|refreshed"):
        if damage is without_compare_and_swap:
            machine.append([(4, DAYS[0], 1, 1)])
            machine.overtake("pinned", [(5, DAYS[0], 1, 1)])
        else:
            machine.update("id = 2", "v = v + 2")
            machine.run()
    machine.teardown()
