"""Let Ctrl-C and Dagster's Terminate stop a thread that is waiting for Spark."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

from pyspark.sql import SparkSession

_CANCEL_SECONDS = 5


@dataclass(frozen=True)
class _Handler:
    """Calls another signal handler. If that raises, Spark's jobs are canceled and py4j stays usable."""

    wrapped: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.wrapped(number, frame)
        except BaseException:
            # This thread's connection to the JVM may be in the middle of a call.
            canceling = threading.Thread(target=_cancel_jobs, name="dagster-ips-cancel", daemon=True)
            canceling.start()
            canceling.join(_CANCEL_SECONDS)
            modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
            if any(name.startswith("py4j.") for name in modules):
                # py4j closes an interrupted connection only on KeyboardInterrupt. Otherwise the next call
                # would read this call's response.
                raise KeyboardInterrupt from None
            raise


def _cancel_jobs() -> None:
    with suppress(Exception):  # There may be no session.
        spark = SparkSession.active()
        if isinstance(spark, SparkSession):
            spark.sparkContext.cancelAllJobs()
        else:  # Spark Connect's session has another class.
            spark.interruptAll()


def install() -> None:
    """Wrap the current handlers. Dagster resets them whenever it resumes a step, so call this often."""
    for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
        current = signal.getsignal(number)
        if callable(current) and not isinstance(current, _Handler):
            is_from_pyspark = getattr(current, "__module__", "").startswith("pyspark.")
            signal.signal(number, _Handler(signal.default_int_handler if is_from_pyspark else current))


@contextmanager
def starting_spark() -> Iterator[None]:
    """Leave no JVM behind if the start is interrupted, and undo the SIGINT handler that PySpark sets.

    That handler calls the JVM on the connection that was interrupted, and so raises an ordinary error.
    """
    before = signal.getsignal(signal.SIGINT)
    try:
        yield
    except BaseException as error:
        # PySpark has deleted the folder in which the JVM reports its port, so the JVM would hang for good.
        # Only the frame that was waiting for the JVM knows its process.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "pyspark.java_gateway" and "proc" in frame.f_locals:
                frame.f_locals["proc"].kill()
        raise
    finally:
        if before is not None and _is_main_thread():
            signal.signal(signal.SIGINT, before)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
