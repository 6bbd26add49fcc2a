"""Sets of value intervals, and conversions between Iceberg's units of time and Python's."""

from __future__ import annotations

import datetime as dt
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from pyiceberg.utils.datetime import datetime_to_micros

Interval = tuple[Any, Any]

MICROS_PER_HOUR = 3_600_000_000
MICROS_PER_DAY = 24 * MICROS_PER_HOUR
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.timezone.utc)

micros = datetime_to_micros
"""Microseconds since the epoch. A naive time counts as UTC."""


@dataclass(frozen=True)
class ChangeRange:
    """The values that a column may have in changed rows, added or removed.

    Args:
        intervals: Inclusive `(lower, upper)` pairs, which are sorted and merged. `None` means unbounded.
        has_nulls: Whether the column may be NULL.

    Example:
        ```python
        from dagster_ips import ChangeRange

        ids = ChangeRange(((7, 9), (1, 3), (4, 5)))
        assert ids.intervals == ((1, 5), (7, 9))
        assert (ids.lower, ids.upper) == (1, 9)
        ```
    """

    intervals: tuple[Interval, ...] = ()
    has_nulls: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "intervals", _merged(self.intervals))

    @property
    def lower(self) -> Any:
        """The least value, inclusive. `None` when unbounded, or when there are no intervals."""
        return self.intervals[0][0] if self.intervals else None

    @property
    def upper(self) -> Any:
        """The greatest value, inclusive. `None` when unbounded, or when there are no intervals."""
        return self.intervals[-1][1] if self.intervals else None

    @property
    def is_empty(self) -> bool:
        """Whether the range has no interval and no NULL."""
        return not self.intervals and not self.has_nulls

    def __or__(self, other: ChangeRange) -> ChangeRange:
        """The union of two ranges."""
        return union((self, other))

    def overlaps(self, other: ChangeRange) -> bool:
        if self.has_nulls and other.has_nulls:
            return True
        few, many = sorted((self.intervals, other.intervals), key=len)
        for lower, upper in few:
            at = 0 if lower is None else bisect_left(many, True, key=partial(_ends_at_or_after, lower))
            if at < len(many) and (upper is None or many[at][0] is None or many[at][0] <= upper):
                return True
        return False

    def at_most(self, count: int) -> ChangeRange:
        """A superset with at most `count` intervals. For numbers and times, the narrowest gaps are closed."""
        spans = self.intervals
        if len(spans) <= count:
            return self
        try:
            gaps = sorted(range(1, len(spans)), key=lambda i: spans[i][0] - spans[i - 1][1], reverse=True)
        except TypeError:
            gaps = list(range(1, len(spans), -(-len(spans) // count)))
        cuts = [0, *sorted(gaps[: count - 1]), len(spans)]
        kept = tuple((spans[a][0], spans[b - 1][1]) for a, b in pairwise(cuts))
        return ChangeRange(kept, self.has_nulls)

    def __str__(self) -> str:
        ends = [("…" if a is None else a, "…" if b is None else b) for a, b in self.at_most(5).intervals]
        parts = [f"{a}" if a == b != "…" else f"{a} to {b}" for a, b in ends]
        return ", ".join([*parts, "NULL"] if self.has_nulls else parts) or "nothing"


def _ends_at_or_after(value: Any, interval: Interval) -> bool:
    return interval[1] is None or interval[1] >= value


def ascii_interval(lower: str | None, upper: str | None) -> Interval:
    """An interval with ASCII ends that covers the given one."""
    if lower is not None:
        lower = re.split(r"[^\x00-\x7f]", lower, maxsplit=1)[0]
    if upper is not None and not upper.isascii():
        prefix = re.split(r"[^\x00-\x7f]", upper, maxsplit=1)[0].rstrip("\x7f")
        upper = prefix[:-1] + chr(ord(prefix[-1]) + 1) if prefix else None
    return lower, upper


def union(ranges: Iterable[ChangeRange]) -> ChangeRange:
    intervals: set[Interval] = set()
    has_nulls = False
    for member in ranges:
        intervals.update(member.intervals)
        has_nulls |= member.has_nulls
    return ChangeRange(tuple(intervals), has_nulls)


def map_bounds(values: ChangeRange, lower: Callable[[Any], Any], upper: Callable[[Any], Any]) -> ChangeRange:
    """Apply one function to each lower bound and another to each upper bound. Unbounded ends stay so."""
    intervals = ((a if a is None else lower(a), b if b is None else upper(b)) for a, b in values.intervals)
    return ChangeRange(tuple(intervals), values.has_nulls)


def _merged(intervals: Iterable[Interval]) -> tuple[Interval, ...]:
    merged: list[Interval] = []
    for lower, upper in sorted(intervals, key=lambda span: (span[0] is not None, span[0])):
        if merged and _touches(merged[-1][1], lower):
            start, end = merged.pop()
            merged.append((start, None if end is None or upper is None else max(end, upper)))
        else:
            merged.append((lower, upper))
    return tuple(merged)


def _touches(end: Any, start: Any) -> bool:
    if end is None or start is None or start <= end:
        return True
    if type(end) is dt.date:
        return bool((start - end).days == 1)
    return type(end) is int and start - end == 1


UNBOUNDED = ChangeRange(((None, None),), has_nulls=True)


def to_python(value: Any, type_name: str) -> Any:
    """Convert a value from Iceberg's units (days, microseconds). `None` outside Python's range of years."""
    if value is None:
        return None
    try:
        if type_name == "date":
            return EPOCH.date() + dt.timedelta(days=value)
        if type_name in ("timestamp", "timestamptz"):
            moment = EPOCH + dt.timedelta(microseconds=value)
            return moment if type_name == "timestamptz" else moment.replace(tzinfo=None)
    except OverflowError:
        return None
    return value


def first_day(month: int) -> int:
    """The first day of a month, for any year. Months and days are both counted from the epoch."""
    cycles, month = divmod(month, 4800)  # The calendar repeats every 400 years, or 146,097 days.
    return cycles * 146_097 + (dt.date(1970 + month // 12, month % 12 + 1, 1) - EPOCH.date()).days


def grain_start(index: int, grain: str) -> int:
    """The microsecond at which an hour, day, month or year begins, each counted from the epoch."""
    if grain == "hour":
        return index * MICROS_PER_HOUR
    days = index if grain == "day" else first_day(index * 12 if grain == "year" else index)
    return days * MICROS_PER_DAY


def grain_of(moment: int, grain: str) -> int:
    """The hour, day, month or year that a microsecond lies in."""
    if grain in ("hour", "day"):
        return moment // (MICROS_PER_HOUR if grain == "hour" else MICROS_PER_DAY)
    cycles, day = divmod(moment // MICROS_PER_DAY, 146_097)
    date = EPOCH.date() + dt.timedelta(days=day)
    month = cycles * 4800 + (date.year - 1970) * 12 + date.month - 1
    return month // 12 if grain == "year" else month
