"""Apply a change feed to its target, and to the state table of the events that later batches need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.feed import deleted_keys
from dagster_ips.engine.writers.feed.change_feed import ChangeFeed
from dagster_ips.engine.writers.feed.checks import check_events, warn_of_ties, warn_of_unresolved
from dagster_ips.engine.writers.feed.replay import replay
from dagster_ips.engine.writers.feed.unchanged_values import UnchangedValues
from dagster_ips.engine.writers.feed.versions import VALID_FROM, VALID_TO
from dagster_ips.engine.writers.keys import replace_recomputed
from dagster_ips.engine.writers.latest import LatestWriter
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize


@dataclass(frozen=True, kw_only=True)
class FeedWriter(Writer):
    """Has the arguments of `ApplyChanges`."""

    keys: Sequence[str]
    sequence_by: Sequence[str]
    delete_when: str | None
    truncate_when: str | None
    unchanged: str | Mapping[str, str] | None
    history: bool

    @property
    def row_keys(self) -> Sequence[str]:
        return [*self.keys, VALID_FROM] if self.history else self.keys

    def finish(self, output: DataFrame) -> DataFrame:
        return self._feed(output).all_rows(self._checked(output))

    def full_refresh(self) -> Edit:
        batch, events = self.batch, materialize(self.query.all_rows())
        feed = self._feed(events)
        truncates = feed.truncates(events) if check_events(batch, feed, events).truncates else None
        warn_of_ties(batch, feed, events, truncates)
        rows = warn_of_unresolved(batch, feed, feed.rows(events, truncates))
        side_edits = {}
        if self.delete_when or self.truncate_when or self.unchanged:
            state = feed.state(events, truncates, batch.tuning)
            side_edits[deleted_keys.ROLE] = Edit(add=state, replaces_all=True)
        return Edit(add=rows, is_materialized=False, replaces_all=True, side_edits=side_edits)

    def increment(self) -> Edit:
        batch = self.batch
        if (change := self.query.change(self.keys)) is None:
            return Edit()
        feed = self._feed(change.added)
        removed = change.removed if self.truncate_when else None
        # After an edit or a changed lookup, the query may no longer show which events were truncates.
        if removed is not None and not (batch.can_reproduce_rows and feed.truncates(removed).isEmpty()):
            text = f"a truncate may be among the events that were removed from {batch.sources[0].table.name}"
            raise NeedsFallback(
                Cause.LOOKUP_CHANGED if batch.has_changed_lookup else Cause.ROWS_REMOVED, text
            )
        change = change.map(materialize)
        counts = check_events(batch, feed, change.added)
        if self.history or self.truncate_when or self.unchanged:  # More than each key's latest event counts.
            return replay(batch, feed, change, counts, self._events_of)
        return self._merge_latest(feed, change)

    def increment_without_state(self) -> Edit:
        """Compute the missing state table from all the events, and replace only the keys that changed.

        The other keys may hold what the events cannot give again, such as the old values of a lookup.
        """
        whole, changed, edit = self.full_refresh(), self.query.changed_keys(self.keys), Edit()
        assert whole.add is not None
        if changed is not None:
            keys = self.batch.profile_keys(materialize(changed.distinct()), self.keys)
            if keys.count:
                rows = materialize(keys.semi_join(whole.add, sql.quoted(self.keys)))
                edit = replace_recomputed(self.batch, keys, self.keys, rows)
        return replace(edit, side_edits=whole.side_edits)

    def _merge_latest(self, feed: ChangeFeed, change: Delta) -> Edit:
        """Cheaper than a replay, as it reads only the keys and the sequence of the stored rows."""
        latest = LatestWriter(
            deleted_keys.with_deleted_keys(self.batch), self.query, self.keys, self.sequence_by
        )
        edit = latest.merge(
            change,
            read_again=self._events_of,
            is_materialized=True,
            inspect=partial(warn_of_ties, self.batch, feed),
        )
        if not self.delete_when:
            return edit
        return deleted_keys.split(self.batch, edit, change.added, F.expr(feed.is_delete))

    def _events_of(self, keys: DataFrame) -> DataFrame:
        """All the live events of some keys."""
        return self._checked(self.query.rows_of_keys(self.batch.few_keys(keys), self.keys))

    def _checked(self, events: DataFrame) -> DataFrame:
        """Raise `StrategyError` for an invalid event. Old events give no warning, as they gave one before."""
        check_events(replace(self.batch, warnings=[]), self._feed(events), events)
        return events

    def _feed(self, events: DataFrame) -> ChangeFeed:
        skipped = [*self.row_keys, *self.sequence_by, *([VALID_TO] if self.history else [])]
        return ChangeFeed(
            keys=self.keys,
            sequence_by=self.sequence_by,
            delete_when=self.delete_when,
            truncate_when=self.truncate_when,
            unchanged=UnchangedValues.find(events.schema, self.unchanged, skipped),
            history=self.history,
            volatile=self.batch.volatile_columns,
        )
