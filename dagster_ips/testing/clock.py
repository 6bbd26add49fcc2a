"""Move the clock that incremental assets read."""

from __future__ import annotations

import datetime as dt
from contextlib import AbstractContextManager

from dagster_ips.batch.decide import clock
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.ranges import micros

Moment = dt.datetime | dt.date | str


def clock_at(moment: Moment) -> AbstractContextManager[None]:
    """Stop the clock at a moment for all runs, sensor ticks and commands in this process.

    That moves `current_date()` and the like in queries and in `frozen`. It moves no other clock, so
    snapshots and Dagster's events keep the real time.

    Args:
        moment: A time, a date for its midnight, or either in ISO 8601. Without a time zone it is in UTC.

    Returns:
        A context manager. The clock goes back to what it was when the `with` block ends.

    Raises:
        IPSError: If `moment` is none of those.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips
        from dagster_ips.testing import clock_at

        with clock_at("2030-01-01T08:00:00"):
            print([asset.state for asset in ips.status(defs)])
        ```
    """
    return clock.stopped_at(micros(as_time(moment)))


def as_time(moment: Moment) -> dt.datetime:
    try:
        text = moment.isoformat() if isinstance(moment, dt.date) else moment.replace("Z", "+00:00")
        found = dt.datetime.fromisoformat(text)
    except (ValueError, AttributeError):
        raise IPSError(
            f"{moment!r} is not a time. Give a datetime, a date, or text such as '2026-01-31'."
        ) from None
    return found if found.tzinfo else found.replace(tzinfo=dt.timezone.utc)
