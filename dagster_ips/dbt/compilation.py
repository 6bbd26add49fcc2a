"""A dbt project's SQL as `dbt run --full-refresh` would compile it, and what that SQL depends on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dagster_ips.dbt.query import ModelQuery, Unsupported

Node = Mapping[str, Any]
"""A model, test, seed, snapshot or source, as `manifest.json` has it."""
Columns = list[list[str]]
"""Each column's name and type, as Spark's DESCRIBE gives them."""


def table_of(node: Node) -> str:
    return f"{node['schema']}.{node.get('alias') or node.get('identifier')}".replace("`", "")


def materialization(node: Node) -> str | None:
    return node["config"].get("materialized") if node["resource_type"] == "model" else None


@dataclass(frozen=True)
class Compilation:
    manifest: Mapping[str, Any]
    problems: Mapping[str, str]
    """By node id, why the node has no SQL that stays valid."""
    consulted: Mapping[str, list[str]] = field(default_factory=dict)
    """By node id, the tables whose existence or columns the node's macros asked for."""
    columns: Mapping[str, Columns | None] = field(default_factory=dict)
    """What the macros were told of each such table. `None` means that it did not exist."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The Spark settings in dbt's profile that can change a query's result."""

    @cached_property
    def relations(self) -> dict[str, Node]:
        """The node for each relation's name in lower case. The node that writes it wins over a source."""
        nodes = (*self.manifest["sources"].values(), *self.manifest["nodes"].values())
        return {
            table_of(node).lower(): node
            for node in nodes
            if node["resource_type"] in ("source", "seed", "snapshot", "model")
            and materialization(node) != "ephemeral"
        }

    @cached_property
    def _parsed(self) -> dict[str, ModelQuery]:
        return {}

    def query(self, node: Node) -> ModelQuery:
        """The node's query with its views inlined, so that it reads only tables. Raises `Unsupported`."""
        query = self._own_query(node).inlined(self._view)
        tables = {name: self._table(name, spelling) for name, spelling in query.relations.items()}
        if not tables:
            raise Unsupported("it reads no table, so no change could trigger it")
        return ModelQuery(query.sql, tables)

    def consulted_for(self, node: Node) -> set[str]:
        """The tables that the macros of the node, and of all that is inlined into it, asked about."""
        inlined, waiting = {node["unique_id"]}, [node] if self.consulted else []
        while waiting:
            parents = [
                each for each in self._inlined_parents(waiting.pop()) if each["unique_id"] not in inlined
            ]
            inlined.update(parent["unique_id"] for parent in parents)
            waiting += parents
        return {table for node_id in inlined for table in self.consulted.get(node_id, ())}

    def _inlined_parents(self, node: Node) -> Iterator[Node]:
        for name in self._own_query(node).relations:
            if (parent := self.relations.get(name)) and materialization(parent) == "view":
                yield parent
        # dbt has already inlined the ephemeral models.
        yield from (self.manifest["nodes"][cte["id"]] for cte in node["extra_ctes"])

    def _own_query(self, node: Node) -> ModelQuery:
        node_id = node["unique_id"]
        if node_id in self.problems:
            raise Unsupported(self.problems[node_id])
        if node_id not in self._parsed:
            self._parsed[node_id] = ModelQuery.parse(node["compiled_code"])
        return self._parsed[node_id]

    def _view(self, name: str) -> ModelQuery | None:
        node = self.relations.get(name)
        if node is None or materialization(node) != "view":
            return None
        try:
            return self._own_query(node)
        except Unsupported as problem:
            raise Unsupported(f"it reads the view {node['name']}, where {problem}") from None

    def _table(self, name: str, spelling: str) -> str:
        if (node := self.relations.get(name)) is None:
            return spelling
        if node["resource_type"] == "source" and (problem := self.problems.get(node["unique_id"])):
            raise Unsupported(f"it reads the source {node['name']}, where {problem}")
        if (file_format := node["config"].get("file_format")) not in (None, "iceberg"):
            raise Unsupported(
                f"it reads {table_of(node)}, whose file_format is {file_format} and not iceberg"
            )
        return table_of(node)
