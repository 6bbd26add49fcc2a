"""Take the SQL from a manifest that dbt has compiled, where there is no project to compile again."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagster_ips.dbt.compilation import Compilation, Node, materialization
from dagster_ips.errors import DefinitionError

_JINJA = re.compile(r"\{#.*?#\}|(\{\{.*?\}\}|\{%.*?%\})", re.DOTALL)
_NOT_CONSTANT = re.compile(
    r"\b(run_query|statement(?=\s*\()|run_started_at|invocation_id|invocation_args_dict|thread_id"
    r"|modules\.datetime|flags\.WHICH|adapter\.(?!dispatch|quote|type|Column|Relation|config)\w+)\b"
)
_ON_REFRESH = re.compile(r"\b(is_incremental|should_full_refresh|FULL_REFRESH)\b")
_DATE = re.compile(r"\b20\d\d-?[01]\d-?[0-3]\d\b")
_REMEDY = "Give the dbt project in place of its manifest"


def read_manifest(given: Path | Mapping[str, Any]) -> Compilation:
    """Read a compiled manifest. SQL that may depend on when or where it was compiled is a problem."""
    try:
        manifest = json.loads(given.read_bytes()) if isinstance(given, Path) else given
        adapter, nodes = manifest["metadata"]["adapter_type"], manifest["nodes"].values()
    except (OSError, ValueError, KeyError, TypeError) as error:
        name = given if isinstance(given, Path) else "The mapping"
        raise DefinitionError(f"{name} is not a dbt project's folder or manifest ({error!r}).") from None
    if adapter != "spark":
        raise DefinitionError(f"The manifest was compiled for {adapter}. Compile it with dbt-spark.")
    if not any(node.get("compiled_code") for node in nodes):
        raise DefinitionError(
            f"The manifest has no compiled SQL. {_REMEDY}, or run `dbt compile --full-refresh`."
        )
    is_full_refresh = isinstance(given, Path) and _is_from_full_refresh(given, manifest)
    problems = {
        node["unique_id"]: problem
        for node in nodes
        if node["resource_type"] in ("model", "test")
        and (problem := _problem(manifest, node, is_full_refresh))
    }
    # The profile is unknown, but dbt-spark adds this setting to every profile.
    return Compilation(manifest, problems, settings={"spark.sql.ansi.enabled": "false"})


def _is_from_full_refresh(path: Path, manifest: Mapping[str, Any]) -> bool:
    """Only the `run_results.json` of the same invocation records dbt's arguments."""
    with suppress(OSError, ValueError, KeyError):
        results = json.loads(path.with_name("run_results.json").read_bytes())
        is_same = results["metadata"]["invocation_id"] == manifest["metadata"]["invocation_id"]
        arguments = results["args"]
        return bool(
            is_same and arguments["full_refresh"] and not (arguments.get("empty") or arguments.get("sample"))
        )
    return False


def _problem(manifest: Mapping[str, Any], node: Node, is_full_refresh: bool) -> str | None:
    if node["language"] != "sql":
        return "it is a Python model"
    if not node.get("compiled_code"):
        return "the manifest has no compiled SQL for it"
    code = "\n".join(_code(manifest, node, set()))
    jinja = "\n".join(_JINJA.findall(code))
    if found := _NOT_CONSTANT.search(jinja):
        return f"its Jinja uses {found[0]}, so the manifest's SQL may go stale. {_REMEDY}"
    # The manifest lacks the definitions of variables, which may read the clock.
    if "var(" in jinja and any(day not in code for day in _DATE.findall(node["compiled_code"])):
        return f"a variable gives it a date, which may go stale. {_REMEDY}"
    if materialization(node) == "incremental" and not is_full_refresh and _ON_REFRESH.search(jinja):
        return "no run_results.json beside the manifest shows that it is from `dbt compile --full-refresh`"
    return None


def _code(manifest: Mapping[str, Any], node: Node, seen: set[str]) -> Iterator[str]:
    """The source text of a node, and of the macros and ephemeral models that it uses."""
    yield node.get("raw_code") or node.get("macro_sql") or ""
    arguments = (node.get("test_metadata") or {}).get("kwargs") or {}
    yield from map(str, arguments.values())
    parents = (manifest["nodes"].get(parent) for parent in node["depends_on"].get("nodes", ()))
    used = [
        *(manifest["macros"][macro] for macro in node["depends_on"]["macros"] if macro in manifest["macros"]),
        *(parent for parent in parents if parent and materialization(parent) == "ephemeral"),
    ]
    for each in used:
        # dbt's own is_incremental() asks whether the table exists, which a full refresh makes irrelevant.
        if each["unique_id"] not in (*seen, "macro.dbt.is_incremental"):
            seen.add(each["unique_id"])
            yield from _code(manifest, each, seen)
