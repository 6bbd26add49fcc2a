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


def can_prune(kind: str) -> bool:
    """Whether Spark, Iceberg and Python all sort this type in the same order."""
    return kind in INTEGERS or kind == "string" or kind.startswith("decimal")


def _decode(raw: bytes | None, kind: str) -> Any:
    """Decode a bound by its length in bytes, as bounds written before a widening keep the old width."""
    if raw is None:
        return None
    if kind in INTEGERS:
        return int.from_bytes(raw, "little", signed=True)
    if kind in _FLOATS:
        (value,) = struct.unpack("<f" if len(raw) == 4 else "<d", raw)
        return None if math.isnan(value) else value
    if kind.startswith("decimal"):
        return Decimal(f"{int.from_bytes(raw, 'big', signed=True)}e-{kind[:-1].split(',')[1]}")
    if kind == "string":
        # Iceberg writes this character for bytes that are not UTF-8, and they may sort anywhere around it.
        text = raw.decode(errors="replace")
        return None if "\ufffd" in text else text
    if kind == "boolean":
        return raw != b"\0"
    return bytes(raw) if kind == "binary" or kind.startswith("fixed") else None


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
            kind = "int" if part["transform"] in GRAINS else field.type
            lower, upper = _decode(summary.lower_bound, kind), _decode(summary.upper_bound, kind)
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


def _invert_transform(transform: str, lower: Any, upper: Any, kind: str) -> tuple[Any, Any] | None:
    """The column values that give partition values from `lower` to `upper`."""
    if transform == "identity" and can_prune(kind):
        return lower, upper
    if transform in GRAINS and kind in TEMPORAL:
        # Early Iceberg writers put some times before 1970 one partition too late.
        start = grain_start(lower - 1 if lower < 0 else lower, transform)
        end = grain_start(upper + 1, transform) - 1
        return (start // MICROS_PER_DAY, end // MICROS_PER_DAY) if kind == "date" else (start, end)
    if (width := re.fullmatch(r"truncate\[(\d+)]", transform)) and kind in ("int", "long"):
        return lower, upper + int(width[1]) - 1
    return None
