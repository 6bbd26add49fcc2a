"""The size thresholds at which a batch switches method. They affect its cost, and never its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from dagster_ips.errors import DefinitionError

_MIN_ROWS_PER_TASK = 125_000
_ICEBERG_FILE_OPEN_BYTES = 4 << 20
_MINIMA = {
    "max_key_groups": 1,
    "max_range_intervals": 1,
    "rows_per_write_task": 1,
    "max_grains": 16,
    "upkeep_files": 2,
    "upkeep_snapshots": 1,
}


@dataclass(frozen=True)
class Tuning:
    """The defaults are for two cores. `for_cores` scales them."""

    small_batch_rows: int = 2000
    """A change of up to this many rows is read in one task, and its keys are listed one by one."""
    small_batch_files: int = 8
    """The max number of files for a change to be read in one task."""
    small_table_rows: int = 100_000
    """A join reads an unpartitioned table of up to this many rows whole, with no job to find keys."""
    large_target_rows: int = 500_000
    """A scan of more rows than this is worth an extra job that may avoid it."""
    max_checkpoint_rows: int = 200_000
    """Above this many changed rows, a batch reads their files again, and does not checkpoint them."""
    file_open_bytes: int = 128 << 10
    """The min size that a file counts as when a scan is split into tasks. Higher on a larger cluster."""
    max_literal_keys: int = 8
    """Up to this many integer keys become a filter, not a join."""
    max_key_groups: int = 2000
    """The max number of key groups, each with its own bounds, that are collected on the driver."""
    max_broadcast_bytes: int = 48 << 20
    """Key sets up to this size are broadcast. Larger ones use a sort-merge join."""
    max_grains: int = 5000
    """The max number of grains, such as days, that `RecomputeRange` collects before merging some."""
    max_range_intervals: int = 200
    """The max number of intervals in a filter of `RecomputeRange`."""
    max_partition_values: int = 200_000
    """The max number of values of `partition_expr` that are collected to mark Dagster's partitions."""
    max_compared_rows: int = 100_000
    """Up to this many rewritten rows of a range are compared one by one. More are compared by checksum."""
    max_position_deletes: int = 250_000
    """Up to this many rows are deleted by position on the driver. More take a `MERGE` or overwrite."""
    max_position_delete_files: int = 2000
    """The max number of data files in which the driver deletes rows by position."""
    single_task_rows: int = 1_500_000
    """Up to this many computed rows are grouped in one task, with no shuffle. Less on a larger cluster."""
    rows_per_write_task: int = 1_000_000
    """The rows in each task of a write with no shuffle. Less on a larger cluster."""
    max_unshuffled_tasks: int = 8
    """A write that needs more tasks is shuffled, since each task writes a file for each partition."""
    upkeep_files: int = 20
    """Upkeep merges a partition's small data files, or its delete files, once it has this many."""
    upkeep_deleted_rows: int = 200_000
    """Upkeep rewrites a partition once this many of its rows are deleted, if they are half of it."""
    upkeep_snapshots: int = 30
    """Upkeep expires snapshots once this many are past the table's retention."""

    @classmethod
    def for_cores(cls, cores: int, overrides: Mapping[str, int]) -> Tuning:
        """The defaults for a cluster of this size, with the user's overrides."""
        scaled = {
            name: max(_MIN_ROWS_PER_TASK, getattr(cls, name) * 2 // max(cores, 2))
            for name in ("single_task_rows", "rows_per_write_task")
        }
        scaled["file_open_bytes"] = min(cls.file_open_bytes * max(cores, 2) // 2, _ICEBERG_FILE_OPEN_BYTES)
        return replace(cls(), **{**scaled, **overrides})


def check_overrides(overrides: Mapping[str, int]) -> None:
    """Raise `DefinitionError` for an unknown setting, or a value that is out of range."""
    names = [field.name for field in fields(Tuning)]
    for name, value in overrides.items():
        if name not in names:
            raise DefinitionError(f"tuning has no setting {name!r}. Use one of {names}.")
        minimum = _MINIMA.get(name, 0)
        if type(value) is not int or value < minimum:
            raise DefinitionError(f"tuning: {name} is {value!r}. Give an integer, {minimum} or more.")
