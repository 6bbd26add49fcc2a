"""Random queries under `Auto`, over random histories: each batch is incremental, and equals the query."""

from collections import Counter
from unittest import mock

import pytest

from dagster_ips.spark.delta import Delta, WeightedDelta
from tests import random_queries
from tests.random_queries import oracle
from tests.random_queries.explore import explore


@pytest.mark.breadth
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.matrix)])
def test_a_few_random_queries_are_incremental_and_right(spark, catalog, seed):
    counts = Counter()
    findings = list(explore(spark, catalog, seed, range(4), counts, names="ab", batches=2))
    assert not findings, "\n\n".join(findings)
    assert counts["incremental batches"] >= 2


@pytest.mark.breadth
def test_a_library_that_forgets_removed_rows_is_caught_and_the_case_is_shrunk(spark, catalog):
    def as_added(rows):
        return Delta(rows.drop(*rows.columns[-2:]))

    with mock.patch.object(WeightedDelta, "from_consolidated", as_added):
        text = next(explore(spark, catalog, 9, range(3), Counter(), attempts=2, names="a", batches=2))
    assert "wrong rows" in text
    # The printed case runs as a test, which the sound library passes.
    scope = {**vars(random_queries), "spark": spark, "catalog": catalog}
    exec(text[text.index("case = Case(") :], scope)
    assert len(scope["case"].history.tables["a"].columns) < 12


@pytest.mark.parametrize(
    ("stored", "is_right"),
    [([("a", "1"), ("b", "3")], True), ([("a", "1"), ("c", "3")], False), ([("a", "1")], False)],
)
def test_a_column_that_depends_on_the_order_of_rows_is_not_compared(stored, is_right):
    def rows(pairs):
        return [{"key": key, "first": first} for key, first in pairs]

    results = [rows([("a", "1"), ("b", "2")]), rows([("a", "4"), ("b", "3")])]
    assert (oracle.determined_difference(rows(stored), results, {}) == "") == is_right
