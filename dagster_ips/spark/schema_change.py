"""Plan and apply the DDL that makes a table fit a DataFrame. Planning is pure, and needs no JVM."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import SparkSession, types as T

from dagster_ips.arguments import UPKEEP_SWITCH
from dagster_ips.errors import ConflictError, IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.schema import Fields, Path, lowered, widens
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.partition_spec import PartitionField
from dagster_ips.spark.types import as_spark_sees, iceberg_type, is_storable, parts

REPLACEMENT_PREFIX = "_ips_next_"
"""A column whose type cannot change in place is written under this prefix, and renamed when published."""
QUARANTINE_COLUMNS = ("_ips_audit", "_ips_batch_id")
"""The only reserved names that an output may have, since an asset may read a quarantine table."""
ORDER_COLUMNS = "dagster-ips.order-columns"
"""The table property that keeps the columns in the output's order. Otherwise a new column goes last."""
_OWN_PREFIX = "_ips_"
# Spark cannot read a column that is named like one of Iceberg's metadata columns.
_METADATA_COLUMNS = frozenset(
    {"_file", "_pos", "_deleted", "_spec_id", "_partition", "_row_id", "_last_updated_sequence_number"}
)
_VERSION = "format-version"


@dataclass(frozen=True)
class SchemaChange:
    """The DDL for one table. It loses no data: columns are dropped only by the commit that publishes."""

    table: str
    before: TableState | None
    output: T.StructType
    clauses: Sequence[str]
    """The text after the table's name in each `ALTER TABLE` or, for a new table, in `CREATE TABLE`."""
    replaced: Mapping[str, str] = field(default_factory=dict)
    """For each output column that cannot be stored in place, the name of its replacement."""
    location: str | None = None
    """The location of a new table, or `None` if the catalog chooses it."""

    @property
    def stored_schema(self) -> T.StructType:
        """The output's columns in the types that they have after the change."""
        replaced = {name.lower() for name in self.replaced}
        fields = self.before.fields if self.before else {}
        return stored_schema(self.output, {p: f for p, f in fields.items() if p[0].lower() not in replaced})

    def apply(self, spark: SparkSession, lake: Lake) -> TableState:
        """Run the DDL, and return the table as it then is."""
        name, before = sql.table(lake.name, self.table), self.before
        if before and not self.clauses:
            return before
        if before is None:
            lake.ensure_namespace(self.table)
        location = f" LOCATION {sql.text(self.location)}" if self.location else ""
        for clause in self.clauses:
            try:
                if before:
                    spark.catalog.refreshTable(name)
                spark.sql(
                    f"{'ALTER TABLE' if before else 'CREATE TABLE IF NOT EXISTS'} {name} {clause}{location}"
                )
            except Exception:
                now = lake.find(self.table)
                if now is None or (before and (now.schema_id, now.spec) == (before.schema_id, before.spec)):
                    raise
                if before:
                    raise ConflictError(
                        f"{self.table}: another run altered the table first. Run again."
                    ) from None
        after = lake.load(self.table)
        if before is None and _column_changes(after, self.output)[0]:
            raise ConflictError(f"{self.table}: another run created the table with other columns. Run again.")
        return after


def plan_schema_change(
    table: str,
    before: TableState | None,
    output: T.StructType,
    *,
    partition_by: Sequence[str] = (),
    former_partition_by: Sequence[str] = (),
    properties: Mapping[str, str] | None = None,
    location: str | None = None,
) -> SchemaChange:
    """Plan the DDL that creates the table, or that lets the existing table store `output`.

    Only the difference between `partition_by` and `former_partition_by` is applied to the partition spec, so
    that partition fields which someone added by hand stay.
    """
    fields, properties = output_fields(table, output), properties or {}
    wanted, former = (
        [PartitionField.parse(table, t) for t in by] for by in (partition_by, former_partition_by)
    )
    wanted_ddl = [part.ddl(table, fields) for part in wanted]
    version = _format_version(table, fields, properties)
    if before is None:
        columns = ", ".join(f"{sql.quote(f.name)} {sql.type_ddl(f.dataType)}" for f in output.fields)
        partitioned = f"PARTITIONED BY ({', '.join(wanted_ddl)})" if wanted else ""
        given = sql.table_properties({_VERSION: str(version), UPKEEP_SWITCH: "true", **properties})
        clause = f"({columns}) USING iceberg {partitioned} {given}"
        return SchemaChange(table, None, output, [clause], location=location)
    clauses, replaced = _column_changes(before, output)
    clauses = [*version_upgrade(before, fields), *clauses]
    if properties.get(ORDER_COLUMNS) == "true":
        clauses += _column_moves(before, [replaced.get(name, name) for name in output.names])
    for part in former:
        if part not in wanted and part.is_in(before):
            clauses.append(f"DROP PARTITION FIELD {part.ddl(table, before.fields)}")
    for part, ddl in zip(wanted, wanted_ddl, strict=True):
        if part not in former and not part.is_in(before):
            clauses.append(f"ADD PARTITION FIELD {ddl}")
    current = {**before.properties, _VERSION: str(before.format_version)}
    if differing := {key: value for key, value in properties.items() if current.get(key) != value}:
        clauses.append(f"SET {sql.table_properties(differing)}")
    return SchemaChange(table, before, output, clauses, replaced)


def version_upgrade(table: TableState, fields: Fields) -> list[str]:
    """The ALTER clause that must come before these columns are added, if they need a later format version."""
    version = _format_version(table.name, fields, {})
    is_needed = version > max(table.format_version, 2)
    return [f"SET {sql.table_properties({_VERSION: str(version)})}"] if is_needed else []


def _format_version(table: str, fields: Fields, properties: Mapping[str, str]) -> int:
    """The lowest format version for these columns. Raises if the properties ask for a lower one."""
    variant = next((path for path, each in fields.items() if each.type == "variant"), None)
    if variant and properties.get(_VERSION, "").strip() in ("1", "2"):
        raise IPSError(
            f"{table}: the output column {'.'.join(variant)} is a variant, which needs format version 3, but "
            f"table_properties sets {_VERSION} to {properties[_VERSION]}. Set it to 3, or leave the column "
            "out."
        )
    return 3 if variant else 2


def stored_schema(output: T.StructType, existing: Fields) -> T.StructType:
    """The output's columns as they are stored: nullable, with no collation, and as wide as existing ones."""
    stored = {lowered(path): each.type for path, each in existing.items()}

    def convert(data_type: T.DataType, *path: str) -> T.DataType:
        if isinstance(data_type, T.StructType):
            return struct(data_type, *path)
        if isinstance(data_type, T.ArrayType):
            return T.ArrayType(convert(data_type.elementType, *path, "element"))
        if isinstance(data_type, T.MapType):
            return T.MapType(
                convert(data_type.keyType, *path, "key"), convert(data_type.valueType, *path, "value")
            )
        name, wider = iceberg_type(data_type), stored.get(lowered(path), "")
        name = wider if widens(name, wider) else name
        if name.startswith("decimal"):
            return T.DecimalType(*map(int, name[len("decimal(") : -1].split(",")))
        plain = {"int": T.IntegerType, "long": T.LongType, "double": T.DoubleType, "string": T.StringType}
        return plain[name]() if name in plain else data_type

    def struct(data_type: T.StructType, *path: str) -> T.StructType:
        return T.StructType(
            [T.StructField(f.name, convert(f.dataType, *path, f.name)) for f in data_type.fields]
        )

    return struct(output)


def output_fields(table: str, output: T.StructType) -> dict[Path, schema.Field]:
    """The output's fields in Iceberg's terms. Raises if Iceberg cannot store them."""
    fields = {}
    for path, data_type in parts(output):
        if not is_storable(data_type):
            raise IPSError(
                f"{table}: the output column {'.'.join(path)} has type {data_type.simpleString()}, which "
                "Iceberg cannot store. Cast it to a type that Iceberg has."
            )
        fields[path] = schema.Field(0, iceberg_type(data_type))
    for name in output.names:
        is_own = name.lower().startswith(_OWN_PREFIX) and name not in QUARANTINE_COLUMNS
        if is_own or name.lower() in _METADATA_COLUMNS:
            reason = (
                f"dagster-ips reserves names that start with {_OWN_PREFIX}"
                if is_own
                else "Iceberg reserves that name for a metadata column"
            )
            raise IPSError(
                f"{table}: the output has a column named {name}, and {reason}. Nothing was written. Rename "
                "the column."
            )
    counts = Counter(name.lower() for name in output.names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise IPSError(
            f"{table}: the output has two columns with the same name ({', '.join(repeated)}). Rename one."
        )
    return fields


def _column_changes(target: TableState, output: T.StructType) -> tuple[list[str], dict[str, str]]:
    """The ALTER clauses that add and widen columns, and the replacement for each column that needs one."""
    stored: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, each in target.fields.items():
        stored[path[0].lower()][lowered(path)] = as_spark_sees(each.type)
    clauses, replaced = [], {}
    for column in output.fields:
        in_place = _in_place(stored[column.name.lower()], column.name, column.dataType)
        if in_place is None:
            name = replaced[column.name] = REPLACEMENT_PREFIX + column.name
            in_place = _in_place(stored[name.lower()], name, column.dataType)
            if in_place is None:
                add = f"ADD COLUMN {sql.quote(name)} {sql.type_ddl(column.dataType)}"
                in_place = [f"DROP COLUMN {sql.quote(name)}", add]
        clauses += in_place
    return clauses, replaced


def _column_moves(target: TableState, names: Sequence[str]) -> list[str]:
    """The ALTER clauses that put these columns in order, once the new ones have been added at the end."""
    wanted = [name.lower() for name in names]
    stored = [name.lower() for name in schema.columns(target.fields) if name.lower() in wanted]
    order, clauses = list(dict.fromkeys([*stored, *wanted])), []
    for i, name in enumerate(names):
        if order[i] != wanted[i]:
            order.insert(i, order.pop(order.index(wanted[i])))
            place = f"AFTER {sql.quote(names[i - 1])}" if i else "FIRST"
            clauses.append(f"ALTER COLUMN {sql.quote(name)} {place}")
    return clauses


def _in_place(stored: Mapping[Path, str], name: str, spark_type: T.DataType) -> list[str] | None:
    wanted = dict(parts(T.StructType([T.StructField(name, spark_type)])))
    if not stored.keys() <= set(map(lowered, wanted)):
        return None
    clauses = []
    for path, data_type in wanted.items():
        have, want = stored.get(lowered(path)), iceberg_type(data_type)
        if have is None:
            if len(path) == 1 or lowered(path[:-1]) in stored:
                clauses.append(f"ADD COLUMN {sql.quote(*path)} {sql.type_ddl(data_type)}")
        elif widens(have, want):
            clauses.append(f"ALTER COLUMN {sql.quote(*path)} TYPE {sql.type_ddl(data_type)}")
        elif have != want and not widens(want, have):
            return None
    return clauses
