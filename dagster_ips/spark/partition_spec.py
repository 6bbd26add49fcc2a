"""The `partition_by` argument, as fields of an Iceberg partition spec."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg import schema
from dagster_ips.iceberg.schema import Fields
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql

_TIME_TRANSFORMS = {f"{unit}{s}": unit for unit in ("year", "month", "day", "hour") for s in ("", "s")}
_TIME_TRANSFORMS |= {"date": "day", "date_hour": "hour"}
# For each transform, the prefixes of the Iceberg type names that it accepts.
_ACCEPTED_TYPES = {
    **dict.fromkeys(("year", "month", "day"), ("date", "timestamp")),
    "hour": ("timestamp",),
    "bucket": ("int", "long", "decimal", "date", "time", "string", "uuid", "fixed", "binary"),
    "truncate": ("int", "long", "decimal", "string", "binary"),
}


@dataclass(frozen=True)
class PartitionField:
    column: str
    transform: str
    """As in Iceberg's metadata, such as `identity`, `day` or `bucket[16]`."""

    @classmethod
    def parse(cls, table: str, text: str) -> PartitionField:
        call = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text)
        if not call:
            return cls(_unquoted(text), "identity")
        name, inside = call[1].lower(), call[2]
        if name in _TIME_TRANSFORMS or name == "identity":
            return cls(_unquoted(inside), _TIME_TRANSFORMS.get(name, name))
        sized = re.fullmatch(r"\s*(?P<n>[1-9]\d*)\s*,(?P<c>.+)", inside)
        sized = sized or re.fullmatch(r"(?P<c>.+),\s*(?P<n>[1-9]\d*)\s*", inside)
        if name in ("bucket", "truncate") and sized:
            return cls(_unquoted(sized["c"]), f"{name}[{sized['n']}]")
        raise DefinitionError(
            f"{table}: partition_by has {text!r}, which is not an Iceberg transform. Use a column, "
            "years(c), months(c), days(c), hours(c), bucket(n, c) or truncate(n, c)."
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
                f"{fields[path].type}. Cast the column to one of {list(_ACCEPTED_TYPES[name])}, or use "
                "another transform."
            )
        return f"{name}({size}, {sql.quote(*path)})" if size else f"{name}s({sql.quote(*path)})"

    def fits(self, fields: Fields) -> bool:
        path, name = schema.find(fields, self.column), self.transform.partition("[")[0]
        return path is not None and fields[path].type.startswith(_ACCEPTED_TYPES.get(name, ""))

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
