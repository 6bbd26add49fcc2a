"""A rolling window and a frozen mart, over a source that keeps only its last ten days."""

from pyspark.sql import DataFrame, functions as F

from dagster_ips import Auto, iceberg_source, incremental_asset

searches = iceberg_source(
    "raw.searches",
    group_name="searches",
    description="What accounts searched for. Retention deletes a day once it is over ten days old.",
)


@incremental_asset(
    table="analytics.searches_last_week",
    sources={"searches": searches},
    strategy=Auto(refresh="incremental"),  # The example's table is so small that it would be rebuilt.
    group_name="searches",
)
def searches_last_week(searches: DataFrame) -> DataFrame:
    """How often each title was searched for today and in the six days before. It moves on at midnight."""
    return searches.where(F.col("day") > F.current_date() - 7).groupBy("title_id").count()


@incremental_asset(
    table="analytics.searches_daily",
    sources={"searches": searches},
    frozen="day < current_date() - 5",
    group_name="searches",
)
def searches_daily(searches: DataFrame) -> DataFrame:
    """Searches and searching accounts by day. A day stays here after retention has deleted its events."""
    return searches.groupBy("day").agg(
        F.count("*").alias("searches"), F.count_distinct("account_id").alias("accounts")
    )
