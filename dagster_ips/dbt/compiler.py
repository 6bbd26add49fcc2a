"""Compile a project with dbt-core as `dbt run --full-refresh` would, and note what each macro asks.

`dbt compile` is not enough. Macros see another `flags.WHICH` there, and get no columns for a model that has
never run. And its manifest does not tell which SQL holds the time or a query's result.

Only this module and `warehouse.py` use parts of dbt-core other than `dbtRunner`. dbt keeps global state and
may start a JVM, so this module runs in a process of its own. It writes nothing to the warehouse.
"""

from __future__ import annotations

import datetime as dt
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NoReturn

from dbt.adapters.factory import get_adapter_by_type
from dbt.cli.main import dbtRunner
from dbt.compilation import Compiler
from dbt.context.base import get_context_modules
from dbt.flags import get_flag_obj, get_flags
from dbt_common.exceptions import CompilationError, DbtRuntimeError

from dagster_ips.dbt.compilation import Columns
from dagster_ips.dbt.query import Unsupported
from dagster_ips.dbt.warehouse import Warehouse
from dagster_ips.jvm.value_settings import can_change_values
from dagster_ips.spark.time_zone import TIME_ZONE, UTC_NAMES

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
        _apply_pointer_default(manifest)
        adapter: Any = get_adapter_by_type("spark")  # type: ignore[no-untyped-call]
        warehouse = Warehouse(adapter, manifest, runs_queries=bool(tables))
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


def _apply_pointer_default(manifest: Any) -> None:
    """Copy the project's default for `latest_version_pointer` into each model, as a manifest has no flags."""
    flags = get_flags()  # type: ignore[no-untyped-call]
    for node in manifest.nodes.values():
        pointer = getattr(node.config, "latest_version_pointer", None)
        if pointer and pointer.enabled is None:
            pointer.enabled = getattr(flags, "LATEST_VERSION_POINTER_ENABLED_BY_DEFAULT", False) or None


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
    adapter: Any, manifest: Any, warehouse: Warehouse, tables: Sequence[str]
) -> Iterator[tuple[str, Columns | str]]:
    """For each of these tables that dbt has yet to build, its columns or why they are unknown.

    The compiled SQL is discarded, so here it may hold the current time or a query's result.
    """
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
    adapter: Any, manifest: Any, warehouse: Warehouse, keys: Iterable[str]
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


def _main(output: str, tables: str, *arguments: str) -> None:
    result: Mapping[str, Any]
    try:
        result = compile_project(arguments, json.loads(tables))
    except Exception as error:
        result = {"error": str(error).strip() or repr(error)}
    Path(output).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
