"""Seeded random queries, and random histories of the tables that they read.

Every table and every operator has the columns k, s, d, v and x, so operators nest in any order. Each query
has one right result: its doubles are halves, which sum exactly, and its orders leave ties only among twins.
"""

import random
import re
from contextlib import ExitStack, suppress

from tests import faults
from tests.derived import Derived
from tests.histories import SOURCE_FORMATS, SPARK_DEFAULTS, TARGET_FORMATS
from tests.lake import AS_IF_LARGE

TABLES = ["a", "b", "c"]
TYPES = {"k": "INT", "s": "STRING", "d": "DATE", "v": "DECIMAL(12,2)", "x": "DOUBLE"}
VALUES = {
    "k": ["1", "2", "3", "4", "NULL"],
    "s": ["'p'", "'q'", "'P'", "''", "NULL"],
    "d": [*(f"DATE'2026-{day}'" for day in ("01-01", "01-02", "01-04", "02-01")), "NULL"],
    "v": ["1", "-1", "0", "2.5", "7", "NULL"],
    "x": ["0.5", "0.5", "2", "-2", "0", "double('-0.0')", "double('NaN')", "NULL"],
}
CONDITIONS = ["k < 3", "k != 2", "v > 0", "s = 'p' OR k IS NULL", "d >= DATE'2026-01-02'", "x < 1", "v != k"]
PROJECTIONS = {
    "k": ["k % 2", "k + 1", "coalesce(k, 0)", "day(d)", "length(s)", "1"],
    "s": ["upper(s)", "string(k)", "coalesce(s, 'p')"],
    "d": ["d + 1", "trunc(d, 'month')", "date_add(d, k % 3)"],
    "v": ["-v", "k", "IF(x > 0, v, 1)"],
    "x": ["-x", "k / 2"],
}
MEASURES = {
    "k": ["count(*)", "count(v)", "sum(k)", "max(k)", "count(DISTINCT s)", "count(*) FILTER (WHERE v > 0)"],
    "s": ["min(s)", "max(s)"],
    "d": ["min(d)", "max(d)"],
    "v": ["sum(v)", "sum(v)", "avg(v)", "min(v)", "avg(k)", "sum(v) FILTER (WHERE k < 3)"],
    "x": ["sum(x)", "max(x)", "round(avg(x))", "count(*)"],
}
TOTAL_ORDER = "k, s, d, v, x"
WINDOWS = [
    "rank() OVER ({by} ORDER BY v)",
    "sum(v) OVER ({by})",
    "sum(v) OVER ({by} ORDER BY d)",
    "sum(v) OVER ({by} ORDER BY d RANGE BETWEEN 2 PRECEDING AND CURRENT ROW)",
    "count(*) OVER ({by} ORDER BY k DESC RANGE BETWEEN 1 PRECEDING AND 2 FOLLOWING)",
    f"row_number() OVER ({{by}} ORDER BY {TOTAL_ORDER})",
    f"lag(v) OVER ({{by}} ORDER BY {TOTAL_ORDER})",
]
JOIN_TERMS = ["l.k = r.k"] * 4 + [
    "l.k <=> r.k",
    "l.s = r.s",
    "l.d = r.d",
    "l.x = r.x",
    "l.k + 1 = r.k",
    "l.k = r.v",
    "trunc(l.d, 'month') = r.d",
    "l.v < r.v",
]
# In these, `l` is the outer row, and `{r}` a query with the alias `r`.
SUBQUERY_CONDITIONS = [
    "EXISTS (SELECT 1 FROM {r} WHERE {on})",
    "NOT EXISTS (SELECT 1 FROM {r} WHERE {on})",
    "l.v > 2 OR EXISTS (SELECT 1 FROM {r} WHERE {on})",
    "l.k IN (SELECT r.k FROM {r})",
    "l.k NOT IN (SELECT r.k FROM {r} WHERE r.v > 0)",
    "l.v >= (SELECT avg(r.v) FROM {r})",
    "l.v < (SELECT max(r.v) FROM {r} WHERE r.k = l.k)",
    "(SELECT count(*) FROM {r} WHERE r.s = l.s) < 2",
]


def _columns(**expressions):
    return ", ".join(
        f"CAST({expressions[name]} AS {kind}) AS {name}" if name in expressions else name
        for name, kind in TYPES.items()
    )


class Queries:
    def __init__(self, chance):
        self.chance, self.pick = chance, chance.choice

    def query(self, depth):
        """SQL in which `{a}` stands for a table."""
        if depth == 0:
            return f"SELECT {_columns()} FROM {{{self.pick(TABLES)}}}"
        operators = [self.filter, self.project, self.explode, self.distinct, self.limit, self.set_operation]
        operators += [self.window, self.subquery, self.latest] * 2 + [self.join, self.aggregate] * 4
        return self.pick(operators)(f"({self.query(depth - 1)})", depth)

    def _other(self, depth):
        return f"({self.query(self.chance.randrange(depth))})"

    def _keys(self):
        return self.chance.sample("kkksddx", self.pick([0, 1, 1, 1, 1, 2, 2]))

    def _on(self):
        return " AND ".join(self.chance.sample(JOIN_TERMS, self.pick([1, 1, 2])))

    def filter(self, rows, _):
        return f"SELECT * FROM {rows} WHERE {self.pick(CONDITIONS)}"

    def project(self, rows, _):
        changed = {name: self.pick(PROJECTIONS[name]) for name in self.chance.sample(list(TYPES), 2)}
        return f"SELECT {_columns(**changed)} FROM {rows}"

    def explode(self, rows, _):
        items = "filter(array(k, k % 2), each -> each > 0)"
        view = f"LATERAL VIEW {self.pick(['', 'OUTER'])} explode({items}) AS item"
        return f"SELECT {_columns(k='item')} FROM {rows} {view}"

    def distinct(self, rows, _):
        return f"SELECT DISTINCT {_columns(v='1', d='NULL')} FROM {rows}"

    def limit(self, rows, _):
        return f"SELECT * FROM {rows} ORDER BY v DESC, {TOTAL_ORDER} LIMIT {self.pick([1, 3, 6])}"

    def set_operation(self, rows, depth):
        how = self.pick(["UNION ALL", "UNION ALL", "UNION", "EXCEPT", "EXCEPT ALL", "INTERSECT"])
        columns = _columns() if how.startswith("UNION") else _columns(s="'p'", d="NULL", v="1", x="2")
        return f"SELECT {columns} FROM {rows} {how} SELECT {columns} FROM {self._other(depth)}"

    def window(self, rows, _):
        keys = ", ".join(sorted(set(self._keys())))
        value = self.pick(WINDOWS).format(by=keys and f"PARTITION BY {keys}")
        query = f"SELECT {_columns(v=value)} FROM {rows}"
        return self.pick([query, query, f"SELECT * FROM ({query}) WHERE v <= 1"])

    def latest(self, rows, _):
        keys = sorted({self.pick("ksd"), *self._keys()})
        order = ", ".join(f"{name} DESC" for name in "vdks" if name not in keys)
        rows = rows if "x" in keys else f"(SELECT {_columns(x='1')} FROM {rows})"
        ranked = (
            f"SELECT *, row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY {order}) n FROM {rows}"
        )
        return f"SELECT {_columns()} FROM ({ranked}) WHERE n = 1"

    def aggregate(self, rows, _):
        keys = sorted(set(self._keys()))
        # Without a cast around each measure, the target itself can hold the partial results.
        measures = {name: self.pick(MEASURES[name]) for name in TYPES if name not in keys}
        plain = ", ".join(f"{measures.get(name, name)} AS {name}" for name in TYPES)
        groups = ", ".join(keys)
        groups = groups and f"GROUP BY {self.pick([groups] * 5 + [f'ROLLUP ({groups})'])}"
        having = self.pick(["", "", "", "HAVING count(*) > 1"])
        columns = plain if "avg" not in plain and self.chance.random() < 0.7 else _columns(**measures)
        return f"SELECT {columns} FROM {rows} {groups} {having}"

    def join(self, rows, depth):
        how = self.pick(["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
        forms = ["l.{0}"] if how in ("SEMI", "ANTI") else ["l.{0}", "r.{0}"] * 2 + ["coalesce(l.{0}, r.{0})"]
        columns = _columns(**{name: self.pick(forms).format(name) for name in TYPES})
        left, right = self.chance.sample([rows, self._other(depth)], 2)
        return f"SELECT {columns} FROM {left} l {how} JOIN {right} r ON {self._on()}"

    def subquery(self, rows, depth):
        condition = self.pick(SUBQUERY_CONDITIONS).format(r=f"{self._other(depth)} r", on=self._on())
        return f"SELECT * FROM {rows} l WHERE {condition}"


class History:
    """Three tables that all change in each batch."""

    def __init__(self, lake, chance):
        self.lake, self.chance, self.pick = lake, chance, chance.choice
        columns = ", ".join(f"{name} {kind}" for name, kind in TYPES.items())
        self.heads = {}
        for table in TABLES:
            lake.create(table, columns, self.pick([None, "d", "bucket(2, k)"]), self.pick(SOURCE_FORMATS))
            self.append(table, count=7)
            self.heads[table] = [lake.head(table)]

    def change(self):
        for table in TABLES:
            changes = [self.append, self.update, self.delete] * 3 + [self.roll_back, self.compact]
            for change in self.chance.sample(changes, self.pick([1, 1, 2])):
                change(table)
            self.heads[table].append(self.lake.head(table))

    def _value(self, column):
        return f"CAST({self.pick(VALUES[column])} AS {TYPES[column]})"

    def _where(self):
        column = self.pick("ksdv")
        return f"{column} <=> {self._value(column)}"

    def append(self, table, count=2):
        self.lake.insert(table, ", ".join(f"({', '.join(map(self._value, TYPES))})" for _ in range(count)))

    def update(self, table):
        column = self.pick(list(TYPES))
        self.lake.sql(f"UPDATE @{table} SET {column} = {self._value(column)} WHERE {self._where()}")

    def delete(self, table):
        self.lake.sql(f"DELETE FROM @{table} WHERE {self.pick([self._where()] * 9 + ['true'])}")

    def roll_back(self, table):
        self.lake.rollback(table, self.pick(self.heads[table]))

    def compact(self, table):
        self.append(table)
        self.lake.compact(table)


def explore(lake, seed, queries, batches):
    """Follow some queries through one history. Returns how many batches changed a query's result."""
    chance = random.Random(seed)
    history, assets, results, changed = History(lake, chance), {}, {}, 0
    for i in range(queries):
        query = Queries(chance).query(chance.choice([1, 2, 2, 3]))
        layout = {
            "table_properties": chance.choice(TARGET_FORMATS),
            "partition_by": chance.choice([[], ["d"]]),
        }
        names = sorted(set(re.findall(r"{(\w)}", query)))
        assets[f"out{i}: {query}"] = Derived(lake, query, names, table=f"out{i}", **layout)
    for batch in range(batches + 1):
        if batch:
            history.change()
        for label, derived in assets.items():
            with ExitStack() as settings:
                lake.tune(
                    **chance.choice([{}, {"small_table_rows": 0}, {**AS_IF_LARGE, "small_table_rows": 0}])
                )
                for setting in SPARK_DEFAULTS.items() if chance.random() < 0.1 else ():
                    settings.enter_context(lake.setting(*setting))
                step = chance.choice([None] * 15 + ["state written", "rows removed", "staged"])
                try:
                    rows = repr(_run(derived, "incremental" if batch else "full", step))
                except Exception as error:
                    raise AssertionError(f"seed {seed}, batch {batch}, {label}") from error
            changed += results.get(label, rows) != rows
            results[label] = rows
    return changed


def _run(derived, mode, crash_at):
    if crash_at:
        with faults.killed_at(crash_at), suppress(faults.Crash):
            derived.lake.run(derived.asset)
    run = derived.lake.run(derived.asset)
    # With no work, the crashed run had ended before its step, or the history changed nothing.
    assert run["mode"] in (mode, "noop"), run["reason"]
    return derived.require_equal()
