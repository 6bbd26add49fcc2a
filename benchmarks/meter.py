"""Measure what this process and its JVM spend on a piece of work."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from dagster_ips.jvm.jobs import job_count
from dagster_ips.spark.session import active_session

T = TypeVar("T")


@dataclass(frozen=True)
class Cost:
    """Bytes are all that the processes read and wrote, shuffle files included. Only Linux counts them."""

    jvm_seconds: float = 0
    python_seconds: float = 0
    wall_seconds: float = 0
    bytes_read: float = 0
    bytes_written: float = 0
    runtime_seconds: float = 0
    """The JVM's own part of its seconds: compiling and collecting garbage."""
    jobs: float = 0

    @property
    def cpu_seconds(self) -> float:
        return self.jvm_seconds + self.python_seconds

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Cost:
        return Cost(*(value * factor for value in astuple(self)))


def mean(costs: Sequence[Cost]) -> Cost:
    return sum(costs, Cost()) * (1 / len(costs))


def in_turns(contenders: Sequence[T], batch: int) -> Sequence[T]:
    """Reversed for every other batch, as whichever goes first warms the JVM and the page cache."""
    return contenders[::-1] if batch % 2 else contenders


def _spent() -> Cost:
    own = psutil.Process()
    times = own.cpu_times()
    total = Cost(python_seconds=times.user + times.system, jobs=_jobs()) + _bytes(own)
    for jvm in (child for child in own.children() if child.name() == "java"):
        times = jvm.cpu_times()
        # Hadoop forks chmod for each file on a local disk.
        seconds = times.user + times.system + times.children_user + times.children_system
        total += Cost(jvm_seconds=seconds, runtime_seconds=_runtime_seconds(jvm)) + _bytes(jvm)
    return total


def _jobs() -> int:
    spark = active_session()
    return job_count(spark) if spark else 0


def _bytes(process: psutil.Process) -> Cost:
    if not psutil.LINUX:
        return Cost()
    counters = process.io_counters()
    return Cost(bytes_read=counters.read_chars, bytes_written=counters.write_chars)


def _runtime_seconds(jvm: psutil.Process) -> float:
    seconds = 0.0
    for thread in jvm.threads() if psutil.LINUX else ():
        with suppress(OSError):
            if (
                Path(f"/proc/{jvm.pid}/task/{thread.id}/comm")
                .read_text()
                .startswith(("C1 ", "C2 ", "G1 ", "GC "))
            ):
                seconds += thread.user_time + thread.system_time
    return seconds


def measure(work: Callable[[], object]) -> Cost:
    before, start = _spent(), time.perf_counter()
    work()
    wall = Cost(wall_seconds=time.perf_counter() - start)
    return _spent() + before * -1 + wall
