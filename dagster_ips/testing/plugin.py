"""A pytest fixture. To get it, put `pytest_plugins = ["dagster_ips.testing.plugin"]` in `conftest.py`."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from dagster_ips.testing.lake import ThrowawayLake


@pytest.fixture
def ips_lake() -> Iterator[ThrowawayLake]:
    """An empty lake for each test. All tests share one Spark session."""
    with ThrowawayLake() as lake:
        yield lake
