"""The clock as an input: the one instant at which a batch evaluates `current_date()` and the like."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from dagster_ips.iceberg.cursor import Clock

_MAX_SKEW_MICROS = 60_000_000
_stopped_at: list[int] = []


def now() -> int:
    """In microseconds since the epoch."""
    return _stopped_at[-1] if _stopped_at else int(time.time() * 1_000_000)


@contextmanager
def stopped_at(instant: int) -> Iterator[None]:
    _stopped_at.append(instant)
    try:
        yield
    finally:
        _stopped_at.pop()


def for_batch(recorded: Clock | None) -> int:
    """The current time, or the last batch's time if this host's clock is up to a minute behind that."""
    instant = now()
    is_skew = recorded and not _stopped_at and 0 < recorded.instant - instant < _MAX_SKEW_MICROS
    return recorded.instant if recorded and is_skew else instant


def has_moved(recorded: Clock | None, instant: int, interval_seconds: float = 0) -> bool:
    """Whether an expression such as `current_date()` may have changed since the last batch.

    One that changes continuously, such as `now()`, counts only after `interval_seconds`.
    """
    if recorded is None or recorded.next_change is None:
        return False
    elapsed = instant - recorded.instant
    is_due = recorded.is_continuous and elapsed > 0 and elapsed >= interval_seconds * 1_000_000
    return is_due or elapsed < 0 or instant >= recorded.next_change
