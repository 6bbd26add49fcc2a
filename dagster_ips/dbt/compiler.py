"""Compile a project with dbt-core as `dbt run --full-refresh` would, and note what each macro asks.

`dbt compile` is not enough. Macros see another `flags.WHICH` there, and get no columns for a model that has
never run. And its manifest does not tell which SQL holds the time or a query's result.

This is the only module that uses parts of dbt-core other than `dbtRunner`. dbt keeps global state and may
start a JVM, so the module runs in a process of its own. It writes nothing to the warehouse.
"""

from __future__ import annotations

import datetime as dt
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NoReturn

from dbt.adapters.factory import get_adapter_by_type
from dbt.cli.main import dbtRunner
from dbt.compilation import Compiler
from dbt.context.base import get_context_modules
from dbt.flags import get_flag_obj
from dbt_common.exceptions import CompilationError, DbtRuntimeError

from dagster_ips.dbt.compilation import Columns
from dagster_ips.dbt.query import Query, Unsupported, with_views
from dagster_ips.spark import sql
from dagster_ips.spark.time_zone import TIME_ZONE
from dagster_ips.spark.value_settings import can_change_values

_PROJECT_FILES = ("dbt_project.yml", "vars.yml", "selectors.yml", "packages.yml", "dependencies.yml", ".env")


def compile_project(arguments: Sequence[str]) -> dict[str, Any]:
    """The fields of a `Compilation`, and the `paths` that dbt read. `arguments` are for `dbt parse`."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--log-level", "none", "--log-level-file", "none", "--no-send-anonymous-usage-stats"]
        parsed = dbtRunner().invoke(
            ["parse", *arguments, *quiet, "--target-path", folder, "--log-path", folder]
        )
        if not parsed.success:
            raise parsed.exception or DbtRuntimeError("dbt parse failed")
        manifest: Any = parsed.result
        if manifest.metadata.adapter_type != "spark":
            raise DbtRuntimeError(
                f"The target's type is {manifest.metadata.adapter_type}, and must be spark."
            )
        adapter: Any = get_adapter_by_type("spark")  # type: ignore[no-untyped-call]
        warehouse = _Warehouse(adapter, manifest)
        with adapter.connection_named("dagster_ips"):
            problems = dict(_compile_nodes(adapter, manifest, warehouse))
        manifest.write(path := f"{folder}/manifest.json")
        written = json.loads(Path(path).read_bytes())
    settings = adapter.config.credentials.server_side_parameters
    return {
        "manifest": written,
        "problems": problems,
        "consulted": warehouse.consulted,
        "columns": warehouse.columns,
        "settings": {k: str(v) for k, v in settings.items() if k == TIME_ZONE or can_change_values(k)},
        "paths": [
            str(Path(project.project_root, path))
            for project in adapter.config.load_dependencies().values()
            if project.project_name not in ("dbt", "dbt_spark")
            for path in (*_PROJECT_FILES, *project.all_source_paths, *project.generic_test_paths)
        ],
    }


def _compile_nodes(adapter: Any, manifest: Any, warehouse: _Warehouse) -> Iterator[tuple[str, str]]:
    """Compile each model and test in place, parents first. Yields each failure's id and problem."""
    compiler, context = Compiler(adapter.config), _context()
    order = TopologicalSorter({key: node.depends_on_nodes for key, node in manifest.nodes.items()})
    for node in filter(None, map(manifest.nodes.get, order.static_order())):
        if node.resource_type not in ("model", "test"):
            continue
        warehouse.node_id = node.unique_id
        try:
            if node.language != "sql":
                raise Unsupported("it is a Python model")
            compiler.compile_node(node, manifest, context, write=False)
        except Unsupported as problem:
            yield node.unique_id, str(problem)
        except CompilationError as error:
            cause = " ".join(error.msg.split())
            is_wrapped = isinstance(error.__cause__, Unsupported)
            yield node.unique_id, cause if is_wrapped else f"it does not compile ({cause[:300]})"


def _context() -> dict[str, Any]:
    """The Jinja variables that differ from those of `dbt parse`."""
    flags, modules = get_flag_obj(), get_context_modules()  # type: ignore[no-untyped-call]
    flags.WHICH, flags.FULL_REFRESH = "run", True
    for base in (dt.date, dt.datetime):
        clocks = {name: _Volatile("the current time") for name in ("now", "utcnow", "today")}
        modules["datetime"][base.__name__] = type(base.__name__, (base,), clocks)
    volatile = ("run_started_at", "invocation_id", "invocation_args_dict", "thread_id")
    return {"flags": flags, "modules": modules, **{name: _Volatile(name) for name in volatile}}


class _Volatile:
    """Stands for a value that differs in each run of dbt. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported(f"its Jinja writes {self._name} into the SQL, which would go stale")

    __getattr__ = __getitem__ = __call__ = __str__ = __repr__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class _Warehouse:
    """Answers the macros' questions about relations, records them, and stops any other query.

    In `dbt run`, a model's parents have just been built. So here every model exists, and the columns of a
    view, or of a table that has never been built, come from its query.
    """

    def __init__(self, adapter: Any, manifest: Any) -> None:
        self.node_id = ""
        self.consulted: dict[str, list[str]] = {}
        self.columns: dict[str, Columns | None] = {}
        self._adapter = adapter
        self._models = {
            f"{node.schema}.{node.alias}".lower(): node
            for node in manifest.nodes.values()
            if node.resource_type == "model" and not node.is_ephemeral
        }
        self._stored: dict[str, list[Any]] = {}
        self._is_asking = False
        self._real_relation, self._real_columns = adapter.get_relation, adapter.get_columns_in_relation
        self._real_query = adapter.connections.add_query
        adapter.get_relation, adapter.get_columns_in_relation = self._get_relation, self._get_columns
        adapter.connections.add_query = self._add_query

    @contextmanager
    def _asking(self) -> Iterator[None]:
        before, self._is_asking = self._is_asking, True
        try:
            yield
        finally:
            self._is_asking = before

    def _add_query(self, *arguments: Any, **options: Any) -> Any:
        if not self._is_asking:
            raise Unsupported("its Jinja runs a query, whose result would go stale in the SQL")
        return self._real_query(*arguments, **options)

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

    def _definition(self, table: str) -> Query | None:
        """The query of a view, or of a model whose table does not exist."""
        model = self._models.get(table)
        if model is None or (model.config.materialized != "view" and self._stored_columns(_table(model))):
            return None
        if not model.extra_ctes_injected:
            raise Unsupported(f"its Jinja needs the columns of {model.name}, which dbt must build first")
        return Query.parse(model.compiled_code)

    def _describe(self, relation: Any, definition: Query) -> list[Any]:
        def definition_of(table: str) -> Query | None:
            found = self._definition(table)
            if found and self._models[table].config.materialized != "view":
                # The table will exist, so a batch must notice when its columns change.
                self._get_columns(self._relation(_table(self._models[table])))
            return found

        query = definition.inlined(definition_of)
        for table in query.relations.values():
            self._record(table, self._stored_columns(table))
        tables = {name: f"SELECT * FROM {sql.quote(*t.split('.'))}" for name, t in query.relations.items()}
        try:
            with self._asking():
                _, rows = self._adapter.execute(f"DESCRIBE QUERY {with_views(tables, query.sql)}", fetch=True)
        except DbtRuntimeError as error:
            cause = " ".join(error.msg.replace("Runtime Error", "").split())[:300]
            raise Unsupported(
                f"its Jinja needs the columns of {relation}, which are unknown ({cause})"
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


def _main(output: str, *arguments: str) -> None:
    result: Mapping[str, Any]
    try:
        result = compile_project(arguments)
    except Exception as error:
        result = {"error": str(error).strip() or repr(error)}
    Path(output).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
