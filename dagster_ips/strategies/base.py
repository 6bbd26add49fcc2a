"""What all strategies share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from pyspark.sql import DataFrame

from dagster_ips.query.pushdown import safe_to_filter
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.types import kind_of, type_of
from dagster_ips.strategies.inputs import Batch, Work
from dagster_ips.strategies.slices import note_partition_scan


class NeedsFallback(Exception):
    """The batch cannot be applied incrementally. The message is the reason."""


@dataclass(frozen=True)
class Strategy:
    takes_one_source: ClassVar[bool] = False
    recomputes: ClassVar[bool] = False
    table_properties: ClassVar[Mapping[str, str]] = {}
    """Defaults for a new target."""

    def describe(self) -> str:
        """Stored in cursors: a change in it is a change of definition. Defaults are left out."""
        given = [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default]
        shown = (f"{name}={list(value) if isinstance(value, tuple) else value!r}" for name, value in given)
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def range_column(self) -> str | None:
        return None

    @property
    def needs_watermark(self) -> bool:
        return False

    def check(self, work: Batch, output: DataFrame) -> None:
        """Raise if the output or the sources lack what this strategy needs. Comes before any write."""

    def increment(self, work: Work) -> Edit:
        raise NotImplementedError

    def finish(self, work: Batch, output: DataFrame) -> DataFrame:
        """What the target holds, given the function's output over the whole sources."""
        return output

    def whole(self, work: Batch) -> DataFrame:
        slices = {source.name: source.current for source in work.inputs}
        return self.finish(work, work.call(slices, is_whole=True))

    def within(self, work: Work, expression: str, partitions: Partitions) -> DataFrame:
        """The rows of the whole result in some partitions. Spark pushes the condition into the scans."""
        result = safe_to_filter(self.whole(work))
        note_partition_scan(work, result, expression, partitions)
        return result.where(partitions.condition(expression, kind_of(type_of(result, expression))))

    @property
    def row_keys(self) -> Sequence[str]:
        """Columns under which the target has one row at most."""
        return ()


MERGE_ON_READ = {"write.merge.mode": "merge-on-read", "write.delete.granularity": "partition"}
