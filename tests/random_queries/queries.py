"""Random queries: operators nested over the tables, with random expressions in each place that takes one."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from tests.random_queries import oracle
from tests.random_queries.expressions import Expressions
from tests.random_queries.probe import Rejected, Sample
from tests.random_queries.registry import registry_of
from tests.random_queries.sql_tree import Sql, expression, item, listed, query
from tests.random_queries.values import can_be_key, can_be_stored

_ATTEMPTS = 5
_KEY = "'0123456789abcdef'"
_DRAWS = ["uuid()", "uuid()", "rand()", "randn()", "uuid(7)", "rand(42)"]
# Each gives another value in every call, from which the second expression recovers its argument.
_SALTED = {
    f"aes_encrypt(CAST({{}} AS STRING), {_KEY})": f"aes_decrypt({{}}, {_KEY})",
    "shuffle(array(CAST({} AS STRING), 'x', 'y'))": "sort_array({})",
}
_COLLECTS = re.compile(r"collect_.*|array_agg")
_DEPENDS_ON_ORDER = re.compile(
    r"(first|last|any)(_value)?|m.._by|mode|listagg|string_agg|.*approx.*|histogram.*|.*sketch.*|.*_agg_.*"
)
_JOINS = ["INNER"] * 4 + ["LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"]
_SET_OPERATIONS = ["UNION ALL"] * 6 + ["UNION", "EXCEPT", "EXCEPT ALL", "INTERSECT", "INTERSECT ALL"]
_FRAMES = {
    "integer": ["2 PRECEDING AND CURRENT ROW", "1 PRECEDING AND 2 FOLLOWING", "1 FOLLOWING AND 3 FOLLOWING"],
    "time": ["INTERVAL 1 DAY PRECEDING AND CURRENT ROW", "CURRENT ROW AND INTERVAL 2 DAYS FOLLOWING"],
}


@dataclass
class Relation:
    maker: "Queries"
    sql: Sql
    kept: tuple = ()
    """Columns that the oracle treats specially. They reach the output, and no expression uses them."""
    has_ties: bool = False
    """Spark chose among tied rows. Each chosen row must reach the output, for the oracle to see."""

    @property
    def is_table(self):
        return str(self.sql) in self.maker.tables

    @property
    def source(self):
        return self.sql if self.is_table else query("({})", self.sql)

    @cached_property
    def sample(self):
        return self.maker.tables.get(str(self.sql)) or self.maker.sample_of(self.sql)

    @cached_property
    def draw(self):
        names = [name for name in self.sample.kinds if name not in self.kept]
        return Expressions(
            self.maker.chance, registry_of(self.maker.spark), self.sample, names, self.maker.focus
        )


class Queries:
    def __init__(self, spark, chance, tables, focus):
        """`tables` has a sample of each table. `focus` is a pattern for the types to use most."""
        self.focus = focus
        self.spark, self.chance, self.pick, self.tables = spark, chance, chance.choice, tables
        self.readings = {}
        """How the oracle must read each column that has no single right value."""
        self._numbers, self._samples = count(1), count(1)

    def sample_of(self, sql):
        return Sample(self.spark, sql, f"sample{next(self._samples)}")

    def draw(self):
        """A query that runs on the samples, and has rows. Raises `Rejected` otherwise."""
        if self.chance.random() < 0.2:
            rows = self._applied(self.pick([self.tied, self.drawn, self.salted]))
            depths = [1, 2] if rows.has_ties else [0, 1, 1, 1] if oracle.ROW_ID in rows.kept else [0, 0, 1]
            rows = self._nested(rows, self.pick(depths))
        else:
            rows = self.filter(self._table()) if self.chance.random() < 0.45 else self._table()
            rows = self._nested(rows, self.pick([1] * 7 + [2, 2, 3] + ([] if rows.is_table else [0, 0])))
        is_wide = len(rows.sample.kinds) >= 8 and self.chance.random() < 0.97
        rows = self._storable(self.project(rows) if is_wide else rows)
        rows.sample.require_rows()
        return rows

    def _storable(self, rows):
        kinds = rows.sample.kinds
        if all(map(can_be_stored, kinds.values())):
            return rows
        items = (item(n) if can_be_stored(kind) else item(n, f"string({n})") for n, kind in kinds.items())
        return self._select(rows, items)

    def _nested(self, rows, depth):
        for _ in range(depth):
            if rows.has_ties:
                operators = [self.window, self.join]
            elif rows.kept:
                operators = [self.filter, self.project, self.window] + [self.join] * 6
            else:
                operators = [self.project, self.explode, self.distinct, self.limit, self.latest]
                operators += [self.filter, self.subquery, self.window] * 2
                operators += [self.set_operation, self.join, self.aggregate] * 6
            rows = self._applied(self.pick(operators), rows)
        return rows

    def _applied(self, operator, *rows):
        """Tries the same operator again. A new draw of the whole query would favour the simple ones."""
        for _ in range(_ATTEMPTS):
            with suppress(Rejected):
                result = operator(*rows)
                result.sample.require_rows()
                return result
        raise Rejected

    def _table(self):
        return Relation(self, query(self.pick(list(self.tables))))

    def _name(self, reading=None):
        name = f"c{next(self._numbers)}"
        if reading:
            self.readings[name] = reading
        return name

    def _some_columns(self, rows, counts=(1, 2, 3), *, is_key=False):
        names = (rows.draw.column_name(is_key=is_key) for _ in range(self.pick(counts)))
        return list(dict.fromkeys(filter(None, names)))

    def _select(self, rows, items, rest="", *parts, kept=None):
        sql = query(f"SELECT {{}} FROM {{}}{rest}", listed(items), rows.source, *parts)
        return Relation(self, sql, rows.kept if kept is None else tuple(kept), rows.has_ties)

    def _beside(self, rows):
        """Another relation, whose columns have other names."""
        others = [name for name in self.tables if f"{name}_id" not in rows.sample.kinds] or list(self.tables)
        other = Relation(self, query(self.pick(others if self.chance.random() < 0.9 else list(self.tables))))
        if self.chance.random() < 0.2:
            other = self.pick([self.filter, self.filter, self.aggregate, self.distinct, self.latest])(other)
        if other.sample.kinds.keys() & rows.sample.kinds.keys():
            names = self._some_columns(other, [8])
            return self._select(other, (item(self._name(), name) for name in names), kept=())
        return other

    def filter(self, rows):
        filtered = self._select(rows, ["*"], " WHERE {}", rows.draw.condition())
        # This saves sampling again. Otherwise later expressions may rely on the filter not to fail.
        if self.chance.random() < 0.7:
            filtered.draw = rows.draw
        return filtered

    def project(self, rows):
        computed = [item(self._name(), rows.draw.value().sql) for _ in range(self.pick([0, 1, 2]))]
        made = [name for name in rows.sample.kinds if name.startswith("c") and "_" not in name]
        names = dict.fromkeys([*rows.kept, *made[-3:], *self._some_columns(rows)])
        return self._select(rows, [*map(item, names), *computed])

    def explode(self, rows):
        value = rows.draw.value(["array", "map"], depths=(0, 0, 1))
        sql = value.sql if value.family in ("array", "map") else expression("array({}, NULL)", value.sql)
        names = [self._name() for _ in range(2 if value.family == "map" else 1)]
        view = f" LATERAL VIEW {self.pick(['', 'OUTER '])}explode({{}}) AS {', '.join(names)}"
        return self._select(rows, map(item, [*self._some_columns(rows), *names]), view, sql)

    def distinct(self, rows):
        items = listed(item(self._name(), rows.draw.key().sql) for _ in range(self.pick([1, 2])))
        return Relation(self, query("SELECT DISTINCT {} FROM {}", items, rows.source))

    def _measure(self, rows):
        """An aggregate call, and a name for its column."""
        sql, function, kind = rows.draw.aggregate()
        if _COLLECTS.fullmatch(function):
            return sql, self._name("sort_array({})" if can_be_key(kind) else "size({})")
        if _DEPENDS_ON_ORDER.fullmatch(function):
            return sql, self._name(oracle.ANY_VALUE)
        is_rounded = "double" in kind and function not in ("min", "max")
        return sql, self._name(oracle.ROUNDED if is_rounded else None)

    def aggregate(self, rows):
        keys = [item(self._name(), rows.draw.key().sql) for _ in range(self.pick([0, 1, 1, 1, 1, 1, 2, 2]))]
        measures = [item(self._name(), "count(*)")] if self.chance.random() < 0.3 else []
        for _ in range(self.pick([1, 2, 3])):
            sql, name = self._measure(rows)
            if self.chance.random() < 0.1:
                sql = expression("{} FILTER (WHERE {})", sql, rows.draw.condition())
            measures.append(item(name, sql))
        kept = [each.parts[-1] for each in measures if each.parts[-1] in self.readings]
        having = " HAVING count(*) > 1" if self.chance.random() < 0.12 else ""
        if keys and self.chance.random() < 0.1:
            groups = listed(key.parts[0] for key in keys)
            rest = f" GROUP BY {self.pick(['ROLLUP', 'CUBE'])} ({{}}){having}"
            return self._select(rows, [*keys, *measures], rest, groups, kept=kept)
        return self._select(rows, [*keys, *measures], f" GROUP BY ALL{having}", kept=kept)

    def _partition(self, rows, counts):
        keys = [rows.draw.key().sql for _ in range(self.pick(counts))]
        return Sql("clause", ("PARTITION BY ", listed(keys), " ")) if keys else ""

    def _total_order(self, rows, names):
        """An order that leaves ties only among rows that are equal in these columns."""
        return Sql("clause", (rows.draw.order(), *(f", {name}" for name in names)))

    def window(self, rows):
        names = self._some_columns(rows, is_key=True)
        if self.chance.random() < 0.5:
            call, name = self._measure(rows)
            key = rows.draw.key(["integer", "time"])
            frames = ["UNBOUNDED PRECEDING AND CURRENT ROW", *_FRAMES.get(key.family, ())]
            frame = f"ORDER BY {{}}{self.pick(['', ' DESC'])} RANGE BETWEEN {self.pick(frames)}"
            order = self.pick(["", expression(frame, key.sql), expression(frame, key.sql)])
        else:
            (call, function), name = rows.draw.window_function(), self._name()
            if rows.kept and "rank" not in function:
                call, function = expression("rank()"), "rank"
            keys = rows.draw.order() if "rank" in function else self._total_order(rows, names)
            order = Sql("clause", ("ORDER BY ", keys))
            # Among ties, an argument must be equal too.
            if function in ("lag", "lead", "nth_value") and names:
                call = expression(f"{function}({self.pick(names)}, {self.pick([1, 2])})")
        over = expression("{} OVER ({}{})", call, self._partition(rows, [0, 1, 1, 1, 2]), order)
        kept = [*rows.kept, *([name] if name in self.readings else [])]
        return self._select(rows, [*map(item, [*rows.kept, *names]), item(name, over)], kept=kept)

    def _first_of_each(self, rows, names, partition, order):
        number = self._name()
        over = expression("row_number() OVER ({}ORDER BY {})", partition, order)
        ranked = self._select(rows, [*map(item, names), item(number, over)])
        return self._select(ranked, map(item, names), f" WHERE {number} {self.pick(['= 1', '= 1', '<= 2'])}")

    def latest(self, rows):
        key, *others = names = self._some_columns(rows, [3, 4], is_key=True) or [None]
        if others and self.chance.random() < 0.6:
            order = ", ".join(f"{name} DESC" for name in others)
            return self._first_of_each(rows, names, f"PARTITION BY {key} ", order)
        return self._first_of_each(rows, names, self._partition(rows, [1, 2]), self._total_order(rows, names))

    def limit(self, rows):
        names = self._some_columns(rows, is_key=True)
        rest = f" ORDER BY {{}} LIMIT {self.pick([1, 3, 6])}{self.pick(['', '', ' OFFSET 1'])}"
        return self._select(rows, map(item, names), rest, self._total_order(rows, names))

    def set_operation(self, rows):
        how, other = self.pick(_SET_OPERATIONS), self._beside(rows)
        left, right = [], []
        for _ in range(self.pick([1, 2, 3])):
            families = ["struct"] if self.chance.random() < 0.2 else None
            value = rows.draw.value(families, is_key=how != "UNION ALL", depths=(0, 0, 0, 1))
            name = self._name()
            if twin := other.draw.sample.value(other.draw.twin_of(value, rows.draw)):
                left.append(item(name, value.sql))
                right.append(item(name, twin.sql))
        if not left:
            raise Rejected
        sides = self._select(rows, left).sql, self._select(other, right).sql
        return Relation(self, query(f"{{}} {how} {{}}", *sides))

    def _key_pair(self, rows, other):
        first, second = self.chance.sample([rows, other], 2)
        key = first.draw.key()
        pair = key.sql, second.draw.match_for(key, first.draw).sql
        return pair if first is rows else pair[::-1]

    def _on(self, rows, other):
        sign = self.pick(["="] * 8 + ["<=>", "<=>", "<"])
        on = expression(f"{{}} {sign} {{}}", *self._key_pair(rows, other))
        if self.chance.random() < 0.15:
            second = expression(f"{{}} {self.pick(['=', '<=', '!='])} {{}}", *self._key_pair(rows, other))
            return expression("{} AND {}", on, second)
        return expression("{} AND {}", on, other.draw.condition()) if self.chance.random() < 0.1 else on

    def join(self, rows):
        other = self._beside(rows)
        how, sides = self.pick(_JOINS), self.chance.sample([rows, other], 2)
        if rows.has_ties:
            how, sides = "LEFT", [rows, other]
        visible = sides[:1] if how in ("SEMI", "ANTI") else sides
        kept = tuple(name for side in visible for name in side.kept)
        names = [*kept, *(name for side in visible for name in self._some_columns(side))]
        parts = listed(map(item, names)), sides[0].source, sides[1].source, self._on(rows, other)
        return Relation(
            self, query(f"SELECT {{}} FROM {{}} {how} JOIN {{}} ON {{}}", *parts), kept, rows.has_ties
        )

    def subquery(self, rows):
        other, negation = self._beside(rows), self.pick(["", "NOT "])
        outer, inner = self._key_pair(rows, other)
        exists = f"{negation}EXISTS (SELECT 1 FROM {{}} WHERE {{}} = {{}})"
        exists = expression(exists, other.source, outer, inner)
        condition = self.pick(
            [
                exists,
                expression("{} OR {}", rows.draw.condition(), exists),
                expression(f"{{}} {negation}IN (SELECT {{}} FROM {{}})", outer, inner, other.source),
                expression("{} < (SELECT max({}) FROM {})", outer, inner, other.source),
                expression("(SELECT count(*) FROM {} WHERE {} = {}) < 2", other.source, outer, inner),
            ]
        )
        return self._select(rows, map(item, self._some_columns(rows, [3, 5])), " WHERE {}", condition)

    def _traced(self, *items):
        """A table whose id is kept as `row_id`, by which the oracle tells what happened to each row."""
        table = self._table()
        names = self._some_columns(table, [6])
        renamed = [item(self._name(), name) for name in names]
        kept = (oracle.ROW_ID, *(each.parts[-1] for each in items))
        return self._select(table, [item(oracle.ROW_ID, f"{table.sql}_id"), *renamed, *items], kept=kept)

    def tied(self):
        rows = self._traced()
        names = [oracle.ROW_ID, *self._some_columns(rows, [3])]
        # Few values, so that there are ties.
        order = expression(f"{{}} DESC{oracle.TIES}", rows.draw.condition())
        how = self.pick(["limit", "limit", "row_number", "first"])
        if how == "limit":
            chosen = self._select(
                rows, map(item, names), f" ORDER BY {{}} LIMIT {self.pick([1, 1, 2, 4])}", order
            )
        elif how == "row_number":
            chosen = self._first_of_each(rows, names, self._partition(rows, [0, 1, 1]), order)
        else:
            items = [item(self._name(), rows.draw.key().sql), item(oracle.ROW_ID, oracle.FIRST)]
            chosen = self._select(rows, items, " GROUP BY ALL")
        chosen.has_ties = True
        return chosen

    def drawn(self):
        return self._traced(item(self._name(oracle.DRAWN), self.pick(_DRAWS)))

    def salted(self):
        rows = self.pick([self.distinct, self.distinct, self.latest, self.filter])(self._table())
        form = self.chance.choices(list(_SALTED), [3, 1])[0]
        name, value = self._name(_SALTED[form]), expression(form, rows.draw.value(depths=(0,)).sql)
        names = [*rows.kept, *self._some_columns(rows, [0, 0, 0, 2])]
        return self._select(rows, [*map(item, names), item(name, value)], kept=[*rows.kept, name])
