"""Decide, from keys and versions alone, what `MergeRows` does with each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.spark import netting, sql
from dagster_ips.spark.edit import FILE, POSITION
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.strategies.columns import quoted

NEW, GONE, STORED = range(3)

# What becomes of a key that is stored already, was removed, or came more than once.
KEEP = "keep"  # The stored row wins.
INSERT = "insert"  # Nothing is stored, and the best new row goes in.
UPDATE = "update"  # The only new row wins outright.
REPLACE = "replace"  # The best of several new rows wins outright.
COMPARE = "compare"  # It takes the stored row's content to tell.
RECOMPUTE = "recompute"  # It takes the source to tell.
CLASH = "clash"


@dataclass(frozen=True)
class KeyActions:
    keys: KeySet
    """All the batch's keys. One with a single new row and nothing else gets no verdict."""
    rows: DataFrame
    counts: Mapping[str, tuple[int, int]]
    """For each verdict that was given, its keys and their stored rows."""

    def any(self, *wanted: str) -> bool:
        return not self.counts.keys().isdisjoint(wanted)

    def having(self, *wanted: str) -> KeySet:
        count = sum(keys for verdict, (keys, _) in self.counts.items() if verdict in wanted)
        return self.keys.narrowed(self.rows.where(F.col("verdict").isin(*wanted)), count)

    def stored_rows(self, *wanted: str) -> int:
        return sum(rows for verdict, (_, rows) in self.counts.items() if verdict in wanted)


@dataclass(frozen=True)
class KeyResolver:
    keys: Sequence[str]
    latest_by: Sequence[str]
    is_partial: bool
    has_changed_lookup: bool

    def marks(self, rows: DataFrame, side: int, *, is_outdated: bool = False) -> DataFrame:
        """Each row's key, version and any location. Rows known to lose get NULL, which reads no column."""
        latest = quoted(self.latest_by)
        version = sql.struct(latest) if len(latest) > 1 else latest[0] if latest else "0"
        location = [name for name in (FILE, POSITION) if side == STORED and name in rows.columns]
        marks = f"{side} AS side", f"IF({is_outdated}, NULL, {version}) AS version"
        return select_keys(rows, quoted(self.keys), *marks, *location)

    def decide(self, keys: KeySet, marks: DataFrame) -> KeyActions:
        sides = {"new": NEW, "gone": GONE, "stored": STORED}
        sums = [f"count_if(side = {side}) AS n_{name}" for name, side in sides.items()]
        sums += [f"max(IF(side = {side}, version, NULL)) AS {name}" for name, side in sides.items()]
        names = key_names(len(self.keys))
        per_key = netting.gathered(marks, keys.count).groupBy(*names).agg(*map(F.expr, sums))
        contested = per_key.where("n_new + n_stored > 1 OR n_gone > 0")
        rows = netting.materialize(contested.selectExpr(*names, f"{self._verdict} AS verdict", "n_stored"))
        totals = netting.gathered(rows, keys.count).groupBy("verdict").agg(F.count("*"), F.sum("n_stored"))
        return KeyActions(keys, rows, {verdict: (n, stored) for verdict, n, stored in totals.collect()})

    @property
    def _verdict(self) -> str:
        def beats(a: str, b: str) -> str:
            return f"coalesce({a} > {b}, {a} IS NOT NULL)"

        if self.latest_by:
            cases = [
                (f"n_stored > 0 AND n_new = 1 AND {beats('new', 'stored')}", UPDATE),
                (f"n_stored > 0 AND {beats('new', 'stored')}", REPLACE),
                (f"n_gone > 0 AND NOT {beats('stored', 'gone')}", RECOMPUTE),
                ("n_stored = 0", INSERT),
                (f"n_new = 0 OR {beats('stored', 'new')}", KEEP),
            ]
        else:
            # A partial target holds rows that the source does not, so only the source can show a clash.
            cases = [("n_new > 1", CLASH), ("n_gone = 0", RECOMPUTE if self.is_partial else CLASH)]
        if self.has_changed_lookup:
            # A removed row may now give another key or version than it did when it was stored.
            cases.insert(0, ("n_gone > 0", RECOMPUTE))
        return f"CASE {' '.join(f'WHEN {test} THEN {sql.text(v)}' for test, v in cases)} ELSE '{COMPARE}' END"
