"""Estimate what a batch costs, incrementally and in full, in units of one row scanned and filtered out."""

from __future__ import annotations

from dataclasses import dataclass

from dagster_ips.reasons import Cause, NeedsFallback

COMPUTE, WRITE = 3, 6
"""The cost of running one row through the query, and of writing one row."""
_CHANGE_FACTOR = 3
"""A changed row is computed before and after, and its stored result is found, deleted and written again."""
_NET, _ROWS_NETTED_CHEAPLY = 16, 1_000_000
"""The cost per row of cancelling copied rows, and the number of rows that fit a small hash table for free."""


@dataclass
class Estimate:
    """The running cost of an incremental batch. Raises `NeedsFallback` once a full refresh is cheaper."""

    source_rows: int
    stored_rows: int
    may_choose_full: bool
    slack: int
    """A difference too small to matter. An incremental batch then wins, as it leaves less work downstream."""
    incremental: float = 0

    @property
    def full(self) -> int:
        return COMPUTE * self.source_rows + WRITE * self.stored_rows

    @property
    def text(self) -> str:
        share = self.incremental / max(self.full, 1)
        return f"an incremental batch is estimated at {share:.0%} of the cost of a full refresh"

    def scan(self, rows: float) -> None:
        self.incremental += rows
        if self.may_choose_full and self.incremental > self.full + self.slack:
            raise NeedsFallback(Cause.FULL_IS_CHEAPER, self.text.replace(" at ", " at over "))

    def net(self, rows: int) -> None:
        """Add the cost of grouping the old and new rows of rewritten files, to find the rows that differ."""
        self.scan(_NET * max(rows - _ROWS_NETTED_CHEAPLY, 0))

    def change(self, added: int, removed: int, table_rows: int) -> None:
        """Add the cost of a table's change, as a share of a full refresh.

        Appended rows cost their share of all source rows. Removing a tenth of a table's rows is assumed to
        change a tenth of the result.
        """
        appended = max(added - removed, 0) / max(self.source_rows, 1)
        self.scan(self.full * (appended + _CHANGE_FACTOR * min(removed / max(table_rows, 1), 1)))
