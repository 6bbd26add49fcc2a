"""Bring a stored cursor from any earlier format to the current one.

Version 1 was written by release 0.1.0, and version 2 by release 0.2.0. The steps that take Spark are in
`batch/migrations.py`.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]

_SQL_HASH = re.compile(r"[0-9a-f]{16}")
"""The `code_version` that a declared strategy in YAML had by default."""
_UNKNOWN_CODE = "unknown"
"""Matches no function, so the next run compares the stored rows."""


def migrate(fields: Fields) -> Fields:
    """A cursor's JSON fields in the current format. Those of a later format are returned as they are."""
    for version, step in enumerate((_to_version_2, _to_version_3), start=1):
        if fields["version"] == version:
            fields = {**step(fields), "version": version + 1}
    return _with_query_state(fields) if fields["version"] == 3 else fields


def _to_version_2(fields: Fields) -> Fields:
    tables = {name: position["table"] for name, position in fields["sources"].items()}
    return {**fields, "definition": _definition_from_text(fields["definition"], tables)}


def _definition_from_text(texts: Mapping[str, Any], tables: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a `Fingerprint`, from the display texts of version 1 and each source's table."""
    if not texts:  # The cursor was forgotten.
        return {}
    call = ast.parse(texts["strategy"], mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(texts["strategy"])
    # The text is `name=table@branch[ ignoring deletes], ...` by name. Names may hold those characters too.
    sources, rest, columns = {}, f", {texts.get('sources')}", json.loads(texts.get("columns", "{}"))
    for name, table in sorted(tables.items(), reverse=True):
        rest, _, tail = rest.rpartition(f", {name}={table}@")
        branch = tail.removesuffix(" ignoring deletes")
        sources[name] = {
            "table": table,
            "branch": branch,
            "ignores_deletes": branch != tail,
            "columns": columns.get(name, {}),
        }
    return {
        "strategy": ast.unparse(call.func),
        "arguments": {argument.arg: ast.literal_eval(argument.value) for argument in call.keywords},
        "sources": sources if "sources" in texts else None,
        "code_version": texts.get("code_version") or "",
        "time_zone": texts.get("session time zone"),
    }


def _to_version_3(fields: Fields) -> Fields:
    """Version 2 has the query of a declared strategy inside a `verdict`, and version 1 has none at all."""
    fields, definition = dict(fields), dict(fields["definition"])
    verdict, query = fields.pop("verdict", None), fields.get("query")
    if query and not query["engine"]:  # That is how a reset showed.
        query = {**query, "is_accepted": True}
    if definition.get("strategy") not in (None, "Auto", "ExternalWrite") and fields.get("is_asset", True):
        query = _declared_query(verdict, query)
        version = definition.get("code_version") or ""
        is_sql_hash = _SQL_HASH.fullmatch(version) and query["code"].partition(":")[0] in ("", "SQL")
        if query["code"].startswith("SQL:"):  # That digest ignored letter case. The default version did not.
            query["code"] = f"SQL:{version}" if is_sql_hash else "SQL"
        if is_sql_hash:
            del definition["code_version"]
    if fields.get("is_asset", True):
        fields.setdefault("origins", _direct_origins(fields))
    return {**fields, "definition": definition, "query": query}


def _direct_origins(fields: Fields) -> list[list[Any]]:
    """Version 2 has no origins, so only the snapshots of the direct sources are known."""
    sources = fields["definition"].get("sources") or {}
    return [
        ["", at["uuid"], sources.get(name, {}).get("branch", "main"), at["snapshot"], None]
        for name, at in fields["sources"].items()
    ]


def _declared_query(verdict: Fields | None, derived: Fields | None) -> Fields:
    if verdict is None:
        doubt = "no batch has read its query yet"
        return {"code": "", "engine": "", "by_declaration": True, "doubt": doubt}
    config = verdict.get("config")
    query = {**(derived or verdict["query"]), "config": config, "is_accepted": config is None}
    if derived:
        return query
    query |= {"by_declaration": True, "volatile_columns": verdict.get("volatile_columns", [])}
    if verdict["result"] != "fits":
        query["doubt"] = "the last batch could not prove that the strategy fits"
    if verdict.get("is_mixed"):  # An edit of the function was applied to later batches only.
        query |= {"code": _UNKNOWN_CODE, "plan": None}
    return query


def _with_query_state(fields: Fields) -> Fields:
    """Say in today's terms how release 0.2.0 left the target's state tables and clock.

    A reset or a compaction may have stored that release's fingerprint again in version 3, so it is known by
    its lack of `settings`.
    """
    query, definition = fields.get("query"), fields["definition"]
    if not query or query.get("settings") is not None:
        return fields
    roles = {name: at.get("role") for name, at in fields.get("states", {}).items()}
    # A reset left the stages' tables out of the fingerprint.
    stage_tables = query.get("state_tables") or [name for name, role in roles.items() if not role]
    query = {**query, "state_tables": stage_tables}
    # A derived plan found a change feed's deletes in its source or its stages, and kept no table of them.
    has_deletes = "delete_when" in (definition.get("arguments") or ())
    if has_deletes and (stage_tables or query.get("shape")) and "deletes" not in roles.values():
        query["lacks_own_state"] = True
    # No clock was recorded, and a query that follows the clock was one reason to rebuild in every batch.
    if definition.get("strategy") == "Auto" and query["engine"] and query.get("shape") is None:
        query["may_use_clock"] = True
    return {**fields, "query": query}
