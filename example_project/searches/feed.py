"""Generate searches up to a given day, and delete those that are past their retention."""

import random
from datetime import date, timedelta

import pyarrow as pa
from pyiceberg.catalog import Catalog

RETENTION_DAYS = 10
SEARCHES_PER_DAY = 500
SCHEMA = pa.schema([("day", pa.date32()), ("account_id", pa.int64()), ("title_id", pa.int64())])


def searches_on(day: date) -> list[tuple[date, int, int]]:
    rng = random.Random(day.isoformat())
    return [(day, rng.randrange(2_000), int(rng.paretovariate(1)) % 50) for _ in range(SEARCHES_PER_DAY)]


def land_searches(catalog: Catalog, today: date) -> str:
    """Append the days that raw.searches lacks up to today, or else more of today's. Then apply retention."""
    oldest = today - timedelta(days=RETENTION_DAYS)
    if not catalog.table_exists("raw.searches"):
        catalog.create_namespace_if_not_exists("raw")
        with (
            catalog.create_table_transaction("raw.searches", SCHEMA) as creation,
            creation.update_spec() as spec,
        ):
            spec.add_identity("day")
    table = catalog.load_table("raw.searches")
    landed = set(table.scan(selected_fields=("day",)).to_arrow()["day"].to_pylist())
    kept = (oldest + timedelta(days=days) for days in range(RETENTION_DAYS + 1))
    rows = [row for day in [day for day in kept if day not in landed] or [today] for row in searches_on(day)]
    table.append(pa.table(list(zip(*rows, strict=True)), schema=SCHEMA))
    if expired := [day for day in landed if day < oldest]:
        table.delete(f"day < '{oldest}'")
    return f"raw.searches up to {today}: {len(rows):,} searches, and {len(expired)} of its days deleted"
