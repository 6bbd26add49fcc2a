"""What `verify` compares, and how closely."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dagster_ips.errors import DefinitionError

MAX_SAMPLE = 100_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `verify` with the same names, validated."""

    partitions: Sequence[str] = ()
    ignore: Sequence[str] = ()
    tolerance: float = 0
    sample_keys: int | None = None
    sample_partitions: int | None = None
    seed: int | None = None
    samples: int = 10

    def __post_init__(self) -> None:
        for name in ("partitions", "ignore"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if not all(isinstance(name, str) for name in self.ignore):
            raise DefinitionError(f"ignore is {self.ignore!r}. Give a list of column names.")
        if self.samples < 0:
            raise DefinitionError(f"samples is {self.samples}. Give 0 or more.")
        if type(self.tolerance) not in (int, float) or not 0 <= self.tolerance < math.inf:
            raise DefinitionError(f"tolerance is {self.tolerance!r}. Give a number from 0 up, such as 1e-9.")
        for name in ("sample_keys", "sample_partitions"):
            size = getattr(self, name)
            if size is not None and (type(size) is not int or not 0 < size <= MAX_SAMPLE):
                raise DefinitionError(f"{name} is {size!r}. Give an integer from 1 to {MAX_SAMPLE:,}.")
        if self.sample_keys and (self.sample_partitions or self.partitions):
            raise DefinitionError(
                "sample_keys draws from the whole table. Give keys or partitions, not both."
            )

    @property
    def is_sample(self) -> bool:
        return bool(self.sample_keys or self.sample_partitions)
