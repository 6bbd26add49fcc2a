"""The column ranges of a change, and how much of a table a filter reads, from metadata alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pyiceberg.manifest import DataFile, ManifestFile

from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.bounds import TEMPORAL, Bounds, file_range, manifest_range, partition_range
from dagster_ips.iceberg.capture import ChangeSet, FileSet, capture
from dagster_ips.iceberg.history import segments
from dagster_ips.iceberg.manifests import DATA, DELETES, Entry, Manifests, live_files, live_rows
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, map_bounds, to_python, union
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState

_UNORDERED_TYPES = ("struct", "list", "map", "variant")
_MAX_INTERVALS = 1000
# Above these limits an estimate uses only the manifest list. Decoding 1,000 entries takes about 50 ms.
_MAX_FILES_TO_DECODE = 5000
_MAX_MANIFESTS_TO_OPEN = 100


@dataclass(frozen=True)
class Volume:
    """Data files, and the rows in them before any delete file applies."""

    files: int = 0
    rows: int = 0

    def __add__(self, other: Volume) -> Volume:
        return Volume(self.files + other.files, self.rows + other.rows)


def range_fields(table: TableState, names: Iterable[str]) -> dict[str, Field]:
    """Resolve column names to fields, and validate that each can have a range."""
    fields = {}
    for name in names:
        path = schema.find(table.fields, name)
        if path is None:
            raise IPSError(
                f"{table.name}: there is no column {name!r}. Use one of {schema.columns(table.fields)}."
            )
        parent_types = [table.fields[path[:depth]].type for depth in range(1, len(path))]
        if table.fields[path].type in _UNORDERED_TYPES or any(each != "struct" for each in parent_types):
            raise IPSError(
                f"{table.name}: column {name!r} is a {table.fields[path].type}, or is nested in a list or "
                "map, and so has no range. Use a column of a primitive type."
            )
        fields[name] = table.fields[path]
    return fields


def time_and_partition_columns(table: TableState, event_time: str | None) -> list[str]:
    partitioned = {
        part["source-id"] for part in table.spec if not part["transform"].startswith(("void", "bucket"))
    }
    return [name for name, field in _ordered(table).items() if field.id in partitioned or name == event_time]


def default_range_columns(table: TableState, event_time: str | None) -> list[str]:
    """The event time and partition columns. Failing those, the first time, integer or other column."""
    plain = _ordered(table)
    times, numbers = (
        [name for name in plain if plain[name].type in types] for types in (TEMPORAL, ("int", "long"))
    )
    return time_and_partition_columns(table, event_time) or [*times, *numbers, *plain][:1]


def _ordered(table: TableState) -> dict[str, Field]:
    """The top-level columns whose values have an order."""
    return {
        path[0]: field
        for path, field in table.fields.items()
        if len(path) == 1 and field.type not in _UNORDERED_TYPES
    }


def stored_ranges(
    manifests: Manifests, sides: Sequence[FileSet], fields: Iterable[Field], *, from_partitions: bool = True
) -> Bounds:
    """The range of each field over these files, in Iceberg's own units."""
    found: dict[Field, list[ChangeRange]] = {field: [] for field in fields}
    for spec_id, file in _files(manifests, sides) if found else ():
        for field, ranges in found.items():
            ranges.append(file_range(manifests.table, spec_id if from_partitions else None, file, field))
            if len(ranges) > 4 * _MAX_INTERVALS:
                ranges[:] = [union(ranges).at_most(_MAX_INTERVALS)]
    return {field: union(ranges).at_most(_MAX_INTERVALS) for field, ranges in found.items()}


def _files(manifests: Manifests, sides: Sequence[FileSet]) -> Iterator[tuple[int, DataFile]]:
    for entry in {entry.path: entry for side in sides for entry in side.data}.values():
        yield entry.manifest.partition_spec_id, entry.decode()
    yield from manifests.stream([manifest for side in sides for manifest in side.data_manifests])


def change_ranges(change: ChangeSet, names: Iterable[str]) -> dict[str, ChangeRange]:
    fields = range_fields(change.source, names)
    return _to_python_ranges(fields, stored_ranges(change.manifests, change.sides, fields.values()))


def changed_partitions(change: ChangeSet, field: Field) -> list[ChangeRange] | None:
    """A column's range in each partition that has a changed row, or `None` if metadata cannot tell.

    Metadata cannot tell if files were rewritten or have equality deletes, because every row may be unchanged.
    """
    sides = change.sides
    if change.has_copied_rows or sum(side.files for side in sides) > _MAX_FILES_TO_DECODE:
        return None
    if any(delete.is_equality_delete for side in sides for delete in side.deletes):
        return None
    entries = (e for side in sides for e in (*side.data, *change.manifests.entries(side.data_manifests)))
    return [_partition_range(change.source, e, field) for e in {e.scope: e for e in entries}.values()]


def cheap_ranges(change: ChangeSet, names: Iterable[str]) -> dict[str, ChangeRange]:
    """`change_ranges`, or wider ones from the manifest list if the change has too many files to decode."""
    if sum(side.files for side in change.sides) <= _MAX_FILES_TO_DECODE:
        return change_ranges(change, names)
    listed = (m for side in change.sides for m in (*side.data_manifests, *(e.manifest for e in side.data)))
    manifests = list({manifest.manifest_path: manifest for manifest in listed}.values())
    return _manifest_ranges(change.source, manifests, range_fields(change.source, names))


def _manifest_ranges(
    table: TableState, manifests: Sequence[ManifestFile], fields: Mapping[str, Field]
) -> dict[str, ChangeRange]:
    coarse = {f: union(manifest_range(table, m, f) for m in manifests) for f in fields.values()}
    return _to_python_ranges(fields, coarse)


def estimate_ranges(
    table: TableState, start: int | None, end: int | None, names: Iterable[str]
) -> dict[str, ChangeRange]:
    """Ranges at a bounded cost, however large the backlog. They may be wider than `change_ranges`."""
    fields = range_fields(table, names)
    if not fields:
        return {}
    manifests = Manifests(table)
    old, new = manifests.of(start, DATA), manifests.of(end, DATA)
    both = list({**old, **new}.values())
    has_new_deletes = manifests.of(start, DELETES).keys() != manifests.of(end, DELETES).keys()
    differing = [m for m in both if has_new_deletes or (m.manifest_path in old) != (m.manifest_path in new)]
    if _is_cheap_to_decode(differing) and len(segments(table, start, end)) <= 5:
        return change_ranges(capture(manifests, start, end), names)
    return _manifest_ranges(table, differing, fields)


def _is_cheap_to_decode(manifests: Sequence[ManifestFile]) -> bool:
    return (
        len(manifests) <= _MAX_MANIFESTS_TO_OPEN and sum(map(live_files, manifests)) <= _MAX_FILES_TO_DECODE
    )


def _to_python_ranges(fields: Mapping[str, Field], stored: Bounds) -> dict[str, ChangeRange]:
    ranges = {}
    for name, field in fields.items():
        convert = partial(to_python, type_name=field.type)
        ranges[name] = map_bounds(stored[field], convert, convert)
    return ranges


def partition_extent(manifests: Manifests, snapshot: int | None, field: Field) -> ChangeRange:
    """A range that covers a column's values in a snapshot, from the manifest list alone."""
    return union(manifest_range(manifests.table, m, field) for m in manifests.of(snapshot, DATA).values())


def file_extent(manifests: Manifests, snapshot: int | None, field: Field, bounds: Bounds) -> ChangeRange:
    """A range that covers a column's values in the rows that match a filter."""
    files = _matching_files(manifests, _matching_manifests(manifests, snapshot, bounds), bounds)
    if files is None:
        return UNBOUNDED
    return union(file_range(manifests.table, spec_id, file, field) for spec_id, file in files)


def volume(manifests: Manifests, snapshot: int | None, bounds: Bounds | None = None) -> Volume:
    """The files of a snapshot that Iceberg's statistics cannot rule out under a filter."""
    bounds = {field: wanted for field, wanted in (bounds or {}).items() if wanted != UNBOUNDED}
    candidates = _matching_manifests(manifests, snapshot, bounds)
    files = _matching_files(manifests, candidates, bounds) if bounds else None
    if files is None:
        return Volume(sum(map(live_files, candidates)), sum(map(live_rows, candidates)))
    return Volume(len(files), sum(file.record_count for _, file in files))


def _matching_manifests(manifests: Manifests, snapshot: int | None, bounds: Bounds) -> list[ManifestFile]:
    return [
        manifest
        for manifest in manifests.of(snapshot, DATA).values()
        if all(wanted.overlaps(manifest_range(manifests.table, manifest, f)) for f, wanted in bounds.items())
    ]


def _matching_files(
    manifests: Manifests, candidates: Sequence[ManifestFile], bounds: Bounds
) -> list[tuple[int, DataFile]] | None:
    """The spec id and file of each match, or `None` if there are too many files to decode."""
    if not _is_cheap_to_decode(candidates):
        return None
    table, entries = manifests.table, manifests.entries(candidates)
    # Filter by partition first: a merged manifest lists many old partitions, whose entries need no decoding.
    partitions = {
        scope
        for scope, entry in {entry.scope: entry for entry in entries}.items()
        if all(wanted.overlaps(_partition_range(table, entry, f)) for f, wanted in bounds.items())
    }
    files = ((e.manifest.partition_spec_id, e.decode()) for e in entries if e.scope in partitions)
    return [
        (spec_id, file)
        for spec_id, file in files
        if all(wanted.overlaps(file_range(table, spec_id, file, f)) for f, wanted in bounds.items())
    ]


def _partition_range(table: TableState, entry: Entry, field: Field) -> ChangeRange:
    return partition_range(table, entry.manifest.partition_spec_id, entry.partition, field)
