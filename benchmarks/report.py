"""Results as Markdown tables, ready for docs/performance.md."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        rule = ["---", *["--:"] * (len(self.header) - 1)]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (self.header, rule, *self.rows))


def progress(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)
