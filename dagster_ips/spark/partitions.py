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
    """Some partitions: their keys and, for time partitions, their windows in the definition's zone."""

    keys: Sequence[str]
    windows: Sequence[tuple[dt.datetime, dt.datetime]] = ()
    key_format: str = "%Y-%m-%d"
    """For time partitions, how `strftime` makes a key."""

    def values(self, kind: str) -> ChangeRange | None:
        """The values of this type that lie in them, where that can be said as a range."""
        if self.windows and kind in TEMPORAL:
            return ChangeRange(tuple((a, b) for w in self.windows for a, b in [_span(*w, kind)] if a <= b))
        spans = self._key_spans()
        if kind == "string":
            return ChangeRange(tuple(spans))
        if kind in ("int", "long") and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", key) for key in self.keys):
            return ChangeRange(tuple((int(first), int(last)) for first, last in spans))
        return None

    def _key_spans(self) -> list[tuple[str, str]]:
        """A window also holds the times inside it that are written as its key is, as a month its days."""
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
        """Raise if time partitions have an expression that gives neither times nor their keys."""
        kind = iceberg_type(type_of(rows, expression))
        if not self.windows or kind in TEMPORAL:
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
                    f"{self.keys[0]!r}, so no row would be found. Have it give a date or a timestamp, as "
                    "with to_date, or give the partitions a fmt that matches."
                )

    def condition(self, rows: DataFrame, expression: str) -> str:
        """SQL that holds for exactly the rows in these partitions."""
        kind = iceberg_type(type_of(rows, expression))
        values = self.values(kind)
        if values is not None:
            return sql.exactly_within(expression, kind, values)
        keys = ", ".join(str(sql.literal(key, "string")) for key in self.keys)
        return f"CAST({expression} AS STRING) IN ({keys})"


def _span(start: dt.datetime, end: dt.datetime, kind: str) -> tuple[int, int]:
    if kind == "date":
        return (start.date() - EPOCH.date()).days, (end.date() - EPOCH.date()).days - 1
    if kind == "timestamp":
        start, end = start.replace(tzinfo=None), end.replace(tzinfo=None)
    return micros(start), micros(end) - 1
