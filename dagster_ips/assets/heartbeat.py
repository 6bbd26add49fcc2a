"""A run's heartbeat, by which the sensor tells a slow run from one whose process has died."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import dagster as dg

from dagster_ips.assets import dagster_internals

INTERVAL_SECONDS = 5
_KEY = "dagster_ips/heartbeat/"


def start(instance: dg.DagsterInstance, run_id: str) -> Callable[[], None]:
    """Store a heartbeat every few seconds from a thread. Returns the function that stops the thread."""
    if not dagster_internals.can_share_with_a_thread(instance):
        return lambda: None
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.is_set():
            with suppress(Exception):  # The next heartbeat is the retry.
                dagster_internals.store_value(instance, _KEY + run_id, str(time.time()))
            stopped.wait(INTERVAL_SECONDS)

    thread = threading.Thread(target=beat, name="dagster-ips-heartbeat", daemon=True)
    thread.start()

    def stop() -> None:
        stopped.set()
        thread.join(INTERVAL_SECONDS)

    return stop


def last(instance: dg.DagsterInstance, run_id: str) -> float | None:
    """The Unix time of the run's last heartbeat."""
    stored = dagster_internals.stored_value(instance, _KEY + run_id)
    return float(stored) if stored else None
