"""Generate the change events of a table of subscriptions from a seed, and land them out of order."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import Catalog

from example_project.playback.feed import FIRST_DAY, LANDED_DAYS

TABLE = "raw.subscription_changes"
PLANS = ("basic", "standard", "premium")

DELETE_SHARE = 0.2
LATE_SHARE = 0.1
RESENT_SHARE = 0.02

_ROW = pa.struct([("account_id", pa.int64()), ("plan", pa.string())])
ENVELOPE = pa.schema(
    [
        ("before", _ROW),
        ("after", _ROW),
        ("op", pa.string()),
        ("source", pa.struct([("lsn", pa.int64()), ("ts_ms", pa.int64())])),
    ]
)

Event = dict[str, Any]


@dataclass(frozen=True)
class SubscriptionBatch:
    """The events of one commit to the feed."""

    last_day: date
    events: list[Event]

    def __str__(self) -> str:
        deletes = sum(event["op"] == "d" for event in self.events)
        return f"{TABLE} up to {self.last_day}: {len(self.events):,} events, {deletes:,} of them deletes"


@dataclass(frozen=True)
class SubscriptionFeed:
    """The same seed gives the same events, however the days are grouped into commits."""

    seed: int = 2025
    changes_per_day: int = 200
    accounts: int = 2_000

    def land(self, catalog: Catalog, days: int = 1) -> SubscriptionBatch:
        """Append the events that arrive in the next days, in one commit."""
        catalog.create_namespace_if_not_exists("raw")
        table = catalog.create_table_if_not_exists(TABLE, ENVELOPE)
        first = int(table.properties.get(LANDED_DAYS, 0))
        end = first + days
        events = [event for day, event in self._deliveries(end) if first <= day < end]
        with table.transaction() as transaction:
            transaction.append(pa.Table.from_pylist(events, ENVELOPE))
            transaction.set_properties({LANDED_DAYS: str(end)})
        return SubscriptionBatch(FIRST_DAY + timedelta(days=end - 1), events)

    def _deliveries(self, days: int) -> Iterator[tuple[int, Event]]:
        """The changes of the first days, each with the day on which it arrives."""
        rng = random.Random(self.seed)
        start = int(datetime.combine(FIRST_DAY, time(), timezone.utc).timestamp() * 1000)
        database: dict[int, Event] = {}
        for lsn in range(days * self.changes_per_day):
            account = rng.randrange(self.accounts)
            before, after = database.pop(account, None), None
            if before is None or rng.random() >= DELETE_SHARE:
                after = database[account] = {"account_id": account, "plan": rng.choice(PLANS)}
            event = {
                "before": before,
                "after": after,
                "op": "c" if before is None else "d" if after is None else "u",
                "source": {"lsn": lsn, "ts_ms": start + lsn * 86_400_000 // self.changes_per_day},
            }
            day = lsn // self.changes_per_day + (rng.randint(1, 7) if rng.random() < LATE_SHARE else 0)
            yield day, event
            if rng.random() < RESENT_SHARE:
                yield day + 1, event
