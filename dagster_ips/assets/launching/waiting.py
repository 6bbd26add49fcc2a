"""Keep an idle tick open until there is something new to look at."""

from __future__ import annotations

import time
from collections.abc import Callable

MAX_LINGER_SECONDS = 15
"""Dagster ends a tick after 60 s, and planning may take 40."""
_POLL_SECONDS, _SERVICE_POLL_SECONDS = 0.1, 1.0
_PAUSE_PER_POLL = 4
"""A pause is at least this many times as long as the last poll, so that polls do not keep a core busy."""


def wait_until(has_changed: Callable[[], bool], deadline: float, *, is_service: bool) -> bool:
    """Whether the change came before the deadline, which is on the monotonic clock."""
    pause = shortest = _SERVICE_POLL_SECONDS if is_service else _POLL_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        started = time.monotonic()
        if started >= deadline:
            break
        if has_changed():
            return time.monotonic() < deadline
        pause = max(shortest, _PAUSE_PER_POLL * (time.monotonic() - started))
    return False
