"""Apply a batch of a change feed by replaying the relevant events of each key in the batch.

These are the batch's events, the state table's events, and the target's rows, each of which stands for the
event that produced it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.writers.feed import deleted_keys
from dagster_ips.engine.writers.feed.change_feed import ChangeFeed
from dagster_ips.engine.writers.feed.checks import EventCounts, warn_of_ties, warn_of_unresolved
from dagster_ips.engine.writers.feed.versions import VALID_TO
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit, replace_keys, without_location
from dagster_ips.spark.keys import KeySet, profile, select_keys
from dagster_ips.spark.rows import materialize, union

_IS_ROW, _HAS_ORIGINAL = "_ips_is_row", "_ips_has_original"


def replay(
    batch: Batch,
    feed: ChangeFeed,
    change: Delta,
    counts: EventCounts,
    events_of: Callable[[DataFrame], DataFrame],
) -> Edit:
    """The edit of the target and of the state table.

    `counts` describes the added events. `events_of` reads from the feed all the events of the given keys.
    """
    columns, like = sql.quoted(feed.keys), change.added
    touched = change.sides
    if counts.truncates:
        touched = [*touched, batch.target.rows(like), batch.state.rows(like)]
    keys = batch.profile_keys(union(select_keys(rows, columns) for rows in touched), feed.keys)
    if not keys.count:
        return Edit()
    stored, scan = batch.target.look_up(keys, feed.keys, like=like)
    stored, remembered = materialize(stored), _remembered(batch, feed, keys, like)
    events = _events(feed, change.added, without_location(stored), remembered)
    if change.removed is not None:  # An event was removed, so read all its key's events again.
        stale = profile(select_keys(change.removed, columns), batch.tuning, is_small=batch.is_small)
        events = stale.anti_join(events, columns).unionByName(events_of(stale.rows))
    if feed.unchanged.conditions:
        events = materialize(events)
    truncates = _truncates(batch, feed, change.added, counts)
    warn_of_ties(batch, feed, events, truncates)
    new = warn_of_unresolved(batch, feed, materialize(feed.rows(events, truncates, has_ends=True)))
    columns = sql.quoted(feed.row_keys)  # So that a key's other versions are not written again.
    if feed.history:
        keys = profile(union(select_keys(rows, columns) for rows in (stored, new)), batch.tuning)
    edit = replace_keys(stored, new, keys, columns, scan.where)
    may_remember = feed.delete_when or feed.truncate_when or feed.unchanged.conditions
    if remembered is None and not (counts.for_state or (may_remember and change.removed is not None)):
        return edit
    old = like.limit(0) if remembered is None else remembered
    state = materialize(feed.state(events, truncates, batch.tuning))
    columns = sql.quoted(feed.keys)
    keys = profile(union(select_keys(rows, columns) for rows in (old, state)), batch.tuning)
    where = keys.filter_for(batch.state.table, columns).where
    return replace(edit, side_edits={deleted_keys.ROLE: replace_keys(old, state, keys, columns, where)})


def _remembered(batch: Batch, feed: ChangeFeed, keys: KeySet, like: DataFrame) -> DataFrame | None:
    """The state table's events for these keys, if there are any."""
    state, columns = batch.state, sql.quoted(feed.keys)
    if not state.row_count:
        return None
    if not batch.is_small and state.row_count < batch.changed_size:
        # The state table has fewer keys than the batch, so broadcast the state table's keys.
        known = profile(select_keys(state.rows(like), columns), batch.tuning)
        given = keys.rows.toDF(*(f"_ips_given_{i}" for i in range(len(columns))))
        shared = select_keys(known.semi_join(given, given.columns), given.columns)
        keys = profile(materialize(shared), batch.tuning)
        if not keys.count:
            return None
    found = materialize(state.look_up(keys, feed.keys, like=like)[0], eager=True)
    return None if found.isEmpty() else found


def _events(feed: ChangeFeed, added: DataFrame, rows: DataFrame, remembered: DataFrame | None) -> DataFrame:
    """The events to replay. A stored row with inherited values is replaced by its remembered event."""
    earlier = added.limit(0) if remembered is None else without_location(remembered)
    if not feed.unchanged.conditions:
        return union([added, rows] if remembered is None else [added, earlier, rows])
    is_original = f"NOT ({feed.is_delete} OR {feed.is_truncate})"
    parts = ((added, "false", "false"), (earlier, "false", is_original), (rows, "true", "false"))
    events = union(
        each.selectExpr("*", f"{a} AS {_IS_ROW}", f"{b} AS {_HAS_ORIGINAL}") for each, a, b in parts
    )
    same_row = f"OVER (PARTITION BY {', '.join(sql.quoted(feed.row_keys))})"
    shared = {_HAS_ORIGINAL: F.expr(f"bool_or({_HAS_ORIGINAL}) {same_row}")}
    if feed.history:  # Copy a stored `valid_to` to all the version's events, as only one is kept.
        shared[VALID_TO] = F.expr(f"max({VALID_TO}) {same_row}")
    return (
        events.withColumns(shared).where(f"NOT ({_IS_ROW} AND {_HAS_ORIGINAL})").drop(_IS_ROW, _HAS_ORIGINAL)
    )


def _truncates(batch: Batch, feed: ChangeFeed, added: DataFrame, counts: EventCounts) -> DataFrame | None:
    """All the truncate events so far, if there are any."""
    if not feed.truncate_when or not (counts.truncates or batch.state.row_count):
        return None
    found = materialize(feed.truncates(added.unionByName(batch.state.rows(added))), eager=True)
    return None if found.isEmpty() else found
