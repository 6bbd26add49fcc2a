"""Measure what this process and its JVM spend on a piece of work."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    """Bytes are all that the processes read and wrote, shuffle files included. Only Linux counts them."""

    jvm_seconds: float = 0
    python_seconds: float = 0
    wall_seconds: float = 0
    bytes_read: float = 0
    bytes_written: float = 0

    @property
    def cpu_seconds(self) -> float:
        return self.jvm_seconds + self.python_seconds

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Cost:
        return Cost(*(value * factor for value in astuple(self)))


def mean(costs: Sequence[Cost]) -> Cost:
    return sum(costs, Cost()) * (1 / len(costs))


def _spent() -> Cost:
    total, own = Cost(wall_seconds=time.perf_counter()), psutil.Process()
    for process in (own, *(child for child in own.children() if child.name() == "java")):
        times = process.cpu_times()
        seconds = times.user + times.system
        # Hadoop forks chmod for each file on a local disk.
        jvm, python = (
            (0, seconds) if process is own else (seconds + times.children_user + times.children_system, 0)
        )
        io = process.io_counters() if psutil.LINUX else None
        total += Cost(jvm, python, 0, io.read_chars if io else 0, io.write_chars if io else 0)
    return total


def measure(work: Callable[[], object]) -> Cost:
    before = _spent()
    work()
    return _spent() + before * -1
