"""Keep an idle tick open, looking again and again, until it has a run to launch."""

from __future__ import annotations

import time
from collections.abc import Callable

from dagster_ips.assets.launching.tick import Tick

MAX_LINGER_SECONDS = 15
"""Dagster ends a tick after 60 s, and its last look may take 40."""
_POLL_SECONDS, _SERVICE_POLL_SECONDS = 0.1, 1.0
_PAUSE_PER_LOOK = 4
"""A pause is at least this many times as long as the last look, so that a tick does not keep a core busy."""


def look_until_launch(look: Callable[[], Tick], seconds: float) -> Tick:
    """The first look that launches a run, or the last one to start within that time."""
    deadline = time.monotonic() + seconds
    while True:
        started, tick = time.monotonic(), look()
        now = time.monotonic()
        if tick.groups.runs or now >= deadline:
            return tick
        shortest = _POLL_SECONDS if tick.tables.are_cheap_to_poll else _SERVICE_POLL_SECONDS
        pause = max(shortest, _PAUSE_PER_LOOK * (now - started))
        if now + pause > deadline:
            return tick
        time.sleep(pause)
