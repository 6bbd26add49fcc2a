"""Turn a dbt model's config and `meta` into the arguments of `incremental_asset`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dagster_ips.components.attributes import AuditAttributes, RetryAttributes, StrategyAttributes
from dagster_ips.dbt.compilation import Node, materialization, table_of
from dagster_ips.dbt.query import Unsupported
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.schema_change import ORDER_COLUMNS

META_KEY = "dagster_ips"
_SET_BY_DBT = ("table", "key", "name", "key_prefix", "lookups", "io_manager_key")


def require_supported(node: Node, manifest: Mapping[str, Any]) -> None:
    """Raise `Unsupported` if dbt does more for this node than to store its query's result in Iceberg."""
    config, materialized = node["config"], materialization(node)
    if node["resource_type"] == "snapshot":
        raise Unsupported("it is a snapshot, whose history its source lacks")
    override = f"macro.{manifest['metadata']['project_name']}.materialization_{materialized}_spark"
    problems = {
        f"its materialization {materialized} is a custom one": (
            materialized not in ("table", "incremental") or override in manifest["macros"]
        ),
        "it has a sql_header": (config.get("sql_header") or "").strip(),
        "dbt creates a view of its latest version": (
            (config.get("latest_version_pointer") or {}).get("enabled")
            and node.get("version") is not None
            and str(node["version"]) == str(node["latest_version"])
        ),
        "it has hooks": any(hook["sql"].strip() for hook in config["pre-hook"] + config["post-hook"]),
        "it has grants": config.get("grants"),
        "it has write options": config.get("options"),
        "its contract is enforced": (config.get("contract") or {}).get("enforced"),
        "it calls a function that dbt creates": node.get("functions"),
        f"its file_format is {config.get('file_format')} and not iceberg": (
            config.get("file_format") not in (None, "iceberg")
        ),
        f"its schema {node['schema']} may name a catalog": "." in node["schema"],
        "it has full_refresh: false, so its table may hold more than its query gives": (
            materialized == "incremental" and config.get("full_refresh") is False
        ),
        "it is a microbatch model, whose rows depend on how dbt splits the batches": (
            materialized == "incremental" and config.get("incremental_strategy") == "microbatch"
        ),
    }
    if problem := next((text for text, applies in problems.items() if applies), None):
        raise Unsupported(problem)


def keeps_history(node: Node) -> bool:
    """Whether an option in `meta` makes the table keep rows that its sources have lost."""
    given = _meta(node).get(META_KEY)
    if not isinstance(given, Mapping):
        return False
    sources = given["sources"].values() if isinstance(given.get("sources"), Mapping) else ()
    ignores_deletes = any(isinstance(each, Mapping) and each.get("deletes") == "ignore" for each in sources)
    return bool(given.get("frozen")) or ignores_deletes


def table_arguments(node: Node) -> dict[str, Any]:
    """The table's layout, and what to do with the rows that dbt has already written."""
    config = node["config"]
    partition_by = [
        field.strip()
        for text in _as_list(config.get("partition_by"))
        for field in re.split(r",(?![^(]*\))", str(text))  # dbt passes "a, bucket(4, b)" on as it is.
    ]
    if config.get("clustered_by") and config.get("buckets"):
        partition_by.append(f"bucket({config['buckets']}, {', '.join(_as_list(config['clustered_by']))})")
    # Downstream SQL may depend on the order of the columns, as a UNION of SELECT * does.
    properties = {ORDER_COLUMNS: "true", **(config.get("tblproperties") or {})}
    if root := config.get("location_root"):
        location = f"{root.rstrip('/')}/{node['alias']}"
        properties = {
            f"write.{part}.path": f"{location}/{part}" for part in ("data", "metadata")
        } | properties
    # dbt itself replaces a table model in each run. An incremental model may have outlived its sources' rows.
    existing_rows = "replace" if materialization(node) == "table" else "replace_if_reproduced"
    return {"partition_by": partition_by, "table_properties": properties, "existing_rows": existing_rows}


def meta_arguments(node: Node, folder: Path) -> dict[str, Any]:
    """The options under `meta.dagster_ips`. They are written as in `defs.yaml`."""
    meta, origin = _meta(node), f"meta.{META_KEY}"
    for key in meta.keys() - {META_KEY}:
        if re.fullmatch(r"(dagster.?)?ips", str(key), re.IGNORECASE):
            raise DefinitionError(f"meta has the key {key!r}. Name it {META_KEY}.")
    if not isinstance(given := meta.get(META_KEY) or {}, Mapping):
        raise DefinitionError(f"{origin} is {given!r}. Give a mapping of options.")
    if refused := [name for name in given if name in _SET_BY_DBT]:
        raise DefinitionError(f"{origin} cannot set {refused}, which the dbt project decides. Remove it.")
    options = dict(given)
    if "strategy" in options:
        options["strategy"] = StrategyAttributes.model_validate(options["strategy"]).build(origin)
    if "retry_policy" in options:
        options["retry_policy"] = RetryAttributes.model_validate(options["retry_policy"]).build()
    audits = map(AuditAttributes.model_validate, options.get("audits") or ())
    return options | {"audits": [audit.build(table_of(node), folder, origin) for audit in audits]}


def _meta(node: Node) -> dict[str, Any]:
    return {**node.get("meta", {}), **(node["config"].get("meta") or {})}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
