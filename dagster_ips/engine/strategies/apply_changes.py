"""Apply a feed of inserts, updates and deletes, in whatever order it arrives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import ClassVar

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.engine.batch import Batch, Input, MappedSource
from dagster_ips.engine.changed_lookups import with_stored_keys
from dagster_ips.engine.inputs.function_input import changed_outputs, recompute
from dagster_ips.engine.strategies.base import MERGE_ON_READ, Strategy
from dagster_ips.engine.strategies.columns import require_columns, store_names
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.engine.writers.feed import deleted_keys
from dagster_ips.engine.writers.feed.change_feed import ChangeFeed
from dagster_ips.engine.writers.feed.checks import check_events, warn_of_ties, warn_of_unresolved
from dagster_ips.engine.writers.feed.replay import replay
from dagster_ips.engine.writers.feed.unchanged_values import UnchangedValues
from dagster_ips.engine.writers.feed.versions import VALID_FROM, VALID_TO, with_validity
from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.query.findings import Findings
from dagster_ips.query.plan.lineage import below
from dagster_ips.query.query import Scope
from dagster_ips.query.read.operators import Aggregate, Grouped
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.read.volatility import has_volatile_rows
from dagster_ips.query.row_independence import combining_operators, needs_other_rows
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import session
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize


@dataclass(frozen=True)
class ApplyChanges(Strategy):
    """For a change feed, as from Debezium or DMS. The function maps each event on its own.

    The target holds each key's latest row, and no row for a deleted key. Deletes are remembered in a state
    table, so a late update revives no key, even with `Source(deletes="ignore")` once the feed drops them.

    Args:
        keys: Columns of the function's output that name a row. NULL equals NULL, but only a truncate
            may have NULL in all of them.
        sequence_by: A column or a list that orders a key's events. NULL comes first, and ties go by row
            content. Either gives a warning.
        delete_when: A SQL condition on the function's output that marks an event as a delete.
        truncate_when: A SQL condition that marks an event as a truncate, which deletes every key as of its
            place in the sequence.
        unchanged: The placeholder that an update has in place of a value that did not change, such as
            Debezium's `"__debezium_unavailable_value"`. Or, by column, a SQL condition that says so, such
            as `{"city": "city IS NULL"}`. The row then keeps the value of the key's previous event.
        history: Keep every version of a row, as a type 2 dimension. The target gains `valid_from` and
            `valid_to`, in the type of `sequence_by`. `valid_to` is exclusive, and NULL for a current row.

    Raises:
        DefinitionError: If `keys` or `sequence_by` is empty, or another argument has the wrong type.
        StrategyError: In a run, if the output lacks one of these columns, or a condition does not fit
            it. Also for an event with no key, or with Debezium's placeholder if `unchanged` does not cover
            that.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.active_accounts",
            sources={"plays": ips.Source(ips.iceberg_source("raw.plays"), deletes="ignore")},
            strategy=ips.ApplyChanges(["account"], sequence_by="day", delete_when="seconds = 0"),
        )
        def active_accounts(plays: DataFrame) -> DataFrame:
            return plays.select("account", "day", "seconds")
        ```
    """

    keys: Sequence[str]
    _: KW_ONLY
    sequence_by: str | Sequence[str]
    delete_when: str | None = None
    truncate_when: str | None = None
    unchanged: str | Mapping[str, str] | None = None
    history: bool = False

    takes_one_source: ClassVar[bool] = True
    table_properties: ClassVar[Mapping[str, str]] = MERGE_ON_READ

    def __post_init__(self) -> None:
        store_names(self, "keys")
        store_names(self, "sequence_by")
        for name, example in (("delete_when", "op = 'd'"), ("truncate_when", "op = 't'")):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _require_sql(name, given, example))
        self._store_unchanged()
        if not isinstance(self.history, bool):
            raise DefinitionError(f"ApplyChanges: history is {self.history!r}. Give True or False.")
        if both := sorted({*map(str.lower, self.keys)} & {*map(str.lower, self.sequence_by)}):
            raise DefinitionError(
                f"ApplyChanges: {both} is in keys, so in sequence_by it orders nothing. Remove it there."
            )

    def _store_unchanged(self) -> None:
        given = self.unchanged
        if given is None or (isinstance(given, str) and given):
            return
        if not (isinstance(given, Mapping) and given and all(isinstance(name, str) for name in given)):
            raise DefinitionError(
                f"ApplyChanges: unchanged is {given!r}. Give a placeholder, or SQL conditions by column, "
                'such as {"city": "city IS NULL"}.'
            )
        if needed := sorted({*map(str.lower, given)} & {*map(str.lower, (*self.keys, *self.sequence_by))}):
            raise DefinitionError(
                f"ApplyChanges: {needed} is in unchanged, but every event needs its own keys and sequence. "
                "Remove it there."
            )
        tests = {
            name: _require_sql(f"unchanged[{name!r}]", given[name], f"{name} IS NULL")
            for name in sorted(given)
        }
        object.__setattr__(self, "unchanged", tests)

    @property
    def row_keys(self) -> Sequence[str]:
        return [*self.keys, VALID_FROM] if self.history else self.keys

    @property
    def state_role(self) -> str | None:
        """One name, whatever else the table holds, so that it is kept when an argument is added."""
        return "deletes" if self.delete_when or self.truncate_when or self.unchanged else None

    @property
    def breaks_ties(self) -> bool:
        return True

    @property
    def _needs_every_event(self) -> bool:
        """Whether events other than each key's latest can decide the target's rows."""
        return bool(self.history or self.truncate_when or self.unchanged)

    @property
    def _by_column(self) -> Mapping[str, str]:
        return self.unchanged if isinstance(self.unchanged, Mapping) else {}

    @property
    def _conditions(self) -> dict[str, str]:
        """All the SQL conditions, by the names that messages give them."""
        given = {"delete_when": self.delete_when, "truncate_when": self.truncate_when}
        given |= {f"unchanged[{name!r}]": test for name, test in self._by_column.items()}
        return {name: test for name, test in given.items() if test}

    def _feed(self, output: DataFrame) -> ChangeFeed:
        skipped = [*self.row_keys, *self.sequence_by, *([VALID_TO] if self.history else [])]
        return ChangeFeed(
            keys=self.keys,
            sequence_by=self.sequence_by,
            delete_when=self.delete_when,
            truncate_when=self.truncate_when,
            unchanged=UnchangedValues.find(output.schema, self.unchanged, skipped),
            history=self.history,
            volatile=self.volatile_columns,
        )

    def with_own_columns(self, table: str, output: DataFrame) -> DataFrame:
        if not self.history:
            return output
        require_columns(table, output, self.sequence_by, "sequence_by column")
        return with_validity(table, output, self.sequence_by)

    def check(self, table: str, sources: Sequence[Input], output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")
        require_columns(table, output, self.sequence_by, "sequence_by column")
        if missing := [
            name for name in self._by_column if name.lower() not in map(str.lower, output.columns)
        ]:
            raise StrategyError(
                f"{table}: unchanged names {missing}, which is not among the function's columns "
                f"{output.columns}. Return it, or correct the strategy."
            )
        for name, condition in self._conditions.items():
            if cause := _why_no_condition(output, condition):
                raise StrategyError(
                    f"{table}: {name} {condition!r} is no condition on the function's columns "
                    f"{output.columns} ({cause}). Return the columns that it needs, or correct it."
                )

    def check_events(self, batch: Batch, events: DataFrame) -> None:
        """Raise `StrategyError` for an event with no key, or with a placeholder that nothing replaces."""
        check_events(replace(batch, warnings=[]), self._feed(events), events)

    def judge(self, query: ParsedQuery, sources: Sequence[MappedSource]) -> Findings:
        found = MergeRows(self.keys, latest_by=self.sequence_by).judge(query, sources)
        for name, condition in self._conditions.items():
            if has_volatile_rows(query.then(partial(_where, condition)).root):
                found.misfits.append(f"{name} depends on time or chance")
        event = [query.columns[name.lower()] for name in (*self.keys, *self.sequence_by)]
        names = [source.name for source in sources]
        for node in combining_operators(query.root, names) if self._needs_every_event else ():
            # The query may drop only the repeats of an event.
            groups = {key.id for key in node.keys[0]} if isinstance(node, Grouped) else set()
            origins = (below(query.root, node, column) for column in event)
            is_distinct = isinstance(node, Aggregate) and not node.measures
            if not (is_distinct or all(origin and origin.references <= groups for origin in origins)):
                found.misfits.append(needs_other_rows(node))
        return found

    def as_query(self, output: DataFrame) -> DataFrame:
        return self._feed(output).all_rows(output)

    def finish(self, batch: Batch, output: DataFrame) -> DataFrame:
        self.check_events(batch, output)
        return self.as_query(output)

    def full_refresh(self, batch: Batch) -> Edit:
        events = materialize(batch.query({source.name: source.new for source in batch.sources}, Scope.WHOLE))
        feed = self._feed(events)
        truncates = feed.truncates(events) if check_events(batch, feed, events).truncates else None
        warn_of_ties(batch, feed, events, truncates)
        rows = warn_of_unresolved(batch, feed, feed.rows(events, truncates))
        state = None
        if self.state_role:
            state = Edit(add=feed.state(events, truncates, batch.tuning), replaces_all=True)
        return Edit(add=rows, is_materialized=False, replaces_all=True, state=state)

    def increment(self, batch: Batch) -> Edit:
        if (change := changed_outputs(batch)) is None:
            return Edit()
        feed = self._feed(change.added)
        removed = change.removed if self.truncate_when else None
        # After a lookup has changed, the function may no longer show which events were truncates.
        if removed is not None and (batch.has_changed_lookup or not feed.truncates(removed).isEmpty()):
            text = f"a truncate may be among the events that were removed from {batch.sources[0].table.name}"
            raise NeedsFallback(
                Cause.LOOKUP_CHANGED if batch.has_changed_lookup else Cause.ROWS_REMOVED, text
            )
        change = with_stored_keys(batch, change, self.keys).map(materialize)
        counts = check_events(batch, feed, change.added)
        if self._needs_every_event:
            return replay(batch, feed, change, counts)
        return self._merge_latest(batch, feed, change)

    def _merge_latest(self, batch: Batch, feed: ChangeFeed, change: Delta) -> Edit:
        """Cheaper than a replay, as it reads only the keys and the sequence of the stored rows."""

        def read_again(keys: DataFrame) -> DataFrame:
            events = materialize(recompute(batch, keys, self.keys))
            self.check_events(batch, events)
            return events

        merge_rows = MergeRows(self.keys, latest_by=self.sequence_by)
        edit = merge_rows.with_volatile_columns(self.volatile_columns).merge(
            deleted_keys.with_deleted_keys(batch),
            change,
            read_again,
            is_materialized=True,
            inspect=partial(warn_of_ties, batch, feed),
        )
        if not self.delete_when:
            return edit
        return deleted_keys.split(batch, edit, change.added, F.expr(feed.is_delete))


def _require_sql(name: str, given: object, example: str) -> str:
    if not isinstance(given, str) or not given.strip():
        raise DefinitionError(f'ApplyChanges: {name} is {given!r}. Give SQL, such as "{example}".')
    return given.strip()


def _where(condition: str, rows: DataFrame) -> DataFrame:
    return rows.where(condition)


def _why_no_condition(output: DataFrame, condition: str) -> str | None:
    try:
        kind = output.select(F.expr(condition)).schema[0].dataType
        if not isinstance(kind, T.BooleanType):
            return f"it gives a {kind.simpleString()}"
        output.where(condition).schema  # noqa: B018  A window or an aggregate fails only in a filter.
    except Exception as error:
        if not session.is_from_spark(error):
            raise
        return session.explain(error)
    return None
