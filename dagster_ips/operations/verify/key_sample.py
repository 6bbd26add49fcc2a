"""Draw keys at random from a few files, and narrow each table to the files that can hold them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from pyspark.sql import DataFrame, functions as F

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.capture.reading import Reader, SourceInput
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.capture import capture_sample
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, ChangeRange
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.key_origins import origins
from dagster_ips.query.read.operators import has_floats
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.sql_form import sql_for
from dagster_ips.query.window_reach import Reach
from dagster_ips.spark import sql
from dagster_ips.spark.keys import KeySet, profile, select_keys
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import is_nested

_FIRST_FILES, _MAX_FILES = 2, 128
"""Keys come from few files, as keys that lie together are cheap to find in the other tables too."""


@dataclass(frozen=True)
class _Trail:
    """A key in one source, as SQL by which files can be skipped."""

    sql: str
    reach: Reach


@dataclass(frozen=True)
class KeySample:
    columns: Sequence[str]
    keys: KeySet
    target: TableState
    trails: Mapping[str, Sequence[_Trail | None]]
    """By source, one for each column."""

    def restrict(self, rows: DataFrame) -> DataFrame:
        """The rows, stored or expected, that have one of the keys."""
        return self.keys.restrict(safe_to_filter(rows), self.target, sql.quoted(self.columns))[0]

    def slice(self, source: SourceInput) -> DataFrame:
        """At least the source rows from which the keys' output comes."""
        trails = self.trails[source.name]
        ranges = tuple(map(_widened, self.keys.ranges, self.keys.types, trails))
        texts = [trail.sql if trail else None for trail in trails]
        return source.new.where(replace(self.keys, ranges=ranges).filter_for(source.table, texts).where)


def draw(
    inputs: Inputs, queries: QueryReader, stored: DataFrame, size: int, seed: int, ignored: Sequence[str]
) -> KeySample:
    """Half the keys come from the sources, where lineage allows, so that a missing key can be drawn too."""
    target, reader, chance = inputs.plan.target, inputs.reader, Random(seed)
    assert target
    columns = _key_columns(inputs, queries, stored, ignored)
    trails = {
        source.name: [_trail(queries, source.name, name) for name in columns] for source in inputs.sources
    }
    traced = [source for source in inputs.sources if all(trails[source.name])]
    share = size // 2 // len(traced) if traced else 0
    types = [f.dataType for f in stored.selectExpr(*sql.quoted(columns)).schema.fields]
    drawn = [
        _from_files(reader, target, target.head, sql.quoted(columns), size - share * len(traced), chance)
    ]
    for source in traced if share else ():
        pairs = zip(trails[source.name], types, strict=True)
        texts = [f"CAST({trail.sql} AS {sql.type_ddl(kind)})" for trail, kind in pairs if trail]
        drawn.append(_from_files(reader, source.table, source.span.to_snapshot, texts, share, chance))
    keys = profile(materialize(union(drawn).distinct()), inputs.env.tuning, is_small=True)
    return KeySample(columns, keys, target, trails)


def _key_columns(
    inputs: Inputs, queries: QueryReader, stored: DataFrame, ignored: Sequence[str]
) -> list[str]:
    """The strategy's. Otherwise the first column that comes straight from a source, and the partition's."""
    definition, target = inputs.plan.definition, inputs.plan.target
    assert target
    strategy = definition.strategy
    if declared := list(getattr(strategy, "keys", ())) or [*filter(None, [strategy.range_column])]:
        return declared
    output = queries.now.columns if isinstance(queries.now, ParsedQuery) else None
    usable = [
        field.name
        for field in stored.schema.fields
        if field.name not in ignored and (output is None or field.name.lower() in output)
        if not (is_nested(field.dataType) or has_floats(field.dataType))
    ]
    if not usable:
        raise IPSError(
            f"{target.name}: it has no column that can be a key, to draw a sample by. Verify it whole."
        )
    traced = [name for name in usable if any(_trail(queries, source, name) for source in definition.sources)]
    in_spec = {part["source-id"] for part in target.spec}
    partitioned = [
        name for name in traced if target.fields[schema.find(target.fields, name) or ()].id in in_spec
    ]
    return list(dict.fromkeys([(traced or usable)[0], *partitioned]))


def _trail(queries: QueryReader, source: str, column: str) -> _Trail | None:
    query = queries.now
    if not isinstance(query, ParsedQuery) or column.lower() not in query.columns:
        return None
    found = list(origins(query.root, query.columns[column.lower()], [source]))
    forms = {sql_for(each.scan, each.expression) if each.expression else (None, False) for each in found}
    reaches = [each.reach for each in found]
    if len(forms) != 1 or not all(reach.is_exact for reach in reaches):
        return None
    ((text, can_skip_files),) = forms
    widest = Reach(max(reach.before for reach in reaches), max(reach.after for reach in reaches))
    return (
        _Trail(text, widest)
        if text and can_skip_files and math.inf not in (widest.before, widest.after)
        else None
    )


def _widened(values: ChangeRange, kind: str, trail: _Trail | None) -> ChangeRange:
    if trail is None or not trail.reach:
        return values
    # A frame that counts seconds reaches a little further, and so does one across a change of the clocks.
    unit, slack = MICROS_PER_DAY if kind == "date" else 1, MICROS_PER_DAY if kind in TEMPORAL else 0
    before, after = (math.ceil((end + slack) / unit) for end in (trail.reach.before, trail.reach.after))
    spans = (
        (None if a is None else a - before, None if b is None else b + after) for a, b in values.intervals
    )
    return ChangeRange(tuple(spans), values.has_nulls)


def _from_files(
    reader: Reader, table: TableState, snapshot: int | None, keys: Sequence[str], size: int, chance: Random
) -> DataFrame:
    manifests, files, salt = Manifests(table), _FIRST_FILES, chance.getrandbits(31)
    while True:
        chosen = reader.read_files(capture_sample(manifests, snapshot, files, chance), f"sample_{table.name}")
        found = select_keys(chosen, keys).distinct()
        found = materialize(found.orderBy(F.xxhash64(F.lit(salt), *found.columns)).limit(size))
        if found.count() >= size or files >= min(table.total(snapshot, "total-data-files"), _MAX_FILES):
            return found
        files *= 4
