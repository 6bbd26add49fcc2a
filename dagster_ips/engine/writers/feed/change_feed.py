"""What a change feed's events mean: the rows that they give, and the events that later batches need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.writers.feed.unchanged_values import IS_UNRESOLVED, UnchangedValues
from dagster_ips.engine.writers.feed.versions import VALID_FROM, VALID_TO, versions
from dagster_ips.engine.writers.latest import latest_rows
from dagster_ips.spark import sql
from dagster_ips.spark.keys import profile, select_keys
from dagster_ips.spark.tuning import Tuning
from dagster_ips.spark.types import tie_order

_TRUNCATES, _NEXT_TRUNCATE = "_ips_truncates", "_ips_next_truncate"
_IS_DELETE, _RANK = "_ips_is_delete", "_ips_tie_rank"


@dataclass(frozen=True, kw_only=True)
class ChangeFeed:
    """The arguments of `ApplyChanges`, resolved against the function's output columns. Reads no table."""

    keys: Sequence[str]
    sequence_by: Sequence[str]
    delete_when: str | None
    truncate_when: str | None
    unchanged: UnchangedValues
    history: bool
    volatile: frozenset[str]

    @property
    def row_keys(self) -> Sequence[str]:
        return [*self.keys, VALID_FROM] if self.history else self.keys

    @property
    def is_delete(self) -> str:
        return _never_null(self.delete_when)

    @property
    def is_truncate(self) -> str:
        return _never_null(self.truncate_when)

    @property
    def position(self) -> str:
        """SQL for an event's sequence. It is a struct, so that `<` and `>` treat NULL as earliest too."""
        return sql.struct([VALID_FROM] if self.history else sql.quoted(self.sequence_by))

    def truncates(self, events: DataFrame) -> DataFrame:
        return events.where(self.truncate_when or "false")

    def without_truncates(self, events: DataFrame) -> DataFrame:
        return events.where(f"NOT {self.is_truncate}") if self.truncate_when else events

    def rows(self, events: DataFrame, truncates: DataFrame | None, *, has_ends: bool = False) -> DataFrame:
        """The target's rows for the keys of these events, with `IS_UNRESOLVED` if values are inherited.

        `truncates` has all the feed's truncate events. `has_ends` is as for `versions`.
        """
        rows, is_delete = self._apply_truncates(events, truncates), self.is_delete
        if self.unchanged.conditions:
            # Rank the events and find the deletes before filling, so that inherited values affect neither.
            rank = f"row_number() OVER ({self._window(events, self.row_keys, newest_first=True)})"
            rows = rows.selectExpr("*", f"{is_delete} AS {_IS_DELETE}", f"{rank} AS {_RANK}")
            since_truncate = [_NEXT_TRUNCATE] if _NEXT_TRUNCATE in rows.columns else []
            window = self._window(events, [*self.keys, *since_truncate], newest_first=False)
            rows = self.unchanged.filled(rows, window, _IS_DELETE).where(f"{_RANK} = 1").drop(_RANK)
            is_delete = _IS_DELETE
        elif not self.history:
            rows = self._latest(rows, self.keys)
        if self.history:
            rows = versions(rows, self.keys, F.expr(is_delete), self.volatile, has_ends=has_ends)
        elif self.delete_when:
            rows = rows.where(f"NOT {is_delete}")
        if _NEXT_TRUNCATE in rows.columns:
            rows = rows.withColumn(VALID_TO, F.expr(f"least({VALID_TO}, {_NEXT_TRUNCATE}.f0)"))
        helpers = [name for name in (_NEXT_TRUNCATE, _IS_DELETE) if name in rows.columns]
        return rows.drop(*helpers) if helpers else rows

    def all_rows(self, events: DataFrame) -> DataFrame:
        """The target's rows, given all the feed's events."""
        rows = self.rows(events, self.truncates(events) if self.truncate_when else None)
        return rows.drop(IS_UNRESOLVED) if self.unchanged.conditions else rows

    def state(self, events: DataFrame, truncates: DataFrame | None, tuning: Tuning) -> DataFrame:
        """The events to remember, because a late event may need them and the target's rows do not show them.

        These are the truncates and, for each key, the latest event if it is a delete or has an unchanged
        value, together with the earlier events that supply that value.
        """
        rows = self._apply_truncates(events, truncates).drop(_NEXT_TRUNCATE)
        columns = sql.quoted(self.row_keys)
        # Few keys have such an event, so find those keys first and sort only their events.
        candidates = rows.where(f"{self.is_delete} OR {self.unchanged.in_any_column}")
        rows = profile(select_keys(candidates, columns), tuning).semi_join(rows, columns)
        window = self._window(events, self.row_keys, newest_first=True)
        rows = self.unchanged.still_needed(rows, window, self.is_delete)
        if truncates is not None:
            rows = rows.unionByName(self._latest(self.truncates(events), [*self.keys, *self.sequence_by]))
        return rows.withColumn(VALID_TO, F.expr(f"IF(false, {VALID_TO}, NULL)")) if self.history else rows

    def _apply_truncates(self, events: DataFrame, truncates: DataFrame | None) -> DataFrame:
        """The events that are not truncates, with the truncates applied.

        With `history`, each event gets its `_NEXT_TRUNCATE`. Otherwise events before the last truncate are
        dropped.
        """
        if truncates is None:
            return events
        rows = self.without_truncates(events)
        if not self.history:
            last = truncates.agg(F.expr(f"max({self.position}) AS {_TRUNCATES}"))
            is_kept = f"{_TRUNCATES} IS NULL OR {self.position} >= {_TRUNCATES}"
            return rows.crossJoin(F.broadcast(last)).where(is_kept).drop(_TRUNCATES)
        every = truncates.agg(F.expr(f"collect_set({self.position}) AS {_TRUNCATES}"))
        following = f"array_min(filter({_TRUNCATES}, _ips_each -> _ips_each > {self.position}))"
        return (
            rows.crossJoin(F.broadcast(every)).withColumn(_NEXT_TRUNCATE, F.expr(following)).drop(_TRUNCATES)
        )

    def _latest(self, events: DataFrame, keys: Sequence[str]) -> DataFrame:
        return latest_rows(events, keys, self.sequence_by, self.volatile)

    def _window(self, events: DataFrame, by: Sequence[str], *, newest_first: bool) -> str:
        """A window specification that breaks ties as `latest_rows` and `versions` do."""
        content, loaded = tie_order((events.drop(VALID_TO) if self.history else events).schema, self.volatile)
        forward, backward = ("DESC", "ASC") if newest_first else ("ASC", "DESC")
        order = [f"{each} {forward}" for each in (*sql.quoted(self.sequence_by), *content)]
        order += [f"{each} {backward}" for each in loaded]
        return f"PARTITION BY {', '.join(sql.quoted(by))} ORDER BY {', '.join(order)}"


def _never_null(condition: str | None) -> str:
    return f"coalesce(({condition or 'false'}\n), false)"  # The line break ends a comment in the condition.
