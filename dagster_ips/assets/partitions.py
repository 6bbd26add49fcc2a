"""Translate between Dagster's partitions and the target's rows."""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from zoneinfo import ZoneInfo

import dagster as dg

from dagster_ips.assets.dagster_internals import partition_key_at, time_span
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.ranges import to_python
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.row_counts import PartitionValues, RowCounts

PartitionsDefinition = dg.PartitionsDefinition[str]


def check_partitions(table: str, partitions_def: PartitionsDefinition | None, expression: str | None) -> None:
    if (partitions_def is None) != (not expression):
        raise DefinitionError(
            f"{table}: give both partitions_def and partition_expr, or neither. partition_expr is the target "
            "column or SQL expression that says which partition a row is in."
        )
    if not isinstance(
        partitions_def, dg.TimeWindowPartitionsDefinition | dg.StaticPartitionsDefinition | None
    ):
        raise DefinitionError(
            f"{table}: a {type(partitions_def).__name__} is not supported. Use time-window or static "
            "partitions."
        )


def mapping(own: PartitionsDefinition | None, upstream: dg.AssetSpec | None) -> dg.PartitionMapping | None:
    """The partition mapping to a source.

    A source is read by snapshot and not by partition, so a missing upstream partition must not stop a run.
    """
    theirs = upstream.partitions_def if upstream else None
    if own is None or (upstream and theirs in (None, own)):
        return None
    by_time = dg.TimeWindowPartitionsDefinition
    if isinstance(own, by_time) and isinstance(theirs, by_time) and own.timezone == theirs.timezone:
        return dg.TimeWindowPartitionMapping(allow_nonexistent_upstream_partitions=True)
    return dg.AllPartitionMapping()


def selected(partitions_def: PartitionsDefinition, keys: Sequence[str]) -> Partitions:
    if not isinstance(partitions_def, dg.TimeWindowPartitionsDefinition):
        return Partitions(keys)
    windows = map(partitions_def.time_window_for_partition_key, keys)
    return Partitions(keys, [(window.start, window.end) for window in windows], partitions_def.fmt)


def boundary_minutes(partitions_def: PartitionsDefinition | None) -> int | None:
    """For time partitions, a number of minutes that divides 60 and the start time of every window.

    It holds both in UTC and in the partitions' time zone. For daily partitions in India (UTC+5:30) it is 30.
    """
    if not isinstance(partitions_def, dg.TimeWindowPartitionsDefinition):
        return None
    minutes = partitions_def.cron_schedule.split()[0]
    if not re.fullmatch(r"[\d,]+|\*/\d+|@\w+", minutes):
        return 1
    zone, year = ZoneInfo(partitions_def.timezone), dt.date.today().year
    offsets = (zone.utcoffset(dt.datetime(year, month, 1)) or dt.timedelta() for month in (1, 7))
    return math.gcd(60, *map(int, re.findall(r"\d+", minutes)), *(o.seconds // 60 for o in offsets))


def changed_keys(
    partitions_def: PartitionsDefinition, changed: PartitionValues | None
) -> dict[str, RowCounts]:
    """The changed row counts of each partition, in order. Values outside `partitions_def` are left out."""
    if changed is None or not changed.counts:
        return {}
    if not isinstance(partitions_def, dg.TimeWindowPartitionsDefinition):
        return {
            key: changed.counts[key] for key in partitions_def.get_partition_keys() if key in changed.counts
        }
    start, end = time_span(partitions_def)
    zone, moments = ZoneInfo(partitions_def.timezone), []
    for value, counts in changed.counts.items():
        time = (
            _parse(value, partitions_def.fmt)
            if isinstance(value, str)
            else to_python(value, changed.type_name)
        )
        if (moment := _unix_time(time, zone)) is not None and start <= moment < end:
            moments.append((moment, counts))
    found: dict[str, RowCounts] = {}
    key, window_end = "", -math.inf
    for moment, counts in sorted(moments, key=lambda pair: pair[0]):
        if moment >= window_end:
            key = partition_key_at(partitions_def, moment)
            window_end = partitions_def.time_window_for_partition_key(key).end.timestamp()
        if moment < window_end:  # Otherwise the moment is in an excluded window.
            found[key] = found.get(key, RowCounts()) + counts
    return found


def _parse(text: str, key_format: str) -> dt.date | None:
    """Parse a value in the format of the partition keys, as a time or a date."""
    for form in (key_format, f"{key_format}%z"):  # Dagster adds the offset to an hour that occurs twice.
        with suppress(ValueError):
            moment = dt.datetime.strptime(text, form)
            return moment if re.search("%[HIRTXc]", form) else moment.date()
    return None


def _unix_time(value: Any, zone: ZoneInfo) -> float | None:
    """A date or time as Unix time. A value with no time zone is read in `zone`.

    A date becomes its last second, so that it falls in the window that starts on that date at any offset.
    """
    if value is None:
        return None
    moment: dt.datetime = (
        value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time(23, 59, 59))
    )
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).replace(microsecond=0).timestamp()
