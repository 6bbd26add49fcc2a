"""Generate playback events from a seed, and land them one day of arrivals at a time."""

import random
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import NamedTuple

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.transforms import DayTransform

FIRST_DAY = date(2025, 1, 1)
LANDED_DAYS = "example.landed-days"

LATE_SHARE = 0.03
VERY_LATE_SHARE = 0.0002
RESENT_SHARE = 0.005

EVENT_SCHEMA = pa.schema(
    [
        ("event_id", pa.int64()),
        ("account_id", pa.int64()),
        ("title_id", pa.int64()),
        ("seconds", pa.int64()),
        ("event_ts", pa.timestamp("us", "UTC")),
        ("received_at", pa.timestamp("us", "UTC")),
    ]
)
TEST_ACCOUNT_SCHEMA = pa.schema([("account_id", pa.int64())])


class Event(NamedTuple):
    event_id: int
    account_id: int
    title_id: int
    seconds: int
    event_ts: datetime
    received_at: datetime


@dataclass(frozen=True)
class PlaybackBatch:
    """The events of one commit to raw.playback."""

    last_day: date
    events: list[Event]

    def later_than(self, delay: timedelta) -> int:
        return sum(event.received_at - event.event_ts > delay for event in self.events)

    def __str__(self) -> str:
        late = self.later_than(timedelta())
        return f"raw.playback up to {self.last_day}: {len(self.events):,} events, {late:,} of them late"


@dataclass(frozen=True)
class PlaybackFeed:
    """The same seed gives the same events, however the days are grouped into commits."""

    seed: int = 2025
    events_per_day: int = 10_000
    accounts: int = 2_000

    def arrivals(self, day: int) -> list[Event]:
        """What is received on a day, counted from FIRST_DAY: new events, and some of yesterday's again."""
        resent = [
            event._replace(seconds=event.seconds + 60, received_at=event.received_at + timedelta(days=1))
            for event in self._first_reports(day - 1, int(self.events_per_day * RESENT_SHARE))
        ]
        return self._first_reports(day, self.events_per_day) + resent

    def land(self, catalog: Catalog, days: int = 1) -> PlaybackBatch:
        """Append the next days of arrivals to raw.playback in one commit."""
        table = _playback_table(catalog)
        first = int(table.properties.get(LANDED_DAYS, 0))
        events = [event for day in range(first, first + days) for event in self.arrivals(day)]
        with table.transaction() as transaction:
            transaction.append(pa.table(list(zip(*events, strict=True)), schema=EVENT_SCHEMA))
            transaction.set_properties({LANDED_DAYS: str(first + days)})
        return PlaybackBatch(FIRST_DAY + timedelta(days=first + days - 1), events)

    def _first_reports(self, day: int, count: int) -> list[Event]:
        rng = random.Random(f"{self.seed}/{day}")
        midnight = datetime.combine(FIRST_DAY + timedelta(days=day), time(), timezone.utc)
        events = []
        for number in range(count):
            received_at = midnight + timedelta(seconds=rng.randrange(86_400))
            event = Event(
                event_id=day * self.events_per_day + number,
                account_id=rng.randrange(self.accounts),
                title_id=rng.randrange(500),
                seconds=rng.randrange(30, 3_600),
                event_ts=received_at - timedelta(days=_days_late(rng)),
                received_at=received_at,
            )
            if event.event_ts.date() >= FIRST_DAY:
                events.append(event)
        return events


def create_test_accounts(catalog: Catalog) -> None:
    """Create raw.test_accounts with account 0, unless it exists."""
    if not catalog.table_exists("raw.test_accounts"):
        catalog.create_namespace_if_not_exists("raw")
        catalog.create_table_if_not_exists("raw.test_accounts", TEST_ACCOUNT_SCHEMA)
        mark_test_account(catalog, 0)


def mark_test_account(catalog: Catalog, account_id: int) -> None:
    """Add an account to raw.test_accounts."""
    catalog.load_table("raw.test_accounts").append(pa.table([[account_id]], schema=TEST_ACCOUNT_SCHEMA))


def _days_late(rng: random.Random) -> int:
    draw = rng.random()
    if draw < VERY_LATE_SHARE:
        return rng.randint(15, 30)
    return rng.randint(1, 14) if draw < VERY_LATE_SHARE + LATE_SHARE else 0


def _playback_table(catalog: Catalog) -> Table:
    if not catalog.table_exists("raw.playback"):
        create_test_accounts(catalog)
        with (
            catalog.create_table_transaction("raw.playback", EVENT_SCHEMA) as creation,
            creation.update_spec() as spec,
        ):
            spec.add_field("received_at", DayTransform())
    return catalog.load_table("raw.playback")
