"""Tell from digests whether the function, or anything that it depends on, has changed since the cursor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.iceberg.fingerprint import QueryFingerprint
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.read.parsing import ParsedQuery, engine
from dagster_ips.query.read.volatility import constant_columns
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark.value_settings import VERSION, minor_version


@dataclass(frozen=True)
class FunctionChange:
    """A difference between today's function and the one that wrote the stored rows."""

    text: str
    is_certain: bool = False
    """If not, the digests cannot tell whether any result differs, and only the stored rows can."""
    is_momentary: bool = False
    """The function is the same, and its query depends on the moment, as on the time or the target's rows."""


def fingerprint(queries: QueryReader, plan: str | None = None) -> QueryFingerprint:
    """Today's fingerprint, given the digest of the plan."""
    return QueryFingerprint(
        code=queries.definition.code_digest or "",
        engine=engine(queries.reader.spark),
        plan=plan,
        config=queries.definition.config_digest,
        settings=queries.settings,
        schemas={name: table.schema_id for name, table in queries.tables.items()},
    )


def find_change(
    queries: QueryReader,
    recorded: QueryFingerprint,
    now: QueryFingerprint,
    follows_schema: Callable[[], bool],
) -> FunctionChange | None:
    """`None` only where the digests show that the function is the same, or a reset has accepted it.

    `follows_schema` tells whether the plan has a new digest for a table's new schema alone.
    """
    definition, cursor = queries.definition, queries.cursor
    if recorded.is_accepted and recorded.has_code(now.code):
        return None
    if setting := _changed_setting(recorded, now):
        return FunctionChange(setting)
    has_same_version = cursor is None or cursor.definition.code_version == (definition.code_version or "")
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
    if is_same and now.literals is not None:  # Only a declared strategy can go on under another plan.
        return FunctionChange("the query changed though the function did not", is_momentary=True)
    if recorded.code.split(":")[:2] != now.code.split(":")[:2] or not has_same_version:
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
    if before is None:  # Release 0.2.0 recorded none. The stored rows decide if the session has any.
        before = {VERSION: minor_version(recorded.engine)}
    names = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    if VERSION in names:
        return f"Spark's version was {before[VERSION]}, and is now {after[VERSION]}"
    return f"the Spark setting {', '.join(names)} changed" if names else None


def _has_udf(queries: QueryReader) -> bool:
    query = queries.now
    return isinstance(query, ParsedQuery) and query.root.catalyst.contains(query.root.java, "PYTHON_UDF")


def declared_digest(query: ParsedQuery | NotIncremental | None) -> str | None:
    """The plan's digest without the output's literal columns, with which a function may stamp its rows."""
    if not isinstance(query, ParsedQuery):
        return None
    names = query.output.columns
    literals = constant_columns(query.root, names)
    if len(literals) in (0, len(names)):
        return query.digest
    rest = query.then(lambda rows: rows.drop(*literals)).digest
    return rest and digest(
        [rest, [(name.lower(), query.columns[name.lower()].type.simpleString()) for name in names]]
    )
