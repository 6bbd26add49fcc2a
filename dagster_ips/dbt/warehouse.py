"""Answer what macros ask about tables while `compiler.py` compiles a project."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dbt.context.providers import generate_runtime_model_context
from dbt_common.exceptions import DbtRuntimeError

from dagster_ips.dbt.compilation import Columns
from dagster_ips.dbt.query import ModelQuery, Unsupported, with_views
from dagster_ips.spark import sql


class Warehouse:
    """Patches dbt's adapter to answer and record questions about relations, and to refuse any other query.

    In `dbt build`, a model's parents have just been built. So here every model and seed exists. The columns
    of a view, or of a table that has never been built, come from its query or its CSV file.
    """

    def __init__(self, adapter: Any, manifest: Any, *, runs_queries: bool) -> None:
        """With `runs_queries`, a macro may run any statement that only reads."""
        self.runs_queries = runs_queries
        self.node_id = ""
        self.consulted: dict[str, list[str]] = {}
        self.columns: dict[str, Columns | None] = {}
        self._adapter, self._manifest = adapter, manifest
        self._models = {
            f"{node.schema}.{node.alias}".lower(): node
            for node in manifest.nodes.values()
            if node.resource_type in ("model", "seed") and not node.is_ephemeral
        }
        self._stored: dict[str, list[Any]] = {}
        self._is_asking = False
        self._real_relation, self._real_columns = adapter.get_relation, adapter.get_columns_in_relation
        self._real_query = adapter.connections.add_query
        adapter.get_relation, adapter.get_columns_in_relation = self._get_relation, self._get_columns
        adapter.connections.add_query = self._add_query

    def unbuilt_node(self, table: str) -> Any:
        node = self._models.get(table.lower())
        return node if node and not self._stored_columns(table) else None

    def columns_of(self, table: str) -> Columns:
        return [[column.name, column.dtype] for column in self._get_columns(self._relation(table))]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        before, self._is_asking = self._is_asking, True
        try:
            yield
        finally:
            self._is_asking = before

    def _add_query(self, text: str, *arguments: Any, **options: Any) -> Any:
        if self._is_asking:
            return self._real_query(text, *arguments, **options)
        if not self.runs_queries:
            raise Unsupported("its Jinja runs a query, whose result would go stale in the SQL")
        try:
            return self._real_query(self._over_stored_tables(ModelQuery.parse(text)), *arguments, **options)
        except DbtRuntimeError as error:
            raise Unsupported(f"a query in its Jinja fails ({_cause(error)})") from None

    def _get_relation(self, database: str, schema: str, identifier: str) -> Any:
        table = f"{schema}.{identifier}"
        if model := self._models.get(table.lower()):
            is_view = model.config.materialized == "view"
            return self._adapter.Relation.create_from(
                self._adapter.config, model, type="view" if is_view else "table"
            )
        self._record(table, self._stored_columns(table))
        with self._asking():
            return self._real_relation(database, schema, identifier)

    def _get_columns(self, relation: Any) -> list[Any]:
        table = f"{relation.schema}.{relation.identifier}"
        model = self._models.get(table.lower())
        if model is not None and model.unique_id == self.node_id:
            raise Unsupported("its Jinja reads the columns of its own table")
        definition = self._definition(table.lower())
        columns = self._describe(relation, definition) if definition else self._stored_columns(table)
        if model is None or model.config.materialized != "view":
            self._record(table, columns)
        return columns

    def _definition(self, table: str) -> ModelQuery | None:
        """The query of a view, or of a model or seed whose table does not exist."""
        model = self._models.get(table)
        if model is None or (model.config.materialized != "view" and self._stored_columns(_table(model))):
            return None
        if model.resource_type == "seed":
            return self._seed_query(model)
        if not model.extra_ctes_injected:
            raise Unsupported(f"its Jinja needs the columns of {model.name}, which dbt must build first")
        return ModelQuery.parse(model.compiled_code)

    def _seed_query(self, seed: Any) -> ModelQuery:
        """One row of NULLs, in the types that `dbt seed` would choose."""
        rows = generate_runtime_model_context(seed, self._adapter.config, self._manifest)[
            "load_agate_table"
        ]()
        types = {name: self._adapter.convert_type(rows, i) for i, name in enumerate(rows.column_names)}
        given = seed.config.column_types or {}
        columns = (
            f"CAST(NULL AS {given.get(n, inferred)}) AS {sql.quote(n)}" for n, inferred in types.items()
        )
        return ModelQuery(f"SELECT {', '.join(columns)}", {})

    def _over_stored_tables(self, definition: ModelQuery) -> str:
        def definition_of(table: str) -> ModelQuery | None:
            found = self._definition(table)
            if found and self._models[table].config.materialized != "view":
                # The table will exist, so a batch must notice when its columns change.
                self._get_columns(self._relation(_table(self._models[table])))
            return found

        query = definition.inlined(definition_of)
        for table in query.relations.values():
            self._record(table, self._stored_columns(table))
        tables = {name: f"SELECT * FROM {sql.quote(*t.split('.'))}" for name, t in query.relations.items()}
        return with_views(tables, query.sql)

    def _describe(self, relation: Any, definition: ModelQuery) -> list[Any]:
        query = self._over_stored_tables(definition)
        try:
            with self._asking():
                _, rows = self._adapter.execute(f"DESCRIBE QUERY {query}", fetch=True)
        except DbtRuntimeError as error:
            raise Unsupported(
                f"the columns of {relation} are needed, and unknown ({_cause(error)})"
            ) from None
        return list(self._adapter.parse_describe_extended(relation, rows))

    def _relation(self, table: str) -> Any:
        schema, _, identifier = table.rpartition(".")
        return self._adapter.Relation.create(schema=schema, identifier=identifier).quote(identifier=True)

    def _stored_columns(self, table: str) -> list[Any]:
        """Empty if the table does not exist."""
        if table not in self._stored:
            with self._asking():
                self._stored[table] = self._real_columns(self._relation(table))
        return list(self._stored[table])

    def _record(self, table: str, columns: Sequence[Any]) -> None:
        self.columns[table] = [[column.name, column.dtype] for column in columns] or None
        if table not in (tables := self.consulted.setdefault(self.node_id, [])):
            tables.append(table)


def _table(model: Any) -> str:
    return f"{model.schema}.{model.alias}"


def _cause(error: DbtRuntimeError) -> str:
    return " ".join(error.msg.replace("Runtime Error", "").split())[:300]
