"""Time a batch by phase."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum


class Phase(Enum):
    """A phase of a batch. The values appear in a materialization's metadata."""

    STARTUP = "startup"
    UPKEEP = "upkeep"
    CAPTURE = "capture"
    COMPUTE = "compute"
    WRITE = "write"
    PUBLISH = "publish"


class Stopwatch:
    """Seconds by phase. When phases nest, as when Spark starts during capture, only the innermost counts."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Phase, 0.0)
        self._open: list[Phase] = []
        self._since = time.monotonic()

    def reset(self) -> None:
        self.seconds = dict.fromkeys(Phase, 0.0)

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        self._count()
        self._open.append(phase)
        try:
            yield
        finally:
            self._count()
            self._open.pop()

    def _count(self) -> None:
        now = time.monotonic()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now
