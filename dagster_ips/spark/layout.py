"""Create a target for the function's output, and alter it to follow that output."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession, types as T

from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.schema import Evolution, Fields, Path, lowered, widens
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.types import as_spark_sees, is_storable, kind_of, parts

NEXT = "_ips_next_"
_FROM_SOURCE = "dagster_ips.added"
_TIMES = {f"{unit}{s}": unit for unit in ("year", "month", "day", "hour") for s in ("", "s")}
_TIMES |= {"date": "day", "date_hour": "hour"}
# How the names of the types that each transform takes begin.
_TAKES = {
    **dict.fromkeys(("year", "month", "day"), ("date", "timestamp")),
    "hour": ("timestamp",),
    "bucket": ("int", "long", "decimal", "date", "time", "string", "uuid", "fixed", "binary"),
    "truncate": ("int", "long", "decimal", "string", "binary"),
}


@dataclass(frozen=True)
class PartitionField:
    column: str
    transform: str
    """In Iceberg's words: identity, day, bucket[16]."""

    @classmethod
    def parse(cls, table: str, text: str) -> PartitionField:
        call = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text)
        if not call:
            return cls(_unquoted(text), "identity")
        name, inside = call[1].lower(), call[2]
        if name in _TIMES or name == "identity":
            return cls(_unquoted(inside), _TIMES.get(name, name))
        sized = re.fullmatch(r"\s*(?P<n>[1-9]\d*)\s*,(?P<c>.+)", inside)
        sized = sized or re.fullmatch(r"(?P<c>.+),\s*(?P<n>[1-9]\d*)\s*", inside)
        if name in ("bucket", "truncate") and sized:
            return cls(_unquoted(sized["c"]), f"{name}[{sized['n']}]")
        raise DefinitionError(
            f"{table}: partition_by has {text!r}, which is no Iceberg transform. Use a column, years(c), "
            "months(c), days(c), hours(c), bucket(n, c) or truncate(n, c)."
        )

    def ddl(self, table: str, fields: Fields) -> str:
        path = schema.find(fields, self.column)
        if path is None:
            raise IPSError(
                f"{table}: partition_by names {self.column!r}, which the function does not return. "
                f"Use one of {schema.columns(fields)}."
            )
        name, _, size = self.transform.rstrip("]").partition("[")
        if name == "identity":
            return sql.quote(*path)
        if not self.fits(fields):
            raise IPSError(
                f"{table}: partition_by applies {name} to {self.column!r}, which has type "
                f"{fields[path].type}. Cast the column to one of {list(_TAKES[name])}, or use another."
            )
        return f"{name}({size}, {sql.quote(*path)})" if size else f"{name}s({sql.quote(*path)})"

    def fits(self, fields: Fields) -> bool:
        path, name = schema.find(fields, self.column), self.transform.partition("[")[0]
        return path is not None and fields[path].type.startswith(_TAKES.get(name, ""))

    def is_in(self, table: TableState) -> bool:
        path = schema.find(table.fields, self.column)
        wanted = path and (table.fields[path].id, self.transform)
        return any((part["source-id"], part["transform"]) == wanted for part in table.spec)


def partition_fields(table: TableState) -> list[PartitionField]:
    names = {field.id: ".".join(path) for path, field in table.fields.items()}
    live = (part for part in table.spec if part["transform"] != "void")
    return [PartitionField(names[part["source-id"]], part["transform"]) for part in live]


def _unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1].replace("``", "`") if re.fullmatch(r"`([^`]|``)+`", name) else name


def output_fields(table: str, output: T.StructType) -> dict[Path, schema.Field]:
    fields = {}
    for path, kind in parts(output):
        if not is_storable(kind):
            raise IPSError(
                f"{table}: the output column {'.'.join(path)} has type {kind.simpleString()}, which Iceberg "
                "cannot store. Cast it."
            )
        fields[path] = schema.Field(0, kind_of(kind))
    if len({name.lower() for name in output.names}) < len(output.names):
        raise IPSError(f"{table}: the output has two columns of one name ({output.names}). Rename one.")
    return fields


def output_digest(fields: Fields) -> str:
    return schema.digest(sorted((lowered(path), field.type) for path, field in fields.items()))


def mark_added(rows: DataFrame, evolution: Evolution) -> DataFrame:
    """Spark keeps a column's metadata only while it is passed on untouched, so the output will show that."""
    added = {path[0] for path in evolution.added}
    if not added:
        return rows
    marks = ({_FROM_SOURCE: name.lower()} if name.lower() in added else {} for name in rows.columns)
    return rows.select(
        *(sql.column(n).alias(n, metadata=m) for n, m in zip(rows.columns, marks, strict=True))
    )


def unexplained(output: T.StructType, recorded: Fields, sources: Sequence[Evolution]) -> str | None:
    """How the output differs from the recorded columns, other than by following a source."""
    before = {lowered(path): as_spark_sees(field.type) for path, field in recorded.items()}
    now = {lowered(path): kind_of(kind) for path, kind in parts(output)}
    untouched = {
        field.name.lower()
        for field in output.fields
        if field.metadata.get(_FROM_SOURCE) == field.name.lower()
    }
    if lost := [path for path in before if path not in now]:
        return f"lost the column {'.'.join(lost[0])}"
    for path, kind in now.items():
        if path not in before:
            is_followed = any(as_spark_sees(source.added.get(path, "")) == kind for source in sources)
            # A column that was computed, even by fillna, could have a value in the old rows too.
            if not is_followed or path[0] not in untouched:
                return f"gained the column {'.'.join(path)}"
        elif kind != before[path]:
            # What was computed from a float would come out differently from a double.
            is_followed = any(path in s.widened if kind == "double" else s.widened for s in sources)
            if not (is_followed and widens(before[path], kind)):
                return f"retyped the column {'.'.join(path)} from {before[path]} to {kind}"
    return None


def create(
    spark: SparkSession,
    lake: Lake,
    name: str,
    output: T.StructType,
    partition_by: Sequence[PartitionField],
    properties: Mapping[str, str],
) -> TableState:
    fields = output_fields(name, output)
    columns = ", ".join(f"{sql.quote(f.name)} {sql.type_ddl(f.dataType)}" for f in output.fields)
    statement = f"CREATE TABLE IF NOT EXISTS {sql.table(lake.name, name)} ({columns}) USING iceberg"
    if partition_by:
        statement += f" PARTITIONED BY ({', '.join(part.ddl(name, fields) for part in partition_by)})"
    version = "3" if any(field.type == "variant" for field in fields.values()) else "2"
    lake.ensure_namespace(name)
    try:
        spark.sql(f"{statement} TBLPROPERTIES {_properties({'format-version': version, **properties})}")
    except Exception:
        if lake.find(name) is None:  # Otherwise another run created it in the same instant.
            raise
    return lake.load(name)


def _properties(properties: Mapping[str, str]) -> str:
    return f"({', '.join(f'{sql.text(key)} = {sql.text(value)}' for key, value in properties.items())})"


def column_changes(target: TableState, output: T.StructType) -> tuple[list[str], dict[str, str]]:
    """ALTER clauses that lose nothing, and the output columns that can only be stored by replacing one."""
    stored: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, field in target.fields.items():
        stored[path[0].lower()][lowered(path)] = as_spark_sees(field.type)
    clauses, replaced = [], {}
    for column in output.fields:
        in_place = _in_place(stored[column.name.lower()], column.name, column.dataType)
        if in_place is None:
            name = replaced[column.name] = NEXT + column.name
            in_place = _in_place(stored[name.lower()], name, column.dataType)
            if in_place is None:
                add = f"ADD COLUMN {sql.quote(name)} {sql.type_ddl(column.dataType)}"
                in_place = [f"DROP COLUMN {sql.quote(name)}", add]
        clauses += in_place
    return clauses, replaced


def _in_place(stored: Mapping[Path, str], name: str, spark_type: T.DataType) -> list[str] | None:
    wanted = dict(parts(T.StructType([T.StructField(name, spark_type)])))
    if not stored.keys() <= set(map(lowered, wanted)):
        return None
    clauses = []
    for path, kind in wanted.items():
        have, want = stored.get(lowered(path)), kind_of(kind)
        if have is None:
            if len(path) == 1 or lowered(path[:-1]) in stored:
                clauses.append(f"ADD COLUMN {sql.quote(*path)} {sql.type_ddl(kind)}")
        elif widens(have, want):
            clauses.append(f"ALTER COLUMN {sql.quote(*path)} TYPE {sql.type_ddl(kind)}")
        elif have != want and not widens(want, have):
            return None
    return clauses


def partition_changes(
    target: TableState, fields: Fields, wanted: Sequence[PartitionField], recorded: Sequence[PartitionField]
) -> list[str]:
    """Only what the definition changed, so that a field that someone else added or dropped stays so."""
    dropped = [part for part in recorded if part not in wanted and part.is_in(target)]
    added = [part for part in wanted if part not in recorded and not part.is_in(target)]
    return [
        *(f"DROP PARTITION FIELD {part.ddl(target.name, target.fields)}" for part in dropped),
        *(f"ADD PARTITION FIELD {part.ddl(target.name, fields)}" for part in added),
    ]


def property_changes(target: TableState, wanted: Mapping[str, str]) -> list[str]:
    current = {**target.properties, "format-version": str(target.format_version)}
    differing = {key: value for key, value in wanted.items() if current.get(key) != value}
    return [f"SET TBLPROPERTIES {_properties(differing)}"] if differing else []
