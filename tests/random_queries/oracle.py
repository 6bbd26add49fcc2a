"""The right rows of a query: the plain query on copies of the whole tables, which no filter can reach into.

Where a query has no single right result, only what is determined is compared.
"""

import math
from collections import Counter

from pyspark.sql import functions as F, types as T

ROW_ID = "row_id"
TIES = " /* ties */"
"""Ends an order that leaves ties. The oracle breaks them in favour of the rows that the target holds."""
FIRST = f"first({ROW_ID})"
# A reading is one of these, or SQL that turns `{}` into a value that is determined.
ANY_VALUE = "any value"
ROUNDED = "rounded"
DRAWN = "drawn for each row_id"

_SHOWN_ROWS = 6
_SHUFFLES = 6


def _exact(value, kind, depth=0):
    """SQL for a value that Python receives with no loss: -0.0, NaN, microseconds and the year 1 survive."""
    each = f"each{depth}"
    if isinstance(kind, T.StructType):
        members = (f"'{f.name}', {_exact(f'{value}.`{f.name}`', f.dataType, depth)}" for f in kind.fields)
        return f"IF({value} IS NULL, NULL, named_struct({', '.join(members)}))"
    if isinstance(kind, T.ArrayType):
        return f"transform({value}, {each} -> {_exact(each, kind.elementType, depth + 1)})"
    if isinstance(kind, T.MapType):
        entry = T.StructType().add("key", kind.keyType).add("value", kind.valueType)
        return f"array_sort({_exact(f'map_entries({value})', T.ArrayType(entry), depth)})"
    forms = {
        "binary": "hex({0})",
        "timestamp": "string(unix_micros({0}))",
        "variant": "concat(schema_of_variant({0}), ' ', to_json({0}))",
    }
    return forms.get(kind.typeName(), "string({0})").format(value)


def read(frame, readings):
    """A frame's rows, each a dict by column."""
    shown = {name: how for name, how in readings.items() if "{}" in how and name in frame.columns}
    if shown:
        frame = frame.withColumns({name: F.expr(how.replace("{}", name)) for name, how in shown.items()})
    fields = frame.schema.fields
    rows = frame.selectExpr(*(_exact(f"`{field.name}`", field.dataType) for field in fields)).collect()
    return [{field.name: value for field, value in zip(fields, row, strict=True)} for row in rows]


def run_query(spark, text, tables):
    for name, frame in tables.items():
        frame.createOrReplaceTempView(name)
    return spark.sql(text)


def with_ties_broken(text, stored):
    """The query, made to choose the rows that the target holds wherever it is free to."""
    ids = ", ".join(sorted({row.get(ROW_ID) or "0" for row in stored})) or "0"
    is_chosen = f"{ROW_ID} IN ({ids})"
    return text.replace(TIES, f", {is_chosen} DESC").replace(FIRST, f"max_by({ROW_ID}, {is_chosen})")


def shuffled(tables):
    """The same tables with their rows in other orders, some of them split into several tasks."""
    for i in range(_SHUFFLES):
        copies = {}
        for name, frame in tables.items():
            position = F.monotonically_increasing_id()
            order = F.xxhash64(position, F.lit(i)) if i else -position
            rows = frame.withColumn("_order", order).repartition(1 + i % 3, "_order")
            copies[name] = rows.sortWithinPartitions("_order").drop("_order").localCheckpoint(eager=False)
        yield copies


def difference(stored, expected, readings):
    """How the target's rows differ from the query's, in words. Empty if they do not."""
    if stored and expected and stored[0].keys() != expected[0].keys():
        return f"the columns are {list(stored[0])}, and should be {list(expected[0])}"
    for name in (name for name, how in readings.items() if how == DRAWN):
        pairs = {(row[ROW_ID], row[name]) for row in stored if row.get(ROW_ID) and name in row}
        if not len(pairs) == len({row_id for row_id, _ in pairs}) == len({value for _, value in pairs}):
            return f"{name} should have one value of its own for each {ROW_ID}: {sorted(pairs, key=str)[:12]}"
    rounded = {name for name, how in readings.items() if how == ROUNDED}
    have, want = (Counter(_compared(row, readings) for row in rows) for rows in (stored, expected))
    extra, missing = list((have - want).elements()), []
    for row in (want - have).elements():
        match = next((other for other in extra if rounded and _is_close(row, other, rounded)), None)
        missing.append(row) if match is None else extra.remove(match)
    return "\n".join(
        f"{len(rows)} {title} of {len(expected)}: {[dict(row) for row in rows[:_SHOWN_ROWS]]}"
        for title, rows in (("missing", missing), ("extra", extra))
        if rows
    )


def _compared(row, readings):
    free = (ANY_VALUE, DRAWN)
    return tuple((n, _text(value)) for n, value in sorted(row.items()) if readings.get(n) not in free)


def _text(value):
    return value if value is None or isinstance(value, str) else repr(value)


def _is_close(row, other, rounded):
    def is_close(one, two):
        try:
            return math.isclose(float(one), float(two), rel_tol=1e-9, abs_tol=1e-9)
        except (TypeError, ValueError):
            return False

    pairs = zip(row, other, strict=True)
    return all(one == two or (name in rounded and is_close(one, two)) for (name, one), (_, two) in pairs)


def determined_difference(stored, results, readings):
    """Like `difference`, given the query's results for several orders of its input rows.

    If the results differ among themselves, only the number of rows and the columns that agree are compared.
    """
    differences = [difference(stored, result, readings) for result in results]
    first, *others = results
    if not all(differences) or any(len(other) != len(first) for other in others):
        return ""
    if not any(difference(other, first, readings) for other in others):
        return differences[0]

    def column(rows, name):
        return [{name: row.get(name)} for row in rows]

    for name in first[0]:
        if not any(difference(column(other, name), column(first, name), readings) for other in others) and (
            found := difference(column(stored, name), column(first, name), readings)
        ):
            return found
    return "" if len(stored) == len(first) else differences[0]
