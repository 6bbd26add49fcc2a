"""Dagster's partitions as conditions on the target's rows."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.bounds import TEMPORAL
from dagster_ips.iceberg.ranges import EPOCH, ChangeRange, micros
from dagster_ips.spark import sql
from dagster_ips.spark.types import iceberg_type, type_of


@dataclass(frozen=True)
class Partitions:
    """Dagster partitions: their keys and, for time partitions, their windows in their own time zone."""

    keys: Sequence[str]
    windows: Sequence[tuple[dt.datetime, dt.datetime]] = ()
    key_format: str = "%Y-%m-%d"
    """For time partitions, how `strftime` makes a key."""

    def values(self, type_name: str) -> ChangeRange | None:
        """The values of this type that belong to the partitions, or `None` if they form no range."""
        if self.windows and type_name in TEMPORAL:
            return ChangeRange(
                tuple((a, b) for w in self.windows for a, b in [_span(*w, type_name)] if a <= b)
            )
        spans = self._key_spans()
        if type_name == "string":
            return ChangeRange(tuple(spans))
        if type_name in ("int", "long") and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", key) for key in self.keys):
            return ChangeRange(tuple((int(first), int(last)) for first, last in spans))
        return None

    def _key_spans(self) -> list[tuple[str, str]]:
        """The string values that belong to the partitions.

        A time partition also covers the later times in its window, formatted like its key. So the monthly
        partition `2026-02-01` covers `2026-02-01` to `2026-02-28`.
        """
        spans = [(key, key) for key in self.keys]
        for start, end in self.windows:
            last = end - dt.timedelta(microseconds=1)
            if re.fullmatch(r"%Y\W?%m\W?%d(\W?%H(\W?%M(\W?%S)?)?)?", self.key_format):
                spans.append((start.strftime(self.key_format), last.strftime(self.key_format)))
            else:
                days = (start + dt.timedelta(days=n) for n in range((last - start).days + 1))
                spans += [(day.strftime(self.key_format),) * 2 for day in days]
        return spans

    def check_values(self, table: str, rows: DataFrame, expression: str) -> None:
        """For time partitions, raise if the expression gives neither a time nor text in the keys' format."""
        type_name = iceberg_type(type_of(rows, expression))
        if not self.windows or type_name in TEMPORAL:
            return
        for where in (self.condition(rows, expression), f"{expression} IS NOT NULL"):
            for (value,) in rows.where(where).selectExpr(f"CAST({expression} AS STRING)").take(1):
                with suppress(ValueError):
                    if len(value) >= len(
                        dt.datetime.strptime(value, self.key_format).strftime(self.key_format)
                    ):
                        return
                raise IPSError(
                    f"{table}: partition_expr gives {value!r}, and the partitions' keys look like "
                    f"{self.keys[0]!r}, so no row would be found. Make partition_expr return a date or a "
                    "timestamp, for example with to_date, or give the partitions definition a fmt that "
                    "matches."
                )

    def condition(self, rows: DataFrame, expression: str) -> str:
        """SQL that holds for exactly the rows in these partitions."""
        type_name = iceberg_type(type_of(rows, expression))
        values = self.values(type_name)
        if values is not None:
            return sql.exactly_within(expression, type_name, values)
        keys = ", ".join(str(sql.literal(key, "string")) for key in self.keys)
        return f"CAST({expression} AS STRING) IN ({keys})"


def _span(start: dt.datetime, end: dt.datetime, type_name: str) -> tuple[int, int]:
    if type_name == "date":
        return (start.date() - EPOCH.date()).days, (end.date() - EPOCH.date()).days - 1
    if type_name == "timestamp":
        start, end = start.replace(tzinfo=None), end.replace(tzinfo=None)
    return micros(start), micros(end) - 1
