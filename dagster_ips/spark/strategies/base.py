"""What a strategy is given, and what all strategies share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Protocol

from pyspark.sql import DataFrame

from dagster_ips.errors import DefinitionError, StrategyError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import Bounds
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import netting, sql
from dagster_ips.spark.audits import sample
from dagster_ips.spark.changed_rows import ChangedRows
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.keys import Filter, KeySet, profile, select_keys
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.types import can_be_key, kind_of, type_of

SMALL_BATCH_ROWS = 2000


class NeedsFallback(Exception):
    """The batch cannot be applied incrementally. The message is the reason."""


class Input(Protocol):
    """One source, as one batch sees it."""

    name: str
    table: TableState
    columns: Mapping[str, str]
    ignores_deletes: bool
    changed_size: int
    """The rows in the files that changed."""

    @property
    def changed(self) -> ChangedRows: ...

    @property
    def current(self) -> DataFrame: ...

    def note_scan(self, bounds: Bounds) -> None:
        """Count a read of `current`, under this filter, in the batch's metadata."""


class Work(Protocol):
    """One batch, as a strategy sees it."""

    table: str
    is_partial: bool
    """The target may hold rows that no live source row gives."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def watermarks(self) -> tuple[int | None, int | None]:
        """Before and after the batch."""

    def call(self, slices: Mapping[str, DataFrame]) -> DataFrame:
        """The function's output for these inputs, in the target's types."""

    @property
    def target(self) -> TableState:
        """Like `stored`, available once the function has been called."""

    @property
    def stored(self) -> DataFrame: ...


@dataclass(frozen=True)
class Strategy:
    takes_one_source: ClassVar[bool] = False
    recomputes: ClassVar[bool] = False
    table_properties: ClassVar[Mapping[str, str]] = {}
    """Defaults for a new target."""

    def describe(self) -> str:
        """Stored in cursors: a change in it is a change of definition. Defaults are left out."""
        given = [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default]
        shown = (f"{name}={list(value) if isinstance(value, tuple) else value!r}" for name, value in given)
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def range_column(self) -> str | None:
        return None

    @property
    def needs_watermark(self) -> bool:
        return False

    def check(self, work: Work, output: DataFrame) -> None:
        """Raise if the output or the sources lack what this strategy needs. Comes before any write."""

    def increment(self, work: Work) -> Edit:
        raise NotImplementedError

    def finish(self, work: Work, output: DataFrame) -> DataFrame:
        """What the target holds, given the function's output over the whole sources."""
        return output

    def whole(self, work: Work) -> DataFrame:
        return self.finish(work, work.call({source.name: source.current for source in work.inputs}))

    def within(self, work: Work, expression: str, partitions: Partitions) -> DataFrame:
        """The rows of the whole result in some partitions. Spark pushes the condition into the scans."""
        result = self.whole(work)
        note_partition_scan(work, result, expression, partitions)
        return result.where(partitions.condition(expression, kind_of(type_of(result, expression))))

    @property
    def row_keys(self) -> Sequence[str]:
        """Columns under which the target has one row at most."""
        return ()


MERGE_ON_READ = {"write.merge.mode": "merge-on-read", "write.delete.granularity": "partition"}


def names(
    strategy: Strategy, argument: str, value: str | Iterable[str], *, may_be_empty: bool = False
) -> None:
    """Store an argument as a tuple of distinct column names."""
    given = (value,) if isinstance(value, str) else tuple(value)
    are_names = all(isinstance(name, str) and name.strip() for name in given)
    if not are_names or len(set(given)) < len(given) or not (given or may_be_empty):
        raise DefinitionError(
            f"{type(strategy).__name__}: {argument} is {value!r}. Give one or more column names, each once."
        )
    object.__setattr__(strategy, argument, given)


def quoted(columns: Iterable[str]) -> list[str]:
    return [sql.quote(name) for name in columns]


def require_columns(work: Work, output: DataFrame, columns: Iterable[str], role: str) -> None:
    types = {field.name.lower(): field.dataType for field in output.schema.fields}
    for name in columns:
        if name.lower() not in types:
            raise StrategyError(
                f"{work.table}: the {role} {name!r} is not among the function's columns {output.columns}. "
                "Return it, or correct the strategy."
            )
        if not can_be_key(types[name.lower()]):
            raise StrategyError(
                f"{work.table}: the {role} {name!r} holds a map or a variant, which Spark cannot compare. "
                "Use another column."
            )


def expression_for(source: Input, column: str) -> str | None:
    """How to get a target column from a source."""
    mapped = {name.lower(): expression for name, expression in source.columns.items()}.get(column.lower())
    path = schema.find(source.table.fields, column)
    return mapped or (sql.quote(*path) if path and len(path) == 1 else None)


def required_expression(source: Input, column: str) -> str:
    expression = expression_for(source, column)
    if expression is None:
        raise StrategyError(
            f"{source.table.name}: there is no column {column!r} among "
            f"{schema.columns(source.table.fields)}. Say how to compute it, with "
            f"Source(columns={{{column!r}: '<SQL>'}}), or correct the strategy."
        )
    return expression


def require_alike(work: Work, output: DataFrame, column: str) -> None:
    """A key that changes type on its way through the function would miss its stored rows."""
    kind = kind_of(type_of(output, sql.quote(column)))
    for source in work.inputs:
        given = kind_of(type_of(source.current, required_expression(source, column)))
        if given != kind and not {given, kind} <= {"int", "long"}:
            raise StrategyError(
                f"{work.table}: {column!r} is a {kind} in the output but a {given} in {source.table.name}. "
                f"Say how to compute it, with Source(columns={{{column!r}: '<SQL>'}})."
            )


def profile_keys(work: Work, keys: DataFrame, columns: Sequence[str], tables: Iterable[TableState]) -> KeySet:
    """Partition columns are listed by value, since a range over them would prune little."""
    by_value = {
        path[0].lower()
        for table in tables
        for path, field in table.fields.items()
        if any(part.get("source-id") == field.id and part["transform"] == "identity" for part in table.spec)
    }
    return profile(
        keys,
        exact=[i for i, name in enumerate(columns) if name.lower() in by_value],
        is_small=sum(source.changed_size for source in work.inputs) <= SMALL_BATCH_ROWS,
    )


def stored_filter(work: Work, keys: KeySet, columns: Sequence[str]) -> Filter:
    return keys.filter_for(work.stored, work.target.fields, columns)


def recompute(work: Work, keys: DataFrame, columns: Sequence[str]) -> DataFrame:
    """The function's output for some keys, from its whole source.

    The output is filtered, not the input, so that a source column which only shares a key's name does no
    harm. Spark pushes the filter down wherever the function passes the key through.
    """
    (source,) = work.inputs
    wanted = profile(netting.materialize(keys), is_small=True)
    mapped = {name.lower() for name in source.columns}
    likely = [expression_for(source, name) for name in columns]
    certain = [e if name.lower() in mapped else None for name, e in zip(columns, likely, strict=True)]
    fields = source.table.fields
    source.note_scan(wanted.filter_for(source.current, fields, likely).bounds)
    output = work.call(
        {source.name: source.current.where(wanted.filter_for(source.current, fields, certain).where)}
    )
    passed_through = {(name,): fields[path] for name in columns if (path := schema.find(fields, name))}
    uuids: schema.Fields = {path: field for path, field in passed_through.items() if field.type == "uuid"}
    return wanted.keep(output.where(wanted.filter_for(output, uuids, quoted(columns)).where), quoted(columns))


def note_partition_scan(work: Work, result: DataFrame, expression: str, partitions: Partitions) -> None:
    kind = kind_of(type_of(result, expression))
    values = partitions.values(kind)
    for source in work.inputs:
        mapped = expression_for(source, expression.strip("()`")) or expression[1:-1]
        keys = values and KeySet(result, 0, (kind,), (values,))
        source.note_scan(
            keys.filter_for(source.current, source.table.fields, [mapped]).bounds if keys else {}
        )


def show_keys(keys: DataFrame, columns: Sequence[str]) -> str:
    """A few keys, for a message. `keys` has the columns that `select_keys` gives."""
    few = sample(select_keys(keys, keys.columns[: len(columns)]), 3)
    return ", ".join(str(dict(zip(columns, row.values(), strict=True))) for row in few)
