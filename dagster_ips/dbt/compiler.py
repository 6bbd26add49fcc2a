"""Compile a project with dbt-core as `dbt run --full-refresh` would, and note what each macro asks.

`dbt compile` is not enough. Macros see another `flags.WHICH` there, and get no columns for a model that has
never run. And its manifest does not tell which SQL holds the time or a query's result.

This is the only module that uses parts of dbt-core other than `dbtRunner`. dbt keeps global state and may
start a JVM, so the module runs in a process of its own. It writes nothing to the warehouse.
"""

from __future__ import annotations

import datetime as dt
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NoReturn

from dbt.adapters.factory import get_adapter_by_type
from dbt.cli.main import dbtRunner
from dbt.compilation import Compiler
from dbt.context.base import get_context_modules
from dbt.context.providers import generate_runtime_model_context
from dbt.flags import get_flag_obj
from dbt_common.exceptions import CompilationError, DbtRuntimeError

from dagster_ips.dbt.compilation import Columns
from dagster_ips.dbt.query import Query, Unsupported, with_views
from dagster_ips.spark import sql
from dagster_ips.spark.time_zone import TIME_ZONE, UTC_NAMES
from dagster_ips.spark.value_settings import can_change_values

_PROJECT_FILES = (
    *("dbt_project.yml", "vars.yml", "selectors.yml", "packages.yml", "dependencies.yml"),
    *(".env", ".dbtignore"),
)
_CLOCK_IN_YAML = re.compile(
    r'"(identifier|schema|where)": "(?:[^"\\]|\\.)*(?:run_started_at|modules\.datetime)'
)
_QUOTES_PROFILE = re.compile(r"read your profiles\.yml|Credentials in profile")


def compile_project(arguments: Sequence[str], tables: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a `Compilation`, and the `paths` and environment `variables` that dbt read.

    `arguments` are for `dbt parse`. With `tables`, the result is only `unbuilt`: for each of those that dbt
    has yet to build, its columns or why they are unknown.
    """
    with tempfile.TemporaryDirectory() as folder:
        quiet = ["--log-level", "none", "--log-level-file", "none", "--no-send-anonymous-usage-stats"]
        parsed = dbtRunner().invoke(
            ["parse", *arguments, *quiet, "--target-path", folder, "--log-path", folder]
        )
        if not parsed.success:
            if _QUOTES_PROFILE.search(str(parsed.exception)):
                raise DbtRuntimeError(
                    "profiles.yml is invalid. dbt's message is hidden, as it may show a secret."
                )
            raise parsed.exception or DbtRuntimeError("dbt parse failed")
        manifest: Any = parsed.result
        if manifest.metadata.adapter_type != "spark":
            raise DbtRuntimeError(
                f"The target's type is {manifest.metadata.adapter_type}, and must be spark."
            )
        adapter: Any = get_adapter_by_type("spark")  # type: ignore[no-untyped-call]
        warehouse = _Warehouse(adapter, manifest, runs_queries=bool(tables))
        with adapter.connection_named("dagster_ips"):
            if tables:
                return {"unbuilt": dict(_describe_unbuilt(adapter, manifest, warehouse, tables))}
            problems = dict(_compile_nodes(adapter, manifest, warehouse, manifest.nodes))
        problems |= dict.fromkeys(
            _parsed_with_clock(manifest), "its YAML uses the time, which would go stale"
        )
        manifest.write(path := f"{folder}/manifest.json")
        written = json.loads(Path(path).read_bytes())
    given = adapter.config.credentials.server_side_parameters
    settings = {key: str(value) for key, value in sorted(given.items()) if can_change_values(key)}
    if zone := given.get(TIME_ZONE):
        settings[TIME_ZONE] = "UTC" if zone in UTC_NAMES else zone
    return {
        "manifest": written,
        "problems": problems,
        "consulted": warehouse.consulted,
        "columns": warehouse.columns,
        "settings": settings,
        "variables": sorted({*manifest.env_vars, *adapter.config.project_env_vars}),
        "paths": [
            str(Path(project.project_root, path))
            for project in adapter.config.load_dependencies().values()
            if project.project_name not in ("dbt", "dbt_spark")
            for path in (*_PROJECT_FILES, *project.all_source_paths, *project.generic_test_paths)
        ],
    }


def _parsed_with_clock(manifest: Any) -> Iterator[str]:
    """The sources and tests that may hold the time of `dbt parse`, which renders their names and filters."""
    used: dict[str, list[str]] = {}
    tests = [node for node in manifest.nodes.values() if node.resource_type == "test" and node.config.where]
    for node in (*manifest.sources.values(), *tests):
        if node.file_id not in used:
            document = getattr(manifest.files.get(node.file_id), "dict_from_yaml", None)
            used[node.file_id] = _CLOCK_IN_YAML.findall(json.dumps(document, default=str, skipkeys=True))
        if any((key == "where") == (node.resource_type == "test") for key in used[node.file_id]):
            yield node.unique_id


def _describe_unbuilt(
    adapter: Any, manifest: Any, warehouse: _Warehouse, tables: Sequence[str]
) -> Iterator[tuple[str, Columns | str]]:
    """Only the columns are kept, so this SQL may hold the time or a query's result."""
    wanted = {table: node for table in tables if (node := warehouse.unbuilt_node(table))}
    needed, waiting = set(), [node.unique_id for node in wanted.values()]
    while waiting:
        if (key := waiting.pop()) in manifest.nodes and key not in needed:
            needed.add(key)
            waiting += manifest.nodes[key].depends_on_nodes
    problems = dict(_compile_nodes(adapter, manifest, warehouse, needed))
    warehouse.node_id = ""
    for table, node in wanted.items():
        try:
            yield table, problems.get(node.unique_id) or warehouse.columns_of(table)
        except Unsupported as problem:
            yield table, str(problem)


def _compile_nodes(
    adapter: Any, manifest: Any, warehouse: _Warehouse, keys: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Compile each model and test in place, parents first. Yields each failure's id and problem."""
    compiler, context = Compiler(adapter.config), _context(has_clock=warehouse.runs_queries)
    order = TopologicalSorter({key: manifest.nodes[key].depends_on_nodes for key in keys})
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


def _context(*, has_clock: bool) -> dict[str, Any]:
    """The Jinja variables that differ from those of `dbt parse`."""
    flags, modules = get_flag_obj(), get_context_modules()  # type: ignore[no-untyped-call]
    flags.WHICH, flags.FULL_REFRESH = "run", True
    if has_clock:
        return {"flags": flags}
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
            return self._real_query(self._over_stored_tables(Query.parse(text)), *arguments, **options)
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

    def _definition(self, table: str) -> Query | None:
        """The query of a view, or of a model or seed whose table does not exist."""
        model = self._models.get(table)
        if model is None or (model.config.materialized != "view" and self._stored_columns(_table(model))):
            return None
        if model.resource_type == "seed":
            return self._seed_query(model)
        if not model.extra_ctes_injected:
            raise Unsupported(f"its Jinja needs the columns of {model.name}, which dbt must build first")
        return Query.parse(model.compiled_code)

    def _seed_query(self, seed: Any) -> Query:
        """One row of NULLs, in the types that `dbt seed` would choose."""
        rows = generate_runtime_model_context(seed, self._adapter.config, self._manifest)[
            "load_agate_table"
        ]()
        types = {name: self._adapter.convert_type(rows, i) for i, name in enumerate(rows.column_names)}
        given = seed.config.column_types or {}
        columns = (
            f"CAST(NULL AS {given.get(n, inferred)}) AS {sql.quote(n)}" for n, inferred in types.items()
        )
        return Query(f"SELECT {', '.join(columns)}", {})

    def _over_stored_tables(self, definition: Query) -> str:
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
        return with_views(tables, query.sql)

    def _describe(self, relation: Any, definition: Query) -> list[Any]:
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


def _main(output: str, tables: str, *arguments: str) -> None:
    result: Mapping[str, Any]
    try:
        result = compile_project(arguments, json.loads(tables))
    except Exception as error:
        result = {"error": str(error).strip() or repr(error)}
    Path(output).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
