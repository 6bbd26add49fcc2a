"""Refuse the events of a change feed that would give wrong rows, and warn of those whose order is unclear."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import show_keys
from dagster_ips.engine.writers.feed.change_feed import ChangeFeed
from dagster_ips.engine.writers.feed.unchanged_values import (
    DEBEZIUM_PLACEHOLDER,
    IS_UNRESOLVED,
    UnchangedValues,
)
from dagster_ips.engine.writers.feed.versions import VALID_FROM, VALID_TO
from dagster_ips.errors import StrategyError
from dagster_ips.spark import sql
from dagster_ips.spark.keys import select_keys
from dagster_ips.spark.types import tie_order

_AFTERWARDS = (
    'If a source has deletes="ignore" or a start other than "full", accept that edit afterwards with '
    "`dagster-ips reset` and `--to current`."
)


@dataclass(frozen=True)
class EventCounts:
    truncates: int
    for_state: int
    """The events that may go to the state table: truncates, deletes and events with an unchanged value."""


def check_events(batch: Batch, feed: ChangeFeed, events: DataFrame) -> EventCounts:
    """Raise `StrategyError` for an event with no key, or a placeholder that `unchanged` does not cover."""
    skipped = (*feed.keys, *feed.sequence_by, VALID_FROM, VALID_TO)
    placeholders = UnchangedValues.find(events.schema, DEBEZIUM_PLACEHOLDER, skipped)
    unhandled = {
        ".".join(path): f"{test} AND NOT ({feed.is_delete} OR {feed.is_truncate} OR {handled})"
        for path, test in placeholders.tests.items()
        for handled in [feed.unchanged.tests.get(path) or feed.unchanged.tests.get(path[:1], "false")]
    }
    has_no_key = sql.all_of([*(f"{key} IS NULL" for key in sql.quoted(feed.keys)), f"NOT {feed.is_truncate}"])
    conditions = (
        has_no_key,
        sql.any_of(unhandled.values()),
        sql.any_of(f"{name} IS NULL" for name in sql.quoted(feed.sequence_by)),
        feed.is_truncate,
        sql.any_of([feed.is_truncate, feed.is_delete, feed.unchanged.in_any_column]),
    )
    counts = events.agg(*(F.count_if(F.expr(condition)) for condition in conditions)).collect()[0]
    keyless, with_placeholder, unordered, truncates, for_state = counts
    if keyless:
        raise StrategyError(
            f"{batch.table}: {keyless:,} of the events have NULL in all the keys {list(feed.keys)}, such as "
            f"{_show(events.where(has_no_key), [*feed.sequence_by])}. Nothing was written. If they are "
            "truncates, say so, as in ApplyChanges(truncate_when=\"op = 't'\"). Otherwise give them their "
            f"key in the function (Debezium has a delete's in `before`), or filter them out. {_AFTERWARDS}"
        )
    if with_placeholder:
        column = next(name for name, test in unhandled.items() if not events.where(test).isEmpty())
        raise StrategyError(
            f"{batch.table}: the column {column} has Debezium's placeholder for a value that did not change, "
            f"such as in {_show(events.where(unhandled[column]), [*feed.keys, *feed.sequence_by])}. Nothing "
            f"was written. To keep the earlier value, give ApplyChanges(unchanged={DEBEZIUM_PLACEHOLDER!r}). "
            f"{_AFTERWARDS}"
        )
    if unordered:
        batch.warnings.append(
            f"{unordered:,} of the batch's events have NULL in sequence_by {list(feed.sequence_by)}. NULL "
            "counts as earlier than any value. If that order is wrong, replace the NULLs in the function."
        )
    return EventCounts(truncates, for_state)


def warn_of_ties(
    batch: Batch, feed: ChangeFeed, events: DataFrame, truncates: DataFrame | None = None
) -> None:
    """Warn of different events with the same key and sequence. An exact duplicate is not a tie."""
    names, events = [*feed.keys, *feed.sequence_by], feed.without_truncates(events)
    content, _ = tie_order((events.drop(VALID_TO) if feed.history else events).schema, feed.volatile)
    hashed = select_keys(events, sql.quoted(names), f"xxhash64({', '.join(content)}) AS content")
    tied = hashed.groupBy(*hashed.columns[:-1]).agg(F.expr("min(content) != max(content) AS differs"))
    if shown := show_keys(tied.where("differs"), names):
        batch.warnings.append(
            f"Different events have the same key and sequence, such as {shown}. The rows' content "
            "decided which one counts. Add a column to sequence_by that orders them."
        )
    if truncates is None:
        return
    positions = F.broadcast(truncates.selectExpr(f"{feed.position} AS _ips_position"))
    if shown := _show(events.join(positions, F.expr(f"{feed.position} = _ips_position"), "left_semi"), names):
        batch.warnings.append(
            f"Events have the same sequence as a truncate, such as {shown}. They count as later than the "
            "truncate. Add a column to sequence_by that orders them."
        )


def warn_of_unresolved(batch: Batch, feed: ChangeFeed, rows: DataFrame) -> DataFrame:
    """Takes the result of `ChangeFeed.rows`, and returns it without `IS_UNRESOLVED`."""
    if not feed.unchanged.conditions:
        return rows
    if shown := _show(rows.where(IS_UNRESOLVED), [*feed.keys, *feed.sequence_by]):
        batch.warnings.append(
            f"Events leave a value unchanged that no earlier event has given, such as {shown}. The value is "
            "NULL until such an event arrives. If none will, have the feed send the whole row again."
        )
    return rows.drop(IS_UNRESOLVED)


def _show(events: DataFrame, names: list[str]) -> str:
    return show_keys(select_keys(events, sql.quoted(names)), names)
