"""Make a failing case small: fewer settings, batches, operators, functions, columns, steps and rows."""

import re
from contextlib import suppress
from dataclasses import replace

from tests.random_queries.checking import check
from tests.random_queries.histories import History, Insert, RollBack, Statement
from tests.random_queries.probe import SPARK_ERRORS
from tests.random_queries.sql_tree import smaller
from tests.random_queries.values import as_spark_sees


def shrink(spark, catalog, case, finding, attempts):
    """The smallest case with a like finding that this many runs of a case can find, and its finding."""

    def is_valid(query, tables):
        views = ", ".join(f"{name} AS (SELECT {_null_columns(table)})" for name, table in tables.items())
        with suppress(*SPARK_ERRORS):
            return bool(spark.sql(f"WITH {views} {query}").columns)
        return False

    def with_smaller_query(case):
        valid = (query for query in smaller(case.query) if is_valid(query, case.history.tables))
        return (replace(case, query=query) for query in valid)

    case, tried = _until(case, finding.batch), set()
    passes = [_without_unused, _fewer_runs, _plainer, with_smaller_query, _without_unused, _fewer_steps]
    passes += [_fewer_rows, _one_setting_less]
    while True:
        before = case
        for candidates in passes:
            pending = iter(candidates(case))
            while attempts and (candidate := next(pending, None)):
                if candidate == case or (code := candidate.as_code()) in tried:
                    continue
                tried.add(code)
                attempts -= 1
                with suppress(*SPARK_ERRORS):  # A step of the history may need what was cut.
                    if (found := check(spark, catalog, candidate)) and _is_like(found, finding):
                        case, finding = _until(candidate, found.batch), found
                        pending = iter(candidates(case))
        if case is before:
            return case, finding


def _null_columns(table):
    return ", ".join(f"CAST(NULL AS {as_spark_sees(kind)}) AS {name}" for name, kind in table.columns.items())


def _is_like(one, other):
    def gist(finding):
        return finding.kind, finding.kind == "wrong rows" or re.sub(r"\S*\d\S*", "", finding.text)[:50]

    return gist(one) == gist(other)


def _with_batches(case, batches):
    return replace(case, history=replace(case.history, batches=batches))


def _until(case, last):
    case = replace(case, runs=[batch for batch in case.runs if batch <= last])
    return _with_batches(case, case.history.batches[: last + 1])


def _without_unused(case):
    """Without the tables and the columns that neither the query, a partitioning nor a condition names."""
    steps = [step for batch in case.history.batches for step in batch if isinstance(step, Statement)]
    texts = [str(case.query), str(case.edited_query), *(t.partition_by for t in case.history.tables.values())]
    texts += [step.sql.rpartition(" WHERE ")[2] for step in steps]
    used = set(re.findall(r"\w+", " ".join(texts))) | {f"{name}_id" for name in case.tables}

    def narrow(values):
        return {name: value for name, value in values.items() if name in used}

    def narrowed(step):
        if isinstance(step, Insert):
            return replace(step, rows=[narrow(row) for row in step.rows])
        if isinstance(step, Statement) and (
            update := re.fullmatch(r"UPDATE @ SET (.*)( WHERE .*)", step.sql)
        ):
            kept = [each for each in re.split(r", (?=\w+ = )", update[1]) if each.split()[0] in used]
            kept = kept or [f"{step.table}_id = {step.table}_id"]
            return replace(step, sql=f"UPDATE @ SET {', '.join(kept)}{update[2]}")
        return step

    tables = {name: case.history.tables[name] for name in case.tables}
    tables = {name: replace(table, columns=narrow(table.columns)) for name, table in tables.items()}
    batches = [[narrowed(step) for step in batch if step.table in tables] for batch in case.history.batches]
    readings = {name: how for name, how in case.readings.items() if name in used}
    yield replace(case, history=History(tables, batches), readings=readings)


def _fewer_runs(case):
    for skipped in case.runs[:-1]:
        yield replace(case, runs=[batch for batch in case.runs if batch != skipped])
    batches = case.history.batches
    if not any(isinstance(step, RollBack) for batch in batches for step in batch):
        spans = zip([-1, *case.runs], case.runs, strict=False)
        merged = [[step for batch in batches[a + 1 : b + 1] for step in batch] for a, b in spans]
        yield replace(_with_batches(case, merged), runs=list(range(len(merged))))


def _plainer(case):
    yield replace(case, partition_by=[], table_properties={}, crash_at="", edited_query="")
    yield replace(case, settings={})
    yield replace(case, tuning={})
    for plain in ({"properties": {}}, {"partition_by": ""}):
        tables = {name: replace(table, **plain) for name, table in case.history.tables.items()}
        yield replace(case, history=replace(case.history, tables=tables))


def _one_setting_less(case):
    for name, empty in {
        "partition_by": [],
        "table_properties": {},
        "crash_at": "",
        "edited_query": "",
    }.items():
        yield replace(case, **{name: empty})
    for name in ("settings", "tuning"):
        for key in (values := getattr(case, name)):
            yield replace(case, **{name: {k: v for k, v in values.items() if k != key}})


def _with_step(case, number, position, replacement):
    batches = [list(batch) for batch in case.history.batches]
    batches[number][position : position + 1] = replacement
    return _with_batches(case, batches)


def _steps(case):
    return [(n, i, step) for n, batch in enumerate(case.history.batches) for i, step in enumerate(batch)]


def _fewer_steps(case):
    batches = case.history.batches
    yield _with_batches(case, [[step for step in batch if isinstance(step, Insert)] for batch in batches])
    for number, position, _ in reversed(_steps(case)):
        yield _with_step(case, number, position, [])


def _fewer_rows(case):
    """Without a half of one insert's rows, then without a quarter, and so on down to single rows."""
    inserts = [each for each in _steps(case) if isinstance(each[2], Insert) and len(each[2].rows) > 1]
    size = max((len(step.rows) for _, _, step in inserts), default=0) // 2
    while size:
        for number, position, step in inserts:
            for start in range(0, len(step.rows), size) if size < len(step.rows) else ():
                rows = step.rows[:start] + step.rows[start + size :]
                yield _with_step(case, number, position, [replace(step, rows=rows)])
        size //= 2
