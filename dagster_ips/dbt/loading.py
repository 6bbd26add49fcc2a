"""Make incremental assets of a dbt project's models."""

from __future__ import annotations

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DbtProject, build_dbt_asset_specs

from dagster_ips.assets.decorator import incremental_asset
from dagster_ips.assets.source import Source, iceberg_source
from dagster_ips.assets.sql.view import table_identifier
from dagster_ips.components.attributes import SourceAttributes
from dagster_ips.dbt.compilation import Compilation, Node, materialization, table_of
from dagster_ips.dbt.data_tests import DataTest, named_tests
from dagster_ips.dbt.freshness import freshness_check
from dagster_ips.dbt.manifest import read_manifest
from dagster_ips.dbt.model_config import (
    META_KEY,
    keeps_history,
    meta_arguments,
    require_supported,
    table_arguments,
)
from dagster_ips.dbt.model_function import model_function
from dagster_ips.dbt.project import CompiledProject
from dagster_ips.dbt.query import ModelQuery, Unsupported
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.audits import Audit


@dataclass(frozen=True)
class DbtModels:
    """The result of `load_dbt_models`."""

    assets: Sequence[dg.AssetsDefinition]
    """An incremental asset for each model, and the checks for the tests that are not audits."""
    sources: Sequence[dg.AssetSpec]
    """The dbt sources that those assets read. Leave out any that other code defines as an asset."""
    left_to_dbt: Mapping[str, str]
    """By dbt's unique id, why a selected model, a snapshot, a test or a project's hook stays with dbt."""
    exclude: str
    """A dbt selection of the models in `assets`. Exclude it wherever dbt runs."""
    manifest: Mapping[str, Any] = field(repr=False)
    """The project's manifest, for dagster-dbt's `dbt_assets`."""


def load_dbt_models(
    project: DbtProject | str | Path | Mapping[str, Any],
    *,
    select: str = "fqn:*",
    exclude: str | None = None,
    selector: str | None = None,
    translator: DagsterDbtTranslator | None = None,
    vars: Mapping[str, Any] | None = None,
    io_manager_key: str = "ips",
) -> DbtModels:
    """Make an incremental asset of each selected table and incremental model of a dbt-spark project.

    Each table then equals what `dbt run --full-refresh` would build. A model that cannot be maintained in
    that way stays with dbt, and a warning says why.

    Args:
        project: A `DbtProject` or a project's folder, which is compiled unless its cached compilation is
            current. Or the manifest of `dbt compile --full-refresh`, as a path or a mapping.
        select: A dbt selection of the models to maintain. By default all.
        exclude: A dbt selection of models to leave to dbt.
        selector: In place of those two, the name of a selector in `selectors.yml`.
        translator: Gives the assets their keys, groups, tags and descriptions. Give dagster-dbt the same one.
        vars: As for dbt's `--vars`. They need a project, and not a manifest.
        io_manager_key: The resource key of the `IPSIOManager`.

    Returns:
        The assets, and what dagster-dbt needs to run the rest of the project.

    Raises:
        DefinitionError: If the project does not compile, the selection has no table or incremental model, or
            a model's `meta` is invalid or keeps history that dbt would erase.

    Example:
        ```python
        import dagster as dg

        import dagster_ips as ips
        from dagster_ips.dbt import load_dbt_models

        models = load_dbt_models("shop", select="marts")
        defs = dg.Definitions(
            assets=[*models.sources, *models.assets],
            sensors=[ips.build_ips_sensor()],
            resources={"ips": ips.IPSIOManager(catalog=ips.IcebergCatalog.local("warehouse"))},
        )
        ```
    """
    if isinstance(project, str | Path):
        project = DbtProject(project) if Path(project).is_dir() else Path(project)
    if isinstance(project, DbtProject):
        compiled = CompiledProject(project, vars or {})
        loader = _Loader(compiled.compilation, compiled, translator or DagsterDbtTranslator(), io_manager_key)
    elif vars:
        raise DefinitionError("A manifest is already compiled, so vars would do nothing. Give the project.")
    else:
        loader = _Loader(read_manifest(project), None, translator or DagsterDbtTranslator(), io_manager_key)
    models = loader.load(select, exclude, selector)
    if models.left_to_dbt:
        reasons = "".join(f"\n  {node_id}: {why}." for node_id, why in models.left_to_dbt.items())
        heading = (
            "dagster-ips leaves these nodes to dbt, so their tables and all that read them are only as fresh "
            "as dbt's last run"
        )
        warnings.warn(f"{heading}:{reasons}", stacklevel=2)
    return models


class _Loader:
    def __init__(
        self,
        compilation: Compilation,
        project: CompiledProject | None,
        translator: DagsterDbtTranslator,
        io_manager_key: str,
    ) -> None:
        self.compilation, self.project, self.translator = compilation, project, translator
        self.io_manager_key = io_manager_key
        self.dbt_project = project.project if project else None
        self.nodes: dict[str, Node] = dict(sorted(compilation.manifest["nodes"].items()))
        self.left_to_dbt = {
            node_id: "a project's hook runs only when dbt runs"
            for node_id, node in self.nodes.items()
            if node["resource_type"] == "operation"
        }

    def load(self, select: str, exclude: str | None, selector: str | None) -> DbtModels:
        queries: dict[str, ModelQuery] = {}
        for node in self._selected(select, exclude, selector):
            try:
                queries[node["unique_id"]] = self._query(node)
            except Unsupported as problem:
                if keeps_history(node):
                    raise DefinitionError(
                        f"The dbt model {node['original_file_path']}: meta.{META_KEY} keeps its history, but "
                        f"only dbt can run the model, as {problem}. dbt may erase that history. Remove the "
                        "cause, or else that option."
                    ) from None
                self.left_to_dbt[node["unique_id"]] = str(problem)
        audits: dict[str, list[Audit]] = defaultdict(list)
        checks = []
        for owner, test in self._tests(queries):
            found = self._test(owner, test, is_ours=owner["unique_id"] in queries)
            if isinstance(found, list):
                audits[owner["unique_id"]] += found
            else:
                checks.append(found)
        left = {table_of(self.nodes[node_id]) for node_id in self.left_to_dbt}
        for node_id, query in queries.items():
            if tables := sorted(left.intersection(query.relations.values())):
                checks.append(
                    freshness_check(self._spec(self.nodes[node_id]).key, tables, self.io_manager_key)
                )
        assets = [
            self._asset(self.nodes[node_id], query, audits[node_id]) for node_id, query in queries.items()
        ]
        read = {table for query in queries.values() for table in query.relations.values()}
        if self.project:
            self.project.left_tables = sorted(read - {table_of(self.nodes[node_id]) for node_id in queries})
        return DbtModels(
            assets=[*assets, *checks],
            sources=self._sources(read),
            left_to_dbt=self.left_to_dbt,
            exclude=self._selection_of([self.nodes[node_id] for node_id in queries]),
            manifest=self.compilation.manifest,
        )

    def _spec(self, node: Node) -> dg.AssetSpec:
        return self.translator.get_asset_spec(self.compilation.manifest, node["unique_id"], self.dbt_project)

    def _table_spec(self, table: str) -> dg.AssetSpec:
        node = self.compilation.relations.get(table.lower())
        return self._spec(node) if node else dg.AssetSpec(table.split("."))

    def _selected(self, select: str, exclude: str | None, selector: str | None) -> list[Node]:
        """The selected models and snapshots that dbt would store."""
        specs = build_dbt_asset_specs(
            manifest=self.compilation.manifest,
            dagster_dbt_translator=self.translator,
            select=select,
            exclude=exclude,
            selector=selector,
            project=self.dbt_project,
        )
        keys = {spec.key for spec in specs}
        stored = [
            node
            for node in self.nodes.values()
            if node["resource_type"] in ("model", "snapshot")
            and materialization(node) not in ("view", "ephemeral")
            and self._spec(node).key in keys
        ]
        if not stored:
            raise DefinitionError(
                f"The dbt selection {selector or select!r} has no table or incremental model. Check it with "
                "`dbt ls`."
            )
        return stored

    def _query(self, node: Node) -> ModelQuery:
        require_supported(node, self.compilation.manifest)
        query = self.compilation.query(node)
        if table_of(node).lower() in query.relations:
            raise Unsupported("it reads its own table even in a full refresh")
        return query

    def _asset(self, node: Node, query: ModelQuery, audits: Sequence[Audit]) -> dg.AssetsDefinition:
        spec, folder = self._spec(node), Path(self.dbt_project.project_dir if self.dbt_project else ".")
        parameters = _parameter_names(query)
        try:
            options, layout = meta_arguments(node, folder), table_arguments(node)
            sources = self._inputs(query, parameters, options.pop("sources", None) or {})
            read = {source.key for source in sources.values()}
            arguments = {
                **layout,
                "description": spec.description,
                "group_name": spec.group_name,
                "owners": spec.owners,
                "kinds": {"dbt", "iceberg", "spark"},
                "tags": {
                    key: value for key, value in spec.tags.items() if not key.startswith("dagster/kind/")
                },
                "metadata": {
                    key: value for key, value in spec.metadata.items() if not key.startswith("dagster_dbt/")
                },
                "deps": [dep for dep in spec.deps if dep.asset_key not in {*read, spec.key}],
                "automation_condition": spec.automation_condition,
                "freshness_policy": spec.freshness_policy,
                "partitions_def": spec.partitions_def if "partition_expr" in options else None,
            }
            for name, value in options.items():  # Properties and tags add to dbt's.
                arguments[name] = arguments[name] | value if isinstance(arguments.get(name), dict) else value
            arguments["audits"] = [*audits, *options["audits"]]
            return incremental_asset(
                table_of(node), sources=sources, key=spec.key, io_manager_key=self.io_manager_key, **arguments
            )(model_function(node, self.compilation, self.project, parameters, self.io_manager_key))
        except (DefinitionError, ValueError, TypeError) as error:
            raise DefinitionError(f"The dbt model {node['original_file_path']}: {error}") from None

    def _inputs(
        self, query: ModelQuery, parameters: Mapping[str, str], options: Mapping[str, Any]
    ) -> dict[str, Source]:
        tables = list(query.relations.values())
        if unknown := [table for table in options if table not in tables]:
            raise DefinitionError(f"meta.{META_KEY}.sources has {unknown}. Name one of the tables {tables}.")
        return {
            parameters[view]: SourceAttributes(table=table, **options.get(table, {})).build(
                self._table_spec(table), None
            )
            for view, table in query.relations.items()
        }

    def _sources(self, tables: set[str]) -> list[dg.AssetSpec]:
        specs = {}
        for table in sorted(tables):
            node, spec = self.compilation.relations.get(table.lower()), self._table_spec(table)
            if node is None or node["resource_type"] == "source":
                description = node and node.get("description")
                specs[spec.key] = iceberg_source(
                    table, key=spec.key, description=description or None, io_manager_key=self.io_manager_key
                )
        return list(specs.values())

    def _tests(self, ours: Mapping[str, object]) -> Iterator[tuple[Node, DataTest]]:
        """Each test that dbt excludes along with these models, and the node whose asset gets the check."""
        by_owner = defaultdict(list)
        tests = [node for node in self.nodes.values() if node["resource_type"] == "test"]
        # A test that refers to a disabled model is disabled too, but stays among the nodes.
        for test in (test for test in tests if test["config"]["enabled"]):
            if parents := [parent for parent in test["depends_on"]["nodes"] if parent in ours]:
                attached = self.nodes.get(test.get("attached_node") or "")
                has_asset = attached and materialization(attached) != "ephemeral"
                by_owner[test["attached_node"] if has_asset else parents[0]].append(test)
        for owner, own in by_owner.items():
            yield from ((self.nodes[owner], test) for test in named_tests(own))

    def _test(self, owner: Node, test: DataTest, *, is_ours: bool) -> list[Audit] | dg.AssetChecksDefinition:
        key, node_id = self._spec(owner).key, test.node["unique_id"]
        try:
            query = self.compilation.query(test.node)
            if self.compilation.consulted.get(node_id):
                raise Unsupported("its SQL depends on the columns of a table")
        except Unsupported as problem:
            if self.project:
                return test.check_in_dbt(
                    key, [dep.asset_key for dep in self._spec(test.node).deps], self.project
                )
            self.left_to_dbt[node_id] = f"{problem}. Until then, run it with `dbt test`"
            return []
        if is_ours and list(query.relations.values()) == [table_of(owner)]:
            return test.audits(table_of(owner), query)
        deps = [self._table_spec(table).key for table in query.relations.values()]
        return test.check_in_spark(key, deps, query, self.compilation.settings, self.io_manager_key)

    def _selection_of(self, models: Sequence[Node]) -> str:
        """Selects by file, as a model's name or `fqn` also selects a folder of that name."""

        def file_of(node: Node) -> str:
            return re.sub(r"[\s,\[\]]", "?", re.split(r"[/\\]", node["original_file_path"])[-1])

        counts = Counter(map(file_of, self.nodes.values()))
        return " ".join(
            f"file:{file_of(node)}"
            + (f",package:{node['package_name']},resource_type:model" if counts[file_of(node)] > 1 else "")
            for node in models
        )


def _parameter_names(query: ModelQuery) -> dict[str, str]:
    names: dict[str, str] = {}
    for view in sorted(query.relations):
        name = table_identifier(view)
        names[view] = f"{name}_{len(names)}" if name in names.values() else name
    return names
