"""Pace the polls of a catalog, for a run or a sensor tick that waits for a commit."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

# The min and max pause between two polls. A catalog service throttles requests, and may bill them.
_SQL_PAUSE_SECONDS = (0.02, 0.25)
_SERVICE_PAUSE_SECONDS = (1.0, 5.0)
# The pause grows with the wait, so frequent commits are seen at once and a quiet catalog is polled rarely.
_PAUSE_SHARE_OF_WAIT = 0.02


def polls(seconds: float, is_sql: Callable[[], bool], *, pause_factor: float = 0) -> Iterator[None]:
    """Yield at once, and then after each pause. No poll starts after `seconds`.

    Args:
        seconds: How long to keep polling.
        is_sql: Whether the last poll read only SQL catalogs, which can be polled more often than a service.
        pause_factor: Pause for at least this many times as long as the last poll took.
    """
    started = time.monotonic()
    while True:
        poll_started = time.monotonic()
        yield
        now = time.monotonic()
        waited, required_pause = now - started, pause_factor * (now - poll_started)
        remaining = seconds - waited
        if remaining <= 0 or required_pause > remaining:
            return
        shortest, longest = _SQL_PAUSE_SECONDS if is_sql() else _SERVICE_PAUSE_SECONDS
        backoff = min(max(waited * _PAUSE_SHARE_OF_WAIT, shortest), longest, remaining)
        time.sleep(max(backoff, required_pause))
