"""The flights pipeline, against an answer read from the CSV files with the standard library alone."""

import csv
import io
import zipfile
from collections import defaultdict
from datetime import date
from pathlib import Path

from pyspark.sql import SparkSession

from example_project.flights.feed import data_file, land_flights
from tests.example_lake import ExampleLake

TARGET = "analytics.carrier_delays_daily"
COLUMNS = (
    *("flight_date", "carrier", "airline", "flights", "arrived"),
    *("mean_dep_delay", "mean_arr_delay", "max_arr_delay"),
)


def delays_from_csv() -> list[tuple[object, ...]]:
    names = dict(csv.reader(data_file("airlines.csv").read_text().splitlines()))
    flown = defaultdict(list)
    with zipfile.ZipFile(data_file("flights.csv.zip")) as archive, archive.open("flights.csv") as file:
        for row in csv.DictReader(io.TextIOWrapper(file)):
            if row["dep_time"] != "NA":
                day = date(int(row["year"]), int(row["month"]), int(row["day"]))
                flown[day, row["carrier"]].append((row["dep_delay"], row["arr_delay"]))
    answer = []
    for (day, carrier), delays in sorted(flown.items()):
        dep = [int(delay) for delay, _ in delays]
        arr = [int(delay) for _, delay in delays if delay != "NA"]
        means = (sum(dep) / len(dep), sum(arr) / len(arr) if arr else None)
        answer.append((day, carrier, names[carrier], len(dep), len(arr), *means, max(arr, default=None)))
    return answer


def test_a_replay_of_every_flight_of_2013_gives_the_delays_in_the_csv(
    spark: SparkSession, tmp_path: Path
) -> None:
    example, answer = ExampleLake(spark, tmp_path), delays_from_csv()

    def on_the_first_day_of_the_blizzard(rows: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
        return [row for row in rows if row[0] == date(2013, 2, 8)]

    land_flights(example.tables, days=39)
    assert example.catch_up()["carrier_delays_daily"].mode == "full"
    provisional = on_the_first_day_of_the_blizzard(example.rows(TARGET, *COLUMNS))
    assert provisional not in ([], on_the_first_day_of_the_blizzard(answer))

    next_day = land_flights(example.tables, days=1)
    assert next_day.deleted > 400
    run = example.catch_up()["carrier_delays_daily"]
    assert (run.mode, run.days_touched) == ("incremental", 2)
    assert run.read.rows < 5_000
    corrected = on_the_first_day_of_the_blizzard(example.rows(TARGET, *COLUMNS))
    assert corrected == on_the_first_day_of_the_blizzard(answer)

    for days in (325, 1):
        batch = land_flights(example.tables, days)
        assert batch.updated and batch.deleted
        assert example.catch_up()["carrier_delays_daily"].mode == "incremental"
    assert example.rows(TARGET, *COLUMNS) == answer
