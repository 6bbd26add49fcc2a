"""A column's range in a file or manifest, from Iceberg's statistics. Missing statistics mean unbounded."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pyiceberg.manifest import DataFile, ManifestFile

from dagster_ips.iceberg.manifests import partition_of
from dagster_ips.iceberg.ranges import MICROS_PER_DAY, UNBOUNDED, ChangeRange, grain_start
from dagster_ips.iceberg.schema import Field
from dagster_ips.iceberg.table import TableState

TEMPORAL = frozenset({"date", "timestamp", "timestamptz"})
INTEGERS = TEMPORAL | {"int", "long"}
_FLOATS = frozenset({"float", "double"})
GRAINS = frozenset({"hour", "day", "month", "year"})
_ONLY_NULLS = ChangeRange(has_nulls=True)

Bounds = Mapping[Field, ChangeRange]
"""A filter: each of these columns lies in its range. Dates are days, and timestamps microseconds."""


def can_prune(type_name: str) -> bool:
    """Whether Spark, Iceberg and Python all sort this type in the same order."""
    return type_name in INTEGERS or type_name == "string" or type_name.startswith("decimal")


def _decode(raw: bytes | None, type_name: str) -> Any:
    """Decode a bound by its length, as it keeps its old width after a widening. `None` if it is unusable."""
    if raw is None:
        return None
    if type_name in INTEGERS:
        return int.from_bytes(raw, "little", signed=True)
    if type_name in _FLOATS:
        (value,) = struct.unpack("<f" if len(raw) == 4 else "<d", raw)
        return None if math.isnan(value) else value
    if type_name.startswith("decimal"):
        return Decimal(f"{int.from_bytes(raw, 'big', signed=True)}e-{type_name[:-1].split(',')[1]}")
    if type_name == "string":
        # Iceberg writes this character for bytes that are not UTF-8, and they may sort anywhere around it.
        text = raw.decode(errors="replace")
        return None if "\ufffd" in text else text
    if type_name == "boolean":
        return raw != b"\0"
    return bytes(raw) if type_name == "binary" or type_name.startswith("fixed") else None


def file_range(table: TableState, spec_id: int | None, file: DataFile, field: Field) -> ChangeRange:
    """A column's range in a file: from bounds, else the partition value (given a spec), else unbounded."""
    nulls = (file.null_value_counts or {}).get(field.id)
    if nulls is not None and nulls == file.record_count:
        return _ONLY_NULLS
    lower = _decode((file.lower_bounds or {}).get(field.id), field.type)
    upper = _decode((file.upper_bounds or {}).get(field.id), field.type)
    if field.type in _FLOATS and (file.nan_value_counts or {}).get(field.id) != 0:
        upper = None  # Bounds leave NaN out, and Spark sorts it last.
    if lower is None and upper is None and spec_id is not None:
        by_partition = partition_range(table, spec_id, partition_of(file), field)
        if by_partition != UNBOUNDED:
            return by_partition
    # In ORC, a field of a struct that is NULL counts neither as a value nor as a NULL.
    values = (file.value_counts or {}).get(field.id, file.record_count)
    return ChangeRange(((lower, upper),), has_nulls=nulls != 0 or values < file.record_count)


def partition_range(table: TableState, spec_id: int, partition: tuple[Any, ...], field: Field) -> ChangeRange:
    """A column's range in a partition."""
    for part, value in zip(table.specs[spec_id], partition, strict=False):
        if part.get("source-id") == field.id and part["transform"] != "void":
            if value is None:
                return _ONLY_NULLS
            if span := _invert_transform(part["transform"], value, value, field.type):
                return ChangeRange((span,))
    return UNBOUNDED


def manifest_range(table: TableState, manifest: ManifestFile, field: Field) -> ChangeRange:
    """A column's range in a manifest, from the manifest list's partition summaries alone."""
    spec = table.specs[manifest.partition_spec_id]
    for part, summary in zip(spec, manifest.partitions or (), strict=False):
        if part.get("source-id") == field.id:
            type_name = "int" if part["transform"] in GRAINS else field.type
            lower, upper = _decode(summary.lower_bound, type_name), _decode(summary.upper_bound, type_name)
            if lower is None or upper is None:
                continue
            if span := _invert_transform(part["transform"], lower, upper, field.type):
                return ChangeRange((span,), summary.contains_null)
    return UNBOUNDED


def may_hold_partition(manifest: ManifestFile, partition: tuple[Any, ...]) -> bool:
    for value, summary in zip(partition, manifest.partitions or (), strict=False):
        if type(value) is int and summary.lower_bound and summary.upper_bound:
            lower, upper = _decode(summary.lower_bound, "long"), _decode(summary.upper_bound, "long")
            if not lower <= value <= upper:
                return False
    return True


def _invert_transform(transform: str, lower: Any, upper: Any, type_name: str) -> tuple[Any, Any] | None:
    """The interval of column values that a partition transform maps to `lower` through `upper`."""
    if transform == "identity" and can_prune(type_name):
        return lower, upper
    if transform in GRAINS and type_name in TEMPORAL:
        # Early Iceberg writers put some times before 1970 one partition too late.
        start = grain_start(lower - 1 if lower < 0 else lower, transform)
        end = grain_start(upper + 1, transform) - 1
        return (start // MICROS_PER_DAY, end // MICROS_PER_DAY) if type_name == "date" else (start, end)
    if (width := re.fullmatch(r"truncate\[(\d+)]", transform)) and type_name in ("int", "long"):
        return lower, upper + int(width[1]) - 1
    return None
