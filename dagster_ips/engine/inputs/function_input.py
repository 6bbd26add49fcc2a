"""Get the query's rows by calling the user's function on slices of its sources.

This works for any function and over Spark Connect. But a slice gives right rows only if the declared strategy
fits the function, and nothing here can check that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions as F

from dagster_ips.engine.batch import Batch, BatchSource
from dagster_ips.engine.columns import expression_for, mapping_for, required_expression, show_keys
from dagster_ips.engine.grains import Grains, collect_grains, widened
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg import ranges
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange
from dagster_ips.query.calls import Scope
from dagster_ips.reasons import Cause, NeedsFallback
from dagster_ips.spark import sql
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.keys import KeySet, key_names, select_keys
from dagster_ips.spark.pruning import bare_name, base_column, filter_for
from dagster_ips.spark.pushdown_barrier import without_pushdown
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.time_zone import is_utc
from dagster_ips.spark.types import iceberg_type, type_of

_KEY = "_ips_key"


@dataclass(frozen=True)
class FunctionInput:
    """A `QueryInput` that trusts the declared strategy."""

    batch: Batch
    call: Callable[[Mapping[str, DataFrame], Scope], DataFrame]
    """Calls the function on slices, by source. A source with no slice gets its added rows."""
    sources_have_keys: bool
    """Whether the strategy declares that each source has the key columns, by name or by a mapping."""

    def all_rows(self) -> DataFrame:
        return self.call({source.name: source.new for source in self.batch.sources}, Scope.WHOLE)

    def change(self, keys: Sequence[str] = (), *, is_net: bool = True) -> Delta | None:
        (source,) = self.batch.sources
        if not (is_net or self.batch.has_changed_lookup):
            return source.unnetted_change.map(lambda rows: self.call({source.name: rows}, Scope.CHANGE))
        removed = source.change.removed
        if removed is None or removed.isEmpty():
            if not source.is_append_only and source.change.added.isEmpty():
                return None
            return Delta(self.call({}, Scope.CHANGE))
        added = self.call({}, Scope.CHANGE)
        if self.batch.has_changed_lookup:
            return Delta(added, _with_keys_alone(source, removed, keys, like=added))
        return Delta(added, self.call({source.name: removed}, Scope.CHANGE))

    def changed_keys(self, columns: Sequence[str]) -> DataFrame | None:
        found = [
            self._changed_keys_of(source, columns) for source in self.batch.sources if source.changed_size
        ]
        return union(found) if found else None

    def _changed_keys_of(self, source: BatchSource, columns: Sequence[str]) -> DataFrame:
        """Netting rewritten files shuffles every row. Where keys are few, a checksum for each spares that."""
        expressions, tuning = [required_expression(source, name) for name in columns], self.batch.tuning

        def keys_of(change: Delta) -> DataFrame:
            return union(select_keys(rows, expressions) for rows in change.sides)

        files = None if self.batch.is_small else source.rewritten_files
        if files is None:
            return keys_of(source.unnetted_change)
        some_keys = select_keys(files.added, expressions).limit(tuning.small_batch_rows).distinct()
        if not 0 < some_keys.count() <= tuning.max_literal_keys:
            return keys_of(source.unnetted_change)
        key = sql.struct(expressions)
        sums = materialize(files.checksums(key))
        differing, alike = (
            sums.where(test).select(F.col("g").alias(_KEY)) for test in ("differs", "NOT differs")
        )
        certain = differing.select(f"{_KEY}.*").toDF(*key_names(len(expressions)))
        if alike.isEmpty():
            return certain
        rest = files.map(lambda rows: rows.join(alike, F.expr(f"{key} <=> {_KEY}"), "left_semi"))
        return certain.unionByName(keys_of(rest.net()))

    def rows_of_keys(self, keys: KeySet, columns: Sequence[str]) -> DataFrame:
        if not self.sources_have_keys:
            return materialize(self._filtered_output(keys, columns))
        slices = {}
        for source in self.batch.sources:
            expressions = [required_expression(source, name) for name in columns]
            slices[source.name], scan = keys.restrict(source.new, source.table, expressions)
            source.note_scan(scan.bounds)
        output, quoted = materialize(self.call(slices, Scope.CHANGE)), sql.quoted(columns)
        if stray := show_keys(select_keys(keys.anti_join(output, quoted), quoted), columns):
            raise StrategyError(
                f"{self.batch.table}: the function returned keys that it was not given, such as {stray}. "
                "Under RecomputeKeys it must keep the keys of its input. If it computes a key, give the "
                "expression in Source(columns=)."
            )
        return output

    def _filtered_output(self, keys: KeySet, columns: Sequence[str]) -> DataFrame:
        """Filter the output and not the source, so that a source column with a key's name does no harm.

        Spark pushes the filter down wherever the function passes the key through.
        """
        (source,) = self.batch.sources
        source.note_scan(keys.filter_for(source.table, [expression_for(source, c) for c in columns]).bounds)
        mapped = keys.filter_for(source.table, [mapping_for(source.columns, c) for c in columns])
        output = self.call({source.name: source.new.where(mapped.where)}, Scope.WHOLE)
        return keys.restrict(output, source.table, sql.quoted(columns))[0]

    def range_type(self, grains: Grains) -> str:
        return _range_expression(self.batch.sources[0], grains)[1]

    def changed_grains(self, grains: Grains) -> ChangeRange:
        sources = (source for source in self.batch.sources if source.changed_size)
        changed = ranges.union(self._changed_grains_of(source, grains) for source in sources)
        preceding, following = self._margins(grains)
        affected = widened(changed, following, preceding)
        return _with_null_grain(affected) if preceding is None and not changed.is_empty else affected

    def _changed_grains_of(self, source: BatchSource, grains: Grains) -> ChangeRange:
        """From metadata, if each changed partition lies in one grain. Otherwise from the changed rows."""
        expression, type_name = _range_expression(source, grains)
        path = base_column(source.table.fields, expression[1:-1]) if bare_name(expression) else None
        if path and (partitions := source.changed_partitions(source.table.fields[path])) is not None:
            spans = [span for values in partitions for span in values.intervals]
            if all(
                a is not None and grains.index_of(a, type_name) == grains.index_of(b, type_name)
                for a, b in spans
            ):
                return grains.covering(type_name, ranges.union(partitions))
        index = f"{grains.index(expression, type_name)} AS g"
        indexes = union(rows.selectExpr(index) for rows in source.unnetted_change.sides)
        return collect_grains(indexes, self.batch.tuning.max_grains)

    def rows_of_grains(self, grains: Grains, wanted: ChangeRange, *, is_backfill: bool = False) -> DataFrame:
        needed, slices = widened(wanted, *self._margins(grains)), {}
        if grains.preceding is None:
            needed = _with_null_grain(needed)
        for source in self.batch.sources:
            expression, type_name = _range_expression(source, grains)
            values = grains.values(type_name, needed)
            scan = filter_for(source.new.sparkSession, source.table, expression[1:-1], type_name, values)
            source.note_scan(scan.bounds)
            slices[source.name] = source.new.where(scan.where).where(
                grains.condition(expression, type_name, needed)
            )
        output = without_pushdown(self.call(slices, Scope.WHOLE if is_backfill else Scope.CHANGE))
        return output.where(grains.condition_on(output, wanted))

    def _margins(self, grains: Grains) -> tuple[int | None, int]:
        """(preceding, following) in grains of UTC. The next local day or month may be two of those away."""
        spark = self.batch.sources[0].new.sparkSession
        extra = 1 if self.range_type(grains) == "timestamptz" and not is_utc(spark) else 0
        return grains.preceding and grains.preceding + extra, grains.following and grains.following + extra


def _with_null_grain(grains: ChangeRange) -> ChangeRange:
    """A running total may sort NULL first or last, so NULL can come before and after any grain."""
    return UNBOUNDED if grains.has_nulls else grains | ChangeRange(has_nulls=True)


def _range_expression(source: BatchSource, grains: Grains) -> tuple[str, str]:
    """SQL in parentheses that computes the range column from a source, and its Iceberg type."""
    expression = f"({required_expression(source, grains.column)})"
    type_name = iceberg_type(type_of(source.new, expression))
    grains.require_type(source.table.name, type_name)
    return expression, type_name


def _with_keys_alone(
    source: BatchSource, removed: DataFrame, keys: Sequence[str], like: DataFrame
) -> DataFrame:
    """The keys under which removed source rows were stored, computed without the lookup that has changed."""
    expressions = {key.lower(): mapping_for(source.columns, key) for key in keys}
    if unknown := [key for key in keys if not expressions[key.lower()]]:
        raise NeedsFallback(
            Cause.LOOKUP_CHANGED,
            f"rows were removed from {source.table.name} after a lookup changed, and the key {unknown[0]} "
            "that they were stored under may have come from that lookup",
        )
    return removed.select(
        *(
            F.expr(expressions.get(field.name.lower()) or "NULL").cast(field.dataType).alias(field.name)
            for field in like.schema.fields
        )
    )
