"""Leave the writing to the function, and keep only the cursor."""

from __future__ import annotations

from dataclasses import dataclass

from dagster_ips.strategies.base import Strategy


@dataclass(frozen=True)
class ExternalWrite(Strategy):
    """For a function that writes by itself, with any engine, and returns `None`.

    The cursor is committed after the function returns, so a batch is delivered at least once.
    `Changes.batch_id` is the same for a repeat of the same batch.
    """
