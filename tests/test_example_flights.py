"""The flights pipeline, against an answer read from the CSV files with the standard library alone."""

import csv
import io
import zipfile
from collections import Counter, defaultdict
from datetime import date
from pathlib import Path

import pytest
from pyspark.sql import SparkSession

from example_project.flights.dimensions import SPELLINGS, data_file
from example_project.flights.feed import land_flights
from tests.example_lake import ExampleLake

TARGET = "analytics.carrier_delays_daily"
COLUMNS = (
    *("flight_date", "carrier", "airline", "flights", "arrived"),
    *("mean_dep_delay", "mean_arr_delay", "max_arr_delay"),
)


def read_csv(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(data_file(name).read_text().splitlines()))


def flown_from_csv() -> list[dict[str, str]]:
    with zipfile.ZipFile(data_file("flights.csv.zip")) as archive, archive.open("flights.csv") as file:
        return [row for row in csv.DictReader(io.TextIOWrapper(file)) if row["dep_time"] != "NA"]


def delays_from_csv(flights: list[dict[str, str]]) -> list[tuple[object, ...]]:
    names = {row["carrier"]: row["name"] for row in read_csv("airlines.csv")}
    flown = defaultdict(list)
    for row in flights:
        day = date(int(row["year"]), int(row["month"]), int(row["day"]))
        flown[day, row["carrier"]].append((row["dep_delay"], row["arr_delay"]))
    answer = []
    for (day, carrier), delays in sorted(flown.items()):
        dep = [int(delay) for delay, _ in delays]
        arr = [int(delay) for _, delay in delays if delay != "NA"]
        means = (sum(dep) / len(dep), sum(arr) / len(arr) if arr else None)
        answer.append((day, carrier, names[carrier], len(dep), len(arr), *means, max(arr, default=None)))
    return answer


def top_ten_from_csv(flights: list[dict[str, str]]) -> list[tuple[object, ...]]:
    known, delays = {row["faa"] for row in read_csv("airports.csv")}, defaultdict(list)
    for row in flights:
        if row["arr_delay"] != "NA" and row["dest"] in known:
            delays[row["dest"]].append(int(row["arr_delay"]))
    means = [(sum(each) / len(each), dest) for dest, each in delays.items() if len(each) >= 100]
    return sorted(means)[-10:]


def manufacturers_from_csv(flights: list[dict[str, str]], corrections: int) -> Counter[str | None]:
    spellings = dict(list(SPELLINGS.items())[:corrections])
    makers = {row["tailnum"]: row["manufacturer"] for row in read_csv("planes.csv")}
    return Counter(spellings.get(maker, maker) for maker in (makers.get(row["tailnum"]) for row in flights))


@pytest.mark.matrix
def test_a_replay_of_every_flight_of_2013_gives_the_delays_in_the_csv(
    spark: SparkSession, tmp_path: Path
) -> None:
    flights = flown_from_csv()
    example, answer = ExampleLake(spark, tmp_path), delays_from_csv(flights)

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
        assert batch.updated and batch.deleted and batch.corrected_planes
        runs = example.catch_up()
        assert runs["carrier_delays_daily"].mode == "incremental"
    assert [run.mode for run in runs.values()] == ["incremental"] * 3
    assert runs["most_delayed_destinations"].read.rows < 5_000
    top_ten = example.rows("analytics.most_delayed_destinations", "mean_arr_delay", "dest")
    assert top_ten == top_ten_from_csv(flights)
    by_manufacturer = Counter()
    for row in example.tables.load_table("analytics.fleet_delays").scan().to_arrow().to_pylist():
        by_manufacturer[row["manufacturer"]] += row["flights"]
    assert by_manufacturer == manufacturers_from_csv(flights, corrections=3)
    assert example.rows(TARGET, *COLUMNS) == answer
