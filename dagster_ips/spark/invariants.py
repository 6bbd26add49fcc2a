"""Check recomputed rows against the keys that they were computed for, before anything is written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import DataFrame, functions as F

from dagster_ips.reasons import BrokenInvariant
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.local_rows import in_one_task_if_small, is_local
from dagster_ips.spark.rows import materialize

REMOVED_ROW_NOT_STORED = "a removed row was not found among the stored rows"

_FLAGS = "_ips_flags"
# Flags for a key: it is to be recomputed, an input row was added or removed, and it has new or old output
# rows.
_ASKED, _ADDED, _REMOVED, _NEW, _OLD = (1 << bit for bit in range(5))


@dataclass(frozen=True)
class ChangedKeys:
    """The keys to recompute, and which of them must have rows before and after the batch."""

    _flagged: DataFrame

    @classmethod
    def of(cls, changes: Iterable[Delta], *, is_small: bool) -> ChangedKeys:
        """Build from deltas that hold only the key columns. The keys are materialized."""
        flags = _ASKED | _ADDED, _ASKED | _REMOVED
        rows = _union((keys, flag) for each in changes for keys, flag in zip(each.sides, flags, strict=False))
        return cls(materialize(rows if is_small or is_local(rows) else _by_key(rows)))

    @classmethod
    def among(cls, keys: DataFrame, *, having_rows: DataFrame) -> ChangedKeys:
        """Build from `keys`, without materializing.

        Keys that are also in `having_rows` must have new rows.
        """
        return cls(_union([(keys, _ASKED), (having_rows, _ADDED)]))

    @property
    def keys(self) -> DataFrame:
        return self._flagged.drop(_FLAGS)

    def check(
        self,
        new: DataFrame,
        old: DataFrame | None = None,
        *,
        allows_other_keys: bool = False,
        allows_missing_keys: bool = False,
    ) -> None:
        """Raise `BrokenInvariant` unless the rows that were found belong to these keys, and cover them.

        Args:
            new: The keys of the recomputed rows.
            old: The keys of the rows that those replace, if all of them are known.
            allows_other_keys: Whether neighbouring keys are recomputed too, as under a window's frame.
            allows_missing_keys: Whether a filter may drop all the rows of a key.
        """
        # For each violation, the flags that an offending key has, and the flag that it lacks.
        violations: dict[str, tuple[int, int]] = {}
        if not allows_other_keys:
            violations["a recomputed row belongs to a key that was not asked for"] = _NEW, _ASKED
        if not allows_missing_keys:
            violations["no rows were found for a key that changed"] = _ASKED | _ADDED, _NEW
            if old is not None:
                violations[REMOVED_ROW_NOT_STORED] = _REMOVED, _OLD
        if not violations:
            return
        found = [(new, _NEW)] if old is None else [(new, _NEW), (old, _OLD)]
        flags = _by_key(self._flagged.union(_union(found))).select(_FLAGS)
        is_broken = " OR ".join(f"{_FLAGS} & {has | lacks} = {has}" for has, lacks in violations.values())
        for (broken,) in flags.where(is_broken).coalesce(1).limit(1).collect():
            raise BrokenInvariant(
                next(t for t, (has, lacks) in violations.items() if broken & (has | lacks) == has)
            )


def _union(parts: Iterable[tuple[DataFrame, int]]) -> DataFrame:
    """Union by position, as the two sides of a join may name the fields of a struct key differently."""
    return reduce(DataFrame.union, (keys.selectExpr("*", f"{flags:d} AS {_FLAGS}") for keys, flags in parts))


def _by_key(rows: DataFrame) -> DataFrame:
    return in_one_task_if_small(rows).groupBy(*rows.columns[:-1]).agg(F.expr(f"bit_or({_FLAGS}) AS {_FLAGS}"))
