"""The flights pipeline: daily delays by carrier, over a source with updates and deletes."""

import dagster as dg
from pyspark.sql import DataFrame, functions as F

from dagster_ips import Audit, RecomputeKeys, iceberg_source, incremental_asset

flights = iceberg_source(
    "raw.flights",
    group_name="flights",
    description="A row at departure, updated at arrival, deleted when the flight is cancelled.",
)
airlines = iceberg_source("raw.airlines", group_name="flights", description="Each carrier's name.")


@incremental_asset(
    table="analytics.carrier_delays_daily",
    sources={"departures": flights},
    lookups={"names": airlines},
    strategy=RecomputeKeys(["flight_date", "carrier"]),
    partition_by=["months(flight_date)"],
    partitions_def=dg.DailyPartitionsDefinition(start_date="2013-01-01", end_date="2014-01-01"),
    partition_expr="flight_date",
    audits=[Audit("every_carrier_has_a_name", expect="airline IS NOT NULL")],
    group_name="flights",
)
def carrier_delays_daily(departures: DataFrame, names: DataFrame) -> DataFrame:
    """Flights and their delays in minutes, by day and carrier."""
    delays = departures.groupBy("flight_date", "carrier").agg(
        F.count("*").alias("flights"),
        F.count("arr_delay").alias("arrived"),
        F.avg("dep_delay").alias("mean_dep_delay"),
        F.avg("arr_delay").alias("mean_arr_delay"),
        F.max("arr_delay").alias("max_arr_delay"),
    )
    return delays.join(names.withColumnRenamed("name", "airline"), "carrier", "left")
