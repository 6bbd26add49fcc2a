"""Random source tables, and the changes that they go through."""

from dataclasses import dataclass, field

from tests.lake import MERGE_ON_READ
from tests.random_queries.values import draw_types, draw_value

BATCHES = 4
_PARTITIONS = [
    *["", "", "@_date", "years(@_date)", "months(@_ts)", "days(@_ts)", "days(@_ntz)", "@_int", "@_long"],
    *["bucket(4, @_int)", "bucket(3, @_string)", "truncate(1, @_string)", "@_string", "@_bool, years(@_ts)"],
    *["truncate(3, @_id)", "truncate(3, @_id)", "@_decimal"],
]
_WIDER = {"int": "bigint", "float": "double", "decimal(11,2)": "decimal(20,2)"}


@dataclass(frozen=True)
class Table:
    columns: dict
    """Iceberg's types by name."""
    partition_by: str = ""
    properties: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Insert:
    table: str
    rows: list
    """Each row has SQL for its values, by column."""


@dataclass(frozen=True)
class Statement:
    table: str
    sql: str
    """`@` stands for the table."""


@dataclass(frozen=True)
class Compact:
    table: str


@dataclass(frozen=True)
class RollBack:
    table: str
    batches: int
    """How many batches before the last one to go back."""


@dataclass(frozen=True)
class History:
    tables: dict
    batches: list
    """Each batch is a list of steps. The first batch fills the tables."""


def changes_schema(step):
    return isinstance(step, Statement) and " COLUMN " in step.sql


def draw_format(chance, versions):
    """Table properties: a format version, a file format, and copy-on-write or merge-on-read."""
    version, file_format = chance.choice(versions), chance.choice(["parquet"] * 3 + ["orc", "avro"])
    mode = "merge-on-read" if version > 1 and chance.random() < 0.6 else "copy-on-write"
    modes = dict.fromkeys(MERGE_ON_READ, mode)
    return {"format-version": str(version), "write.format.default": file_format, **modes}


def draw_history(chance, has_variants, names="abc", batches=BATCHES):
    sources = [_Source(chance, name, has_variants) for name in names]
    steps = [[step for source in sources for step in source.fill()]]
    for _ in range(1, batches):
        steps.append([step for source in sources for step in source.change()])
    return History({source.name: source.table for source in sources}, steps)


class _Source:
    """Draws the steps of one table, and tracks its columns and the ids of its rows."""

    def __init__(self, chance, name, has_variants):
        self.chance, self.pick, self.name = chance, chance.choice, name
        properties = draw_format(chance, [1, 2, 2, 2, 3, 3])
        is_parquet_v3 = (properties["format-version"], properties["write.format.default"]) == ("3", "parquet")
        self.columns = draw_types(chance, name, has_variant=has_variants and is_parquet_v3)
        self.table = Table(dict(self.columns), self.pick(_PARTITIONS).replace("@", name), properties)
        self.id, self.ids, self.last_id = f"{name}_id", [], 0

    def fill(self):
        is_large = self.chance.random() < 0.1 and self.id not in self.table.partition_by
        sizes = [12] if self.table.partition_by else [5, 4, 3]
        return [self.insert(size * (8 if is_large else 1)) for size in sizes]

    def change(self):
        """Mostly rows both come and go, as one rich batch costs the library no more than a poor one."""
        shares = {self.roll_back: 0.06, self.update: 0.55, self.delete: 0.55, self.delete_by_value: 0.07}
        shares |= {self.insert: 0.85, self.compact: 0.08}
        steps = [change() for change, share in shares.items() if self.chance.random() < share]
        return [*steps, self.alter()] if self.chance.random() < 0.05 else steps

    def insert(self, count=None):
        rows = []
        for _ in range(count or self.pick([1, 2, 4, 5, 6])):
            self.last_id += 1
            self.ids.append(self.last_id)
            row = {name: self._value(kind) for name, kind in self.columns.items()}
            rows.append({**row, self.id: str(self.last_id)})
        return Insert(self.name, rows)

    def _value(self, kind):
        """Draws no -0.0 for ORC, whose reader gives a run of zeros the sign of the first."""
        value = draw_value(self.chance, kind)
        is_orc = self.table.properties["write.format.default"] == "orc"
        return value.replace("'-0.0'", "'0'") if is_orc else value

    def _some_ids(self):
        return self.chance.sample(self.ids, min(len(self.ids), self.pick([1, 3, 4])))

    def _where(self, ids):
        return f"WHERE {self.id} IN ({', '.join(map(str, ids)) or 0})"

    def update(self):
        names = self.chance.sample(list(self.columns)[1:], self.pick([1, 6, 12]))
        values = ", ".join(f"{name} = {self._value(self.columns[name])}" for name in names)
        return Statement(self.name, f"UPDATE @ SET {values} {self._where(self._some_ids())}")

    def delete(self):
        ids = self._some_ids()
        self.ids = [each for each in self.ids if each not in ids]
        return Statement(self.name, f"DELETE FROM @ {self._where(ids)}")

    def delete_by_value(self):
        condition = self.pick([f"{self.name}_date < DATE'2026-01-01'", f"{self.name}_long IS NULL", "true"])
        return Statement(self.name, f"DELETE FROM @ WHERE {condition}")

    def roll_back(self):
        return RollBack(self.name, self.pick([1, 2]))

    def compact(self):
        return Compact(self.name)

    def alter(self):
        alterations = [self._widen] * 3 + [self._add_column, self._add_field, self._drop, self._repartition]
        return Statement(self.name, f"ALTER TABLE @ {self.pick(alterations)()}")

    def _widen(self):
        name = self.pick([name for name, kind in self.columns.items() if kind in _WIDER])
        return f"ALTER COLUMN {name} TYPE {_WIDER[self.columns[name]]}"

    def _add_column(self):
        name = f"{self.name}_new{self.chance.randrange(1000)}"
        self.columns[name] = self.pick(["int", "string", "array<int>"])
        return f"ADD COLUMN {name} {self.columns[name]}"

    def _add_field(self):
        struct, name = f"{self.name}_struct", f"new{self.chance.randrange(1000)}"
        self.columns[struct] = f"{self.columns[struct][:-1]},{name}:int>"
        return f"ADD COLUMN {struct}.{name} int"

    def _drop(self):
        name = self.pick([name for name in self.columns if name.endswith(("float", "list", "map", "bytes"))])
        del self.columns[name]
        return f"DROP COLUMN {name}"

    def _repartition(self):
        return f"ADD PARTITION FIELD bucket({self.chance.randrange(2, 6)}, {self.id})"
