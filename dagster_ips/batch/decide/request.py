"""The options with which a run asks for its next batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    """What a run asks of its next batch."""

    full_refresh: bool = False
    up_to: Mapping[str, int | None] = field(default_factory=dict)
    """By source, a snapshot to stop at. A snapshot that is not between the cursor and the head is ignored."""
    ignore_limits: bool = False
    ignores_clock_interval: bool = False
    """Whether a query that uses `now()` is due at once, and not only after `clock_interval_seconds`."""
