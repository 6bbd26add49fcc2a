"""Pack the columns of wide rows into a few arrays, so that a plan's size does not grow with their number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.spark import sql


@dataclass(frozen=True)
class Packing:
    """Columns packed into arrays.

    In an aggregate Spark generates code for each column, but one loop for an array.
    """

    arrays: Mapping[str, Sequence[str]]
    """The columns in each array, by the array's name."""

    @classmethod
    def by_label(cls, labels: Mapping[str, Hashable]) -> Packing:
        """Put the columns that have the same label in one array. Those columns must have the same type."""
        columns = defaultdict(list)
        for name, label in labels.items():
            columns[label].append(name)
        return cls({f"_ips_array_{i}": names for i, names in enumerate(columns.values())})

    def pack(self, rows: DataFrame, *kept: str) -> DataFrame:
        """Select the arrays, and the `kept` expressions."""
        arrays = (f"array({', '.join(sql.quoted(names))}) AS {array}" for array, names in self.arrays.items())
        return rows.selectExpr(*arrays, *kept)

    def unpack(self, rows: DataFrame, columns: Sequence[str]) -> DataFrame:
        """Select these columns, taking each packed one from its array."""
        elements = {
            name: f"{array}[{i}] AS {sql.quote(name)}"
            for array, names in self.arrays.items()
            for i, name in enumerate(names)
        }
        return rows.selectExpr(*(elements.get(name) or sql.quote(name) for name in columns))
