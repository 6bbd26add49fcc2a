"""Random queries under `Auto`, over random histories: each batch is incremental, and equals the query."""

import os
from unittest import mock

import pytest

from dagster_ips.spark.delta import Delta
from tests.random_queries import explore

_QUERIES_PER_HISTORY = 5
_FIRST_SEED = int(os.environ.get("SOAK_SEED", "100"))
_HISTORIES = int(os.environ.get("SOAK_QUERIES", "2000")) // _QUERIES_PER_HISTORY


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_a_few_random_queries_are_incremental_and_right(lake, seed):
    assert explore(lake, seed, queries=4, batches=2) >= 3


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(_FIRST_SEED, _FIRST_SEED + _HISTORIES))
def test_many_random_queries_are_incremental_and_right(lake, seed):
    explore(lake, seed, _QUERIES_PER_HISTORY, batches=2)


def test_the_generator_notices_a_library_that_forgets_removed_rows(lake):
    forgetful = mock.patch.object(
        Delta, "from_consolidated", lambda rows: Delta(rows.drop(*rows.columns[-2:]))
    )
    with forgetful, pytest.raises(AssertionError, match="seed 1, batch") as failure:
        explore(lake, 1, queries=4, batches=2)
    assert "expected" in str(failure.value.__cause__)
