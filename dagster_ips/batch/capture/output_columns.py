"""Tell whether the output's columns only mirror a source's schema change, so that stored rows stay valid."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame, types as T

from dagster_ips.iceberg.schema import Evolution, Fields, lowered, widens
from dagster_ips.spark import sql
from dagster_ips.spark.types import as_spark_sees, iceberg_type, parts

_FROM_SOURCE = "dagster_ips.added"


def mark_added(rows: DataFrame, evolution: Evolution) -> DataFrame:
    """Mark a source's new columns. Spark keeps the mark only while a column is passed on untouched."""
    added = {path[0] for path in evolution.added}
    if not added:
        return rows
    marks = ({_FROM_SOURCE: name.lower()} if name.lower() in added else {} for name in rows.columns)
    return rows.select(
        *(sql.column(n).alias(n, metadata=m) for n, m in zip(rows.columns, marks, strict=True))
    )


def with_added_marked(columns: T.StructType, evolution: Evolution) -> T.StructType:
    """Like `mark_added`, for the schema of a placeholder."""
    added = {path[0] for path in evolution.added}
    return T.StructType(
        [
            T.StructField(f.name, f.dataType, f.nullable, {_FROM_SOURCE: f.name.lower()})
            if f.name.lower() in added
            else f
            for f in columns.fields
        ]
    )


def unexplained_change(
    output: T.StructType, recorded: Fields, sources: Sequence[Evolution], *, is_unaltered: bool = False
) -> str | None:
    """How the output differs from the recorded columns, apart from columns that a source added or widened.

    `is_unaltered` says that lineage has proved the old rows' values to be the same under the new schemas.
    """
    before = {lowered(path): as_spark_sees(field.type) for path, field in recorded.items()}
    now = {lowered(path): iceberg_type(data_type) for path, data_type in parts(output)}
    untouched = {
        field.name.lower()
        for field in output.fields
        if field.metadata.get(_FROM_SOURCE) == field.name.lower()
    }
    if lost := [path for path in before if path not in now]:
        return f"lost the column {'.'.join(lost[0])}"
    for path, data_type in now.items():
        if path not in before:
            is_followed = any(as_spark_sees(source.added.get(path, "")) == data_type for source in sources)
            # A computed column, even a `fillna` of the new one, may not be NULL in the stored rows.
            if not is_followed or path[0] not in untouched:
                return f"gained the column {'.'.join(path)}"
        elif data_type != before[path]:
            # A value computed from a float would differ if it were computed from a double.
            by_name = data_type == "double" and not is_unaltered
            is_followed = any(path in s.widened if by_name else s.widened for s in sources)
            if not (is_followed and widens(before[path], data_type)):
                return f"retyped the column {'.'.join(path)} from {before[path]} to {data_type}"
    return None
