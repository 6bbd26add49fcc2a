"""The types of source columns, and the values that fill them.

Each type has few values, so that rows tie and keys match, also across types.
"""

import re

_INTEGERS = ["0", "1", "2", "3", "-1", "2025", "2026"]
_DAYS = ["2025-03-01", "2025-12-31", "2026-01-01", "2026-01-02", "2026-03-01", "2006-10-28", "2006-10-29"]
_TIMES = [
    "2025-03-01 00:00:00",
    "2025-12-31 23:59:59.999999",
    "2026-01-01 00:00:00",
    "2026-01-01 03:30:00.000001",
    # In America/St_Johns the clocks went back over midnight between these two.
    "2006-10-29 02:30:30",
    "2006-10-29 03:00:00",
    # In Europe these two are the same time on the clock.
    "2025-10-26 00:30:00",
    "2025-10-26 01:30:00",
]
# ORC cannot hold the last second before 1970.
_FAR_TIMES = ["1969-12-31 23:59:58.999999", "0001-01-02 00:00:00", "9999-12-30 23:59:59.999999"]
_FLOATS = ["0", "-0.0", "NaN", "NaN", "1", "2", "0.1", "-2.5"]
_UUIDS = [f"'{start}000000-0000-4000-8000-000000000001'" for start in ("00", "7f", "80", "ff")]
_STRINGS = ["a", "A", "ab", "", "1", "2", "2026-01-01", "Spark SQL"]
_ODD_STRINGS = ["a ", "é", "\uffff", "😀", "it\\'s", "a%", "01", '{"a":1}', "a,b", "x" * 17, "x" * 17 + "y"]
_JSON = ["1", "1.0", '"1"', "null", '{"a":1}', '{"a":2,"b":[1,null]}', "[]"]


def _each(template, values):
    return [template.format(value) for value in values]


# For each type, its common values and its rare ones.
_VALUES = {
    "boolean": (["true", "false"], []),
    "int": (_INTEGERS, ["2147483647", "-2147483648"]),
    "bigint": (_INTEGERS, ["9223372036854775807", "-9223372036854775808", "4294967297", "9007199254740993"]),
    "float": (_each("float('{}')", _FLOATS), _each("float('{}')", ["Inf", "-Inf", "3.4e38", "16777216"])),
    "double": (_each("double('{}')", _FLOATS), _each("double('{}')", ["Inf", "-Inf", "1.7e308", "5e-324"])),
    "decimal(11,2)": (["0", "1", "2", "0.07", "-2.5", "999999999.99"], ["-999999999.99", "0.01"]),
    "decimal(38,10)": (["0", "1", "2", "0.1", "-2.5"], ["9" * 28 + "." + "9" * 10, "0.0000000001"]),
    "string": (_each("'{}'", _STRINGS), _each("'{}'", _ODD_STRINGS)),
    "date": (_each("DATE'{}'", _DAYS), _each("DATE'{}'", ["1969-12-31", "0001-01-01", "9999-12-31"])),
    "timestamp": (_each("TIMESTAMP'{}Z'", _TIMES), _each("TIMESTAMP'{}Z'", _FAR_TIMES)),
    "timestamp_ntz": (_each("TIMESTAMP_NTZ'{}'", _TIMES), _each("TIMESTAMP_NTZ'{}'", _FAR_TIMES)),
    "uuid": (_UUIDS, []),
    "binary": (["X''", "X'61'", "X'6162'", "X'00'", "X'FF80'"], []),
    "fixed[2]": (["X'6162'", "X'0000'", "X'FF80'"], []),
    "variant": (_each("parse_json('{}')", _JSON), []),
}
_FAMILIES = {
    "integer": "tinyint|smallint|int|bigint",
    "fraction": "float|double|decimal",
    "time": "date|timestamp|timestamp_ntz",
    "string": "string|varchar|char",
}


def draw_value(chance, kind):
    """SQL for a value. A nested type is only as deep as a struct, an array or a map of simple types."""
    if chance.random() < 0.12:
        return "NULL"
    if kind.startswith("struct"):
        pairs = (f"'{name}', {_member(chance, member)}" for name, member in fields_of(kind))
        return f"named_struct({', '.join(pairs)})"
    if kind.startswith("array"):
        return f"array({', '.join(_member(chance, kind[6:-1]) for _ in range(chance.randrange(3)))})"
    if kind.startswith("map"):
        keys, member = chance.sample("ab", chance.randrange(3)), kind[:-1].partition(",")[2]
        return f"map({', '.join(f'{key!r}, {_member(chance, member)}' for key in keys)})"
    common, rare = _VALUES[kind]
    return chance.choice(rare if rare and chance.random() < 0.08 else common)


def _member(chance, kind):
    return chance.choice([*_VALUES[kind][0][:3], "NULL"])


def fields_of(kind):
    """The names and types of a struct's fields."""
    return re.findall(r"(\w+):(\w+)", kind)


def draw_types(chance, table, *, has_variant):
    """The types of a table's columns by name. Structs have the same shape in each table, but other names."""
    pick = chance.choice
    types = {
        "id": "bigint",
        "int": "int",
        "long": "bigint",
        "float": "float",
        "double": "double",
        "decimal": pick(["decimal(11,2)", "decimal(11,2)", "decimal(38,10)"]),
        "string": "string",
        "date": "date",
        "ts": "timestamp",
        "ntz": "timestamp_ntz",
        "bool": "boolean",
        "uuid": "uuid",
        "bytes": pick(["binary", "fixed[2]"]),
        "struct": f"struct<{table}1:{pick(['int'] * 6 + ['double'])},{table}2:string,{table}3:date>",
        "list": f"array<{pick(['int', 'double', 'string'])}>",
        "map": f"map<string,{pick(['int', 'double'])}>",
    }
    if has_variant:
        types["variant"] = "variant"
    return {f"{table}_{name}": kind for name, kind in types.items()}


def as_spark_sees(kind):
    return {"uuid": "string", "fixed[2]": "binary"}.get(kind, kind)


def family_of(kind):
    """Types of one family can mostly stand for each other."""
    name = re.match(r"\w+", kind)[0]
    return next((family for family, names in _FAMILIES.items() if name in names.split("|")), name)


def can_be_key(kind):
    return not re.search(r"map<|variant|interval$", kind)


def can_be_stored(kind):
    return not re.search(r"\b(interval|void|time\(|geometry|geography|struct<>)", kind)
