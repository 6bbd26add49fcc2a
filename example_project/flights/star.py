"""A star schema and a top ten. The library derives the incremental plan from each query."""

from pyspark.sql import DataFrame, functions as F

from dagster_ips import Auto, iceberg_source, incremental_asset
from example_project.flights.assets import airlines, flights

planes = iceberg_source("raw.planes", group_name="flights", description="Corrected from time to time.")
airports = iceberg_source("raw.airports", group_name="flights", description="Each airport's name.")
# By default, tables as small as the example's would mostly be rebuilt, as that costs less.
ALWAYS_INCREMENTAL = Auto(refresh="incremental")


@incremental_asset(
    table="analytics.fleet_delays",
    sources={"departures": flights, "airlines": airlines, "planes": planes, "airports": airports},
    strategy=ALWAYS_INCREMENTAL,
    group_name="flights",
)
def fleet_delays(
    departures: DataFrame, airlines: DataFrame, planes: DataFrame, airports: DataFrame
) -> DataFrame:
    """Flights, seats and the mean delay in minutes, by airline, manufacturer and destination."""
    return (
        departures.join(airlines.withColumnRenamed("name", "airline"), "carrier")
        .join(planes, "tailnum", "left")
        .join(airports.withColumnRenamed("name", "destination"), F.col("dest") == F.col("faa"), "left")
        .groupBy("airline", "manufacturer", "destination")
        .agg(
            F.count("*").alias("flights"),
            F.sum("seats").alias("seats"),
            F.avg("arr_delay").alias("mean_arr_delay"),
        )
    )


@incremental_asset(
    table="analytics.most_delayed_destinations",
    sources={"departures": flights, "airports": airports},
    strategy=ALWAYS_INCREMENTAL,
    group_name="flights",
)
def most_delayed_destinations(departures: DataFrame, airports: DataFrame) -> DataFrame:
    """The ten destinations with the longest mean delay, of those with 100 arrivals or more."""
    return (
        departures.join(airports, F.col("dest") == F.col("faa"))
        .groupBy("dest", "name")
        .agg(F.count("arr_delay").alias("arrived"), F.avg("arr_delay").alias("mean_arr_delay"))
        .where("arrived >= 100")
        .orderBy(F.desc("mean_arr_delay"), "dest")
        .limit(10)
    )
