"""Find the partitions of a table that are worth compacting, from its newest manifests. Needs no JVM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from pyiceberg.manifest import ManifestFile

from dagster_ips.iceberg.bounds import GRAINS, can_prune, file_range, may_hold_partition
from dagster_ips.iceberg.manifests import DATA, DELETES, Entry, Manifests, live_files
from dagster_ips.iceberg.ranges import UNBOUNDED, ChangeRange, union
from dagster_ips.iceberg.schema import Path
from dagster_ips.iceberg.table import TableState

# A file is merged only with others of its size class, so that a row is rewritten a few times in all.
_SIZE_CLASSES = (256 << 10, 2 << 20, 16 << 20)
_TARGET_FILE_BYTES = 512 << 20
_MAX_FILES_TO_DECODE, _MAX_MANIFESTS_TO_OPEN = 5000, 300
_MAX_PARTITIONS = 32
_MAX_DELETED_SHARE = 0.3
NO_SIZE_LIMIT = 1 << 62
_MAX_SMALL_MANIFESTS, _SMALL_MANIFEST_BYTES = 100, 64 << 10


@dataclass(frozen=True)
class Compaction:
    """The files to rewrite. Each range selects partitions by `column`, or is unbounded if that is `None`."""

    column: Path | None
    small_data_files: Mapping[int, ChangeRange]
    """By a size in bytes, the partitions in which smaller data files are merged."""
    small_delete_files: Mapping[int, ChangeRange]
    mostly_deleted: ChangeRange
    """The partitions in which every data file that has deletes is rewritten."""
    min_input_files: int
    """A partition with fewer small files is left alone."""

    @property
    def is_empty(self) -> bool:
        return not (self.small_data_files or self.small_delete_files) and self.mostly_deleted.is_empty


def whole_table(table: TableState, small_file_bytes: int) -> Compaction:
    """The maintenance job's compaction, which covers every partition."""
    deleted, rows = (table.total(table.head, f"total-{key}") for key in ("position-deletes", "records"))
    # Format version 3 has at most one deletion vector for each data file, so there is nothing to merge.
    merges_deletes = table.format_version == 2 and table.total(table.head, "total-delete-files")
    delete_file_bytes = _small_file_limit(table, NO_SIZE_LIMIT, is_deletes=True)
    return Compaction(
        column=None,
        # Iceberg's default is 384 MB, which would rewrite a whole day's files for a few late rows.
        small_data_files={_small_file_limit(table, small_file_bytes): UNBOUNDED},
        small_delete_files={delete_file_bytes: UNBOUNDED} if merges_deletes else {},
        mostly_deleted=UNBOUNDED if deleted > rows * _MAX_DELETED_SHARE else ChangeRange(),
        min_input_files=5,
    )


def _small_file_limit(table: TableState, wanted: int, *, is_deletes: bool = False) -> int:
    """The size under which a file is merged. Iceberg requires it to be less than the target file size."""
    if is_deletes:
        return min(wanted, table.int_property("write.delete.target-file-size-bytes", 64 << 20) * 3 // 4)
    return min(wanted, table.int_property("write.target-file-size-bytes", _TARGET_FILE_BYTES) * 3 // 4)


def has_many_manifests(manifests: Manifests) -> bool:
    """Whether small manifests have piled up. Iceberg merges them on commit, except in a streaming append."""
    table = manifests.table
    small = (
        m.partition_spec_id == table.spec_id and m.manifest_length < _SMALL_MANIFEST_BYTES
        for m in manifests.of(table.head, DATA).values()
    )
    is_allowed = table.is_enabled("commit.manifest-merge.enabled", default=True)
    return is_allowed and sum(small) > max(
        _MAX_SMALL_MANIFESTS, table.int_property("commit.manifest.min-count-to-merge", 0)
    )


def find_compaction(manifests: Manifests, min_files: int, min_deleted_rows: int) -> Compaction:
    """The partitions that are due for compaction.

    A partition is due if it has `min_files` small files, or if at least `min_deleted_rows` and half of its
    rows are deleted.
    """
    table = manifests.table
    min_input_files = max(min_files // 2, 2)
    position, column = _filter_column(table)
    (data, unread), (deletes, _) = _newest(manifests, DATA), _newest(manifests, DELETES)
    deletes = [entry for entry in deletes if not entry.is_equality_delete]

    def group_of(entry: Entry) -> object:
        return None if position is None else entry.partition[position]

    groups = _grouped(data, group_of)

    def covering(due: Iterable[object]) -> ChangeRange:
        chosen = [group for group in dict.fromkeys(due) if group in groups][:_MAX_PARTITIONS]
        files = (entry.decode() for group in chosen for entry in groups[group])
        if column is None:
            return UNBOUNDED if chosen else ChangeRange()
        return union(file_range(table, table.spec_id, file, table.fields[column]) for file in files)

    def small(entries: Sequence[Entry], *, is_deletes: bool) -> dict[int, ChangeRange]:
        limits = [_small_file_limit(table, size, is_deletes=is_deletes) for size in _SIZE_CLASSES]
        partitions, due = _grouped(entries, lambda entry: entry.scope).values(), defaultdict(list)
        for files in partitions:
            if limit := _size_class(files, min_files, limits):
                due[limit].append(group_of(files[0]))
        # Most of a rewrite's cost is fixed, so partitions that are halfway to being due are included.
        # Otherwise each would soon need a rewrite of its own.
        for files in partitions if due else ():
            if limit := _size_class(files, min_input_files, list(due)):
                due[limit].append(group_of(files[0]))
        return {limit: values for limit in sorted(due) if not (values := covering(due[limit])).is_empty}

    def is_mostly_deleted(files: Sequence[Entry], removing: Sequence[Entry]) -> bool:
        paths = {None, *(entry.path for entry in files)}
        deleted = sum(entry.rows for entry in removing if entry.only_target in paths)
        if not files or deleted < max(min_deleted_rows, 1, sum(entry.rows for entry in files) / 2):
            return False
        # The unread manifests must hold no file that the rewrite would select. The rewrite filters on one
        # column, so the other partition values cannot rule a manifest out.
        partition = [value if i == position else None for i, value in enumerate(files[0].partition)]
        return not any(
            m.partition_spec_id != table.spec_id or may_hold_partition(m, tuple(partition)) for m in unread
        )

    removing = _grouped(deletes, group_of)
    return Compaction(
        column,
        small(data, is_deletes=False),
        small(_mergeable(table, deletes), is_deletes=True),
        covering(group for group in removing if is_mostly_deleted(groups.get(group, ()), removing[group])),
        min_input_files,
    )


def _size_class(files: Sequence[Entry], count: int, limits: Sequence[int]) -> int | None:
    """The smallest of the `limits` that at least `count` of the files are under."""
    if len(files) < count:
        return None
    size = sorted(entry.decode().file_size_in_bytes for entry in files)[count - 1]
    return min((limit for limit in limits if size < limit), default=None)


def _filter_column(table: TableState) -> tuple[int | None, Path | None]:
    """The position and source column of the first partition field that a range filter can select."""
    paths = {field.id: path for path, field in table.fields.items() if can_prune(field.type)}
    for position, part in enumerate(table.spec):
        if part["transform"] in ("identity", *GRAINS) and part.get("source-id") in paths:
            return position, paths[part["source-id"]]
    return None, None


def _newest(manifests: Manifests, content: int) -> tuple[list[Entry], list[ManifestFile]]:
    """The files in the newest manifests of the current partition spec, and the manifests left unread."""
    table = manifests.table
    every = sorted(manifests.of(table.head, content).values(), key=lambda m: -m.sequence_number)
    current = [
        m for m in every if m.partition_spec_id == table.spec_id and live_files(m) <= _MAX_FILES_TO_DECODE
    ][:_MAX_MANIFESTS_TO_OPEN]
    read = current[: sum(files <= _MAX_FILES_TO_DECODE for files in accumulate(map(live_files, current)))]
    paths = {manifest.manifest_path for manifest in read}
    return manifests.entries(read), [m for m in every if m.manifest_path not in paths]


def _mergeable(table: TableState, deletes: Sequence[Entry]) -> list[Entry]:
    """The delete files that merging would remove. By default Iceberg keeps one for each data file."""
    if table.format_version != 2:
        return []
    if table.properties.get("write.delete.granularity", "").lower() == "partition":
        return list(deletes)
    by_target = _grouped(deletes, lambda entry: entry.only_target)
    return [entry for target, files in by_target.items() for entry in files[target is not None :]]


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], object]) -> dict[object, list[Entry]]:
    groups: dict[object, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups
