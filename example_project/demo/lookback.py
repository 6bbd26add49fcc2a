"""Work out from metadata what a job with a fixed lookback window would read."""

from dataclasses import dataclass
from datetime import date, timedelta

from pyiceberg.catalog import Catalog
from pyiceberg.types import DateType

LOOKBACK_DAYS = 14


@dataclass(frozen=True)
class Read:
    """Data files opened, and the rows in them."""

    rows: int
    files: int


@dataclass(frozen=True)
class LookbackJob:
    """A job that rewrites the last 14 days of its target from some days of its source."""

    source: str
    time_column: str = ""
    days: int | None = LOOKBACK_DAYS
    """`None` for a target with no date, which such a job can only rebuild from all of its source."""

    def read(self, catalog: Catalog, today: date) -> Read:
        """What the job would read today, with all the pruning that Iceberg can do."""
        table = catalog.load_table(self.source)
        scan = table.scan()
        if self.days:
            first_day = today - timedelta(days=self.days - 1)
            is_date = isinstance(table.schema().find_type(self.time_column), DateType)
            bound = f"{first_day}" if is_date else f"{first_day}T00:00:00+00:00"
            scan = scan.filter(f"{self.time_column} >= '{bound}'")
        tasks = list(scan.plan_files())
        return Read(rows=sum(task.file.record_count for task in tasks), files=len(tasks))
