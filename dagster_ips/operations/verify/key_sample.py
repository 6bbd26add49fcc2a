"""Draw keys at random from a few files, and narrow each table to the files that can hold them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from pyspark.sql import DataFrame, functions as F

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.capture.reading import SourceInput, TableReader
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.engine.grains import widened
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.capture import capture_sample
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.plan.lineage import source_column, window_frames
from dagster_ips.query.read.operators import Frame
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.spark import sql
from dagster_ips.spark.keys import KeySet, profile, select_keys
from dagster_ips.spark.pushdown_barrier import safe_to_filter
from dagster_ips.spark.rows import materialize, union
from dagster_ips.spark.types import has_floats, iceberg_type, is_nested

_FIRST_FILES, _MAX_FILES = 2, 128
"""Keys come from few files, as keys that lie together are cheap to find in the other tables too."""


@dataclass(frozen=True)
class KeySample:
    columns: Sequence[str]
    keys: KeySet
    target: TableState
    source_keys: Mapping[str, Sequence[str | None]]
    """By source, a SQL expression for each key column that lets Iceberg skip files, or `None`."""
    frames: Sequence[Frame]
    """The frames of the query's windows. A window that is ordered by a key also needs neighbouring keys."""

    def restrict(self, rows: DataFrame) -> DataFrame:
        """The rows, stored or expected, that have one of the keys."""
        return self.keys.restrict(safe_to_filter(rows), self.target, sql.quoted(self.columns))[0]

    def slice(self, source: SourceInput) -> DataFrame:
        """A superset of the source rows from which the sampled keys' output is computed."""
        ranges = []
        for type_name, values in zip(self.keys.types, self.keys.ranges, strict=True):
            frames = [frame for frame in self.frames if iceberg_type(frame.order.type) == type_name]
            if frames:
                values = widened(values, sum(f.below for f in frames), sum(f.above for f in frames))
            ranges.append(values)
        keys = replace(self.keys, ranges=tuple(ranges))
        return source.new.where(keys.filter_for(source.table, self.source_keys[source.name]).where)


def draw(
    inputs: Inputs, queries: QueryReader, stored: DataFrame, size: int, seed: int, ignored: Sequence[str]
) -> KeySample:
    """Half the keys come from the sources, where lineage allows, so that a missing key can be drawn too."""
    target, reader, generator = inputs.plan.target, inputs.reader, Random(seed)
    assert target
    columns = _key_columns(inputs, queries, stored, ignored)
    source_keys = {
        source.name: [_source_key(queries, source.name, name) for name in columns]
        for source in inputs.sources
    }
    traced = [source for source in inputs.sources if all(source_keys[source.name])]
    share = size // 2 // len(traced) if traced else 0
    types = [f.dataType for f in stored.selectExpr(*sql.quoted(columns)).schema.fields]
    drawn = [
        _from_files(reader, target, target.head, sql.quoted(columns), size - share * len(traced), generator)
    ]
    for source in traced if share else ():
        pairs = zip(source_keys[source.name], types, strict=True)
        texts = [f"CAST({key} AS {sql.type_ddl(data_type)})" for key, data_type in pairs]
        drawn.append(_from_files(reader, source.table, source.span.to_snapshot, texts, share, generator))
    keys = profile(materialize(union(drawn).distinct()), inputs.env.tuning, is_small=True)
    frames = window_frames(queries.now.root) if isinstance(queries.now, ParsedQuery) else []
    return KeySample(columns, keys, target, source_keys, frames)


def _key_columns(
    inputs: Inputs, queries: QueryReader, stored: DataFrame, ignored: Sequence[str]
) -> list[str]:
    """The columns to sample by: the strategy's keys or range column, if it has any.

    Otherwise they are the first column that comes straight from a source, and the partition column.
    """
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
    traced = [
        name for name in usable if any(_source_key(queries, source, name) for source in definition.sources)
    ]
    in_spec = {part["source-id"] for part in target.spec}
    partitioned = [
        name for name in traced if target.fields[schema.find(target.fields, name) or ()].id in in_spec
    ]
    return list(dict.fromkeys([(traced or usable)[0], *partitioned]))


def _source_key(queries: QueryReader, source: str, column: str) -> str | None:
    """SQL that gives a target column in a source, if every scan of that source can be filtered by it."""
    query = queries.now
    if not isinstance(query, ParsedQuery) or column.lower() not in query.columns:
        return None
    key = query.columns[column.lower()]
    # A frame's reach is in the units of its own order, so it can only widen a key of that type.
    crosses_frames = all(frame.order.type == key.type for frame in window_frames(query.root))
    found = source_column(query.root, key, source, crosses_frames=crosses_frames)
    return found.sql if found else None


def _from_files(
    reader: TableReader,
    table: TableState,
    snapshot: int | None,
    keys: Sequence[str],
    size: int,
    generator: Random,
) -> DataFrame:
    manifests, files, salt = Manifests(table), _FIRST_FILES, generator.getrandbits(31)
    while True:
        chosen = reader.read_files(
            capture_sample(manifests, snapshot, files, generator), f"sample_{table.name}"
        )
        found = select_keys(chosen, keys).distinct()
        found = materialize(found.orderBy(F.xxhash64(F.lit(salt), *found.columns)).limit(size))
        if found.count() >= size or files >= min(table.total(snapshot, "total-data-files"), _MAX_FILES):
            return found
        files *= 4
