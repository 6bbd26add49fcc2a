"""Random expressions over a relation. Each starts as a column, and grows by one function at a time."""

import re

from tests.random_queries.probe import Rejected
from tests.random_queries.sql_tree import Sql, expression, listed, substituted
from tests.random_queries.values import can_be_key, family_of, fields_of

_ATTEMPTS = 4
_UNITS = ["year", "quarter", "month", "week"]
# The library reads these forms to skip files, or Spark's optimizer rewrites them.
_FORMS = {
    "time": [
        *["year({})", "to_date({})", "CAST({} AS DATE)"] * 4,
        *(f"trunc({{}}, '{unit}')" for unit in _UNITS),
        *(f"date_trunc('{unit}', {{}})" for unit in [*_UNITS, "day", "hour"]),
        *["month({})", "unix_date({})", "({} + INTERVAL 1 DAY)", "({} - DATE'2026-01-01')"],
    ],
    "integer": ["CAST({} AS BIGINT)"] * 4 + ["({} + 1)", "({} % 2)", "(- {})", "({} / 2)", "coalesce({}, 0)"],
    "fraction": ["(- {})", "({} * 0)", "({} + 1)", "round({})", "coalesce({}, 0)"],
    "string": ["upper({})", "substring({}, 1, 1)", "({} || 'a')", "length({})", "coalesce({}, 'a')"],
    "array": ["get({}, 0)", "size({})", "exists({}, each -> each IS NULL)"],
    "map": ["try_element_at({}, 'a')", "map_values({})", "map_entries({})"],
    "variant": ["try_variant_get({}, '$.a', 'int')", "to_json({})"],
}
_NUMBERS = ["TINYINT", "INT", "BIGINT", "BIGINT", "FLOAT", "DOUBLE", "DECIMAL(10,2)", "DECIMAL(38,18)"]
_TIMES = ["DATE", "TIMESTAMP", "TIMESTAMP_NTZ"]
_CASTS = {
    "integer": [*_NUMBERS, "STRING", "BOOLEAN", "TIMESTAMP"],
    "fraction": [*_NUMBERS, "STRING"],
    "time": [*_TIMES, *_TIMES, "STRING", "BIGINT"],
    "string": ["INT", "DOUBLE", *_TIMES, "BINARY"],
    "boolean": ["INT", "STRING"],
}
_COMPARISONS = ["=", "<", "<=", "<=", ">", ">", ">=", ">=", "!=", "<=>"]
# The functions of a time column through which a filter or a key can still skip files.
_PERIODS = ["year({})", "year({})", "to_date({})", "to_date({})", "trunc({}, '@')", "date_trunc('@', {})"]
_WIDER = {"int": ["BIGINT"] * 4 + ["DOUBLE"], "float": ["DOUBLE"], "date": ["TIMESTAMP", "TIMESTAMP_NTZ"]}
_COMMON_AGGREGATES = ["sum", "sum", "count", "avg", "avg", "min", "max"]


class Expressions:
    def __init__(self, chance, registry, sample, names, focus):
        """`names` are the columns that an expression may use. Most are of the types that `focus` matches."""
        self.focus = focus
        self.chance, self.pick, self.registry, self.sample = chance, chance.choice, registry, sample
        self.kinds = {name: sample.kinds[name] for name in names}

    def column_name(self, families=None, *, is_key=False):
        """`None` if no column fits."""
        names = [
            name
            for name, kind in self.kinds.items()
            if (not families or family_of(kind) in families) and (can_be_key(kind) or not is_key)
        ]
        focused = [name for name in names if re.match(self.focus, self.kinds[name])]
        return self.pick(focused if focused and self.chance.random() < 0.6 else names) if names else None

    def value(self, families=None, *, is_key=False, depths=(0, 1, 1, 2, 2, 3)):
        """An expression that starts from a column of these families, if there is one."""
        name = self.column_name(families, is_key=is_key) or self.column_name(is_key=is_key)
        if not (found := name and self.sample.value(expression(name))):
            raise Rejected
        for _ in range(self.pick(depths)):
            for _ in range(_ATTEMPTS):
                grown = self.sample.value(self._grown(found))
                is_varied = grown and len(grown.texts) >= min(2, len(found.texts))
                if is_varied and (can_be_key(grown.kind) or not is_key):
                    found = grown
                    break
        return found

    def key(self, families=None):
        if self.chance.random() < 0.55:
            return self._prunable(families)
        return self.value(families, is_key=True, depths=(0, 1, 1, 2, 2))

    def _prunable(self, families=None):
        """A column, a struct's field or a period of time, perhaps widened. Iceberg may skip files by it."""
        value = self.value(families, is_key=True, depths=(0,))
        if value.family == "struct":
            value = self.sample.value(self._form(value)) or value
        if value.family == "time" and self.chance.random() < 0.85:
            form = self.pick(_PERIODS).replace("@", self.pick(_UNITS))
            value = self.sample.value(expression(form, value.sql)) or value
        if value.kind in _WIDER and self.chance.random() < (0.6 if value.kind == "int" else 0.2):
            form = f"CAST({{}} AS {self.pick(_WIDER[value.kind])})"
            value = self.sample.value(expression(form, value.sql)) or value
        return value

    def _grown(self, value):
        ways = [self._call] * 4 + [self._form] * 5 + [self._cast] * 2 + [self._combined]
        return self.pick(ways)(value)

    def _form(self, value):
        if value.family == "struct" and (fields := fields_of(value.kind)):
            return expression(f"{{}}.{self.pick(fields)[0]}", value.sql)
        forms = _FORMS.get(value.family)
        return expression(self.pick(forms), value.sql) if forms else self._call(value)

    def _cast(self, value):
        kind = self.pick(_CASTS.get(value.family, ["STRING"]))
        return expression(f"{self.pick(['CAST', 'CAST', 'TRY_CAST'])}({{}} AS {kind})", value.sql)

    def _combined(self, value):
        like, other = expression(self.column_name([value.family]) or "NULL"), expression(self.column_name())
        return self.pick(
            [
                expression("coalesce({}, {})", value.sql, like),
                expression("CASE WHEN {} THEN {} ELSE {} END", self._comparison(value), value.sql, like),
                expression(f"({{}} {self.pick('+-*/%&')} {{}})", value.sql, like),
                expression("struct({}, {})", value.sql, other),
                expression("array({}, {})", value.sql, like),
                expression("map('a', {})", value.sql),
            ]
        )

    def _call(self, value):
        """A function of the registry, with the value for an argument of its family, or now and then any."""
        scalars, family = self.registry.scalars, value.family
        if family == "fraction":
            family = self.pick(["fraction", "integer"])
        if family not in scalars or self.chance.random() < 0.1:
            family = self.pick(["any", "string", "integer"])
        call = self._one_of(scalars[family])
        place = self.pick([i for i, each in enumerate(call.families) if each == family][:2])
        return self._filled(call, {place: value.sql})

    def _one_of(self, calls):
        return self.pick(calls[self.pick(sorted(calls))])

    def _filled(self, call, given):
        arguments = []
        for i, (text, family) in enumerate(zip(call.arguments, call.families, strict=True)):
            name = None
            if family == "any":
                name = self.column_name(["integer", "fraction"])
            elif family != "fixed" and self.chance.random() < 0.25:
                name = self.column_name([family])
            arguments += [", ", given.get(i) or Sql("expression", (name or text,))]
        return Sql("expression", (f"{call.name}(", *arguments[1:], ")"))

    def _literal(self, value):
        """One of the value's own results, so that a comparison with it falls on a boundary."""
        if not value.texts or value.family in ("struct", "array", "map", "variant", "binary"):
            return self.column_name([value.family]) or "NULL"
        text = self.pick(value.texts).replace("\\", "\\\\").replace("'", "\\'")
        return f"'{text}'" if value.kind == "string" else f"CAST('{text}' AS {value.kind})"

    def _comparison(self, value):
        one, other, sign = self._literal(value), self._literal(value), self.pick(_COMPARISONS)
        tests = [f"{sign} {one}"] * 14 + [f"IN ({one}, {other})", f"NOT IN ({one}, {other})"]
        tests += [f"BETWEEN {one} AND {other}", "IS NULL", "IS NOT NULL", f"IS DISTINCT FROM {one}"]
        tests += [f"{sign} {self.column_name([value.family]) or one}"]
        tests += ["LIKE 'a%'", "NOT LIKE 'a%'"] if value.family == "string" else []
        return Sql("expression", ("(", value.sql, f" {self.pick(tests)})"))

    def condition(self):
        """A condition that some rows meet."""
        for _ in range(_ATTEMPTS):
            is_prunable = self.chance.random() < 0.65
            found = self._comparison(self._prunable() if is_prunable else self.value(depths=(1, 1, 2)))
            if self.chance.random() < 0.15:
                other = self._comparison(self.value(depths=(0, 0, 1)))
                found = expression(f"({{}} {self.pick(['AND', 'OR', 'OR NOT'])} {{}})", found, other)
            if (value := self.sample.value(found)) and "true" in value.texts:
                return found
        raise Rejected

    def match_for(self, value, source):
        """An expression that shares values with one of another relation. `source` drew that one."""
        for _ in range(2 * _ATTEMPTS):
            is_number = value.family in ("integer", "fraction")
            name = self.column_name(["integer", "fraction"] if is_number else [value.family], is_key=True)
            sql = expression(name) if name and self.chance.random() < 0.6 else self.twin_of(value, source)
            found = self.sample.value(sql)
            if found and _normalized(found) & _normalized(value):
                return found
        raise Rejected

    def twin_of(self, value, source):
        """The same functions, over columns of this relation whose types are of the same families."""
        sql = value.sql
        for name, kind in source.kinds.items():
            if name in str(sql) and (twin := self.column_name([family_of(kind)])):
                sql = substituted(sql, expression(name), expression(twin))
        return sql

    def aggregate(self):
        """A call of an aggregate function, with the function's name and the type of its result."""
        for _ in range(_ATTEMPTS):
            if self.chance.random() < 0.65:
                name = self.pick(_COMMON_AGGREGATES)
                families = ["integer", "fraction"] if name in ("sum", "avg") else None
                distinct = "DISTINCT " if self.chance.random() < (0.5 if name == "count" else 0.05) else ""
                sql = expression(f"{name}({distinct}{{}})", self.value(families, depths=(0, 0, 0, 1, 2)).sql)
            else:
                call = self._one_of(self.registry.aggregates)
                families = self.pick([None, ["integer", "fraction"]])
                name, sql = call.name, self._filled(call, {0: self.value(families, depths=(0, 0, 1)).sql})
            if kind := self.sample.type_of(sql):
                return sql, name, kind
        return expression("count(*)"), "count", "bigint"

    def window_function(self):
        call = self._one_of(self.registry.windows)
        given = {0: self.value(depths=(0, 1)).sql} if "any" in call.families else {}
        is_rank = "rank" in call.name or call.name == "cume_dist"
        return (expression(f"{call.name}()") if is_rank else self._filled(call, given)), call.name

    def order(self):
        directions = ["", " DESC", " DESC", " NULLS LAST", " DESC NULLS FIRST"]
        return listed(
            expression(f"{{}}{self.pick(directions)}", self.key().sql) for _ in self.pick(["1", "12"])
        )


def _normalized(value):
    return {re.sub(r"\.0+$| 00:00:00$", "", text) for text in value.texts}
