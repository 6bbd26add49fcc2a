"""A run's heartbeat, by which the sensor tells a slow run from one whose process has died.

The sensor writes a request to the log of a run that has gone quiet, and a thread of the run answers there.
The run's log is the one store that both can write on Dagster+ too, and it is deleted with the run.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import dagster as dg

from dagster_ips.assets import dagster_internals

INTERVAL_SECONDS = 5
_REQUEST = "The run has gone quiet, so the sensor asks for a heartbeat."
_ANSWER = "Heartbeat: the run's process is alive."


def start(instance: dg.DagsterInstance, run: dg.DagsterRun) -> Callable[[], None]:
    """Answer the sensor's requests from a thread. Returns the function that stops the thread."""
    if not dagster_internals.can_share_with_a_thread(instance):
        return lambda: None
    stopped = threading.Event()

    def answer() -> None:
        while not stopped.wait(INTERVAL_SECONDS):
            with suppress(Exception):  # The next round is the retry.
                if (last := _last_entry(instance, run)) and last.user_message == _REQUEST:
                    dagster_internals.log_to_run(instance, run, _ANSWER, time.time())

    thread = threading.Thread(target=answer, name="dagster-ips-heartbeat", daemon=True)
    thread.start()

    def stop() -> None:
        stopped.set()
        thread.join(INTERVAL_SECONDS)

    return stop


def is_lost(instance: dg.DagsterInstance, run: dg.DagsterRun, timeout: float, now: float) -> bool:
    """Whether a request has had no answer for `timeout` seconds. Sends a request if the run is quiet.

    A request is stamped and timed by the sensor's clock. If the run's clock differs in either direction, the
    sensor only asks sooner.
    """
    last = _last_entry(instance, run)
    if last and last.user_message == _REQUEST:
        return now - last.timestamp > timeout
    if last and abs(now - last.timestamp) > timeout / 2:
        dagster_internals.log_to_run(instance, run, _REQUEST, now)
    return False


def _last_entry(instance: dg.DagsterInstance, run: dg.DagsterRun) -> dg.EventLogEntry | None:
    records = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    return records[0].event_log_entry if records else None
