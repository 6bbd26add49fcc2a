"""Declare that the function gives a feed of inserts, updates and deletes, which may arrive in any order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from pyspark.sql import DataFrame, functions as F, types as T

from dagster_ips.arguments import validate
from dagster_ips.engine.batch import Batch
from dagster_ips.engine.columns import require_columns, store_names
from dagster_ips.engine.inputs.base import QueryInput
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.writers.base import Writer
from dagster_ips.engine.writers.feed import deleted_keys
from dagster_ips.engine.writers.feed.versions import with_validity
from dagster_ips.engine.writers.feed.writer import FeedWriter
from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.spark import session


@dataclass(frozen=True)
class ApplyChanges(Strategy):
    """For a change feed, as from Debezium or DMS. The function gives one row for each event.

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

    def __post_init__(self) -> None:
        store_names(self, "keys")
        store_names(self, "sequence_by")
        for name, example in (("delete_when", "op = 'd'"), ("truncate_when", "op = 't'")):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _require_sql(name, given, example))
        self._store_unchanged()
        validate("ApplyChanges", ApplyChanges, history=self.history)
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
    def state_role(self) -> str | None:
        return deleted_keys.ROLE if self.delete_when or self.truncate_when or self.unchanged else None

    @property
    def _by_column(self) -> Mapping[str, str]:
        return self.unchanged if isinstance(self.unchanged, Mapping) else {}

    @property
    def conditions(self) -> dict[str, str]:
        """All the SQL conditions, by the names that messages give them."""
        given = {"delete_when": self.delete_when, "truncate_when": self.truncate_when}
        given |= {f"unchanged[{name!r}]": test for name, test in self._by_column.items()}
        return {name: test for name, test in given.items() if test}

    def with_own_columns(self, table: str, output: DataFrame) -> DataFrame:
        if not self.history:
            return output
        require_columns(table, output, self.sequence_by, "sequence_by column")
        return with_validity(table, output, self.sequence_by)

    def check(self, table: str, output: DataFrame) -> None:
        require_columns(table, output, self.keys, "key")
        require_columns(table, output, self.sequence_by, "sequence_by column")
        if missing := [
            name for name in self._by_column if name.lower() not in map(str.lower, output.columns)
        ]:
            raise StrategyError(
                f"{table}: unchanged names {missing}, which is not among the function's columns "
                f"{output.columns}. Return it, or correct the strategy."
            )
        for name, condition in self.conditions.items():
            if cause := _why_no_condition(output, condition):
                raise StrategyError(
                    f"{table}: {name} {condition!r} is no condition on the function's columns "
                    f"{output.columns} ({cause}). Return the columns that it needs, or correct it."
                )

    def writer(self, batch: Batch, query: QueryInput) -> Writer:
        return FeedWriter(
            batch,
            query,
            keys=self.keys,
            sequence_by=self.sequence_by,
            delete_when=self.delete_when,
            truncate_when=self.truncate_when,
            unchanged=self.unchanged,
            history=self.history,
        )


def _require_sql(name: str, given: object, example: str) -> str:
    if not isinstance(given, str) or not given.strip():
        raise DefinitionError(f'ApplyChanges: {name} is {given!r}. Give SQL, such as "{example}".')
    return given.strip()


def _why_no_condition(output: DataFrame, condition: str) -> str | None:
    try:
        data_type = output.select(F.expr(condition)).schema[0].dataType
        if not isinstance(data_type, T.BooleanType):
            return f"it gives a {data_type.simpleString()}"
        output.where(condition).schema  # noqa: B018  A window or an aggregate fails only in a filter.
    except Exception as error:
        if not session.is_from_spark(error):
            raise
        return session.explain(error)
    return None
