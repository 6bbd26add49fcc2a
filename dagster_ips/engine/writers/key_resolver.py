"""Decide, from keys and versions alone, what `LatestWriter` does with each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import sql
from dagster_ips.spark.delta import WEIGHT
from dagster_ips.spark.edit import FILE, POSITION
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.rows import coalesce_if_small, materialize

# The actions for a key that is already stored, has a removed row, or has several new rows.
KEEP = "keep"  # The stored row wins.
INSERT = "insert"  # Nothing is stored, and the latest new row goes in.
UPDATE = "update"  # The only new row wins.
REPLACE = "replace"  # The latest of several new rows wins.
COMPARE = "compare"  # The versions tie, so the rows' content decides.
RECOMPUTE = "recompute"  # The stored row may be gone, so read the key from the source again.
DUPLICATE = "duplicate"  # Two live rows have the key, and there is no version.
MISSING = "missing"  # A broken invariant: a removed row is later than the stored row, or none is stored.


@dataclass(frozen=True)
class KeyActions:
    keys: KeySet
    """All the batch's keys. A new key with a single row has no action, and its row is appended."""
    rows: DataFrame
    counts: Mapping[str, tuple[int, int]]
    """For each action that occurs, the number of its keys and of their stored rows."""

    def any(self, *actions: str) -> bool:
        return not self.counts.keys().isdisjoint(actions)

    def having(self, *actions: str) -> KeySet:
        count = sum(keys for action, (keys, _) in self.counts.items() if action in actions)
        return self.keys.subset(self.rows.where(F.col("action").isin(*actions)), count)

    def stored_rows(self, *actions: str) -> int:
        return sum(rows for action, (_, rows) in self.counts.items() if action in actions)


@dataclass(frozen=True)
class KeyResolver:
    keys: Sequence[str]
    latest_by: Sequence[str]
    is_partial: bool
    can_reproduce_rows: bool
    is_exact: bool

    def versions(self, rows: DataFrame, weight: int, *, is_outdated: bool = False) -> DataFrame:
        """Each row's key, version and any file position.

        Rows that are known to be outdated get a NULL version, so that Spark need not read their version
        columns.
        """
        latest = sql.quoted(self.latest_by)
        version = sql.struct(latest) if len(latest) > 1 else latest[0] if latest else "0"
        location = [name for name in (FILE, POSITION) if name in rows.columns]
        more = f"{weight} AS {WEIGHT}", f"IF({is_outdated}, NULL, {version}) AS version"
        return select_keys(rows, sql.quoted(self.keys), *more, *location)

    def resolve(self, keys: KeySet, versions: DataFrame) -> KeyActions:
        measures = []
        for side, weight in {"added": 1, "removed": -1, "stored": 0}.items():
            measures.append(f"count_if({WEIGHT} = {weight}) AS n_{side}")
            measures.append(f"max(IF({WEIGHT} = {weight}, version, NULL)) AS {side}")
        names = key_names(len(self.keys))
        grouped = coalesce_if_small(versions, keys.count, keys.tuning).groupBy(*names)
        contested = grouped.agg(*map(F.expr, measures)).where("n_added + n_stored > 1 OR n_removed > 0")
        rows = materialize(contested.selectExpr(*names, f"{self._action} AS action", "n_stored"))
        by_action = coalesce_if_small(rows, keys.count, keys.tuning).groupBy("action")
        totals = by_action.agg(F.count("*"), F.sum("n_stored")).collect()
        return KeyActions(keys, rows, {action: (count, stored) for action, count, stored in totals})

    @property
    def _action(self) -> str:
        def beats(a: str, b: str) -> str:
            return f"coalesce({a} > {b}, {a} IS NOT NULL)"

        if self.latest_by:
            cases = [
                (f"n_stored > 0 AND n_added = 1 AND {beats('added', 'stored')}", UPDATE),
                (f"n_stored > 0 AND {beats('added', 'stored')}", REPLACE),
                (f"n_removed > 0 AND NOT {beats('stored', 'removed')}", RECOMPUTE),
                ("n_stored = 0", INSERT),
                (f"n_added = 0 OR {beats('stored', 'added')}", KEEP),
            ]
        else:
            # A partial target holds rows that the source does not, so only the source can show a duplicate.
            cases = [
                ("n_added > 1", DUPLICATE),
                ("n_removed = 0", RECOMPUTE if self.is_partial else DUPLICATE),
            ]
        if self.is_exact:
            cases.insert(0, (f"n_removed > 0 AND (n_stored = 0 OR {beats('removed', 'stored')})", MISSING))
        if not self.can_reproduce_rows:
            # The version that a removed row had when it was stored is unknown.
            cases.insert(0, ("n_removed > 0", RECOMPUTE))
        whens = " ".join(f"WHEN {test} THEN {sql.text(action)}" for test, action in cases)
        return f"CASE {whens} ELSE '{COMPARE}' END"
