"""Tell from digests whether the function, or anything that it depends on, has changed since the cursor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.jvm.value_settings import VERSION, minor_version
from dagster_ips.query.read.parsing import ParsedQuery, engine
from dagster_ips.query.read.volatility import volatile_columns


@dataclass(frozen=True)
class FunctionChange:
    """A difference between today's function and the one that wrote the stored rows."""

    text: str
    is_certain: bool = False
    """The query is known to differ. If false, only comparing the stored rows can tell."""
    is_momentary: bool = False
    """The function is the same, and its query depends on the moment, as on the time or the target's rows."""


def fingerprint(queries: QueryReader) -> QueryFingerprint:
    """The fingerprint of today's function and query."""
    query, literals = queries.now, None
    if queries.is_declared:
        volatile = queries.volatile_columns()
        literals = {
            name: value for name, value in queries.literals.items() if name not in map(str.lower, volatile)
        }
    else:
        volatile = (
            volatile_columns(query.root, query.output.columns) if isinstance(query, ParsedQuery) else []
        )
    return QueryFingerprint(
        code=queries.definition.code_digest or "",
        engine=engine(queries.reader.spark),
        plan=queries.digest(query),
        config=queries.definition.config_digest,
        settings=queries.settings,
        schemas={name: table.schema_id for name, table in queries.tables.items()},
        volatile_columns=volatile,
        literals=literals,
    )


def find_change(
    queries: QueryReader,
    recorded: QueryFingerprint,
    now: QueryFingerprint,
    follows_schema: Callable[[], bool],
) -> FunctionChange | None:
    """How the function differs from the recorded one.

    Returns `None` only if the digests show that the function is the same, or a reset has accepted it.
    `follows_schema` tells whether the plan's digest changed only because a table's schema changed.
    """
    if recorded.is_accepted and recorded.has_code(now.code):
        return None
    if not recorded.engine:
        return FunctionChange("the cursor does not record the function that wrote the target")
    if setting := _changed_setting(recorded, now):
        return FunctionChange(setting)
    is_same = queries.is_same_function(recorded)
    if not (recorded.plan and now.plan):
        is_comparable = recorded.plan == now.plan or now.is_self_contained
        if is_same and is_comparable:
            return None
        return FunctionChange("the function, its config or something that it uses may have changed")
    has_same_literals = is_same or recorded.has_literals(queries.literals)
    if recorded.plan == now.plan and has_same_literals:
        return None
    if recorded.engine != now.engine:
        if is_same and now.is_self_contained and not _has_udf(queries):
            return None
        return FunctionChange(f"the query was recorded under {recorded.engine}, and may have changed since")
    if has_same_literals and follows_schema():
        return None
    if is_same and queries.is_declared:
        return FunctionChange("the query changed though the function did not", is_momentary=True)
    if recorded.code.split(":")[:2] != now.code.split(":")[:2] or not queries.has_same_version:
        return FunctionChange("the query changed", is_certain=True)
    if queries.old_schemas:
        return FunctionChange("the query changed with a source's schema", is_certain=True)
    if _has_udf(queries):
        return FunctionChange("the query changed, or a helper, library or file that one of its UDFs uses")
    return FunctionChange(
        "the query changed though its code did not. It holds a value that differs between runs, such as "
        "config, an environment variable, a file's text or datetime.now(). For the time of loading, use "
        "current_timestamp()",
        is_certain=True,
    )


def _changed_setting(recorded: QueryFingerprint, now: QueryFingerprint) -> str | None:
    before, after = recorded.settings, now.settings or {}
    if before is None:  # None are recorded, so the rows are compared if the session has any.
        before = {VERSION: minor_version(recorded.engine)}
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    if VERSION in names:
        return f"Spark's version was {before[VERSION]}, and is now {after[VERSION]}"
    return f"the Spark setting {', '.join(names)} changed" if names else None


def _has_udf(queries: QueryReader) -> bool:
    query = queries.now
    return isinstance(query, ParsedQuery) and query.root.catalyst.contains(query.root.java, "PYTHON_UDF")
