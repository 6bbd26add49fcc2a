"""What a target's batches have cost. The commit that publishes a cursor stores this in a table property.

A batch's cost is known only after its rows are written, which is too late for the cursor in its snapshot.
"""

from __future__ import annotations

import math
from contextlib import suppress

from dagster_ips.iceberg.fingerprint import Stored
from dagster_ips.iceberg.table import TableState

PROPERTY = "dagster-ips.costs"


class Cost(Stored):
    """One batch, from the start of its computation until its rows were staged."""

    seconds: float
    jobs: int
    source_rows: int
    """The size of the sources and lookups at the time."""
    state_seconds: float = 0
    """The part of `seconds` that went into writing state tables."""
    is_cold: bool = False
    """The JVM had just started, or had never run this query, so the seconds include its warm-up."""


class Costs(Stored):
    """These guide the choice between an incremental batch and a full refresh, and never affect a row."""

    refreshes: tuple[Cost, ...] = ()
    """The last two full refreshes, the latest last."""
    corrections: tuple[float, ...] = ()
    """For the last two incremental batches, the measured seconds divided by the estimated seconds."""
    refreshes_in_a_row: int = 0
    """How many of the latest batches chose a full refresh for its cost, or took longer than one."""
    advice: tuple[str, ...] = ()
    """What would have made the last incremental batch cheaper, with the largest saving first."""

    @property
    def correction(self) -> float:
        """The factor for the next estimate. A single measurement may be noise, so its square root is used."""
        if len(self.corrections) == 1:
            return math.sqrt(self.corrections[0])
        return min(self.corrections, default=1)

    @classmethod
    def of(cls, target: TableState | None) -> Costs:
        if target and PROPERTY in target.properties:
            with suppress(ValueError):  # A damaged record only means that the costs are measured again.
                return cls.model_validate_json(target.properties[PROPERTY])
        return cls()

    def as_properties(self) -> dict[str, str]:
        return {PROPERTY: self.model_dump_json(exclude_defaults=True)}
