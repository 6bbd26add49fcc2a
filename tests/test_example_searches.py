"""The example's rolling window and frozen mart, against counts in plain Python."""

from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import pytest
from pyspark.sql import SparkSession

from dagster_ips.testing import clock_at
from example_project.searches.feed import SEARCHES_PER_DAY, land_searches, searches_on
from tests.example_lake import ExampleLake


@pytest.mark.breadth
def test_the_week_moves_on_and_the_mart_outlives_retention(spark: SparkSession, tmp_path: Path) -> None:
    example, days = ExampleLake(spark, tmp_path), [date(2026, 1, 1) + timedelta(n) for n in range(14)]
    with clock_at(days[10]):
        land_searches(example.tables, days[10])
        example.catch_up()
    with clock_at(days[11]):
        assert {name: run.read.files for name, run in example.catch_up().items()} == {"searches_last_week": 1}
    with clock_at(days[13]):
        land_searches(example.tables, days[13])
        assert [run.mode for run in example.catch_up().values()] == ["incremental"] * 2

    week = Counter(title for day in days[7:] for _, _, title in searches_on(day))
    assert example.rows("analytics.searches_last_week", "title_id", "count") == sorted(week.items())
    assert example.rows("raw.searches", "day")[0] == (days[3],)
    assert example.rows("analytics.searches_daily", "day", "searches") == [
        (d, SEARCHES_PER_DAY) for d in days
    ]
