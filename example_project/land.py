"""Land new data in the example's source tables: `python -m example_project.land --help`."""

from datetime import date

import click
from pyiceberg.catalog import Catalog
from pyspark.sql import SparkSession

from example_project.flights.feed import land_flights
from example_project.playback import stream
from example_project.playback.feed import PlaybackBatch, PlaybackFeed, mark_test_account
from example_project.searches.feed import land_searches
from example_project.settings import catalog_from_environment, kafka_from_environment
from example_project.subscriptions.feed import SubscriptionFeed

HISTORY_DAYS = 30

days_option = click.option("--days", type=click.IntRange(min=1), default=1, help="How many days to land.")


def deliver(feed: PlaybackFeed, catalog: Catalog, days: int) -> PlaybackBatch:
    """To Kafka if the environment names a broker, and otherwise straight to the table."""
    if kafka := kafka_from_environment():
        spark = SparkSession.builder.config(map=dict(catalog_from_environment().spark_config())).getOrCreate()
        return stream.send(spark, kafka, catalog, feed, days)
    return feed.land(catalog, days)


@click.group()
@click.pass_context
def main(context: click.Context) -> None:
    """Land new data in the example's source tables. No JVM starts, except to send to Kafka."""
    context.obj = catalog_from_environment().load()


@main.command()
@click.pass_obj
def history(catalog: Catalog) -> None:
    """Create each source that is missing, with its first days."""
    if not catalog.table_exists("raw.playback") and not stream.days_sent(catalog):
        click.echo(deliver(PlaybackFeed(), catalog, HISTORY_DAYS))
    if not catalog.table_exists("raw.flights"):
        click.echo(land_flights(catalog, HISTORY_DAYS))
    if not catalog.table_exists("raw.subscription_changes"):
        click.echo(SubscriptionFeed().land(catalog, HISTORY_DAYS))
    if not catalog.table_exists("raw.searches"):
        click.echo(land_searches(catalog, date.today()))


@main.command()
@days_option
@click.pass_obj
def playback(catalog: Catalog, days: int) -> None:
    """Land the next day of playback events."""
    click.echo(deliver(PlaybackFeed(), catalog, days))


@main.command()
@days_option
@click.pass_obj
def flights(catalog: Catalog, days: int) -> None:
    """Land the next day of departures, arrivals and cancellations."""
    click.echo(land_flights(catalog, days))


@main.command()
@days_option
@click.pass_obj
def subscriptions(catalog: Catalog, days: int) -> None:
    """Land the next day of changes to subscriptions."""
    click.echo(SubscriptionFeed().land(catalog, days))


@main.command()
@click.pass_obj
def searches(catalog: Catalog) -> None:
    """Land searches up to today, and delete those that are over ten days old."""
    click.echo(land_searches(catalog, date.today()))


@main.command()
@click.argument("account_id", type=int)
@click.pass_obj
def test_account(catalog: Catalog, account_id: int) -> None:
    """Stop counting an account. A backfill of playback_daily then removes its past viewing."""
    if not catalog.table_exists("raw.test_accounts"):
        raise click.ClickException("raw.test_accounts does not exist. Run the command `history` first.")
    mark_test_account(catalog, account_id)
    click.echo(f"raw.test_accounts: added account {account_id}")


if __name__ == "__main__":
    main()
